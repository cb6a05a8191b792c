"""A deep step's statistics, read as a flow of non-finite values."""

import math
from collections.abc import Iterator, Mapping

from probe_lsp.analysis import operators
from probe_lsp.analysis.evidence import Argument, Event, Fault, Kind
from probe_lsp.analysis.nonfinite import explain_path
from probe_lsp.analysis.origin import Birth, path_to, trace_origins
from probe_lsp.analysis.phrases import short_place
from probe_lsp.trace.records import Finding, GraphNode, Operand, Severity, Site
from probe_lsp.trace.stats import Stats

# Nodes that stand for a tensor from elsewhere. `CHANGED` is one that was written to through another tensor.
DATA, PARAMETER, CHANGED = "<data>", "<parameter>", "<changed>"
# The prefix of a call that was taken as a whole: a compiled one, an autograd function or a fused module.
OPAQUE = "<whole>"
_KINDS: dict[str, Kind] = {DATA: "data", PARAMETER: "parameter"}


class DeepFlow:
    def __init__(
        self, nodes: list[GraphNode], values: list[Stats], gradients: list[Stats], sites: Mapping[int, Site]
    ) -> None:
        self._nodes, self._values, self._gradients, self._sites = nodes, values, gradients, sites
        self.events: list[Event] = []
        self.event_of: dict[int, int] = {}
        for row, stats in enumerate(values):
            if stats.nonfinite:
                self.event_of[row] = len(self.events)
                self.events.append(self._event(row))

    def add_gradient_origin(self) -> int | None:
        """Add the first call in the backward pass that got a finite gradient and passed on a bad one."""
        gradients = self._gradients
        bad_rows = [row for row, stats in enumerate(gradients) if stats.nonfinite]
        if not bad_rows:
            return None
        victim = bad_rows[-1]
        all_users = self._users()
        users = list(all_users[victim])
        # A rearrangement's gradient is not always measured.
        for row in users:
            if math.isnan(gradients[row].nan) and operators.only_rearranges(self._nodes[row].op):
                users += all_users[row]
        users = [row for row in users if not math.isnan(gradients[row].nan)]
        if not users:
            return None
        # A saved value that was already bad is the cause, if there is one.
        for row in users:
            for suspect in (row, *self._inputs(row)):
                if self._values[suspect].nan:
                    return self.event_of[suspect]
        culprit = self._event(min(users, key=lambda row: operators.is_smooth(self._nodes[row].op)))
        culprit.forward_arguments, culprit.arguments, culprit.phase = culprit.arguments, [], "backward"
        culprit.output = Operand(self._nodes[victim].dtype, self._nodes[victim].shape, gradients[victim])
        self.events.append(culprit)
        return len(self.events) - 1

    def absorbed_nans(self, step: int, rank: int) -> Iterator[Finding]:
        """NaN that was computed from sound inputs in a step that otherwise ended well."""
        origins, previous = trace_origins(self.events)
        users = self._users()
        reached: dict[int, list[int]] = {}
        for row, index in self.event_of.items():
            birth, origin = origins[index]
            if (
                self._values[row].nan
                and birth in (Birth.COMPUTED, Birth.LOG_OF_ZERO)
                and not self.events[origin].is_opaque
            ):
                reached.setdefault(origin, []).append(row)
        for origin, rows in reached.items():
            absorbers = [user for row in rows for user in users[row] if self._absorbs(user)]
            spread = [row for row in rows[1:] if not operators.only_moves(self.events[self.event_of[row]].op)]
            matters = bool(spread) and self._is_learnt_from(absorbers, users)
            fate = "did not reach the loss"
            if absorbers:
                node = self._nodes[absorbers[-1]]
                site = self._sites.get(node.site)
                place = site and (site.library or site.user)
                fate = f"is hidden by {operators.canonical(node.op)}" + (f" at {short_place(place)}" if place else "")
            if spread:
                fate += ", after spreading"
            path = [self.events[index] for index in path_to(self.event_of[rows[-1]], previous)]
            severity: Severity = "warning" if matters else "info"
            yield explain_path(path, origins[origin].birth, Fault("output", step, rank), severity, fate)

    def _event(self, row: int) -> Event:
        node = self._nodes[row]
        arguments = [
            Argument(self._operand(each), source=self.event_of.get(each))
            if isinstance(each, int)
            else Argument(number=each)
            for each in node.inputs
        ]
        kind = _KINDS.get(node.op, "call")
        op = "copy" if node.op == CHANGED else node.op.removeprefix(OPAQUE)
        # Such values were only picked out of a tensor that was not measured, or were written by unseen code.
        is_copied_in = node.op == CHANGED or (operators.only_moves(op) and self._has_unmeasured_input(row))
        if is_copied_in and all(each.source is None for each in arguments):
            kind = "data"
        return Event(
            kind,
            op,
            self._operand(row),
            self._sites.get(node.site),
            node.module or None,
            arguments=arguments,
            is_opaque=node.op.startswith((OPAQUE, PARAMETER)),
        )

    def _operand(self, row: int) -> Operand:
        return Operand(self._nodes[row].dtype, self._nodes[row].shape, self._values[row])

    def _inputs(self, row: int) -> list[int]:
        return [each for each in self._nodes[row].inputs if isinstance(each, int)]

    def _has_unmeasured_input(self, row: int) -> bool:
        return any(math.isnan(self._values[each].nan) for each in self._inputs(row))

    def _users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self._nodes]
        for row in range(len(self._nodes)):
            for each in self._inputs(row):
                users[each].append(row)
        return users

    def _absorbs(self, row: int) -> bool:
        return "float" in self._nodes[row].dtype and self._values[row].nan == 0

    def _is_learnt_from(self, rows: list[int], users: list[list[int]]) -> bool:
        """Whether these rows lead into a module or into something with a gradient, and not only into a metric."""
        descendants = set(rows)
        for row, node in enumerate(self._nodes):
            if row in descendants:
                if node.module or not math.isnan(self._gradients[row].nan):
                    return True
                descendants.update(users[row])
        return False
