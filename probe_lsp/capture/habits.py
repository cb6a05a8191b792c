"""What a root module changes when it is called, so that a replay can start from the state before the call.

The first few calls are compared before and after. From then on only what was seen to change is saved, which for most
models is nothing.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.jit import ScriptModule
from torch.nn import Module

from probe_lsp.capture import ambient
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import PLAIN_TYPES

CALLS_TO_LEARN_FROM = (2, 3)
LARGEST_SAVED_BUFFER = 1 << 20
_MISSING = sentinel("_MISSING")

Slot = tuple[dict[str, Any], str]


@dataclass(slots=True)
class Snapshot:
    training: bool
    random: ambient.RandomStates = field(default_factory=list)
    attributes: list[tuple[Slot, Any]] = field(default_factory=list)
    contents: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    inputs: dict[int, Tensor] = field(default_factory=dict)
    size: int = 0


class Habits:
    def __init__(self) -> None:
        self.writes_inputs = False
        self._generators: list[Any] = []
        # By the path of a module and the attribute's name: a reference to its __dict__ could keep the root alive.
        self._rebound: set[tuple[str, str]] = set()
        self._written: set[tuple[str, str]] = set()
        self._lesson: tuple[ambient.RandomStates, list[tuple[str, dict[str, Any], dict[str, int]]]] | None = None

    def snapshot(self, root: Module, inputs: list[Tensor], extra_buffers: list[Tensor]) -> Snapshot:
        snapshot = Snapshot(root.training)
        if not (self.writes_inputs or self._generators or self._rebound or self._written or extra_buffers):
            return snapshot
        snapshot.random = ambient.random_states(self._generators)
        snapshot.attributes = [(slot, slot[0][slot[1]]) for slot in _slots(root, self._rebound)]
        buffers = [holder[name] for holder, name in _slots(root, self._written)] + extra_buffers
        with internals.unobserved():
            snapshot.contents = [(each, each.clone()) for each in buffers if _is_small(each)]
            if self.writes_inputs:
                snapshot.inputs = {
                    i: each.clone() for i, each in enumerate(inputs) if _is_plain(each) and internals.is_leaf(each)
                }
        copies = (*snapshot.inputs.values(), *(copy for _, copy in snapshot.contents))
        snapshot.size = sum(copy.nbytes for copy in copies)
        return snapshot

    def begin_lesson(self, root: Module) -> None:
        modules = [(path, _state(module), _versions(module)) for path, module in root.named_modules()]
        held = [each for _, state, _ in modules for each in state.values() if isinstance(each, ambient.GENERATOR_TYPES)]
        self._lesson = (ambient.random_states([*ambient.HOST_GENERATORS, *held]), modules)

    def end_lesson(self, root: Module) -> None:
        if self._lesson is None:
            return
        (states, before), self._lesson = self._lesson, None
        for generator, state in states:
            if ambient.has_advanced(generator, state) and not any(generator is each for each in self._generators):
                self._generators.append(generator)
        modules = dict(root.named_modules())
        for path, old, versions in before:
            if path in modules and not isinstance(modules[path], ScriptModule):
                new, new_versions = _state(modules[path]), _versions(modules[path])
                self._rebound |= {(path, name) for name in old if new.get(name, _MISSING) is not old[name]}
                self._written |= {(path, name) for name in versions if new_versions.get(name) != versions[name]}


def _state(module: Module) -> dict[str, Any]:
    return module.__dict__ | dict(internals.own_buffers(module).items())


def _versions(module: Module) -> dict[str, int]:
    # Running statistics do not change a training step's output, and are too many to copy.
    if isinstance(module, internals.NormWithRunningStats):
        return {}
    return {name: internals.version_of(each) for name, each in _state(module).items() if _is_small(each)}


def _slots(root: Module, names: set[tuple[str, str]]) -> list[Slot]:
    slots = []
    for path, name in names:
        try:
            module = root.get_submodule(path)
        except AttributeError:
            continue
        slots += [(holder, name) for holder in (module.__dict__, internals.own_buffers(module)) if name in holder]
    return slots


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN_TYPES and internals.is_ordinary(value) and not value.is_meta


def _is_small(value: Any) -> bool:
    return _is_plain(value) and value.nbytes <= LARGEST_SAVED_BUFFER
