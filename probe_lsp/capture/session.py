"""One watched process: what each event in the program means for the steps, the tape and the checks."""

from __future__ import annotations

import re
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from probe_lsp.capture import skipping
from probe_lsp.capture.alarms import Alarms
from probe_lsp.capture.baseline import Baseline
from probe_lsp.capture.clock import Clock
from probe_lsp.capture.comparison import Comparison
from probe_lsp.capture.deep import DeepStep
from probe_lsp.capture.deep_steps import DeepSteps
from probe_lsp.capture.guard import Backward, Guard
from probe_lsp.capture.habits import CALLS_TO_LEARN_FROM
from probe_lsp.capture.investigator import Investigator, Surroundings
from probe_lsp.capture.models import Models, Root, parameters_of
from probe_lsp.capture.nests import IMMUTABLE_ARGUMENTS, tensors_in
from probe_lsp.capture.observer import Observer
from probe_lsp.capture.ranks import Ranks
from probe_lsp.capture.recorder import Recorder
from probe_lsp.capture.replay import Request
from probe_lsp.capture.shards import can_be_made_whole
from probe_lsp.capture.sites import Place, Sites
from probe_lsp.capture.spikes import Spikes
from probe_lsp.capture.steering import Steering
from probe_lsp.capture.tape import LEAST_ALLOWANCE, Call, Tape
from probe_lsp.capture.triage import Triage
from probe_lsp.capture.weight_watch import WeightWatch
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.statistics import measure
from probe_lsp.options import Options
from probe_lsp.settings import load_settings
from probe_lsp.trace.records import Gap

if TYPE_CHECKING:
    from probe_lsp.capture.perturbation.perturber import Perturber

# Training takes at least four times the weights' memory, so this is about 1% of it.
TAPE_BYTES_PER_WEIGHT_BYTE = 0.04
MOST_DEEP_INFERENCE_CALLS_IN_A_STEP = 8
_SPEAKS_OF_NAN = re.compile(r"\b(nan|nans|inf|finite|infinite)\b|between 0 and 1", re.IGNORECASE)


