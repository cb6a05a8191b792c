"""`check_kernel`: a custom kernel against its reference, from pytest or the command line."""

import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from probe_lsp.checking.bench import Bench
from probe_lsp.checking.campaigns import Campaigns
from probe_lsp.checking.cases import Case
from probe_lsp.checking.inference import Guesser
from probe_lsp.checking.judge import Limits
from probe_lsp.checking.kernel_report import KernelReport
from probe_lsp.checking.registered import opcheck
from probe_lsp.checking.saved_cases import load_case, save_case
from probe_lsp.checking.search import Search
from probe_lsp.checking.shapes import parse_families
from probe_lsp.checking.subject import Subject
from probe_lsp.errors import OptionError
from probe_lsp.trace.pure_functions import DTYPES

DEFAULT_DTYPES = ("float32", "float16", "bfloat16")
DEFAULT_CASES, MOST_CASES = 900, 1_000_000
DEFAULT_SECONDS = 60.0
# What is being tried, the share of the whole that is done, and the number of cases so far.
Progress = Callable[[str, float, int], None]


class KernelMismatch(AssertionError):
    def __init__(self, report: KernelReport) -> None:
        super().__init__(str(report))
        self.report = report


def check_kernel(
    kernel: Any,
    reference: Any,
    *,
    inputs: Mapping[str, str] | None = None,
    options: Mapping[str, Any] | None = None,
    dtypes: Sequence[torch.dtype | str] = DEFAULT_DTYPES,
    device: torch.device | str | None = None,
    gradients: bool = True,
    mse: float | None = None,
    rae: float | None = None,
    cases: int = DEFAULT_CASES,
    seconds: float = DEFAULT_SECONDS,
    seed: int = 0,
    save: str | os.PathLike[str] | None = None,
    rerun: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> KernelReport:
    """Raise KernelMismatch, with a small failing case, if `kernel` does not compute what `reference` does.

    docs/checking.md describes the arguments. Bad ones raise a ValueError, and so does a check that could try nothing.
    """
    __tracebackhide__ = True
    names = _dtype_names(dtypes)
    check_numbers(mse, rae, seed, cases, seconds)
    if save is not None and (os.path.lexists(save) or not Path(save).absolute().parent.is_dir()):
        raise OptionError(f"cannot save a case as {save}: it exists, or its directory does not")
    choices = {name: each if isinstance(each, list) else [each] for name, each in (options or {}).items()}
    subject = Subject(kernel, reference, list(inputs or ()), choices)
    stage, done = "finding the shapes", 0.0

    def on_stage(name: str = "", share: float = 0.0) -> None:
        nonlocal stage, done
        stage, done = name or stage, share or done
        if progress:
            progress(stage, done, len(bench.verdicts))

    bench = Bench(subject, usable_device(device), Limits(mse, rae), on_stage)
    report, started = KernelReport(_name_of(kernel), _name_of(reference), seed), time.monotonic()
    with _surroundings():
        if rerun is not None:
            case, data = load_case(Path(rerun), subject)
            bench.verdicts[case] = bench.judge(case, data)
            report.case = case if bench.verdicts[case].is_failure else None
        else:
            guesser = Guesser(bench, names, gradients)
            report.families = [*map(guesser.studied, parse_families(inputs))] if inputs else guesser.guess()
            report.are_guessed, report.not_tried = not inputs, guesser.notes
            search = Search(bench, seed, seconds, on_stage)
            campaigns = Campaigns(subject, report.families, seed, gradients, unit_values=mse is not None)
            report.case, report.was_cut_short = search.failure(campaigns, names, cases), search.was_cut_short
        report.verdict = bench.verdicts[report.case] if report.case else None
        _count(report, bench)
        if report.verdict is None:
            on_stage("opcheck", 1.0)
            _opcheck(report, bench)
    report.seconds = time.monotonic() - started
    if report.case and save is not None:
        save_case(report.case, Path(save))
        report.saved_as = os.fspath(save)
    if report.verdict:
        raise KernelMismatch(report)
    return report


def usable_device(device: torch.device | str | None) -> torch.device:
    """By default a GPU, if there is one."""
    chosen = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=chosen)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise OptionError(f"cannot compute on the device {chosen}: {str(error).splitlines()[0]}") from error
    return probe.device


def _dtype_names(dtypes: Sequence[torch.dtype | str]) -> list[str]:
    names = list(dict.fromkeys(str(each).removeprefix("torch.") for each in dtypes))
    if not names or not DTYPES.issuperset(names):
        raise OptionError(f"the dtypes must be among {', '.join(sorted(DTYPES))}, not {', '.join(names) or 'none'}")
    return names


def check_numbers(mse: float | None, rae: float | None, seed: int, cases: int = 1, seconds: float = 1) -> None:
    for name, value, is_allowed, allowed in (
        ("mse", mse, mse is None or mse >= 0, "0 or more"),
        ("rae", rae, rae is None or rae >= 0, "0 or more"),
        ("cases", cases, 1 <= cases <= MOST_CASES, f"from 1 to {MOST_CASES:,}"),
        ("seconds", seconds, seconds > 0, "above 0"),
        ("seed", seed, 0 <= seed < 1 << 32, "from 0 to 2**32 - 1"),
    ):
        if not is_allowed:
            raise OptionError(f"{name} must be {allowed}, not {value}")


@contextmanager
def _surroundings() -> Iterator[None]:
    """Deterministic mode fills uninitialised memory with NaN, so that an element that is never written shows."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def _count(report: KernelReport, bench: Bench) -> None:
    passed = {case: verdict for case, verdict in bench.verdicts.items() if verdict.outcome == "passed"}
    report.passed = Counter(case.dtype for case in passed)
    report.with_gradients = sum(verdict.has_gradients for verdict in passed.values())
    report.without_gradients = Counter(filter(None, (verdict.without_gradients for verdict in passed.values())))
    report.declined, report.invalid = bench.reasons("declined"), bench.reasons("invalid")
    if not report.verdict and not any(case.elements or not report.families for case in passed):
        who, reasons = ("the kernel", report.declined) if report.declined else ("the reference", report.invalid)
        why = f"{who} took no case: {reasons.most_common(1)[0][0]}" if reasons else "the time ran out"
        raise OptionError(f"nothing was checked, since {why}")


def _opcheck(report: KernelReport, bench: Bench) -> None:
    """It compiles the operator each time, so one contiguous case and one strided one must do."""
    passed = [case for case, verdict in bench.verdicts.items() if verdict.outcome == "passed"]
    for is_strided in (False, True):
        case = max(passed, key=lambda each: _fitness_for_opcheck(each, is_strided))
        report.operators, report.verdict = opcheck(bench.trial(case), bench.verdicts[case].has_gradients)
        if report.verdict or not report.operators:
            report.case = case if report.verdict else None
            return


def _fitness_for_opcheck(case: Case, is_strided: bool) -> tuple[bool, ...]:
    first = case.tensors[0]
    return (
        first.values == "normal" and min(first.shape, default=0) > 1,
        first.layout == ("transposed" if is_strided else "contiguous") and len(first.shape) > 1,
        first.requires_grad,
    )


def _name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    function = owner if isinstance(owner, type) else function
    return str(getattr(function, "__name__", None) or function).partition("\n")[0]
