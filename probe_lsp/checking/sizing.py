"""How large the tensors get that a piece of code makes."""

from typing import Any

from torch import Tensor

from probe_lsp.numerics import torch_internals as internals


class LargestTensor(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes = {0}

    @property
    def elements(self) -> int:
        return max(self.sizes)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        outputs = result if isinstance(result, list | tuple) else [result]
        self.sizes.update(each.numel() for each in outputs if isinstance(each, Tensor))
        return result
