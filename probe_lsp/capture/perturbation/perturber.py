"""Which steps are perturbed, and what becomes of their results."""

import functools
import math
import sys
import time

import torch
from torch import Tensor

from probe_lsp.analysis import precision_verdict as verdict
from probe_lsp.analysis.phrases import plural
from probe_lsp.analysis.text import printable
from probe_lsp.capture.clock import is_deep
from probe_lsp.capture.perturbation.call_pass import CallPass
from probe_lsp.capture.perturbation.cases import Cases
from probe_lsp.capture.perturbation.fix import Fix
from probe_lsp.capture.perturbation.shadow_pass import Survey
from probe_lsp.capture.perturbation.side_run import CannotRun, Scope, SideRun
from probe_lsp.capture.recorder import say
from probe_lsp.capture.replay import Request
from probe_lsp.numerics.torch_internals import hide_from_compile
from probe_lsp.perturbation_plan import MODES, SHADOW, parse_fix, parse_modes, parse_steps
from probe_lsp.selection import Names, split, unmatched
lazy from probe_lsp.capture.guard import Backward, Reach
lazy from probe_lsp.capture.session import Session
lazy from probe_lsp.capture.sites import Place
lazy from probe_lsp.capture.tape import Call

MOST_PASSES_IN_A_STEP = 4
MOST_FAILURES_IN_A_ROW = 3
# A loss that has fallen to this share of its first value has converged.
CONVERGED = 1e-3


