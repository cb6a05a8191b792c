"""What is measured in every step, and when its numbers are read."""

import math
import time
import weakref
from collections import deque
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from probe_lsp.capture import optimizers
from probe_lsp.capture.baseline import Baseline
from probe_lsp.capture.checks import Check, ForwardCheck, UpdateCheck
from probe_lsp.capture.clock import Clock
from probe_lsp.capture.loss_scaling import ScalerWatch
from probe_lsp.capture.models import Models, Root, parameters_of
from probe_lsp.capture.sites import Place
from probe_lsp.capture.spikes import Spikes
from probe_lsp.capture.tape import Call, Tape, ancestors
from probe_lsp.capture.triage import Triage
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.norms import Norms, nonfinite_positions
from probe_lsp.trace.records import Step
from probe_lsp.trace.stats import Packed

MOST_PENDING_CHECKS = 16
STEPS_BETWEEN_FULL_CHECKS = 256
LEAST_MANUAL_LOSS_SCALE = 128
_NOWHERE = Place(None, None)


class Backward(NamedTuple):
    """A backward pass that has just run. `returned` holds the gradients if it did not store them in the parameters."""

    losses: list[Tensor]
    seeds: list[Tensor | None]
    keeps_graph: bool
    returned: dict[int, Tensor | None] | None
    frame: FrameType
    enclosing: Call | None


class Reach(NamedTuple):
    """The calls behind a backward pass, their root modules, and the parameters that they use outside any module."""

    calls: list[Call]
    roots: list[Root]
    loose: list[Tensor]

    def parameters(self) -> list[Tensor | None]:
        return [*(each for root in self.roots for each in root.parameters()), *self.loose]


