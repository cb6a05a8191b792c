"""Where in the source a module's class is defined, and where a module or an optimizer was built."""

import inspect
import re
import sys
from types import CodeType, FrameType, FunctionType

from torch.utils.weak import WeakIdKeyDictionary

from probe_lsp.capture.sites import Owner, Place, Sites, owner_of
from probe_lsp.trace.records import Location

# Those of probe and torch, between a constructor and the hook that it sets off.
_MOST_FRAMES_BELOW_A_CONSTRUCTOR = 12


class Definitions:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._built = WeakIdKeyDictionary()

    def note_construction(self, thing: object) -> None:
        """Called from a hook, in case that `thing`'s constructor is running."""
        if thing not in self._built and (caller := _caller_of_constructor(type(thing), sys._getframe(1))):
            self._built[thing] = self._sites.place(caller)

    def note_adoption(self, child: object) -> None:
        """A module without parameters or children shows only when its parent takes it in."""
        if child not in self._built:
            self._built[child] = self._sites.place(sys._getframe(1))

    def site_of(self, thing: object) -> int | None:
        place: Place | None = self._built.get(thing)
        return self._sites.site(place).id if place and (place.user or place.library) else None

    def class_of(self, kind: type) -> Location | None:
        """The name in the `class` statement, which is the nearest above the first method. None for torch's own."""
        methods = (inspect.unwrap(each) for each in vars(kind).values() if isinstance(each, FunctionType))
        codes = [each.__code__ for each in methods if each.__qualname__.startswith(f"{kind.__qualname__}.")]
        file = codes[0].co_filename if codes else getattr(sys.modules.get(kind.__module__), "__file__", None)
        if not file or owner_of(file, kind.__module__) is Owner.MACHINERY:
            return None
        lines = self._sites.snapshot(file)[: codes[0].co_firstlineno if codes else None]
        statement = re.compile(rf"\s*class\s+({re.escape(kind.__name__)})\b")
        for number in range(len(lines), 0, -1):
            if match := statement.match(lines[number - 1]):
                return self._sites.location(file, number, match.start(1), number, match.end(1))
        return None


def _caller_of_constructor(kind: type, frame: FrameType | None) -> FrameType | None:
    constructors: set[CodeType | None] = {
        getattr(inspect.unwrap(vars(each)["__init__"]), "__code__", None)
        for each in kind.__mro__
        if "__init__" in vars(each)
    }
    for _ in range(_MOST_FRAMES_BELOW_A_CONSTRUCTOR):
        if frame is None or frame.f_code in constructors:
            break
        frame = frame.f_back
    else:
        return None
    while frame is not None and frame.f_code in constructors:
        # The same constructor again would be that of another instance.
        constructors.remove(frame.f_code)
        frame = frame.f_back
    return frame
