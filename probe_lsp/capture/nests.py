"""Finding tensors in arguments and results, faster than a general pytree walk."""

import copy
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor

ATOMS = frozenset(
    {int, float, bool, complex, str, bytes, NoneType, slice, type(...), range, torch.dtype, torch.device, torch.Size}
    | {torch.layout, torch.memory_format, torch.Generator, FunctionType, BuiltinFunctionType, MethodType, ModuleType}
)
# Arguments that will still be the same when a deferred call is looked at.
IMMUTABLE_ARGUMENTS = (ATOMS - {torch.Generator}) | {Tensor, torch.nn.Parameter, tuple}
DEEPEST = 4


def is_plain_data(items: list[Any] | tuple[Any, ...]) -> bool:
    """A long list of numbers or strings, which is not worth searching."""
    return len(items) > 32 and type(items[0]) in (int, float, str) and type(items[-1]) is type(items[0])


def tensors_in(value: Any, depth: int = DEEPEST) -> list[Tensor]:
    """In a stable order, through containers and the attributes of objects such as dataclasses and distributions."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    if depth and type(value) not in ATOMS:
        for item in _children(value):
            if isinstance(item, Tensor):
                found.append(item)
            elif type(item) not in ATOMS:
                found += tensors_in(item, depth - 1)
    return found


def _children(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return () if is_plain_data(value) else value
    if isinstance(value, dict):
        return dict.values(value)
    return _attributes(value).values()


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, torch.nn.Module | type) or is_cache(value) or not type(value).__dictoffset__:
        return {}
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def is_cache(value: Any) -> bool:
    """A key-value cache of the transformers library, which each call appends to."""
    return hasattr(type(value), "get_seq_length")


def with_tensors(value: Any, replace: Callable[[Tensor], Tensor], depth: int = DEEPEST) -> Any:
    """`value` with its tensors replaced; whatever holds a replaced tensor is copied, and nothing is changed."""
    if isinstance(value, Tensor):
        return replace(value)
    if not any(replace(tensor) is not tensor for tensor in tensors_in(value, depth)):
        return value
    if isinstance(value, list | tuple):
        items = [with_tensors(item, replace, depth - 1) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    twin = copy.copy(value)
    if isinstance(value, dict):
        for key, item in dict.items(value):
            twin[key] = with_tensors(item, replace, depth - 1)
    else:
        _attributes(twin).update(
            {name: with_tensors(item, replace, depth - 1) for name, item in _attributes(value).items()}
        )
    return twin
