"""The exact form of each call in the deep steps, written down the first time that it is seen."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.exhibits import Describer, Indescribable, MadeCall
from probe_lsp.trace.calls import Signature

MOST_PLACES = 20_000
MOST_SIGNATURES = 4096


class Signatures:
    def __init__(self, define: Callable[[Signature], None]) -> None:
        self._define = define
        self._places: set[tuple[int, str, str]] = set()
        self._written: set[Signature] = set()

    def note(self, function: Callable[..., Any], op: str, site: int, module: str, args: Any, kwargs: Any) -> None:
        # One site may stand for many of torch's own modules, each with its own arguments.
        place = (site, op, module)
        if place in self._places or len(self._places) >= MOST_PLACES or len(self._written) >= MOST_SIGNATURES:
            return
        self._places.add(place)
        describer = Describer()
        with suppress(Indescribable), internals.functions_unobserved():
            call = describer.add(MadeCall(function, args, kwargs, autocast=_autocast_dtype()))
            signature = Signature(site, op, call, describer.inputs())
            if signature not in self._written:
                self._written.add(signature)
                self._define(signature)


def _autocast_dtype() -> torch.dtype | None:
    devices = (device for device in ("cuda", "cpu") if torch.is_autocast_enabled(device))
    return next(map(torch.get_autocast_dtype, devices), None)
