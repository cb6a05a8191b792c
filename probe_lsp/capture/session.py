"""One watched process: its parts, and how they are put together."""

import time
from pathlib import Path

from probe_lsp.capture.alarms import Alarms
from probe_lsp.capture.baseline import Baseline
from probe_lsp.capture.calls import Calls
from probe_lsp.capture.clock import Clock
from probe_lsp.capture.comparison import Comparison
from probe_lsp.capture.deep_steps import DeepSteps
from probe_lsp.capture.guard import Guard
from probe_lsp.capture.investigator import Investigator, Surroundings
from probe_lsp.capture.models import Models
from probe_lsp.capture.observer import Observer
from probe_lsp.capture.ranks import Ranks
from probe_lsp.capture.recorder import Recorder
from probe_lsp.capture.sites import Sites
from probe_lsp.capture.spikes import Spikes
from probe_lsp.capture.steering import Steering
from probe_lsp.capture.steps import Steps
from probe_lsp.capture.tape import Tape
from probe_lsp.capture.triage import Triage
from probe_lsp.capture.weight_watch import WeightWatch
from probe_lsp.options import Options
from probe_lsp.settings import load_settings
from probe_lsp.trace.records import Gap
lazy from probe_lsp.capture.perturbation.perturber import Perturber


class Session:
    """Its methods, and those of its parts, expect function modes to be switched off."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.settings = load_settings(options.project)
        self.recorder: Recorder = Recorder(options, self.settings, lambda place: self.sites.lines_at(place), self._poll)
        self.sites: Sites = Sites(self.recorder.define)
        self.models = Models(self.sites, self.recorder.define)
        self.tape = Tape()
        self.clock = Clock(self.models)
        self.weights = WeightWatch(self.models, self.sites, self.recorder.define)
        self.deep_steps = DeepSteps(options.deep, self.recorder, self.sites, self.weights)
        self.ranks: Ranks | None = None
        self.comparison = Comparison(options, self.recorder, self.models, self.sites, self.tape)
        self.deep_steps.sketcher_for = self.comparison.sketcher_for
        self._steering: Steering = Steering(Path(options.run), self.deep_steps, lambda: self.ranks)
        around = Surroundings(
            lambda: time.monotonic() - self.steps.began,
            self.deep_steps.flow,
            self.deep_steps.want_more,
            lambda: self.ranks,
        )
        self.investigator = Investigator(options, self.recorder, self.tape, self.models, self.sites, around)
        self.baseline = Baseline()
        self.triage = Triage(self.investigator, self.models, self.sites, self.baseline, self.clock)
        self.alarms = Alarms(self.settings.thresholds.spike_factor, seeks_spikes=options.deep != "never")
        spikes = Spikes(self.alarms, self.investigator, self.sites, self.settings.thresholds, self.recorder.add)
        self.guard = Guard(self.tape, self.models, self.baseline, self.triage, self.clock, spikes)
        self.recording: Observer | None = None
        self._gaps: set[str] = set()
        self.steps: Steps = Steps(self, self._steering)
        self.calls: Calls = Calls(self)
        self.perturber: Perturber | None = None
        self._steering.on_perturb = lambda steps, modes: self._load_perturber().request(steps, modes)
        if options.perturb or options.fix:
            self._load_perturber()

    def _load_perturber(self) -> Perturber:
        self.perturber = self.perturber or Perturber(self)
        return self.perturber

    def _poll(self) -> None:
        if self.ranks:
            self.ranks.poll()
        self._steering.poll()

    def note_gap(self, text: str) -> None:
        if text not in self._gaps:
            self._gaps.add(text)
            self.recorder.add(Gap(text))

    def forget_tensors(self) -> None:
        """torch refuses to swap a tensor that anything refers to weakly."""
        self.guard.resolve()
        self.tape.clear()
        self.calls.failed = None
        if self.ranks:
            self.ranks.replicas.forget_tensors()
        for holder in (
            self.guard,
            self.models,
            self.clock,
            self.baseline,
            self.weights,
            self.deep_steps.current,
            self.recording,
        ):
            if holder:
                holder.forget_tensors()

    def finish(self) -> None:
        self.steps.finish()
        if self.recording:
            self.recording.finish()

    def release(self) -> None:
        ranks, self.ranks = self.ranks, None
        if ranks:
            ranks.close()
        if self.perturber:
            self.perturber.close()
        self.deep_steps.current = self.weights.look = None
        self.guard.pending.clear()
        self.tape.clear()
        self.calls.failed = None
