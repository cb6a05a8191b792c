"""The named modes: each call is made once more, by itself, with one thing changed."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from probe_lsp.analysis.precision import Disagreement
from probe_lsp.analysis.precision_trail import LEAST_GAIN, tolerance
from probe_lsp.capture.perturbation import variants
from probe_lsp.capture.perturbation.exhibit import Chain, operands_of
from probe_lsp.capture.perturbation.layouts import layouts_of
from probe_lsp.capture.perturbation.measuring import sampled_error, some_rows, whole_error
from probe_lsp.capture.perturbation.operation import Operation, is_plain
from probe_lsp.capture.perturbation.results import Results
from probe_lsp.capture.perturbation.shadows import exactly_widened
from probe_lsp.capture.perturbation.side_run import Pass, Scope, Where
from probe_lsp.capture.perturbation.variants import largest_error
from probe_lsp.numerics.error_metrics import significant_bits
from probe_lsp.numerics.flat import dtype_name, is_inexact
from probe_lsp.trace.records import Severity

# The copies for one variant, in bytes for each element of the call: a wider dtype, or a layout with gaps.
_BYTES_PER_ELEMENT = 8
# Harmless in the call's own dtype, perhaps, but its input may have been rounded to a coarser one before.
GREAT_GAIN = 64


class CallPass(Pass):
    def __init__(self, modes: Sequence[str], scope: Scope, *tracker_arguments: Any) -> None:
        super().__init__(scope, *tracker_arguments)
        self.results = {mode: Results() for mode in modes}
        self.too_much_work = 0
        self.disagreements: dict[tuple[int, str, str], tuple[Disagreement, Severity, Chain]] = {}
        # Calls that make much of a rounding. Only the shadow can tell whether there is any, and whether it matters.
        self.sensitive: set[tuple[int, str]] = set()
        self._changes: dict[str, Callable[[Tensor], Tensor]] = {
            "add_noise": variants.Noise().added,
            "bit_noise": variants.with_last_bit_flipped,
            "change_value": variants.with_ends_swapped,
        }

    def visit(self, operation: Operation, where: Where) -> Any:
        traits = operation.traits
        computes = not traits.only_moves or traits.name in ("cat", "stack")
        is_wanted = operation.floats and operation.can_be_repeated and computes
        if not (is_wanted and self.is_chosen(where, operation)):
            return operation.run(self.invoke)
        elements = sum(each.numel() for each in operation.floats)
        before = operation.copied() if operation.written and self._has_room(elements) else operation
        result = operation.run(self.invoke)
        outputs = operation.outputs(result)
        first = next((each for each in outputs if is_inexact(each) and is_plain(each) and each.numel()), None)
        if first is None:
            return result
        if not self._has_room(elements + sum(each.numel() for each in outputs)):
            self.skipped += 1
            return result
        before.repeat_randomness_of(operation)
        for mode in self.results:
            if mode in self._changes:
                self._change_inputs(mode, before, outputs, first, where)
            elif mode == "layout" and not operation.is_random:
                self._change_layout(before, outputs, first, where)
            elif mode == "no_change" or not operation.is_random:
                self._change_kernel(mode, before, outputs, first, where)
        return result

    def _has_room(self, elements: int) -> bool:
        return _BYTES_PER_ELEMENT * elements <= self.scope.memory

    def _change_inputs(
        self, mode: str, operation: Operation, outputs: list[Tensor], first: Tensor, where: Where
    ) -> None:
        if mode != "change_value":
            operation, outputs = some_rows(operation, outputs)
        candidates = [each for each in operation.floats if variants.can_take_noise(each)]
        chosen = [each for each in candidates if not self.is_weight(each)] or candidates[:1]
        changed = {id(each): self._changes[mode](each) for each in chosen}
        if not chosen:
            return
        # A swap touches too few elements for a sample to meet them.
        measure = whole_error if mode == "change_value" else sampled_error
        bits = min(significant_bits(each.dtype) for each in (*chosen, first))
        given = {"add_noise": 4.5 * 2.0**-bits, "bit_noise": 1.5 * 2.0**-bits}.get(mode)
        if given is None:
            given = max(variants.swapped_share(each, changed[id(each)]) for each in chosen)
        if (others := operation.changed(lambda each: changed.get(id(each), each)).again()) is None:
            return
        error = largest_error(operation, others, outputs, measure)
        self._add(mode, where, first, error, given)
        if mode != "change_value" and error >= max(LEAST_GAIN * given, min(tolerance(bits), GREAT_GAIN * given)):
            self.sensitive.add((where.site, where.op))

    def _change_kernel(
        self, mode: str, operation: Operation, outputs: list[Tensor], first: Tensor, where: Where
    ) -> None:
        tensors = (*operation.floats, first)
        if mode == "no_change":
            twin = operation.copied()
            # A copy of a slice has no gaps, and so may meet another kernel than the slice did.
            if not all(each.is_contiguous() for each in outputs) and operation.written:
                outputs = operation.copied().again() or outputs
        elif mode == "to_cpu" and not all(each.is_cpu and each.dtype.itemsize >= 4 for each in tensors):
            twin = operation.on_cpu()
        elif mode == "improve_precision" and (narrowest := min(each.dtype.to_real().itemsize for each in tensors)) < 8:
            wider = variants.wider_than(narrowest)
            part, outputs = some_rows(operation, outputs)
            twin = part.widened(lambda each: each.to(wider(each.dtype)), wider)
        else:
            return
        if (others := twin.again()) is not None:
            is_sampled = mode == "improve_precision" and not operation.traits.is_custom
            error = largest_error(operation, outputs, others, sampled_error if is_sampled else whole_error)
            self._add(mode, where, first, error)
            self._judge(mode, "", operation, first, where, error)

    def _change_layout(self, operation: Operation, outputs: list[Tensor], first: Tensor, where: Where) -> None:
        own_seconds = None
        for name, twin in layouts_of(operation, outputs):
            if twin is None:
                self.too_much_work += 1
                continue
            others, seconds = _timed(twin, first.device)
            if others is not None:
                own_seconds = own_seconds or _timed(operation.copied(), first.device)[1]
                error = largest_error(operation, outputs, others)
                self._add("layout", where, first, error, 0.0, name, seconds, own_seconds)
                self._judge("layout", name, operation, first, where, error)

    def _add(self, mode: str, where: Where, first: Tensor, error: float, *details: Any) -> None:
        results = self.results[mode]
        results.add(where, dtype_name(first), significant_bits(first.dtype), error, *details)
        for path in self.modules or filter(None, [where.module]):
            results.add_module(path, error)

    def _judge(self, mode: str, variant: str, operation: Operation, first: Tensor, where: Where, error: float) -> None:
        bits = min(significant_bits(each.dtype) for each in (*operation.floats, first))
        is_large, key = error >= tolerance(bits), (where.site, where.op, mode)
        if not (is_large or (error and mode == "no_change")):
            return
        if key in self.disagreements and self.disagreements[key][0].error >= error:
            return
        sensitivity = variants.sensitivity_of(operation, bits) if is_large else 0.0
        is_explained = min(error, 1.0) < LEAST_GAIN * sensitivity
        if mode == "no_change" and is_large:
            # Sums in varying order differ much only where they cancel, and then float64 has no such trouble.
            wide = exactly_widened(operation)
            first_run, second_run = wide.copied().again(), wide.copied().again()
            is_explained &= first_run is not None and largest_error(wide, first_run, second_run) < tolerance(bits)
        # A stock kernel in a narrow dtype is not wrong, but may underflow or round its sums: a case for the shadow.
        is_narrow = mode == "improve_precision" or (mode == "to_cpu" and (first.is_cpu or bits < 24))
        if mode != "no_change" and (is_explained or (is_narrow and not operation.traits.is_custom)):
            self.sensitive.add((where.site, where.op))
            return
        # A stock kernel that goes wrong in a layout which the program does not use harms nobody.
        is_idle = mode == "layout" and variant != "contiguous" and not operation.traits.is_custom
        chain = Chain()
        chain.begin(operation)
        chain.end(first)
        found = Disagreement(mode, variant, *where, error, sensitivity, operands_of(operation))
        self.disagreements[key] = (found, "warning" if is_large and not (is_explained or is_idle) else "info", chain)


def _timed(operation: Operation, device: torch.device) -> tuple[list[Tensor] | None, float]:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    return operation.again(), now() - start
