"""What becomes of each weight in a deep step: its gradient, whether that was cleared, and how far the weight moves."""

import math
import weakref
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from probe_lsp.capture import optimizers
from probe_lsp.capture.deep import DeepStep
from probe_lsp.capture.inventory import Inventory, leaf_behind
from probe_lsp.capture.models import Models, parameters_of
from probe_lsp.capture.sites import Place, Sites
from probe_lsp.numerics.norms import Norms
from probe_lsp.numerics.samples import Array, Sample, Sampler
from probe_lsp.trace.records import Record, Updater, Updates, Weight, Weights
from probe_lsp.trace.stats import Packed, UpdateStats

# Later backward passes of a step only add to the same gradients.
MOST_PASSES_MEASURED = 8
LOOKS_THAT_MAKE_AN_ELEMENT_IDLE = 8


class _Gradients:
    """Norms that are on their way, of the gradients that these tensors have now."""

    def __init__(self, tensors: list[Tensor | None], returned: dict[int, Tensor | None] | None = None) -> None:
        held = {
            id(each): each.grad if returned is None else returned.get(id(each)) for each in tensors if each is not None
        }
        self.identities = {key: id(gradient) for key, gradient in held.items() if gradient is not None}
        self._norms = Norms([held[key] for key in self.identities])

    def read(self) -> dict[int, float]:
        """A NaN comes as Inf, since NaN will stand for no gradient."""
        norms = zip(self.identities, self._norms.read(), strict=True)
        return {key: math.inf if math.isnan(norm) else abs(norm) for key, norm in norms}


class _Subjects:
    """One list of weights, and what is remembered of it from one look to the next."""

    def __init__(self, tensors: list[Tensor], holders: list[list[int]], weights: list[Weight]) -> None:
        self.references = [weakref.ref(each) for each in tensors]
        self.keys, self.holders, self.weights = list(map(id, tensors)), holders, weights
        self.sampler = Sampler(tensors)
        self.last_values: Array | float = math.nan
        self.idle_looks: Array | float = 0.0

    def tensors(self) -> list[Tensor | None]:
        return [reference() for reference in self.references]


class _Look:
    def __init__(self) -> None:
        self.passes = 0
        self.values: Sample | None = None
        self.gradient_samples: list[Sample] = []
        self.gradients: list[_Gradients] = []
        self.leftovers: list[_Gradients] = []
        # For each optimizer that stepped: what it was given, and what each backward pass before that began with.
        self.applied: list[tuple[_Gradients, list[_Gradients]]] = []
        self.rates: dict[int, float] = {}
        self.trainable: set[int] = set()
        # As they were described at first, since they may be gone when the step ends with the program.
        self.optimizers: list[tuple[weakref.ref[Optimizer], Updater]] = []


