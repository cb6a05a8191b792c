"""`torch.library.opcheck` on each custom operator that a kernel is or calls."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from probe_lsp.checking.judge import Verdict
from probe_lsp.checking.trials import Pass, Trial
from probe_lsp.numerics import torch_internals as internals

_TORCHS_OWN = ("aten", "prim", "prims", "profiler")


class _CustomCalls(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: dict[Any, tuple[Any, Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if internals.operator_name(op)[0] not in _TORCHS_OWN:
            self.calls.setdefault(op, (tuple(map(_copy, args)), kwargs or {}))
        return op(*args, **(kwargs or {}))


def opcheck(trial: Trial, differentiable: bool) -> tuple[list[str], Verdict | None]:
    """The operators' names, and the first failure."""
    with suppress(Exception), _CustomCalls() as seen:
        Pass(trial, trial.kernel, trial.values, trial.device, differentiable)
    for op, (args, kwargs) in seen.calls.items():
        if not _has_derivative(op, args, kwargs):
            args = tuple(each.detach() if isinstance(each, Tensor) else each for each in args)
        for test, outcome in torch.library.opcheck(op, args, kwargs, raise_exception=False).items():
            if isinstance(outcome, Exception):
                reason = f"{type(outcome).__name__}: {' '.join(str(outcome).split())[:400]}"
                return [str(op)], Verdict("wrong", f"{op} fails {test} of torch.library.opcheck", (reason,))
    return [str(op) for op in seen.calls], None


def _has_derivative(op: Any, args: Any, kwargs: Any) -> bool:
    """One that is called inside an autograd function needs none."""
    try:
        result = op(*map(_copy, args), **kwargs)
        (result[0] if isinstance(result, list | tuple) else result).sum().backward()
    except Exception:
        return False
    return True


def _copy(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    copy = argument.detach().clone()
    copy.requires_grad = argument.requires_grad
    return copy
