"""The thread that may be stuck in a stalled file system, so that no other has to be."""

import errno
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue

from probe_lsp.capture.waiting import wait_for

SECONDS_UNTIL_STALLED = 3.0
SLOWEST_BYTES_A_SECOND = 10 << 20


class Disk:
    """For one caller. A thread pool would not do: Python waits for its threads at exit."""

    def __init__(self) -> None:
        self._errands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._thread = threading.Thread(target=self._serve, name="probe-disk", daemon=True)
        self._thread.start()

    def do[T](self, action: Callable[[], T], size: int = 0) -> T:
        """Raises TimeoutError if it is late, and then at once for every action until that one has come back."""
        outcome: Future[T] = Future()

        def errand() -> None:
            try:
                outcome.set_result(action())
            except Exception as error:
                outcome.set_exception(error)
            self._is_idle.set()

        if self._is_idle.is_set():
            self._is_idle.clear()
            self._errands.put(errand)
            if wait_for(self._is_idle, SECONDS_UNTIL_STALLED + size / SLOWEST_BYTES_A_SECOND):
                return outcome.result()
        raise TimeoutError(errno.ETIMEDOUT, "The file system does not answer")

    def close(self, if_it_comes_back: Callable[[], None]) -> None:
        is_stalled = not self._is_idle.is_set()
        if is_stalled:
            self._errands.put(if_it_comes_back)
        self._errands.put(None)
        if not is_stalled:
            self._thread.join()

    def _serve(self) -> None:
        for errand in iter(self._errands.get, None):
            with suppress(Exception):
                errand()
