"""Calls of torch's functions as plain data, from which `probe check` and `probe repro` make them again."""

import base64
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from probe_lsp.trace.limits import Count, Name, Number, Shaped

MOST_DIMENSIONS = 16
MOST_ITEMS = 256
MOST_CALLS = 64
LONGEST_TEXT = 200
# In the metadata of a finding's safetensors file.
RECIPE_KEY = "probe.recipe"

Claim = Literal["nonfinite", "imprecise", "nondeterministic"]
Text = Annotated[str, Meta(max_length=LONGEST_TEXT)]
Sizes = Annotated[tuple[Count, ...], Meta(max_length=MOST_DIMENSIONS)]


class _Part(msgspec.Struct, array_like=True, frozen=True):
    pass


class _Tagged(msgspec.Struct, array_like=True, frozen=True, tag=str.lower):
    pass


class Given(_Tagged, frozen=True):
    """One of the inputs."""

    number: Count


class Made(_Tagged, frozen=True):
    """What an earlier call returned, or one item of it."""

    call: Count
    item: Count | None = None


class Named(_Tagged, frozen=True):
    """A dtype, layout or memory format by its name in `torch`; or `device` for the one in use; or `...`."""

    name: Text


class Items(_Tagged, frozen=True):
    kind: Literal["list", "tuple", "slice", "complex"]
    items: Annotated[tuple[Value, ...], Meta(max_length=MOST_ITEMS)]


Value = None | bool | int | float | Text | Given | Made | Named | Items


class Call(_Part, frozen=True):
    """`function` is a full name, such as `torch.Tensor.add` or `torch.ops.aten.add.Tensor`."""

    function: Text
    args: Annotated[tuple[Value, ...], Meta(max_length=MOST_ITEMS)]
    kwargs: Annotated[tuple[tuple[Text, Value], ...], Meta(max_length=MOST_ITEMS)] = ()
    autocast: Text | None = None

    def values(self) -> Iterator[Value]:
        """All of its arguments, and all that they hold, from left to right."""
        pending = [*self.args, *(value for _, value in self.kwargs)][::-1]
        while pending:
            yield (value := pending.pop())
            pending += reversed(value.items) if isinstance(value, Items) else ()


class Input(Shaped, frozen=True):
    dtype: Text
    shape: Sizes
    # None if it is contiguous.
    strides: Sizes | None = None
    requires_grad: bool = False
    device: Text = "cpu"
    # Where a finding's file has its values, and the values that it would have had without rounding.
    key: Text | None = None
    exact_key: Text | None = None

    def usable_strides(self, largest_span: int) -> tuple[int, ...] | None:
        """The strides, if they give each element a place of its own within so many."""
        if self.strides is None or len(self.strides) != len(self.shape):
            return None
        span = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < span:
                return None
            span += stride * max(0, size - 1)
        return self.strides if span <= largest_span else None


Inputs = Annotated[tuple[Input, ...], Meta(max_length=MOST_ITEMS)]


class Signature(_Tagged, frozen=True):
    """A record: the exact form of a call that deep steps' graphs have as `op` at `site`."""

    site: Number
    op: Name
    call: Call
    inputs: Inputs


class Recipe(_Part, frozen=True):
    """How to show a finding's fault again: make the calls, and look at `watched`.

    With `gradients`, which flow into the calls' results, look at the inputs' gradients instead.
    A call of one of `torch.optim`'s classes stands for a step on its two arguments, a weight and its gradient.
    """

    claim: Claim
    inputs: Inputs
    calls: Annotated[tuple[Call, ...], Meta(max_length=MOST_CALLS)]
    watched: Given | Made
    gradients: Annotated[tuple[tuple[Given | Made, Given], ...], Meta(max_length=MOST_ITEMS)] = ()
    optimizer_state: Annotated[tuple[tuple[Text, Given], ...], Meta(max_length=MOST_ITEMS)] = ()
    # For an imprecise result, the norm-wise relative error that the run saw.
    error: float = 0.0

    def as_metadata(self) -> dict[str, str]:
        return {RECIPE_KEY: base64.b64encode(msgspec.msgpack.encode(self)).decode()}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str] | None) -> Recipe | None:
        """Raises ValueError or RecursionError for one that is damaged."""
        text = (metadata or {}).get(RECIPE_KEY)
        return None if text is None else msgspec.msgpack.decode(base64.b64decode(text), type=cls)
