"""A replay's collectives, carried out through files with the other ranks' replays and never on a process group."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
lazy from safetensors.torch import load, save

from probe_lsp.capture.fence import Refusal
from probe_lsp.capture.nests import tensors_in
from probe_lsp.capture.peers import PATIENCE_SECONDS, Patience, Peers, polling
from probe_lsp.numerics import torch_internals as internals

NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem")
# Their result is their argument, once that has arrived.
WAITS = ("wait_tensor", "_wrap_tensor_autograd")
MOST_EXCHANGED_BYTES = 256 << 20
# For a rank that has joined in, and is still computing its part.
LONGEST_WAIT_SECONDS = 30.0
ALONE = "the code communicates with other ranks"

_KINDS = {
    "all_reduce": ("allreduce_", "all_reduce", "all_reduce_"),
    "all_gather": ("allgather_", "_allgather_base_", "all_gather_into_tensor"),
    "reduce_scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor"),
    "broadcast": ("broadcast_", "broadcast"),
}
_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "avg": torch.mean,
    "product": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}


class Collective(NamedTuple):
    kind: str
    ranks: list[int]
    inputs: list[Tensor]
    outputs: list[Tensor]
    # What the operator returns, once the outputs are filled.
    result: Any
    # The output, if the operator makes it.
    fresh: Tensor | None
    reduction: str
    source: int


def collective_of(op: Any, args: tuple[Any, ...]) -> Collective:
    namespace, name = internals.operator_name(op)
    kind = next((kind for kind, names in _KINDS.items() if name in names), None)
    named = internals.named_arguments(op, args)
    reduction = internals.name_of_reduction(named.get("reduce_op", "sum"))
    if kind is None or reduction not in _REDUCTIONS:
        raise Refusal(ALONE)
    ranks = torch.distributed.get_process_group_ranks(internals.group_of_collective(named))
    inputs = outputs = tensors_in(args[:1])
    fresh = None
    if namespace == "c10d":
        inputs = inputs if kind in ("all_reduce", "broadcast") else tensors_in(args[1:2])
        result = (args[0], internals.finished_work(outputs))
    elif name.endswith("_"):
        result = args[0]
    else:
        shape = list(args[0].shape)
        if kind in ("all_gather", "reduce_scatter"):
            shape[0] = shape[0] * len(ranks) if kind == "all_gather" else shape[0] // len(ranks)
        result = fresh = args[0].new_empty(shape)
        outputs = [fresh]
    source = named.get("root_rank", named.get("src", 0))
    return Collective(kind, ranks, inputs, outputs, result, fresh, reduction, source)


class Exchange:
    """For one replay. The others' replays are known by having begun after the same real collectives."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._counts: dict[tuple[int, ...], int] = {}
        self._bytes = 0
        self._position = peers.position()
        # The first group holds every rank. There is none once the program has destroyed it.
        self._replay = f"replay-{next(iter(self._position.collectives.values()), 0)}"
        self._has_joined = False

    def carry_out(self, collective: Collective) -> bool:
        """Fill its outputs, and return whether any rank's part was non-finite."""
        ranks = tuple(collective.ranks)
        own = torch.cat([each.reshape(-1) for each in collective.inputs])
        self._bytes += own.nbytes * len(ranks)
        if self._bytes > MOST_EXCHANGED_BYTES:
            raise Refusal(f"the code exchanges more than {MOST_EXCHANGED_BYTES >> 20} MiB with other ranks")
        number = self._counts[ranks] = self._counts.get(ranks, 0) + 1
        topic = f"{self._replay}-{_digest(ranks, number, collective.kind, own.numel(), own.dtype)}"
        content = save({"part": own.cpu()})
        found = self._peers.job.within(LONGEST_WAIT_SECONDS, lambda: self._swap(topic, content, ranks))
        if not found:
            raise Refusal(f"{ALONE}, and not all of them replayed it too")
        parts = torch.stack([load(found[rank])["part"] for rank in ranks]).to(own.device)
        if collective.kind == "all_gather":
            values = parts.reshape(-1)
        elif collective.kind == "broadcast":
            values = parts[collective.source]
        else:
            values = _REDUCTIONS[collective.reduction](parts, 0)
        if collective.kind == "reduce_scatter":
            values = values.chunk(len(ranks))[ranks.index(self._peers.rank)]
        sizes = [each.numel() for each in collective.outputs]
        for output, part in zip(collective.outputs, values.split(sizes), strict=True):
            output.copy_(part.view(output.shape))
        return not parts.isfinite().all()

    def end(self) -> None:
        if self._has_joined:
            self._peers.tell(self._replay, False)

    def _swap(self, topic: str, content: bytes, ranks: tuple[int, ...]) -> dict[int, bytes] | None:
        peers, patience = self._peers, Patience(self._peers)
        if not self._has_joined:
            self._has_joined = True
            peers.post(self._replay, True)
        peers.passing |= dict.fromkeys([topic, self._replay], self._position.step)
        peers.post(topic, content)
        found = {peers.rank: content}
        for waited in polling(LONGEST_WAIT_SECONDS):
            is_replaying = peers.read(self._replay, bool, ranks)
            found |= peers.read(topic, bytes, [rank for rank in ranks if rank not in found])
            missing = set(ranks) - found.keys()
            if not missing:
                return found
            is_too_late = not all(is_replaying.get(rank, waited < PATIENCE_SECONDS) for rank in missing)
            if is_too_late or missing - peers.watched() or patience.has_run_out(missing):
                break
        return None


def _digest(*parts: object) -> str:
    return f"{zlib.crc32(repr(parts).encode()):08x}"
