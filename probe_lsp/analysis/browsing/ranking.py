"""Perturbed calls ranked by the bits that they lose, with each mode's result side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from probe_lsp.analysis.browsing.branches import Branches, RollUp
from probe_lsp.analysis.browsing.series import Floats
from probe_lsp.analysis.operators import canonical
from probe_lsp.perturbation_plan import MODES
from probe_lsp.trace.records import Perturbed, PerturbedCall


@dataclass(slots=True, eq=False)
class RankedCall:
    """The calls of one operator at one site in one module. `call` is any of them."""

    call: PerturbedCall
    worst: dict[str, PerturbedCall] = field(default_factory=dict)
    layouts: dict[str, PerturbedCall] = field(default_factory=dict)

    def bits_lost(self, mode: str) -> float:
        return self.worst[mode].bits_lost if mode in self.worst else np.nan

    def timings(self) -> dict[str, float]:
        """For each layout, its time over that of the call as it was."""
        return {name: call.seconds / call.own_seconds for name, call in self.layouts.items() if call.own_seconds > 0}


class Ranking:
    def __init__(self, records: Sequence[Perturbed]) -> None:
        self.records = records
        self._calls: dict[tuple[int, str, str, str], RankedCall] = {}
        for record in records:
            for call in record.calls:
                key = call.site, call.module, canonical(call.op), call.phase
                ranked = self._calls.get(key) or self._calls.setdefault(key, RankedCall(call))
                if call.error >= ranked.worst.get(record.mode, call).error:
                    ranked.worst[record.mode] = call
                if call.variant:
                    ranked.layouts[call.variant] = call
        used = {record.mode for record in records if record.calls}
        self.modes = [mode for mode in MODES if mode in used] + sorted(used.difference(MODES))

    def ranked(self, mode: str) -> list[RankedCall]:
        """The worst first, and equals in the order in which they ran."""
        calls = list(self._calls.values())
        return [calls[index] for index in np.argsort([-each.bits_lost(mode) for each in calls], kind="stable")]

    def of_call(self, mode: str, site: int, module: str, op: str) -> float:
        ranked = self._calls.get((site, module, canonical(op), "forward"))
        return ranked.bits_lost(mode) if ranked else np.nan

    def of_branches(self, mode: str, branches: Branches) -> Floats:
        calls = self._calls.values()
        roll_up = RollUp(branches, [branches.at(each.call.module).index for each in calls])
        return roll_up.reduce(np.fmax, np.array([each.bits_lost(mode) for each in calls], float))
