"""Whatever a replay changes, put back afterwards."""

import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from types import FunctionType, MethodType
from typing import Any, Self, TextIO

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from probe_lsp.capture import ambient
from probe_lsp.capture.nests import ATOMS, is_plain_data
from probe_lsp.capture.sites import Owner, owner_of
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import PLAIN_TYPES

MOST_COPIED_BYTES = 1 << 30
LARGEST_SEARCHED_CONTAINER = 10_000
_DEEPEST = 6
_CONTAINERS = (list, dict, set, deque)


class Refusal(BaseException):
    """Ends a replay, with the reason in words. Not an Exception, which the program's own handlers would catch."""


class Fence:
    def __init__(self) -> None:
        self._exits = ExitStack()
        self._seen: dict[int, Any] = {}
        self._protected: set[tuple[Any, ...]] = set()
        self._copied_bytes = 0

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            states = ambient.torch_random_states() + ambient.random_states(ambient.HOST_GENERATORS)
            exits.callback(ambient.set_random_states, states)
            if torch.backends.mps.is_available():
                exits.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            exits.enter_context(internals.function_modes_set_to(()))
            exits.enter_context(internals.functions_observed())
            exits.enter_context(internals.dispatch_modes_suspended())
            exits.enter_context(internals.run_eagerly())
            exits.enter_context(torch.autograd.set_detect_anomaly(False))
            exits.enter_context(redirect_stdout(_MutedHere(sys.stdout)))
            exits.enter_context(redirect_stderr(_MutedHere(sys.stderr)))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.close()
        self._seen.clear()

    def on_exit(self, undo: Callable[[], object]) -> None:
        self._exits.callback(undo)

    def protect(self, tensor: Tensor) -> None:
        """Save the values of a tensor that is about to be written to."""
        if type(tensor) not in PLAIN_TYPES or not internals.is_ordinary(tensor):
            raise Refusal("the code writes to a kind of tensor that probe cannot restore")
        with internals.unobserved():
            self._exits.callback(internals.set_version, tensor, internals.version_of(tensor))
            key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            if key in self._protected:
                return
            self._copied_bytes += tensor.nbytes
            if self._copied_bytes > MOST_COPIED_BYTES:
                raise Refusal(f"the code overwrites more than the {MOST_COPIED_BYTES >> 30} GiB that probe will save")
            self._protected.add(key)
            self._exits.callback(_copy, tensor.detach(), tensor.clone())

    def overwrite(self, tensor: Tensor, content: Tensor) -> None:
        self.protect(tensor)
        _copy(tensor, content)

    def preserve(self, things: Iterable[Any]) -> None:
        """Save the Python state that these can reach: attributes, containers, generators, gradients and globals."""
        for thing in things:
            self._preserve(thing, _DEEPEST, trusted=True)

    def _preserve(self, thing: Any, depth: int, trusted: bool = False) -> None:
        if isinstance(thing, MethodType):
            self._preserve(thing.__self__, depth)
            thing = thing.__func__
        if id(thing) in self._seen or not depth or (type(thing) in ATOMS - {FunctionType, torch.Generator}):
            return
        self._seen[id(thing)] = thing
        children: Iterable[Any] = ()
        if isinstance(thing, Tensor):
            self._preserve_tensor(thing)
            # A replayed backward pass runs these again, and one may have state, as an adaptive clipper does.
            depth, trusted, children = _DEEPEST, False, list((internals.gradient_hooks(thing) or {}).values())
        elif isinstance(thing, ambient.GENERATOR_TYPES):
            with suppress(NotImplementedError):
                self._exits.callback(ambient.set_random_states, ambient.random_states([thing]))
        elif isinstance(thing, FunctionType):
            children = self._preserve_function(thing)
        elif isinstance(thing, (*_CONTAINERS, tuple)):
            children = self._preserve_container(thing)
        elif isinstance(thing, Module | Optimizer):
            depth, trusted = _DEEPEST + 1, False
            children = [vars(thing), getattr(type(thing), "forward", None)]
        elif type(thing).__dictoffset__ and not isinstance(thing, type) and (trusted or _is_users(type(thing))):
            # A library's other objects, such as queues and loggers, may be in use by other threads.
            children = [vars(thing)]
        for child in children:
            self._preserve(child, depth - 1, trusted)

    def _preserve_tensor(self, tensor: Tensor) -> None:
        if type(tensor) in PLAIN_TYPES and internals.is_leaf(tensor) and internals.is_ordinary(tensor):
            self._exits.callback(_rebind, tensor, tensor.data, tensor.grad, tensor.requires_grad)

    def _preserve_container(self, container: Any) -> list[Any]:
        if isinstance(container, dict):
            self._exits.callback(_restore_dict, container, dict(container.items()))
            items = list(container.values())
        else:
            items = list(container)
            if not isinstance(container, tuple):
                self._exits.callback(_restore_items, container, items)
        return [] if len(items) > LARGEST_SEARCHED_CONTAINER or is_plain_data(items) else items

    def _preserve_function(self, function: FunctionType) -> list[Any]:
        reachable = [getattr(function, "__wrapped__", None)]
        if owner_of(function.__code__.co_filename, function.__module__) is not Owner.USER:
            return reachable
        scope = function.__globals__
        named = {name: scope[name] for name in function.__code__.co_names if name in scope}
        self._exits.callback(_restore_dict, scope, named, complete=False)
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                reachable.append(cell.cell_contents)
                self._exits.callback(setattr, cell, "cell_contents", cell.cell_contents)
        return [*reachable, *named.values()]


class _MutedHere:
    """A stream that drops what this thread writes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_users(kind: type) -> bool:
    try:
        return owner_of(inspect.getfile(kind)) is Owner.USER
    except TypeError, OSError:
        return kind.__module__ == "__main__"


def _copy(target: Tensor, content: Tensor) -> None:
    with torch.inference_mode(target.is_inference()), internals.unobserved():
        target.copy_(content)


def _rebind(tensor: Tensor, data: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    if tensor.data_ptr() != data.data_ptr():
        tensor.data = data
    if internals.is_leaf(tensor) and tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    if internals.is_leaf(tensor) and tensor.grad is not gradient:
        tensor.grad = gradient


def _restore_dict(target: dict[Any, Any], saved: dict[Any, Any], complete: bool = True) -> None:
    for key in [key for key in target if key not in saved] if complete else ():
        del target[key]
    for key, value in saved.items():
        if key not in target or target[key] is not value:
            target[key] = value


def _restore_items(target: Any, saved: list[Any]) -> None:
    if len(target) != len(saved) or any(one is not other for one, other in zip(target, saved, strict=True)):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(saved)
