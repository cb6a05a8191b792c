"""`--against`: each step is compared with the reference's as it ends, until the runs part."""

import os
import platform
from pathlib import Path

import torch
from msgspec.structs import replace
lazy from safetensors.torch import save

from probe_lsp.analysis.comparing.comparer import Comparer, StepComparison
from probe_lsp.analysis.comparing.runs import Follower, processes_by_rank
from probe_lsp.analysis.comparing.trails import Taken, Trail, read_steps
from probe_lsp.analysis.run import Run
from probe_lsp.analysis.streams import find_run
from probe_lsp.capture.deep import DeepStep
from probe_lsp.capture.recorder import Recorder, rank_and_world_size
from probe_lsp.capture.sites import Sites
from probe_lsp.capture.suspects import Suspects
from probe_lsp.errors import ProbeError, TraceError
from probe_lsp.options import Options
from probe_lsp.trace import layout
from probe_lsp.trace.records import Deep, Finding, Gap, Header, Record
from probe_lsp.trace.writer import SHARE_FOR_TENSORS

_AFTER_SAVING = (
    "the finding's tensors are this call's inputs and result: load them with safetensors to try it by itself"
)


class Against:
    def __init__(self, options: Options, recorder: Recorder, sites: Sites) -> None:
        self._options, self._recorder, self._sites = options, recorder, sites
        self._reference = os.path.abspath(options.against)
        self._trail = Trail(sites.snapshot, lambda _: self._finished.details if self._finished else {})
        self._follower: Follower | None = None
        self._comparer: Comparer | None = None
        # Of the deep step that is running, and of the last one that ended.
        self._suspects: Suspects | None = None
        self._finished: Suspects | None = None
        recorder.listener = self._hear

    def suspects_in(self, deep: DeepStep) -> Suspects | None:
        """None once the comparison is over."""
        room = int(self._options.max_size * SHARE_FOR_TENSORS)
        self._suspects = Suspects(deep.nodes, self._sites, self._expected, room) if self._recorder.listener else None
        return self._suspects

    def _expected(self) -> Taken | None:
        follower = self._opened()
        return follower.next if follower else None

    def _opened(self) -> Follower | None:
        """Only now is the rank known."""
        if self._follower is None and self._recorder.listener:
            rank, world_size = rank_and_world_size()
            versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
            self._trail.header = Header(rank, world_size, 0, "", 0.0, "", "", versions, "")
            try:
                self._follower = self._follow(rank)
            except (ProbeError, OSError) as error:
                self._stop(f"nothing was compared: {error}")
        return self._follower

    def _follow(self, rank: int) -> Follower:
        earlier = [each for each in layout.runs(Path(self._reference)) if each != Path(self._options.run)]
        run = Run(earlier[-1] if earlier else find_run(Path(self._reference)))
        process = processes_by_rank(run).get(rank)
        if process is None or run.path == Path(self._options.run):
            raise TraceError(f"{self._reference} has no earlier trace of rank {rank}")
        return Follower(read_steps(process), by_number_alone=not run.tails[process].summary.steps)

    def _hear(self, record: Record) -> None:
        if isinstance(record, Deep):
            self._finished = self._suspects
        for taken in self._trail.add(record):
            # A reference that cannot be read must not cost the run its guard.
            try:
                self._compare(taken)
            except Exception as error:
                self._stop(f"the comparison broke off in step {taken.step.number}: {error!r}")
            self._finished = None

    def _compare(self, taken: Taken) -> None:
        follower = self._opened()
        if follower is None:
            return
        if counterpart := follower.counterpart(taken):
            self._comparer = self._comparer or Comparer(counterpart.trail, self._trail)
            step = self._comparer.compare(counterpart, taken)
            for finding in step.findings:
                self._publish(finding, step)
            if self._comparer.has_parted:
                self._stop(None)
        elif follower.next is None:
            self._stop(f"steps from {taken.step.number} on were not compared: the reference has none of them")

    def _publish(self, finding: Finding, step: StepComparison) -> None:
        node = step.nodes.get(finding.id)
        tensors = {} if node is None or not self._finished else self._finished.tensors_of(self._calls(node, step))
        if not tensors:
            self._recorder.publish(finding, None)
            return
        remedy = _AFTER_SAVING if finding.rule == "compare-call" else finding.remedy
        finding = replace(finding, notes=[*finding.notes, f"saved: {', '.join(tensors)}"], remedy=remedy)
        self._recorder.publish(finding, lambda: save(tensors))

    def _calls(self, first: int, step: StepComparison) -> list[int]:
        """The call, those that only this run makes on the way to it, and as many later origins as were asked for."""
        verdicts, most = step.forward.verdicts, self._options.against_calls
        later = [
            node
            for node, each in verdicts.items()
            if node > first and each.error > 0 and (each.is_origin or step.forward.has_equal_inputs(node))
        ]
        return [first, *step.forward.alignment.upstream(first).target, *later[: most - 1 if most > 0 else None]]

    def _stop(self, gap: str | None) -> None:
        self._recorder.listener = self._suspects = self._follower = None
        if gap:
            self._recorder.add(Gap(gap))
