"""The options of `--record`, checked and parsed."""

import re
from enum import IntEnum
from typing import Any, NamedTuple

from probe_lsp.errors import OptionError
from probe_lsp.selection import Names, Steps, split

CHOICES = ("steps", "ranks", "tokens", "modules", "ops", "range", "only")
OPTION_NAMES = ("record", *(f"record_{each}" for each in CHOICES))
_PAIRS = (("modules", "operators"), ("forward", "backward"), ("inputs", "outputs"))
_END = re.compile(r"([^#,]*?)\s*(?:#(\d{1,9}))?", re.ASCII)


class Detail(IntEnum):
    """Each includes those before it. At `SAVED`, no call is recorded."""

    SAVED = 0
    STRUCTURE = 1
    STATISTICS = 2
    CHECKSUMS = 3
    TENSORS = 4


DETAILS = tuple(each.name.lower() for each in Detail)


class End(NamedTuple):
    """One end of a range: each call with these names, or only the one with this number in its step, from 0."""

    names: Names
    number: int | None


class Plan(NamedTuple):
    """None, and an empty `Names`, choose everything."""

    detail: Detail
    steps: Steps | None
    ranks: Steps | None
    tokens: Steps | None
    modules: Names
    ops: Names
    first: End | None
    last: End | None
    # One word or both of each pair.
    words: frozenset[str]

    @property
    def is_narrowed(self) -> bool:
        return bool(self.modules or self.ops or self.first or self.last) or len(self.words) < 2 * len(_PAIRS)


def as_options(values: dict[str, Any]) -> dict[str, str]:
    """The values as `Options` holds them, from the forms that the command line, TOML and Python allow."""
    options = {name: _text(values.get(name)) for name in OPTION_NAMES}
    if options["record"] == "off":
        return dict.fromkeys(OPTION_NAMES, "")
    if any(options.values()):
        options["record"] = plan_of(options).detail.name.lower()
    return options


def plan_from(detail: str, choices: dict[str, Any], allowed: tuple[str, ...] = CHOICES) -> Plan:
    """From choices without their prefix, such as `steps`."""
    if unknown := sorted(set(choices).difference(allowed)):
        raise OptionError(f"there is no choice {unknown[0]!r}: the choices are {', '.join(allowed)}")
    values = {"record": detail, **{f"record_{name}": value for name, value in choices.items()}}
    return plan_of({name: _text(values.get(name)) for name in OPTION_NAMES})


def plan_of(options: dict[str, Any]) -> Plan:
    detail = options["record"] or "statistics"
    if detail not in DETAILS:
        raise OptionError(f"record must be one of {', '.join(DETAILS)} or off, not {detail!r}")
    steps, ranks, tokens = (_numbers(options[f"record_{noun}"], noun) for noun in ("steps", "ranks", "tokens"))
    modules, ops = Names(options["record_modules"]), Names(options["record_ops"])
    words = _words(options["record_only"])
    if ops and "operators" not in words:
        raise OptionError("operators were chosen by name, but only modules are to be recorded")
    return Plan(Detail[detail.upper()], steps, ranks, tokens, modules, ops, *_ends(options["record_range"]), words)


def _text(value: Any) -> str:
    if isinstance(value, range) and value:
        return f"{value[0]}-{value[-1]}/{value.step}"
    if isinstance(value, list | tuple | set):
        return ",".join(map(_text, value))
    return "" if value is None else str(value).strip()


def _numbers(text: str, noun: str) -> Steps | None:
    try:
        return Steps(text) if text else None
    except OptionError as error:
        raise OptionError(str(error).replace("selects no steps", f"selects no {noun}")) from None


def _words(text: str) -> frozenset[str]:
    given, known = set(split(text)), [word for pair in _PAIRS for word in pair]
    if unknown := sorted(given.difference(known)):
        raise OptionError(f"cannot record only {unknown[0]!r}: the choices are {', '.join(known)}")
    return frozenset(word for pair in _PAIRS for word in given.intersection(pair) or pair)


def _ends(text: str) -> tuple[End | None, End | None]:
    matches = [_END.fullmatch(each.strip()) for each in (text or "..").split("..")]
    ends = [End(Names(each[1]), int(each[2]) if each[2] else None) if each[1] else None for each in matches if each]
    if not len(matches) == len(ends) == 2 or any(each and each[2] and not each[1] for each in matches):
        raise OptionError(f"{text!r} is no range of calls: write it like blocks.2..blocks.4, softmax#3..head or head..")
    return ends[0], ends[1]
