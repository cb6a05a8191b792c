"""From a pass's suspects to published findings, remembering each suspect from step to step."""

from dataclasses import dataclass

from probe_lsp.analysis import precision_verdict as verdict
from probe_lsp.analysis.precision import explain_disagreement, explain_suspect, explain_wrong_integers
from probe_lsp.analysis.precision_trail import Suspect, gather
from probe_lsp.capture.perturbation.call_pass import CallPass
from probe_lsp.capture.perturbation.confirmation import Experiments
from probe_lsp.capture.perturbation.exhibit import Chain
from probe_lsp.capture.perturbation.shadow_pass import Survey
from probe_lsp.capture.perturbation.side_run import SideRun
from probe_lsp.capture.recorder import Recorder, rank_and_world_size
from probe_lsp.capture.sites import Sites
from probe_lsp.trace.records import Finding, Repeat

MOST_EXPERIMENTS_IN_A_STEP = 6


@dataclass
class _Case:
    """A harmless suspect is looked at again at its 2nd, 6th and 24th sighting and so on, or when it gets worse."""

    sightings: int = 0
    looks: int = 0
    next_look: int = 1
    error: float = 0.0
    finding: Finding | None = None

    def is_due(self, error: float) -> bool:
        is_settled = self.finding is not None and self.finding.severity != "info"
        return not is_settled and (self.sightings >= self.next_look or min(error, 1.0) > 2 * self.error)

    def look(self, error: float) -> None:
        self.looks += 1
        self.next_look, self.error = self.sightings * (self.looks + 1), min(error, 1.0)


class Cases:
    def __init__(self, recorder: Recorder, sites: Sites) -> None:
        self._recorder, self._sites = recorder, sites.by_id
        self._cases: dict[tuple[object, ...], _Case] = {}
        self._published: set[str] = set()
        self._gradient_underflow: Finding | None = None

    def judge_calls(self, calls: CallPass, step: int) -> None:
        rank = rank_and_world_size()[0]
        for found, severity, chain in calls.disagreements.values():
            finding = explain_disagreement(found, severity, self._sites[found.site], step, rank)
            self._publish(finding, step, chain, found.error)

    def judge_survey(self, survey: Survey, run: SideRun, step: int, progress: verdict.Progress) -> None:
        sites, rank = self._sites, rank_and_world_size()[0]
        for site, (cast, wrong, chain) in survey.wrong_integers.items():
            finding = explain_wrong_integers(cast, wrong, sites[site], sites[cast.site], step, rank)
            self._publish(finding, step, chain, cast.error)
        due = []
        # By a call's number, the warning that accounts for its error.
        explained: dict[int, Finding] = {}
        for suspect in gather(survey.suspects):
            case = self._cases.setdefault(suspect.key, _Case())
            case.sightings += 1
            if case.is_due(suspect.worst.error):
                due.append(suspect)
            elif case.finding:
                self._recorder.add(Repeat(case.finding.id, step))
                if case.finding.severity != "info":
                    explained |= {each.number: case.finding for each in suspect.spoiled}
        due = sorted(due, key=lambda each: self._cases[each.key].looks)[:MOST_EXPERIMENTS_IN_A_STEP]
        if due:
            self._confirm(run, due, explained, step, progress)

    def _confirm(
        self, run: SideRun, due: list[Suspect], explained: dict[int, Finding], step: int, progress: verdict.Progress
    ) -> None:
        experiments = Experiments(run, due)
        for suspect in sorted(due, key=lambda each: each.spoiled[0].number):
            case = self._cases[suspect.key]
            case.look(suspect.worst.error)
            if earlier := next(filter(None, (explained.get(each.number) for each in suspect.history())), None):
                case.finding = earlier
                continue
            effects = experiments.effects(suspect)
            if not verdict.may_do_harm(suspect, effects):
                continue
            seen, chain = experiments.inspect(suspect)
            cause = verdict.cause_of(suspect, seen)
            severity = verdict.severity_of(suspect, cause, effects, experiments.control(suspect), progress)
            if severity is None:
                continue
            rank = rank_and_world_size()[0]
            finding = explain_suspect(suspect, cause, seen, effects, severity, self._sites, step, rank)
            if (cause.rule, finding.phase, severity) == ("underflow", "backward", "warning"):
                # Gradients that underflow in one layer do so in others, and one loss scale cures them all.
                finding = self._gradient_underflow = self._gradient_underflow or finding
            case.finding = finding
            self._publish(finding, step, chain, suspect.worst.error)
            if severity != "info":
                explained |= {each.number: finding for each in (cause.link, *suspect.spoiled)}

    def _publish(self, finding: Finding, step: int, chain: Chain, error: float) -> None:
        if finding.id in self._published:
            self._recorder.add(Repeat(finding.id, step))
            return
        self._published.add(finding.id)
        exhibit = chain.exhibit("nondeterministic" if finding.rule.endswith("deterministic") else "imprecise", error)
        self._recorder.publish(finding, exhibit.serialise if exhibit else None)
