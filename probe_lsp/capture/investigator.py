"""From a detected fault to a published finding, and to what the user asked to happen then."""

import dataclasses
import functools
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor
lazy from safetensors.torch import save

from probe_lsp.analysis.deep_flow import DeepFlow
from probe_lsp.analysis.evidence import Fault
from probe_lsp.analysis.nonfinite import Explanation, explain
from probe_lsp.analysis.origin import Birth
from probe_lsp.analysis.phrases import short_place
from probe_lsp.analysis.text import printable
from probe_lsp.capture.blame import Standing
from probe_lsp.capture.debugger import open_debugger
from probe_lsp.capture.models import Models
from probe_lsp.capture.ranks import Ranks
from probe_lsp.capture.recorder import Recorder, rank_and_world_size, say
from probe_lsp.capture.replay import Outcome, Replay, Request
from probe_lsp.capture.sites import Sites
from probe_lsp.capture.standing import standing_of
from probe_lsp.capture.tape import Tape
from probe_lsp.capture.tracker import MakeTracker, Tracker
from probe_lsp.numerics.exhibits import Exhibit
from probe_lsp.options import Options
from probe_lsp.trace.records import Finding, Repeat

# A new kind of fault may be replayed until the first count. Any may until the second, and then only within the share.
REPLAYS_FOR_NEW_FAULTS = 16
FREE_REPLAYS = 4
SHARE_OF_TIME_FOR_REPLAYS = 0.01
STOP_STATUS = 3


class Verdict(NamedTuple):
    fault: Fault
    signature: Hashable
    # Both None if no replay was spent on a fault that looks like an earlier one.
    explanation: Explanation | None
    outcome: Outcome | None
    standing: Standing = Standing.BORN_HERE


@dataclass
class Surroundings:
    """What an investigation needs from the session."""

    step_seconds: Callable[[], float]
    deep_flow: Callable[[Tensor | None], tuple[DeepFlow, int | None] | None]
    want_deep_steps: Callable[[], None]
    ranks: Callable[[], Ranks | None] = lambda: None


