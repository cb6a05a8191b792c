"""`--on-fault pdb`: a post-mortem prompt in the frame that made the fault."""

import sys
from types import TracebackType
lazy import pdb

from probe_lsp.capture.recorder import say
from probe_lsp.capture.replay import Outcome
from probe_lsp.capture.sites import Sites


def open_debugger(sites: Sites, outcome: Outcome, origin: int) -> None:
    later_stops = (stop for event, stop in sorted(outcome.stops.items()) if event >= origin >= 0)
    stop = next(later_stops, None) or sites.stop(sys._getframe())
    if stop is None:
        return
    say("probe: `probe_inputs` holds the call's input tensors; `continue` goes on training")
    scope = stop[0].f_globals
    scope["probe_inputs"] = outcome.saved_inputs.get(origin, [])
    try:
        debugger = pdb.Pdb(stdout=sys.stderr, nosigint=True)
        # Line editing prompts on stdout, which may be the program's data.
        debugger.use_rawinput = sys.stdout.isatty()
        debugger.reset()
        debugger.interaction(None, TracebackType(None, *stop))
    finally:
        del scope["probe_inputs"]
        sys.settrace(None)
