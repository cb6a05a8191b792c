"""Which parameters and buffers are non-finite for a reason that is already known."""

import weakref
from collections.abc import Callable, Iterable

from torch import Tensor

from probe_lsp.numerics.norms import Norms, nonfinite_positions

MOST_IDS = 1_000_000


class Baseline:
    def __init__(self) -> None:
        # From the start: masks, sentinels, and memory that was never initialised. By id; only the bad ones are kept.
        self._bad_from_birth: dict[int, weakref.ref[Tensor]] = {}
        self._seen: set[int] = set()
        self._written_soundly: set[int] = set()
        # By id. It outlasts `cause` for weights that training does not use, such as an average's.
        self._blamed_weights: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self.blamed_buffers: dict[str, str] = {}
        self.cause: str | None = None
        self.cause_step = 0
        # It outlasts `cause`, which a rank forgets once its own shards and its batch are sound.
        self.last_cause: str | None = None
        self._witness: weakref.ref[Tensor] | None = None

    def meet(self, tensors: Iterable[Tensor | None]) -> None:
        """Measure the tensors that are new."""
        new = [each for each in tensors if each is not None and id(each) not in self._seen]
        if new:
            if len(self._seen) > MOST_IDS:
                self._seen.clear()
            self._seen.update(map(id, new))
            for position in nonfinite_positions(Norms(new).read()):
                self.excuse(new[position])

    def note_writes(self, tensors: list[Tensor], bad: list[int]) -> None:
        """A model that is kept up by writes alone, as an average of weights is, may not be called for a long time."""
        if len(self._written_soundly) > MOST_IDS:
            self._written_soundly.clear()
        self._written_soundly |= set(map(id, tensors)) - {id(tensors[position]) for position in bad}

    def has_met(self, tensor: Tensor) -> bool:
        return id(tensor) in self._seen or id(tensor) in self._written_soundly

    def excuse(self, tensor: Tensor) -> None:
        self._bad_from_birth[id(tensor)] = weakref.ref(tensor)

    def was_born_bad(self, tensor: Tensor) -> bool:
        known = self._bad_from_birth.get(id(tensor))
        return known is not None and known() is tensor

    def without_born_bad(self, tensors: list[Tensor | None]) -> list[Tensor | None]:
        """With None in place of each, since a model's mask would fail every check."""
        if not self._bad_from_birth:
            return tensors
        return [None if each is not None and self.was_born_bad(each) else each for each in tensors]

    def gone_bad(self, tensors: list[Tensor | None]) -> list[Tensor]:
        bad = (tensors[position] for position in nonfinite_positions(Norms(tensors).read()))
        return [each for each in bad if each is not None and not self.was_born_bad(each)]

    def note_cause(self, finding: str | None, step: int) -> None:
        """This finding's values have reached the weights, or were on their way."""
        self.cause, self.cause_step = finding, step
        self.last_cause = finding or self.last_cause

    def blame_weights(self, weights: list[Tensor]) -> None:
        if self.cause:
            self._blamed_weights |= {id(each): (weakref.ref(each), self.cause) for each in weights}

    def blame_for(self, weights: Iterable[Tensor | None]) -> str | None:
        """The finding that one of these is still bad from."""
        for key in self._blamed_weights.keys() & map(id, weights) if self._blamed_weights else ():
            reference, finding = self._blamed_weights[key]
            if nonfinite_positions(Norms([reference()]).read()):
                return finding
            del self._blamed_weights[key]
        return None

    def review_cause(self, step: int, parameters: Callable[[], list[Tensor | None]]) -> None:
        """After a sound backward pass: forget the last fault if it has left the weights alone."""
        if self.cause and step > self.cause_step and not self.spoiled_weights(parameters()):
            self.cause = None

    def spoiled_weights(self, parameters: list[Tensor | None]) -> list[Tensor]:
        """Once the cause is known, one weight that is still bad is evidence enough."""
        witness = self._witness() if self._witness and self.cause else None
        if witness is not None and any(each is witness for each in parameters) and self.gone_bad([witness]):
            return [witness]
        bad = self.gone_bad(parameters)
        self._witness = weakref.ref(bad[0]) if bad else None
        return bad

    def forget_tensors(self) -> None:
        self._bad_from_birth.clear()
        self._seen.clear()
        self._written_soundly.clear()
        self._blamed_weights.clear()
        self._witness = None
