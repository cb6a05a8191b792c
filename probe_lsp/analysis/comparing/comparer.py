"""One process against its reference, step by step, up to the step in which they part."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

from probe_lsp.analysis.comparing.alignment import Alignment
from probe_lsp.analysis.comparing.backward import Backward
from probe_lsp.analysis.comparing.beginnings import Beginnings
from probe_lsp.analysis.comparing.blame import finding_at, first_bits_finding
from probe_lsp.analysis.comparing.distance import FLOAT32, relative, roundoff
from probe_lsp.analysis.comparing.forward import (
    FLOOR_AFTER_ROUNDING,
    GAIN,
    LARGEST_EXPLAINED,
    Conditions,
    Forward,
    Measure,
)
from probe_lsp.analysis.comparing.names import in_both
from probe_lsp.analysis.comparing.outline import Outline
from probe_lsp.analysis.comparing.telling import Teller, by_how_much
from probe_lsp.analysis.comparing.trails import Taken, Trail
from probe_lsp.analysis.comparing.update import update_finding
from probe_lsp.analysis.phrases import number
from probe_lsp.trace.records import Finding

# Adam turns a last-bit difference in a tiny gradient into a whole step, in elements too few for spots to find.
LEAST_CARRIED_ERROR = 3e-3
# Between steps that are not deep, only a leap over all earlier errors counts.
LEAP = 100
_SAME_DTYPES = "to compare further, use the same dtypes and kernels in both runs"


class StepComparison:
    """The work is done when `forward` is first asked for, which two identical steps are spared."""

    def __init__(self, reference: Taken, target: Taken, comparer: Comparer) -> None:
        self.reference, self.target, self._comparer = reference, target, comparer
        self.is_deep = bool(reference.nodes and target.nodes)
        self.conditions = comparer.conditions()
        self.findings: list[Finding] = []
        # By a finding's id, the target's node that it is about.
        self.nodes: dict[str, int] = {}

    @cached_property
    def forward(self) -> Forward:
        return Forward(
            self.reference, self.target, self._comparer.alignment(self.reference, self.target), self.conditions
        )

    def is_identical(self) -> bool:
        one, other = self.reference, self.target
        if not (
            one.deep
            and other.deep
            and one.deep.values == other.deep.values
            and one.deep.gradients == other.deep.gradients
        ):
            return False
        has_same_spots = not (one.sketch and other.sketch) or one.sketch.spots == other.sketch.spots
        return has_same_spots and not (one.details and other.details)


class Comparer:
    def __init__(self, reference: Trail, target: Trail, measure: Measure | None = None) -> None:
        self._measure = measure
        self._beginnings = Beginnings(reference, target)
        self._alignment: Alignment | None = None
        self.steps = self.deep_steps = 0
        self.has_parted = False
        # Whether all was the same bit for bit so far, as far as it was recorded.
        self.is_exact = True
        self.worst = 0.0
        self.paired_calls = 0
        self._carried = self._worst_loss = 0.0
        self._last: int | None = None
        self._last_deep: int | None = None
        self._has_told_bits = False

    def conditions(self) -> Conditions:
        beginnings = self._beginnings
        return Conditions(
            self._carried,
            beginnings.product_roundoff,
            beginnings.roundoff,
            beginnings.has_weights and not self.steps,
            beginnings.differing,
            self._measure,
        )

    def alignment(self, reference: Taken, target: Taken) -> Alignment:
        known = self._alignment
        if not (known and known.reference.graph is reference.graph and known.target.graph is target.graph):
            known = self._alignment = Alignment(Outline(reference), Outline(target))
        return known

    def compare(self, reference: Taken, target: Taken) -> StepComparison:
        """Once the runs have parted, a step has its pairs and no findings."""
        if self.has_parted:
            return StepComparison(reference, target, self)
        teller = Teller(reference, target)
        findings = list(self._beginnings.new_findings(teller))
        step = StepComparison(reference, target, self)
        if step.is_deep:
            found = list(self._forward_findings(step, teller))
            if not (self.has_parted or self._beginnings.differing):
                found += self._later_findings(step, teller, has_other_settings=_has_a_warning(findings))
        else:
            found = (
                [] if _has_a_warning(findings) and self._beginnings.differing else self._shallow_findings(step, teller)
            )
        step.findings = [*findings, *map(self._beginnings.with_generators, found)]
        self.has_parted = self.has_parted or _has_a_warning(step.findings)
        if not self.has_parted and reference.step.skipped != target.step.skipped:
            what = f"only {'this run' if target.step.skipped else 'the reference'} skipped this step's update"
            step.findings.append(self._end(teller, f"{what}, so the runs cannot be compared from here on"))
        self.steps, self.deep_steps, self._last = self.steps + 1, self.deep_steps + step.is_deep, target.step.number
        self._last_deep = self._last if step.is_deep else self._last_deep
        if target.step.training and not (self.is_exact and not self._beginnings.is_rounded):
            self.is_exact, self._carried = False, max(self._carried, LEAST_CARRIED_ERROR)
        return step

    def _forward_findings(self, step: StepComparison, teller: Teller) -> Iterator[Finding]:
        if step.is_identical():
            self.paired_calls += len(step.target.nodes)
            return
        forward, rules = step.forward, set[str]()
        self.paired_calls += len(forward.verdicts)
        # Rounding may have grown to any size in the steps that were not seen.
        is_blind = not self.is_exact and self._last_deep is not None and self._last_deep != step.target.step.number - 1
        for node in forward.origins():
            if is_blind and forward.alignment.target.is_learnt[node] and not forward.verdicts[node].arguments:
                continue
            finding = finding_at(forward, node, teller, self._last)
            self.has_parted = True
            # After the first call that is to blame, only data that differs is a cause of its own.
            if finding.rule not in rules and (
                rules.isdisjoint({"compare-call", "compare-rounding"}) or finding.rule == "compare-inputs"
            ):
                rules.add(finding.rule)
                step.nodes[finding.id] = node
                yield finding
        if self.has_parted or self._beginnings.differing:
            return
        self.is_exact = self.is_exact and not any(
            each.error > 0 for node, each in forward.verdicts.items() if not each.differs
        )
        if not self._has_told_bits and (inexact := forward.first_inexact()) is not None:
            self._has_told_bits = True
            finding = first_bits_finding(forward, inexact, teller)
            step.nodes[finding.id] = inexact
            yield finding
        drift = max(
            (forward.verdicts[node].error for node in forward.results if step.target.nodes[node].shape), default=0.0
        )
        if drift > LARGEST_EXPLAINED:
            yield self._end(teller, f"small errors have grown until the model's output differs {by_how_much(drift)}")
        elif not self.is_exact:
            self.worst = max(self.worst, drift)
            self._carried = min(forward.worst, LARGEST_EXPLAINED) if step.target.step.training else self._carried

    def _later_findings(self, step: StepComparison, teller: Teller, has_other_settings: bool) -> list[Finding]:
        reference, target = step.reference, step.target
        if reference.step.skipped or target.step.skipped:
            return []
        has_same_gradients = all(
            one == other for one, other in in_both(reference.gradient_norms, target.gradient_norms).values()
        )
        allowed = FLOOR_AFTER_ROUNDING
        if not (has_same_gradients and step.is_identical()):
            dtypes = {node.dtype for taken in (reference, target) for node in taken.nodes}
            backward = Backward(
                step.forward, self.is_exact, max(step.conditions.hidden_roundoff, *map(roundoff, dtypes))
            )
            if finding := backward.finding(teller):
                return [finding]
            allowed = max(allowed, backward.allowed)
        self.is_exact = self.is_exact and has_same_gradients
        finding = None if has_other_settings else update_finding(reference, target, teller, allowed, self.is_exact)
        rows = in_both(reference.updates, target.updates).values()
        self.is_exact = self.is_exact and not any(relative(theirs[1].update, ours[1].update) for theirs, ours in rows)
        return [finding] if finding else []

    def _shallow_findings(self, step: StepComparison, teller: Teller) -> list[Finding]:
        """Such a step has only its loss and its gradients' norms."""
        reference, target = step.reference, step.target
        before, after = reference.step.loss, target.step.loss
        if before is None or after is None or reference.step.skipped or target.step.skipped:
            return []
        norms = in_both(reference.gradient_norms, target.gradient_norms).values()
        gradient_error = max((relative(*pair) for pair in norms), default=0.0)
        total_error = relative(*(math.hypot(*(pair[side] for pair in norms)) for side in (0, 1)))
        error = relative(before, after) if relative(before, after) > 2 * FLOAT32 else 0.0
        allowed = max(
            FLOOR_AFTER_ROUNDING, GAIN * max(step.conditions.hidden_roundoff, self._carried), LEAP * self._worst_loss
        )
        was_exact, follows = self.is_exact, self._last in (None, target.step.number - 1)
        self._worst_loss = max(self._worst_loss, error)
        self.is_exact = self.is_exact and not error and not gradient_error
        what = f"the loss is {number(after)}, and {number(before)} in the reference"
        if min(error, total_error if norms else error) > allowed and (follows or was_exact):
            since = "" if self._last is None else f"; the runs agreed in step {self._last}"
            remedy = "this step is not deep in both runs: to get the line, run both again with `--deep always`"
            return [teller.tell("compare-call", None, what + since, remedy, exact=False)]
        if was_exact and not self.is_exact and not self._has_told_bits:
            self._has_told_bits = True
            subject = "the loss" if error else "a gradient's norm"
            what = f"the first bits that differ: {subject} differs {by_how_much(error or gradient_error)}"
            remedy = (
                "if the runs are meant to be the same bit for bit, run both again with `--deep always` to get the line"
            )
            return [teller.tell("compare-rounding", None, what, remedy, severity="info", exact=False)]
        return []

    def _end(self, teller: Teller, what: str) -> Finding:
        self.has_parted = True
        return teller.tell("compare-rounding", None, what, _SAME_DTYPES, severity="info")


def _has_a_warning(findings: list[Finding]) -> bool:
    return any(finding.severity != "info" for finding in findings)
