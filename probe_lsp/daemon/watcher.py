"""Hearing of changes in folders: at once from the operating system, and by the clock where that is deaf."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

# Not opening and closing, which a reader would cause itself.
_CHANGES = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileMovedEvent,
    events.FileDeletedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
]


class Watcher(events.FileSystemEventHandler):
    """`on_change` gets a changed path, or None when it is time to look at everything, as on a network file system.

    It is called from other threads, and must only pass the news on.
    """

    def __init__(self, on_change: Callable[[Path | None], object], seconds_between_rescans: float) -> None:
        self._on_change = on_change
        self._watches: dict[tuple[Path, bool, int], ObservedWatch] = {}
        self._deleted: set[Path] = set()
        self._closed = threading.Event()
        self._observer = Observer()
        self._observer.start()
        threading.Thread(target=self._tick, args=(seconds_between_rescans,), daemon=True).start()

    def watch(self, folders: Mapping[Path, bool]) -> None:
        """Watch these and no others, each with its subfolders or without. Call it again after any change.

        A folder that is missing, or that the system refuses to watch, is left to the rescans.
        """
        deleted, self._deleted = self._deleted, set()
        wanted = set()
        for folder, is_recursive in folders.items():
            with suppress(OSError):
                wanted.add((folder, is_recursive, folder.stat().st_ino))
        for key in [key for key in self._watches if key not in wanted or key[0] in deleted]:
            with suppress(KeyError, OSError):
                self._observer.unschedule(self._watches.pop(key))
        for key in wanted - self._watches.keys():
            with suppress(OSError):
                self._watches[key] = self._observer.schedule(self, str(key[0]), recursive=key[1], event_filter=_CHANGES)
                # What happened before the watch began was not heard.
                self._on_change(key[0])

    def close(self) -> None:
        self._closed.set()
        self._observer.stop()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        if isinstance(event, events.DirDeletedEvent):
            self._deleted.add(Path(os.fsdecode(event.src_path)))
        self._on_change(Path(os.fsdecode(event.dest_path or event.src_path)))

    def _tick(self, seconds: float) -> None:
        while not self._closed.wait(seconds):
            self._on_change(None)
