"""Calls that were made, written down as data; and with their tensors, as the exhibit that `probe repro` needs."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
lazy from safetensors.torch import save

from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import dtype_name, host_copy
from probe_lsp.trace import calls, pure_functions
from probe_lsp.trace.calls import Call, Claim, Given, Input, Items, Made, Named, Recipe, Value

MOST_BYTES = 32 << 20
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_CASTS: dict[Any, torch.dtype] = {
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
    Tensor.float: torch.float32,
    Tensor.double: torch.float64,
    Tensor.int: torch.int32,
    Tensor.long: torch.int64,
}


class Indescribable(Exception):
    """The function is not in the closed set, or an argument is not plain data."""


class MadeCall(NamedTuple):
    """`function` is what a function mode or a dispatch mode is given. The tensors must be as they were before it."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any = None
    autocast: torch.dtype | None = None


class Exhibit(NamedTuple):
    recipe: Recipe
    tensors: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())

    def serialise(self, others: Mapping[str, Tensor] | None = None) -> bytes:
        """As a safetensors file, with `others`. A tensor that is among those already is not stored twice."""
        others = others or {}
        keys = {
            key: next((name for name, other in others.items() if _is_identical(tensor, other)), key)
            for key, tensor in self.tensors.items()
        }
        inputs = tuple(replace(each, key=keys[each.key or ""]) for each in self.recipe.inputs)
        tensors = {keys[key]: tensor for key, tensor in self.tensors.items()} | dict(others)
        return save(tensors, replace(self.recipe, inputs=inputs).as_metadata())


