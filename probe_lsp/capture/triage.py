"""Deciding what a bad measurement means: a new fault, the consequence of an old one, or nothing."""

import math

from torch import Tensor

from probe_lsp.analysis import operators
from probe_lsp.analysis.evidence import Fault, Symptom
from probe_lsp.analysis.origin import Birth
from probe_lsp.capture.baseline import Baseline
from probe_lsp.capture.blame import Standing
from probe_lsp.capture.checks import ForwardCheck, operand_of
from probe_lsp.capture.clock import Clock
from probe_lsp.capture.investigator import Investigator, Verdict
from probe_lsp.capture.loss_scaling import ScalerWatch
from probe_lsp.capture.models import Models
from probe_lsp.capture.ranks import Ranks
from probe_lsp.capture.recorder import rank_and_world_size
from probe_lsp.capture.replay import Request
from probe_lsp.capture.sites import Place, Sites
from probe_lsp.capture.tape import Call, Use, ancestors, sources_of
from probe_lsp.capture.unit_checks import WithLocalGradients
from probe_lsp.capture.update_triage import UpdateTriage

_INTENDED = (Birth.MASK, Birth.CONSTANT_NAN)


class Triage:
    def __init__(
        self, investigator: Investigator, models: Models, sites: Sites, baseline: Baseline, clock: Clock
    ) -> None:
        self._investigator, self._models, self._sites, self._baseline = investigator, models, sites, baseline
        self.updates = UpdateTriage(investigator, models, sites, baseline, clock)
        # A bad scalar that the program read before any backward pass, and the calls that made it.
        self._suspect: tuple[Verdict, set[int]] | None = None
        self._step_of_bad_output = -math.inf

    @property
    def has_suspect(self) -> bool:
        return self._suspect is not None

    @property
    def ranks(self) -> Ranks | None:
        return self._investigator.ranks

    def bad_loss(self, check: ForwardCheck, loss: Use) -> bool:
        suspect, self._suspect = self._suspect, None
        if self.updates.blames_weights(check.parameters, check.step):
            return True
        if (
            suspect
            and suspect[0].fault.sink is not None
            and not suspect[1].isdisjoint(call.order for call in check.calls)
        ):
            verdict = suspect[0]
        else:
            fault = self._fault("loss", check, loss.value())
            verdict = self._investigator.examine(fault, self._request(check, targets=[loss]), loss.value())
        # A gradient penalty brings a scaler's routine overflows into the loss.
        found = verdict.explanation
        is_scalers = check.is_scaled and found and found.finding.phase == "backward"
        return self._settle(verdict, check, bool(is_scalers and found and found.is_overflow))

    def bad_gradients(self, check: ForwardCheck, parameters: list[Tensor], scaler: ScalerWatch | None) -> bool:
        """Return whether it is a fault; under a scaler it may be only an overflow that the scaler deals with."""
        if self.updates.blames_weights(check.parameters, check.step):
            return True
        fault = self._fault("gradient", check, parameters[0].grad, self._models.name_of(parameters[0]))
        fault.others = len(parameters) - 1
        request = self._request(check)
        request.seeds, request.loss_scale = check.seeds, check.loss_scale
        if scaler and scaler.first_step_of_streak is not None:
            fault.step = scaler.first_step_of_streak
        known = None
        if isinstance(check.norms, WithLocalGradients) and all(map(check.norms.covers, parameters)):
            unit = check.norms.first_bad_unit()
            known, fault.module = Standing.RECEIVED if unit is None else Standing.SEEN_HERE, unit or fault.module
        verdict = self._investigator.examine(fault, request, known=known)
        is_overflow = verdict.explanation and (fault.sink is None or verdict.explanation.is_overflow)
        return self._settle(verdict, check, bool(scaler and is_overflow))

    def _settle(self, verdict: Verdict, check: ForwardCheck, is_scaled_overflow: bool) -> bool:
        """Return whether a bad pass is a fault, and not an overflow that the scaler answers by itself."""
        if is_scaled_overflow and not ScalerWatch.has_collapsed(check.loss_scale):
            self._investigator.dismiss(verdict)
            return False
        return self._publish(verdict, check, reaches_weights=True) is not None

    def bad_buffers(self, check: ForwardCheck) -> bool:
        spoiled = self._spoiled_buffers(check)
        if not spoiled:
            return False
        name, buffer = next(iter(spoiled.items()))
        fault = self._fault("buffer", check, buffer, name)
        fault.others, fault.module = len(spoiled) - 1, name.rpartition(".")[0] or fault.module
        request = self._request(check)
        request.victims = lambda: [each for key, each in _named_buffers(check).items() if key in spoiled]
        verdict = self._investigator.examine(fault, request)
        birth = verdict.explanation and verdict.explanation.birth
        # A cache of masks, or a best-so-far that was reset to -inf.
        if birth in _INTENDED or (birth is None and fault.tensor and not fault.tensor.stats.nan):
            self._investigator.dismiss(verdict)
            self._baseline.blamed_buffers |= dict.fromkeys(spoiled, "")
            return False
        return self._publish(verdict, check, reaches_weights=False) is not None

    def bad_output(self, check: ForwardCheck, output: Use, is_nan: bool) -> bool:
        call = check.calls[-1]
        if self.updates.blames_weights(call.root.parameters() if call.root else [], check.step):
            return True
        fault = self._fault("output", check, output.value())
        fault.name = "nan" if is_nan else "inf"
        if self._investigator.was_dismissed(fault):
            return False
        verdict = self._investigator.examine(fault, self._request(check, targets=[output]), output.value())
        birth = verdict.explanation and verdict.explanation.birth
        is_model = bool(call.root and call.root.parameter_names) or call.is_outermost_function
        if verdict.explanation and (
            birth in _INTENDED or (birth is None and not is_nan) or (birth is Birth.DATA and not is_model)
        ):
            self._investigator.dismiss(verdict)
            return False
        self._step_of_bad_output = check.step
        return self._publish(verdict, check, reaches_weights=False) is not None

    def bad_scalar(self, value: Use, step: int, place: Place, is_loss: bool) -> bool:
        """A value that came from a model and is read, or summed up, by the program."""
        is_ahead = value.requires_grad
        calls = ancestors(sources_of([value]), lambda use: all(call.floating for call in sources_of([use])))
        roots = [call.root for call in calls if call.root and call.root.parameter_names]
        # It is a metric if its pass has had its backward, or has a gradient that this value lacks.
        has_had_backward = any(call.was_checked or call.ran_backward for call in calls)
        if has_had_backward or (not is_ahead and any(call.differentiable for call in calls)):
            return False
        if not roots and (not is_ahead or self._models.parameters()):
            return False
        if self._suspect or self.updates.blames_weights([each for root in roots for each in root.parameters()], step):
            return True
        fault = Fault("loss" if is_loss or is_ahead else "output", step, rank_and_world_size()[0], name="read")
        fault.site, tensor = self._sites.site(place), value.value()
        fault.tensor = None if tensor is None else operand_of(tensor)
        if self._investigator.was_dismissed(fault):
            return False
        verdict = self._investigator.examine(fault, Request([value], backward_is_ahead=is_ahead), tensor)
        if (
            verdict.explanation
            and (fault.sink is None or _is_harmless_readout(verdict))
            and not (is_ahead and fault.sink is None)
        ):
            self._investigator.dismiss(verdict)
            return False
        if is_ahead:
            self._suspect = (verdict, {call.order for call in calls})
            return False
        return self._investigator.publish(verdict) is not None

    def settle_suspect(self, sound_pass: ForwardCheck | None = None) -> None:
        """The scalar was only logged if its forward pass gave a sound loss; otherwise it was a dropped loss."""
        if self._suspect:
            (verdict, orders), self._suspect = self._suspect, None
            if sound_pass and not orders.isdisjoint(call.order for call in sound_pass.calls):
                self._investigator.dismiss(verdict)
            else:
                self._investigator.publish(verdict)

    def crash(self, error: BaseException, step: int, place: Place, request: Request) -> None:
        """The program is dying of an error that speaks of NaN, such as a distribution's check of its arguments."""
        # In inference, the step of a call whose output has been reported is over before the output is used.
        if step == self._step_of_bad_output + 1 or self.updates.blames_weights(self._models.parameters(), step):
            return
        fault = Fault("crash", step, rank_and_world_size()[0], name=type(error).__name__, site=self._sites.site(place))
        verdict = self._investigator.examine(fault, request)
        if verdict.explanation and verdict.explanation.birth not in (None, Birth.MASK):
            self._investigator.publish(verdict)

    def _fault(self, symptom: Symptom, check: ForwardCheck, tensor: Tensor | None, name: str | None = None) -> Fault:
        calls = [call for call in check.calls if call.root and call.root.parameter_names] or check.calls
        # Without a replay, the best guess is the last model that was called; a bad gradient shows in `backward`.
        call = calls[-1] if calls else check.enclosing
        if symptom == "loss" and check.calls and not check.enclosing and not self.ranks:
            call = _first_call_seen_bad(check.calls)
        site = self._sites.site(call.place if call else check.place)
        operand = None if tensor is None else operand_of(tensor)
        operand = operand if operand and operand.stats.nonfinite else None
        module = call.root.name if call and call.root else None
        if symptom in ("loss", "output") and self.ranks:
            module = self.ranks.units.first_bad_output() or module
        return Fault(symptom, check.step, rank_and_world_size()[0], operand, name, site=site, module=module)

    def _request(self, check: ForwardCheck, targets: list[Use] | None = None) -> Request:
        spoiled = list(self._spoiled_buffers(check).values())
        if check.enclosing:
            return Request(calls=[check.enclosing], spoiled=spoiled)
        return Request(check.targets if targets is None else targets, check.calls, spoiled=spoiled)

    def _spoiled_buffers(self, check: ForwardCheck) -> dict[str, Tensor]:
        buffers = {
            name: each for name, each in _named_buffers(check).items() if name not in self._baseline.blamed_buffers
        }
        bad = set(map(id, self._baseline.gone_bad(list(buffers.values()))))
        return {name: each for name, each in buffers.items() if each is not None and id(each) in bad}

    def _publish(self, verdict: Verdict, check: ForwardCheck, reaches_weights: bool) -> str | None:
        if finding := self._finding_that_left_it(verdict, check.step):
            self._investigator.attribute(verdict, finding)
        else:
            finding = self._investigator.publish(verdict)
        self._baseline.blamed_buffers |= dict.fromkeys(self._spoiled_buffers(check), finding or "")
        if reaches_weights:
            self._baseline.note_cause(finding, check.step)
        return finding

    def _finding_that_left_it(self, verdict: Verdict, step: int) -> str | None:
        """Values that no call of this step made were waiting in the program's state, perhaps from an earlier fault."""
        fault, outcome, baseline = verdict.fault, verdict.outcome, self._baseline
        if verdict.explanation is None or outcome is None:
            return None
        origin = verdict.explanation.origin
        # A replay starts without the gradients that the program has not cleared, and so finds no origin.
        match fault.symptom if origin is None else fault.events[origin].kind:
            case "gradient" if step <= baseline.cause_step + 1:
                return baseline.cause
            case "buffer" if origin is not None:
                return baseline.blamed_buffers.get(fault.events[origin].op)
            case "parameter" if origin is not None:
                if outcome.has_borrowed_weights:
                    return baseline.last_cause
                # Another model's weights, as when a spoiled generator feeds its critic.
                return self.updates.finding_behind([outcome.stored_tensors.get(origin)])
        return None


