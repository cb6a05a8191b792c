"""The exact calls of a replay, from which an exhibit is made for each event that may be a fault's origin."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probe_lsp.analysis.evidence import Event
from probe_lsp.capture.cropping import cropped
from probe_lsp.capture.nests import tensors_in, with_tensors
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.exhibits import MOST_BYTES, Exhibit, MadeCall, exhibit_of

# Autograd does not save every input. Those that only a derivative's exhibit needs are kept up to this, newest first.
MOST_HELD_BYTES = 64 << 20


class _Forward(NamedTuple):
    call: MadeCall
    versions: list[int]
    # For each of the result's tensors that has a gradient: its position, and its number among the node's.
    outputs: list[tuple[int | None, int]]
    nbytes: int


class ReplayedCalls:
    def __init__(self) -> None:
        self._exhibits: dict[int, Exhibit] = {}
        self._latest: MadeCall | None = None
        self._latest_may_get_a_node = False
        self._earlier_values: dict[int, Tensor] = {}
        self._forwards: OrderedDict[int, _Forward] = OrderedDict()
        self._held_bytes = self._kept_bytes = 0
        # The autograd node that is running, and the gradients that it was given.
        self._incoming: tuple[int, Sequence[Tensor | None]] | None = None

    def note(self, op: Any, args: Any, kwargs: Any, given: list[Any], before: list[Any], result: Any) -> None:
        """An operator has run. `before` is `given`, with copies in place of what it wrote to."""
        if self._latest and self._latest_may_get_a_node:
            with suppress(Exception):
                self._hold(self._latest)
        self._latest, self._latest_may_get_a_node = MadeCall(op, args, kwargs, result), torch.is_grad_enabled()
        self._earlier_values = {id(now): then for now, then in zip(given, before, strict=True) if now is not then}

    def keep(self, events: list[Event], output: Tensor, may_be_origin: bool) -> None:
        """The last event is the latest operator's. Values that were already there are shown with their first use."""
        event = events[-1]
        sources = (each.source for each in event.arguments if each.source is not None)
        wanted = [each for each in sources if events[each].kind != "call" and each not in self._exhibits]
        wanted += [len(events) - 1] * may_be_origin
        # Masks come first and often, and must leave room for the fault.
        may_be_mask = not (event.output.stats.nan or event.output.stats.posinf)
        if not wanted or self._latest is None or self._kept_bytes > MOST_BYTES >> may_be_mask:
            return
        # Running out of memory here must not cost the finding.
        with suppress(Exception):
            exhibit = None if event.forward_arguments is None else self._of_derivative(output)
            if exhibit := exhibit or self._of_latest(self._latest, output):
                self._exhibits |= dict.fromkeys(wanted, exhibit)
                self._kept_bytes += exhibit.nbytes

    def finish(self) -> dict[int, Exhibit]:
        """The exhibits by event. The replay's own tensors are let go."""
        self._latest, self._incoming, self._earlier_values = None, None, {}
        self._forwards.clear()
        return self._exhibits

    def _as_before(self, call: MadeCall) -> MadeCall:
        if not self._earlier_values:
            return call
        args, kwargs = with_tensors((call.args, call.kwargs), lambda each: self._earlier_values.get(id(each), each))
        return call._replace(args=args, kwargs=kwargs)

    def _of_latest(self, call: MadeCall, output: Tensor) -> Exhibit | None:
        is_returned = any(each is output for each in tensors_in(call.result))
        watched = output if is_returned else self._earlier_values.get(id(output), output)
        call = self._as_before(call)
        if call.result is output:
            call = cropped(call, output)[0]
        return exhibit_of("nonfinite", [call], watched)

    def _of_derivative(self, output: Tensor) -> Exhibit | None:
        number, gradients = self._incoming or (-1, ())
        forward = self._forwards.get(number) if number == internals.running_node_number() else None
        if forward is None or forward.versions != _versions(forward.call):
            return None
        flows = {item: gradient for item, position in forward.outputs if (gradient := gradients[position]) is not None}
        if not flows:
            return None
        # The results themselves are gone, and only their places matter.
        stand_ins = {item: torch.empty(0) for item in flows}
        call = forward.call
        if None in flows:
            call, part = cropped(call._replace(result=stand_ins[None]), output, flows[None])
            flows[None] = flows[None] if part is None else part
        else:
            call = call._replace(result=[stand_ins.get(item) for item in range(max(item or 0 for item in flows) + 1)])
        pairs = [(stand_ins[item], gradient) for item, gradient in flows.items()]
        return exhibit_of("nonfinite", [call], pairs[0][0], pairs)

    def _hold(self, latest: MadeCall) -> None:
        """Called at the next operator, since one gets its autograd node only after it has returned."""
        result = latest.result
        results = enumerate(result) if isinstance(result, list | tuple) else [(None, result)]
        outputs = [(item, each) for item, each in results if isinstance(each, Tensor) and internals.node_of(each)]
        if not outputs:
            return
        node = internals.node_of(outputs[0][1])
        number = internals.number_of(node)
        call = self._as_before(latest)._replace(result=None)
        tensors = tensors_in([call.args, call.kwargs])
        if number in self._forwards or not all(map(internals.is_ordinary, tensors)):
            return
        for copy in self._earlier_values.values():
            copy.requires_grad = copy.is_floating_point()
        nbytes = sum(each.nbytes for each in tensors if not isinstance(each, torch.nn.Parameter))
        if nbytes <= MOST_HELD_BYTES:
            node.register_prehook(functools.partial(_note_incoming, weakref.ref(self), number))
            positions = [(item, each.output_nr) for item, each in outputs]
            self._forwards[number] = _Forward(call, _versions(call), positions, nbytes)
            self._held_bytes += nbytes
        while self._held_bytes > MOST_HELD_BYTES:
            self._held_bytes -= self._forwards.popitem(last=False)[1].nbytes


def _note_incoming(reference: weakref.ref[ReplayedCalls], number: int, gradients: Sequence[Tensor | None]) -> None:
    if calls := reference():
        calls._incoming = (number, gradients)


def _versions(call: MadeCall) -> list[int]:
    return [internals.version_of(each) for each in tensors_in([call.args, call.kwargs])]
