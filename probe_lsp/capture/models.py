"""The program's root modules and optimizers: their parameters, buffers and names. None is kept alive from here."""

import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from probe_lsp.capture.definitions import Definitions
from probe_lsp.capture.habits import Habits, Slot
from probe_lsp.capture.sites import Place, Sites
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import PLAIN_TYPES
from probe_lsp.trace.records import Model, Parameters, Record

CALLS_BETWEEN_SCANS = 256
_CALLEE = re.compile(r"(?:\w+\.)*(\w+)\(")
_SHARDING = {
    "deepspeed": "DeepSpeed",
    "torch.distributed.fsdp": "FSDP",
    "fairscale": "FairScale",
    "megatron": "Megatron",
}


class Root:
    """A module that the program calls from outside any other."""

    def __init__(self, module: Module, name: str, on_death: Callable[[Any], object]) -> None:
        self.module = weakref.ref(module, on_death)
        self.name = name
        self.calls = self.training_calls = 0
        self.habits = Habits()
        self.paths: dict[int, str] = {}
        self.parameter_names: list[str] = []
        self.buffer_names: list[str] = []
        self.parameter_set = -1
        self.parameter_bytes = 0
        self.is_stock = True
        self.sharded_by: str | None = None
        self._parameter_slots: list[Slot] = []
        self._buffer_slots: list[Slot] = []

    def parameters(self) -> list[Tensor | None]:
        return [holder.get(key) for holder, key in self._parameter_slots]

    def buffers(self) -> list[Tensor | None]:
        return [holder.get(key) for holder, key in self._buffer_slots]

    def borrowed_parameters(self) -> list[Slot]:
        """Where `functional_call` has put other tensors for this call. The first and last tell whether to look."""
        slots = self._parameter_slots
        if not slots or (
            type(slots[0][0].get(slots[0][1])) is not Tensor and type(slots[-1][0].get(slots[-1][1])) is not Tensor
        ):
            return []
        return [slot for slot in slots if type(slot[0].get(slot[1])) is Tensor]

    def name_of_buffer(self, slot: Slot) -> str | None:
        slots = zip(self.buffer_names, self._buffer_slots, strict=True)
        return next((name for name, (holder, key) in slots if holder is slot[0] and key == slot[1]), None)

    def clear(self) -> None:
        """Let go of a dead module's tensors: calls on the tape may still refer to this root."""
        self.parameter_names, self._parameter_slots, self.buffer_names, self._buffer_slots = [], [], [], []

    def scan(self, outer: Module, prefix: str) -> list[tuple[str, Module]]:
        modules = list(internals.wrapped_module(outer).named_modules(prefix=prefix))
        modules = [(path.replace("_orig_mod.", "").removesuffix("._orig_mod"), module) for path, module in modules]
        self.paths = {id(module): path or self.name for path, module in modules}
        parameters = _distinct_slots(modules, internals.own_parameters)
        buffers = _distinct_slots(modules, internals.own_buffers)
        buffers = {name: slot for name, slot in buffers.items() if slot[0][slot[1]].dtype.is_floating_point}
        self.parameter_names, self._parameter_slots = list(parameters), list(parameters.values())
        self.buffer_names, self._buffer_slots = list(buffers), list(buffers.values())
        tensors = [each for each in self.parameters() if each is not None and not is_lazy(each)]
        self.parameter_bytes = sum(each.numel() * each.element_size() for each in tensors if type(each) in PLAIN_TYPES)
        packages = {kind.__module__ for kind in {type(outer), *(type(module) for _, module in modules)}}
        self.is_stock = all(package.startswith("torch.nn.") for package in packages)
        sharding = (label for start, label in _SHARDING.items() for package in packages if package.startswith(start))
        self.sharded_by = next(sharding, "DTensor" if any(hasattr(each, "device_mesh") for each in tensors) else None)
        return modules


def _distinct_slots(
    modules: list[tuple[str, Module]], holder_of: Callable[[Module], dict[str, Any]]
) -> dict[str, Slot]:
    slots: dict[int, tuple[str, Slot]] = {}
    for path, module in modules:
        holder = holder_of(module)
        # A scripted module's holders can be listed and indexed, but are no dictionaries.
        holder = holder if isinstance(holder, dict) else dict(holder.items())
        for key, tensor in holder.items():
            if tensor is not None:
                slots.setdefault(id(tensor), (f"{path}.{key}".lstrip("."), (holder, key)))
    return dict(slots.values())


