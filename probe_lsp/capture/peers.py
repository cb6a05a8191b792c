"""Word between the ranks of a job, through files. No collective is used, and every wait has an end."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from probe_lsp.capture.job import SECONDS_OF_GRACE, Job
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.trace import layout

# How long a rank is waited for that shows no sign of life.
PATIENCE_SECONDS = 5.0


class Position(msgspec.Struct, frozen=True):
    """How far a rank has come. Ranks count steps differently after uneven inputs, or if they were hooked in turn."""

    step: int
    collectives: dict[str, int]

    def lead_over(self, other: Position) -> int:
        """In collectives, in the shared group where that is largest."""
        shared = self.collectives.keys() & other.collectives.keys()
        return max((self.collectives[group] - other.collectives[group] for group in shared), default=0)

    def is_level_with(self, other: Position) -> bool:
        return any(self.collectives.values()) and not self.lead_over(other) and not other.lead_over(self)


class Peers:
    """Each rank has one file for each topic. `post` and `read` may block; the training thread uses `job.within`."""

    def __init__(self, job: Job, rank: int, step: Callable[[], int]) -> None:
        assert job.folder
        self.job, self._folder, self.rank, self._step = job, job.folder, rank, step
        # The topics that hold tensors, and the step in which each was posted.
        self.passing: dict[str, int] = {}
        self.has_left = False

    def position(self) -> Position:
        groups = internals.process_groups()
        return Position(self._step(), {name: internals.collectives_in(group) for name, group in groups.items()})

    def path(self, topic: str, rank: int | None = None) -> Path:
        return self._folder / f"{topic}.{self.rank if rank is None else rank}"

    def post(self, topic: str, value: object, rank: int | None = None) -> None:
        with suppress(OSError):
            self.job.make_folder()
            layout.replace_file(self.path(topic, rank), msgspec.msgpack.encode(value))

    def tell(self, topic: str, value: object) -> None:
        """`post` for the training thread."""
        self.job.within(PATIENCE_SECONDS, lambda: self.post(topic, value))

    def withdraw(self, topic: str) -> None:
        with suppress(OSError):
            self.path(topic).unlink()

    def sweep(self) -> None:
        """Delete the tensors that nobody needs: no rank gets two steps ahead of one that is still replaying."""
        for topic, step in list(self.passing.items()):
            if self.has_left or step + 1 < self._step():
                self.withdraw(topic)
                self.passing.pop(topic, None)

    def read[T](self, topic: str, kind: type[T], ranks: Iterable[int]) -> dict[int, T]:
        found = {}
        for rank in ranks:
            with suppress(OSError, msgspec.DecodeError):
                found[rank] = msgspec.msgpack.decode(self.path(topic, rank).read_bytes(), type=kind)
        return found

    def with_word_on(self, topic: str) -> set[int]:
        """The other ranks that have posted on it."""
        try:
            names = [name.partition(".") for name in os.listdir(self._folder)]
        except OSError:
            return set()
        return {int(rank) for start, _, rank in names if start == topic and rank.isdecimal()} - {self.rank}

    def arrive(self) -> None:
        self.job.within(SECONDS_OF_GRACE, self.stay)

    def stay(self) -> None:
        """In the background too, since the folder may have been full or deleted."""
        if not self.path("watched").exists() and not self.has_left:
            self.post("watched", True)

    def leave(self) -> None:
        self.has_left = True
        self.withdraw("watched")
        self.sweep()

    def watched(self) -> set[int]:
        """The other ranks that probe is in, and that share this directory."""
        return self.with_word_on("watched")


class Patience:
    """A rank that is busy with a fault beats, and is waited for as long as it does."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._beats: dict[int, int] = {}
        self._last_sign = time.monotonic()

    def has_run_out(self, awaited: Iterable[int]) -> bool:
        if (beats := self._peers.read("beat", int, awaited)) != self._beats:
            self._beats, self._last_sign = beats, time.monotonic()
        return time.monotonic() > self._last_sign + PATIENCE_SECONDS


def polling(seconds: float) -> Iterator[float]:
    """The time so far, at once and then ever less often, until `seconds` have passed."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < seconds:
        yield waited
        time.sleep(min(0.5, 0.002 + waited / 10))
