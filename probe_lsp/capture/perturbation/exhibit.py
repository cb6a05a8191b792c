"""What a precision finding keeps of its calls: their operands in words, and their tensors for `probe repro`."""

from torch import Tensor

from probe_lsp.capture.checks import operand_of
from probe_lsp.capture.perturbation.operation import Operation
from probe_lsp.capture.perturbation.shadows import Shadows
from probe_lsp.numerics.exhibits import MOST_BYTES, Exhibit, MadeCall, exhibit_of
from probe_lsp.trace.calls import Claim
from probe_lsp.trace.records import Operand

MOST_OPERANDS = 4


def operands_of(operation: Operation) -> list[Operand]:
    return [operand_of(each) for each in (operation.floats or operation.tensors)[:MOST_OPERANDS]]


class Chain:
    """Copies of the latest calls that each took the result of the one before, with their other inputs' shadows."""

    def __init__(self, shadows: Shadows | None = None) -> None:
        self._shadows = shadows
        self._calls: list[MadeCall] = []
        self._exact: dict[int, Tensor] = {}
        self._last: tuple[Tensor, Tensor] | None = None
        self._begun: Operation | None = None

    def begin(self, operation: Operation) -> None:
        self._begun = None
        if not (self._last and any(each is self._last[0] for each in operation.tensors)):
            self._calls, self._exact, self._last = [], {}, None
        if sum(each.nbytes for each in operation.tensors) <= MOST_BYTES:
            self._begun = operation.changed(self._copy)

    def end(self, output: Tensor) -> None:
        begun = self._begun
        results = begun and begun.copied().again()
        if not (begun and results) or results[0].shape != output.shape:
            self._calls, self._exact, self._last = [], {}, None
            return
        result = results[0] if len(results) == 1 else results
        self._calls.append(MadeCall(begun.op, begun.args, begun.kwargs, result))
        self._last = (output, results[0])

    def exhibit(self, claim: Claim, error: float) -> Exhibit | None:
        if not self._last:
            return None
        return exhibit_of(claim, self._calls, self._last[1], exact=lambda each: self._exact.get(id(each)), error=error)

    def _copy(self, tensor: Tensor) -> Tensor:
        if self._last and tensor is self._last[0]:
            return self._last[1]
        copy = tensor.clone()
        if self._shadows and (shadow := self._shadows.get(tensor)):
            self._exact[id(copy)] = shadow.view(tensor).clone()
        return copy
