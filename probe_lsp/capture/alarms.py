"""What a guarded step watches besides NaN, in a few comparisons: the loss for spikes, the gradients for a change."""

import math
from collections import deque

PASSES_TO_LEARN_FROM = 12
RECENT_PASSES = 64
PASSES_BETWEEN_REVIEWS = 16
# A spike lies this many times above the recent high, and this many times the recent spread above the median.
_TIMES_THE_HIGH, _TIMES_THE_SPREAD = 1.5, 10
# The jitter of a loss that has all but vanished is of no interest.
_SHARE_OF_THE_HIGHEST = 0.1
_GROWTH_WORTH_A_LOOK = 4
LOOKS_AT_GROWTH, LOOKS_AT_SILENCE = 3, 8
MOST_SILENCES = 4


class Alarms:
    def __init__(self, spike_factor: float, seeks_spikes: bool) -> None:
        self._spike_factor, self._seeks_spikes = spike_factor, seeks_spikes
        self.start_afresh()

    def start_afresh(self) -> None:
        """A new model, such as the next fold's, has a history of its own."""
        self.spike_above = math.inf
        # `highest` is the loss at the start, or any higher level that it has kept up since.
        self.recent_high = self.highest = 0.0
        # How many deep steps a change calls for.
        self.looks = 0
        self._losses: deque[float] = deque(maxlen=RECENT_PASSES)
        self._passes = 0
        self._next_review = PASSES_TO_LEARN_FROM
        self._gradient_limit = 0.0
        self._most_silent = self._silences = 0

    def note(self, loss: float, gradient: float, silent: int) -> None:
        """A sound backward pass: its loss, the sum of its gradients' norms, and how many of those are 0."""
        self._losses.append(loss if math.isfinite(loss) else 0.0)
        self._passes += 1
        if gradient > self._gradient_limit:
            self._gradient_limit = gradient * _GROWTH_WORTH_A_LOOK
            self._call_for(LOOKS_AT_GROWTH)
        if silent > self._most_silent:
            self._most_silent = silent
            # Idle experts do this too.
            if self._silences < MOST_SILENCES:
                self._silences += self._call_for(LOOKS_AT_SILENCE)
        if self._passes >= self._next_review or loss > self.recent_high > 0:
            self._review()

    def _call_for(self, looks: int) -> bool:
        if is_settled := self._passes > PASSES_TO_LEARN_FROM:
            self.looks = max(self.looks, looks)
        return is_settled

    def _review(self) -> None:
        self._next_review = self._passes + (PASSES_BETWEEN_REVIEWS if self._passes > RECENT_PASSES else 1)
        is_young = self._passes <= RECENT_PASSES
        self.highest = self.highest or max(self._losses)
        # The fall at the start of a run is no measure of its noise.
        losses = sorted(list(self._losses)[self._passes // 2 :] if is_young else self._losses)
        low, median, high = (losses[len(losses) * quarter // 4] for quarter in (1, 2, 3))
        self.recent_high, self.highest = losses[-1], max(self.highest, high)
        self.spike_above = math.inf
        # A loss that can be negative, as a critic's, has no scale to judge by.
        if losses[0] > 0 and self._seeks_spikes:
            factor = self._spike_factor if is_young else min(self._spike_factor, _TIMES_THE_HIGH)
            # A loss with a heavy tail, as that of a tiny batch, must jump further.
            factor = max(factor, self.recent_high / median)
            noise = median + _TIMES_THE_SPREAD * (high - low) / 2
            self.spike_above = max(factor * self.recent_high, noise, _SHARE_OF_THE_HIGHEST * self.highest)
