"""Which file on this machine a recorded path stands for."""

import operator
import os
import re
import sys
import tokenize
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from probe_lsp.source.edits import split_lines
from probe_lsp.source.folders import Folders
from probe_lsp.trace.records import LARGEST_SOURCE

# The share of a snapshot's lines that a file must still have to be taken for it.
LEAST_LIKENESS = 0.5
_INSTALLED = ("site-packages", "dist-packages")


def read_lines(path: Path) -> list[str] | None:
    """None for what is no Python source of a sane size: a trace may name any path."""
    try:
        if not path.is_file() or path.stat().st_size > LARGEST_SOURCE:
            return None
        with tokenize.open(path) as file:
            return split_lines(file.read())
    except OSError, SyntaxError, ValueError:
        return None


def likeness(snapshot: Sequence[str], lines: Sequence[str]) -> float:
    old, new = (set(filter(None, map(str.strip, each))) for each in (snapshot, lines))
    return len(old & new) / max(len(old), 1)


def find_file(
    recorded: str, snapshot: Sequence[str], folders: Folders, mappings: Mapping[str, str], run: Path
) -> Path | None:
    """By the user's mappings, else in place, else by content and the end of the path, for a trace from elsewhere.

    Of two copies that are as good, it is the one nearer to the run.
    """
    found = None if "\0" in recorded else _search(os.path.normpath(recorded), snapshot, folders, mappings, run)
    # A trace may name any file, and only Python's are of interest outside the project.
    real = Path(os.path.realpath(found)) if found else None
    is_inside = real and any(real.is_relative_to(os.path.realpath(root)) for root in folders.roots)
    return found if real and (is_inside or real.suffix == ".py") else None


def _search(
    recorded: str, snapshot: Sequence[str], folders: Folders, mappings: Mapping[str, str], run: Path
) -> Path | None:
    parts = _parts(recorded)
    for prefix in sorted(mappings, key=len, reverse=True):
        if parts[: len(start := _parts(prefix))] == start:
            return Path(mappings[prefix], *parts[len(start) :])
    if not parts or recorded.startswith("<"):
        return None
    in_place = Path(recorded) if os.path.isabs(recorded) and os.path.isfile(recorded) else None
    for root in folders.roots:
        # The editor may have reached the folder through a link, and knows its files by that name.
        for name in (root, os.path.realpath(root)):
            if in_place and in_place.is_relative_to(name):
                return root / in_place.relative_to(name)
    if installed := [index for index, part in enumerate(parts) if part in _INSTALLED]:
        candidates = [] if in_place else [Path(entry, *parts[installed[-1] + 1 :]) for entry in sys.path]
    else:
        candidates = [root.joinpath(*parts[index:]) for root in folders.roots for index in range(len(parts))]
        candidates += [Path(folder.path, parts[-1]) for folder in folders if parts[-1] in folder.scripts]

    def nearness(path: Path) -> int:
        return _common_start(run.parts, path.parts)

    scores = {
        path: (lines == snapshot, _common_start(parts[::-1], path.parts[::-1]), alike, nearness(path))
        for path in dict.fromkeys(candidates)
        if (lines := read_lines(path)) and (alike := likeness(snapshot, lines)) >= LEAST_LIKENESS
    }
    if scores or in_place is None:
        return max(scores, key=scores.__getitem__, default=None)
    return in_place if likeness(snapshot, read_lines(in_place) or ()) >= LEAST_LIKENESS else None


def _common_start(one: Sequence[str], other: Sequence[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other, strict=False)))


def _parts(path: str) -> list[str]:
    """Of a path from any operating system."""
    return [part for part in re.split(r"[/\\]", path) if part not in ("", "..")]
