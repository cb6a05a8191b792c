"""Measurements that were started and are judged once their numbers arrive."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from probe_lsp.capture.models import Root
from probe_lsp.capture.sites import Place
from probe_lsp.capture.tape import Call, Use
from probe_lsp.numerics.flat import dtype_name, shape_of
from probe_lsp.numerics.norms import Norms
from probe_lsp.numerics.statistics import measure
from probe_lsp.trace.records import Operand


@dataclass(slots=True)
class ForwardCheck:
    """`norms` covers the losses or outputs, the buffers, the gradients and the loss scale, in that order."""

    step: int
    norms: Norms
    targets: list[Use]
    calls: list[Call]
    roots: list[Root]
    buffer_count: int
    place: Place
    # The rest is for a backward pass. `seeds` is None for a call that has none.
    seeds: list[Tensor | None] | None = None
    parameters: list[Tensor | None] = field(default_factory=list)
    earlier_buffers: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    loss_scale: float = 1.0
    is_scaled: bool = False
    keeps_graph: bool = False
    # The call that is still running, when the backward pass is inside it.
    enclosing: Call | None = None


@dataclass(slots=True)
class UpdateCheck:
    """`norms` covers `tensors`: weights, optimizer state or gradients that the program wrote to."""

    step: int
    norms: Norms
    tensors: list[Tensor]
    place: Place | None
    optimizer: Optimizer | None = None
    # The last recorded write to each tensor, for an update made by hand.
    writes: list[Call | None] = field(default_factory=list)
    # Those of `optimizer.step`, for as long as its gradients are still there.
    arguments: tuple[Any, Any] | None = None


Check = ForwardCheck | UpdateCheck


def operand_of(tensor: Tensor) -> Operand:
    return Operand(dtype_name(tensor), shape_of(tensor), measure(tensor))
