"""Torch functions that go to the tape's backlog: in a plain training step, and in long loops without a gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from probe_lsp.capture import ambient
from probe_lsp.capture.functions import FINITENESS_TESTS, SUMS, Functions
from probe_lsp.capture.gate import Function, Gate
from probe_lsp.capture.nests import ATOMS, tensors_in
from probe_lsp.capture.sites import Place
from probe_lsp.capture.tape import Call, are_plain, frozen
from probe_lsp.capture.traits import Traits, written_tensors
from probe_lsp.capture.weight_writes import ALIASING
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import PLAIN_TYPES

_NEVER_NONFINITE = (torch.bool, torch.int64)
_PLAIN = frozenset(PLAIN_TYPES)


class Begun(NamedTuple):
    call: Call
    tensors: list[Tensor]
    written: list[Tensor]


class ShortWay:
    def __init__(self, gate: Gate, functions: Functions) -> None:
        self._gate, self._session, self._tape, self._functions = gate, gate.session, gate.session.tape, functions

    def call_in_training(
        self, call: Function, func: Function, traits: Traits, args: Any, kwargs: Any, place: Place
    ) -> Any:
        """For a function that writes to nothing, and whose arguments cannot change."""
        random = ambient.torch_random_states() if traits.is_random and not internals.is_capturing_cuda_graph() else None
        result = call(func, args, kwargs)
        try:
            outputs = [result] if type(result) is Tensor else tensors_in(result)
            if outputs and not (args and result is args[0]):
                entry = self._tape.open(func, traits.name, place, args, kwargs)
                entry.random, entry.is_outermost_function = random, True
                self._tape.defer(entry, outputs)
                if not traits.only_moves:
                    self._functions.computed = True
                    if traits.name in FINITENESS_TESTS:
                        self._functions.note_test()
                elif traits.name in ALIASING:
                    self._tape.weights.note_alias(args[0], result)
        except Exception as error:
            self._gate.fail(error)
        return result

    def is_open(self) -> bool:
        """To calls without a gradient."""
        deep = self._session.deep_steps.current
        return not (deep and deep.is_recording) and self._session.calls.may_put_off_checks()

    def takes(self, func: Function, traits: Traits, args: Any, kwargs: Any, place: Place, result: Any) -> bool:
        """Defer a call that has run, wrote to nothing and drew no random numbers, unless it has a gradient."""
        try:
            if type(result) is Tensor:
                if args and result is args[0]:
                    return True
                # Whatever uses a mask or an index holds it, so it need not be made again.
                if result.dtype in _NEVER_NONFINITE:
                    if traits.name in FINITENESS_TESTS or self._functions.is_testing():
                        return False
                    self._functions.computed |= not traits.only_moves
                    return True
                if result.requires_grad and is_grad_enabled():
                    return False
                outputs, tensors = [result], [result]
            else:
                outputs = tensors_in(result)
                if not outputs or not are_plain(outputs) or any([each.requires_grad for each in outputs]):  # noqa: C419
                    return False
                tensors = outputs.copy()
            for each in args:
                if type(each) is Tensor:
                    tensors.append(each)
                elif type(each) not in ATOMS:
                    args = frozen(args, tensors)
                    break
            if kwargs:
                kwargs = frozen(kwargs, tensors)
            if traits.is_loss or not _PLAIN.issuperset(map(type, tensors)) or internals.is_diverted():
                return False
            entry = self._tape.open(func, traits.name, place, args, kwargs)
            entry.is_outermost_function = True
            self._tape.defer_without_gradient(entry, tensors, outputs)
            if not traits.only_moves:
                self._functions.computed = True
                if traits.name in SUMS and not result.dim():
                    self._gate.safely(self._functions.check_sum, result, place)
            elif traits.name in ALIASING:
                self._tape.weights.note_alias(args[0], result)
        except Exception as error:
            self._gate.fail(error)
        return True

    def begin(self, func: Function, traits: Traits, args: Any, kwargs: Any, place: Place) -> Begun | None:
        """Before a call that writes or draws random numbers. None if it must go the long way."""
        tape, tensors = self._tape, list[Tensor]()
        try:
            given = frozen(args, tensors), frozen(kwargs, tensors) if kwargs else kwargs
            if not are_plain(tensors) or not self._gate.is_watchable():
                return None
            if is_grad_enabled() and any([each.requires_grad for each in tensors]):  # noqa: C419
                return None
            entry = tape.open(func, traits.name, place, *given)
            entry.is_outermost_function = True
            if traits.is_random:
                tape.save_random_state(entry)
            if written := written_tensors(traits, args, kwargs):
                tape.has_new_writes = True
                tape.save_undo(entry, [each for each in written if not tape.weights.note_write(each)])
            return Begun(entry, tensors, written)
        except Exception as error:
            self._gate.fail(error)
            return None

    def end(self, traits: Traits, begun: Begun, result: Any) -> None:
        entry, tensors, written = begun
        try:
            outputs = tensors_in(result)
            if written or (outputs and not (tensors and result is tensors[0])):
                self._tape.defer_without_gradient(entry, tensors + outputs, outputs, written)
                self._functions.computed |= not traits.only_moves
                if traits.name in SUMS and outputs and not outputs[0].dim():
                    self._gate.safely(self._functions.check_sum, outputs[0], entry.place)
        except Exception as error:
            self._gate.fail(error)