class Perturber:
    def __init__(self, session: Session) -> None:
        options = session.options
        self._session = session
        self._modes, self._steps = parse_modes(options.perturb), parse_steps(options.perturb_steps)
        patterns = parse_fix(options.fix)
        self._fix = Fix(patterns, session.models, options.perturb_memory) if patterns else None
        self._scope = Scope(
            Names(options.perturb_modules),
            Names(options.perturb_ops),
            options.perturb_memory,
            self._fix.for_a_replay if self._fix else None,
        )
        self._requested, self._requested_modes = 0, self._modes
        # The step that is being perturbed, its modes, and the places of the passes that have had their turn.
        self._step: int | None = None
        self._step_modes: list[str] = []
        self._places: set[Place] = set()
        self._first_losses: dict[Place, float] = {}
        self._cases = Cases(session.recorder, session.sites)
        self._sensitive: set[tuple[int, str]] = set()
        self._perturbed_steps = self._failures = self._calls = self._skipped = 0
        self._last_perturbed: int | None = None
        self._modes_used: dict[str, None] = {}
        self._has_seen_a_step = False
        self._last_seen = time.monotonic()

    def request(self, steps: int, modes: str) -> None:
        # The control file may have been written by anyone.
        asked = [mode for mode in MODES if {mode, "all"} & set(split(modes))]
        self._requested, self._failures = self._requested + steps, 0
        self._requested_modes = asked or self._modes or [SHADOW]

    def is_due(self) -> bool:
        step = self._session.clock.step
        if step == self._step:
            return bool(self._step_modes)
        return bool(self._requested) or self._is_scheduled(step)

    def after_backward(self, backward: Backward, reach: Reach, place: Place) -> None:
        if self._takes_turn(place):
            if backward.enclosing:
                request = Request(calls=[backward.enclosing], seeds=backward.seeds)
            else:
                request = Request(list(map(self._session.tape.use, backward.losses)), reach.calls, backward.seeds)
            self._perturb(request, self._progress(backward.losses, place))
        self._last_seen = time.monotonic()

    def after_inference(self, call: Call, outputs: list[Tensor]) -> None:
        if self._takes_turn(call.place):
            self._perturb(Request(list(map(self._session.tape.use, outputs)), [call]), verdict.Progress())
            # It may be a teacher's or a validation's, after which training counts its steps from 0 again.
            self._step = None
        self._last_seen = time.monotonic()

    def close(self) -> None:
        fix, self._fix = self._fix, None
        lines = [fix.close()] if fix else []
        # A launcher has nothing to say.
        has_computed = self._has_seen_a_step or (fix is not None and fix.has_matched)
        if self._perturbed_steps:
            lines.append(
                f"perturbed {plural(self._calls, 'call')} in {plural(self._perturbed_steps, 'step')} "
                f"({', '.join(self._modes_used)})"
            )
            if self._skipped:
                lines[-1] += f"; --perturb-memory left out {self._skipped:,}"
            lines[-1] += "".join(f"; {each}" for each in unmatched(self._scope.modules, self._scope.operators))
        elif self._modes:
            lines.append("no step was perturbed")
        self._perturbed_steps, self._modes = 0, []
        for line in lines if has_computed else ():
            say(f"probe: {printable(line)}")

    def _is_scheduled(self, step: int) -> bool:
        if not self._modes or self._failures >= MOST_FAILURES_IN_A_ROW:
            return False
        # A resumed run would otherwise have to wait for its first.
        return (self._last_perturbed is None or is_deep("auto", step)) if self._steps is None else step in self._steps

    def _takes_turn(self, place: Place) -> bool:
        """Of the passes that start from one place, as under gradient accumulation, a step perturbs the first."""
        step, self._has_seen_a_step = self._session.clock.step, True
        if step != self._step:
            self._step, self._places = step, set()
            self._step_modes = self._modes if self._is_scheduled(step) else []
            if self._requested:
                self._requested, self._step_modes = self._requested - 1, self._requested_modes
        if not self._step_modes or place in self._places or len(self._places) >= MOST_PASSES_IN_A_STEP:
            return False
        self._places.add(place)
        return True

    def _progress(self, losses: list[Tensor], place: Place) -> verdict.Progress | None:
        """None for a loss that is not finite, which is the guard's to explain."""
        loss = sum(abs(each.item()) for each in losses if each.numel() == 1)
        if not math.isfinite(loss):
            return None
        if (scaler := self._session.guard.scaler) is not None:
            loss /= scaler.get_scale()
        return verdict.Progress(
            self._session.clock.step == 0, loss < CONVERGED * self._first_losses.setdefault(place, loss), loss
        )

    def _perturb(self, request: Request, progress: verdict.Progress | None) -> None:
        session, step = self._session, self._session.clock.step
        if progress is None:
            return
        run = SideRun(session, self._scope, request, time.monotonic() - self._last_seen)
        try:
            if not session.options.replay:
                raise CannotRun("replay is switched off")
            named = [mode for mode in self._step_modes if mode != SHADOW]
            has_new_suspects = bool(named) and self._perturb_calls(run, named, step)
            if SHADOW in self._step_modes or has_new_suspects:
                self._shadow(run, step, progress)
        except CannotRun as obstacle:
            self._failures += 1
            session.note_gap(f"precision, in a step that could not be perturbed ({obstacle})")
            return
        self._failures = 0
        self._perturbed_steps += step != self._last_perturbed
        self._last_perturbed = step
        self._modes_used |= dict.fromkeys(self._step_modes)

    def _perturb_calls(self, run: SideRun, modes: list[str], step: int) -> bool:
        """Return whether the shadow must be asked about a call."""
        session = self._session
        calls = run.run(functools.partial(CallPass, modes), session.options.perturb_backward)
        for mode, results in calls.results.items():
            skipped = calls.skipped + (calls.too_much_work if mode == "layout" else 0)
            session.recorder.add(results.record(step, mode, skipped))
            self._calls += results.count
        self._skipped += calls.skipped
        self._cases.judge_calls(calls, step)
        is_new = not calls.sensitive <= self._sensitive
        self._sensitive |= calls.sensitive
        return is_new

    def _shadow(self, run: SideRun, step: int, progress: verdict.Progress) -> None:
        session = self._session
        # Only float16 has so little range that gradients underflow.
        backward = session.options.perturb_backward or _uses_float16(run)
        survey = run.run(Survey, backward)
        session.recorder.add(survey.results.record(step, SHADOW, survey.skipped))
        self._calls += survey.results.count
        self._skipped += survey.skipped
        self._cases.judge_survey(survey, run, step, progress)


def _uses_float16(run: SideRun) -> bool:
    calls = run.request.calls
    roots = {id(call.root): call.root for call in calls if call.root}.values()
    return any(dtype is torch.float16 for call in calls for _, dtype in call.modes[2]) or any(
        each is not None and each.dtype is torch.float16 for root in roots for each in root.parameters()
    )


for _name, _module in list(sys.modules.items()):
    if _name.startswith(__package__ or ""):
        hide_from_compile(_module)
