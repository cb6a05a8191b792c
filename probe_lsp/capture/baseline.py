"""Which parameters and buffers are non-finite for a reason that is already known."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable

from torch import Tensor

from probe_lsp.numerics.norms import Norms, nonfinite_positions


class Baseline:
    def __init__(self) -> None:
        # From the start: masks, sentinels, and memory that was never initialised. By id; only the bad ones are kept.
        self._bad_from_birth: dict[int, weakref.ref[Tensor]] = {}
        self._seen: set[int] = set()
        self.blamed_buffers: dict[str, str] = {}
        self._cause: str | None = None
        self._spoiled_weight: weakref.ref[Tensor] | None = None

    def meet(self, tensors: Iterable[Tensor | None]) -> None:
        """Measure the tensors that are new."""
        new = [each for each in tensors if each is not None and id(each) not in self._seen]
        if new:
            if len(self._seen) > 1_000_000:
                self._seen.clear()
            self._seen.update(map(id, new))
            for position in nonfinite_positions(Norms(new).read()):
                self.excuse(new[position])

    def excuse(self, tensor: Tensor) -> None:
        self._bad_from_birth[id(tensor)] = weakref.ref(tensor)

    def was_born_bad(self, tensor: Tensor) -> bool:
        known = self._bad_from_birth.get(id(tensor))
        return known is not None and known() is tensor

    def gone_bad(self, tensors: list[Tensor | None]) -> list[Tensor]:
        bad = (tensors[position] for position in nonfinite_positions(Norms(tensors).read()))
        return [each for each in bad if each is not None and not self.was_born_bad(each)]

    def note_cause(self, finding: str | None, spoiled: Tensor | None = None) -> None:
        """This finding's values were on their way to the weights, or have reached `spoiled`."""
        self._cause, self._spoiled_weight = finding, None if spoiled is None else weakref.ref(spoiled)

    def open_cause(self) -> str | None:
        return self._cause

    def review_cause(self, parameters: list[Tensor | None]) -> None:
        """After a sound backward pass: forget the last fault if it has left the weights alone."""
        if self._cause:
            self.cause_of_spoiled_weights(parameters)

    def cause_of_spoiled_weights(self, parameters: list[Tensor | None]) -> tuple[str | None, list[Tensor]]:
        """The finding that the weights have been bad since, and the weights that have gone bad."""
        witness = self._spoiled_weight and self._spoiled_weight()
        if witness is not None and self._cause and not math.isfinite(Norms([witness]).read()[0]):
            return self._cause, [witness]
        bad = self.gone_bad(parameters)
        self._spoiled_weight = weakref.ref(bad[0]) if bad else None
        if not bad:
            self._cause = None
        return self._cause, bad

    def forget_tensors(self) -> None:
        self._bad_from_birth.clear()
        self._seen.clear()
        self._spoiled_weight = None
