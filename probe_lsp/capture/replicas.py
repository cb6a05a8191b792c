"""Now and then, comparing a sample of each DistributedDataParallel model's weights with its first rank's."""

import gc
import sys
import weakref
import zlib
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.weak import WeakIdKeyDictionary

from probe_lsp.analysis.drift import Sample, Sampled, Write, drift_between
from probe_lsp.capture.clock import Clock
from probe_lsp.capture.models import Models, Root
from probe_lsp.capture.patches import Patches
from probe_lsp.capture.peers import Peers, polling
from probe_lsp.capture.sites import Place, Sites
from probe_lsp.capture.tape import Call, Tape
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import PLAIN_TYPES, flatten
from probe_lsp.trace.records import Record, Site
from probe_lsp.trace.stats import Packed

ELEMENTS_OF_A_PARAMETER = 32
SAMPLES_KEPT = 4
FIRST_TICK = 8
MOST_TICKS_BETWEEN_SAMPLES = 1024
MOST_SEARCHES = 8
SECONDS_FOR_THE_LAST_SAMPLE = 2.0
# Any other hook, such as that of local SGD, may mean the replicas to differ.
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks", "mixed_precision_hooks")

# The group's collectives so far, and the calls round the wrapper since it was last used: the same on all ranks only
# at the same point of the program, which a step's number is not.
Moment = tuple[int, int]


class _Replica:
    def __init__(self, wrapper: DistributedDataParallel, topic: str) -> None:
        self.topic = topic
        self.first_rank = min(torch.distributed.get_process_group_ranks(wrapper.process_group))
        self.is_settled = False
        self.bypasses = 0
        self.next_tick = FIRST_TICK
        # Whether each call of this step was one that the wrapper averages.
        self.synchronised: list[bool] = []
        self.forward: Place | None = None
        self.bypass: Place | None = None
        self.begun: tuple[Moment, Sample] | None = None
        # Replaced and never changed, since the background thread reads it.
        self.samples: list[tuple[Moment, Sample]] = []
        self.handled: Moment = (0, 0)


