"""A recorded call as a trial: made again as it was, against itself in float64 on the CPU."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from probe_lsp.checking import layouts
from probe_lsp.checking.sizing import LargestTensor
from probe_lsp.checking.trials import DEGENERATE_SIZE, Argument, Trial, doubled
from probe_lsp.numerics.exhibits import Indescribable, function_named
from probe_lsp.trace import pure_functions
from probe_lsp.trace.calls import Call, Given, Input, Items, Made, Named, Value
from probe_lsp.trace.limits import extent_of

# In any one tensor that a call is given or makes. The reference keeps a dozen of them, in float64.
MOST_ELEMENTS = 1 << 23
_UP_TO_SIGNS = re.compile(r"[._](eigh?|svd|qr)(\.|$)")
_UNINITIALISED = re.compile(r"[._]empty")
# Their gradients are exponentials of long sums of logarithms, and so keep only about half of float32's bits.
_IN_LOG_SPACE = re.compile(r"ctc_loss|logcumsumexp")
_KINDS: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "slice": lambda items: slice(*items),
    "complex": lambda items: complex(*items),
}


class Unrunnable(Exception):
    """Its text says why a recorded call is passed over."""


class Program:
    """Calls from a trace. Nothing but the closed set's functions and constants can be reached through them."""

    def __init__(self, calls: Sequence[Call], result: Given | Made) -> None:
        self._calls, self._result = calls, result
        try:
            self._functions = [function_named(call.function) for call in calls]
        except Indescribable:
            raise Unrunnable("it is not one of this torch's pure functions") from None
        # A device of its own choice would let a call allocate memory while its size is being found out.
        if any(dict(call.kwargs).get("device") not in (None, Named("device")) for call in calls):
            raise Unrunnable("it has an argument that probe does not record")
        if any(_UP_TO_SIGNS.search(call.function) for call in calls):
            raise Unrunnable("its result is unique only up to signs")
        if _UNINITIALISED.search(calls[-1].function):
            raise Unrunnable("its result is whatever the memory held")
        self._computes_in = next((_constant(call.autocast) for call in calls if call.autocast), None)
        if any(_IN_LOG_SPACE.search(call.function) for call in calls):
            self._computes_in = self._computes_in or torch.float16

    def run(self, tensors: list[Tensor], device: torch.device, is_widened: bool = False) -> Any:
        results: list[Any] = []

        def value_of(value: Value) -> Any:
            match value:
                case Given(number):
                    return tensors[number]
                case Made(call, item):
                    return results[call] if item is None else results[call][item]
                case Named("device" | "..." as name):
                    return device if name == "device" else ...
                case Named(name):
                    return torch.float64 if is_widened and "float" in name else _constant(name)
                case Items(kind, items):
                    return _KINDS[kind]([value_of(each) for each in items])
            return value

        for call, function in zip(self._calls, self._functions, strict=True):
            is_cast = call.autocast and not is_widened and device.type != "meta"
            with torch.autocast(device.type, _constant(call.autocast or "")) if is_cast else nullcontext():
                results.append(function(*map(value_of, call.args), **{k: value_of(v) for k, v in call.kwargs}))
        return value_of(self._result)

    def fits(self, inputs: Sequence[Input]) -> bool:
        """Whether all of its tensors are small enough, which a run without data tells."""
        if max((extent_of(each.shape) for each in inputs), default=0) > MOST_ELEMENTS:
            return False
        meta = torch.device("meta")
        try:
            tensors = [torch.empty(each.shape, dtype=_constant(each.dtype), device=meta) for each in inputs]
            # In one dtype, since there is no autocast to reconcile them.
            tensors = [each.double() if each.is_floating_point() else each for each in tensors]
            with meta, sdpa_kernel(SDPBackend.MATH), LargestTensor() as meter:
                self.run(tensors, meta, is_widened=True)
        except Exception as error:
            raise Unrunnable("the size of its result cannot be told beforehand") from error
        return meter.elements <= MOST_ELEMENTS and sum(extent_of(each.shape) for each in inputs) <= 4 * MOST_ELEMENTS

    def trial(self, inputs: Sequence[Input], data: list[Tensor], device: torch.device, seed: int) -> Trial:
        arguments = [
            Argument(f"input {number}", tensor, _placement(each), each.requires_grad and tensor.is_floating_point())
            for number, (each, tensor) in enumerate(zip(inputs, data, strict=True))
        ]

        def kernel(tensors: list[Tensor]) -> Any:
            # An index or a scalar may lie on the CPU although the rest does not.
            placed = [
                tensor.cpu() if on.device == "cpu" and is_mixed else tensor
                for tensor, on in zip(tensors, inputs, strict=True)
            ]
            return self.run(placed, device)

        def neighbours() -> Iterator[list[Tensor]]:
            for size in range(1, DEGENERATE_SIZE + 1):
                if 0 < max((each.shape.count(size) for each in data), default=0) <= 2:
                    yield from doubled(data, [[own == size for own in each.shape] for each in data])

        is_mixed = len({each.device for each in inputs}) > 1
        cpu = torch.device("cpu")
        return Trial(
            kernel,
            lambda tensors: self.run(tensors, cpu, is_widened=True),
            arguments,
            device,
            seed,
            is_own_reference=True,
            computes_in=self._computes_in,
            neighbours=neighbours,
        )


def halved(inputs: Sequence[Input], kept: set[int]) -> list[Input]:
    """With the largest size halved wherever it occurs, which keeps them fit for each other, unless it is `kept`."""
    largest = max((size for each in inputs for size in each.shape if size not in kept), default=1)
    if largest < 2:
        raise Unrunnable("it is too large")
    return [
        replace(each, shape=tuple(size // 2 if size == largest else size for size in each.shape), strides=None)
        for each in inputs
    ]


def typed(stored: Tensor, described: Input) -> Tensor:
    """A tensor as it is saved or drawn, in the dtype and shape that it stands for."""
    if "complex" in described.dtype:
        stored = torch.view_as_complex(stored.double().reshape(*described.shape, 2))
    return stored.to(_constant(described.dtype)).reshape(described.shape)


def _constant(name: str) -> Any:
    if name not in pure_functions.CONSTANTS:
        raise Unrunnable("it has an argument that probe does not record")
    return getattr(torch, name)


def _placement(described: Input) -> layouts.Placement:
    strides = described.usable_strides(4 * MOST_ELEMENTS)
    return layouts.Placement(strides) if strides else layouts.placement(layouts.CONTIGUOUS, described.shape)
