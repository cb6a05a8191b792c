"""Bringing all ranks to the end of the same step, so that none is left waiting in a collective."""

import math
import threading

import msgspec

from probe_lsp.capture.peers import Peers, Position, polling

# A rank that has been in one collective for this long is taken to wait for those that are held.
SECONDS_UNTIL_STUCK = 3.0


class Presence(msgspec.Struct, frozen=True):
    request: int
    position: Position
    is_held: bool


class Meeting:
    """Each rank holds at the end of its step, and takes another for as long as some rank has begun that one."""

    def __init__(self, peers: Peers, request: int, seconds: float) -> None:
        """`seconds` is how long this rank may be held for one that does not come."""
        self._peers, self._request, self._seconds = peers, request, seconds
        self._changed = threading.Condition()
        self._is_held = self._is_over = False

    def hold(self) -> bool:
        """At the end of a step. Return whether the meeting is over; if not, this rank is behind and must go on."""
        with self._changed:
            self._is_held = True
            # `attend` keeps the time too, but may be stuck in a stalled file system.
            limit = None if self._seconds == math.inf else self._seconds + 1
            has_answer = self._changed.wait_for(lambda: self._is_over or not self._is_held, limit)
            self._is_over |= not has_answer
            return self._is_over

    def end(self) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify()

    def attend(self) -> None:
        """On a thread of its own, which can speak for a rank that is in the middle of a step."""
        peers, posted, held_since = self._peers, None, 0.0
        unchanged_since: dict[int, tuple[Presence, float]] = {}
        try:
            for now in polling(math.inf):
                is_held = self._is_held
                own = Presence(self._request, peers.position(), is_held)
                if own != posted:
                    peers.post("meeting", posted := own)
                    held_since = now
                expected = peers.watched()
                others = {
                    rank: each
                    for rank, each in peers.read("meeting", Presence, expected).items()
                    if each.request == self._request
                }
                for rank, each in others.items():
                    if rank not in unchanged_since or unchanged_since[rank][0] != each:
                        unchanged_since[rank] = (each, now)
                stuck = [each for each, since in unchanged_since.values() if now > since + SECONDS_UNTIL_STUCK]
                everyone = [own, *others.values()]
                if self._is_over or peers.has_left or (is_held and now > held_since + self._seconds):
                    return
                if is_held and (_is_behind(own, everyone) or _is_awaited(own, stuck)):
                    with self._changed:
                        self._is_held = False
                        self._changed.notify()
                elif others.keys() == expected and all(
                    each.is_held and not _is_behind(each, everyone) for each in everyone
                ):
                    return
        finally:
            self.end()


def _is_behind(own: Presence, others: list[Presence]) -> bool:
    """Step numbers alone prove nothing, since ranks may count differently; nor can an old word show a lead."""
    here = own.position
    counts = any(here.collectives.values())
    return any(each.position.step > here.step and (each.position.lead_over(here) > 0 or not counts) for each in others)


def _is_awaited(own: Presence, stuck: list[Presence]) -> bool:
    """By a rank that counts its steps lower or, in a pipeline, one that sends and receives less often."""
    here = own.position
    return any(
        each.position.lead_over(here) > 0 or (each.position.step > here.step and not each.position.is_level_with(here))
        for each in stuck
        if not each.is_held
    )
