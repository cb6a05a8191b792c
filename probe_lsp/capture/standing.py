"""What the evidence of a fault says about whether it is this rank's own."""

from probe_lsp.analysis.evidence import Fault
from probe_lsp.analysis.origin import Birth, trace_origins
from probe_lsp.capture.blame import Standing
from probe_lsp.capture.replay import Outcome


def standing_of(fault: Fault, outcome: Outcome, known: Standing | None) -> Standing:
    if fault.sink is not None:
        birth, origin = trace_origins(fault.events)[0][fault.sink]
        event = fault.events[origin]
        if origin in outcome.received or (event.kind == "parameter" and outcome.has_borrowed_weights):
            return Standing.RECEIVED
        # An empty tensor is how a program makes room for what it is about to receive.
        if birth in (Birth.STORED, Birth.UNINITIALISED) or outcome.has_unseen_write:
            return Standing.SHARED
        return Standing.SEEN_HERE if event.is_opaque else Standing.BORN_HERE
    if fault.update and fault.update.gradient:
        return Standing.RECEIVED if fault.update.gradient.stats.nonfinite else Standing.BORN_HERE
    if outcome.communicates and not outcome.completed:
        return Standing.SHARED
    if known is not None:
        return known
    if fault.symptom in ("loss", "output", "crash"):
        return Standing.SEEN_HERE
    return Standing.RECEIVED if outcome.completed else Standing.SHARED
