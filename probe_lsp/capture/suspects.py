"""Copies of the calls whose error leaps as they run, kept until the step's comparison says which was to blame."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from probe_lsp.analysis.comparing.distance import BITS_ONLY, FLOAT32, Seen, distance, roundoff
from probe_lsp.analysis.comparing.forward import ROUNDINGS
from probe_lsp.analysis.comparing.outline import line_text, op_name
from probe_lsp.analysis.comparing.trails import Detail, Details, Taken, spot_rows
from probe_lsp.analysis.deep_flow import PARAMETER
from probe_lsp.capture.deep import Node
from probe_lsp.capture.sites import Sites
from probe_lsp.numerics.contents import checksum, copy_of
from probe_lsp.numerics.spots import read_spots
from probe_lsp.numerics.statistics import measure
from probe_lsp.numerics.torch_internals import version_of
from probe_lsp.trace.records import Site
from probe_lsp.trace.stats import UNMEASURED

MOST_SUSPECTS = 32
# A call that the reference lacks ranks as one whose error grew so many times.
LEAP_OF_AN_UNKNOWN_CALL = 16.0


class _Suspect(NamedTuple):
    leap: float
    size: int
    tensors: dict[str, Tensor]


class Suspects:
    def __init__(self, nodes: list[Node], sites: Sites, expected: Callable[[], Taken | None], room: int) -> None:
        """`room` is in bytes."""
        self._nodes, self._sites, self._reference, self._room = nodes, sites, expected, room
        self.details: Details = {}
        self._counts: Counter[Hashable] = Counter()
        self._tensors: list[tuple[weakref.ref[Tensor], int]] = []
        self._errors: list[float] = []
        self._kept: dict[int, _Suspect] = {}

    def add(self, tensor: Tensor, spots: Tensor | None) -> None:
        """Called for each node, as it is made."""
        node = len(self._tensors)
        op, site, _, edges, dtype, shape = self._nodes[node]
        inputs = [each for each in edges if isinstance(each, int)]
        given = max([self._errors[each] for each in inputs], default=0.0)
        self._tensors.append((weakref.ref(tensor), version_of(tensor)))
        key = _key(op, self._sites.by_id.get(site), shape, self._counts)
        if self._has_checksums and op != PARAMETER:
            self.details[node] = Detail(checksum(tensor), None)
        error, leap = given, LEAP_OF_AN_UNKNOWN_CALL if self._expected else 0.0
        if known := self._expected.get(key):
            before, detail = known
            # Neither a weight nor a whole data set is measured in a deep step.
            stats = measure(tensor) if before.stats.nan == before.stats.nan else UNMEASURED
            error = distance(before, Seen(dtype, shape, stats, spot_rows(read_spots([spots]), 1)[0]))
            if detail and node in self.details and not error > 0 and detail.checksum != self.details[node].checksum:
                error = BITS_ONLY
            error = given if math.isnan(error) else error
            leap = error / max(given, roundoff(dtype), roundoff(before.dtype), FLOAT32)
            leap = math.inf if error and not given else leap
        self._errors.append(error)
        if leap > ROUNDINGS and op != PARAMETER:
            self._keep(node, inputs, leap)

    def tensors_of(self, calls: list[int]) -> dict[str, Tensor]:
        """The first call's are `output` and `input0` and so on. The others' begin with their operator and number."""
        return {
            (f"{op_name(self._nodes[node][0])}.{node}." if node != calls[0] else "") + name: tensor
            for node in calls
            if node in self._kept
            for name, tensor in self._kept[node].tensors.items()
        }

    @cached_property
    def _expected(self) -> dict[Hashable, tuple[Seen, Detail | None]]:
        taken, counts = self._reference(), Counter[Hashable]()
        return {
            _key(node.op, taken.site(number), node.shape, counts): (taken.values[number], taken.details.get(number))
            for number, node in enumerate(taken.nodes if taken else ())
            if taken
        }

    @cached_property
    def _has_checksums(self) -> bool:
        return any(detail and detail.checksum is not None for _, detail in self._expected.values())

    def _keep(self, node: int, inputs: list[int], leap: float) -> None:
        """The result comes first if there is no room for all. An input that the call wrote over is gone."""
        named = {"output": node} | {f"input{number}": each for number, each in enumerate(inputs)}
        tensors, size = {}, 0
        for name, each in named.items():
            reference, version = self._tensors[each]
            tensor = reference()
            if tensor is not None and version_of(tensor) == version and size + _bytes_of(tensor) <= self._room:
                tensors[name], size = tensor, size + _bytes_of(tensor)
        while len(self._kept) >= MOST_SUSPECTS or size + sum(each.size for each in self._kept.values()) > self._room:
            weakest = min(reversed(self._kept), key=lambda each: self._kept[each].leap)
            if self._kept[weakest].leap >= leap:
                return
            del self._kept[weakest]
        copies = {name: copy for name, each in tensors.items() if (copy := copy_of(each)) is not None}
        self._kept[node] = _Suspect(leap, size, copies)


def _bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _key(op: str, site: Site | None, shape: tuple[int, ...], counts: Counter[Hashable]) -> Hashable:
    """A guess at the alignment, which needs the whole step."""
    key = (op_name(op), line_text(site), shape)
    counts[key] += 1
    return key, counts[key]
