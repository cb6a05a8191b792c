"""A few elements of a tensor, from places that depend only on how many it has, and not on its strides or device."""

import functools
import random
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import PLAIN_TYPES, holds_data
from probe_lsp.trace.sketches import SPOTS
from probe_lsp.trace.stats import Packed

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DTYPES = frozenset((*_FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool))
# One in each sixteenth of the elements, at no regular stride, which would keep to one column. Part of the format.
_FRACTIONS = [(part + random.Random(part).random()) / SPOTS for part in range(SPOTS)]


def take_spots(tensor: Tensor) -> Tensor | None:
    """They stay on the tensor's device. None if it cannot be read."""
    if type(tensor) not in PLAIN_TYPES or tensor.dtype not in _DTYPES or tensor.layout is not torch.strided:
        return None
    with internals.unobserved():
        if tensor.is_nested or not (tensor.is_cpu or tensor.is_cuda) or not (tensor.numel() and holds_data(tensor)):
            return None
        if tensor.is_cpu:
            return tensor.take(_positions(tensor.numel(), tensor.device, 0))
        if internals.is_capturing_cuda_graph():
            return None
        return tensor.take(_positions(tensor.numel(), tensor.device, internals.raw_stream(tensor.get_device())))


def read_spots(taken: Sequence[Tensor | None]) -> Packed:
    """A row for each, of NaN for None."""
    rows = np.full((len(taken), SPOTS), np.nan, "<f4")
    alike: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
    with internals.unobserved():
        for row, spots in enumerate(taken):
            if spots is not None:
                alike[spots.device, spots.dtype][row] = spots
        for group in alike.values():
            rows[list(group)] = torch.stack(list(group.values())).cpu().float().numpy()
    return Packed(False, rows.tobytes())


@functools.lru_cache(maxsize=1024)
def _positions(count: int, device: torch.device, stream: int) -> Tensor:
    """Each stream has its own, since another could read them before they have arrived."""
    spread = [int(count * each) for each in _FRACTIONS] if count > SPOTS else [n % count for n in range(SPOTS)]
    return torch.from_numpy(np.array(spread, np.int64)).to(device, non_blocking=True)
