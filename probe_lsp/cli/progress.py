"""A bar on stderr for work that takes a while, at a terminal only."""

import sys
import time
from pathlib import Path

lazy from rich import progress
lazy from rich.console import Console

from probe_lsp.analysis.run import SECONDS_UNTIL_A_BAR, Run

SECONDS_BETWEEN_REDRAWS = 0.1


class Bar:
    """It is gone at the end of its block."""

    def __init__(self) -> None:
        self._shown_from = time.monotonic() + SECONDS_UNTIL_A_BAR
        self._progress: progress.Progress | None = None

    def show(self, title: str, share: float) -> None:
        if self._progress is None and time.monotonic() > self._shown_from and sys.stderr.isatty():
            label = progress.TextColumn("{task.description}", markup=False)
            columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn(), label
            self._progress = progress.Progress(
                *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
            )
            self._task = self._progress.add_task(title, total=1)
            self._progress.start()
        if self._progress:
            self._progress.update(self._task, completed=share, description=title)

    def __enter__(self) -> Bar:
        return self

    def __exit__(self, *failure: object) -> None:
        if self._progress:
            self._progress.stop()


def open_run(path: Path) -> Run:
    with Bar() as bar:
        run = Run(path, SECONDS_BETWEEN_REDRAWS)
        while run.is_reading:
            bar.show("indexing the run", run.share_read())
            run.refresh(SECONDS_BETWEEN_REDRAWS)
    return run
