"""What backward passes and updates mean for the checks, and where one step ends and the next begins."""

import time
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from probe_lsp.capture import skipping
from probe_lsp.capture.guard import Backward
from probe_lsp.capture.models import parameters_of
from probe_lsp.capture.ranks import Ranks
from probe_lsp.capture.steering import Steering
lazy from probe_lsp.capture.session import Session


class Steps:
    def __init__(self, session: Session, steering: Steering) -> None:
        self._session, self._options, self._recorder = session, session.options, session.recorder
        self._tape, self._clock, self._guard, self._triage = session.tape, session.clock, session.guard, session.triage
        self._models, self._sites, self._steering = session.models, session.sites, steering
        self._deep_steps, self._weights = session.deep_steps, session.weights
        self.began = time.monotonic()
        self._has_begun = self._is_finishing = False
        # The last call of a model had a gradient. It was inference if the next comes before any backward pass.
        self.may_be_inference = False
        self._may_defer = session.options.on_fault == "continue"

    def before_forward(self) -> None:
        """A model or a parameter is about to be used, so any update that was made by hand is over."""
        if self._guard.pending:
            # A cache must be turned back before the next call adds to it.
            self._guard.resolve(wait=self._guard.has_pending_cache())
        if self._triage.has_suspect:
            self._triage.settle_suspect()
        clock, has_written_weights = self._clock, bool(self._tape.weights.written)
        if clock.has_backward and clock.was_updated_by_hand(has_written_weights):
            self._guard.resolve()
            self._guard.check_written_weights(clock.step, also_trained=True)
            self.end()
        elif has_written_weights and not clock.has_trained:
            self._tape.weights.take()
        elif has_written_weights:
            self._guard.check_written_weights(clock.step if clock.has_backward else clock.last_update[0])
        if self._session.ranks is None and not self._is_finishing:
            self._session.ranks = Ranks.of_this_job(
                self._recorder.job, self._recorder, self._models, self._sites, self._tape, clock
            )
        if not self._has_begun:
            self._has_begun = True
            self._deep_steps.begin(self._clock.step)

    # Backward

    def after_backward(self, backward: Backward) -> None:
        clock, guard = self._clock, self._guard
        may_be_short = self._tape.defers and not (self._session.perturber and self._session.perturber.is_due())
        if may_be_short and guard.passes_at_once(backward, clock.step):
            clock.has_backward, self._tape.has_new_writes = True, False
            return
        if backward.enclosing:
            backward.enclosing.ran_backward = True
            self._tape.link(backward.enclosing)
        reach, place = guard.reach_of(backward), self._sites.place(backward.frame)
        # Its calls were dropped after an earlier backward pass, so this program's steps are not that plain.
        self._may_defer = self._may_defer and bool(reach.calls) and not backward.keeps_graph
        is_late_boundary = clock.was_updated_by_hand(bool(self._tape.weights.written)) or clock.starts_an_iteration(
            reach.parameters
        )
        if is_late_boundary:
            self.end(is_late=True)
        clock.begin_training()
        self.may_be_inference = False
        self._recorder.start()
        if self._session.perturber:
            self._session.perturber.after_backward(backward, reach, place)
        clock.note_backward(guard.check_backward(backward, reach, clock.step, place), backward.enclosing is not None)
        if not clock.sees_optimizer_steps:
            clock.last_update = (clock.step, place)
        self._tape.has_new_writes = False
        if self._deep_steps.current:
            self._deep_steps.current.send()
        if guard.pending:
            self._may_defer = False
            # The check may wait only if probe is sure to get its turn before the weights change.
            if not clock.sees_optimizer_steps or backward.enclosing or self._options.on_fault != "continue":
                guard.resolve()
        if guard.spoiled_pass and self._options.on_fault == "skip":
            skipping.defuse(guard.spoiled_pass, backward.returned, self._session.baseline)
        if is_late_boundary:
            self._turn_deep_step(clock.step)
        if self._deep_steps.current:
            self._weights.after_backward(self._deep_steps.current, backward.returned)

    # Update

    def before_optimizer_step(self, optimizer: Optimizer, under_scaler: bool) -> None:
        """Called again after a closure, which holds the backward pass."""
        if self._clock.has_stepped(optimizer):
            self.end()
        self._models.engage(optimizer)
        self._session.comparison.setups.meet_optimizer(optimizer)
        self._clock.note_optimizer_hook()
        if self._guard.pending:
            self._guard.resolve()
        if self._tape.has_new_writes:
            self._tape.has_new_writes = False
            # Gradients from torch.func come by no backward pass.
            parameters = self._guard.trained_parameters() if self._clock.has_backward else parameters_of([optimizer])
            self._guard.check_written_gradients(parameters, self._clock.step)
        if self._weights.look:
            self._weights.before_optimizer_step(optimizer, self._clock.stepped_last_time(optimizer))
        if not under_scaler:
            self._guard.escalate_overflow()
        if self._guard.spoiled_pass and self._options.on_fault == "skip" and skipping.every_rank_agrees(optimizer):
            for parameter in parameters_of([optimizer]):
                parameter.grad = None

    def after_optimizer_step(
        self, optimizer: Optimizer, frame: FrameType, arguments: tuple[Any, Any] | None, skipped: bool = False
    ) -> None:
        clock = self._clock
        if skipped:
            self._models.engage(optimizer)
            clock.note_optimizer_hook()
        if self._guard.pending:
            self._guard.resolve()
        if not clock.has_trained:
            clock.begin_training(after_first_step=not skipped)
        place = self._sites.place(frame)
        clock.last_update = (clock.step, place)
        if not self._tape.defers:
            self._weights.note_step(optimizer, place)
        if not skipped:
            self._guard.check_optimizer_step(optimizer, clock.step, place, arguments)
            if self._options.on_fault in ("stop", "pdb"):
                self._guard.resolve()
        if clock.note_optimizer_step(optimizer):
            self.end(skipped=skipped or (self._options.on_fault == "skip" and bool(self._guard.spoiled_pass)))

    def end(self, training: bool = True, skipped: bool = False, is_late: bool = False) -> None:
        """A boundary `is_late` when the next step's forward and backward passes have already run."""
        if self._session.ranks:
            self._session.ranks.end_step()
        if self._steering.has_news and not self._is_finishing:
            self._steering.between_steps(self._clock.step)
        if not is_late:
            self._turn_deep_step(self._clock.step)
        is_calm = not (self._guard.saw_fault or self._triage.has_suspect or self._deep_steps.current)
        self._recorder.add(self._guard.finish_step(self._clock.step, training, skipped))
        self._clock.advance()
        self._tape.next_step()
        self._tape.defers = is_calm and self._may_defer and self._clock.is_plain_loop()
        if self._session.recording and self._session.recording.is_active():
            self._tape.defers = False
        self.began = time.monotonic()

    def _turn_deep_step(self, step: int) -> None:
        if self._deep_steps.current:
            self._guard.resolve()
            self._deep_steps.finish(step, faulty=self._guard.saw_fault or self._triage.has_suspect)
        if self._session.recording:
            self._session.recording.turn(step)
        if self._session.alarms.looks:
            self._deep_steps.want_more(self._session.alarms.looks)
            self._session.alarms.looks = 0
        self._deep_steps.begin(step + 1)

    def end_inference(self) -> None:
        if self.may_be_inference and not self._clock.has_trained:
            self.end(training=False)
        self.may_be_inference = False

    def pause(self) -> None:
        """The program is waiting for its user, who should see what has been found so far."""
        self._guard.resolve()
        if self._triage.has_suspect:
            self._triage.settle_suspect()
        if self._has_begun:
            self._recorder.drain()

    def finish(self) -> None:
        self._has_begun = self._is_finishing = True
        self._guard.resolve()
        self.end_inference()
        self.before_forward()
        if self._clock.has_trained:
            self._guard.resolve()
            self._guard.check_weights_at_exit(self._clock.step)
            if self._clock.has_backward:
                self.end()
