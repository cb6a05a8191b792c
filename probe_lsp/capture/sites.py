"""Where in the source a call was made."""

import linecache
import os
import re
import sysconfig
import zlib
from collections.abc import Callable
from enum import Enum
from itertools import islice
from types import CodeType, FrameType

import torch

import probe_lsp
from probe_lsp.analysis.phrases import INSTALLED
from probe_lsp.capture import notebook
from probe_lsp.trace.framing import storable
from probe_lsp.trace.records import LARGEST_SOURCE, Location, Record, Site, Source

LONGEST_LINE = 400
MOST_PLACES = 50_000

PROBE_DIRECTORY = os.path.dirname(probe_lsp.__file__) + os.sep
_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
_GENERATED = re.compile(r"<(frozen |eval_with_key|string>)|.*[/\\]torchinductor_")

Instruction = tuple[CodeType, int]
# Where a debugger can open: a frame, and the instruction and line that it was at.
Stop = tuple[FrameType, int, int]


class Owner(Enum):
    USER = 0
    LIBRARY = 1
    # torch, probe, the standard library and generated code: never where a user would look.
    MACHINERY = 2


def owner_of(file: str, module_name: str | None = None) -> Owner:
    if file == "<string>" and module_name == "__main__":
        return Owner.USER
    if file.startswith((_TORCH_DIRECTORY, PROBE_DIRECTORY)) or _GENERATED.match(file):
        return Owner.MACHINERY
    if INSTALLED.search(file):
        return Owner.LIBRARY
    return Owner.MACHINERY if file.startswith((_STANDARD_LIBRARY, _SCRIPTS)) else Owner.USER


class Place:
    """A site that is cheap to take, and is turned into lines and columns only when needed."""

    __slots__ = ("library", "site", "user")

    def __init__(self, user: Instruction | None, library: Instruction | None) -> None:
        self.user, self.library = user, library
        self.site: Site | None = None


class Sites:
    def __init__(self, define: Callable[[Record], None]) -> None:
        self._define = define
        self._owners: dict[str, Owner] = {}
        self._lines: dict[str, list[str]] = {}
        # By the name that locations give the file.
        self._located: dict[str, list[str]] = {}
        # By the code's id, which is faster than its hash; the place keeps the code alive.
        self._places: dict[tuple[int, ...], Place] = {}
        self.by_id: dict[int, Site] = {}
        self._sites: dict[tuple[Location | None, Location | None], Site] = {}

    def place(self, frame: FrameType | None, boundary: FrameType | None = None) -> Place:
        """The innermost user frame from `frame` outwards, and the innermost library frame inside that."""
        library: Instruction | None = None
        user: Instruction | None = None
        while frame is not None and frame is not boundary:
            code = frame.f_code
            owner = self._owners.get(code.co_filename) or self._meet_file(frame)
            if owner is Owner.USER:
                user = (code, frame.f_lasti)
                break
            if owner is Owner.LIBRARY and library is None:
                library = (code, frame.f_lasti)
            frame = frame.f_back
        return self._intern(user, library)

    def _intern(self, user: Instruction | None, library: Instruction | None) -> Place:
        key: tuple[int, ...] = (id(user[0]), user[1]) if user else ()
        if library:
            key += (id(library[0]), library[1])
        place = self._places.get(key)
        if place is None:
            if len(self._places) > MOST_PLACES:
                self._places.clear()
            place = self._places[key] = Place(user, library)
        return place

    def within(self, outer: Place, inner: Place) -> Place:
        """`inner`, which has no user frame of its own, as called from `outer`."""
        return outer if inner.library is None else self._intern(outer.user, inner.library)

    def stop(self, frame: FrameType | None, boundary: FrameType | None = None) -> Stop | None:
        while frame is not None and frame is not boundary:
            if (self._owners.get(frame.f_code.co_filename) or self._meet_file(frame)) is not Owner.MACHINERY:
                return frame, frame.f_lasti, frame.f_lineno
            frame = frame.f_back
        return None

    def site(self, place: Place) -> Site:
        if place.site is None:
            user, library = (each and self._locate(*each) for each in (place.user, place.library))
            if (user, library) not in self._sites:
                site = Site(len(self._sites), user, library)
                self._sites[user, library] = self.by_id[site.id] = site
                self._define(site)
            place.site = self._sites[user, library]
        return place.site

    def _meet_file(self, frame: FrameType) -> Owner:
        file = frame.f_code.co_filename
        owner = self._owners[file] = owner_of(file, frame.f_globals.get("__name__"))
        if owner is Owner.USER:
            self.snapshot(file)
        return owner

    def snapshot(self, file: str) -> list[str]:
        """The file's text when it was first met: it may be edited while the run goes on."""
        if file not in self._lines:
            linecache.checkcache(file)
            self._lines[file] = linecache.getlines(file)
        return self._lines[file]

    def lines_at(self, location: Location) -> list[str]:
        return self._located.get(location.file, [])[location.line - 1 : location.end_line]

    def _locate(self, code: CodeType, offset: int) -> Location:
        file, shift = code.co_filename, 0
        if cell := notebook.timed_cell(code):
            file, shift = cell[0], 1
            self._lines[file] = cell[1]
        lines = self.snapshot(file)
        first, last, start, end = next(islice(code.co_positions(), offset // 2, None))
        first = first or code.co_firstlineno
        first, last = first + shift, (last or first) + shift
        first_text, last_text = (lines[n - 1].rstrip("\r\n") if n <= len(lines) else "" for n in (first, last))
        column = len(first_text) - len(first_text.lstrip()) if start is None else _characters(first_text, start)
        end_column = len(last_text) if end is None else _characters(last_text, end)
        return self.location(file, first, column, last, end_column)

    def location(self, path: str, line: int, start: int, end_line: int, end: int) -> Location:
        """`start` and `end` count characters from 0. The file's text is stored with its first location."""
        lines, file = self.snapshot(path), _recorded_name(path)
        if file not in self._located:
            self._located[file] = lines
            if 0 < sum(map(len, lines)) <= LARGEST_SOURCE:
                self._define(Source(file, zlib.compress(storable("".join(lines)).encode())))
        text = lines[line - 1].rstrip("\r\n") if line <= len(lines) else ""
        return Location(file, line, start + 1, end_line, end + 1, storable(text[:LONGEST_LINE]))


def _recorded_name(file: str) -> str:
    return notebook.name_of_cell(file) or storable(file if file.startswith("<") else os.path.abspath(file))


def _characters(line: str, utf8_bytes: int) -> int:
    return len(line.encode(errors="replace")[:utf8_bytes].decode(errors="ignore")) if line else utf8_bytes
