"""What a call depends on without being given it: random generators, grad mode, autocast, the default device."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from probe_lsp.numerics import torch_internals as internals

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
# The modules stand for their global generators, whose interface they share.
HOST_GENERATORS = (random, np.random)
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")

RandomStates = list[tuple[Any, Any]]
# Grad mode, inference mode, the dtype of each device type under autocast, and the default devices.
Modes = tuple[bool, bool, tuple[tuple[str, torch.dtype], ...], tuple[object, ...]]


def torch_random_states() -> RandomStates:
    states = [(torch.default_generator, torch.default_generator.get_state())]
    for generator in torch.cuda.default_generators:
        states.append((generator, generator.get_state()))
    return states


def random_states(generators: Iterable[Any]) -> RandomStates:
    return [(generator, _state_of(generator)) for generator in generators]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_random_states(states: RandomStates) -> None:
    for generator, state in states:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate(state)
        else:
            generator.set_state(state)


def has_advanced(generator: Any, state: Any) -> bool:
    return not _same(_state_of(generator), state)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(_same(one[key], other[key]) for key in one)
    if isinstance(one, tuple) and not isinstance(one[0], int):
        return all(map(_same, one, other, strict=False))
    return bool((one == other).all() if isinstance(one, np.ndarray | torch.Tensor) else one == other)


def current_modes() -> Modes:
    autocasts: tuple[tuple[str, torch.dtype], ...] = ()
    if internals.is_any_autocast_enabled():
        enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        autocasts = tuple([(device, torch.get_autocast_dtype(device)) for device in enabled])
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocasts, internals.device_modes()


@contextmanager
def modes_set_to(modes: Modes) -> Iterator[None]:
    grad, inference, autocasts, devices = modes
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(inference))
        stack.enter_context(torch.set_grad_enabled(grad))
        # Autograd numbers its nodes per thread, and those numbers lead back to the forward calls.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(internals.function_modes_set_to(devices))
        dtypes = dict(autocasts)
        for device in {"cpu", *dtypes, *filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)}:
            # Without the cache, which the program's own autocast region may still be using.
            stack.enter_context(torch.autocast(device, dtypes.get(device), device in dtypes, cache_enabled=False))
        yield