class Guard:
    def __init__(
        self, tape: Tape, models: Models, baseline: Baseline, triage: Triage, clock: Clock, spikes: Spikes
    ) -> None:
        self._clock, self._spikes, self._alarms = clock, spikes, spikes.alarms
        self._tape, self._models, self._baseline, self._triage = tape, models, baseline, triage
        self.pending: deque[Check] = deque()
        self.scaler: Any = None
        self._scaler_watch = ScalerWatch()
        self._last_reach: tuple[list[Root], list[weakref.ref[Tensor]]] = ([], [])
        self._full_checks: weakref.WeakKeyDictionary[Optimizer, tuple[int, bool]] = weakref.WeakKeyDictionary()
        self._begin_step()

    def _begin_step(self) -> None:
        self.saw_fault = False
        # The pass whose gradients `--on-fault skip` must keep from the weights.
        self.spoiled_pass: Check | None = None
        self._overflow: tuple[ForwardCheck, list[Tensor]] | None = None
        self._gradients_are_safe = self._gradients_are_huge = False
        self._loss: float | None = None
        self._loss_scale: float | None = None
        self._gradient_norms: dict[int, list[float]] = {}

    def finish_step(self, number: int, training: bool, skipped: bool) -> Step:
        norms = [(key, Packed.of(values)) for key, values in self._gradient_norms.items()]
        record = Step(number, time.time(), training, self._loss, self._loss_scale, skipped, norms)
        if self._overflow:
            _release(self._overflow[0])
        self._begin_step()
        return record

    def reach_of(self, backward: Backward) -> Reach:
        calls = ancestors(filter(None, map(self._tape.maker_of, backward.losses)), lambda use: use.requires_grad)
        roots = list({id(call.root): call.root for call in (*calls, backward.enclosing) if call and call.root}.values())
        used = (use.value() for call in calls for use in call.uses if use.requires_grad)
        loose = {id(each): each for each in used if each is not None and internals.is_leaf(each)}
        reach = Reach(calls, roots, list(loose.values()))
        if idle := self._models.idle_optimizers():
            # What a compiled function reaches shows only in the gradients, of the newest optimizer at a guess.
            newest = [] if self._models.optimizers() else parameters_of(idle[-1:])
            for optimizer in self._models.idle_owners_of(
                reach.parameters() or [p for p in newest if p.grad is not None]
            ):
                self._models.engage(optimizer)
        if loose and self._models.optimizers():
            # The gradient of an input changes no weight.
            return reach._replace(
                loose=[each for each in parameters_of(self._models.optimizers()) if id(each) in loose]
            )
        return reach

    def trained_parameters(self) -> list[Tensor | None]:
        roots, loose = self._last_reach
        return [*(each for root in roots for each in root.parameters()), *(each() for each in loose)]

    def passes_at_once(self, backward: Backward, step: int) -> bool:
        """Check a backward pass without linking the deferred calls. On False, `check_backward` must follow."""
        roots = self._tape.deferred_roots()
        if roots is None or self.pending or backward.enclosing or backward.keeps_graph or backward.returned is not None:
            return False
        check = self._start_backward_check(backward, Reach([], roots, []), step, _NOWHERE)
        if not check.norms.is_ready() or not math.isfinite(sum(norms := check.norms.read())):
            return False
        if sum(norms[: len(backward.losses)]) > self._alarms.spike_above * (norms[-1] or 1.0):
            return False
        self.scaler = None
        self._note_backward(check, norms, len(backward.losses))
        self._tape.drop_deferred_with_gradient()
        return True

    def check_backward(self, backward: Backward, reach: Reach, step: int, place: Place) -> list[Tensor | None]:
        """Return the parameters that are being checked."""
        check = self._start_backward_check(backward, reach, step, place)
        self.scaler = None
        check.targets = [self._tape.use(each) for each in backward.losses]
        check.keeps_graph, check.enclosing = backward.keeps_graph, backward.enclosing
        check.earlier_buffers = [pair for call in reach.calls if call.snapshot for pair in call.snapshot.contents]
        self._add(check)
        return check.parameters

    def _start_backward_check(self, backward: Backward, reach: Reach, step: int, place: Place) -> ForwardCheck:
        parameters: list[Tensor | None] = []
        buffers: list[Tensor | None] = []
        for root in reach.roots:
            parameters += root.parameters()
            if root.buffer_names:
                buffers += self._baseline.without_born_bad(root.buffers())
        if others := self._models.optimized_outside(reach.roots) or reach.loose:
            parameters += others
            self._baseline.meet(others)
        self._last_reach = (reach.roots, list(map(weakref.ref, others)))
        if backward.returned is None:
            gradients = [None if each is None else each.grad for each in parameters]
        else:
            gradients = [backward.returned.get(id(each)) for each in parameters]
        scale = internals.loss_scale_of(self.scaler) if self.scaler else None
        # What is not a scalar is no loss, and may hold a mask's infinities.
        losses = [each if each.numel() == 1 else None for each in backward.losses]
        norms = Norms([*losses, *buffers, *gradients, scale])
        if ranks := self._triage.ranks:
            norms = ranks.units.added_to(norms, parameters, len(losses) + len(buffers))
        return ForwardCheck(step, norms, [], reach.calls, reach.roots, len(buffers), place, backward.seeds, parameters)

    def outputs_pass_at_once(self, call: Call, outputs: list[Tensor]) -> bool:
        """Check a call that is not linked. On False, `check_outputs` must follow."""
        buffers = [each for root in _training_roots(call) for each in root.buffers()]
        return _are_finite_on_cpu([*outputs, *self._baseline.without_born_bad(buffers)])

    def check_outputs(self, call: Call, outputs: list[Tensor], step: int) -> None:
        roots = _training_roots(call)
        buffers = [each for root in roots for each in root.buffers()]
        targets = [self._tape.use(each) for each in outputs]
        self._add(ForwardCheck(step, Norms([*outputs, *buffers]), targets, [call], roots, len(buffers), call.place))

    def check_optimizer_step(
        self, optimizer: Optimizer, step: int, place: Place, arguments: tuple[Any, Any] | None
    ) -> None:
        checked_at, is_narrow = self._full_checks.get(optimizer) or (-STEPS_BETWEEN_FULL_CHECKS, False)
        is_due = step >= checked_at + STEPS_BETWEEN_FULL_CHECKS
        if is_due:
            is_narrow = optimizers.has_narrow_weights(optimizer)
            self._full_checks[optimizer] = (step, is_narrow)
        state_may_overflow = is_due or is_narrow or not self._gradients_are_safe
        if self.spoiled_pass or (not state_may_overflow and optimizers.keeps_weights_finite(optimizer)):
            return
        tensors = parameters_of([optimizer])
        if state_may_overflow:
            tensors += [value for _, _, value in optimizers.state_of(optimizer)]
        check = UpdateCheck(step, Norms(tensors), tensors, place, optimizer, arguments=arguments)
        self.pending.append(check)
        # The reason for a bad update lies in gradients and settings that the next step replaces.
        self.resolve(wait=is_due or self._gradients_are_huge or optimizers.has_nonfinite_rate(optimizer))
        check.arguments = None

    def check_written_weights(self, step: int, also_trained: bool = False) -> None:
        """Check the weights that the program itself has written to. A hand-written update may do so unseen."""
        weights = self._tape.weights.take() + (self.trained_parameters() if also_trained else [])
        tensors = list({id(each): each for each in weights if each is not None}.values())
        if self._tape.backlog.entries and not self._triage.ranks and _are_finite_on_cpu(tensors):
            self._baseline.note_writes(tensors, [])
            return
        self._check_writes(step, tensors, [self._tape.take_last_write_to(each) for each in tensors], wait=False)

    def check_written_gradients(self, parameters: Sequence[Tensor | None], step: int) -> None:
        gradients = [each.grad for each in parameters if each is not None and each.grad is not None]
        written = [(each, write) for each in gradients if (write := self._tape.take_last_write_to(each))]
        self._gradients_are_safe = self._gradients_are_safe and not written
        self._check_writes(step, [each for each, _ in written], [write for _, write in written], wait=True)

    def _check_writes(self, step: int, tensors: list[Tensor], writes: list[Call | None], wait: bool) -> None:
        if ranks := self._triage.ranks:
            ranks.replicas.note_writes(tensors, writes)
        if tensors:
            place = self._clock.last_update[1]
            self.pending.append(UpdateCheck(step, Norms(tensors), tensors, place, writes=writes))
            self.resolve(wait)

    def check_weights_at_exit(self, step: int) -> None:
        if not self._baseline.cause:
            self._triage.updates.blames_weights(self.trained_parameters(), step)

    def escalate_overflow(self) -> None:
        """Gradients that were excused as a scaler's overflow are about to be applied after all."""
        if self._overflow:
            (check, parameters), self._overflow = self._overflow, None
            if any(each.grad is not None for each in parameters):
                check.loss_scale = 1.0
                self.saw_fault, self.spoiled_pass = True, check
                self._triage.bad_gradients(check, parameters, None)
            _release(check)

    def has_pending_cache(self) -> bool:
        outputs = (each for each in self.pending if isinstance(each, ForwardCheck) and each.seeds is None)
        return any(each.calls[0].has_opaque_arguments for each in outputs)

    def forget_tensors(self) -> None:
        self._last_reach = (self._last_reach[0], [])

    # Reading them

    def resolve(self, wait: bool = True) -> None:
        """Judge the pending checks in order: all of them, or only those that have arrived."""
        while self.pending and (wait or self.pending[0].norms.is_ready()):
            check = self.pending.popleft()
            norms = check.norms.read()
            bad = nonfinite_positions(norms)
            if isinstance(check, UpdateCheck):
                if check.writes:
                    self._baseline.note_writes(check.tensors, bad)
                if bad and not self.spoiled_pass and self._triage.updates.bad_update(check, bad):
                    self.saw_fault, self.spoiled_pass = True, check
                continue
            try:
                self._judge(check, norms, bad)
            finally:
                if not (self._overflow and self._overflow[0] is check):
                    _release(check)

    def _add(self, check: ForwardCheck) -> None:
        self.pending.append(check)
        for call in check.calls:
            call.pinned = True
        self.resolve(wait=len(self.pending) > MOST_PENDING_CHECKS)

    def _judge(self, check: ForwardCheck, norms: list[float], bad: list[int]) -> None:
        first_buffer = len(check.targets)
        first_gradient = first_buffer + check.buffer_count
        if check.seeds is not None:
            self._note_backward(check, norms, first_buffer)
        bad_targets = [position for position in bad if position < first_buffer]
        if self._triage.has_suspect and check.seeds is not None and not bad_targets:
            self._triage.settle_suspect(check)
        if not bad or (self.spoiled_pass and check.seeds is not None):
            return
        if bad_targets:
            worst = min(bad_targets, key=lambda position: not math.isnan(norms[position]))
            if check.seeds is None:
                self.saw_fault |= self._triage.bad_output(check, check.targets[worst], math.isnan(norms[worst]))
            else:
                self.saw_fault = True
                if self._triage.bad_loss(check, check.targets[worst]):
                    self.spoiled_pass = check
            return
        positions = [position - first_gradient for position in bad if position >= first_gradient]
        parameters = [
            each
            for position in positions
            if position < len(check.parameters) and (each := check.parameters[position]) is not None
        ]
        if parameters:
            self._judge_gradients(check, parameters)
        if any(first_buffer <= position < first_gradient for position in bad):
            self.saw_fault |= self._triage.bad_buffers(check)

    def _judge_gradients(self, check: ForwardCheck, parameters: list[Tensor]) -> None:
        if self._overflow:
            return
        if not check.is_scaled and self._models.optimizers():
            check.loss_scale = _manual_loss_scale(check)
        watch = self._scaler_watch if check.is_scaled or check.loss_scale != 1 else None
        is_routine = watch is not None and watch.is_routine_overflow(check.step, check.loss_scale)
        if not is_routine and self._triage.bad_gradients(check, parameters, watch):
            self.saw_fault, self.spoiled_pass = True, check
        else:
            self._overflow = (check, parameters)

    def _note_backward(self, check: ForwardCheck, norms: list[float], losses: int) -> None:
        start = losses + check.buffer_count
        if norms[-1]:
            check.is_scaled, check.loss_scale = True, norms[-1]
            self._loss_scale = norms[-1]
        loss, gradients = sum(norms[:losses]) / check.loss_scale, norms[start:-1]
        self._loss = (self._loss or 0.0) + loss
        if self._alarms.spike_above < loss < math.inf and not self._baseline.cause:
            self._spikes.examine(check, loss)
        total = sum(gradients)
        self._gradients_are_safe = total < optimizers.LARGEST_SAFE_GRADIENT
        self._gradients_are_huge = not self._gradients_are_safe and total < math.inf
        if self._gradients_are_safe:
            self._scaler_watch.note_sound_pass(max(gradients, default=0.0))
            self._alarms.note(loss, total / check.loss_scale, gradients.count(0.0))
            self._baseline.review_cause(check.step, lambda: check.parameters + self._models.parameters())
        for root in check.roots:
            if count := len(root.parameter_names):
                self._gradient_norms[root.parameter_set] = norms[start : start + count]
                start += count


def _training_roots(call: Call) -> list[Root]:
    return [call.root] if call.root and call.snapshot and call.snapshot.training else []


def _are_finite_on_cpu(tensors: Sequence[Tensor | None]) -> bool:
    """A device is not waited for."""
    return all([each is None or each.is_cpu for each in tensors]) and math.isfinite(sum(Norms(tensors).read()))  # noqa: C419


def _release(check: ForwardCheck) -> None:
    for call in check.calls:
        call.unpin()
        call.was_checked = check.seeds is not None
        if check.seeds is not None and not check.keeps_graph and call.differentiable:
            call.release()


def _manual_loss_scale(check: ForwardCheck) -> float:
    """The factor in `(loss * 1024).backward()`."""
    last = check.calls[-1] if check.calls else None
    factors = [each for each in last.args if type(each) in (int, float)] if last and "mul" in last.name else []
    return float(factors[0]) if factors and factors[0] >= LEAST_MANUAL_LOSS_SCALE else 1.0
