"""`--fix`: the one case in which a result from the side replaces the program's own."""

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from probe_lsp.analysis.phrases import plural
from probe_lsp.capture.models import Models
from probe_lsp.capture.perturbation.operation import Operation, is_plain
from probe_lsp.capture.perturbation.shadows import Shadows
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import is_inexact
from probe_lsp.perturbation_plan import FixPattern


class Fix(internals.DispatchMode):
    """Matching calls hand their float64 results on to each other, and the program sees them in its own dtypes.

    It works below autograd, so the graph and the backward pass are the program's own.
    """

    def __init__(self, patterns: list[FixPattern], models: Models, memory: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._patterns, self._models, self._memory = patterns, models, memory
        self._shadows = Shadows(memory)
        self._counts = dict.fromkeys((each.text for each in patterns), 0)
        self._left_out = 0
        self._is_open = True
        self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op.is_view or not self._is_open:
            return op(*args, **(kwargs or {}))
        return self._invoke(self._shadows, Operation(op, args, kwargs or {}))

    def for_a_replay(self) -> Callable[[Operation], Any]:
        """With shadows of its own, since the fence puts back only the program's tensors."""
        return functools.partial(self._invoke, Shadows(self._memory))

    def _invoke(self, shadows: Shadows, operation: Operation) -> Any:
        # A checkpoint's second forward pass must give what the first gave.
        is_derivative = internals.graph_task_id() != -1 and not torch.is_grad_enabled()
        pattern = self._match(operation) if operation.can_be_repeated and not is_derivative else None
        twin = None
        with internals.unobserved():
            if pattern and shadows.has_room_for(operation, operation.written):
                twin = operation.on_cpu() if pattern.on_cpu else shadows.widened(operation)
        result = operation.run()
        with internals.unobserved():
            values = twin.again() if twin and not operation.is_random else None
            is_fixed = _replace(operation, result, values, shadows, keeps=pattern is not None and not pattern.on_cpu)
        if pattern and shadows is self._shadows:
            self._counts[pattern.text] += is_fixed
            self._left_out += values is None and bool(operation.floats)
        return result

    @property
    def has_matched(self) -> bool:
        return any(self._counts.values())

    def close(self) -> str:
        """Return what was done, in words."""
        self._is_open = False
        self._shadows.clear()
        # Under a mode of the program's own, which it will pop blindly, this one stays and does nothing.
        with internals.dispatch_modes_suspended() as modes:
            is_on_top = bool(modes) and modes[0] is self
        if is_on_top:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        counts = (
            f"{text} changed {plural(count, 'call')}" if count else f"{text} matched no call"
            for text, count in self._counts.items()
        )
        left_out = f"; {self._left_out:,} more were random, too large, or had no such kernel" if self._left_out else ""
        return f"--fix {', '.join(counts)}{left_out}"

    def _match(self, operation: Operation) -> FixPattern | None:
        for pattern in self._patterns:
            if not pattern.lines and pattern.names.match(operation.traits.name, operation.traits.raw_name):
                return pattern
        for frame in _frames(sys._getframe(2)):
            is_module_call = frame.f_code is internals.MODULE_CALL_CODE
            for pattern in self._patterns:
                if pattern.lines:
                    if frame.f_lineno in pattern.lines and pattern.names.match(*_endings(frame.f_code.co_filename)):
                        return pattern
                elif is_module_call and self._is_module(pattern, frame.f_locals["self"]):
                    return pattern
        return None

    def _is_module(self, pattern: FixPattern, module: Module) -> bool:
        paths = (root.paths.get(id(module)) for root in list(self._models.roots.values()))
        return pattern.names.match_module(next(filter(None, paths), ""), type(module).__name__)


def _replace(
    operation: Operation, result: Any, values: list[torch.Tensor] | None, shadows: Shadows, keeps: bool
) -> bool:
    has_replaced = False
    for position, output in enumerate(operation.outputs(result) if values else operation.written):
        value = values[position] if values and position < len(values) else None
        if value is not None and is_inexact(output) and is_plain(output) and value.shape == output.shape:
            output.copy_(value)
            has_replaced = True
            if keeps and shadows.has_room_for(operation, [output]):
                shadows.keep(output, value)
                continue
        if operation.writes_to(output):
            shadows.forget(output)
    return has_replaced


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(1024)
def _endings(file: str) -> list[str]:
    parts = file.replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
