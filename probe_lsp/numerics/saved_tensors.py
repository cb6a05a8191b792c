"""Tensors from checkpoints and dumps, loaded without running any code that their files may hold."""

import functools
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from probe_lsp.errors import TraceError
from probe_lsp.trace.layout import stamp_of

Value = Tensor | bool | int | float | str
MOST_VALUES = 1_000_000
# A few bytes in a file can describe a tensor of any size.
MOST_ELEMENTS_WITHOUT_DATA = 1 << 26


def load_values(file: Path, key: str | None = None) -> dict[str, Value]:
    """By their dotted names, or only `key` of a safetensors file. They are mapped and not read, where that can be."""
    if (stamp := stamp_of(file)) is None:
        raise TraceError(f"{file} is not a file")
    try:
        if key:
            return {key: _kept_open(file.absolute(), stamp).get_tensor(key).clone()}
        if file.suffix.lower() == ".safetensors":
            with safe_open(file, "pt") as opened:
                return {name: opened.get_tensor(name) for name in opened.offset_keys()}
        if not zipfile.is_zipfile(file):
            raise ValueError("it is no checkpoint, or is in the format from before torch 1.6: save it again")
        with zipfile.ZipFile(file) as archive:
            if sum(each.file_size for each in archive.infolist()) > file.stat().st_size:
                raise ValueError("it is compressed, which nothing that torch saves is")
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        return dict(_flattened(content, "", iter(range(MOST_VALUES))))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if "GLOBAL" in str(error):
            cause = "it holds objects that only running its code could load; save a state_dict instead"
        raise TraceError(
            f"cannot load {file}: {'it is no checkpoint' if 'weights_only' in cause else cause}"
        ) from error


@functools.lru_cache(8)
def _kept_open(file: Path, stamp: object) -> Any:
    """Opening reads the list of all its tensors, and a recording has thousands in a file."""
    return safe_open(file, "pt")


def _flattened(item: Any, name: str, allowance: Iterator[int]) -> Iterator[tuple[str, Value]]:
    if next(allowance, None) is None:
        raise ValueError(f"it holds more than {MOST_VALUES:,} values")
    if isinstance(item, Mapping | list | tuple):
        for key, each in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _flattened(each, f"{name}.{key}" if name else str(key), allowance)
    elif isinstance(item, Tensor) and not item.is_meta:
        held = item.untyped_storage().nbytes() if item.layout is torch.strided and not item.is_nested else 0
        if item.numel() > max(held, MOST_ELEMENTS_WITHOUT_DATA):
            raise ValueError(f"{name or 'its tensor'} has {item.numel():,} elements, and no data for most of them")
        yield name or "the tensor", item
    elif isinstance(item, bool | int | float | str):
        yield name, item