class WeightWatch:
    def __init__(self, models: Models, sites: Sites, define: Callable[[Record], None]) -> None:
        self._models, self._sites, self._define = models, sites, define
        self.inventory = Inventory(models, sites)
        self.look: _Look | None = None
        # Whether a weight with a gradient stood still in the last look.
        self.saw_a_stall = False
        self._subjects: _Subjects | None = None
        self._seen = WeakIdKeyDictionary()
        self._record = Weights(-1, [], [])
        self._step_places: weakref.WeakKeyDictionary[Optimizer, Place] = weakref.WeakKeyDictionary()

    def begin(self, is_wanted: bool) -> None:
        self.look = _Look() if is_wanted else None
        self.inventory.coordinates.clear()

    def before_backward(self) -> None:
        if self.look and self.look.passes < MOST_PASSES_MEASURED:
            optimized: list[Tensor | None] = [*parameters_of(self._models.optimizers())]
            self.look.leftovers.append(_Gradients(optimized or (self._subjects.tensors() if self._subjects else [])))

    def after_backward(self, deep: DeepStep, returned: dict[int, Tensor | None] | None) -> None:
        look = self.look
        if look is None:
            return
        look.passes += 1
        if look.passes <= MOST_PASSES_MEASURED and (subjects := self._start(look, deep)):
            tensors = subjects.tensors()
            look.trainable.update([id(each) for each in tensors if each is not None and each.requires_grad])
            look.gradients.append(_Gradients(tensors, returned))
            look.gradient_samples.append(subjects.sampler.take([None if t is None else t.grad for t in tensors]))

    def before_optimizer_step(self, optimizer: Optimizer, stepped_last_time: bool) -> None:
        # A step that comes before the look's first backward pass has changed the weights before they are sampled.
        if (look := self.look) and look.passes:
            # An optimizer that steps less often than the others is meant to find gradients from earlier steps.
            leftovers = list(look.leftovers) if stepped_last_time and look.passes <= MOST_PASSES_MEASURED else []
            look.applied.append((_Gradients([*parameters_of([optimizer])]), leftovers))
            for group in optimizer.param_groups:
                look.rates |= dict.fromkeys(map(id, group["params"]), _rate_of(group))

    def note_step(self, optimizer: Optimizer, place: Place) -> None:
        self._step_places[optimizer] = place

    def finish(self, deep: DeepStep) -> Updates | None:
        look, self.look, subjects = self.look, None, self._subjects
        if look is None or look.values is None or subjects is None:
            return None
        with np.errstate(all="ignore"):
            columns = self._sampled_columns(look, look.values, subjects) | _exact_columns(look, subjects.keys)
            self.saw_a_stall = bool(((columns["update"] == 0) & (np.array(columns["gradient"]) > 0)).any())
        nodes = {id(leaf_behind(each)): node for use, node in deep.borrowed.values() if (each := use()) is not None}
        columns["node"] = [nodes.get(key, math.nan) for key in subjects.keys]
        updaters = [self._describe(alive) if (alive := reference()) else first for reference, first in look.optimizers]
        if (subjects.weights, updaters) != (self._record.weights, self._record.updaters):
            self._record = Weights(self._record.id + 1, subjects.weights, updaters)
            self._define(self._record)
        rows = np.array([columns[name] for name in UpdateStats._fields]).T
        return Updates(self._record.id, look.passes, Packed.of(rows.ravel().tolist()))

    def forget_tensors(self) -> None:
        self._subjects = self.look = None
        self._seen.clear()

    def _start(self, look: _Look, deep: DeepStep) -> _Subjects | None:
        """The weights are still as the step found them when its first backward pass ends."""
        if look.values is not None:
            return self._subjects
        used = (reference() for reference, _ in deep.borrowed.values())
        tensors = self.inventory.tensors(each for each in used if each is not None)
        if not tensors:
            return None
        in_use = self._models.optimizers()
        look.optimizers = [(weakref.ref(each), self._describe(each)) for each in in_use]
        holders = [list(map(id, parameters_of([each]))) for each in in_use]
        known = self._subjects
        if known is None or known.holders != holders or list(map(id, known.tensors())) != list(map(id, tensors)):
            known = self._subjects = _Subjects(tensors, holders, self.inventory.describe(tensors, in_use))
        look.values = known.sampler.take(tensors)
        return known

    def _sampled_columns(self, look: _Look, values: Sample, subjects: _Subjects) -> dict[str, Any]:
        sampler = subjects.sampler
        tensors = subjects.tensors()
        before, after = values.read(), sampler.take(tensors).read()
        pushed = np.any([np.abs(each.read()) > 0 for each in look.gradient_samples], axis=0)
        # NaN marks a tensor's first look, by which the rules tell a rebuilt model from the one before.
        is_known = [each is not None and each in self._seen for each in tensors]
        drift = np.where(is_known, np.nan_to_num(sampler.norms(before - subjects.last_values)), math.nan)
        self._seen.update({each: None for each in tensors if each is not None})
        subjects.last_values, subjects.idle_looks = after, np.where(pushed, 0.0, subjects.idle_looks + 1)
        return {
            "weight": sampler.norms(before),
            "update": sampler.norms(after - before),
            "drift": drift,
            "lost": sampler.sums(pushed & (after == before)) / sampler.sums(pushed),
            "idle": sampler.sums(np.asarray(subjects.idle_looks) >= LOOKS_THAT_MAKE_AN_ELEMENT_IDLE) / sampler.counts,
        }

    def _describe(self, optimizer: Optimizer) -> Updater:
        built, place = self._models.definitions.site_of(optimizer), self._step_places.get(optimizer)
        stepped = self._sites.site(place).id if place else None
        return Updater(type(optimizer).__name__, built, stepped, optimizers.rounds_each_step(optimizer))


def _exact_columns(look: _Look, keys: list[int]) -> dict[str, Any]:
    gradients: dict[int, float] = {}
    for each in look.gradients:
        gradients |= {key: max(norm, gradients.get(key, 0.0)) for key, norm in each.read().items()}
    applied: dict[int, float] = {}
    stale: set[int] = set()
    for given, leftovers in look.applied:
        applied |= given.read()
        if leftovers:
            # Another tensor in `.grad` was put there by hand, and holds nothing of the old one.
            kept = {key for key, identity in given.identities.items() if leftovers[0].identities.get(key) == identity}
            stale |= kept.intersection(*({key for key, norm in each.read().items() if norm} for each in leftovers))
    if look.leftovers and not look.optimizers:
        stale = {key for key, norm in look.leftovers[0].read().items() if norm}
    return {
        "gradient": [gradients.get(key, math.nan) for key in keys],
        "applied": [applied.get(key, 0.0) if key in look.rates else math.nan for key in keys],
        "rate": [look.rates.get(key, math.nan) for key in keys],
        "stale": [key in stale for key in keys],
        "trainable": [key in look.trainable for key in keys],
    }


def _rate_of(group: dict[str, Any]) -> float:
    rate = group.get("lr")
    return float(rate) if isinstance(rate, Real) or (isinstance(rate, Tensor) and rate.numel() == 1) else math.nan
