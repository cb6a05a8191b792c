"""Which step a call belongs to. A recording must know that before the clock is sure."""

import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from probe_lsp.capture.boundary import steps_taken_by
from probe_lsp.capture.clock import Clock
from probe_lsp.capture.models import Models
from probe_lsp.capture.sites import PROBE_DIRECTORY
from probe_lsp.capture.tape import Call

# For each function that was running, the instruction that it was at.
_Position = dict[CodeType, int]


class Whereabouts:
    def __init__(self, clock: Clock, models: Models) -> None:
        self._clock, self._models = clock, models
        self._resumed_at = self._optimizers_stepped = 0
        self._step_of_last_call = clock.step
        self._has_iterated = self._has_ended_late = self._has_moved_on = False
        self._boundary: _Position | None = None

    @property
    def step(self) -> int:
        return max(self._clock.step, self._resumed_at)

    def possible_steps(self) -> tuple[int, ...]:
        """While some optimizers have yet to step, only its backward pass tells whether a call began the next step."""
        is_unsure = self._optimizers_stepped and (self._has_ended_late or not self._has_iterated)
        return (self.step, self.step + 1) if is_unsure else (self.step,)

    def before_model(self, call: Call) -> bool:
        """Return whether an optimizer has stepped since the last call without ending the step."""
        clock, earlier = self._clock, self._optimizers_stepped
        if not clock.has_trained and call.modes[0] and call.root:
            # A resumed run's clock learns its step only from the first backward pass.
            owners = self._models.idle_owners_of(call.root.parameters())
            self._resumed_at = max([clock.first_step, *(steps_taken_by(each) or 0 for each in owners)])
        self._has_moved_on, self._step_of_last_call = True, self.step
        self._optimizers_stepped = sum(map(clock.has_stepped, self._models.optimizers()))
        return self._optimizers_stepped > earlier

    def turn(self, finished: int) -> None:
        self._has_ended_late |= bool(self._optimizers_stepped) and finished > self._step_of_last_call
        self._has_iterated, self._has_moved_on = self._clock.has_trained, False
        self._resumed_at = self._optimizers_stepped = 0
        self._boundary = {each.f_code: each.f_lasti for each in _stack(sys._getframe())}

    def is_after_the_step(self, frame: FrameType) -> bool:
        """Whether the program is still in the iteration whose step has ended, as in `step(); save(loss, "loss")`."""
        clock = self._clock
        if self._has_moved_on or clock.has_backward or clock.step <= clock.first_step:
            return False
        if self._boundary is not None:
            return _comes_after(frame, self._boundary)
        if place := clock.last_update[1]:
            return place.user is not None and _comes_after(frame, dict([place.user]))
        return True


def _comes_after(frame: FrameType, position: _Position) -> bool:
    """The innermost function that was running then, and has moved since, decides."""
    for each in _stack(frame):
        if moved := each.f_lasti - position.get(each.f_code, each.f_lasti):
            return moved > 0
    return False


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if not frame.f_code.co_filename.startswith(PROBE_DIRECTORY):
            yield frame
        frame = frame.f_back
