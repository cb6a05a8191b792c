"""One mode's results for a step, folded into a row for each operator at each site of each module."""

from msgspec.structs import replace

from probe_lsp.analysis.precision_trail import spoiled_bits
from probe_lsp.capture.perturbation.side_run import Where
from probe_lsp.trace.records import Perturbed, PerturbedCall


class Results:
    def __init__(self) -> None:
        self._calls: dict[tuple[Where, str], PerturbedCall] = {}
        self.modules: dict[str, float] = {}
        self.count = 0

    def add(
        self,
        where: Where,
        dtype: str,
        bits: int,
        error: float,
        input_error: float = 0.0,
        variant: str = "",
        seconds: float = 0.0,
        own_seconds: float = 0.0,
    ) -> None:
        self.count += 1
        lost = spoiled_bits(error, bits)
        row = PerturbedCall(*where, dtype, 1, error, input_error, lost, variant, seconds, own_seconds)
        if earlier := self._calls.get((where, variant)):
            row = replace(
                row if error > earlier.error else earlier,
                calls=earlier.calls + 1,
                seconds=earlier.seconds + seconds,
                own_seconds=earlier.own_seconds + own_seconds,
            )
        self._calls[where, variant] = row

    def add_module(self, path: str, error: float) -> None:
        self.modules[path] = max(error, self.modules.get(path, 0.0))

    def record(self, step: int, mode: str, skipped: int) -> Perturbed:
        return Perturbed(step, mode, list(self._calls.values()), self.modules, skipped)
