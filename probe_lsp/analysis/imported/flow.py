"""The flow of non-finite values through a dumped step, as far as equal statistics and the order of calls tell it."""

import math
from collections.abc import Callable
from typing import Any

from probe_lsp.analysis.evidence import Argument, Event
from probe_lsp.analysis.imported.entries import Dumped, Entry
from probe_lsp.analysis.imported.graphs import is_inside, without_update
from probe_lsp.trace.records import Operand, Phase, Site

MOST_EVENTS_SEARCHED = 256


class DumpedFlow:
    def __init__(self, entries: list[Entry], site_of: Callable[[Entry], Site]) -> None:
        self.events: list[Event] = []
        # For each event, the entry that it comes from.
        self.entries: list[Entry] = []
        self._site_of = site_of
        self._by_identity: dict[tuple[Any, ...], int] = {}
        self._forward: dict[str, tuple[list[Argument], list[Argument]]] = {}
        self._weights = {
            tensor.identity: f"{entry.module}.{name}".lstrip(".")
            for entry in reversed(entries)
            if entry.direction == "forward"
            for name, tensor in entry.parameters.items()
        }
        # A module's backward entry may come before those of the calls inside it.
        has_calls = any(each.direction == "backward" and not each.is_module for each in entries)
        passes = without_update(entries)
        for entry in passes:
            if entry.direction == "forward":
                self._add_forward(entry, "forward")
            elif entry.direction == "backward" and not (has_calls and entry.is_module):
                self._add_backward(entry)
        # msprobe 8 puts these in the forward pass.
        for entry in entries:
            if entry.direction == "parameters_grad":
                self._add_weight_gradients(entry)
        for entry in entries[len(passes) :]:
            if entry.direction == "forward":
                self._add_forward(entry, "update")

    def _add_forward(self, entry: Entry, phase: Phase) -> None:
        # A module's entry follows those inside it, whose tensors its inputs must not be taken for.
        inner = self._latest(lambda event: entry.is_module and is_inside(event.module or "", entry.module))
        given = [*entry.inputs, *entry.parameters.values()] if inner is None else []
        arguments = [self._argument(each, entry, phase) for each in given]
        results = []
        for output in entry.outputs:
            if output.operand.stats.nonfinite:
                carried = [] if inner is None else [Argument(self.events[inner].output, source=inner)]
                event = self._call(entry, output.operand, phase, arguments or carried)
                results.append(Argument(output.operand, source=self._add(event, entry, output)))
        self._forward[entry.key] = (arguments, results)

    def _add_backward(self, entry: Entry) -> None:
        incoming = [self._argument(each, entry, "backward") for each in entry.inputs]
        for output in entry.outputs:
            if output.operand.stats.nonfinite:
                self._add(self._derivative(entry, output.operand, incoming), entry, output)

    def _add_weight_gradients(self, entry: Entry) -> None:
        for gradient in entry.parameters.values():
            if gradient.operand.stats.nonfinite:
                source = self._by_identity.get(gradient.identity)
                source = self._latest(lambda event: event.phase == "backward") if source is None else source
                carried = [] if source is None else [Argument(self.events[source].output, source=source)]
                self._add(self._derivative(entry, gradient.operand, carried), entry, gradient)

    def _derivative(self, entry: Entry, gradient: Operand, incoming: list[Argument]) -> Event:
        arguments, results = self._forward.get(entry.forward_key, ([], []))
        # What the forward call saved reaches the gradient too.
        saved = [each for each in (*results, *arguments) if each.source is not None]
        inner = self._latest(
            lambda event: entry.is_module and event.phase == "backward" and is_inside(event.module or "", entry.module)
        )
        carried = [] if inner is None else [Argument(self.events[inner].output, source=inner)]
        event = self._call(entry, gradient, "backward", [*incoming, *carried, *saved])
        event.forward_arguments = arguments
        return event

    def _call(self, entry: Entry, output: Operand, phase: Phase, arguments: list[Argument]) -> Event:
        site, module = self._site_of(entry), entry.module or None
        return Event("call", entry.op, output, site, module, phase, arguments, is_opaque=entry.is_collective)

    def _argument(self, given: Dumped | float, entry: Entry, phase: Phase) -> Argument:
        if isinstance(given, float):
            return Argument(number=given)
        operand = given.operand
        if not operand.stats.nonfinite:
            return Argument(operand)
        source = self._by_identity.get(given.identity)
        name = self._weights.get(given.identity) if phase == "forward" else None
        if source is None and name is None:
            source = self._guess_source(operand, phase)
        if source is None:
            found = Event("parameter", name, operand) if name else Event("data", "input", operand)
            # A gradient that is bad on arrival was made by a call that the dump lacks.
            if phase == "backward":
                found = self._call(entry, operand, phase, [])
                found.is_opaque = True
            source = self._add(found, entry, given)
        return Argument(operand, source=source)

    def _guess_source(self, operand: Operand, phase: Phase) -> int | None:
        """By default msprobe leaves out views, casts and `cat`, so this may be an earlier tensor in another shape."""

        def is_alike(event: Event) -> bool:
            one, other = event.output.stats, operand.stats
            is_in_order = event.phase == "backward" or phase == "forward"
            return is_in_order and all(bool(a) == bool(b) for a, b in zip(one[4:7], other[4:7], strict=True))

        size = math.prod(operand.shape)
        same_size = self._latest(lambda event: is_alike(event) and math.prod(event.output.shape) == size)
        return self._latest(is_alike) if same_size is None else same_size

    def _latest(self, fits: Callable[[Event], bool]) -> int | None:
        recent = range(len(self.events) - 1, max(-1, len(self.events) - MOST_EVENTS_SEARCHED), -1)
        return next((index for index in recent if fits(self.events[index])), None)

    def _add(self, event: Event, entry: Entry, tensor: Dumped) -> int:
        index = self._by_identity[tensor.identity] = len(self.events)
        self.events.append(event)
        self.entries.append(entry)
        return index
