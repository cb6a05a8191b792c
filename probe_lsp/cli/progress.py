"""A bar on stderr for work that takes a while, at a terminal only."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from probe_lsp.analysis.run import SECONDS_UNTIL_A_BAR, Run

SECONDS_BETWEEN_REDRAWS = 0.1


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """It gives a function to call with the share that is done. The bar is gone afterwards."""

    @cache
    def bar() -> Callable[[float], None]:
        from rich.console import Console
        from rich.progress import Progress

        progress = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        task = stack.enter_context(progress).add_task(title, total=1)
        return lambda share: progress.update(task, completed=share)

    def show(share: float) -> None:
        if time.monotonic() > shown_from and sys.stderr.isatty():
            bar()(share)

    shown_from = time.monotonic() + SECONDS_UNTIL_A_BAR
    with ExitStack() as stack:
        yield show


def open_run(path: Path) -> Run:
    with progress_bar("indexing the run") as show:
        run = Run(path, SECONDS_BETWEEN_REDRAWS)
        while run.is_reading:
            show(run.share_read())
            run.refresh(SECONDS_BETWEEN_REDRAWS)
    return run
