"""Replaying an FSDP2 model on one rank, with the shards that the others lend it through the run's directory.

A replay on all ranks would need collectives, and a rank that died or gave up between two would hang the rest.
"""

import threading
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.nn import Module, Parameter
lazy from safetensors import safe_open
lazy from safetensors.torch import save_file

from probe_lsp.capture.fence import Fence, Refusal
from probe_lsp.capture.peers import PATIENCE_SECONDS, Peers, polling
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.statistics import measure
from probe_lsp.numerics.torch_internals import Shard
from probe_lsp.trace import layout

MOST_BORROWED_BYTES = 8 << 30
# A slow shared disk's speed, from which the time-out follows.
BYTES_A_SECOND = 100 << 20


class Want(msgspec.Struct, frozen=True):
    """`models` are numbered in the order of their first calls, which FSDP needs to be the same on every rank."""

    step: int
    models: tuple[int, ...]

    def topic(self, model: int) -> str:
        return f"shards-{self.step}-{model}"


def can_be_made_whole(module: Module) -> bool:
    """Whether FSDP2 shards it, and nothing else does."""
    units = [internals.shards_of(unit) for unit in internals.fsdp_units(module)]
    shards = [shard for unit in units for shard in unit or ()]
    managed = {id(shard.parameter) for shard in shards}
    has_others = any(hasattr(each, "device_mesh") and id(each) not in managed for each in module.parameters())
    return bool(units) and None not in units and not has_others


class Shards:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        # Listed once, on the training thread: a replay takes the shards out of the modules for a while.
        self._models: list[tuple[weakref.ref[Module], list[weakref.ref[Any]]]] = []
        self._lock = threading.Lock()
        self._answered: layout.Stamp | None = None

    def meet(self, module: Module) -> None:
        self._models.append((weakref.ref(module), list(map(weakref.ref, internals.fsdp_units(module)))))

    def knows(self, module: Module | None) -> bool:
        return any(known() is module for known, _ in self._models)

    # Lending

    def poll(self) -> None:
        """In the background: the training thread may have noticed nothing, and be waiting in its next collective."""
        if not self._models:
            return
        peers = self._peers
        if (stamp := layout.stamp_of(peers.path("wanted"))) != self._answered:
            self._answered = stamp
            for want in peers.read("wanted", Want, [peers.rank]).values():
                peers.job.within(0, partial(self._lend, want))

    def _lend(self, want: Want) -> None:
        with self._lock:
            for model in want.models:
                topic = want.topic(model)
                if topic in self._peers.passing:
                    continue
                tensors = {str(number): _host_copy(shard) for number, shard in enumerate(self._shards(model))}
                step, draft = self._peers.position().step, self._peers.path(f"draft-{topic}")
                try:
                    save_file(tensors, draft, {"step": str(step)})
                    draft.replace(self._peers.path(topic))
                    self._peers.passing[topic] = step
                finally:
                    draft.unlink(missing_ok=True)

    def _shards(self, model: int) -> list[Shard]:
        return [shard for unit in self._models[model][1] for shard in internals.shards_of(unit()) or ()]

    # Borrowing

    def make_whole(self, modules: list[Module | None], fence: Fence) -> list[str]:
        """Until the fence ends these run on whole weights, and without FSDP. Returns notes for the finding."""
        models = {number: module for number, (known, _) in enumerate(self._models) if (module := known()) in modules}
        shards = {number: self._shards(number) for number in models}
        everything = [shard for each in shards.values() for shard in each]
        size = sum(shard.parameter.numel() * shard.dtype.itemsize for shard in everything)
        if size > MOST_BORROWED_BYTES:
            raise Refusal(f"its sharded weights are more than the {MOST_BORROWED_BYTES >> 30} GiB that probe gathers")
        want = Want(self._peers.position().step, tuple(models))
        lenders = {rank for shard in everything for rank in shard.ranks}
        seconds = PATIENCE_SECONDS + size / BYTES_A_SECOND
        missing = self._peers.job.within(seconds + PATIENCE_SECONDS, lambda: self._ask(want, lenders, seconds))
        if missing is None or missing:
            raise Refusal(f"{_ranks(missing or lenders)} did not lend the shards of the weights")
        notes: list[str] = []
        for number, module in models.items():
            assert module is not None
            gathered = self._peers.job.within(seconds, partial(self._gather, want, number, shards[number]))
            if gathered is None:
                raise Refusal("the whole weights could not be put together on this rank")
            wholes, updated = gathered
            if updated and any(measure(whole).nonfinite for whole in wholes):
                raise Refusal(f"{_ranks(updated)} had already written the bad values to the weights")
            notes += [f"replayed with the shards of {_ranks(updated)} one update on"] if updated else []
            internals.idle_fsdp(module, fence.on_exit)
            for shard, whole in zip(shards[number], wholes, strict=True):
                parameter = Parameter(whole, shard.parameter.requires_grad)
                for owner, name in shard.slots:
                    # The fence has saved these dictionaries.
                    internals.own_parameters(owner)[name] = parameter
        return notes

    def _ask(self, want: Want, lenders: set[int], seconds: float) -> set[int]:
        """Return the ranks that have not lent theirs."""
        peers = self._peers
        missing = lenders - {peers.rank}
        if unwatched := missing - peers.watched():
            return unwatched
        for rank in missing:
            peers.post("wanted", want, rank)
        # Another rank may be replaying too, and need them after this one has gone on.
        self._lend(want)
        for _ in polling(seconds):
            missing -= set.intersection(*(peers.with_word_on(want.topic(model)) for model in want.models))
            if not missing or missing - peers.watched():
                break
        return missing

    def _gather(self, want: Want, model: int, shards: list[Shard]) -> tuple[list[Tensor], set[int]]:
        """The whole parameters, and the ranks whose parts are from after their update."""
        with ExitStack() as stack:
            files = {
                rank: stack.enter_context(safe_open(self._peers.path(want.topic(model), rank), "pt"))
                for rank in {rank for shard in shards for rank in shard.ranks}
            }
            wholes = []
            for number, shard in enumerate(shards):
                parts = [files[rank].get_tensor(str(number)) for rank in shard.ranks]
                whole = torch.cat([part for part in parts if part.numel()] or parts, shard.dimension)
                wholes.append(whole.view(shard.parameter.shape).to(shard.device))
            return wholes, {rank for rank, file in files.items() if int(file.metadata()["step"]) > want.step}


def _host_copy(shard: Shard) -> Tensor:
    local = internals.inner_tensor(shard.parameter)
    assert local is not None
    with ExitStack() as stack:
        if local.is_cuda:
            # The program's stream may be waiting in a collective for the very rank that asks.
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream(local.device)))
        return local.detach().to("cpu", copy=True).to(shard.dtype).contiguous()


def _ranks(ranks: set[int]) -> str:
    return f"rank {min(ranks)}" + (f" and {len(ranks) - 1} more" if len(ranks) > 1 else "")
