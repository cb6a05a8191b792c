"""Faults in how the loop joins gradients to optimizers: stale-gradient, not-optimized and no-update."""

from collections.abc import Hashable, Iterator

from probe_lsp.analysis.phrases import number, plural
from probe_lsp.analysis.silent import program_text
from probe_lsp.analysis.silent.intent import left_out_on_purpose
from probe_lsp.analysis.silent.look import Context, Look, Trained
from probe_lsp.analysis.silent.signs import Rule, Sign, as_meant, names_of, sign_on, spoken, verb
from probe_lsp.trace.records import Updater

LEAST_STALE_STEPS = 3
LEAST_PASSES_WITHOUT_A_STEP = 8
# As a share of its peak, a learning rate this low has run out.
_SPENT_RATE = 1e-6


class StaleGradient(Rule):
    survives_a_fault = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._steps: dict[Hashable, list[int]] = {}

    def look(self, look: Look) -> Iterator[Sign]:
        for index, updater in enumerate(look.updaters):
            own = [each for each in look.trained if each.weight.updater == index and each.stats.applied > 0]
            steps = self._steps.setdefault(updater.built, [])
            if stale := [each for each in own if each.stats.stale]:
                steps[LEAST_STALE_STEPS - 1 :] = [look.step]
                which = "the gradients" if len(stale) == len(own) else f"the gradient of {names_of(stale)}"
                sign = sign_on(
                    "stale-gradient",
                    updater,
                    f"{updater.name} applies earlier steps' gradients again: nothing cleared {which} "
                    "between its last step and this step's backward pass",
                    "call this optimizer's zero_grad() before each step's first backward pass",
                    at_step=True,
                )
                sign.since, sign.is_structural = steps[0], True
                sign.looks = 1 if len(steps) == LEAST_STALE_STEPS else 4 * LEAST_STALE_STEPS
                yield sign


class NotOptimized(Rule):
    survives_a_fault = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._frozen: set[Hashable] = set()
        # Those that became trainable in a model that was training already.
        self._thawed: set[Hashable] = set()
        self._left_out: dict[Hashable, Trained] = {}

    def look(self, look: Look) -> list[Sign] | None:
        if not look.trained:
            return None
        self.served.update(each.key for each in look.trained if each.has_moved)
        outside = (each for each in look.trained if each.weight.updater is None and each.key not in self.served)
        self._left_out = {each.key: each for each in outside if each.stats.gradient > 0 or each.key in self._left_out}
        known = {each.weight.slot[0] for each in look.trained if each.weight.slot and not each.is_new}
        newcomers = (each for each in look.trained if each.is_new and each.weight.updater is None)
        self._thawed = self._thawed & self._left_out.keys() | {
            each.key for each in newcomers if each.weight.slot and each.weight.slot[0] in known
        }
        updaters = [each for each in look.updaters if each.stepped is not None]
        if not updaters:
            return []
        left_out = list(self._left_out.values())
        if not any(map(is_orphan, look.trained)):
            self._frozen |= {each.key for each in left_out_on_purpose(look, self.context, left_out)} - self._thawed
            if left_out and program_text.adds_parameter_groups(self.context):
                self._frozen.update(each.key for each in left_out if each.weight.slot)
        if forgotten := [each for each in left_out if not (each.key in self._frozen or look.is_set_aside(each.weight))]:
            return [self._sign(look, forgotten, updaters[0])]
        signs = [self._sign(look, left_out, updaters[0])] if left_out else []
        for sign in signs:
            sign.severity, sign.key = "info", "set aside"
        return signs

    def _sign(self, look: Look, weights: list[Trained], updater: Updater) -> Sign:
        first, mistaken = weights[0], holder_of_another_model(look)
        updater = updater if mistaken is None else look.updaters[mistaken]
        what = f"{names_of(weights)} {verb(weights, 'gets', 'get')} gradients, but no optimizer holds "
        what += verb(weights, "it", "them")
        remedy = f"pass {verb(weights, 'it', 'them')} to the optimizer; {as_meant(weights)}"
        sign = sign_on("not-optimized", updater, what, remedy)
        sign.module, sign.patient, sign.is_structural, sign.key = first.weight.module or None, True, True, None
        sign.waiting, made = weights, first.weight.site
        if made is None and first.node is not None:
            made = look.layout.nodes[first.node].site
        orphans = [each for each in look.trained if is_orphan(each)]
        is_used_in_a_module = first.node is not None and bool(look.layout.nodes[first.node].module)
        is_unregistered = first.weight.slot is None and is_used_in_a_module
        if is_unregistered:
            sign.what += ": model.parameters() does not list what a plain list, dict or tensor holds, or forward builds"
            sign.remedy = "build it in __init__, as an nn.Parameter or in an nn.ModuleList or nn.ModuleDict"
        elif orphans:
            sign.what += f": {updater.name} holds {plural(len(orphans), 'tensor')} that the model no longer uses"
            sign.remedy = "build the optimizer after the model's last change, copy or conversion"
        elif mistaken is not None:
            sign.what += f": {updater.name} holds those of a model like it, which get none"
            sign.remedy = "build the optimizer from the parameters of the model that is trained"
        elif first.key in self._thawed:
            sign.what += f": {verb(weights, 'it', 'they')} became trainable after {updater.name} was built"
            sign.remedy = "call the optimizer's add_param_group(), or build it again"
        is_layers_fault = is_unregistered or (orphans and len(orphans) < len(look.trained) / 2)
        if is_layers_fault and made is not None:
            sign.site, sign.related = made, self.context.related(sign.site, "the optimizer is built here")
        else:
            sign.related = self.context.related(made, f"{spoken(first.weight.name)} is made here")
        return sign


