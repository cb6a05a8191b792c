"""A kernel and a reference with the tensors to call them on, and one such call with its backward pass."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probe_lsp.checking import layouts, values
from probe_lsp.checking.layouts import CONTIGUOUS, Placement
from probe_lsp.numerics.flat import is_inexact
from probe_lsp.numerics.torch_internals import version_of

OnTensors = Callable[[list[Tensor]], Any]
# With so few elements along a dimension, a normalised result is a constant and its gradient only rounding.
DEGENERATE_SIZE = 2


class Argument(NamedTuple):
    name: str
    values: Tensor
    placement: Placement
    requires_grad: bool


@dataclass
class Trial:
    kernel: OnTensors
    reference: OnTensors
    arguments: list[Argument]
    device: torch.device
    seed: int = 0
    # Set when the kernel is its own reference, which then runs only in float64 and on the CPU.
    is_own_reference: bool = False
    # A dtype that the kernel is meant to compute in although no tensor has it, as under autocast.
    computes_in: torch.dtype | None = None
    is_elementwise: bool = False
    # Whether the values are so plain that an infinity in the reference's result is meant, and no overflow.
    has_plain_values: bool = False
    # Whether the values are as they were meant, so that a result that hinges on their last bit is no excuse.
    has_exact_values: bool = False
    gradient_layout: str = CONTIGUOUS
    gradient_values: str = "normal"
    # Other data to call the kernel on, before its call and between that and its backward pass.
    decoy: list[Tensor] | None = None
    # The same data in slightly larger shapes.
    neighbours: Callable[[], Iterable[list[Tensor]]] = tuple

    @property
    def values(self) -> list[Tensor]:
        return [each.values for each in self.arguments]

    @functools.cached_property
    def has_nan(self) -> bool:
        return any((each != each).any() for each in self.values)

    def incoming(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The gradients that flow into outputs of these shapes and dtypes."""
        generator, inf = torch.Generator("cpu").manual_seed(self.seed), float("inf")
        return [
            layouts.as_it_will_be(
                values.floats(self.gradient_values, each.shape, each.dtype, -inf, inf, generator),
                layouts.placement(self.gradient_layout, each.shape),
            )
            for each in outputs
        ]


class Pass:
    """A call on copies of `data`. They are laid out as the trial's arguments say, or else are contiguous."""

    def __init__(
        self,
        trial: Trial,
        function: OnTensors,
        data: Sequence[Tensor],
        device: torch.device,
        differentiable: bool,
        is_laid_out: bool = True,
    ) -> None:
        self._layout = trial.gradient_layout if is_laid_out else CONTIGUOUS
        self.inputs: list[Tensor] = []
        self._memories: list[tuple[Tensor, Tensor]] = []
        for argument, tensor in zip(trial.arguments, data, strict=True):
            if is_laid_out:
                tensor, memory = layouts.laid_out(tensor.to(device), argument.placement)
            else:
                tensor = memory = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
            self.inputs.append(tensor.requires_grad_(differentiable and argument.requires_grad))
            self._memories.append((memory, memory.detach().clone()))
        self._leaves = [each for each in self.inputs if each.requires_grad]
        self._versions = [version_of(each) for each in self.inputs]
        self.outputs = _tensors_of(function(list(self.inputs)))
        self.has_changed_gradient = False

    def written(self) -> list[int]:
        """The inputs that it wrote to, whether or not that changed them."""
        moved = {number for number, each in enumerate(self.inputs) if version_of(each) != self._versions[number]}
        return sorted(moved.union(self.changed()))

    def changed(self) -> list[int]:
        """The inputs whose memory, or the memory around them, is not as it was."""
        return [number for number, pair in enumerate(self._memories) if not has_same_bits(*pair)]

    def results(self, written: Sequence[int]) -> list[Tensor]:
        return [each.detach() for each in (*self.outputs, *(self.inputs[number] for number in written))]

    def gradients(self, outputs: Sequence[int], incoming: Sequence[Tensor]) -> list[Tensor]:
        """Of the inputs that require one, with zeros for one that it leaves out."""
        roots = [self.outputs[each] for each in outputs]
        if not roots:
            return []
        placed = [
            layouts.laid_out(each.to(root.device, root.dtype), layouts.placement(self._layout, root.shape))
            for each, root in zip(incoming, roots, strict=True)
        ]
        before = [memory.clone() for _, memory in placed]
        found = torch.autograd.grad(roots, self._leaves, [tensor for tensor, _ in placed], materialize_grads=True)
        self.has_changed_gradient = not all(map(has_same_bits, before, (memory for _, memory in placed), strict=False))
        return [each.detach().to_dense() for each in found]


def doubled(data: list[Tensor], along: list[list[bool]]) -> Iterator[list[Tensor]]:
    """Each tensor at twice its size in the chosen dimensions: with the same values again, and with other ones."""
    for factor in (1.0, -0.7):
        larger = []
        for tensor, chosen in zip(data, along, strict=True):
            for dimension in itertools.compress(itertools.count(), chosen):
                tensor = torch.cat([tensor, tensor * factor if is_inexact(tensor) else tensor], dimension)
            larger.append(tensor)
        yield larger


def has_same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.detach().reshape(-1).view(torch.uint8), other.detach().reshape(-1).view(torch.uint8))


def _tensors_of(result: Any) -> list[Tensor]:
    match result:
        case Tensor():
            return [result]
        case bool() | int():
            return [torch.tensor(result)]
        case float():
            return [torch.tensor(result, dtype=torch.float64)]
        case Mapping():
            return _tensors_of([result[key] for key in sorted(result, key=str)])
        case list() | tuple():
            return [tensor for each in result for tensor in _tensors_of(each)]
    return []
