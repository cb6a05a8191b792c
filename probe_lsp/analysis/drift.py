"""The replica-drift rule: two ranks' samples of a DistributedDataParallel model, and why they differ."""

import math
import zlib
from typing import NamedTuple

import msgspec

from probe_lsp.analysis.findings import make_finding
from probe_lsp.analysis.phrases import number, plural
from probe_lsp.trace.records import Finding, Site
from probe_lsp.trace.stats import Packed

RULE = "replica-drift"
# Replicas are equal to the bit on like devices. On unlike ones the updates round differently.
LEAST_DISTANCE = 1e-4
ROUNDINGS_ALLOWED = 4


class Write(msgspec.Struct, frozen=True):
    """The program's own latest write to a tensor. `step` is -1 before training."""

    step: int
    order: int
    site: Site


class Sampled(msgspec.Struct):
    """Some elements of a parameter: as a forward pass began, and with their gradients after the next update."""

    epsilon: float
    before: Packed
    after: Packed | None = None
    gradient: Packed | None = None
    write: Write | None = None
    gradient_write: Write | None = None


class Sample(msgspec.Struct):
    rank: int
    model: str
    parameters: dict[str, Sampled]
    step: int = 0
    forward: Site | None = None
    update: Site | None = None
    scheduler: Site | None = None
    # Calls with a gradient that went round the wrapper, or were the last of their step and under `no_sync`.
    bypass: Site | None = None
    unsynchronised: Site | None = None
    settings: dict[str, float] = {}


class _Cause(NamedTuple):
    site: Site | None
    why: str
    remedy: str


def drift_between(reference: Sample, own: Sample) -> Finding | None:
    """Weights that differ at only one of the two moments were perturbed for the pass, or are made equal by hand."""
    distances = {
        name: distance
        for name, ours in own.parameters.items()
        if (theirs := reference.parameters.get(name))
        and _distance(ours.before, theirs.before, ours.epsilon)
        and (distance := _distance(ours.after, theirs.after, ours.epsilon))
    }
    if not distances:
        return None
    name = max(distances, key=distances.__getitem__)
    site, why, remedy = _cause(reference, own, name)
    finding = make_finding(
        RULE,
        own.step,
        own.rank,
        site,
        severity="warning",
        phase="update",
        what=f"the weights of ranks {reference.rank} and {own.rank} have drifted apart: {why}",
        remedy=remedy,
        module=name.rpartition(".")[0] or own.model,
        notes=[
            f"{len(distances):,} of {plural(len(own.parameters), 'parameter')} differ, most of all {name}: "
            f"by {number(100 * distances[name])}% of its size"
        ],
    )
    # One for a model, even if ranks see different causes.
    return msgspec.structs.replace(finding, id=f"{zlib.crc32(f'{RULE} {own.model}'.encode(errors='replace')):08x}")


def _cause(reference: Sample, own: Sample, name: str) -> _Cause:
    ours, theirs = own.parameters[name], reference.parameters[name]
    if site := own.bypass or reference.bypass:
        why = "this call goes round DistributedDataParallel, so its gradients are not averaged"
        return _Cause(site, why, "call the wrapper, and not its .module, in training")
    if site := own.unsynchronised or reference.unsynchronised:
        why = "this is the step's last forward pass and runs under no_sync, so its gradients are not averaged"
        return _Cause(site, why, "run the last forward and backward pass before each update outside no_sync")
    if _distance(ours.gradient, theirs.gradient, ours.epsilon):
        if write := _suspect(ours.gradient_write, theirs.gradient_write):
            why = "this changes the averaged gradients differently on each rank"
            return _Cause(write.site, why, "change gradients only by values that are the same on every rank")
        why = f"the gradient of {name} is not the same on both"
        return _Cause(own.forward, why, "wrap the model anew after unfreezing parameters, which it does not average")
    for key, value in own.settings.items():
        if not math.isclose(value, other := reference.settings.get(key, value), rel_tol=LEAST_DISTANCE):
            why = f"{key} is {number(other)} on the first and {number(value)} on the second"
            site = (own.scheduler or reference.scheduler) if key.startswith("lr") else None
            remedy = "set it alike on every rank; step a scheduler on all of them, with a metric that is averaged first"
            return _Cause(site or own.update, why, remedy)
    if own.step != reference.step:
        why = f"the first has made {plural(reference.step + 1, 'update')} and the second {own.step + 1:,}"
        return _Cause(own.update, why, "skip an update on every rank or on none: all_reduce the condition first")
    if write := _suspect(ours.write, theirs.write):
        why = "this writes to them on one rank alone, or with other values on each"
        return _Cause(write.site, why, "make the same change on every rank, or broadcast the weights after it")
    why = "their gradients are equal, so the optimizer's state differs, or the weights were changed unseen"
    remedy = "load checkpoints on every rank, and look for writes to weights inside a forward pass, as max_norm makes"
    return _Cause(own.update, why, remedy)


def _suspect(ours: Write | None, theirs: Write | None) -> Write | None:
    """What both ranks did before training is initialisation, which the wrapper has since made equal."""
    writes = [each for each in (ours, theirs) if each]
    if ours and theirs and ours.site.user == theirs.site.user and ours.step < 0:
        return None
    return max(writes, key=lambda write: (write.step, write.order), default=None)


def _distance(one: Packed | None, other: Packed | None, epsilon: float) -> float:
    """Relative to their size; 0 within rounding, and for non-finite values, which have rules of their own."""
    if one is None or other is None or len(one.numbers()) != len(other.numbers()):
        return 0.0
    first, second = one.numbers(), other.numbers()
    size = max(math.hypot(*first), math.hypot(*second))
    distance = math.dist(first, second) / size if size else 0.0
    return distance if distance > max(LEAST_DISTANCE, ROUNDINGS_ALLOWED * epsilon) else 0.0
