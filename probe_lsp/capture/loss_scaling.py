"""Telling a gradient scaler's routine overflows from faults, without a replay for each."""

import math

# Gradients this far below float16's limit do not overflow one step later merely because the scale grew.
_AMPLE_HEADROOM = 65504 / 256


class ScalerWatch:
    def __init__(self) -> None:
        self._last_sound_peak = math.inf
        self.first_step_of_streak: int | None = None

    def note_sound_pass(self, largest_norm: float) -> None:
        self._last_sound_peak, self.first_step_of_streak = largest_norm, None

    def is_routine_overflow(self, step: int, scale: float) -> bool:
        """A scaler finds its scale by overflowing: at the start, and whenever it has grown too far."""
        if self.first_step_of_streak is None:
            self.first_step_of_streak = step
            if self._last_sound_peak < _AMPLE_HEADROOM:
                return False
        return scale > 1

    @staticmethod
    def has_collapsed(scale: float) -> bool:
        return scale < 2**-10
