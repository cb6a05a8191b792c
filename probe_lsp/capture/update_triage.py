"""Deciding what bad weights, optimizer state or hand-changed gradients mean, and which update to blame."""

from types import MethodType

from torch import Tensor

from probe_lsp.analysis.evidence import Fault
from probe_lsp.analysis.origin import Birth
from probe_lsp.capture import optimizers
from probe_lsp.capture.baseline import Baseline
from probe_lsp.capture.checks import UpdateCheck, operand_of
from probe_lsp.capture.clock import Clock
from probe_lsp.capture.investigator import Investigator
from probe_lsp.capture.models import Models, parameters_of
from probe_lsp.capture.optimizer_exhibit import exhibit_of_step
from probe_lsp.capture.recorder import rank_and_world_size
from probe_lsp.capture.replay import Request
from probe_lsp.capture.sites import Place, Sites
from probe_lsp.capture.tape import Call

_UNSEEN = "probe did not see the call that wrote to it"


class UpdateTriage:
    def __init__(
        self, investigator: Investigator, models: Models, sites: Sites, baseline: Baseline, clock: Clock
    ) -> None:
        self._investigator, self._models, self._sites, self._baseline = investigator, models, sites, baseline
        self._clock = clock

    def bad_update(self, check: UpdateCheck, positions: list[int]) -> bool:
        """Return whether it is a fault."""
        positions = [each for each in positions if not self._baseline.was_born_bad(check.tensors[each])]
        bad = [check.tensors[position] for position in positions]
        if not bad or self._is_consequence(check.step):
            self._baseline.blame_weights(bad)
            return bool(bad)
        if finding := self._baseline.blame_for(bad):
            self._investigator.repeat(finding, check.step)
            return False
        write = check.writes[positions[0]] if check.writes else None
        fault = self._fault(bad, check.step, write.place if write else check.place)
        request = None
        if check.optimizer:
            request = self._describe_optimizer_step(fault, check, bad)
        elif write:
            request = self._describe_write(fault, write, bad)
        verdict = self._investigator.examine(fault, request)
        if write and verdict.explanation and self._is_meant(verdict.explanation.birth, bad[0], fault):
            for tensor in bad:
                self._baseline.excuse(tensor)
            return False
        exhibit = exhibit_of_step(check.optimizer, bad[0]) if check.optimizer and check.arguments is not None else None
        self._baseline.note_cause(self._investigator.publish(verdict, exhibit), check.step)
        self._baseline.blame_weights(bad)
        return True

    def blames_weights(self, parameters: list[Tensor | None], step: int) -> bool:
        """Whether some of these have gone bad in training, which then accounts for whatever they compute."""
        if finding := self._earlier_finding(parameters):
            self._investigator.repeat(finding, step)
        return bool(finding or self._blame_last_update(parameters))

    def finding_behind(self, parameters: list[Tensor | None]) -> str | None:
        return self._earlier_finding(parameters) or self._blame_last_update(parameters)

    def _earlier_finding(self, parameters: list[Tensor | None]) -> str | None:
        baseline = self._baseline
        # The bad part of a sharded weight may lie with another rank. A sound pass would have cleared the cause.
        is_sharded = baseline.cause and any(hasattr(each, "device_mesh") for each in parameters)
        if is_sharded or (baseline.cause and baseline.spoiled_weights(parameters)):
            return baseline.cause
        return baseline.blame_for(parameters)

    def _blame_last_update(self, parameters: list[Tensor | None]) -> str | None:
        if self._baseline.cause or not (bad := self._baseline.spoiled_weights(parameters)):
            return None
        fault = self._fault(bad, *self._clock.last_update)
        self._baseline.note_cause(self._investigator.publish(self._investigator.examine(fault, None)), fault.step)
        return self._baseline.cause

    def _is_consequence(self, step: int) -> bool:
        if self._baseline.cause:
            self._investigator.repeat(self._baseline.cause, step)
        return bool(self._baseline.cause)

    def _is_meant(self, birth: Birth | None, tensor: Tensor, fault: Fault) -> bool:
        """A forbidden transition set to -inf, or a new model that is still being initialised."""
        if birth in (Birth.MASK, Birth.UNINITIALISED):
            return True
        is_in_use = fault.symptom == "gradient" or self._baseline.has_met(tensor)
        return birth is None and not (
            is_in_use and fault.tensor and (fault.tensor.stats.nan or fault.tensor.stats.posinf)
        )

    def _fault(self, bad: list[Tensor], step: int, place: Place | None) -> Fault:
        name = self._models.name_of(bad[0])
        fault = Fault("weight", step, rank_and_world_size()[0], operand_of(bad[0]), name, len(bad) - 1)
        fault.site, fault.module = self._sites.site(place) if place else None, name.rpartition(".")[0] or None
        fault.obstacle = _UNSEEN
        return fault

    def _describe_write(self, fault: Fault, write: Call, bad: list[Tensor]) -> Request:
        owner = next((each for each in parameters_of(self._models.optimizers()) if each.grad is bad[0]), None)
        if owner is not None:
            fault.symptom, fault.name = "gradient", self._models.name_of(owner)
        if write.name in ("data", "grad") and write.uses:
            return Request(write.uses[:1], [write], spoiled=bad, phase="update")
        return Request(calls=[write], victims=lambda: bad[:1], spoiled=bad, phase="update")

    def _describe_optimizer_step(self, fault: Fault, check: UpdateCheck, bad: list[Tensor]) -> Request | None:
        optimizer = check.optimizer
        assert optimizer and check.place
        state = optimizers.state_of(optimizer)
        parameter, key = next(((owner, key) for owner, key, value in state if value is bad[0]), (bad[0], None))
        if key:
            fault.symptom, fault.name = "state", f"{key} of {self._models.name_of(parameter)}"
        fault.update = optimizers.describe_update(optimizer, parameter, has_its_gradient=check.arguments is not None)
        # In torch's own optimizers the user's line is the call of `step`, and the settings tell the reason.
        if check.arguments is None or type(optimizer).__module__.startswith("torch."):
            return None
        step = MethodType(getattr(type(optimizer).step, "__wrapped__", type(optimizer).step), optimizer)
        args, kwargs = check.arguments
        kwargs = {name: _without_effect(each) for name, each in kwargs.items()}
        call = Call(step, "step", check.place, [_without_effect(each) for each in args[1:]], kwargs, 0, 0)
        call.uses = []
        spoiled = [*bad, *self._baseline.gone_bad([value for _, _, value in state])]
        return Request(calls=[call], victims=lambda: bad[:1], spoiled=spoiled, phase="update")


def _without_effect(argument: object) -> object:
    """A closure has run, and its gradients are still there."""
    return (lambda: 0.0) if callable(argument) else argument