class Describer:
    """Numbers the tensors that calls are given, and knows those that an earlier call made."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.calls: list[Call] = []
        self._known: dict[int, Given | Made] = {}

    def add(self, made: MadeCall) -> Call:
        function, args = made.function, made.args
        if function in _CASTS or (function is Tensor.type and isinstance(args[-1], torch.dtype)):
            function, args = Tensor.to, (args[0], _CASTS.get(function, args[-1]))
        autocast = str(made.autocast).removeprefix("torch.") if made.autocast else None
        call = self.add_named(_name_of(function), args, made.kwargs, autocast)
        results = enumerate(made.result) if isinstance(made.result, list | tuple) else [(None, made.result)]
        self._known |= {id(each): Made(len(self.calls) - 1, item) for item, each in results if isinstance(each, Tensor)}
        return call

    def add_named(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], autocast: str | None = None) -> Call:
        call = Call(name, self._all(args), tuple(zip(kwargs, self._all(kwargs.values()), strict=True)), autocast)
        self.calls.append(call)
        return call

    def tensor(self, tensor: Tensor) -> Given | Made:
        return self._known.get(id(tensor)) or self.given(tensor)

    def given(self, tensor: Tensor) -> Given:
        if not internals.is_ordinary(tensor) or internals.is_wrapper_subclass(tensor) or tensor.is_meta:
            raise Indescribable
        if dtype_name(tensor) not in pure_functions.DTYPES or tensor.dim() > calls.MOST_DIMENSIONS:
            raise Indescribable
        if len(self.tensors) == calls.MOST_ITEMS:
            raise Indescribable
        given = Given(len(self.tensors))
        self._known.setdefault(id(tensor), given)
        self.tensors.append(tensor)
        return given

    def inputs(self) -> tuple[Input, ...]:
        return tuple(
            Input(
                dtype_name(each),
                tuple(each.shape),
                None if each.is_contiguous() else each.stride(),
                each.requires_grad,
                each.device.type,
            )
            for each in self.tensors
        )

    def exhibit(self, recipe: Recipe, exact: Callable[[Tensor], Tensor | None] = lambda tensor: None) -> Exhibit:
        """The recipe, with copies of the tensors as its inputs."""
        tensors: dict[str, Tensor] = {}
        inputs = []
        for number, (tensor, described) in enumerate(zip(self.tensors, self.inputs(), strict=True)):
            key, exact_key, unrounded = f"call.{number}", f"exact.{number}", exact(tensor)
            tensors |= {key: tensor} if unrounded is None else {key: tensor, exact_key: unrounded}
            inputs.append(replace(described, key=key, exact_key=None if unrounded is None else exact_key))
        if sum(each.nbytes for each in tensors.values()) > MOST_BYTES or len(self.calls) > calls.MOST_CALLS:
            raise Indescribable
        recipe = replace(recipe, inputs=tuple(inputs), calls=tuple(self.calls))
        return Exhibit(recipe, {key: _storable(each) for key, each in tensors.items()})

    def _all(self, values: Iterable[Any]) -> tuple[Value, ...]:
        values = list(values)
        if len(values) > calls.MOST_ITEMS:
            raise Indescribable
        return tuple(map(self._value, values))

    def _value(self, value: Any) -> Value:
        match value:
            case Tensor():
                return self.tensor(value)
            case None | torch.Generator():
                return None
            case bool():
                return value
            case int() if -(1 << 63) <= value < 1 << 63:
                return int(value)
            case float():
                return float(value)
            case torch.device() | str() if _DEVICE.fullmatch(str(value)):
                return Named("device")
            case str() if type(value) is str and value.isascii() and len(value) <= calls.LONGEST_TEXT:
                return value
            case torch.dtype() | torch.layout() | torch.memory_format():
                if (name := str(value).removeprefix("torch.")) in pure_functions.CONSTANTS:
                    return Named(name)
            case list() | tuple():
                return Items("list" if isinstance(value, list) else "tuple", self._all(value))
            case slice():
                return Items("slice", self._all((value.start, value.stop, value.step)))
            case complex():
                return Items("complex", self._all((value.real, value.imag)))
            case _ if value is ...:
                return Named("...")
        raise Indescribable


def exhibit_of(
    claim: Claim,
    made_calls: Sequence[MadeCall],
    watched: Tensor,
    gradients: Sequence[tuple[Tensor, Tensor]] = (),
    exact: Callable[[Tensor], Tensor | None] = lambda tensor: None,
    error: float = 0.0,
) -> Exhibit | None:
    """None if the calls cannot be written down, or their inputs are too large.

    The calls are linked by the identity of their tensors. `watched` is the one in which the fault shows. For a fault
    in their backward pass, `gradients` pairs results with the gradients that flowed into them. `exact` may give an
    input's values as they would be without earlier roundings, which the float64 reference then starts from.
    """
    describer = Describer()
    try:
        with internals.unobserved():
            for each in made_calls:
                describer.add(each)
            flows = tuple((describer.tensor(result), describer.given(gradient)) for result, gradient in gradients)
            return describer.exhibit(Recipe(claim, (), (), describer.tensor(watched), flows, error=error), exact)
    except Indescribable:
        return None


def function_named(name: str) -> Callable[..., Any]:
    """Raises Indescribable for a name outside the closed set, and for one that this torch lacks."""
    try:
        if pure_functions.is_pure(name):
            return operator.attrgetter(name.removeprefix("torch."))(torch)  # type: ignore[no-any-return]
    except AttributeError:
        pass
    raise Indescribable


def _name_of(function: Callable[..., Any]) -> str:
    name = _names().get(function)
    if name is None and getattr(function, "namespace", None) == "aten":
        name = f"torch.ops.{function}"
    if name is None or not pure_functions.is_pure(name):
        raise Indescribable
    return name


@functools.cache
def _names() -> dict[Callable[..., Any], str]:
    names: dict[Callable[..., Any], str] = {}
    for namespace in pure_functions.NAMESPACES:
        owner = functools.reduce(getattr, namespace.split(".")[1:], torch)
        for name in sorted(pure_functions.NAMES.intersection(dir(owner)), reverse=True):
            names.setdefault(getattr(owner, name), f"{namespace}.{name}")
    return names


def _storable(tensor: Tensor) -> Tensor:
    copy = host_copy(tensor)
    return torch.view_as_real(copy.resolve_conj()) if copy.is_complex() else copy


def _is_identical(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(
        one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8)
    )
