"""Listing a project's folders, quickly enough to do it again and again."""

import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from probe_lsp.trace.layout import is_run_name
from probe_lsp.trace.msprobe_layout import is_dump, is_step_name

MOST_FOLDERS = 2000
# More than this is a data set.
MOST_ENTRIES = 5000
_NOT_THE_PROJECTS = {"node_modules", "site-packages", "__pycache__"}
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}


class Folder(NamedTuple):
    path: str
    scripts: frozenset[str]
    children: list[str]
    holds_runs: bool


class Folders:
    """Walks from the top down. A folder is listed again only when it has changed."""

    def __init__(self, roots: list[Path]) -> None:
        self.roots = roots
        self._listed: dict[str, tuple[int, Folder]] = {}

    def __iter__(self) -> Iterator[Folder]:
        waiting = deque(map(str, self.roots))
        for _ in range(MOST_FOLDERS):
            if not waiting:
                return
            path = waiting.popleft()
            try:
                changed = os.stat(path).st_mtime_ns
                known = self._listed.get(path)
                if known is None or known[0] != changed:
                    known = self._listed[path] = (changed, _list(path))
            except OSError:
                continue
            yield known[1]
            waiting += known[1].children


def _list(path: str) -> Folder:
    with os.scandir(path) as listing:
        entries = list(islice(listing, MOST_ENTRIES))
    names = {entry.name for entry in entries}
    # A tutorial's chapters are named as a dump's steps are.
    steps = set(filter(is_step_name, names))
    is_a_dump = any(is_dump(Path(path, name)) for name in sorted(steps)[:2])
    children = [
        entry.path
        for entry in entries
        if entry.is_dir(follow_symlinks=entry.name == ".probe")
        and entry.name not in _NOT_THE_PROJECTS
        and not is_run_name(entry.name)
        and not (is_a_dump and entry.name in steps)
        and (not entry.name.startswith(".") or "probe" in entry.name)
    ]
    is_searched = len(entries) < MOST_ENTRIES and names.isdisjoint(_ENVIRONMENT_MARKS)
    scripts = frozenset(name for name in names if name.endswith(".py"))
    return Folder(path, scripts, sorted(children) if is_searched else [], bool(steps) or any(map(is_run_name, names)))
