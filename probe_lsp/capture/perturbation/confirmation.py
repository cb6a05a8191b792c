"""Experiments on a suspect: its error alone in an otherwise exact step, and what is left without its causes."""

import functools
import math
import statistics
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from probe_lsp.analysis.precision_trail import Link, Suspect
from probe_lsp.analysis.precision_verdict import Effects, Inspection
from probe_lsp.capture.perturbation.exhibit import Chain, operands_of
from probe_lsp.capture.perturbation.measuring import error_of, sample
from probe_lsp.capture.perturbation.operation import Operation
from probe_lsp.capture.perturbation.shadow_pass import ShadowPass
from probe_lsp.capture.perturbation.shadows import exactly_widened
from probe_lsp.capture.perturbation.side_run import Scope, SideRun, Where
from probe_lsp.capture.perturbation.variants import Noise, largest_error, sensitivity_of
from probe_lsp.numerics.error_metrics import significant_bits

MOST_SAMPLED_OUTPUTS = 256
# A gradient this far below the others' is zero but for rounding, as that of a bias before a normalisation is.
NEGLIGIBLE_GRADIENT = 1e-4
FEWEST_ELEMENTS = 4
# A cause is one if the error falls to this share without it. Independent errors add as squares.
LEFT_WITHOUT_A_CAUSE = 0.8
SPOILED_ELEMENT = 1 / 32

# From a call, its output, the shadow of that, and which elements are far off.
Pardon = Callable[[Link, Tensor, Tensor, Tensor], Tensor | None]


class _Injection(ShadowPass):
    """At the given calls the shadow takes on the real error or, as a control, that of rounding to `bits`."""

    def __init__(
        self, links: Collection[Link], bits: int | None, modules: Collection[str], scope: Scope, *arguments: Any
    ) -> None:
        super().__init__(scope, *arguments)
        self._numbers, self._bits, self._modules = {each.number for each in links}, bits, modules
        self._noise = Noise()
        self.outputs: dict[str, list[Tensor]] = {}
        self.targets: list[Tensor] = []
        self.gradients: dict[str, Tensor] = {}

    def after_call(self, operation: Operation, output: Tensor, wide: Tensor) -> None:
        if self.number in self._numbers:
            wide.copy_(output if self._bits is None else self._noise.added(wide, self._bits + 2))

    def module_returned(self, path: str, outputs: list[Tensor]) -> None:
        if path in self._modules and len(kept := self.outputs.setdefault(path, [])) < MOST_SAMPLED_OUTPUTS:
            kept += map(self._sample, outputs)

    def step_returned(self, targets: list[Tensor]) -> None:
        self.targets += map(self._sample, targets)

    def gradient_returned(self, name: str, gradient: Tensor) -> None:
        self.gradients[name] = self._sample(gradient)

    def _sample(self, tensor: Tensor) -> Tensor:
        shadow = self.shadows.get(tensor)
        return sample(shadow.view(tensor) if shadow else tensor, tensor).to("cpu", copy=True)


class _Inspector(ShadowPass):
    """Follows a suspect's path, and forgives there the errors of the elements that `pardon` picks."""

    def __init__(self, suspect: Suspect, pardon: Pardon, scope: Scope, *arguments: Any) -> None:
        super().__init__(scope, *arguments)
        self._suspect, self._pardon = suspect, pardon
        self._path = {each.number: each for each in (*suspect.path, suspect.worst)}
        self._before: Operation | None = None
        self.seen = Inspection()
        self.chain = Chain(self.shadows)
        # Each call that had such elements with a large error, and their share.
        self.pardoned: list[tuple[Link, float]] = []
        self.error_left = 0.0

    def before_call(self, operation: Operation) -> None:
        if self.number in self._path:
            self._before = operation.copied()
            self.seen.inputs[self.number] = operands_of(operation)
            self.chain.begin(operation)

    def after_call(self, operation: Operation, output: Tensor, wide: Tensor) -> None:
        link = self._path.get(self.number)
        if link and self._before:
            before, self._before = self._before, None
            self.chain.end(output)
            if link is self._suspect.magnifier and not operation.is_random:
                self._examine(before, output, wide)
            if link.narrows and operation.tensors and not output.is_complex():
                given, made = sample(wide, output), sample(output)
                self.seen.distinct[self.number] = (len(given.unique()), len(made.double().unique()))
            if not output.is_complex():
                self._forgive(link, output, wide)

    def linked(self, link: Link, operation: Operation, where: Where) -> None:
        if self.number == self._suspect.worst.number:
            self.error_left = max(self.error_left, link.error)

    def _examine(self, operation: Operation, output: Tensor, wide: Tensor) -> None:
        seen = self.seen
        seen.is_custom = operation.traits.is_custom
        first, second = operation.copied().again(), operation.copied().again()
        seen.rerun_error = max(largest_error(operation, first, each) for each in (second, [output]))
        exact = exactly_widened(operation).again()
        seen.own_error = largest_error(operation, first, exact)
        if exact and exact[0].shape == wide.shape and (size := _root_mean_square(wide)):
            # Its inputs may have left it nothing to compute, and an error of that is no part of the loss.
            seen.own_error *= min(1.0, _root_mean_square(exact[0]) / size)
        seen.sensitivity = sensitivity_of(operation, significant_bits(output.dtype))

    def _forgive(self, link: Link, output: Tensor, wide: Tensor) -> None:
        real = output.to(wide.dtype)
        is_spoiled = (real - wide).abs() > wide.abs() * SPOILED_ELEMENT
        if (picked := self._pardon(link, output, wide, is_spoiled)) is not None:
            if count := int((picked & is_spoiled).sum()):
                self.pardoned.append((link, count / wide.numel()))
            wide.copy_(real.where(picked, wide))


