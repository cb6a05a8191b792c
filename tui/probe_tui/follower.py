"""Which run is shown, and keeping up with it between key presses."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from probe_lsp.analysis.browsing.opened import Opened
from probe_lsp.analysis.streams import find_run, runs_at
from probe_lsp.errors import ProbeError
from probe_lsp.trace import layout
from probe_tui.focus import SECONDS_FOR_A_KEY, Focus
lazy from probe_lsp.daemon.watcher import Watcher

SECONDS_IN_A_SLICE = 0.008
SECONDS_BETWEEN_UPDATES = 0.4
SECONDS_BETWEEN_RESCANS = 2.0


class Follower:
    """`place` is a run, or a dump directory whose newest run is shown."""

    def __init__(self, place: Path, reference: Path | None) -> None:
        self.place, self._reference = place, reference
        self.focus: Focus | None = None
        # Why the run cannot be read.
        self.problem: str | None = None
        self.is_reading = True
        self._has_news = False
        self._wake = asyncio.Event()
        self._look()

    @property
    def directory(self) -> Path:
        """Where other runs may lie."""
        run = self.focus.opened.run.path if self.focus else self.place
        return run.absolute().parent if run != self.place or layout.is_run(run) else self.place

    def open(self, run: Path) -> None:
        """To choose the newest run is to follow the directory."""
        directory = self.directory
        self.place = directory if runs_at(directory)[-1:] == [run] else run
        self.focus = self._reference = None
        self._look()
        self.wake()

    def wake(self) -> None:
        self._wake.set()

    async def follow(self, on_change: Callable[[], object]) -> None:
        # The first screen is written by another thread, which decoding a large record would hold up.
        await asyncio.sleep(SECONDS_FOR_A_KEY)
        watcher = Watcher(self._hear, SECONDS_BETWEEN_RESCANS)
        try:
            while True:
                self._wake.clear()
                has_changed = self._has_news and self._look()
                watcher.watch({self.place: False} | ({self.focus.opened.run.path: True} if self.focus else {}))
                if await self._read() or has_changed:
                    on_change()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), 0.001 if self.is_reading else SECONDS_BETWEEN_UPDATES)
        finally:
            watcher.close()

    def _hear(self, path: Path | None) -> None:
        self._has_news = True

    def _look(self) -> bool:
        """Return whether anything has changed."""
        self._has_news = False
        before, has_changed = (self.focus, self.problem), False
        try:
            run = self._wanted_run()
            if self.focus and self.focus.opened.run.path == run:
                has_changed = self.focus.opened.refresh(SECONDS_IN_A_SLICE)
            else:
                self._reference, self.focus = self.focus.reference if self.focus else self._reference, None
                self.focus = Focus(Opened(run), None if run == self._reference else self._reference) if run else None
            self.problem = None
        except (ProbeError, OSError) as error:
            self.problem = str(error)
        return has_changed or before != (self.focus, self.problem)

    def _wanted_run(self) -> Path | None:
        try:
            return find_run(self.place)
        except ProbeError:
            return None

    async def _read(self) -> bool:
        """For about the time between two updates. Return whether there is more to show."""
        focus, was_reading = self.focus, self.is_reading
        if focus is None:
            self.is_reading = False
            return False
        course = focus.opened.course
        before, deadline = (course.revision, course.has_caught_up), time.monotonic() + SECONDS_BETWEEN_UPDATES
        try:
            while not (is_all := focus.opened.read(SECONDS_IN_A_SLICE)) and time.monotonic() < deadline:
                await asyncio.sleep(0.001)
                await asyncio.sleep(focus.seconds_to_wait())
        except (ProbeError, OSError) as error:
            self.problem, is_all = str(error), True
        self.is_reading = not is_all
        return (course.revision, course.has_caught_up) != before or self.is_reading or was_reading