class Session:
    """Its methods expect function modes to be switched off."""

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
            lambda: time.monotonic() - self._step_began,
            self.deep_steps.flow,
            self.deep_steps.want_more,
            lambda: self.ranks,
        )
        self.investigator = Investigator(options, self.recorder, self.tape, self.models, self.sites, around)
        self._baseline = Baseline()
        self.triage = Triage(self.investigator, self.models, self.sites, self._baseline, self.clock)
        self._alarms = Alarms(self.settings.thresholds.spike_factor, seeks_spikes=options.deep != "never")
        spikes = Spikes(self._alarms, self.investigator, self.sites, self.settings.thresholds, self.recorder.add)
        self.guard = Guard(self.tape, self.models, self._baseline, self.triage, self.clock, spikes)
        self.recording: Observer | None = None
        self.failed_call: Call | None = None
        self._gaps: set[str] = set()
        self._step_began = time.monotonic()
        self._has_begun = self._is_finishing = False
        self._may_defer = options.on_fault == "continue"
        # Calls without a gradient, such as a teacher's, that may still belong to the first training step.
        self._calls_before_first_backward = 0
        self.perturber: Perturber | None = None
        self._steering.on_perturb = lambda steps, modes: self._load_perturber().request(steps, modes)
        if options.perturb or options.fix:
            self._load_perturber()

    def _load_perturber(self) -> Perturber:
        from probe_lsp.capture.perturbation.perturber import Perturber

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

    # Forward

    def before_forward(self) -> None:
        """A model or a parameter is about to be used, so any update that was made by hand is over."""
        if self.guard.pending:
            # A cache must be turned back before the next call adds to it.
            self.guard.resolve(wait=self.guard.has_pending_cache())
        if self.triage.has_suspect:
            self.triage.settle_suspect()
        clock, has_written_weights = self.clock, bool(self.tape.written_weights)
        if clock.has_backward and clock.was_updated_by_hand(has_written_weights):
            self.guard.resolve()
            self.guard.check_written_weights(clock.step, also_trained=True)
            self._end_step()
        elif has_written_weights and not clock.has_trained:
            self.tape.take_written_weights()
        elif has_written_weights:
            self.guard.check_written_weights(clock.step if clock.has_backward else clock.last_update[0])
        if self.ranks is None and not self._is_finishing:
            self.ranks = Ranks.of_this_job(self.recorder.job, self.recorder, self.models, self.sites, self.tape, clock)
        if not self._has_begun:
            self._has_begun = True
            self.deep_steps.begin(self.clock.step)

    def enter_call(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any, frame: FrameType) -> Call:
        """An outermost call of a module, a compiled callable or an autograd function."""
        self.failed_call = None
        tape = self.tape
        root = self.models.root(function) if isinstance(function, Module) else None
        is_model = root is None or bool(root.parameter_names)
        if is_model:
            if root and self.clock.waits_in_vain():
                self._end_step()
            self.before_forward()
        # Only a module without weights is held: it may be a temporary, and the others are too large.
        call = tape.open(None if root and is_model else function, name, self.sites.place(frame), args, kwargs)
        borrowed = root.borrowed_parameters() if root else []
        may_defer = (
            tape.defers
            and root is not None
            and root.calls > CALLS_TO_LEARN_FROM[-1]
            and not root.habits.writes_inputs
            and not borrowed
            and call.modes[0]
            and IMMUTABLE_ARGUMENTS.issuperset(map(type, (*args, *kwargs.values())))
        )
        if not may_defer:
            tape.link(call)
        if borrowed:
            call.borrowed = [(slot, tape.note(slot[0][slot[1]], call)) for slot in borrowed]
        call.first_node = internals.next_sequence_number()
        tape.save_random_state(call)
        if self.options.on_fault == "pdb":
            call.stop = self.sites.stop(frame)
        if root:
            assert isinstance(function, Module)
            self._enter_root(call, root, function)
        # The recording is asked first, since it may begin a deep step.
        is_recorded = self.recording is not None and self.recording.wants(call, args, kwargs)
        deep = self.deep_steps.current
        call.is_deep = (deep is not None and self._wants_deep_call(call, deep)) or is_recorded
        return call

    def _enter_root(self, call: Call, root: Root, module: Module) -> None:
        call.root, call.name = root, root.name
        if root.calls == 1:
            self._meet(root, module)
        if self.ranks:
            self.ranks.enter_root(root, module, call.place)
        if not self.clock.has_trained and root.parameter_names and self._looks_like_training(root, module):
            self._calls_before_first_backward = MOST_DEEP_INFERENCE_CALLS_IN_A_STEP
            if self.clock.step:
                self.clock.step = 0
                self.deep_steps.begin(0)
        may_skip = self.options.on_fault == "skip" and module.training
        restorable = [each for each in root.buffers() if each is not None] if may_skip else []
        call.snapshot = root.habits.snapshot(module, call.held if call.is_linked else [], restorable)
        call.size += call.snapshot.size
        if root.calls in CALLS_TO_LEARN_FROM and not root.is_stock:
            root.habits.begin_lesson(module)

    def _meet(self, root: Root, module: Module) -> None:
        self.comparison.setups.meet_model(root)
        self._baseline.meet([*root.parameters(), *root.buffers()])
        if root.parameter_names:
            self.recorder.start()
            self._alarms.start_afresh()
            weights = sum(each.parameter_bytes for each in list(self.models.roots.values()))
            self.tape.allowance = max(LEAST_ALLOWANCE, int(weights * TAPE_BYTES_PER_WEIGHT_BYTE))
        if root.sharded_by and not (self.ranks and can_be_made_whole(module)):
            self.note_gap(
                f"a model under {root.sharded_by} is checked but not replayed, so only a deep step finds the line"
            )

    def _looks_like_training(self, root: Root, module: Module) -> bool:
        if not torch.is_grad_enabled():
            return False
        return (root.calls == 1 and module.training) or bool(self.models.idle_owners_of(root.parameters()))

    def leave_call(self, call: Call, result: Any) -> None:
        outputs = tensors_in(result)
        call.end_node = internals.next_sequence_number()
        if call.is_deep and call.root and self.deep_steps.current:
            self.deep_steps.current.note_outputs(outputs)
        if not call.is_linked:
            if any([each.requires_grad for each in outputs]) and not call.ran_backward:  # noqa: C419
                self.tape.defer(call, outputs)
                return
            self.tape.link(call)
        root, module = call.root, call.root.module() if call.root else None
        if root and module is not None:
            root.habits.end_lesson(module)
            for tensor, use in zip(call.held, call.uses, strict=True):
                if not use.requires_grad and internals.version_of(tensor) != use.version:
                    root.habits.writes_inputs = True
        # Pinned, so that the ring does not drop a large batch before it is checked.
        call.pinned = True
        self.tape.finish(call, outputs)
        if not self._check_inference(call, module, outputs):
            call.unpin()

    def _check_inference(self, call: Call, module: Module | None, outputs: list[Tensor]) -> bool:
        """Check what no backward pass will, and return whether there was any such output."""
        root = call.root
        is_model = root is None or bool(root.parameter_names)
        if call.differentiable and (
            self.clock.has_trained or not root or module is None or self._looks_like_training(root, module)
        ):
            return False
        if call.ran_backward or call.name == "apply":
            return False
        checked = [each for each in outputs if each.is_floating_point() and (is_model or not each.dim())]
        is_checked = bool(checked) and (is_model or not call.modes[0])
        if is_checked:
            if self.perturber and is_model and not self.clock.has_trained:
                self.perturber.after_inference(call, checked)
            self.guard.check_outputs(call, checked, self.clock.step)
        if is_model and outputs and not self.clock.has_trained:
            if self._calls_before_first_backward and self.models.idle_optimizers():
                self._calls_before_first_backward -= 1
            else:
                self._end_step(training=False)
        return is_checked

    def _wants_deep_call(self, call: Call, deep: DeepStep) -> bool:
        """A validation loop inside a deep step is sampled, not recorded whole."""
        if call.root and call.root.parameter_names:
            deep.measures_parameters = bool(call.root.sharded_by)
            deep.inference_calls += not call.modes[0]
            deep.pause(not call.modes[0] and deep.inference_calls > MOST_DEEP_INFERENCE_CALLS_IN_A_STEP)
        return deep.is_recording

    def note_scalar(self, tensor: Tensor, place: Place, is_loss: bool = False) -> None:
        """The program has read a scalar that is NaN or Inf."""
        self.guard.resolve()
        if self.tape.maker_of(tensor) and not self.guard.spoiled_pass:
            self.guard.saw_fault |= self.triage.bad_scalar(self.tape.use(tensor), self.clock.step, place, is_loss)

    # Backward

    def after_backward(self, backward: Backward) -> None:
        clock, guard = self.clock, self.guard
        may_be_short = self.tape.defers and not (self.perturber and self.perturber.is_due())
        if may_be_short and guard.passes_at_once(backward, clock.step):
            clock.has_backward, self.tape.has_new_writes = True, False
            return
        if backward.enclosing:
            backward.enclosing.ran_backward = True
            self.tape.link(backward.enclosing)
        reach, place = guard.reach_of(backward), self.sites.place(backward.frame)
        # Its calls were dropped after an earlier backward pass, so this program's steps are not that plain.
        self._may_defer = self._may_defer and bool(reach.calls) and not backward.keeps_graph
        is_late_boundary = clock.was_updated_by_hand(bool(self.tape.written_weights)) or clock.starts_an_iteration(
            reach.parameters
        )
        if is_late_boundary:
            self._end_step(is_late=True)
        clock.begin_training()
        self.recorder.start()
        if self.perturber:
            self.perturber.after_backward(backward, reach, place)
        clock.note_backward(guard.check_backward(backward, reach, clock.step, place), backward.enclosing is not None)
        if not clock.sees_optimizer_steps:
            clock.last_update = (clock.step, place)
        self.tape.has_new_writes = False
        if self.deep_steps.current:
            self.deep_steps.current.send()
        if guard.pending:
            self._may_defer = False
            # The check may wait only if probe is sure to get its turn before the weights change.
            if not clock.sees_optimizer_steps or backward.enclosing or self.options.on_fault != "continue":
                guard.resolve()
        if guard.spoiled_pass and self.options.on_fault == "skip":
            skipping.defuse(guard.spoiled_pass, backward.returned, self._baseline)
        if is_late_boundary:
            self._turn_deep_step(clock.step)
        if self.deep_steps.current:
            self.weights.after_backward(self.deep_steps.current, backward.returned)

    # Update

    def before_optimizer_step(self, optimizer: Optimizer, under_scaler: bool) -> None:
        """Called again after a closure, which holds the backward pass."""
        if self.clock.has_stepped(optimizer):
            self._end_step()
        self.models.engage(optimizer)
        self.comparison.setups.meet_optimizer(optimizer)
        self.clock.note_optimizer_hook()
        if self.guard.pending:
            self.guard.resolve()
        if self.tape.has_new_writes and self.clock.has_backward:
            self.tape.has_new_writes = False
            self.guard.check_written_gradients(self.clock.step)
        if self.weights.look:
            self.weights.before_optimizer_step(optimizer, self.clock.stepped_last_time(optimizer))
        if not under_scaler:
            self.guard.escalate_overflow()
        if self.guard.spoiled_pass and self.options.on_fault == "skip" and skipping.every_rank_agrees(optimizer):
            for parameter in parameters_of([optimizer]):
                parameter.grad = None

    def after_optimizer_step(
        self, optimizer: Optimizer, frame: FrameType, arguments: tuple[Any, Any] | None, skipped: bool = False
    ) -> None:
        clock = self.clock
        if skipped:
            self.models.engage(optimizer)
            clock.note_optimizer_hook()
        if self.guard.pending:
            self.guard.resolve()
        if not clock.has_trained:
            clock.begin_training(after_first_step=not skipped)
        place = self.sites.place(frame)
        clock.last_update = (clock.step, place)
        if not self.tape.defers:
            self.weights.note_step(optimizer, place)
        if not skipped:
            self.guard.check_optimizer_step(optimizer, clock.step, place, arguments)
            if self.options.on_fault in ("stop", "pdb"):
                self.guard.resolve()
        if clock.note_optimizer_step(optimizer):
            self._end_step(skipped=skipped or (self.options.on_fault == "skip" and bool(self.guard.spoiled_pass)))

    def _end_step(self, training: bool = True, skipped: bool = False, is_late: bool = False) -> None:
        """A boundary `is_late` when the next step's forward and backward passes have already run."""
        if self.ranks:
            self.ranks.end_step()
        if self._steering.has_news and not self._is_finishing:
            self._steering.between_steps(self.clock.step)
        if not is_late:
            self._turn_deep_step(self.clock.step)
        is_calm = not (self.guard.saw_fault or self.triage.has_suspect or self.deep_steps.current)
        self.recorder.add(self.guard.finish_step(self.clock.step, training, skipped))
        self.clock.advance()
        self.tape.next_step()
        self.tape.defers = is_calm and self._may_defer and self.clock.is_plain_loop()
        if self.recording and self.recording.is_active():
            self.tape.defers = False
        self._step_began = time.monotonic()

    def _turn_deep_step(self, step: int) -> None:
        if self.deep_steps.current:
            self.guard.resolve()
            self.deep_steps.finish(step, faulty=self.guard.saw_fault or self.triage.has_suspect)
        if self.recording:
            self.recording.turn(step)
        if self._alarms.looks:
            self.deep_steps.want_more(self._alarms.looks)
            self._alarms.looks = 0
        self.deep_steps.begin(step + 1)

    # The end

    def examine_crash(self, error: BaseException) -> None:
        self.guard.resolve()
        if self.guard.saw_fault or self.triage.has_suspect or not _SPEAKS_OF_NAN.search(str(error)):
            return
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        tensors = (
            each for frame in reversed(frames) for each in list(frame.f_locals.values()) if isinstance(each, Tensor)
        )
        bad = next((each for each in tensors if self.tape.maker_of(each) and measure(each).nonfinite), None)
        if self.failed_call:
            self.tape.link(self.failed_call)
            request = Request(calls=[self.failed_call], ends_in_error=True)
        elif bad is not None:
            request = Request([self.tape.use(bad)])
        else:
            return
        self.guard.saw_fault = True
        self.triage.crash(error, self.clock.step, self.sites.place(frames[-1]), request)

    def forget_tensors(self) -> None:
        """torch refuses to swap a tensor that anything refers to weakly."""
        self.guard.resolve()
        self.tape.clear()
        self.failed_call = None
        if self.ranks:
            self.ranks.replicas.forget_tensors()
        for holder in (
            self.guard,
            self.models,
            self.clock,
            self._baseline,
            self.weights,
            self.deep_steps.current,
            self.recording,
        ):
            if holder:
                holder.forget_tensors()

    def finish(self) -> None:
        self._has_begun = self._is_finishing = True
        self.guard.resolve()
        self.before_forward()
        if self.clock.has_trained:
            self.guard.resolve()
            self.guard.check_weights_at_exit(self.clock.step)
            if self.clock.has_backward:
                self._end_step()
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
        self.failed_call = None
