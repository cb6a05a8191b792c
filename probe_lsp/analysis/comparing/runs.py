"""Two stored runs, compared: the findings, and each step's pairs of calls for those who draw them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from probe_lsp.analysis.comparing.comparer import Comparer, StepComparison
from probe_lsp.analysis.comparing.distance import Seen, distance
from probe_lsp.analysis.comparing.forward import Measure
from probe_lsp.analysis.comparing.origins import Origins
from probe_lsp.analysis.comparing.trails import Taken, read_steps
from probe_lsp.analysis.phrases import plural
from probe_lsp.analysis.report import Report
from probe_lsp.analysis.run import Run
from probe_lsp.errors import TraceError
from probe_lsp.trace.records import Finding, GraphNode, Site
from probe_lsp.trace.stats import Stats

_PHASES = ("forward", "backward", "update")
STEPS_BETWEEN_NEWS = 256


class Call(NamedTuple):
    node: GraphNode
    site: Site | None
    value: Stats
    gradient: Stats


class Pair(NamedTuple):
    """A call that only one run makes has None on the other side. Errors are relative, and NaN where not known."""

    reference: Call | None
    target: Call | None
    error: float = math.nan
    allowed: float = math.nan
    gradient_error: float = math.nan
    differs: bool = False


class AlignedStep(NamedTuple):
    """The pairs in the order in which they ran, and the index of the first whose difference is not explained."""

    step: int
    rank: int
    pairs: list[Pair]
    first_divergence: int | None
    findings: list[Finding]


@dataclass(frozen=True)
class Comparison:
    """The report is as it was made: `Run.shown` leaves out what the project silences."""

    report: Report
    has_parted: bool
    is_exact: bool
    # The largest error of a model's output that rounding explains.
    worst: float
    # Whether they have deep steps in common, but no call.
    are_unrelated: bool

    @property
    def extent(self) -> str:
        report = self.report
        steps = plural(report.steps, "inference call" if report.inference else "step")
        ranks = f" on {plural(report.processes, 'rank')}" * (report.processes > 1)
        return f"{steps} ({report.deep_steps:,} deep){ranks}"

    @property
    def verdict(self) -> str:
        if self.has_parted:
            return "compared up to where the runs part"
        if self.are_unrelated:
            return "they seem to be of different programs"
        if self.is_exact:
            return "the runs agree exactly in all that was recorded"
        return "the runs agree within rounding" + f", their outputs to {self.worst:.1e}" * bool(self.worst)


def compare_runs(
    reference: Run,
    target: Run,
    measure: Measure | None = None,
    on_progress: Callable[[float], object] = lambda share: None,
) -> Comparison:
    """Raises TraceError if they have no step in common. `measure` compares two saved tensors."""
    findings: list[Finding] = []
    comparers: list[Comparer] = []
    ranks, gaps = _paired_processes(reference, target)
    steps = max(target.last_step.number if target.last_step else 0, 0) + 1
    for done, (theirs, ours) in enumerate(ranks.values()):
        for comparer, step in _compared(reference, theirs, target, ours, measure):
            comparers += [comparer] * (comparer not in comparers[-1:])
            findings += step.findings
            if step.is_deep or not comparer.steps % STEPS_BETWEEN_NEWS:
                on_progress((done + min(step.target.step.number / steps, 1)) / len(ranks))
            if comparer.has_parted:
                break
    if not comparers:
        raise TraceError(f"the runs have no step in common: {_holds(reference)}, and {_holds(target)}")
    has_deep_steps = any(each.deep_steps for each in comparers)
    if not has_deep_steps:
        gaps.append("calls, since no step is deep in both runs")
    if are_unrelated := has_deep_steps and not any(each.paired_calls for each in comparers):
        gaps.append("calls, since the runs have none in common")
    for run in (reference, target):
        told = (gap for tail in run.tails.values() for gap in tail.summary.gaps)
        gaps += [f"in the {'reference' if run is reference else 'target'}, {gap}" for gap in dict.fromkeys(told)]
    report = Report(
        steps=max(each.steps for each in comparers),
        inference=not any(tail.summary.steps for tail in target.tails.values()),
        deep_steps=max(each.deep_steps for each in comparers),
        processes=len(comparers),
        ended=True,
        gaps=gaps,
        findings=_first_causes(findings),
        directory=target.header.directory if target.header else "",
    )
    return Comparison(
        report,
        any(each.has_parted for each in comparers),
        all(each.is_exact for each in comparers),
        max(each.worst for each in comparers),
        are_unrelated,
    )


def aligned_steps(
    reference: Run, target: Run, rank: int | None = None, measure: Measure | None = None
) -> Iterator[AlignedStep]:
    """Each step that is deep in both runs, also after they have parted. By default, of every rank in turn."""
    for step in _deep_steps(reference, target, rank, measure):
        yield _aligned(step)


def aligned_step(reference: Run, target: Run, step: int | None = None, rank: int | None = None) -> AlignedStep | None:
    """By default the step in which the runs part, or else their first deep one. None if there is no such step."""
    first = None
    for each in _deep_steps(reference, target, rank, None):
        if each.target.step.number == step or (step is None and any(one.severity != "info" for one in each.findings)):
            return _aligned(each)
        first = first or each
    return _aligned(first) if first and step is None else None


class Follower:
    """The reference's steps, handed out as the target comes to them. Inference before training comes first."""

    def __init__(self, steps: Iterable[Taken], by_number_alone: bool) -> None:
        self._steps, self._by_number_alone = iter(steps), by_number_alone
        self.next = next(self._steps, None)

    def counterpart(self, target: Taken) -> Taken | None:
        while self.next and self._key(self.next) < self._key(target):
            self.next = next(self._steps, None)
        if self.next is None or self._key(self.next) != self._key(target):
            return None
        found, self.next = self.next, next(self._steps, None)
        return found

    def _key(self, taken: Taken) -> tuple[bool, int]:
        return taken.step.training or self._by_number_alone, taken.step.number


