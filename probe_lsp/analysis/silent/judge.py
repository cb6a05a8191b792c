"""From the rules' signs to findings: only those that last, and of a cause and its effects only the cause."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator

from msgspec.structs import replace

from probe_lsp.analysis.findings import make_finding
from probe_lsp.analysis.silent.activations import Activations
from probe_lsp.analysis.silent.broadcast import Broadcast
from probe_lsp.analysis.silent.by_hand import UpdatesByHand
from probe_lsp.analysis.silent.exploding import ExplodingGradient
from probe_lsp.analysis.silent.forecast import Forecast
from probe_lsp.analysis.silent.layout import Layout
from probe_lsp.analysis.silent.look import Context, Look
from probe_lsp.analysis.silent.loss_scale import LossScaleCollapse
from probe_lsp.analysis.silent.no_gradient import NoGradient
from probe_lsp.analysis.silent.signs import Rule, Sign
from probe_lsp.analysis.silent.spikes import LossSpike
from probe_lsp.analysis.silent.step_sizes import LargeUpdate, LostUpdate
from probe_lsp.analysis.silent.underflow import Underflow
from probe_lsp.analysis.silent.vanishing import VanishingGradient
from probe_lsp.analysis.silent.wiring import NotOptimized, NoUpdate, StaleGradient
from probe_lsp.trace.records import Deep, Finding, Graph, Spike, Step

# How long a fault goes on accounting for others after it was last seen.
AFTERMATH_STEPS = 16
# Deep steps thin out, so a few looks that lie far apart are as good as many.
LEAST_LOOKS, STEPS_FOR_THE_LEAST_LOOKS = 3, 64
LEAST_STEPS_OF_A_SHORT_RUN = 8

_STALLS = frozenset({"no-gradient", "no-update", "lost-update"})
_FADING = _STALLS | {"dead-layer", "saturated-layer", "underflow", "vanishing-gradient"}
_GROWTH = frozenset({"exploding-gradient", "large-update", "loss-scale-collapse", "growing-logits", "loss-spike"})
# What each fault can bring about. Of two that begin in the same step, the one higher up is the cause.
_EFFECTS = {
    "stale-gradient": _FADING | _GROWTH,
    "overflow-forecast": _GROWTH | {"overflow-forecast", "saturated-layer"},
    "exploding-gradient": _FADING | _GROWTH,
    "saturated-layer": _FADING | _GROWTH,
    "dead-layer": _FADING | _GROWTH,
    "large-update": _FADING | _GROWTH,
    "growing-logits": _GROWTH | {"saturated-layer"},
    "loss-scale-collapse": _STALLS | _GROWTH | {"underflow"},
    "vanishing-gradient": _FADING,
    "underflow": _FADING,
}
_PRECEDENCE = {rule: position for position, rule in enumerate(_EFFECTS)}
_LASTING_DAMAGE = ("dead-layer", "saturated-layer")
_FIELDS_OF_A_FINDING = ("what", "remedy", "severity", "phase", "module", "op", "notes", "related", "rows")


@dataclasses.dataclass
class _Suspect:
    rule: Rule
    sign: Sign
    since: int
    last: int
    looks: int = 1
    # The step that it is ranked by when causes are sought.
    onset: float = 0
    is_present: bool = True
    is_excused: bool = False
    finding: Finding | None = None

    @property
    def order(self) -> tuple[float, int]:
        return self.onset, _PRECEDENCE.get(self.sign.rule, len(_PRECEDENCE))

    def accounts_for(self, other: _Suspect) -> bool:
        if other.sign.is_structural or other.sign.rule not in _EFFECTS.get(self.sign.rule, ()):
            return False
        # A layer that has long been dead starts nothing new.
        is_old = self.sign.rule in _LASTING_DAMAGE and other.sign.rule in _GROWTH
        reach = (self.since if is_old else self.last) + AFTERMATH_STEPS
        return self.sign.severity != "info" and self.order < other.order and other.since <= reach


class Judge:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.rank = 0
        self._spikes = LossSpike(context)
        step_kinds = (NoGradient, ExplodingGradient, LossScaleCollapse)
        look_kinds = (Broadcast, StaleGradient, NotOptimized, NoUpdate, LostUpdate, LargeUpdate, UpdatesByHand)
        layer_kinds = (Activations, VanishingGradient, Underflow, Forecast)
        self._step_rules: list[Rule] = [*(kind(context) for kind in step_kinds), self._spikes]
        self._rules = self._step_rules + [kind(context) for kind in (*look_kinds, *layer_kinds)]
        self._suspects: dict[tuple[Rule, str, Hashable], _Suspect] = {}
        # By id: warnings of weights that do not train, until they do.
        self._standing: dict[str, tuple[_Suspect, set[Hashable]]] = {}
        self._layout: Layout | None = None
        self._loss_scale = 1.0
        self._spoiled_until = -1
        self._has_looked = False

    def note_fault(self, step: int) -> None:
        """There is a NaN finding, and whatever was building up to it or follows it is part of that."""
        self._spoiled_until = step + AFTERMATH_STEPS
        self._suspects = {key: each for key, each in self._suspects.items() if each.finding or each.sign.is_structural}

    def collapse_finding(self) -> str | None:
        """The id of the warning about a loss scale that is still falling."""
        suspects = (each for each in self._suspects.values() if each.sign.rule == "loss-scale-collapse")
        return next((each.finding.id for each in suspects if each.finding and each.is_present), None)

    def spike(self, spike: Spike) -> None:
        self._spikes.note(spike)

    def look(self, graph: Graph, deep: Deep) -> list[Finding]:
        if self._layout is None or self._layout.graph is not graph:
            self._layout = Layout(graph)
        look = Look(self._layout, deep, self._context.roster, self._loss_scale)
        if not look.trained and not any(map(look.has_gradient, reversed(range(len(graph.nodes))))):
            return []
        self._has_looked = True
        rules = self._rules if deep.step > self._spoiled_until else [r for r in self._rules if r.survives_a_fault]
        for rule in rules:
            self._update(rule, rule.look(look), deep.step)
        return self._verdicts(deep.step)

    def step(self, step: Step) -> list[Finding]:
        if not step.training:
            return []
        self._loss_scale = step.loss_scale or 1.0
        if step.loss is not None and math.isfinite(step.loss):
            if not self._context.losses:
                self._context.first_loss = step.loss
            self._context.losses.append((step.number, step.loss))
        has_news = False
        for rule in self._step_rules:
            signs = rule.step(step) if step.number > self._spoiled_until or rule.survives_a_fault else None
            # Without deep steps there is no line to show.
            if signs is not None and self._has_looked:
                self._update(rule, signs, step.number)
                has_news = True
        return self._verdicts(step.number) if has_news else []

    def end(self) -> list[Finding]:
        return self._verdicts(None)

    def _update(self, rule: Rule, signs: Iterable[Sign] | None, step: int) -> None:
        if signs is None:
            return
        present = {(rule, sign.rule, sign.key): sign for sign in signs}
        for key, suspect in list(self._suspects.items()):
            if key[0] is rule and key not in present:
                suspect.is_present = False
                is_established = suspect.finding or suspect.is_excused or self._is_ripe(suspect, is_over=False)
                if not is_established or step > suspect.last + 2 * AFTERMATH_STEPS:
                    del self._suspects[key]
        for key, sign in present.items():
            if known := self._suspects.get(key):
                known.looks += step > known.last
                known.sign, known.last, known.is_present = sign, step, True
            else:
                self._suspects[key] = self._suspect(rule, sign, step)

    def _suspect(self, rule: Rule, sign: Sign, step: int) -> _Suspect:
        since = step if sign.since is None else sign.since
        suspect = _Suspect(rule, sign, since, step, onset=since if sign.rule in _EFFECTS else math.inf)
        # An oversized update is over, while the layer that it knocked out stays so: that is the line to show.
        for other in self._suspects.values() if sign.rule in _LASTING_DAMAGE else ():
            if other.sign.rule == "large-update" and not other.finding:
                suspect.onset = min(suspect.onset, other.onset)
        return suspect

    def _verdicts(self, step: int | None) -> list[Finding]:
        """New findings, and earlier ones that were seen again. With no step, the run is over."""
        findings = list(self._ended_phases(step))
        suspects = sorted(self._suspects.values(), key=lambda each: each.order)
        for suspect in suspects:
            if suspect.finding:
                if suspect.last == step:
                    findings.append(replace(suspect.finding, last_step=step))
            elif not suspect.is_excused and self._is_ripe(suspect, step is None):
                causes = [each for each in suspects if each.accounts_for(suspect)]
                suspect.is_excused = any(each.finding or each.is_excused for each in causes)
                # A cause that is not yet sure is waited for.
                if not suspect.is_excused and (step is None or not causes):
                    suspect.finding = self._finding(suspect)
                    findings.append(suspect.finding)
                    if suspect.sign.waiting and suspect.sign.severity == "warning":
                        waiting = {each.key for each in suspect.sign.waiting}
                        self._standing[suspect.finding.id] = (suspect, waiting)
        return findings

    def _ended_phases(self, step: int | None) -> Iterator[Finding]:
        """A frozen start may outlast any patience. Once it is over, a note takes the warning's place."""
        for warning, (suspect, waiting) in list(self._standing.items()):
            if step is not None and not suspect.is_present and waiting <= suspect.rule.served:
                del self._standing[warning]
                self._suspects = {key: each for key, each in self._suspects.items() if each is not suspect}
                what = f"{suspect.sign.what}; that was only a phase, and was over by step {step}"
                remedy = "nothing needs to change if that phase was meant"
                suspect.sign = dataclasses.replace(suspect.sign, severity="info", what=what, remedy=remedy)
                yield replace(self._finding(suspect), replaces=warning)

    def _is_ripe(self, suspect: _Suspect, is_over: bool) -> bool:
        sign, steps = suspect.sign, suspect.last - suspect.since + 1
        if sign.patient:
            patience = self._context.thresholds.patience
            return steps >= (min(patience, LEAST_STEPS_OF_A_SHORT_RUN) if is_over else patience)
        if suspect.looks >= LEAST_LOOKS and steps >= STEPS_FOR_THE_LEAST_LOOKS:
            return True
        return suspect.looks >= sign.looks or (is_over and (sign.is_momentary or suspect.looks >= sign.looks / 2))

    def _finding(self, suspect: _Suspect) -> Finding:
        sign = suspect.sign
        site = None if sign.site is None else self._context.sites.get(sign.site)
        fields = {name: getattr(sign, name) for name in _FIELDS_OF_A_FINDING}
        finding = make_finding(sign.rule, suspect.since, self.rank, site, **fields)
        return finding if sign.is_momentary else replace(finding, last_step=suspect.last, count=suspect.looks)