class Investigator:
    def __init__(
        self, options: Options, recorder: Recorder, tape: Tape, models: Models, sites: Sites, around: Surroundings
    ) -> None:
        self._options, self._recorder, self._around = options, recorder, around
        self._tape, self._models, self._sites = tape, models, sites
        self.replay: Replay | None = None
        self._started = time.monotonic()
        self._replays = 0
        self._replay_seconds = 0.0
        # The finding that each kind of fault last turned out to be; None if it was harmless.
        self._known: dict[Hashable, str | None] = {}
        self._unlocated: dict[Hashable, str] = {}
        # Each finding's standing among the ranks, and whether it is shown as an error.
        self._published: dict[str, tuple[Standing, bool]] = {}
        self._by_layer: dict[tuple[str, str | None, int], Finding] = {}
        self._headlines: dict[str, str] = {}
        self._from_earlier_cells: dict[str, str] = {}

    def begin_cell(self) -> None:
        """In a notebook the same call may now run other code, and silence would say that a fault is mended."""
        self._replays, self._from_earlier_cells = 0, dict(self._headlines)

    @property
    def ranks(self) -> Ranks | None:
        return self._around.ranks()

    def examine(
        self, fault: Fault, request: Request | None, tensor: Tensor | None = None, known: Standing | None = None
    ) -> Verdict:
        """Find where the fault was born: by a replay or, failing that, from the deep step that it happened in.

        `known` is what the checks alone have told about whose fault it is.
        """
        signature = _signature(fault)
        if signature in self._known and signature not in self._unlocated and not self._may_replay(signature):
            return Verdict(fault, signature, None, None)
        if self.ranks:
            self.ranks.blame.announce(None)
        outcome = Outcome(obstacle=fault.obstacle)
        if known is Standing.RECEIVED:
            outcome.completed = True
        elif request and not self._options.replay:
            outcome.obstacle = "replay is switched off"
        elif request and not self._may_replay(signature):
            outcome.obstacle = "the replays that probe allows itself in a run are used up"
        elif request:
            outcome = self._replay_fault(request)
        fault.events, fault.sink, fault.obstacle = outcome.events, outcome.sink, outcome.obstacle
        fault.notes += outcome.notes
        for event, stored in outcome.stored_tensors.items():
            if definition := self._models.definition_of(stored):
                fault.events[event].site = self._sites.site(definition[1])
        # A replay that ran with the loss scale taken out has the last word on a gradient.
        is_settled = outcome.completed and request is not None and request.loss_scale != 1
        is_received = outcome.completed and rank_and_world_size()[1] > 1
        if fault.sink is None and not (is_settled or is_received) and fault.symptom in ("loss", "output", "gradient"):
            self._consult_deep_step(fault, tensor)
            # A deep step does not see what a collective writes.
            outcome = outcome if fault.sink is None else Outcome(has_unseen_write=outcome.communicates)
        standing = standing_of(fault, outcome, known)
        if standing >= Standing.SHARED and fault.sink is None and not fault.update and rank_and_world_size()[1] > 1:
            fault.notes.append("ranks share these values, so the origin may be on another rank")
        if self.ranks:
            self.ranks.blame.announce(standing)
        return Verdict(fault, signature, explain(fault), outcome, standing)

    def dismiss(self, verdict: Verdict) -> None:
        self._known[verdict.signature] = None
        if self.ranks and verdict.explanation:
            self.ranks.blame.announce(Standing.HARMLESS)

    def was_dismissed(self, fault: Fault) -> bool:
        return self._known.get(_signature(fault), "") is None

    def repeat(self, finding: str, step: int) -> None:
        self._recorder.add(Repeat(finding, step))
        if headline := self._from_earlier_cells.pop(finding, None):
            say(f"probe: {headline} is there again, in step {step}")
        self._claim(finding)

    def publish(self, verdict: Verdict, exhibit: Exhibit | None = None) -> str | None:
        """Return the finding's id, or None if this kind of fault was dismissed before."""
        fault, signature, explanation, outcome, standing = verdict
        if explanation is None or outcome is None:
            if known := self._known[signature]:
                self.attribute(verdict, known)
            return known
        finding = self._first_in_its_layer(explanation.finding)
        if self.ranks and finding.id not in self._published:
            is_in_weights = outcome.has_borrowed_weights and explanation.birth is Birth.STORED
            if claim := self.ranks.blame.claim_of_another(standing, may_be_old=is_in_weights):
                self._known[signature] = claim.finding
                self._unlocated.pop(signature, None)
                self._stop_if_asked(fault, claim.is_error)
                return claim.finding
        self._known[signature] = finding.id
        if finding.exact:
            finding = replace(finding, replaces=self._unlocated.pop(signature, None))
        elif signature not in self._unlocated:
            self._unlocated[signature] = finding.id
            self._around.want_deep_steps()
        if finding.id in self._published:
            self.attribute(verdict, finding.id)
            return finding.id
        origin = -1 if explanation.origin is None else explanation.origin
        tensors = {f"input.{number}": each for number, each in enumerate(outcome.saved_inputs.get(origin, ()))}
        tensors |= {f"batch.{number}": each for number, each in enumerate(outcome.batch)}
        exhibit = exhibit or outcome.exhibits.get(origin)
        serialise = functools.partial(exhibit.serialise if exhibit else _serialise, tensors)
        self._recorder.publish(finding, serialise if exhibit or tensors else None)
        shown = self._recorder.as_shown(finding)
        is_error = shown is not None and shown.severity == "error"
        self._published[finding.id] = (standing, is_error)
        if is_error:
            where = f" {short_place(finding.location)}" if finding.location else ""
            self._headlines[finding.id] = printable(f"error[{finding.rule}]{where} from step {finding.step}")
        self._claim(finding.id)
        self._stop_if_asked(fault, is_error)
        if is_error and self._options.on_fault == "pdb":
            open_debugger(self._sites, outcome, origin)
        return finding.id

    def _first_in_its_layer(self, finding: Finding) -> Finding:
        """A model of torch's own modules has no line but its calls, and a fault in one layer shows at each of them."""
        roots = list(self._models.roots.values())
        if finding.rule == "nonfinite-input" or not finding.exact:
            return finding
        layers = (key for root in roots if root.is_stock for key, path in root.paths.items() if path == finding.module)
        layer = next(layers, None)
        return finding if layer is None else self._by_layer.setdefault((finding.rule, finding.op, layer), finding)

    def attribute(self, verdict: Verdict, finding: str) -> None:
        """The fault is that finding again, or follows from it."""
        self.repeat(finding, verdict.fault.step)
        if self.ranks and finding not in self._published and verdict.explanation:
            self.ranks.blame.announce(Standing.HARMLESS)

    def _claim(self, finding: str) -> None:
        if self.ranks and finding in self._published:
            self.ranks.blame.claim(finding, *self._published[finding])

    def _stop_if_asked(self, fault: Fault, is_error: bool) -> None:
        if is_error and self._options.on_fault == "stop":
            say(f"probe: stopping at step {fault.step}, as --on-fault stop asks")
            raise SystemExit(STOP_STATUS)

    def _may_replay(self, signature: Hashable) -> bool:
        # While replays keep finding new lines behind one call, the next may too.
        allowed = FREE_REPLAYS + len(self._published) if signature in self._known else REPLAYS_FOR_NEW_FAULTS
        allowed = min(allowed, REPLAYS_FOR_NEW_FAULTS)
        return self._replays < allowed or self._has_time_to_replay()

    def _has_time_to_replay(self) -> bool:
        return self._replay_seconds < SHARE_OF_TIME_FOR_REPLAYS * (time.monotonic() - self._started)

    def rerun(self, request: Request, make_tracker: MakeTracker) -> Outcome | None:
        """Replay for another purpose than finding a NaN. None if replay is off, or its budget for this is spent."""
        if not self._options.replay or not (self._replays < FREE_REPLAYS or self._has_time_to_replay()):
            return None
        return self._run_replay(request, make_tracker)

    def _replay_fault(self, request: Request) -> Outcome:
        """What an update overwrote is lost. Huge values in its place would overflow whatever the cause was."""
        if request.phase == "update" and not self.ranks:
            outcome = self._run_replay(dataclasses.replace(request, keeps_size=False))
            if outcome.sink is not None or not outcome.completed:
                return outcome
        return self._run_replay(request, ranks=self.ranks)

    def _run_replay(self, request: Request, make_tracker: MakeTracker = Tracker, ranks: Ranks | None = None) -> Outcome:
        started = time.monotonic()
        keeps_frames = self._options.on_fault == "pdb"
        self.replay = Replay(request, self._tape, self._models, self._sites, keeps_frames, ranks)
        try:
            return self.replay.run(self._around.step_seconds(), make_tracker)
        finally:
            self.replay = None
            self._replays += 1
            self._replay_seconds += time.monotonic() - started

    def _consult_deep_step(self, fault: Fault, tensor: Tensor | None) -> None:
        if found := self._around.deep_flow(tensor):
            flow, sink = found
            sink = flow.add_gradient_origin() if fault.symptom == "gradient" else sink
            if sink is not None:
                fault.events, fault.sink = flow.events, sink


def _signature(fault: Fault) -> Hashable:
    return fault.symptom, fault.name, fault.site and fault.site.id


def _serialise(tensors: dict[str, Tensor]) -> bytes:
    return save(tensors)
