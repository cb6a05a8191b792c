"""Waits that have an end, for work that a stalled file system or server could hold up for ever."""

import threading
from collections.abc import Callable
from contextlib import suppress

SECONDS_IN_A_TURN = 0.05


def wait_for(event: threading.Event, seconds: float, is_in_vain: Callable[[], bool] = lambda: False) -> bool:
    """In turns and not by the clock: a stopped process, or a long call that holds the GIL, gave the work no chance."""
    turns = 0
    while turns * SECONDS_IN_A_TURN < seconds and not is_in_vain() and not event.wait(SECONDS_IN_A_TURN):
        turns += 1
    return event.is_set()


def within[T](seconds: float, action: Callable[[], T], is_in_vain: Callable[[], bool] = lambda: False) -> T | None:
    """The result, or None if it fails or is late."""
    results: list[T] = []
    done = threading.Event()

    def attempt() -> None:
        with suppress(Exception):
            results.append(action())
        done.set()

    thread = threading.Thread(target=attempt, name="probe-errand", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        # A process that is exiting, or at its limit, gets no thread.
        attempt()
    else:
        if wait_for(done, seconds, is_in_vain):
            thread.join()
    return results[0] if results else None
