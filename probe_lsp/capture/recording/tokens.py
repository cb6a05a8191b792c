"""Counting a model's calls within each generation: the prompt is token 0."""

import weakref
from typing import Any

import torch
from torch import Tensor

from probe_lsp.capture.models import Root
from probe_lsp.capture.nests import is_cache

_ID_TYPES = (torch.int64, torch.int32)


class Tokens:
    def __init__(self) -> None:
        self._last: weakref.WeakKeyDictionary[Root, tuple[int, Tensor | None]] = weakref.WeakKeyDictionary()

    def rewind(self) -> None:
        self._last.clear()

    def count(self, root: Root, args: Any, kwargs: Any) -> int:
        given = [kwargs.get("input_ids"), *args, *kwargs.values()]
        ids = next((each for each in given if type(each) is Tensor and each.dtype in _ID_TYPES and each.dim()), None)
        cache = next(filter(is_cache, given), None)
        last, last_ids = self._last.get(root, (-1, None))
        goes_on = _continues(ids, last_ids) if cache is None else bool(cache.get_seq_length())
        token = last + 1 if goes_on else 0
        self._last[root] = token, None if ids is None else ids.clone()
        return token


def _continues(ids: Tensor | None, earlier: Tensor | None) -> bool:
    """Whether all but the last of these ids are how the earlier ones ended."""
    if ids is None or earlier is None or ids.shape[-1] <= 1:
        return True
    return ids.device == earlier.device and torch.equal(ids[..., :-1], earlier[..., 1 - ids.shape[-1] :])
