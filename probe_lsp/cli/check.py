"""`probe check`: a kernel against its reference, or a run's operator calls against float64."""

import ast
import importlib
import operator
import os
import pkgutil
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from probe_lsp.analysis.text import printable
from probe_lsp.cli.arguments import chosen_run
from probe_lsp.cli.progress import Bar, open_run
from probe_lsp.cli.report import THRESHOLD_FAILED
from probe_lsp.errors import OptionError
lazy from probe_lsp.checking.kernels import KernelMismatch, check_kernel
lazy from probe_lsp.checking.runs import check_run

_FOR_KERNELS = ("input", "option", "dtypes", "no_gradients", "cases", "seconds", "save", "rerun")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        help="a kernel, as pkg.mod:name or file.py:name; or a run or a dump directory (default: .probe)",
    )
    parser.add_argument("--device", help="default: for a kernel a GPU if there is one, for a run the one that it used")
    parser.add_argument("--mse", type=float, metavar="X", help="allow this mean squared error, and no more")
    parser.add_argument("--rae", type=float, metavar="X", help="allow this relative absolute error, and no more")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    kernel = parser.add_argument_group("for a kernel")
    kernel.add_argument("--against", metavar="REFERENCE", help="the function that it should agree with")
    kernel.add_argument(
        "--input", action="append", metavar="NAME=DIMS", help="a tensor, such as 'x=..., 2*d' (default: found by trial)"
    )
    kernel.add_argument("--option", action="append", metavar="NAME=A,B", help="the values to try for another argument")
    kernel.add_argument("--dtypes", metavar="A,B", help="default: float32,float16,bfloat16")
    kernel.add_argument("--no-gradients", action="store_true", default=None, help="check only the forward pass")
    kernel.add_argument("--cases", type=int, metavar="N", help="about how many cases to draw (default: 900)")
    kernel.add_argument("--seconds", type=float, metavar="N", help="about how long it may take (default: 60)")
    kernel.add_argument("--save", metavar="FILE", help="write a failing case and its data to this new file")
    kernel.add_argument("--rerun", metavar="FILE", help="try only this saved case")


def main(args: Namespace) -> int:
    if args.against is not None:
        if args.target is None:
            raise OptionError("name the kernel too: probe check pkg.mod:kernel --against pkg.mod:reference")
        return _check_kernel(args)
    if args.target and ":" in args.target and not os.path.exists(args.target):
        raise OptionError(f"say what {args.target} should agree with: --against pkg.mod:reference")
    if stray := next((name for name in _FOR_KERNELS if getattr(args, name) is not None), None):
        raise OptionError(f"--{stray.replace('_', '-')} is for a kernel, which is checked --against a reference")
    run = open_run(chosen_run(args.target))
    with _progress() as progress:
        report = check_run(run, args.device, args.mse, args.rae, args.seed, progress)
    print(report)
    return THRESHOLD_FAILED if report.failures else 0


def _check_kernel(args: Namespace) -> int:
    chosen: dict[str, Any] = {
        "inputs": _named(args.input, "--input"),
        "options": {name: _values(text) for name, text in _named(args.option, "--option").items()},
        "dtypes": None if args.dtypes is None else [each.strip() for each in args.dtypes.split(",")],
        "gradients": not args.no_gradients,
    }
    chosen |= {
        name: getattr(args, name) for name in ("device", "mse", "rae", "cases", "seconds", "seed", "save", "rerun")
    }
    # As under `python -m`.
    sys.path.insert(0, os.getcwd())
    kernel, reference = _imported(args.target), _imported(args.against)
    try:
        with _progress() as progress:
            given = {name: value for name, value in chosen.items() if value is not None}
            report = check_kernel(kernel, reference, progress=progress, **given)
    except KernelMismatch as mismatch:
        report = mismatch.report
    report.kernel, report.reference = args.target, args.against
    print(report)
    if report.saved_as:
        options = [word for each in args.option or () for word in ("--option", each)]
        options += [
            word
            for name in ("device", "mse", "rae")
            if chosen[name] is not None
            for word in (f"--{name}", str(chosen[name]))
        ]
        words = ["probe", "check", args.target, "--against", args.against, *options, "--rerun", report.saved_as]
        print(printable(f"  try it again with: {shlex.join(words)}"))
    return THRESHOLD_FAILED if report.verdict else 0


def _imported(name: str) -> Any:
    module, _, attribute = name.rpartition(":")
    try:
        if module.endswith(".py"):
            file = Path(module).resolve(strict=True)
            sys.path.insert(0, str(file.parent))
            imported = importlib.import_module(file.stem)
            if Path(imported.__file__ or "").resolve() != file:
                raise ImportError(f"another module is called {file.stem} too")
            return operator.attrgetter(attribute)(imported)
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise OptionError(f"cannot import {name}: {type(error).__name__}: {error}") from error


def _named(pairs: list[str] | None, flag: str) -> dict[str, str]:
    parts = [each.partition("=") for each in pairs or ()]
    if bad := [name + sign + text for name, sign, text in parts if not sign or not name.strip().isidentifier()]:
        raise OptionError(f"{flag} takes an argument's name, = and a value, not {bad[0]!r}")
    return {name.strip(): text for name, _, text in parts}


def _values(text: str) -> list[Any]:
    """Python's literals, or else bare words."""
    try:
        return list(ast.literal_eval(f"[{text}]"))
    except ValueError, SyntaxError, TypeError:
        return [each.strip() for each in text.split(",")]


@contextmanager
def _progress() -> Iterator[Callable[[str, float, int], None]]:
    with Bar() as bar:
        yield lambda stage, share, count: bar.show(f"{count:,} tried; {stage}", share)
