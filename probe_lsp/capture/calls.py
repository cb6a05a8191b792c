"""The outermost calls of modules, compiled callables and autograd functions: taping them, and checking inference."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from probe_lsp.capture.clock import FIRST_DEEP_STEPS
from probe_lsp.capture.deep import DeepStep
from probe_lsp.capture.habits import CALLS_TO_LEARN_FROM
from probe_lsp.capture.models import Root
from probe_lsp.capture.nests import IMMUTABLE_ARGUMENTS, tensors_in
from probe_lsp.capture.shards import can_be_made_whole
from probe_lsp.capture.sites import Place
from probe_lsp.capture.tape import LEAST_ALLOWANCE, LEAST_STREAK, Call, are_plain, frozen, opaques_in
from probe_lsp.numerics import torch_internals as internals
lazy from probe_lsp.capture.session import Session

# Training takes at least four times the weights' memory, so this is about 1% of it.
TAPE_BYTES_PER_WEIGHT_BYTE = 0.04
MOST_DEEP_INFERENCE_CALLS_IN_A_STEP = 8
# Autograd functions and transforms are no models.
_PARTS_OF_A_PASS = ("apply", "vmap", "grad")


class Calls:
    def __init__(self, session: Session) -> None:
        self._session, self._options, self._steps = session, session.options, session.steps
        self._tape, self._clock, self._guard = session.tape, session.clock, session.guard
        self._models, self._sites, self._deep_steps = session.models, session.sites, session.deep_steps
        # The latest call, if it raised.
        self.failed: Call | None = None
        # Calls without a gradient, such as a teacher's, that may still belong to the first training step.
        self._calls_before_first_backward = 0

    def enter(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any, frame: FrameType) -> Call:
        """An outermost call of a module, a compiled callable or an autograd function."""
        self.failed = None
        tape, place = self._tape, self._sites.place(frame)
        root = self._models.root(function, place) if isinstance(function, Module) else None
        is_model = root is None or bool(root.parameter_names)
        if is_model:
            if self._steps.may_be_inference and name not in _PARTS_OF_A_PASS:
                self._steps.end_inference()
            if root and self._clock.waits_in_vain():
                self._steps.end()
            self._steps.before_forward()
        # Only a module without weights is held: it may be a temporary, and the others are too large.
        call = tape.open(None if root and is_model else function, name, place, args, kwargs)
        borrowed = root.borrowed_parameters() if root else []
        if not (root and not borrowed and self._may_defer(call, root)):
            tape.link(call)
        if borrowed:
            call.borrowed = [(slot, tape.note(slot[0][slot[1]], call)) for slot in borrowed]
        call.first_node = internals.next_sequence_number()
        tape.save_random_state(call)
        if self._options.on_fault == "pdb":
            call.stop = self._sites.stop(frame)
        if root:
            assert isinstance(function, Module)
            self._enter_root(call, root, function)
        # The recording is asked first, since it may begin a deep step.
        is_recorded = self._session.recording is not None and self._session.recording.wants(call, args, kwargs)
        deep = self._deep_steps.current
        call.is_deep = (deep is not None and self._wants_deep_call(call, deep)) or is_recorded
        return call

    def may_put_off_checks(self) -> bool:
        """Whether nothing needs the calls that have no gradient to be linked as they are made."""
        session = self._session
        return not (self._guard.pending or session.recording or session.perturber or self._options.on_fault == "pdb")

    def _may_defer(self, call: Call, root: Root) -> bool:
        tape = self._tape
        if root.calls <= CALLS_TO_LEARN_FROM[-1] or root.habits.writes_inputs:
            return False
        if call.modes[0]:
            return tape.defers and IMMUTABLE_ARGUMENTS.issuperset(map(type, (*call.args, *call.kwargs.values())))
        if not (tape.defers or tape.streak >= LEAST_STREAK) or not self.may_put_off_checks():
            return False
        call.held = []
        call.args, call.kwargs = frozen(call.args, call.held), frozen(call.kwargs, call.held)
        return are_plain(call.held)

    def _enter_root(self, call: Call, root: Root, module: Module) -> None:
        call.root, call.name = root, root.name
        if root.calls == 1:
            self._meet(root, module)
        if self._session.ranks:
            self._session.ranks.enter_root(root, module, call.place)
        if not self._clock.has_trained and root.parameter_names:
            self._expect_training(call, root, module)
        may_skip = self._options.on_fault == "skip" and module.training
        restorable = [each for each in root.buffers() if each is not None] if may_skip else []
        call.snapshot = root.habits.snapshot(module, call.held if call.is_linked else [], restorable)
        call.size += call.snapshot.size
        if root.calls in CALLS_TO_LEARN_FROM and not root.is_stock:
            root.habits.begin_lesson(module)

    def _expect_training(self, call: Call, root: Root, module: Module) -> None:
        root.training_calls += module.training and call.modes[0]
        if self._looks_like_training(root, module):
            self._calls_before_first_backward = MOST_DEEP_INFERENCE_CALLS_IN_A_STEP
            if self._clock.step:
                self._clock.step = 0
                self._deep_steps.begin(0)

    def _meet(self, root: Root, module: Module) -> None:
        self._session.comparison.setups.meet_model(root)
        self._session.baseline.meet([*root.parameters(), *root.buffers()])
        if root.parameter_names:
            self._session.recorder.start()
            self._session.alarms.start_afresh()
            if self._clock.step >= FIRST_DEEP_STEPS and module.training and torch.is_grad_enabled():
                self._deep_steps.greet_model()
            weights = sum(each.parameter_bytes for each in list(self._models.roots.values()))
            self._tape.allowance = max(LEAST_ALLOWANCE, int(weights * TAPE_BYTES_PER_WEIGHT_BYTE))
        if root.sharded_by and not (self._session.ranks and can_be_made_whole(module)):
            self._session.note_gap(
                f"a model under {root.sharded_by} is checked but not replayed, so only a deep step finds the line"
            )

    def _looks_like_training(self, root: Root, module: Module) -> bool:
        if not torch.is_grad_enabled():
            return False
        return (root.training_calls == 1 and module.training) or bool(self._models.idle_owners_of(root.parameters()))

    def leave(self, call: Call, result: Any) -> None:
        outputs = tensors_in(result)
        call.end_node = internals.next_sequence_number()
        if call.is_deep and call.root and self._deep_steps.current:
            self._deep_steps.current.note_outputs(outputs)
        if not call.is_linked:
            if any([each.requires_grad for each in outputs]):  # noqa: C419
                if call.modes[0]:
                    self._tape.defer(call, outputs)
                    return
            elif not call.modes[0] and self._guard.outputs_pass_at_once(call, _to_check(call, outputs)):
                # An argument such as a cache will have changed by the time that the call is wanted.
                if not opaques_in([call.args, call.kwargs]):
                    self._tape.defer_without_gradient(call, call.held + outputs, outputs)
                self._count_inference(call, outputs)
                return
            self._tape.link(call)
        root, module = call.root, call.root.module() if call.root else None
        if root and module is not None:
            root.habits.end_lesson(module)
            for tensor, use in zip(call.held, call.uses, strict=True):
                if not use.requires_grad and internals.version_of(tensor) != use.version:
                    root.habits.writes_inputs = True
        # Pinned, so that the ring does not drop a large batch before it is checked.
        call.pinned = True
        self._tape.finish(call, outputs)
        if not self._check_inference(call, module, outputs):
            call.unpin()

    def _check_inference(self, call: Call, module: Module | None, outputs: list[Tensor]) -> bool:
        """Check what no backward pass will, and return whether there was any such output."""
        root = call.root
        if call.differentiable and (
            self._clock.has_trained or not root or module is None or self._looks_like_training(root, module)
        ):
            return False
        if call.ran_backward or (not root and call.name in _PARTS_OF_A_PASS):
            return False
        if checked := _to_check(call, outputs):
            if self._session.perturber and _is_model(call) and not self._clock.has_trained:
                self._session.perturber.after_inference(call, checked)
            self._guard.check_outputs(call, checked, self._clock.step)
        self._count_inference(call, outputs)
        return bool(checked)

    def _count_inference(self, call: Call, outputs: list[Tensor]) -> None:
        """Until the program trains, each call of a model is a step."""
        if outputs and not self._clock.has_trained and _is_model(call):
            if self._calls_before_first_backward and self._models.idle_optimizers():
                self._calls_before_first_backward -= 1
            elif call.differentiable:
                self._steps.may_be_inference = True
            else:
                self._steps.end(training=False)

    def _wants_deep_call(self, call: Call, deep: DeepStep) -> bool:
        """A validation loop inside a deep step is sampled, not recorded whole."""
        if call.root and call.root.parameter_names:
            deep.measures_parameters = bool(call.root.sharded_by)
            deep.inference_calls += not call.modes[0]
            deep.pause(not call.modes[0] and deep.inference_calls > MOST_DEEP_INFERENCE_CALLS_IN_A_STEP)
        return deep.is_recording

    def note_scalar(self, tensor: Tensor, place: Place, is_loss: bool = False) -> None:
        """The program has read a scalar that is NaN or Inf."""
        self._guard.resolve()
        if self._tape.maker_of(tensor) and not self._guard.spoiled_pass:
            self._guard.saw_fault |= self._session.triage.bad_scalar(
                self._tape.use(tensor), self._clock.step, place, is_loss
            )


def _is_model(call: Call) -> bool:
    return call.root is None or bool(call.root.parameter_names)


def _to_check(call: Call, outputs: list[Tensor]) -> list[Tensor]:
    """Of a module without weights, only what may be a validation loss."""
    if _is_model(call):
        return [each for each in outputs if each.is_floating_point()]
    return [] if call.modes[0] else [each for each in outputs if each.is_floating_point() and not each.dim()]