class Models:
    def __init__(self, sites: Sites, define: Callable[[Record], None]) -> None:
        self._sites, self._define = sites, define
        self.roots: dict[int, Root] = {}
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._idle: list[weakref.ref[Optimizer]] = []
        self._parents = WeakIdKeyDictionary()
        self._labels = WeakIdKeyDictionary()
        self.definitions = Definitions(sites)
        self._parameter_places = WeakIdKeyDictionary()
        # Models that are alike, such as a network and its target, each get a set of their own.
        self._parameter_sets: dict[tuple[str, ...], list[int]] = {}
        self._uncovered: dict[tuple[int, ...], list[weakref.ref[Tensor]]] = {}

    def root(self, module: Module, place: Place) -> Root:
        """Count a call of the module, and look at its tree again now and then, since programs edit their models."""
        key = id(module)
        root = self.roots.get(key)
        if root is None:
            inner, roots = internals.wrapped_module(module), self.roots
            self._tell_apart(inner, place)
            root = self.roots[key] = Root(
                module, self.path_of(inner) or type(inner).__name__, lambda _: roots.pop(key).clear()
            )
        root.calls += 1
        if root.calls <= 2 or not root.calls % CALLS_BETWEEN_SCANS:
            self._scan(root, module)
        return root

    def note_child(self, parent: Module, name: str, child: Module | None) -> None:
        if child is not None and child not in self._parents and name not in ("_orig_mod", "module"):
            self._parents[child] = (weakref.ref(parent), name)
            self.definitions.note_construction(parent)
            self.definitions.note_adoption(child)

    def note_definition(self, module: Module, name: str, frame: FrameType) -> None:
        self._parameter_places.setdefault(module, {})[name] = self._sites.place(frame)
        self.definitions.note_construction(module)

    def defined_parameters(self) -> Iterator[tuple[Module, str, Tensor, Place]]:
        """Each parameter that probe saw being made: its module, its name there, and where."""
        for module, places in list(self._parameter_places.items()):
            for name, place in places.items():
                if (tensor := internals.own_parameters(module).get(name)) is not None:
                    yield module, name, tensor, place

    def definition_of(self, tensor: Tensor) -> tuple[str, Place] | None:
        """The name of a parameter, and where the program made it."""
        for module, name, each, place in self.defined_parameters():
            if each is tensor:
                return f"{self.path_of(module)}.{name}".lstrip("."), place
        return None

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if not any(each is optimizer for each in (*self.optimizers(), *self.idle_optimizers())):
            self._idle = [*map(weakref.ref, self.idle_optimizers()), weakref.ref(optimizer)]
            self.definitions.note_construction(optimizer)
        self._uncovered.clear()

    def adopt_optimizers_of(self, other: Models) -> None:
        self._idle = [*other._optimizers, *other._idle]

    def optimizers(self) -> list[Optimizer]:
        """Those that have stepped, or whose parameters a backward pass has reached."""
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def idle_optimizers(self) -> list[Optimizer]:
        """The others: not needed yet, or left over from an earlier cell of a notebook."""
        return [optimizer for reference in self._idle if (optimizer := reference()) is not None]

    def idle_owners_of(self, parameters: Iterable[Tensor | None]) -> list[Optimizer]:
        ids = set(map(id, parameters)) if self._idle else set()
        return [each for each in self.idle_optimizers() if not ids.isdisjoint(map(id, parameters_of([each])))]

    def engage(self, optimizer: Optimizer) -> None:
        for reference in self._optimizers:
            if reference() is optimizer:
                return
        self._idle = [weakref.ref(each) for each in self.idle_optimizers() if each is not optimizer]
        self._optimizers = [*map(weakref.ref, self.optimizers()), weakref.ref(optimizer)]
        self._uncovered.clear()

    def has_one_optimizer(self) -> bool:
        return len(self._optimizers) == 1 or len(self.optimizers()) == 1

    def optimized_outside(self, roots: list[Root]) -> list[Tensor]:
        """The optimizers' parameters that are in none of these roots."""
        key = tuple([id(root) for root in roots])
        if key not in self._uncovered:
            covered = {id(each) for root in roots for each in root.parameters()}
            others = {id(each): each for each in parameters_of(self.optimizers()) if id(each) not in covered}
            self._uncovered[key] = [weakref.ref(each) for each in others.values()]
        return [tensor for reference in self._uncovered[key] if (tensor := reference()) is not None]

    def forget_tensors(self) -> None:
        self._uncovered.clear()

    def named_tensors(self) -> Iterator[tuple[str, bool, Tensor]]:
        """Each known parameter and buffer, with its name and whether it is a parameter."""
        for root in list(self.roots.values()):
            for names, tensors in ((root.parameter_names, root.parameters()), (root.buffer_names, root.buffers())):
                for name, tensor in zip(names, tensors, strict=True):
                    if tensor is not None:
                        yield name, names is root.parameter_names, tensor

    def parameters(self) -> list[Tensor | None]:
        return [each for root in list(self.roots.values()) for each in root.parameters()]

    def name_of(self, tensor: Tensor) -> str:
        name = next((name for name, _, each in self.named_tensors() if each is tensor), None)
        if name is None and (definition := self.definition_of(tensor)):
            name = definition[0]
        return name or f"a tensor of shape [{', '.join(map(str, tensor.shape))}]"

    def path_of(self, module: Module) -> str:
        top, names = self._lineage(module)
        return ".".join([self._labels[top], *names] if top in self._labels else names)

    def _lineage(self, module: Module) -> tuple[Module, list[str]]:
        """The outermost module that this one is part of, and the names on the way down from there."""
        names: list[str] = []
        while (link := self._parents.get(module)) and (parent := link[0]()) is not None and len(names) < 64:
            module = parent
            names.insert(0, link[1])
        return module, names

    def _tell_apart(self, module: Module, place: Place) -> None:
        """A model whose paths another has already gets the name that the program calls it by in front of them."""
        top, names = self._lineage(module)
        others = [root for root in list(self.roots.values()) if root.parameter_names]
        taken = {path: key for root in others for key, path in root.paths.items()}
        if top in self._labels or not taken or next(module.parameters(), None) is None:
            return
        ours = [(path or type(each).__name__, each) for path, each in module.named_modules(prefix=".".join(names))]
        # Parts of it have their paths already.
        if any(self._lineage(each)[0] is top for root in others if (each := root.module()) is not None):
            return
        if any(taken.get(path, id(each)) != id(each) for path, each in ours):
            name = (None if names else self._callee_at(place)) or type(top).__name__
            used = {path.partition(".")[0] for path in taken}
            candidates = (f"{name}_{number}" if number > 1 else name for number in itertools.count(1))
            self._labels[top] = next(each for each in candidates if each not in used)

    def _callee_at(self, place: Place) -> str | None:
        site = self._sites.site(place)
        location = site.library or site.user
        match = location and _CALLEE.match(location.text, location.column - 1)
        return match[1] if match and match[1] != "self" else None

    def _scan(self, root: Root, module: Module) -> None:
        modules = root.scan(module, self.path_of(internals.wrapped_module(module)))
        if not root.parameter_names:
            return
        self._uncovered.clear()
        alike = self._parameter_sets.setdefault((root.name, *root.parameter_names), [])
        if root.parameter_set in alike:
            return
        taken = {each.parameter_set for each in list(self.roots.values())}
        if taken.issuperset(alike):
            alike.append(sum(map(len, self._parameter_sets.values())))
            self._define(Parameters(alike[-1], root.parameter_names))
            self._define(self._describe(root, [each for _, each in modules]))
        root.parameter_set = min(set(alike) - taken)

    def _describe(self, root: Root, modules: list[Module]) -> Model:
        classes = {kind: self.definitions.class_of(kind) for kind in dict.fromkeys(map(type, modules))}
        return Model(
            [(root.paths[id(each)], type(each).__name__) for each in modules],
            [classes[type(each)] for each in modules],
            [self.definitions.site_of(each) for each in modules],
        )


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
