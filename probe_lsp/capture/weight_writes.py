"""The weights that the program itself has written to, also through `data`, `detach` or a view."""

import weakref

from torch import Tensor
from torch.nn import Parameter

from probe_lsp.numerics import torch_internals as internals

ALIASING = ("data", "detach")


class WeightWrites:
    def __init__(self) -> None:
        self.written: dict[int, weakref.ref[Tensor]] = {}
        # By the alias's id: the alias, and its weight.
        self._aliases: dict[int, tuple[weakref.ref[Tensor], weakref.ref[Tensor]]] = {}

    def note_alias(self, source: Tensor, alias: Tensor) -> None:
        if (weight := self._weight_behind(source)) is not None:
            key, aliases = id(alias), self._aliases
            aliases[key] = (weakref.ref(alias, lambda _: aliases.pop(key, None)), weakref.ref(weight))

    def note_write(self, target: Tensor) -> bool:
        """Return whether it is a weight."""
        if (weight := self._weight_behind(target)) is not None:
            self.written[id(weight)] = weakref.ref(weight)
        return weight is not None

    def take(self) -> list[Tensor | None]:
        written, self.written = self.written, {}
        return [reference() for reference in written.values()]

    def clear(self) -> None:
        self.written.clear()
        self._aliases.clear()

    def _weight_behind(self, tensor: Tensor) -> Tensor | None:
        for each in (tensor, internals.base_of(tensor)):
            if isinstance(each, Parameter):
                return each
            if known := self._aliases.get(id(each)):
                return known[1]()
        return None
