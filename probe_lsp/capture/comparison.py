"""A watched process's part in comparisons: it records what they need, and under `--against` makes one as it goes."""

from probe_lsp.capture.deep import DeepStep
from probe_lsp.capture.models import Models
from probe_lsp.capture.recorder import Recorder
from probe_lsp.capture.setups import Setups
from probe_lsp.capture.sites import Sites
from probe_lsp.capture.sketcher import Sketcher
from probe_lsp.capture.tape import Tape
from probe_lsp.options import Options
lazy from probe_lsp.capture.against import Against


class Comparison:
    def __init__(self, options: Options, recorder: Recorder, models: Models, sites: Sites, tape: Tape) -> None:
        self._sites, self._tape = sites, tape
        self.setups = Setups(recorder.define, models, sites, tape)
        self._against: Against | None = None
        if options.against:
            self._against = Against(options, recorder, sites)

    def sketcher_for(self, deep: DeepStep, step: int, is_routine: bool) -> Sketcher | None:
        """A routine step is deep only because all are, and is kept cheap."""
        suspects = self._against.suspects_in(deep) if self._against else None
        if is_routine and not suspects:
            return None
        return Sketcher(self._tape, self._sites, suspects.add if suspects else None)