def holder_of_another_model(look: Look) -> int | None:
    """An optimizer whose weights get no gradient, while their likes, which no optimizer holds, do."""
    left_out = _build([each for each in look.trained if each.weight.updater is None and each.stats.gradient > 0])
    for index in range(len(look.updaters)) if left_out else ():
        own = [each for each in look.trained if each.weight.updater == index]
        if _build(own) == left_out and not any(each.stats.gradient >= 0 for each in own):
            return index
    return None


def _build(weights: list[Trained]) -> list[tuple[str, tuple[int, ...]]]:
    """What models that are alike have in common, whatever their paths begin with."""
    return sorted((each.weight.name.rpartition(".")[2], each.weight.shape) for each in weights)


def is_orphan(each: Trained) -> bool:
    """An optimizer holds it, but no model does, and no call used it."""
    is_unused = each.node is None and not each.stats.gradient >= 0
    return is_unused and each.weight.updater is not None and each.weight.slot is None


class NoUpdate(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._peak_rates: dict[Hashable, float] = {}

    def look(self, look: Look) -> list[Sign] | None:
        if not look.trained:
            return None
        self.served.update(each.key for each in look.trained if each.has_moved and each.stats.applied != 0)
        signs = []
        for index, updater in enumerate(look.updaters):
            own = [each for each in look.trained if each.weight.updater == index and each.stats.gradient > 0]
            if own and (sign := self._sign(look, updater, own)):
                sign.patient = look.passes < LEAST_PASSES_WITHOUT_A_STEP or any(
                    each.stepped is not None for each in look.updaters
                )
                signs.append(sign)
        return signs

    def _sign(self, look: Look, updater: Updater, own: list[Trained]) -> Sign | None:
        rate = max((each.stats.rate for each in own if each.stats.rate >= 0), default=None)
        peak = self._peak_rates[updater.built] = max(rate or 0.0, self._peak_rates.get(updater.built, 0.0))
        if peak and rate is not None and rate < peak * _SPENT_RATE:
            what = f"{updater.name}'s learning rate fell from {number(peak)} to {number(rate)}, and stays there"
            remedy = "check the schedule's length, and whether its step() belongs to the epoch and not the batch"
            return sign_on("no-update", updater, what, remedy)
        still = [each for each in own if each.key not in self.served]
        if updater.stepped is None and len(stalled := still) == len(own):
            what = f"{names_of(own)} {verb(own, 'gets', 'get')} gradients, but {updater.name}.step() is never called"
            sign = sign_on("no-update", updater, what, "call its step() after the backward pass")
            steps = [each.stepped for each in look.updaters if each.stepped is not None]
            if steps and program_text.has_a_later_step(self.context, steps):
                sign.severity = "info"
        elif stalled := [each for each in still if each.stats.applied == 0]:
            # One pass may have been another optimizer's, and this one's own may have left it nothing.
            if look.passes > 1 and len(stalled) < len(own):
                return None
            what = f"the gradient of {names_of(stalled)} is cleared between the backward pass and {updater.name}.step()"
            sign = sign_on("no-update", updater, what, "call zero_grad() before backward() or after step()", True)
        elif stalled := [each for each in still if each.stats.rate == 0]:
            what = f"{names_of(stalled)} {verb(stalled, 'does', 'do')} not move: the learning rate stays at 0"
            sign = sign_on("no-update", updater, what, "check the rate, and that its scheduler's step() is called")
        else:
            return None
        # Either is also a way to freeze a part of a model.
        if updater.stepped is not None and len(stalled) < len(own):
            sign.severity = "info"
        sign.is_structural, sign.waiting = True, stalled
        return sign
