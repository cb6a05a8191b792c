"""Keeping probe's frames out of the program's tracebacks and warnings."""

from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

import torch

from probe_lsp.capture.sites import MOST_PLACES, PROBE_DIRECTORY, Place, Sites

Caller = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_MODE_DETOUR = torch.overrides.handle_torch_function.__code__
_STAND_IN = "<probe>"
_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__.replace(co_qualname=_STAND_IN)


class Callers:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._known: dict[tuple[int, int], tuple[Caller, Place | None]] = {}
        # The keys hold ids of code objects, which must not be reused.
        self._codes: list[CodeType] = []

    def at(self, frame: FrameType) -> tuple[Caller, Place | None]:
        """A function that makes a call from `frame`'s file and line, so that torch's warnings name those.

        With it comes the call's place, if that frame is the user's and so settles it.
        """
        code = frame.f_code
        if code is _MODE_DETOUR:
            frame = (frame.f_back and frame.f_back.f_back) or frame
            code = frame.f_code
        return self._known.get((id(code), frame.f_lasti)) or self._meet(frame)

    def _meet(self, frame: FrameType) -> tuple[Caller, Place | None]:
        if len(self._codes) > MOST_PLACES:
            self._known.clear()
            self._codes.clear()
        code = frame.f_code
        copy = _CALL.replace(co_filename=code.co_filename, co_firstlineno=frame.f_lineno or 1, co_name=code.co_name)
        place = self._sites.place(frame, frame.f_back)
        known = self._known[id(code), frame.f_lasti] = (
            FunctionType(copy, frame.f_globals),
            place if place.user else None,
        )
        self._codes.append(code)
        return known


def hide_frames(error: BaseException) -> None:
    """Take probe's frames out of the error's traceback, and the detours by which torch reached probe's mode."""
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        following = entry.tb_next
        if code is _MODE_DETOUR and entries and _is_own_detour(entry):
            entries.pop()
        elif not (code.co_filename.startswith(PROBE_DIRECTORY) or code.co_qualname == _STAND_IN):
            entries.append(entry)
        entry = following
    following = None
    for entry in reversed(entries):
        entry.tb_next, following = following, entry
    error.__traceback__ = following


def chain_of(error: BaseException) -> list[BaseException]:
    """The error, and those that it was raised from or while handling."""
    chain = [error]
    for each in chain:
        chain += [e for e in (each.__cause__, each.__context__) if e and not any(e is known for known in chain)]
    return chain


def _is_own_detour(entry: TracebackType) -> bool:
    return getattr(entry.tb_frame.f_locals.get("mode"), "is_probe", False) is True
