"""One call to try, as a value: its shapes, dtypes, layouts, kinds of values and options, and the seed of its data."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Literal

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from probe_lsp.checking import layouts, values
from probe_lsp.checking.layouts import CONTIGUOUS
from probe_lsp.checking.shapes import Family, Spec
from probe_lsp.checking.trials import DEGENERATE_SIZE, doubled


class TensorCase(msgspec.Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    dtype: str
    values: str
    # The name of each dimension, unless its size is fixed or broadcast.
    dims: tuple[str, ...]
    low: float = -math.inf
    high: float = math.inf
    layout: str = CONTIGUOUS
    requires_grad: bool = False
    # A value to put in for some of the indices.
    ignored: int | None = None

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def placement(self) -> layouts.Placement:
        return layouts.placement(self.layout, self.shape)


class Case(msgspec.Struct, frozen=True):
    tensors: tuple[TensorCase, ...]
    options: tuple[tuple[str, str], ...]
    # The one being tested, which a tensor need not have.
    dtype: str
    seed: int
    is_elementwise: bool = False
    is_required: bool = True
    sizes: tuple[tuple[str, int], ...] = ()
    gradient_layout: str = CONTIGUOUS
    gradient_values: Literal["normal", "positive"] = "normal"
    # Whether the kernel is also called on other data, before its call and between that and its backward pass.
    is_interleaved: bool = False

    @property
    def elements(self) -> int:
        return sum(math.prod(each.shape) for each in self.tensors)

    def with_tensors(self, **changes: object) -> Case:
        """Applied to those that are floats."""
        return replace(
            self, tensors=tuple(replace(each, **changes) if each.is_float else each for each in self.tensors)
        )

    def data(self) -> list[Tensor]:
        """The same on every machine, and whatever the layouts and options are."""
        shapes = [each.shape for each in self.tensors]
        generator = torch.Generator("cpu").manual_seed(zlib.crc32(repr((self.seed, shapes)).encode()))
        return [layouts.as_it_will_be(_drawn(each, generator), each.placement) for each in self.tensors]

    def neighbours(self, data: list[Tensor]) -> Iterator[list[Tensor]]:
        """The data, repeated along each dimension that is so small as to be degenerate."""
        for name, size in self.sizes:
            if size <= DEGENERATE_SIZE and not self.is_elementwise:
                yield from doubled(data, [[dim == name for dim in each.dims] for each in self.tensors])


def plain_case(
    family: Family,
    sizes: Mapping[str, int],
    dtype: str,
    options: tuple[tuple[str, str], ...],
    seed: int = 0,
    gradients: bool = False,
) -> Case:
    tensors = tuple(_plain_tensor(name, spec, sizes, dtype, family) for name, spec in family.specs.items())
    named = tuple((name, sizes[name]) for name in family.names)
    case = Case(tensors, options, dtype, seed, family.is_elementwise, family.is_required, named)
    return case.with_tensors(requires_grad=gradients)


def _plain_tensor(name: str, spec: Spec, sizes: Mapping[str, int], dtype: str, family: Family) -> TensorCase:
    low, high = (0, spec.below.size(sizes) - 1) if spec.below else (spec.low, spec.high)
    shape, dims = tuple(dim.size(sizes) for dim in spec.dims), tuple(dim.name for dim in spec.dims)
    return TensorCase(name, shape, spec.dtype or dtype, family.plain_values, dims, float(low), float(high))


def _drawn(case: TensorCase, generator: torch.Generator) -> Tensor:
    dtype = getattr(torch, case.dtype)
    if case.is_float:
        return values.floats(case.values, case.shape, dtype, case.low, case.high, generator)
    drawn = values.integers(case.shape, dtype, case.low, case.high, generator)
    if case.ignored is not None:
        drawn.view(-1)[1::3] = case.ignored
    return drawn
