"""Settling among the ranks which of them reports a fault that many have seen."""

from enum import IntEnum

import msgspec

from probe_lsp.capture.peers import Patience, Peers, Position, polling

# For a rank that is alive and still replaying. The others would wait for it in their next collective anyway.
LONGEST_WAIT_SECONDS = 120.0


class Standing(IntEnum):
    """What a rank knows of a fault. The lowest reports it."""

    BORN_HERE = 0
    # Not located, but seen in values that are this rank's alone.
    SEEN_HERE = 1
    # In values that ranks share.
    SHARED = 2
    RECEIVED = 3
    HARMLESS = 4


class Word(msgspec.Struct, frozen=True):
    """A rank's latest fault. It has no standing while the rank is still looking."""

    position: Position
    standing: Standing | None


class Claim(msgspec.Struct, frozen=True):
    """A rank's latest finding."""

    position: Position
    standing: Standing
    finding: str
    is_error: bool


class Blame:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._is_busy = False
        self._beats = 0
        self._claim: Claim | None = None

    def poll(self) -> None:
        if self._is_busy:
            self._beats += 1
            self._peers.post("beat", self._beats)

    def announce(self, standing: Standing | None) -> None:
        self._is_busy = standing is None
        self._peers.tell("word", Word(self._peers.position(), standing))

    def claim(self, finding: str, standing: Standing, is_error: bool) -> None:
        claim = Claim(self._peers.position(), standing, finding, is_error)
        if claim != self._claim:
            self._claim = claim
            self._peers.tell("claim", claim)

    def claim_of_another(self, standing: Standing, may_be_old: bool) -> Claim | None:
        """The finding that accounts for what this rank has seen, if another has or is about to have one."""
        if standing is Standing.BORN_HERE:
            return None
        here, self._is_busy = self._peers.position(), True
        try:
            return self._peers.job.within(LONGEST_WAIT_SECONDS, lambda: self._wait(here, standing, may_be_old))
        finally:
            self._is_busy = False

    def _wait(self, here: Position, standing: Standing, may_be_old: bool) -> Claim | None:
        peers, patience = self._peers, Patience(self._peers)
        for _ in polling(LONGEST_WAIT_SECONDS):
            others = peers.watched()
            # Read before the claims, so that no rank's claim slips between the two.
            words = {
                rank: word.standing
                for rank, word in peers.read("word", Word, others).items()
                if _is_now(word.position, here)
            }
            claims = [
                claim
                for claim in peers.read("claim", Claim, peers.with_word_on("claim")).values()
                if may_be_old or _accounts_for(claim, here, standing)
            ]
            if claims:
                return min(claims, key=lambda claim: (-claim.position.step, claim.standing))
            ahead = [
                rank for rank, theirs in words.items() if theirs is None or (theirs, rank) < (standing, peers.rank)
            ]
            if (not ahead and words.keys() == others) or patience.has_run_out(ahead):
                break
        return None


def _is_now(theirs: Position, here: Position) -> bool:
    return theirs.step == here.step or theirs.is_level_with(here)


def _accounts_for(claim: Claim, here: Position, standing: Standing) -> bool:
    if _is_now(claim.position, here):
        return claim.standing <= standing
    # Weights and buffers carry a fault to other ranks in the step after.
    return claim.position.step == here.step - 1
