"""Replaying a step whose loss has spiked, to see which samples and layers account for it."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from probe_lsp.analysis import operators
from probe_lsp.analysis.silent.spikes import is_severe
from probe_lsp.capture.alarms import Alarms
from probe_lsp.capture.checks import ForwardCheck
from probe_lsp.capture.investigator import Investigator
from probe_lsp.capture.nests import tensors_in
from probe_lsp.capture.replay import Request
from probe_lsp.capture.sites import Place, Sites
from probe_lsp.capture.tracker import MOST_ROWS, Tracker
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.samples import Array, can_be_sampled
from probe_lsp.thresholds import Thresholds
from probe_lsp.trace.records import LayerAtSpike, Record, Spike

MOST_LAYERS = 1024
_MOST_OF_A_BATCH = 1 / 4
_LOSSES = operators.family(
    "nll_loss mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits"
)


class SampleTracker(Tracker):
    """Keeps a number for each sample: of each term of the loss, and of each module's output."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.terms: list[tuple[float, Array]] = []
        self.sizes: dict[str, tuple[Place, Array]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        outputs, inputs = tensors_in(result), tensors_in(args)
        if not outputs or not inputs or op.is_view or not can_be_sampled(outputs[0]):
            return result
        name = operators.canonical(internals.operator_name(op)[1])
        if outputs[0].numel() == 1:
            if (terms := self._by_sample(_terms(op, name, args, kwargs or {}))) is not None:
                self.terms.append((outputs[0].item(), _on_host(terms.sum(1))))
        elif self.modules and len(self.sizes) < MOST_LAYERS:
            if not self.sizes:
                self._note_size("", next((each for each in inputs if each.dim() > 1), None))
            self._note_size(self.modules[-1], outputs[0])
        return result

    def _note_size(self, module: str, tensor: Tensor | None) -> None:
        if tensor is not None and not self._are_weights([tensor]) and (rows := self._by_sample(tensor)) is not None:
            place = self._sites.place(sys._getframe(), self.boundary)
            place = place if place.user else self._sites.within(self.outer_place, place)
            norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.promote_types(rows.dtype, torch.float32))
            # In the order in which they finish.
            self.sizes.pop(module, None)
            self.sizes[module] = (place, _on_host(norms) / math.sqrt(rows.shape[1]))

    def _by_sample(self, tensor: Tensor | None) -> Tensor | None:
        """A sample's tokens or pixels may have been flattened into the first dimension."""
        if tensor is None or not self.batch_size or not can_be_sampled(tensor) or not tensor.dim():
            return None
        return None if tensor.shape[0] % self.batch_size else tensor.detach().reshape(self.batch_size, -1)


def _terms(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """What a reduction to a scalar adds up."""
    if name in ("mean", "sum"):
        return args[0]  # type: ignore[no-any-return]
    if name in _LOSSES:
        return tensors_in(op(**internals.named_arguments(op, args) | kwargs | {"reduction": 0}))[0]
    return None


def _on_host(tensor: Tensor) -> Array:
    return np.array(tensor.tolist(), np.float64)


class Spikes:
    def __init__(
        self,
        alarms: Alarms,
        investigator: Investigator,
        sites: Sites,
        thresholds: Thresholds,
        add: Callable[[Record], None],
    ) -> None:
        self._investigator, self._sites, self._thresholds, self._add = investigator, sites, thresholds, add
        self.alarms = alarms
        self._replayed: set[tuple[int, bool]] = set()

    def examine(self, check: ForwardCheck, loss: float) -> None:
        """The weights have not changed yet."""
        alarms = self.alarms
        # A scaler's product, or the division for accumulation, is not the line that makes the loss.
        makers = [call for call in check.calls if operators.canonical(call.name) not in ("mul", "div", "to")]
        site = self._sites.site(makers[-1].place if makers else check.place).id
        spike = Spike(check.step, loss, alarms.recent_high, alarms.highest, site)
        # Spikes on one line are one finding, which describes the first.
        kind = (site, is_severe(loss, alarms.recent_high, alarms.highest, self._thresholds))
        if kind not in self._replayed and not check.enclosing:
            self._replayed.add(kind)
            spike = self._replay(spike, Request(check.targets, check.calls))
        self._add(spike)

    def _replay(self, spike: Spike, request: Request) -> Spike:
        trackers: list[SampleTracker] = []

        def make_tracker(*args: Any) -> Tracker:
            trackers.append(SampleTracker(*args))
            return trackers[0]

        outcome = self._investigator.rerun(request, make_tracker)
        if outcome is None or not outcome.completed:
            return replace(spike, obstacle=outcome.obstacle if outcome else "replay is switched off, or used up")
        [tracker] = trackers
        terms = [(value, each) for value, each in tracker.terms if 0 < value < math.inf]
        if not terms:
            return replace(spike, obstacle="the replay showed no sum over the samples of a batch")
        losses = min(terms, key=lambda term: abs(math.log(term[0] / spike.loss)))[1]
        rows = _outliers(losses, spike.recent_high / spike.loss)
        is_blamed = np.isin(np.arange(len(losses)), rows) if rows else np.ones(len(losses), bool)
        layers = [
            LayerAtSpike(module, self._sites.site(place).id, _rms(sizes[is_blamed]), _rms(sizes[~is_blamed]))
            for module, (place, sizes) in tracker.sizes.items()
        ]
        share = float(losses[is_blamed].sum() / losses.sum())
        return replace(spike, batch_size=len(losses), rows=rows[:MOST_ROWS], share=share, layers=layers)


def _outliers(losses: Array, usual_share: float) -> list[int]:
    """The fewest samples without which the loss would be as usual. Empty if they are more than a few."""
    order = np.argsort(-losses)
    count = int(np.searchsorted(np.cumsum(losses[order]), (1 - usual_share) * losses.sum())) + 1
    is_few = count <= max(1, len(losses) * _MOST_OF_A_BATCH) and count < len(losses)
    return sorted(order[:count].tolist()) if is_few else []


def _rms(sizes: Array) -> float:
    return math.sqrt(np.square(sizes).mean()) if sizes.size else math.nan