def processes_by_rank(run: Run) -> dict[int, Path]:
    """Where a rank has several processes, the one that ran longest."""
    tails = sorted(run.tails.items(), key=lambda item: (item[1].summary.steps, item[1].summary.inference_steps))
    return dict(sorted({tail.summary.header.rank: path for path, tail in tails if tail.summary.header}.items()))


def _paired_processes(reference: Run, target: Run) -> tuple[dict[int, tuple[Path, Path]], list[str]]:
    theirs, ours = processes_by_rank(reference), processes_by_rank(target)
    if len(theirs) == len(ours) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    gaps = [
        f"rank{'s' * (len(alone) > 1)} {', '.join(map(str, alone))}, which only the {side} has"
        for side, alone in (("reference", sorted(theirs.keys() - ours)), ("target", sorted(ours.keys() - theirs)))
        if alone
    ]
    return {rank: (theirs[rank], ours[rank]) for rank in ours if rank in theirs}, gaps


def _compared(
    reference: Run, theirs: Path, target: Run, ours: Path, measure: Measure | None
) -> Iterator[tuple[Comparer, StepComparison]]:
    both_train = reference.tails[theirs].summary.steps and target.tails[ours].summary.steps
    follower, comparer = Follower(read_steps(theirs), by_number_alone=not both_train), None
    for taken in read_steps(ours):
        if counterpart := follower.counterpart(taken):
            comparer = comparer or Comparer(counterpart.trail, taken.trail, measure)
            yield comparer, comparer.compare(counterpart, taken)
        if follower.next is None:
            return


def _deep_steps(reference: Run, target: Run, rank: int | None, measure: Measure | None) -> Iterator[StepComparison]:
    for number, (theirs, ours) in _paired_processes(reference, target)[0].items():
        if rank in (None, number):
            yield from (step for _, step in _compared(reference, theirs, target, ours, measure) if step.is_deep)


def _aligned(step: StepComparison) -> AlignedStep:
    forward, theirs = step.forward, step.forward.alignment.theirs
    # A call that only the reference makes stands after the pair that came before it there.
    alone: dict[int, list[Pair]] = {}
    previous = -1
    for node in range(len(step.reference.nodes)):
        previous = forward.alignment.ours.get(node, previous)
        if node not in forward.alignment.ours:
            alone.setdefault(previous, []).append(Pair(_call(step.reference, node), None))
    pairs, first = list(alone.get(-1, ())), None
    origin = next(iter(Origins(forward)), None)
    for node in range(len(step.target.nodes)):
        ours = _call(step.target, node)
        first = len(pairs) if node == origin else first
        if verdict := forward.verdicts.get(node):
            other = _call(step.reference, theirs[node])
            gradient_error = distance(
                *(Seen(each.node.dtype, each.node.shape, each.gradient) for each in (other, ours))
            )
            pairs.append(Pair(other, ours, verdict.error, verdict.allowed, gradient_error, verdict.differs))
        else:
            pairs.append(Pair(None, ours))
        pairs += alone.get(node, ())
    return AlignedStep(step.target.step.number, step.target.trail.rank, pairs, first, step.findings)


def _call(taken: Taken, node: int) -> Call:
    return Call(taken.nodes[node], taken.site(node), taken.values[node].stats, taken.gradients[node])


def _first_causes(findings: list[Finding]) -> list[Finding]:
    """What one rank did reaches the others through their gradients, so only the earliest warnings are causes."""

    def time(finding: Finding) -> tuple[int, int, bool]:
        return finding.step, _PHASES.index(finding.phase), not finding.exact

    first = min((each for each in findings if each.severity != "info"), key=time, default=None)
    kept: dict[str, Finding] = {}
    for finding in sorted(findings, key=time):
        if first is None or finding.rank == first.rank or time(finding) <= time(first):
            kept.setdefault(finding.id, finding)
    return list(kept.values())


def _holds(run: Run) -> str:
    steps = max((tail.summary.steps + tail.summary.inference_steps for tail in run.tails.values()), default=0)
    last = f" up to step {run.last_step.number}" if run.last_step else ""
    gaps = [gap for tail in run.tails.values() for gap in tail.summary.gaps]
    return f"{run.path} has {plural(steps, 'step')}{last}" + (f" ({gaps[0]})" if gaps else "")