def _first_call_seen_bad(calls: list[Call]) -> Call:
    """Of those whose outputs are still there, or else the one that made the loss. -Inf may be a mask."""
    values = {use.value: use.value.call for call in calls for use in call.uses if use.requires_grad and use.value.call}
    for value, maker in sorted(values.items(), key=lambda pair: pair[1].order):
        if (tensor := value()) is not None and ((stats := operand_of(tensor).stats).nan or stats.posinf):
            return maker
    return calls[-1]


def _named_buffers(check: ForwardCheck) -> dict[str, Tensor | None]:
    return {name: each for root in check.roots for name, each in zip(root.buffer_names, root.buffers(), strict=True)}


def _is_harmless_readout(verdict: Verdict) -> bool:
    """A sentinel, the score of an impossible choice, or the perplexity of a model that has yet to learn."""
    assert verdict.explanation and verdict.explanation.origin is not None
    origin = verdict.fault.events[verdict.explanation.origin]
    is_perplexity = operators.canonical(origin.op) == "exp" and math.prod(origin.output.shape) == 1
    is_log_probability = verdict.explanation.birth is Birth.LOG_OF_ZERO and verdict.fault.symptom == "output"
    is_log_probability = is_log_probability and not (verdict.fault.tensor and verdict.fault.tensor.stats.nan)
    return verdict.explanation.birth in _INTENDED or is_perplexity or is_log_probability
