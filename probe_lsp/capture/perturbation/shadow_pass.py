"""Carrying a float64 shadow of every tensor through a step."""

import math
from typing import Any

import torch
from torch import Tensor

from probe_lsp.analysis.precision_trail import Link, Suspect, suspect_at, tolerance
from probe_lsp.capture.perturbation.exhibit import Chain
from probe_lsp.capture.perturbation.measuring import error_of, sample, sampled_error, typical_error
from probe_lsp.capture.perturbation.operation import Operation, is_plain
from probe_lsp.capture.perturbation.results import Results
from probe_lsp.capture.perturbation.shadows import Shadow, Shadows
from probe_lsp.capture.perturbation.side_run import Pass, Scope, Where
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.error_metrics import significant_bits
from probe_lsp.numerics.flat import dtype_name, is_inexact

_JOINS = ("copy", "cat", "stack")
LEAST_SHARE_OF_WRONG_INTEGERS = 0.01


class ShadowPass(Pass):
    def __init__(self, scope: Scope, *tracker_arguments: Any) -> None:
        super().__init__(scope, *tracker_arguments)
        self.shadows = Shadows(scope.memory)
        self._fence.on_exit(self.shadows.clear)

    def visit(self, operation: Operation, where: Where) -> Any:
        result, outputs, values = self._with_shadow(operation, where)
        main = len(operation.main_outputs(result))
        shadowed = [shadow for each in operation.floats if (shadow := self.shadows.get(each))]
        links = [each.link for each in shadowed if each.link]
        parent = max(links, key=lambda link: (link.has_overflowed, link.error), default=None)
        for position, output in enumerate(outputs):
            wide = values[position] if values and position < len(values) else None
            if wide is None or not is_inexact(output) or wide.shape != output.shape or not is_plain(output):
                if operation.writes_to(output):
                    self.shadows.forget(output)
            elif output.numel() and (operation.writes_to(output) or not operation.shares_memory_with(output)):
                shadow = self.shadows.keep(output, wide)
                if position < main:
                    self._link(operation, where, output, shadow, parent, is_first_rounding=not shadowed)
        return result

    def _with_shadow(self, operation: Operation, where: Where) -> tuple[Any, list[Tensor], list[Tensor] | None]:
        """The real result, its outputs, and their shadows' values."""
        shadows = self.shadows
        has_shadow = any(map(shadows.get, operation.floats))
        is_wanted = operation.can_be_repeated and (has_shadow or _may_round(operation))
        is_wanted = is_wanted and (not self.scope.modules or where.module in self.chosen_modules or has_shadow)
        wide = None
        # What a call overwrites must be widened before it runs.
        if is_wanted and operation.written and shadows.has_room_for(operation, operation.written):
            self._drop_stale(operation.written)
            wide = shadows.widened(operation)
        self.before_call(operation)
        result = operation.run(self.invoke)
        outputs = operation.outputs(result)
        if not is_wanted or not any(is_inexact(each) and is_plain(each) for each in outputs):
            return result, outputs, None
        if wide is None and (operation.written or not shadows.has_room_for(operation, list(filter(is_plain, outputs)))):
            self.skipped += 1
            return result, outputs, None
        values = None if operation.is_random else (wide or shadows.widened(operation)).again()
        if values is None and has_shadow and not operation.written:
            # A kernel without float64, or with random numbers of its own, still passes on the error that it is given.
            rounded = operation.changed(lambda each: shadows.wide(each).to(each.dtype) if shadows.get(each) else each)
            values = rounded.again()
        return result, outputs, values

    def _link(
        self,
        operation: Operation,
        where: Where,
        output: Tensor,
        shadow: Shadow,
        parent: Link | None,
        is_first_rounding: bool,
    ) -> None:
        wide = shadow.view(output)
        self.after_call(operation, output, wide)
        real, exact = (output, wide) if operation.traits.is_custom else (sample(output), sample(wide, output))
        error = error_of(real, exact)
        has_overflowed = False
        if not math.isfinite(abs(complex((exact - real.to(exact.dtype)).sum()))):
            # -Inf is more likely a mask.
            has_overflowed = not output.is_complex() and bool((real.double().isposinf() & exact.isfinite()).any())
            # A NaN is another rule's to report, and one in the shadow alone must not blind the rest of the pass.
            own = output.to(wide.dtype)
            wide.copy_(wide.where(wide.isfinite() & ~own.isnan(), own))
        if not error and not has_overflowed and is_first_rounding and torch.equal(output.to(wide.dtype), wide):
            self.shadows.forget(output)
            return
        bits = significant_bits(output.dtype)
        link = Link(
            self.number,
            where.site,
            where.module,
            operation.traits.name,
            where.phase,
            dtype_name(output),
            bits,
            error,
            parent,
            operation.traits.only_moves,
            len(operation.floats) == 1,
            _narrows(operation, bits),
            has_overflowed,
            _compares(operation),
            _is_even(operation),
        )
        if link.gain > 4:
            read = [each for each in operation.floats if not operation.writes_to(each)]
            if self._drop_stale(read):
                self.shadows.forget(output)
                return
            link.hidden_error = self._drift_of(read, link)
        shadow.link, shadow.written = link, _region(output)
        self.linked(link, operation, where)

    def _drift_of(self, inputs: list[Tensor], link: Link) -> float:
        """A language model's few massive activations make its norms look far more exact than half precision is."""
        bits = min(each.bits for each in link.path())
        errors = (typical_error(each, shadow.view(each)) for each in inputs if (shadow := self.shadows.get(each)))
        return max((each for each in errors if each < tolerance(bits)), default=0.0) if bits <= 11 else 0.0

    def _drop_stale(self, tensors: list[Tensor]) -> bool:
        """NumPy, or a kernel that no mode sees, may have written to a tensor since its shadow was made."""
        stale = [
            each
            for each in tensors
            if (shadow := self.shadows.get(each))
            and shadow.link
            and _may_be_written_unseen(each, shadow)
            and sampled_error(each, shadow.view(each)) > 4 * shadow.link.error + 2.0 ** (4 - shadow.link.bits)
        ]
        for each in stale:
            self.shadows.forget(each)
        return bool(stale)

    def inherit(self, tensor: Tensor, twin: Tensor) -> None:
        with internals.unobserved():
            shadow = self.shadows.get(twin)
            if shadow and is_plain(tensor) and _region(tensor) == _region(twin) and torch.equal(tensor, twin):
                self.shadows.forget(tensor)
                if 0 not in tensor.stride():
                    self.shadows.keep(tensor, shadow.view(twin).clone()).link = shadow.link

    def before_call(self, operation: Operation) -> None:
        pass

    def after_call(self, operation: Operation, output: Tensor, wide: Tensor) -> None:
        """It may change `wide`, the output's shadow."""

    def linked(self, link: Link, operation: Operation, where: Where) -> None:
        pass


