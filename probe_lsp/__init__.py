"""probe names the expression that broke the numbers in a PyTorch program."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

TYPE_CHECKING = False
if TYPE_CHECKING:
    from probe_lsp.capture.recording.loading import Loaded

__version__ = "0.3.0"
__all__ = ["load", "record", "save", "start", "stop", "watch"]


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
    record_steps: int | str | Sequence[int | str] | None = None,
    record_ranks: int | str | Sequence[int | str] | None = None,
    record_tokens: int | str | Sequence[int | str] | None = None,
    record_modules: str | list[str] | None = None,
    record_ops: str | list[str] | None = None,
    record_range: str | None = None,
    record_only: str | list[str] | None = None,
    against: str | os.PathLike[str] | None = None,
    against_calls: int | None = None,
) -> str:
    """Watch this process's training and return the run's directory. Options and defaults are those of `probe run`.

    Under `probe run`, that run goes on and its directory is returned. So does one that `start` began, unless this call
    asks for something else.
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
    run = lifecycle.live_run() or start(dir, **options)  # type: ignore[arg-type]
    try:
        yield run
    except Exception as error:
        if not was_watching and (hooks := lifecycle.current()):
            hooks.examine(error)
        raise
    finally:
        if not was_watching:
            stop()


def record(detail: str = "statistics", **choices: object) -> AbstractContextManager[str]:
    """Record the calls in a block. The choices are those of `probe run --record-...`, such as `modules="attn"`."""
    from probe_lsp.capture.recording import api

    return api.record(detail, choices)


def save(value: object, name: str, *, gradient: bool = True) -> None:
    """Record a tensor, a number, a string or a nest of them, and each tensor's gradient. `probe show` lists them."""
    from probe_lsp.capture.recording import api

    api.save(value, name, gradient)


def load(name: str = "*", path: str | os.PathLike[str] | None = None, **choices: object) -> list[Loaded]:
    """The recorded calls and saved values with this name. `steps`, `ranks`, `tokens` and `modules` narrow them."""
    from probe_lsp.capture.recording import loading

    return loading.load(name, path, choices)