class Replicas:
    def __init__(
        self, peers: Peers, models: Models, sites: Sites, tape: Tape, clock: Clock, add: Callable[[Record], None]
    ) -> None:
        self._peers, self._models, self._sites, self._tape, self._clock = peers, models, sites, tape, clock
        self._add = add
        self._replicas: weakref.WeakKeyDictionary[DistributedDataParallel, _Replica] = weakref.WeakKeyDictionary()
        self._all: list[_Replica] = []
        # For each module inside a wrapper, a reference to that.
        self._wrappers = WeakIdKeyDictionary()
        self._searches = 0
        self._writes = WeakIdKeyDictionary()
        self._scheduler: Place | None = None
        self._patches = Patches()

    # On the training thread

    def note_call(self, root: Root, module: Module, place: Place) -> None:
        """Of a root module, with a gradient."""
        wrapper = internals.data_parallel_wrapper(module)
        is_bypass = wrapper is None
        if wrapper is None and (wrapper := self._wrapper_around(root, module)) is None:
            return
        replica = self._replicas.get(wrapper) or self._meet(wrapper)
        if replica.is_settled:
            return
        if is_bypass:
            replica.bypasses, replica.bypass = replica.bypasses + 1, place
        else:
            replica.bypasses, replica.forward = 0, place
            replica.synchronised.append(wrapper.require_backward_grad_sync)
        moment = (internals.collectives_in(wrapper.process_group), replica.bypasses)
        if (tick := sum(moment)) >= replica.next_tick and not replica.begun:
            replica.next_tick = _next_tick(tick)
            parameters = _replicated(wrapper)
            sampled = {
                name: Sampled(torch.finfo(parameter.dtype).eps, values)
                for (name, parameter), values in zip(parameters.items(), _elements([*parameters.values()]), strict=True)
                if values
            }
            replica.begun = (moment, Sample(self._peers.rank, type(wrapper.module).__name__, sampled))

    def note_writes(self, tensors: list[Tensor], writes: list[Call | None]) -> None:
        for tensor, write in zip(tensors, writes, strict=True) if self._all else ():
            if write:
                self._writes[tensor] = (self._clock.step, write.order, write.place)

    def end_step(self) -> None:
        for wrapper, replica in list(self._replicas.items()):
            # A whole step without averaging is local SGD.
            is_local = bool(replica.synchronised) and not any(replica.synchronised)
            replica.is_settled |= is_local or (replica.begun is not None and not _is_meant_to_agree(wrapper))
            if replica.begun and not replica.is_settled:
                self._complete(replica.begun[1], wrapper, replica)
                replica.samples = [*replica.samples[1 - SAMPLES_KEPT :], replica.begun]
            replica.begun, replica.bypass, replica.synchronised = None, None, []

    def forget_tensors(self) -> None:
        self._writes.clear()

    def close(self) -> None:
        self._patches.close()

    def _meet(self, wrapper: DistributedDataParallel) -> _Replica:
        if not self._all:
            for kind in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
                self._patches.intercept(kind, "step", self._on_scheduler_step)
        identity = (torch.distributed.get_process_group_ranks(wrapper.process_group), len(self._all))
        replica = self._replicas[wrapper] = _Replica(wrapper, f"weights-{zlib.crc32(repr(identity).encode()):08x}")
        self._all.append(replica)
        return replica

    def _wrapper_around(self, root: Root, module: Module) -> DistributedDataParallel | None:
        """A wrapper that is never called shows nowhere but in the heap."""
        if root.calls == 2 and module not in self._wrappers and not root.sharded_by and self._searches < MOST_SEARCHES:
            self._searches += 1
            for each in gc.get_referrers(DistributedDataParallel, *DistributedDataParallel.__subclasses__()):
                if issubclass(type(each), DistributedDataParallel) and hasattr(each, "reducer"):
                    self._wrappers.update({inner: weakref.ref(each) for inner in each.module.modules()})
        reference = self._wrappers.get(module)
        return reference() if reference else None

    def _on_scheduler_step(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._scheduler = self._sites.place(sys._getframe())
        return original(*args, **kwargs)

    def _complete(self, sample: Sample, wrapper: DistributedDataParallel, replica: _Replica) -> None:
        parameters = {name: each for name, each in _replicated(wrapper).items() if name in sample.parameters}
        tensors = list(parameters.values())
        values = _elements([*tensors, *(each.grad for each in tensors)])
        for at, (name, parameter) in enumerate(parameters.items()):
            sampled = sample.parameters[name]
            sampled.after, sampled.gradient = values[at], values[len(tensors) + at]
            sampled.write, sampled.gradient_write = self._write_to(parameter), self._write_to(parameter.grad)
        sample.step, sample.settings = self._clock.step, self._settings(tensors)
        sample.forward, sample.bypass = self._site(replica.forward), self._site(replica.bypass)
        sample.update, sample.scheduler = self._site(self._clock.last_update[1]), self._site(self._scheduler)
        sample.unsynchronised = sample.forward if replica.synchronised[-1:] == [False] else None

    def _site(self, place: Place | None) -> Site | None:
        return self._sites.site(place) if place else None

    def _write_to(self, tensor: Tensor | None) -> Write | None:
        if tensor is None:
            return None
        if known := self._writes.get(tensor):
            return Write(known[0], known[1], self._sites.site(known[2]))
        call = self._tape.last_write_to(tensor)
        return Write(-1, call.order, self._sites.site(call.place)) if call else None

    def _settings(self, parameters: list[Tensor]) -> dict[str, float]:
        ids = set(map(id, parameters))
        groups = [group for optimizer in self._models.optimizers() for group in optimizer.param_groups]
        groups = [group for group in groups if not ids.isdisjoint(map(id, group["params"]))]
        return {
            f"{name} of group {number}" if len(groups) > 1 else name: float(value)
            for number, group in enumerate(groups)
            for name, value in group.items()
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        }

    # In the background

    def poll(self) -> bool:
        """The first rank posts its samples, and the others compare. Return whether any still waits for that."""
        return any([self._exchange(replica) for replica in self._all])  # noqa: C419

    def finish(self) -> None:
        for _ in polling(SECONDS_FOR_THE_LAST_SAMPLE):
            if not self.poll():
                return

    def _exchange(self, replica: _Replica) -> bool:
        samples, peers, first = replica.samples, self._peers, replica.first_rank
        if not samples or samples[-1][0] <= replica.handled or replica.is_settled:
            return False
        if peers.rank == first:
            peers.post(replica.topic, samples)
            replica.handled = samples[-1][0]
            return False
        is_watched = first in peers.watched()
        theirs = dict(peers.read(replica.topic, list[tuple[Moment, Sample]], [first]).get(first, []))
        for moment, sample in samples:
            if moment > replica.handled and moment in theirs and (finding := drift_between(theirs[moment], sample)):
                replica.is_settled = True
                self._add(finding)
                return False
        replica.handled = min(max(theirs, default=replica.handled), samples[-1][0])
        return is_watched and replica.handled < samples[-1][0]


def _next_tick(tick: int) -> int:
    """Four to each doubling. It depends on the tick alone, so ranks that were hooked at different times agree."""
    spacing = min(1 << (tick.bit_length() - 3), MOST_TICKS_BETWEEN_SAMPLES)
    return (tick // spacing + 1) * spacing


def _is_meant_to_agree(wrapper: DistributedDataParallel) -> bool:
    # Under `join` a rank that has run out of data makes no updates, and is given the others' weights at the end.
    if internals.allows_uneven_inputs(wrapper):
        return False
    modules = (getattr(hook, "__module__", "") for hook, _ in internals.communication_hooks(wrapper))
    return all(each.startswith("torch.") and each.endswith(_AVERAGING_HOOKS) for each in modules)


def _replicated(wrapper: DistributedDataParallel) -> dict[str, Tensor]:
    ids = set(map(id, internals.replicated_parameters(wrapper)))
    return {
        name.removeprefix("_orig_mod."): each
        for name, each in wrapper.module.named_parameters()
        if id(each) in ids and each.requires_grad and each.is_floating_point()
    }


def _elements(tensors: Sequence[Tensor | None]) -> list[Packed | None]:
    """Evenly spread through each, and read from the device in one go."""
    parts: dict[int, Tensor] = {}
    with internals.unobserved():
        for at, tensor in enumerate(tensors):
            is_dense = tensor is not None and type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
            if is_dense and tensor is not None and (flat := flatten(tensor)) and flat.values.numel():
                # Odd, so as not to stay in one column.
                parts[at] = flat.values[:: flat.values.numel() // ELEMENTS_OF_A_PARAMETER | 1]
        device = next((part.device for part in parts.values()), None)
        numbers = iter(torch.cat([part.to(device) for part in parts.values()]).tolist() if parts else ())
    return [
        Packed.of([next(numbers) for _ in range(len(parts[at]))]) if at in parts else None for at in range(len(tensors))
    ]
