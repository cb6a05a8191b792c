"""Sites from msprobe's stacks, which give a line and its text without the indent, but no columns."""

import re
from collections.abc import Callable

from probe_lsp.analysis.phrases import INSTALLED
from probe_lsp.trace.limits import LONGEST_NAME
from probe_lsp.trace.records import Location, Site

_FRAME = re.compile(r"File (.*), line (\d{1,9}), in .*?, \n ?(.*)", re.DOTALL)
_MACHINERY = re.compile(rf"{INSTALLED.pattern}(?:torch|torch_npu|msprobe)[/\\]|^<frozen |^<eval_with_key")
_STANDARD_LIBRARY = re.compile(r"[/\\]lib[/\\]python\d[\d.]*[/\\]")
_COMMENT = re.compile(r"""\s+#[^"']*$""")
LONGEST_LINE = 400


class Sites:
    def __init__(self, define: Callable[[Site], None]) -> None:
        self._define = define
        self._by_stack: dict[tuple[str, ...], Site] = {}
        self._sites: dict[tuple[Location | None, Location | None], Site] = {}

    def site(self, frames: list[str]) -> Site:
        stack = tuple(frames)
        if stack not in self._by_stack:
            places = _places(frames)
            if places not in self._sites:
                self._sites[places] = Site(len(self._sites), *places)
                self._define(self._sites[places])
            self._by_stack[stack] = self._sites[places]
        return self._by_stack[stack]


def _places(frames: list[str]) -> tuple[Location | None, Location | None]:
    library = None
    for frame in filter(None, (_FRAME.match(frame[:LONGEST_NAME]) for frame in frames)):
        file, line, text = frame[1], int(frame[2]), frame[3].strip()[:LONGEST_LINE]
        if _MACHINERY.search(file):
            continue
        place = Location(file, line, 1, line, len(_COMMENT.sub("", text)) + 1, text)
        if INSTALLED.search(file):
            library = library or place
        elif not _STANDARD_LIBRARY.search(file):
            return place, library
    return None, library