class Survey(ShadowPass):
    """The first pass over a step: every call's error, every module's, and the suspects."""

    def __init__(self, scope: Scope, *tracker_arguments: Any) -> None:
        super().__init__(scope, *tracker_arguments)
        self.results = Results()
        self.suspects: list[Suspect] = []
        # Where whole numbers come back from a float dtype: the call that rounded them, and the share that is wrong.
        self.wrong_integers: dict[int, tuple[Link, float, Chain]] = {}

    def visit(self, operation: Operation, where: Where) -> Any:
        result = super().visit(operation, where)
        is_cast = operation.traits.raw_name == "_to_copy" and not (is_inexact(result) or result.dtype is torch.bool)
        if is_cast and (shadow := self.shadows.get(given := operation.args[0])) and shadow.link and given.numel():
            exact = sample(shadow.view(given), given)
            wrong = float((exact != sample(given)).double().mean())
            if wrong >= LEAST_SHARE_OF_WRONG_INTEGERS and torch.equal(exact, exact.round()):
                first = next((each for each in shadow.link.path() if each.error), None)
                # Integers that a program has computed from rounded values are not meant to be exact.
                if first and first.narrows and not first.input_error and self.is_chosen(where, operation):
                    self.wrong_integers.setdefault(where.site, (first, wrong, _rounding_of(exact, given.dtype)))
        return result

    def linked(self, link: Link, operation: Operation, where: Where) -> None:
        if self.is_chosen(where, operation):
            self.results.add(where, link.dtype, link.bits, link.error, link.input_error)
            if suspect := suspect_at(link):
                self.suspects.append(suspect)

    def module_returned(self, path: str, outputs: list[Tensor]) -> None:
        if not self.scope.modules or path in self.chosen_modules:
            self.results.add_module(path, max(map(self._error, outputs), default=0.0))

    def _error(self, tensor: Tensor) -> float:
        shadow = self.shadows.get(tensor)
        if shadow and shadow.link and shadow.written[-1:] == (tensor.numel(),):
            return shadow.link.error
        return sampled_error(tensor, shadow.view(tensor)) if shadow else 0.0


def _rounding_of(whole_numbers: Tensor, dtype: torch.dtype) -> Chain:
    cast, chain = Operation(torch.ops.aten._to_copy.default, (whole_numbers.long(),), {"dtype": dtype}), Chain()
    chain.begin(cast)
    chain.end(cast.run())
    return chain


def _region(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.numel()


def _may_be_written_unseen(tensor: Tensor, shadow: Shadow) -> bool:
    """Only where the link speaks of all that is being read can a larger error not be the call's own."""
    return shadow.written[-1:] == (tensor.numel(),) == (len(shadow.flat) // (1 + tensor.is_complex()),)


def _may_round(operation: Operation) -> bool:
    name = operation.traits.name
    mixes_dtypes = name in _JOINS and len({each.dtype for each in operation.tensors}) > 1
    return name == "to" or mixes_dtypes or not operation.traits.only_moves


def _narrows(operation: Operation, bits: int) -> bool:
    if not operation.tensors:
        return True
    is_cast = operation.traits.name in ("to", *_JOINS) or not operation.floats
    return is_cast and any(significant_bits(each.dtype) > bits for each in operation.tensors)


def _compares(operation: Operation) -> bool:
    pair = operation.floats
    return len(pair) == 2 and pair[0].shape == pair[1].shape and any(each.requires_grad for each in pair)


def _is_even(operation: Operation) -> bool:
    is_square = operation.traits.name == "mul" and operation.args[0] is operation.args[1]
    return is_square or operation.traits.name in ("pow", "abs", "norm")
