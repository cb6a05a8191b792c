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
    perturb: bool | str | list[str] | None = None,
    perturb_steps: int | str | list[int | str] | None = None,
    perturb_modules: str | list[str] | None = None,
    perturb_ops: str | list[str] | None = None,
    perturb_backward: bool | None = None,
    perturb_memory: int | str | None = None,
    fix: str | list[str] | None = None,
    record: str | None = None,
    record_steps: object = None,
    record_ranks: object = None,
    record_tokens: object = None,
    record_modules: object = None,
    record_ops: object = None,
    record_range: object = None,
    record_only: object = None,
    against: str | os.PathLike[str] | None = None,
    against_calls: int | None = None,
) -> str:
    """Watch this process's training and return the run's directory. Options and defaults are those of `probe run`.

    If probe is already watching, as under `probe run`, that run goes on and its directory is returned.
    """
    against = against and os.fspath(against)
    options = {name: value for name, value in locals().items() if name != "dir"}
    from probe_lsp.capture import lifecycle

    return lifecycle.start_new_run(dir, **options)


def stop() -> None:
    """Finish the trace, print the summary and remove every hook. Does nothing if probe is not watching."""
    from probe_lsp.capture import lifecycle

    lifecycle.stop()


@contextmanager
def watch(dir: str | os.PathLike[str] | None = None, **options: object) -> Iterator[str]:
    """`start` and `stop` around a block. A run that was already going on is left running."""
    from probe_lsp.capture import lifecycle

    was_watching = lifecycle.is_watching()
    run = start(dir, **options)  # type: ignore[arg-type]
    try:
        yield run
    finally:
        if not was_watching:
            stop()
