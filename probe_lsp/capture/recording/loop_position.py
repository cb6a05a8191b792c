"""Whether the program is still in the iteration whose step has just ended, as in `step(); save(loss, "loss")`."""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType, FrameType

from probe_lsp.capture.sites import PROBE_DIRECTORY

# For each function that was running, the instruction that it was at.
Position = dict[CodeType, int]


def position_of(frame: FrameType) -> Position:
    return {each.f_code: each.f_lasti for each in _stack(frame)}


def comes_after(frame: FrameType, position: Position) -> bool:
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
