"""An error that speaks of NaN, such as a distribution's check of its arguments, traced to where that was born."""

import re
import traceback

from torch import Tensor

from probe_lsp.capture.replay import Request
from probe_lsp.capture.session import Session
from probe_lsp.numerics.statistics import measure

_SPEAKS_OF_NAN = re.compile(r"\b(nan|nans|inf|finite|infinite)\b|between 0 and 1", re.IGNORECASE)


def examine_crash(session: Session, error: BaseException) -> None:
    session.guard.resolve()
    if session.guard.saw_fault or session.triage.has_suspect or not _SPEAKS_OF_NAN.search(str(error)):
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    tensors = (each for frame in reversed(frames) for each in list(frame.f_locals.values()) if isinstance(each, Tensor))
    bad = next((each for each in tensors if session.tape.maker_of(each) and measure(each).nonfinite), None)
    if session.calls.failed:
        session.tape.link(session.calls.failed)
        request = Request(calls=[session.calls.failed], ends_in_error=True)
    elif bad is not None:
        request = Request([session.tape.use(bad)])
    else:
        return
    session.guard.saw_fault = True
    session.triage.crash(error, session.clock.step, session.sites.place(frames[-1]), request)
