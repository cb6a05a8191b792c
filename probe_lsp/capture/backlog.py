"""Calls that are kept with their tensors as they are. Linking one costs more than all else, and is seldom needed."""

import operator
from collections import Counter

from torch import Tensor

from probe_lsp.numerics import torch_internals as internals
lazy from probe_lsp.capture.tape import Call

# So many calls are history enough: a longer backlog that is full loses its oldest.
LEAST_CALLS_KEPT = 256
MOST_CALLS_KEPT = 1024

# A call, its outputs, the tensors that it wrote to, and the bytes that it keeps alive.
Entry = tuple["Call", list[Tensor], list[Tensor], int]
_SIZE = operator.itemgetter(3)


class Backlog:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.nbytes = 0
        self._counted: set[int] = set()

    def keep_only(self, entries: list[Entry]) -> None:
        self.entries, self.nbytes = entries, sum(map(_SIZE, entries))
        self._counted.clear()

    def new_bytes_in(self, tensors: list[Tensor]) -> int:
        """A view keeps all of its base alive. Memory that the latest calls hold already does not count again."""
        size, counted = 0, self._counted
        # What these ids stand for is held by calls that cannot have been dropped yet.
        if len(counted) > LEAST_CALLS_KEPT:
            counted.clear()
        for tensor in tensors:
            if id(tensor) not in counted:
                counted.add(id(tensor))
                storage = tensor.untyped_storage()
                if id(storage) not in counted:
                    counted.add(id(storage))
                    size += storage.nbytes()
        return size

    def drop_oldest(self, allowance: int) -> bool:
        """Return whether any went. One goes as one comes, which spares the garbage collector."""
        entries, count = self.entries, len(self.entries)
        while len(entries) > (LEAST_CALLS_KEPT if self.nbytes > allowance else MOST_CALLS_KEPT):
            if entries[0][0].differentiable:
                break
            self.nbytes -= entries.pop(0)[3]
        return len(entries) < count

    def count_writes(self) -> Counter[int]:
        return Counter([memory_of(target) for entry in self.entries for target in entry[2]])


def memory_of(tensor: Tensor) -> int:
    return id(tensor.untyped_storage()) if internals.is_ordinary(tensor) else id(tensor)
