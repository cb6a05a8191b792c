"""The tensors and plain values in a nest, each with the way to it as its name."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probe_lsp.capture.nests import DEEPEST, is_plain_data, tensors_in
from probe_lsp.trace.framing import storable
from probe_lsp.trace.recorded import Plain

Leaves = list[tuple[str, Tensor | Plain]]
DEEPEST_SAVED = 12
LONGEST_ARGUMENT = 200
_PRINTABLE = (torch.dtype, torch.device, torch.layout, torch.memory_format, complex, range, int)


def of_arguments(args: Iterable[Any], kwargs: Mapping[str, Any]) -> Leaves:
    named = [*((str(position), each) for position, each in enumerate(args)), *kwargs.items()]
    return [leaf for name, each in named for leaf in _of_argument(name, each, DEEPEST)]


def of_result(result: Any) -> Leaves:
    if isinstance(result, Tensor):
        return [("", result)]
    return [] if result is None else list(_of_argument("", result, DEEPEST))


def _of_argument(name: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor | Plain]]:
    """What holds no tensor is only there to be read, so it is kept short."""
    if isinstance(value, Tensor):
        yield name, value
    elif tensors_in(value, depth):
        for inner, item in _items(name, value):
            yield from _of_argument(inner, item, depth - 1)
    else:
        plain = _plain(value)
        yield name, plain[:LONGEST_ARGUMENT] if isinstance(plain, str) else plain


def of_saved(value: Any, name: str = "", around: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor | Plain]]:
    if isinstance(value, list | tuple) and is_plain_data(value) and {int, float}.issuperset(map(type, value)):
        value = numbers if (numbers := np.array(value)).dtype.kind != "O" else value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.dtype.char not in "gG":
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, Tensor):
        yield name, value
    elif id(value) not in around and len(around) < DEEPEST_SAVED and _is_nest(value):
        for inner, item in _items(name, value):
            yield from of_saved(item, inner, (*around, id(value)))
    else:
        yield name, _plain(value)


def _is_nest(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance or (isinstance(value, list | tuple | Mapping) and len(value) > 0) or bool(tensors_in(value))


def _items(name: str, value: Any) -> list[tuple[str, Any]]:
    items: Iterable[tuple[object, Any]]
    if isinstance(value, list | tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=False)
    elif isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    else:
        items = vars(value).items()
    return [(storable(f"{name}.{key}" if name else str(key)), item) for key, item in items]


def _plain(value: Any) -> Plain:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = float(value) if isinstance(value, np.floating) else value.item()
    if value is None or type(value) in (bool, float) or (type(value) is int and -(1 << 63) <= value < 1 << 63):
        return value  # type: ignore[no-any-return]
    return storable(str.__str__(value) if isinstance(value, str) else _text(value, DEEPEST))


def _text(value: Any, depth: int) -> str:
    """Never the program's own `__repr__`, which may do anything."""
    if value is None or type(value) in (bool, float, str, *_PRINTABLE):
        is_huge = type(value) is int and value.bit_length() > 1024
        return "<int>" if is_huge else repr(value).removeprefix("torch.")
    if value is ...:
        return "..."
    if type(value) is slice and depth:
        parts = (value.start, value.stop) if value.step is None else (value.start, value.stop, value.step)
        return ":".join("" if each is None else _text(each, depth - 1) for each in parts)
    if isinstance(value, list | tuple) and depth and not is_plain_data(value):
        return f"[{', '.join(_text(each, depth - 1) for each in value[:LONGEST_ARGUMENT])}]"
    return f"<{type(value).__name__}>"
