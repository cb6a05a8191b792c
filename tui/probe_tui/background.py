"""Work that may take long, off the thread that draws."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future


async def in_background[T](work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, it does not keep the program from quitting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
