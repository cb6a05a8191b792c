"""What the right answers to a trial are, and how far from them an honest kernel may be.

Each allowance is a largest error in one result. The first, from the dtype alone, is enough for most; the others cost
more calls of the reference and are worked out only when it is not.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from probe_lsp.checking.trials import Pass, Trial
from probe_lsp.numerics.error_metrics import significant_bits, unit_roundoff, widened
from probe_lsp.numerics.flat import is_inexact

# How many roundings an honest kernel's error may add up to. A half-precision one cannot be allowed many, or nothing
# would be left to check; fast exponentials and long formulas in float32 need more.
ROUNDINGS_IN_HALF = 8
ROUNDINGS_IN_FULL = 64
TIMES_THE_REFERENCES_OWN_ERROR = 4
_CPU = torch.device("cpu")


class Oracle:
    """The results are the outputs, then the `written` inputs, then the gradients that flow from `roots`."""

    def __init__(
        self, trial: Trial, written: list[int], roots: list[int], outputs: list[Tensor], native: list[Tensor] | None
    ) -> None:
        """`outputs` are the kernel's, and `native` is the reference's own results in the kernel's dtypes."""
        self._trial, self._written, self._roots, self._native = trial, written, roots, native
        self._root_dtypes = [outputs[each].dtype for each in roots]
        self._forward_results = len(outputs) + len(written)
        self._device = _CPU if trial.is_own_reference or trial.device.type == "mps" else trial.device
        dtypes = [each.dtype for each in (*trial.values, *outputs) if is_inexact(each) and each.dtype.itemsize > 1]
        self._dtype = min([*dtypes, trial.computes_in or torch.float64], key=significant_bits)
        roundings = ROUNDINGS_IN_HALF if significant_bits(self._dtype) < 16 else ROUNDINGS_IN_FULL
        self._slack = roundings * unit_roundoff(self._dtype)
        self._generator = torch.Generator("cpu").manual_seed(trial.seed)
        self._width: torch.dtype | None = torch.float64
        self.exact = self._widest_results()

    def cheap_allowance(self, result: int, dtype: torch.dtype) -> float:
        if not (dtype.is_floating_point or dtype.is_complex):
            return 0.0
        # A sum in float32 or float64 may be taken in any order.
        accumulator = torch.float64 if significant_bits(self._dtype) > 24 else torch.float32
        terms = self._longest_sum(result)
        share = max(self._slack, 2 * unit_roundoff(dtype)) + terms * unit_roundoff(accumulator) / 4
        floor = max(_least_step(each) for each in (dtype, self._dtype)) * (4 + terms / 2)
        return share * peak(self.exact[result]) + floor

    def allowance(self, result: int, dtype: torch.dtype) -> float:
        exact = self.exact[result]
        own_error = peak(_difference(self._native[result], exact)) if self._native else 0.0
        response = self._responses[result]
        if self._trial.has_exact_values and self._native and not own_error and result < self._forward_results:
            response = 0.0
        if not (dtype.is_floating_point or dtype.is_complex):
            # A tie or a boundary, which a kernel may settle either way.
            return math.inf if response or own_error or self._trial.has_nan else 0.0
        size = max(self._typical_sizes[result], self._size_of_cancelled_terms(result))
        if not size and not peak(exact) and result < self._forward_results:
            # It is 0 whatever the data, as one normalised element is, and so all that the inputs' cancelling leaves.
            size = max(map(peak, self._trial.values))
        return self.cheap_allowance(result, dtype) + max(
            2 * response, TIMES_THE_REFERENCES_OWN_ERROR * own_error, self._slack * size
        )

    def is_near_overflow(self, result: int) -> bool:
        """Whether the order of operations decides if a result is finite.

        So it does if the reference itself gives way on values a little larger; and in a backward pass in float16,
        which multiplies and divides by the inputs' squares.
        """
        data = self._trial.values
        if self._dtype is torch.float16 and result >= self._forward_results:
            sizes = torch.cat([widened(each).abs().flatten() for each in data if is_inexact(each)])
            if ((sizes > 8) | ((sizes > 0) & (sizes < 0.05))).any():
                return True
        if self._native is None or max(map(peak, data)) < 8:
            return False
        larger = [
            (4 * each.double()).clamp(torch.finfo(each.dtype).min, torch.finfo(each.dtype).max).to(each.dtype)
            if each.is_floating_point()
            else each
            for each in data
        ]
        found = self._try(larger, width=None)
        return found is not None and _count_finite(found[result]) < _count_finite(self._native[result])

    def _widest_results(self) -> list[Tensor]:
        """A reference may have weights of its own, or cast only some of its arguments."""
        if self._native is None:
            return self._results(self._trial.values, self._width)
        for width in (torch.float64, torch.float32):
            found = self._try(self._trial.values, width)
            if found is not None and [each.shape for each in found] == [each.shape for each in self._native]:
                self._width = width
                return found
        self._width = None
        return self._native

    def _longest_sum(self, result: int) -> float:
        if self._trial.is_elementwise and all(each.shape == self.exact[0].shape for each in self._trial.values):
            return 0
        tensors = [*self._trial.values, *self.exact]
        folded = max(each.numel() for each in tensors) / max(1, self.exact[result].numel())
        return max(folded, *(size for each in tensors for size in each.shape), 0)

    @functools.cached_property
    def _responses(self) -> list[float]:
        """How far the results move when each input is off by a few roundings: the reference's conditioning."""
        data = self._trial.values
        found = self._responses_of(data, self.exact) or [0.0] * len(self.exact)
        for neighbour, results in self._neighbours:
            found = list(map(max, found, self._responses_of(neighbour, results) or found, strict=False))
        return found

    def _responses_of(self, data: list[Tensor], exact: list[Tensor]) -> list[float] | None:
        found = []
        for _ in range(2):
            seed = int(torch.randint(1 << 31, (), generator=self._generator, device="cpu"))
            # Both ways, so that any tie is broken and any boundary nearby is crossed.
            for direction in (1, -1):
                moved = self._try(data, self._width, nudge=(seed, direction * self._slack / 2))
                if moved is not None and [each.shape for each in moved] == [each.shape for each in exact]:
                    found.append([peak(_difference(*pair)) for pair in zip(moved, exact, strict=True)])
        return [max(each) for each in zip(*found, strict=True)] or None

    @functools.cached_property
    def _neighbours(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        return [(data, found) for data in self._trial.neighbours() if (found := self._try(data, self._width))]

    @functools.cached_property
    def _typical_sizes(self) -> list[float]:
        """A result that is small by chance, or in a saturated tail, has the rounding errors of an ordinary one."""
        found = [self._try(data, self._width) for data in self._ordinary_variants()]
        found += [results for _, results in self._neighbours]
        sizes = [[peak(each) for each in results] for results in found if results]
        return [max(each) for each in zip(*sizes, [0.0] * len(self.exact), strict=True)]

    def _size_of_cancelled_terms(self, result: int) -> float:
        """For a gradient of next to 0, as of a saturated softmax: of output / input, or the other inputs' product."""
        if result < self._forward_results or self._trial.is_elementwise:
            return 0.0
        leaves = [each.values for each in self._trial.arguments if each.requires_grad]
        leaf = leaves[result - self._forward_results]
        sizes = widened(leaf).abs()
        output = max(peak(self.exact[each]) for each in self._roots)
        others = [peak(each) for each in self._trial.values if each is not leaf and is_inexact(each)]
        product = math.prod(others) if others else 0.0
        if not peak(sizes) or peak(self.exact[result]) > 1e-3 * max(output / peak(sizes), product):
            return 0.0
        return max(output / float(sizes[sizes > 0].min()), product * self._longest_sum(result))

    def _ordinary_variants(self) -> Iterator[list[Tensor]]:
        data = self._trial.values
        for number, tensor in enumerate(data):
            if is_inexact(tensor):
                ordinary = self._signed_noise(tensor, self._generator) * min(1.0, peak(tensor))
                for variant in (ordinary, -ordinary):
                    yield [*data[:number], variant.to(tensor.dtype), *data[number + 1 :]]

    def _try(
        self, data: Sequence[Tensor], width: torch.dtype | None, nudge: tuple[int, float] | None = None
    ) -> list[Tensor] | None:
        try:
            found = self._results(data, width, nudge)
        except Exception:
            return None
        return found if len(found) == len(self._native or self.exact) else None

    def _results(
        self, data: Sequence[Tensor], width: torch.dtype | None, nudge: tuple[int, float] | None = None
    ) -> list[Tensor]:
        generator = torch.Generator("cpu").manual_seed(nudge[0] if nudge else 0)

        def prepared(tensor: Tensor) -> Tensor:
            if not is_inexact(tensor):
                return tensor
            dtype = tensor.dtype if width is None else width.to_complex() if tensor.is_complex() else width
            tensor = tensor.to(dtype)
            if nudge is None:
                return tensor
            # A zero is moved too, since the derivative of a function with a corner there is anyone's choice.
            step = tensor.where(tensor != 0, 1e-25) * (self._signed_noise(tensor, generator) * nudge[1])
            return (tensor + step.where(step.isfinite(), 0)).to(dtype)

        trial = self._trial
        call = Pass(trial, trial.reference, [*map(prepared, data)], self._device, bool(self._roots), is_laid_out=False)
        roots = [
            torch.empty(call.outputs[each].shape, dtype=dtype, device="meta")
            for each, dtype in zip(self._roots, self._root_dtypes, strict=True)
        ]
        results = call.results(self._written)
        return [each.cpu() for each in results + call.gradients(self._roots, [*map(prepared, trial.incoming(roots))])]

    @staticmethod
    def _signed_noise(like: Tensor, generator: torch.Generator) -> Tensor:
        """From 0.5 to 1 in size."""
        uniform = torch.rand(like.shape, generator=generator, dtype=torch.float64, device="cpu") - 0.5
        return uniform + 0.5 * uniform.sign()


def peak(tensor: Tensor) -> float:
    """The largest finite magnitude."""
    return float(widened(tensor).abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def _difference(one: Tensor, other: Tensor) -> Tensor:
    return widened(one) - widened(other)


def _count_finite(tensor: Tensor) -> int:
    return int(widened(tensor).isfinite().sum())


def _least_step(dtype: torch.dtype) -> float:
    """Subnormal float16 numbers are in everyday use. Those of the wider dtypes are often flushed to 0."""
    limits = torch.finfo(dtype)
    return limits.tiny * (limits.eps if limits.tiny > 1e-30 else 1)
