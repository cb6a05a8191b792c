"""Choosing steps by number, and modules and operators by name."""

import re
import sys
from fnmatch import fnmatchcase

from probe_lsp.errors import OptionError

_STEPS = re.compile(r"(\d{1,18})(?:(-)(\d{1,18})?(?:/([1-9]\d{0,17}))?)?", re.ASCII)


def split(text: str) -> list[str]:
    return [word for each in text.split(",") if (word := each.strip())]


class Steps:
    """Such as "0,4-6,100-/50": a step, a range with both its ends, and every 50th step from 100 on."""

    def __init__(self, text: str) -> None:
        self._ranges = [_range(word) for word in split(text) or [text]]

    def __contains__(self, step: int) -> bool:
        return any(step in each for each in self._ranges)


def _range(word: str) -> range:
    if word == "all":
        return range(sys.maxsize)
    if match := _STEPS.fullmatch(word):
        first, dash, last, stride = match.groups()
        if steps := range(int(first), int(last or first) + 1 if last or not dash else sys.maxsize, int(stride or 1)):
            return steps
    raise OptionError(f"{word!r} selects no steps: write them like 0,10-20,100-/50")


class Names:
    """Comma-separated shell patterns. They remember what they matched, since every call of a step asks."""

    def __init__(self, text: str) -> None:
        self.patterns = split(text)
        self._matching: dict[tuple[str, ...], list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def match(self, *names: str) -> bool:
        if names not in self._matching:
            self._matching[names] = [each for each in self.patterns if any(fnmatchcase(name, each) for name in names)]
        return bool(self._matching[names])

    def match_module(self, path: str, class_name: str) -> bool:
        return self.match(*module_names(path, class_name))

    def unused(self) -> list[str]:
        used = {pattern for patterns in self._matching.values() for pattern in patterns}
        return [each for each in self.patterns if each not in used]


def module_names(path: str, class_name: str) -> tuple[str, ...]:
    """Its class, its path and each end of that, so that `attn` selects `blocks.3.attn`."""
    parts = path.split(".")
    return class_name, *(".".join(parts[start:]) for start in range(len(parts)))


def unmatched(modules: Names, operators: Names) -> list[str]:
    both = (("module", modules), ("operator", operators))
    return [f"no {noun} matched {pattern!r}" for noun, names in both for pattern in names.unused()]