def _underflows(link: Link, output: Tensor, wide: Tensor, is_spoiled: Tensor) -> Tensor:
    return (wide != 0) & (wide.abs() < torch.finfo(output.dtype).tiny)


def _cancellations(before: Link, link: Link, output: Tensor, wide: Tensor, is_spoiled: Tensor) -> Tensor | None:
    return is_spoiled if link.number < before.number and link.op in ("add", "sub") else None


def _all_of(cast: Link, link: Link, output: Tensor, wide: Tensor, is_spoiled: Tensor) -> Tensor | None:
    return torch.ones_like(is_spoiled) if link.number == cast.number else None


class Experiments:
    """On the suspects of one step."""

    def __init__(self, run: SideRun, suspects: list[Suspect]) -> None:
        self._run = run
        self._modules = {link.module for suspect in suspects for link in suspect.spoiled if link.module}
        self._exact = self._inject((), None)

    def effects(self, suspect: Suspect) -> Effects:
        return self._compare(suspect, self._inject(suspect.spoiled, None))

    def control(self, suspect: Suspect) -> Effects:
        """A chaotic step makes much of any error, which is then no fault of the suspect's."""
        worst = {each.module: each for each in sorted(suspect.spoiled, key=lambda link: link.error)}
        return self._compare(suspect, self._inject(list(worst.values()), suspect.bits))

    def inspect(self, suspect: Suspect) -> tuple[Inspection, Chain]:
        inspector, magnifier = self._inspect(suspect, _underflows), suspect.magnifier
        seen, enough = inspector.seen, LEFT_WITHOUT_A_CAUSE * suspect.worst.error
        if inspector.pardoned and inspector.error_left <= enough / 2:
            most = max(lost for _, lost in inspector.pardoned)
            seen.underflow = next(each for each in inspector.pardoned if each[1] >= most / 2)
            return seen, inspector.chain
        earlier = [] if suspect.is_loop else magnifier.path()
        if casts := [each for each in earlier if each.narrows and each.error > 2 * each.input_error]:
            without = self._inspect(suspect, functools.partial(_all_of, casts[-1]))
            seen.cast = casts[-1] if without.error_left <= enough else None
        # A few rows may cancel unnoticed among larger ones, until a division or a logarithm brings them out.
        if magnifier.op not in ("add", "sub") and any(each.op in ("add", "sub") for each in earlier):
            without = self._inspect(suspect, functools.partial(_cancellations, magnifier))
            if without.pardoned and without.error_left <= enough / 2:
                seen.cancellation = without.pardoned[0][0]
        return seen, inspector.chain

    def _inject(self, links: Collection[Link], bits: int | None) -> _Injection:
        return self._run.run(functools.partial(_Injection, links, bits, self._modules), backward=True)

    def _inspect(self, suspect: Suspect, pardon: Pardon) -> _Inspector:
        return self._run.run(functools.partial(_Inspector, suspect, pardon), suspect.worst.phase == "backward")

    def _compare(self, suspect: Suspect, changed: _Injection) -> Effects:
        exact = self._exact
        paths = {link.module for link in suspect.spoiled if link.phase == "forward"} & exact.outputs.keys()
        modules = {path: _largest(changed.outputs.get(path, []), exact.outputs[path]) for path in sorted(paths)}
        path = max(modules, key=modules.__getitem__, default="")
        effects = Effects(modules.get(path, 0.0), path, _largest(changed.targets, exact.targets))
        sizes = {name: _root_mean_square(each) for name, each in exact.gradients.items() if name in changed.gradients}
        sizes = {name: size for name, size in sizes.items() if 0 < size < math.inf}
        if not sizes:
            return effects
        errors = {name: error_of(changed.gradients[name], exact.gradients[name]) for name in sizes}
        least = NEGLIGIBLE_GRADIENT * statistics.median_high(sizes.values())
        telling = [name for name in sizes if sizes[name] >= least]
        telling = [name for name in telling if exact.gradients[name].numel() >= FEWEST_ELEMENTS] or telling
        weight = max(telling, key=errors.__getitem__)
        overall = math.hypot(*(errors[name] * sizes[name] for name in sizes)) / math.hypot(*sizes.values())
        return effects._replace(gradient=errors[weight], weight=weight, all_gradients=overall)


def _largest(changed: list[Tensor], exact: list[Tensor]) -> float:
    pairs = zip(changed, exact, strict=False)
    return max((error_of(one, other) for one, other in pairs if one.shape == other.shape), default=0.0)


def _root_mean_square(tensor: Tensor) -> float:
    return float(tensor.abs().double().square().mean().sqrt())
