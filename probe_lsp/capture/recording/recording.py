"""The observer that turns the chosen calls, and saved values, into takes. It changes nothing that the rules see."""

import os
import shlex
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import Module

from probe_lsp.analysis.phrases import plural
from probe_lsp.analysis.text import printable
from probe_lsp.capture.nests import tensors_in
from probe_lsp.capture.recorder import rank_and_world_size, say
from probe_lsp.capture.recording import leaves
from probe_lsp.capture.recording.chooser import Choice, Chooser
from probe_lsp.capture.recording.shelf import Shelf
from probe_lsp.capture.recording.take import Take
from probe_lsp.capture.recording.tokens import Tokens
from probe_lsp.capture.recording.whereabouts import Whereabouts
from probe_lsp.capture.session import Session
from probe_lsp.capture.tape import Call
from probe_lsp.capture.traits import Role, Traits, written_tensors
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.recording_plan import Detail, plan_from, plan_of
from probe_lsp.trace.framing import storable
from probe_lsp.trace.recorded import Argument, Kind, RecordedCall, Side

# A longer step, such as one with a validation loop, is stored in parts.
ITEMS_IN_A_PART = 50_000
# It keeps a record within the size that a reader accepts.
MOST_ITEMS_IN_A_PART = 400_000

# Its copying of weights is no part of the model.
_SHARDING = "torch.distributed.fsdp."
_COLLECTIVES = "torch.distributed.distributed_c10d"

Leave = Callable[[leaves.Leaves], None]


def recording_of(session: Session) -> Recording:
    if not isinstance(session.recording, Recording):
        session.recording = Recording(session)
    return session.recording


def record_as_the_options_say(session: Session) -> None:
    recording_of(session).choose(Chooser(plan_of(session.options._asdict())))


