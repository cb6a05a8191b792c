"""probe names the expression that broke the numbers in a PyTorch program."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

__version__ = "0.1.0"
__all__ = ["start", "stop", "watch"]


def start(
    dir: str | os.PathLike[str] | None = None,
    *,
    deep: str | None = None,
    on_fault: str | None = None,
    replay: bool | None = None,
    max_size: int | str | None = None,
) -> str:
    """Watch this process's training and return the run's directory. Options and defaults are those of `probe run`.

    If probe is already watching, as under `probe run`, that run goes on and its directory is returned.
    """
    from probe_lsp.capture import lifecycle

    return lifecycle.start_new_run(dir, deep=deep, on_fault=on_fault, replay=replay, max_size=max_size)


def stop() -> None:
    """Finish the trace, print the summary and remove every hook. Does nothing if probe is not watching."""
    from probe_lsp.capture import lifecycle

    lifecycle.stop()


@contextmanager
def watch(dir: str | os.PathLike[str] | None = None, **options: str | int | bool) -> Iterator[str]:
    """`start` and `stop` around a block. A run that was already going on is left running."""
    from probe_lsp.capture import lifecycle

    was_watching = lifecycle.is_watching()
    run = start(dir, **options)  # type: ignore[arg-type]
    try:
        yield run
    finally:
        if not was_watching:
            stop()
