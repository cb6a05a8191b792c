"""The options of `--perturb` and `--fix`, checked and parsed."""

import re
from typing import Any, NamedTuple

from probe_lsp.errors import OptionError
from probe_lsp.options import parse_size
from probe_lsp.selection import Names, Steps, split

SHADOW = "shadow"
MODES = (SHADOW, "add_noise", "bit_noise", "change_value", "improve_precision", "no_change", "to_cpu", "layout")
_LISTS = ("perturb", "perturb_steps", "perturb_modules", "perturb_ops", "fix")
_LINES = re.compile(r"(.+):(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)


class FixPattern(NamedTuple):
    """With `lines` the names are those of files, and otherwise of operators and modules."""

    text: str
    names: Names
    lines: range | None
    on_cpu: bool


def as_options(values: dict[str, Any]) -> dict[str, Any]:
    """The values as `Options` holds them, from the forms that the command line, TOML and Python allow."""
    given = values | {"perturb": SHADOW if values["perturb"] is True else values["perturb"] or ""}
    options: dict[str, Any] = {
        name: ",".join(map(str, given[name])) if isinstance(given[name], list | tuple) else str(given[name])
        for name in _LISTS
    }
    options["perturb"] = ",".join(parse_modes(options["perturb"]))
    options["perturb_memory"] = parse_size(given["perturb_memory"])
    parse_steps(options["perturb_steps"])
    parse_fix(options["fix"])
    return options


def parse_modes(text: str) -> list[str]:
    words = split(text)
    for word in words:
        if word not in (*MODES, "all", "off"):
            raise OptionError(f"there is no perturbation mode {word!r}: the modes are {', '.join(MODES)}, all and off")
    return [mode for mode in MODES if mode in words or "all" in words]


def parse_steps(text: str) -> Steps | None:
    """None stands for the steps that are deep by default."""
    return None if text == "auto" else Steps(text)


def parse_fix(text: str) -> list[FixPattern]:
    return [_fix_pattern(word) for word in split(text)]


def _fix_pattern(text: str) -> FixPattern:
    target = text.removesuffix("@cpu")
    match = _LINES.fullmatch(target)
    lines = range(int(match[2]), int(match[3] or match[2]) + 1) if match else None
    if not (lines if match else target and not {":", "@"} & set(target)):
        raise OptionError(
            f"{text!r} is no pattern to fix: write an operator, a module or lines like model.py:12-15, "
            "with @cpu after it to run them on the CPU"
        )
    return FixPattern(text, Names(match[1] if match else target), lines, target != text)
