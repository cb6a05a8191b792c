"""Updates of the wrong size for their weights: lost-update and large-update."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from probe_lsp.analysis.phrases import number, percent
from probe_lsp.analysis.silent.look import Context, Look, Trained
from probe_lsp.analysis.silent.signs import Rule, Sign, names_of, sign_on, spoken
from probe_lsp.trace.records import Updater

# The gap between 1 and the next number.
_SPACING = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "float64": 2.0**-52}
_NARROW = ("bfloat16", "float16")
_MOST = 0.9
LOOKS_FOR_A_LOSS = 6
LEAST_LARGE_STEPS = 3
LOOKS_AFTER_LARGE_STEPS = 8
# Large steps are a fault only if the loss gets this much worse for them.
_HARM = 2.0


class LostUpdate(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # For each weight: its last learning rate and its highest.
        self._rates: dict[Hashable, tuple[float, float]] = {}
        self._losing: set[Hashable] = set()
        self._has_kept: set[Hashable] = set()

    def look(self, look: Look) -> list[Sign] | None:
        judged = [each for each in look.trained if each.stats.applied > 0 and self._is_at_full_rate(each)]
        if not judged:
            return None
        signs = []
        was_losing, self._losing = self._losing, set()
        for index, updater in enumerate(look.updaters):
            own = [each for each in judged if each.weight.updater == index and each.stats.lost >= 0]
            losing = [each for each in own if self._is_losing(each, updater)]
            self._losing.update(each.key for each in losing)
            # In float32 it is the learning rate's fault or none: a bias before a norm, say, gets only rounding noise.
            everyone, losers = (
                Counter(each.stats.rate for each in group if each.weight.shape[1:]) for group in (own, losing)
            )
            spent = {rate for rate, count in losers.items() if count >= _MOST * everyone[rate]}
            losing = [each for each in losing if each.weight.dtype in _NARROW or each.stats.rate in spent]
            if losing := [each for each in losing if each.key in was_losing or not was_losing]:
                signs.append(self._sign(updater, losing, own))
        return signs

    def _is_at_full_rate(self, each: Trained) -> bool:
        """Small steps are meant while the rate warms up or winds down."""
        rate = each.stats.rate
        last, peak = self._rates.get(each.key, (rate, rate))
        self._rates[each.key] = (rate, max(rate, peak))
        return 0 < rate <= last and rate >= peak / 2

    def _is_losing(self, each: Trained, updater: Updater) -> bool:
        # Wide weights must all be losing, which makes up for the lower share.
        is_losing = each.stats.lost >= self.thresholds.lost_share / (1 if each.weight.dtype in _NARROW else 2)
        if not is_losing or (each.has_moved and not updater.rounds_each_step):
            self._has_kept.add(each.key)
        # Wide weights that once took their steps have converged.
        must_never_have_kept = each.weight.dtype not in _NARROW or not updater.rounds_each_step
        return is_losing and not (must_never_have_kept and each.key in self._has_kept)

    def _sign(self, updater: Updater, losing: list[Trained], own: list[Trained]) -> Sign:
        weight, stats = losing[0].weight, losing[0].stats
        size = stats.weight / math.sqrt(math.prod(weight.shape))
        gap = _SPACING.get(weight.dtype, math.nan) * 2.0 ** math.floor(math.log2(size)) if 0 < size < math.inf else 0.0
        what = (
            f"{percent(_share_lost(losing))} of {updater.name}'s updates to {names_of(losing)} round away: "
            f"near {number(size)}, {weight.dtype} values lie {number(gap)} apart, and the learning rate is "
            f"{number(stats.rate)}"
        )
        remedy = "keep the weights in float32 and compute under torch.autocast, or use an optimizer with master weights"
        if weight.dtype not in _NARROW:
            remedy = "raise the learning rate, and check what scales or clips the gradients"
        sign = sign_on("lost-update", updater, what, remedy)
        sign.module, sign.looks = weight.module or None, LOOKS_FOR_A_LOSS
        sign.related = self.context.related(weight.site, f"{spoken(weight.name)} is made here")
        if len(losing) < len(own):
            sign.notes = [f"of all its updates, {percent(_share_lost(own))} are lost"]
        # Another optimizer may be saving the remainders up.
        if not updater.rounds_each_step:
            sign.patient = True
        return sign


def _share_lost(weights: list[Trained]) -> float:
    sizes = [math.prod(each.weight.shape) for each in weights]
    return statistics.fmean([each.stats.lost for each in weights], sizes)


@dataclass
class _Episode:
    """Steps in a row that were large for the weights as they were before the first."""

    since: int
    norms: dict[Hashable, float]
    ratios: list[float] = field(default_factory=list)
    is_over: bool = False
    looks: int = 0
    loss_before: float = math.nan


class LargeUpdate(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._born_empty: set[Hashable] = set()
        self._episodes: dict[Hashable, _Episode] = {}

    def look(self, look: Look) -> list[Sign] | None:
        if not look.trained:
            return None
        groups: dict[tuple[int, float], list[Trained]] = {}
        for each in look.trained:
            if not each.stats.weight:
                self._born_empty.add(each.key)
            is_matrix = len(each.weight.shape) > 1 and each.key not in self._born_empty
            if is_matrix and each.weight.updater is not None and each.stats.rate > 0:
                groups.setdefault((each.weight.updater, each.stats.rate), []).append(each)
        signs = (self._sign(look, look.updaters[updater], weights) for (updater, _), weights in groups.items())
        return [sign for sign in signs if sign]

    def _sign(self, look: Look, updater: Updater, weights: list[Trained]) -> Sign | None:
        key = weights[0].key
        episode = self._episodes.pop(key, None) or _Episode(look.step, {e.key: e.stats.weight for e in weights})
        moved = [each for each in weights if each.stats.update > 0 and episode.norms.get(each.key, 0) > 0]
        ratio = statistics.median_low([each.stats.update / episode.norms[each.key] for each in moved] or [0.0])
        episode.is_over = episode.is_over or ratio < self.thresholds.update_ratio
        episode.looks += 1
        if not episode.is_over:
            episode.ratios[LOOKS_AFTER_LARGE_STEPS:] = [ratio]
        elif len(episode.ratios) < LEAST_LARGE_STEPS or episode.looks > 2 * LOOKS_AFTER_LARGE_STEPS:
            return None
        self._episodes[key] = episode
        losses = dict(self.context.losses)
        before = (losses[step] for step in (episode.since - 1, episode.since) if step in losses)
        episode.loss_before = min(before, default=math.nan) if episode.looks == 2 else episode.loss_before
        after = statistics.median([loss for step, loss in losses.items() if step > episode.since] or [math.nan])
        if episode.looks > LEAST_LARGE_STEPS and not after > _HARM * episode.loss_before > 0:
            return None
        sign = sign_on(
            "large-update",
            updater,
            f"a step of {updater.name} is {number(statistics.median(episode.ratios))} times the size of the weights "
            f"that it changes, at a learning rate of {number(weights[0].stats.rate)}; "
            f"the loss went from {number(episode.loss_before)} to about {number(after)}",
            "lower the learning rate until a step is a hundredth of the weights or less, or warm it up",
        )
        sign.since, sign.looks = episode.since, LOOKS_AFTER_LARGE_STEPS
        return sign
