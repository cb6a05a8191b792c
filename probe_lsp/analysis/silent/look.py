"""One deep step of training as the rules see it, and what they know of the run around it."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from probe_lsp.analysis.silent.layout import Layout
from probe_lsp.thresholds import Thresholds
from probe_lsp.trace.records import Deep, Location, Related, Site, Source, Updater, Updates, Weight, Weights
from probe_lsp.trace.stats import UpdateStats

RECENT_STEPS = 16
# A model that is copied for each round, as in federated learning, is in the end taken for one.
MOST_GENERATIONS = 32


class Trained(NamedTuple):
    """A weight, and what one step did to it."""

    weight: Weight
    stats: UpdateStats
    # The same from one look to the next, and another for its like in a model that was built again.
    key: Hashable

    @property
    def node(self) -> int | None:
        return None if math.isnan(self.stats.node) else int(self.stats.node)

    @property
    def paths(self) -> list[str]:
        """Of the modules around it, outermost first, and its own."""
        parts = self.weight.name.split(".")
        return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]

    @property
    def is_new(self) -> bool:
        return math.isnan(self.stats.drift)

    @property
    def has_moved(self) -> bool:
        return self.stats.update > 0 or self.stats.drift > 0


class Roster:
    """Tells weights apart over a run, and knows those that began as copies of each other."""

    def __init__(self) -> None:
        self.weights: Weights | None = None
        self._generations: Counter[Hashable] = Counter()
        self._twins: dict[Hashable, list[Trained]] = {}

    def trained(self, weights: Weights, updates: Updates) -> list[Trained]:
        trained = []
        alike: dict[Hashable, list[Trained]] = {}
        for weight, stats in zip(weights.weights, updates.rows.update_rows(), strict=False):
            place = weight.name, weight.slot, weight.site
            if math.isnan(stats.drift) and self._generations[place] < MOST_GENERATIONS:
                self._twins.pop((place, self._generations[place]), None)
                self._generations[place] += 1
            trained.append(each := Trained(weight, stats, (place, self._generations[place])))
            if len(weight.shape) > 1 and stats.weight > 0:
                alike.setdefault((weight.shape, stats.weight), []).append(each)
        self._twins |= {each.key: twins for twins in alike.values() for each in twins if each.is_new}
        return trained

    def twins_of(self, each: Trained) -> list[Trained]:
        """The matrices that had its values when it was first seen."""
        return self._twins.get(each.key, [])


class Look:
    def __init__(self, layout: Layout, deep: Deep, roster: Roster, loss_scale: float) -> None:
        self.layout, self.step, self.loss_scale = layout, deep.step, loss_scale
        self.values, self.gradients = deep.values.rows(), deep.gradients.rows()
        self.trained: list[Trained] = []
        self.updaters: list[Updater] = []
        self.passes = 0
        if deep.updates and (weights := roster.weights) and weights.id == deep.updates.weights:
            self.trained = roster.trained(weights, deep.updates)
            self.updaters, self.passes = weights.updaters, deep.updates.passes
        self.weight_at = {each.node: each for each in self.trained if each.node is not None}

    def has_gradient(self, node: int) -> bool:
        """Whether the backward pass came by, be it with zeros."""
        return not math.isnan(self.gradients[node].nan)

    def gradient_norm(self, node: int) -> float:
        """NaN if it has none."""
        return self.weight_at[node].stats.gradient if node in self.weight_at else self.gradients[node].norm

    def rms(self, node: int) -> float:
        return self.values[node].norm / math.sqrt(self.layout.size(node) or 1)

    def zero_share(self, node: int, of_gradient: bool = False) -> float:
        return (self.gradients if of_gradient else self.values)[node].zero / (self.layout.size(node) or 1)

    def is_set_aside(self, weight: Weight) -> bool:
        """A module in evaluation mode beside others that train is frozen on purpose."""
        optimized = (each.weight for each in self.trained if each.weight.updater is not None)
        return not weight.training and any(each.training for each in optimized)


@dataclass
class Context:
    thresholds: Thresholds
    sites: dict[int, Site] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    # The class of each module, by its path.
    classes: dict[str, str] = field(default_factory=dict)
    parameter_names: dict[int, list[str]] = field(default_factory=dict)
    roster: Roster = field(default_factory=Roster)
    first_loss: float = math.nan
    losses: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=RECENT_STEPS))

    def is_in_a_library(self, site: int | None) -> bool:
        return site in self.sites and self.sites[site].library is not None

    def place_of(self, site: int) -> Location | None:
        return (found.library or found.user) if (found := self.sites.get(site)) else None

    def line_of(self, site: int) -> tuple[str, int] | None:
        place = self.place_of(site)
        return (place.file, place.line) if place else None

    def related(self, site: int | None, message: str) -> list[Related]:
        found = None if site is None else self.sites.get(site)
        place = found and (found.user or found.library)
        return [Related(place, message)] if place else []

    def has_learnt(self) -> bool:
        """Whether the loss has at least halved."""
        return bool(self.losses) and statistics.median(loss for _, loss in list(self.losses)[-5:]) < self.first_loss / 2
