"""The changes that the named modes make to a call's inputs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from probe_lsp.capture.perturbation.measuring import whole_error
from probe_lsp.capture.perturbation.operation import Operation, is_plain
from probe_lsp.capture.perturbation.shadows import exactly_widened, widest
from probe_lsp.numerics.error_metrics import significant_bits
from probe_lsp.numerics.flat import is_inexact

# A prime, so that the pattern does not line up with a tensor's rows.
_PATTERN_LENGTH = 8191
_DRAWS = 6
_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Noise:
    """The same in every run, and drawn from no generator of the program's."""

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        # Always towards zero, so that no value leaves a function's domain or overflows.
        self._steps = 2.0 * (1 + 2 * torch.randint(2, (2 * _PATTERN_LENGTH,), generator=generator, device="cpu"))
        self._uses = 0

    def added(self, tensor: Tensor, bits: int | None = None) -> Tensor:
        """Each value less 2 or 6 roundings to `bits`, by default the dtype's, so at least its last bit changes."""
        self._uses += 1
        start = self._uses * 1009 % _PATTERN_LENGTH
        unit = 2.0 ** -(bits or significant_bits(tensor.dtype))
        factors = (1 - unit * self._steps[start : start + _PATTERN_LENGTH].double()).to(tensor.device, tensor.dtype)
        noisy = tensor.clone()
        flat = noisy.as_strided((noisy.numel(),), (1,))
        whole = len(flat) - len(flat) % _PATTERN_LENGTH
        flat[:whole].view(-1, _PATTERN_LENGTH).mul_(factors)
        flat[whole:].mul_(factors[: len(flat) - whole])
        return noisy


def with_last_bit_flipped(tensor: Tensor) -> Tensor:
    """Zeros, infinities and NaN stay as they are."""
    if tensor.is_complex():
        return torch.view_as_complex(with_last_bit_flipped(torch.view_as_real(tensor)).contiguous())
    limits = torch.finfo(tensor.dtype)
    flipped = (tensor.view(_SAME_SIZE[tensor.dtype.itemsize]) ^ 1).view(tensor.dtype)
    flipped = torch.hardshrink(flipped, limits.tiny * limits.eps)
    return flipped if bool(tensor.sum().isfinite()) else flipped.where(tensor.isfinite(), tensor)


def with_ends_swapped(tensor: Tensor) -> Tensor:
    """The first element for the last; with more dimensions, `x[0][0]` for `x[-1][-1]`."""
    if tensor.numel() < 2:
        return tensor
    swapped, depth = tensor.clone(), min(tensor.dim(), 2)
    swapped[(0,) * depth], swapped[(-1,) * depth] = tensor[(-1,) * depth], tensor[(0,) * depth]
    return swapped


def swapped_share(tensor: Tensor, swapped: Tensor) -> float:
    """The relative change that `with_ends_swapped` has made, without reading both tensors whole."""
    first = (0,) * min(tensor.dim(), 2)
    size = float(torch.linalg.vector_norm(tensor, dtype=wider_than(2)(tensor.dtype)))
    change = math.sqrt(2) * float((tensor[first] - swapped[first]).abs().double().norm())
    return change / size if 0 < size < math.inf else 0.0


def wider_than(itemsize: int) -> Callable[[torch.dtype], torch.dtype]:
    """What raises half types to float32 or, for a call that has none, float32 to float64."""
    if itemsize >= 4:
        return widest
    return lambda dtype: torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def largest_error(
    operation: Operation,
    actual: list[Tensor] | None,
    reference: list[Tensor] | None,
    measure: Callable[[Tensor, Tensor], float] = whole_error,
) -> float:
    pairs = zip((actual or [])[: 1 if operation.traits.has_helper_outputs else None], reference or [], strict=False)
    comparable = [(a, b) for a, b in pairs if is_inexact(a) and is_plain(a) and a.shape == b.shape and a.numel()]
    return max((measure(*pair) for pair in comparable), default=0.0)


def sensitivity_of(operation: Operation, bits: int) -> float:
    """How much the call's result changes for one rounding of its inputs: what any kernel may be off by."""
    noise, exact = Noise(), exactly_widened(operation)
    reference = exact.copied().again()
    if reference is None:
        exact, reference, bits = operation, operation.copied().again(), bits - 2

    def noisy() -> Operation:
        return exact.changed(lambda each: noise.added(each, bits + 2) if can_take_noise(each) else each)

    # In a small tensor one draw may move all elements alike, and so hide that they cancel.
    return max(largest_error(exact, noisy().again(), reference) for _ in range(_DRAWS))


def can_take_noise(tensor: Tensor) -> bool:
    return is_inexact(tensor) and tensor.dtype.itemsize > 1 and tensor.numel() > 0