class Recording:
    def __init__(self, session: Session) -> None:
        self._session, self._where = session, Whereabouts(session.clock, session.models)
        self._shelf = Shelf(session.recorder, session.options.max_size, self.complain)
        self._complaints: set[str] = set()
        self.chooser = Chooser(plan_from("saved", {}))
        self.tokens = Tokens()
        self._token: int | None = None
        self._take: Take | None = None
        # Those of earlier passes of this step, each with its step. Gradients may still come for them.
        self._earlier_takes: list[tuple[Take, int]] = []
        self._is_chosen = self._has_chosen = False
        # What comes before the first step, such as making the weights, is not a part of it.
        self.has_begun = False
        # A deep step that began after a forward pass would show the rules only a part of the model.
        self._may_deepen = not session.models.roots
        self._paths: list[str] = []
        self._writing: tuple[Leave | None, list[Tensor]] | None = None

    def choose(self, chooser: Chooser) -> Chooser:
        """Return the one that chose until now."""
        earlier, self.chooser = self.chooser, chooser
        self.reconsider()
        return earlier

    def reconsider(self) -> None:
        """The step's number, or what is chosen, may have changed."""
        self._is_chosen = any(map(self._takes, self._where.possible_steps()))
        if self.is_active():
            self._session.tape.defers = False

    def flush(self) -> None:
        """Store all that is complete, so that this process can read it."""
        if self._take and not self._take.awaits_gradients and not self._paths and not self._earlier_takes:
            self._close_takes(self._where.step)
        if self._shelf.calls:
            self._shelf.wait(self._where.step)
            self._session.recorder.drain()

    def complain(self, gap: str) -> None:
        if gap not in self._complaints:
            self._complaints.add(gap)
            self._session.note_gap(gap)
            say(printable(f"{_speaker()}: left out {gap}"))

    # What the hooks tell

    def is_active(self) -> bool:
        return self._is_chosen and self.chooser.plan.detail is not Detail.SAVED and self.chooser.may_open

    def wants(self, call: Call, args: Any, kwargs: Any) -> bool:
        if call.root is None or call.root.parameter_names:
            self._before_model(call, args, kwargs)
        is_wanted = self.is_active() and self._is_token_chosen()
        if not is_wanted:
            # The call may write to them unseen.
            self.forget_tensors()
        return is_wanted

    def enter(
        self, callee: Any, name: str, path: str, args: Any, kwargs: Any, frame: FrameType
    ) -> Callable[[Any], None] | None:
        if not self.is_active() or not self._is_token_chosen():
            return None
        chooser, is_module, leave = self.chooser, isinstance(callee, Module), None
        if is_module:
            callee = internals.wrapped_module(callee) if internals.is_compiled_module(callee) else callee
            path = type(callee).__name__ if path == name else path
            choice = chooser.enter_module(callee, path)
        else:
            owner = getattr(callee, "__self__", None)
            name = owner.__name__ if name == "apply" and isinstance(owner, type) else name
            choice = chooser.operator(name, callee, frame) if chooser.is_open else None
            path = self._path()
        if choice and chooser.is_open:
            inputs = leaves.of_arguments(args, kwargs)
            if is_module:
                inputs += [each for each in internals.own_parameters(callee).items() if each[1] is not None]
            leave = self._begin("module" if is_module else "operator", choice, path, inputs, frame)
        self._paths.append(path)
        self._has_chosen = True
        return partial(self._leave, chooser if is_module else None, leave)

    def before_write(self, traits: Traits, args: Any, kwargs: Any, frame: FrameType) -> None:
        leave = self._begin_function(traits, args, kwargs, frame)
        self._writing = leave, written_tensors(traits, args, kwargs)

    def after_function(self, traits: Traits, args: Any, kwargs: Any, frame: FrameType, result: Any) -> None:
        writing, self._writing = self._writing, None
        if writing and written_tensors(traits, args, kwargs):
            leave, written = writing
            if self._take:
                self._take.note_write(written)
            if leave:
                leave(leaves.of_result(written[0] if len(written) == 1 else written))
        elif not self.is_active() or traits.role is not Role.COMPUTES:
            return
        elif getattr(traits.function, "__module__", None) == _COLLECTIVES:
            self._after_collective(traits, args, kwargs, frame, is_done=result is None)
        else:
            outputs = leaves.of_result(result)
            makes_a_tensor = any([isinstance(leaf, Tensor) for _, leaf in outputs])  # noqa: C419
            if makes_a_tensor and (leave := self._begin_function(traits, args, kwargs, frame)):
                leave(outputs)

    def turn(self, finished: int) -> None:
        self._close_takes(finished)
        self._where.turn(finished)
        self._may_deepen = self.has_begun = True
        self.chooser.next_step()
        if self._session.clock.has_trained:
            self._token = None
            self.tokens.rewind()
        self._is_chosen = self._takes(finished + 1)
        if self.is_active() and self.chooser.needs_deep_steps and self.chooser.plan.tokens is None:
            self._session.deep_steps.requested = max(1, self._session.deep_steps.requested)

    def forget_tensors(self) -> None:
        for take in filter(None, [self._take, *(take for take, _ in self._earlier_takes)]):
            take.forget_tensors()

    def finish(self) -> None:
        self._close_takes(self._where.step)
        shelf = self._shelf
        shelf.wait(self._where.step)
        if shelf.is_lost or self._session.recorder.job.is_cut_off or (not shelf.calls and not self.has_begun):
            return
        lines = list(self.chooser.unused_patterns()) if self._has_chosen else []
        if shelf.calls:
            stored = f", with {plural(shelf.tensors, 'tensor')}" if shelf.tensors or shelf.left_out else ""
            stored += f" and without {shelf.left_out:,}" if shelf.left_out else ""
            run = shlex.quote(str(self._session.recorder.job.run).removeprefix(self._session.options.project + os.sep))
            lines.append(f"recorded {plural(shelf.calls, 'call')}{stored}: probe show {run}")
        elif self.chooser.plan.detail is not Detail.SAVED and self._takes_any():
            cause = "no call fits all the choices" if self._has_chosen else "no chosen step or token was reached"
            lines = [f"recorded nothing: {', '.join(lines) or cause}"]
        for line in lines:
            say(printable(f"{_speaker()}: {line}"))

    # Saved values

    def save(self, value: Any, name: str, frame: FrameType, with_gradient: bool = True, in_call: bool = False) -> None:
        self.reconsider()
        values, detail = list(leaves.of_saved(value)), self.chooser.detail_of_saved
        if self._is_recomputing(name, values, with_gradient):
            return
        is_late = not in_call and self._where.is_after_the_step(frame)
        step = self._where.step - is_late
        is_chosen = (self._takes(step) if is_late else self._is_chosen) and self._is_token_chosen()
        if not is_chosen or (take := self._new_take(step) if is_late else self._current_take()) is None:
            return
        # It may have changed in a way that no hook saw.
        take.forget([leaf for _, leaf in values if isinstance(leaf, Tensor)])
        outputs = take.arguments(values, detail, detail if with_gradient else None)
        sides = Side.OUTPUTS | Side.OUTPUT_GRADIENTS if with_gradient else Side.OUTPUTS
        place = self._path(), self._site(frame), len(self._paths)
        take.calls.append(RecordedCall("saved", storable(name), *place, sides, (), outputs, self._token))
        # What looked like inference may yet get a backward pass, as for a saliency map.
        if is_late and take.awaits_gradients and not self._session.clock.has_trained:
            self._earlier_takes.append((take, step))
        elif is_late:
            take.close(step)

    def _is_recomputing(self, name: str, values: leaves.Leaves, with_gradient: bool) -> bool:
        """A checkpoint runs its forward pass again, and a reentrant one has gradients only then."""
        take = self._take
        if take is None or internals.graph_task_id() == -1 or not torch.is_grad_enabled():
            return False
        earlier = [each for each in reversed(take.calls) if each.kind == "saved" and each.name == name]
        for call in earlier if with_gradient else ():
            if not any(each.row is not None and take.awaits_gradient_of(each.row) for each in call.outputs):
                for each, (_, leaf) in zip(call.outputs, values, strict=False):
                    if each.row is not None and isinstance(leaf, Tensor):
                        take.await_gradient(leaf, each.row, self.chooser.detail_of_saved)
                break
        return bool(earlier)

    # Calls

    def _before_model(self, call: Call, args: Any, kwargs: Any) -> None:
        self.has_begun = True
        if self._where.before_model(call) and self._take:
            self._take.await_no_second_gradients()
            self._earlier_takes.append((self._take, self._where.step))
            self._take = None
        self.reconsider()
        take = self._take
        if take and len(take.calls) + len(take.rows) > ITEMS_IN_A_PART and not take.awaits_gradients:
            self._close_takes(self._where.step)
        if self.chooser.plan.tokens is not None and call.root:
            module = call.root.module()
            is_training = call.modes[0] and module is not None and module.training
            self._token = None if is_training else self.tokens.count(call.root, args, kwargs)
        deep_steps = self._session.deep_steps
        needs_deep_step = self.is_active() and self.chooser.needs_deep_steps and self._is_token_chosen()
        if needs_deep_step and self._may_deepen and deep_steps.current is None:
            deep_steps.requested += 1
            deep_steps.begin(self._where.step)
        self._may_deepen &= not call.modes[0]

    def _after_collective(self, traits: Traits, args: Any, kwargs: Any, frame: FrameType, is_done: bool) -> None:
        """It is seen only once it has overwritten its arguments, so those count as its outputs."""
        options = {name: value for name, value in kwargs.items() if not tensors_in(value)}
        leave = self._begin_function(traits, (), options, frame)
        if self._take:
            self._take.note_unseen_write(tensors_in([args, kwargs]))
        if leave and is_done:
            leave([each for each in leaves.of_arguments(args, kwargs) if isinstance(each[1], Tensor)])

    def _begin_function(self, traits: Traits, args: Any, kwargs: Any, frame: FrameType) -> Leave | None:
        has_begun = self.has_begun or self._session.deep_steps.current is not None
        if not (has_begun and self.is_active() and self.chooser.is_open and self._is_token_chosen()):
            return None
        if frame.f_globals.get("__name__", "").startswith(_SHARDING):
            return None
        choice = self.chooser.operator(traits.name, traits, frame)
        self._has_chosen = True
        return choice and self._begin("operator", choice, self._path(), leaves.of_arguments(args, kwargs), frame)

    def _begin(self, kind: Kind, choice: Choice, path: str, inputs: leaves.Leaves, frame: FrameType) -> Leave | None:
        take, sides = self._current_take(), self.chooser.sides
        if take is None:
            return None
        taken = self._arguments(take, inputs, choice.detail, Side.INPUTS, Side.INPUT_GRADIENTS)
        call = RecordedCall(kind, choice.name, path, self._site(frame), len(self._paths), sides, taken, (), self._token)
        position = len(take.calls)
        take.calls.append(call)

        def leave(outputs: leaves.Leaves) -> None:
            if take is self._take:
                taken = self._arguments(take, outputs, choice.detail, Side.OUTPUTS, Side.OUTPUT_GRADIENTS)
                take.calls[position] = replace(call, outputs=taken)

        return leave

    def _arguments(
        self, take: Take, found: leaves.Leaves, detail: Detail, side: Side, gradient_side: Side
    ) -> tuple[Argument, ...]:
        sides = self.chooser.sides
        has_gradient = gradient_side in sides and detail > Detail.STRUCTURE and torch.is_grad_enabled()
        arguments = take.arguments(
            found, detail if side in sides else Detail.STRUCTURE, detail if has_gradient else None
        )
        if (deep := self._session.deep_steps.current) and deep.is_recording:
            take.link(found, arguments, deep.node_of)
        return arguments

    def _leave(self, chooser: Chooser | None, leave: Leave | None, result: Any) -> None:
        self._paths.pop()
        if chooser:
            chooser.leave_module()
        if leave:
            leave(leaves.of_result(result))

    def _current_take(self) -> Take | None:
        take = self._take = self._take or self._new_take(self._where.step)
        if len(take.calls) + len(take.rows) < MOST_ITEMS_IN_A_PART:
            return take
        self.complain(f"calls to record beyond {MOST_ITEMS_IN_A_PART:,} calls and tensors in one pass: choose less")
        return None

    def _new_take(self, step: int) -> Take:
        unchosen = [each for each in self._where.possible_steps() if not self._takes(each)]
        return Take(self._shelf, step, unchosen, lambda: self._session.investigator.replay is not None)

    def _close_takes(self, step: int) -> None:
        takes = [*self._earlier_takes, (self._take, step)]
        self._earlier_takes, self._take = [], None
        for take, its_step in takes:
            if take:
                take.close(its_step)

    def _takes(self, step: int) -> bool:
        return self.chooser.takes_step(step) and self._takes_any()

    def _takes_any(self) -> bool:
        return self.chooser.takes_rank(rank_and_world_size()[0]) and not self._shelf.is_closed

    def _is_token_chosen(self) -> bool:
        tokens = self.chooser.plan.tokens
        return tokens is None or (self._token is not None and self._token in tokens)

    def _path(self) -> str:
        return self._paths[-1] if self._paths else ""

    def _site(self, frame: FrameType) -> int:
        return self._session.sites.site(self._session.sites.place(frame)).id


def _speaker() -> str:
    rank, world_size = rank_and_world_size()
    return f"probe rank {rank}" if world_size > 1 else "probe"
