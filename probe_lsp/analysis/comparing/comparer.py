"""One process against its reference, step by step, up to the step in which they part."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import starmap

from probe_lsp.analysis.comparing.alignment import Alignment
from probe_lsp.analysis.comparing.backward import Backward, differing_gradients
from probe_lsp.analysis.comparing.beginnings import Beginnings
from probe_lsp.analysis.comparing.blame import SAME_DTYPES, finding_at, first_bits_finding, padding_finding
from probe_lsp.analysis.comparing.distance import FLOAT32, relative
from probe_lsp.analysis.comparing.forward import (
    FLOOR,
    FLOOR_AFTER_ROUNDING,
    GAIN,
    LARGEST_EXPLAINED,
    Conditions,
    Forward,
    Measure,
)
from probe_lsp.analysis.comparing.names import in_both
from probe_lsp.analysis.comparing.origins import Origins
from probe_lsp.analysis.comparing.outline import Outline
from probe_lsp.analysis.comparing.telling import Teller, by_how_much
from probe_lsp.analysis.comparing.trails import Taken, Trail
from probe_lsp.analysis.comparing.update import update_finding
from probe_lsp.trace.records import Finding

# Adam turns a last-bit difference in a tiny gradient into a whole step, in elements too few for spots to find.
LEAST_CARRIED_ERROR = 3e-3
# Between steps that are not deep, only a leap over all earlier errors counts.
LEAP = 100
# A row of zeros in place of an average is no small error.
LEAST_PADDING_ERROR = 0.01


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

    @cached_property
    def is_identical(self) -> bool:
        one, other = self.reference.deep, self.target.deep
        if not one or not other or (one.values, one.gradients) != (other.values, other.gradients):
            return False
        has_same_spots = not (one.sketch and other.sketch) or one.sketch.spots == other.sketch.spots
        return has_same_spots and not (self.reference.details and self.target.details)


class Comparer:
    def __init__(self, reference: Trail, target: Trail, measure: Measure | None = None) -> None:
        self._measure = measure
        self._beginnings = Beginnings(reference, target)
        self._alignment: Alignment | None = None
        self.steps = self.deep_steps = 0
        self._is_training = False
        self.has_parted = False
        # Whether all was the same bit for bit so far, as far as it was recorded.
        self.is_exact = True
        self.worst = 0.0
        self.paired_calls = 0
        self._carried = self._fed_back = self._worst_loss = 0.0
        self._last: int | None = None
        self._last_deep: int | None = None
        self._has_told_bits = self._has_padding = False

    def conditions(self) -> Conditions:
        beginnings = self._beginnings
        return Conditions(
            self._carried,
            *beginnings.roundoffs(),
            beginnings.has_weights and not self.steps,
            beginnings.differing,
            self._measure,
            self._fed_back,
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
        has_update = not (reference.step.skipped or target.step.skipped)
        if step.is_deep:
            findings += map(self._beginnings.with_generators, self._forward_findings(step, teller))
        if has_update and not (self.has_parted or self._beginnings.differing):
            is_explained = _has_a_warning(findings)
            findings += (
                self._later_findings(step, teller, is_explained) if step.is_deep else self._by_loss(step, teller)
            )
        self.has_parted = self.has_parted or _has_a_warning(findings)
        if not self.has_parted and reference.step.skipped != target.step.skipped:
            what = f"only {'this run' if target.step.skipped else 'the reference'} skipped this step's update"
            findings.append(self._end(teller, f"{what}, so the runs cannot be compared from here on"))
        step.findings = findings
        if target.step.training and not self._is_training:
            # As in a report, the inference calls before the first step are no steps.
            self._is_training, self.steps, self.deep_steps = True, 0, 0
        self.steps, self.deep_steps, self._last = self.steps + 1, self.deep_steps + step.is_deep, target.step.number
        self._last_deep = self._last if step.is_deep else self._last_deep
        self.is_exact = self.is_exact and not self._beginnings.is_rounded
        if target.step.training and not self.is_exact:
            self._carried = max(self._carried, LEAST_CARRIED_ERROR)
        return step

    def _forward_findings(self, step: StepComparison, teller: Teller) -> Iterator[Finding]:
        self.paired_calls += len(step.target.nodes if step.is_identical else step.forward.verdicts)
        if step.is_identical:
            return
        yield from self._divergences(step, teller)
        if self.has_parted or self._beginnings.differing:
            return
        forward = step.forward
        self.is_exact = self.is_exact and not any(
            each.error > 0 and not each.differs for each in forward.verdicts.values()
        )
        if not self._has_told_bits and (inexact := forward.first_inexact()) is not None:
            self._has_told_bits = True
            finding = first_bits_finding(forward, inexact, teller)
            step.nodes[finding.id] = inexact
            yield finding
        outputs = [node for node in forward.results if step.target.nodes[node].shape and not self._has_padding]
        drift = max((forward.verdicts[node].error for node in outputs), default=0.0)
        if drift > LARGEST_EXPLAINED:
            yield self._end(teller, f"small errors have grown until the model's output differs {by_how_much(drift)}")
        elif not self.is_exact:
            self.worst = max(self.worst, drift)
            if step.target.step.training:
                self._carried, self._fed_back = min(forward.worst, LARGEST_EXPLAINED), 0.0
            else:
                self._fed_back = max(self._fed_back, drift)

    def _divergences(self, step: StepComparison, teller: Teller) -> Iterator[Finding]:
        """The first of each kind. After a call that is to blame, only data that differs is a cause of its own."""
        forward, rules = step.forward, set[str]()
        # Rounding may have grown to any size in the steps that were not seen.
        follows_a_gap = self._last_deep not in (None, step.target.step.number - 1)
        for node in Origins(forward):
            is_blind = self._has_padding or (follows_a_gap and not self.is_exact)
            if is_blind and forward.alignment.target.is_learnt[node] and not forward.verdicts[node].arguments:
                continue
            if self._is_only_padding(step, node):
                self.is_exact, self._has_padding, self._has_told_bits = False, True, True
                yield padding_finding(forward, node, teller)
                continue
            finding = finding_at(forward, node, teller, self._last)
            self.has_parted = True
            is_after_a_call = not rules.isdisjoint({"compare-call", "compare-rounding"})
            if finding.rule not in rules and (finding.rule == "compare-inputs" or not is_after_a_call):
                rules.add(finding.rule)
                step.nodes[finding.id] = node
                yield finding

    def _is_only_padding(self, step: StepComparison, node: int) -> bool:
        """Fused attention gives zeros for a row that is masked throughout, and a softmax gives an even spread."""
        reference, target, forward = step.reference, step.target, step.forward
        if (
            "attention" not in forward.alignment.calls_between(node)
            or forward.verdicts[node].error < LEAST_PADDING_ERROR
        ):
            return False
        allowed = max(FLOOR, GAIN * max(step.conditions.hidden_roundoff, self._carried))
        return bool(reference.gradient_norms and target.gradient_norms) and not differing_gradients(
            reference, target, allowed
        )

    def _later_findings(self, step: StepComparison, teller: Teller, has_other_settings: bool) -> list[Finding]:
        """Of the backward pass and the update."""
        reference, target = step.reference, step.target
        norms = in_both(reference.gradient_norms, target.gradient_norms).values()
        has_same_gradients, allowed = not any(relative(*pair) for pair in norms), FLOOR_AFTER_ROUNDING
        if not (has_same_gradients and step.is_identical):
            backward = Backward(step.forward, self.is_exact)
            if not self._has_padding and (finding := backward.finding(teller)):
                return [finding]
            allowed = max(allowed, backward.allowed)
        self.is_exact = self.is_exact and has_same_gradients
        finding = None if has_other_settings else update_finding(reference, target, teller, allowed, self.is_exact)
        rows = in_both(reference.updates, target.updates).values()
        self.is_exact = self.is_exact and not any(relative(theirs[1].update, ours[1].update) for theirs, ours in rows)
        return [finding] if finding else []

    def _by_loss(self, step: StepComparison, teller: Teller) -> list[Finding]:
        """A step that is not deep has only its loss and its gradients' norms."""
        reference, target = step.reference, step.target
        before, after = reference.step.loss, target.step.loss
        if before is None or after is None or (before == after and target.has_the_gradients_of(reference)):
            return []
        norms = in_both(reference.gradient_norms, target.gradient_norms).values()
        # Once the runs are known to differ, it does not matter by how much the worst one does.
        gradient_error = max(starmap(relative, norms), default=0.0) if self.is_exact else 0.0
        total_error = relative(*starmap(math.hypot, zip(*norms, strict=True))) if norms else 0.0
        # Taking a loss scale out again rounds.
        error = relative(before, after) if relative(before, after) > 2 * FLOAT32 else 0.0
        rounding = GAIN * max(step.conditions.hidden_roundoff, self._carried)
        allowed = max(FLOOR_AFTER_ROUNDING, rounding, LEAP * self._worst_loss)
        was_exact, follows = self.is_exact, self._last in (None, target.step.number - 1)
        self._worst_loss = max(self._worst_loss, error)
        self.is_exact = self.is_exact and not error and not gradient_error
        remedy = "to get the line, run both again with `--deep always`: this step is not deep in both"
        if min(error, total_error if norms else error) > allowed and (follows or was_exact):
            since = "" if self._last is None else f"; the runs agreed in step {self._last}"
            what = f"the loss is {after:.6g}, and {before:.6g} in the reference{since}"
            return [teller.tell("compare-call", None, what, remedy, exact=False)]
        if was_exact and not self.is_exact and not self._has_told_bits:
            self._has_told_bits = True
            subject = "the loss" if error else "a gradient's norm"
            what = f"the first bits that differ: {subject} differs {by_how_much(error or gradient_error)}"
            return [teller.tell("compare-rounding", None, what, remedy, severity="info", exact=False)]
        return []

    def _end(self, teller: Teller, what: str) -> Finding:
        self.has_parted = True
        return teller.tell("compare-rounding", None, what, SAME_DTYPES, severity="info")


def _has_a_warning(findings: list[Finding]) -> bool:
    return any(finding.severity != "info" for finding in findings)
