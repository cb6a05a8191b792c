"""What each FSDP2 unit computed on this rank, measured before the ranks mix their gradients.

A rank keeps only its shard of the mix, which may be sound on the rank that spoiled it and bad on all others.
"""

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from probe_lsp.capture.nests import tensors_in
from probe_lsp.capture.patches import Patches, intercept
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.norms import Norms, nonfinite_positions

MOST_KEPT_OUTPUTS = 512


class _Measured(NamedTuple):
    module: str
    norms: Norms
    # Of the sharded parameters, for gradients.
    ids: list[int]


class UnitChecks:
    def __init__(self) -> None:
        self._patches = Patches()
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._outputs: deque[_Measured] = deque(maxlen=MOST_KEPT_OUTPUTS)
        self._gradients: list[_Measured] = []
        self._is_pass_over = False

    def meet(self, root: Module, paths: dict[int, str]) -> None:
        for unit in internals.fsdp_units(root):
            if not self._names:
                for name, measure in (("post_forward", self._on_output), ("post_backward", self._on_gradients)):
                    handler = functools.partial(self._before, measure)
                    self._patches.replace(type(unit), name, intercept(getattr(type(unit), name), handler))
            self._names[unit] = paths.get(id(unit.modules[0]), "")

    def close(self) -> None:
        self._patches.close()
        self._names.clear()

    def end_step(self) -> None:
        self._outputs.clear()
        self._gradients = []

    def first_bad_output(self) -> str | None:
        """The first unit in this step that gave NaN or, failing that, an infinity, which may be a mask."""
        for is_bad in (math.isnan, math.isinf):
            if found := next((each for each in self._outputs if any(map(is_bad, each.norms.read()))), None):
                return found.module
        return None

    def added_to(self, norms: Norms, parameters: list[Tensor | None], start: int) -> Norms:
        """`norms`, where those of the gradients begin at `start`, with this rank's own parts counted in."""
        if not self._gradients:
            return norms
        self._is_pass_over = True
        return WithLocalGradients(norms, self._gradients, {id(each): at for at, each in enumerate(parameters, start)})

    @internals.never_compiled
    def _before(self, measure: Callable[..., None], original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if args[0] in self._names:
            # Without these numbers a fault is only located less well.
            with suppress(Exception), internals.functions_unobserved():
                measure(*args)
        return original(*args, **kwargs)

    def _on_output(self, unit: Any, module: Any, inputs: Any, output: Any) -> None:
        outputs = [each for each in tensors_in(output) if each.is_floating_point()]
        self._outputs.append(_Measured(self._names[unit], Norms(outputs), []))

    def _on_gradients(self, unit: Any, *_: Any) -> None:
        if self._is_pass_over:
            self._gradients, self._is_pass_over = [], False
        pairs = internals.local_gradients(unit)
        norms = Norms([gradient for _, gradient in pairs])
        self._gradients.append(_Measured(self._names[unit], norms, [id(parameter) for parameter, _ in pairs]))


class WithLocalGradients(Norms):
    def __init__(self, shared: Norms, local: list[_Measured], positions: dict[int, int]) -> None:
        self._shared, self._local, self._positions = shared, local, positions

    def is_ready(self) -> bool:
        return self._shared.is_ready() and all(each.norms.is_ready() for each in self._local)

    def read(self) -> list[float]:
        norms = self._shared.read()
        for each in self._local:
            local = each.norms.read()
            for at in nonfinite_positions(local):
                if each.ids[at] in self._positions:
                    norms[self._positions[each.ids[at]]] = local[at]
        return norms

    def covers(self, parameter: Tensor) -> bool:
        return any(id(parameter) in each.ids for each in self._local)

    def first_bad_unit(self) -> str | None:
        """In the order of the backward pass; None if this rank's own gradients were sound."""
        return next((each.module for each in self._local if nonfinite_positions(each.norms.read())), None)
