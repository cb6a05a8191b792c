"""The spots of a deep step's tensors, and where the data came from that was made before the step."""

import reprlib
import zlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from probe_lsp.analysis.deep_flow import DATA
from probe_lsp.capture import ambient
from probe_lsp.capture.sites import Sites
from probe_lsp.capture.tape import Call, Tape, ancestors
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.spots import read_spots, take_spots
from probe_lsp.trace.sketches import Maker, Sketch

MOST_TRACED_TENSORS = 8
MOST_MAKERS = 12


def random_digest() -> int:
    with internals.unobserved():
        return zlib.crc32(b"".join(state.numpy().tobytes() for _, state in ambient.torch_random_states()))


class Sketcher:
    def __init__(self, tape: Tape, sites: Sites, on_node: Callable[[Tensor, Tensor | None], None] | None) -> None:
        self._tape, self._sites, self._on_node = tape, sites, on_node
        self._random = random_digest()
        self._spots: list[Tensor | None] = []
        self._makers: dict[int, list[tuple[Call, str, Tensor | None]]] = {}

    def add(self, tensor: Tensor, op: str) -> None:
        """Called for each node of the step, in order."""
        if op == DATA and len(self._makers) < MOST_TRACED_TENSORS and (makers := self._makers_of(tensor)):
            self._makers[len(self._spots)] = makers
        self._spots.append(take_spots(tensor))
        if self._on_node:
            self._on_node(tensor, self._spots[-1])

    def read(self) -> Sketch:
        makers = {
            node: [
                Maker(call.name, self._sites.site(call.place).id, arguments, read_spots([spots] * (spots is not None)))
                for call, arguments, spots in calls
            ]
            for node, calls in self._makers.items()
        }
        return Sketch(read_spots(self._spots), makers, self._random)

    def _makers_of(self, tensor: Tensor) -> list[tuple[Call, str, Tensor | None]]:
        last = [call for call in (self._tape.maker_of(tensor), self._tape.last_write_to(tensor)) if call]
        calls = ancestors(last, lambda use: not use.requires_grad)[-MOST_MAKERS:]
        # What a tensor holds now is the result of the last call that wrote to it.
        alive = [each for call in calls for use in call.uses if (each := use.value()) is not None]
        results = {self._tape.last_write_to(each) or self._tape.maker_of(each): each for each in (*alive, tensor)}
        return [
            (call, _numbers_in(call), None if (result := results.get(call)) is None else take_spots(result))
            for call in calls
        ]


def _numbers_in(call: Call) -> str:
    return ", ".join(reprlib.repr(each) for each in (*call.args, *call.kwargs.values()) if _is_numeric(each))


def _is_numeric(value: Any) -> bool:
    if type(value) is slice:
        value = (value.start, value.stop, value.step)
    if type(value) in (list, tuple):
        return all(each is None or _is_numeric(each) for each in value[:MOST_MAKERS])
    return type(value) in (int, float, bool)
