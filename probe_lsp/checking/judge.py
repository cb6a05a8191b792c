"""Carrying out one trial, and deciding whether the kernel is wrong."""

import dis
import math
import re
import traceback
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from probe_lsp.analysis.phrases import number, plural
from probe_lsp.checking.oracle import Oracle, peak
from probe_lsp.checking.subject import CALL_CODE
from probe_lsp.checking.trials import Pass, Trial
from probe_lsp.numerics.error_metrics import error_metrics, widened
from probe_lsp.numerics.flat import dtype_name, is_inexact

_UNSUPPORTED = re.compile(r"not implemented|unsupported|not supported", re.IGNORECASE)


class Limits(NamedTuple):
    """The user's own tolerances, which take the place of the oracle's."""

    mse: float | None = None
    rae: float | None = None


class Verdict(NamedTuple):
    """`invalid`: the reference does not take the case. `declined`: the kernel does not. `raised` is a failure too."""

    outcome: Literal["passed", "invalid", "declined", "raised", "wrong"]
    what: str = ""
    details: tuple[str, ...] = ()
    # How many times its allowance the error is.
    excess: float = math.inf
    # Why a kernel that passed had its gradients left unchecked.
    without_gradients: str | None = None
    has_gradients: bool = False

    @property
    def is_failure(self) -> bool:
        return self.outcome in ("raised", "wrong")


class _Settled(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class _OnlyForward(Exception):
    """A backward pass is not possible. With a text, that is the kernel's doing and not the reference's."""


def judge(trial: Trial, limits: Limits = Limits()) -> Verdict:  # noqa: B008
    try:
        with torch.enable_grad():
            try:
                return _Judge(trial, limits, any(each.requires_grad for each in trial.arguments)).verdict()
            except _OnlyForward as reason:
                return _Judge(trial, limits, False).verdict()._replace(without_gradients=str(reason) or None)
    except _Settled as settled:
        return settled.verdict


class _Judge:
    def __init__(self, trial: Trial, limits: Limits, differentiable: bool) -> None:
        self._trial, self._limits, self._differentiable = trial, limits, differentiable

    def verdict(self) -> Verdict:
        trial = self._trial
        # The reference goes first, to keep input that makes no sense from a kernel that may not survive it.
        theirs = self._reference_pass()
        written = theirs.written()
        self._call_on_decoy()
        ours = self._kernel_pass()
        self._call_on_decoy()
        self._compare_forms(ours, theirs, written)
        roots = [n for n, each in enumerate(ours.outputs) if each.requires_grad and theirs.outputs[n].requires_grad]
        has_no_backward = not roots and any(each.requires_grad for each in theirs.outputs)
        is_finite = all(widened(each.detach()).isfinite().all() for each in (*theirs.outputs, *trial.values))
        # A module's own weights make its result require a gradient, also where no input does.
        if not (is_finite and self._differentiable):
            roots = []
        actual, native = ([each.clone() for each in call.results(written)] for call in (ours, theirs))
        incoming = trial.incoming([ours.outputs[each] for each in roots])
        try:
            native += theirs.gradients(roots, incoming)
            oracle = Oracle(trial, written, roots, ours.outputs, None if trial.is_own_reference else native)
        except Exception as error:
            raise self._invalid(error) from error
        names = self._names(ours, written)
        # A wrong output says more than the error that it may lead to in the backward pass.
        if not all([self._compare(oracle, n, names[n], each, native[n]) for n, each in enumerate(actual)]):  # noqa: C419
            return Verdict("passed")
        for result, gradient in enumerate(self._kernel_gradients(ours, roots, incoming), len(actual)):
            self._compare(oracle, result, names[result], gradient, native[result])
        reason = "the kernel's result has no backward" if has_no_backward else None
        return Verdict("passed", without_gradients=reason, has_gradients=bool(roots))

    def _reference_pass(self) -> Pass:
        trial = self._trial
        function = trial.kernel if trial.is_own_reference else trial.reference
        before = _random_state(trial.device)
        try:
            theirs = Pass(trial, function, trial.values, trial.device, self._differentiable)
        except Exception as error:
            raise self._invalid(error) from error
        if not all(map(torch.equal, before, _random_state(trial.device), strict=False)):
            raise _Settled(Verdict("invalid", "it draws random numbers"))
        if not theirs.outputs and not theirs.written():
            raise _Settled(Verdict("invalid", "it returns no tensor"))
        return theirs

    def _invalid(self, error: Exception) -> Exception:
        return _OnlyForward() if self._differentiable else _Settled(Verdict("invalid", _summary(error)))

    def _kernel_pass(self) -> Pass:
        try:
            return Pass(self._trial, self._trial.kernel, self._trial.values, self._trial.device, self._differentiable)
        except Exception as error:
            if self._differentiable:
                raise _OnlyForward(f"on tensors that require them the kernel raises {_summary(error)}") from error
            if _is_deliberate(error):
                raise _Settled(Verdict("declined", _summary(error))) from error
            raise _Settled(Verdict("raised", f"it raises {_summary(error)}", _places(error))) from error

    def _call_on_decoy(self) -> None:
        if self._trial.decoy is not None:
            try:
                Pass(self._trial, self._trial.kernel, self._trial.decoy, self._trial.device, self._differentiable)
            except Exception:
                self._kernel_pass()

    def _kernel_gradients(self, ours: Pass, roots: list[int], incoming: list[Tensor]) -> list[Tensor]:
        try:
            gradients = ours.gradients(roots, incoming)
        except Exception as error:
            if _is_deliberate(error):
                raise _OnlyForward(f"the kernel's backward raises {_summary(error)}") from error
            raise _Settled(Verdict("raised", f"its backward raises {_summary(error)}", _places(error))) from error
        if ours.has_changed_gradient:
            raise _wrong("its backward writes to the gradient that it is given, which other nodes may share")
        return gradients

    def _compare_forms(self, ours: Pass, theirs: Pass, written: list[int]) -> None:
        for changed in set(ours.changed()).difference(written):
            argument = self._trial.arguments[changed]
            is_itself = not widened(ours.inputs[changed].detach()).allclose(widened(argument.values), 0, 0, True)
            where = "to" if is_itself else "outside the elements of"
            raise _wrong(f"it writes {where} its input {argument.name}, and the reference does not")
        if len(ours.outputs) != len(theirs.outputs):
            raise _wrong(f"it returns {plural(len(ours.outputs), 'tensor')}, and the reference {len(theirs.outputs)}")
        for name, one, other in zip(self._names(ours, []), ours.outputs, theirs.outputs, strict=False):
            if (one.dtype, one.shape) != (other.dtype, other.shape):
                raise _wrong(f"{name} is {form_of(one)}, and the reference's is {form_of(other)}")

    def _names(self, ours: Pass, written: list[int]) -> list[str]:
        count, arguments = len(ours.outputs), self._trial.arguments
        return [
            *(["the output"] if count == 1 else [f"output {each}" for each in range(count)]),
            *(f"{arguments[each].name} after the call" for each in written),
            *(f"the gradient of {each.name}" for each in arguments if each.requires_grad),
        ]

    def _compare(self, oracle: Oracle, result: int, name: str, actual: Tensor, native: Tensor) -> bool:
        """Raises for a wrong result. False if it cannot be judged, since the right one does not fit the dtype."""
        if actual.shape != oracle.exact[result].shape:
            return False
        ours, exact, theirs = widened(actual), widened(oracle.exact[result]), widened(native)
        is_known, dtype = exact.isfinite(), actual.dtype
        largest = torch.finfo(dtype).max if is_inexact(actual) else math.inf
        if peak(exact) > largest or (not self._trial.is_own_reference and (is_known & ~theirs.isfinite()).any()):
            return False
        if (wrong := self._wrongly_finite(ours, exact, theirs)).any():
            raise self._mismatch(name, actual, exact, wrong, wrong.double(), "")
        if self._trial.has_nan and not self._trial.is_elementwise:
            # How far a NaN spreads depends on the order of the work.
            return True
        if (wrong := is_known & ~ours.isfinite()).any():
            if 4 * peak(exact) + oracle.allowance(result, dtype) > largest or oracle.is_near_overflow(result):
                return False
            raise self._mismatch(name, actual, exact, wrong, wrong.double(), "")
        errors = (ours - exact).abs().where(is_known, 0)
        worst = peak(errors)
        if self._limits != Limits():
            self._hold_to_limits(name, actual, exact, errors, lambda: oracle.allowance(result, dtype))
        elif worst > oracle.cheap_allowance(result, dtype) and worst > (allowance := oracle.allowance(result, dtype)):
            allowed = f", where rounding explains an error of {number(allowance)}" * is_inexact(actual)
            excess = worst / allowance if allowance else 1.0
            raise self._mismatch(name, actual, exact, errors > allowance, errors, allowed, excess)
        return True

    def _wrongly_finite(self, ours: Tensor, exact: Tensor, theirs: Tensor) -> Tensor:
        """Where the reference is not finite a kernel may do better, but not drop a mask or hide a NaN that it got."""
        if self._trial.has_nan:
            is_hidden = exact.isnan() & theirs.isnan() & ours.isfinite()
            return is_hidden & (self._trial.is_elementwise or bool(ours.isfinite().all()))
        return exact.isinf() & (exact == theirs) & (ours != exact) & self._trial.has_plain_values

    def _hold_to_limits(
        self, name: str, actual: Tensor, exact: Tensor, errors: Tensor, allowance: Callable[[], float]
    ) -> None:
        # Rounding the right answer to the dtype is no error of the kernel's.
        metrics = error_metrics(widened(actual).where(exact.isfinite(), exact), exact.to(actual.dtype))
        for label, found, limit in (
            ("MSE", metrics.mse, self._limits.mse),
            ("relative absolute error", metrics.relative_absolute, self._limits.rae),
        ):
            # Where the right answer is 0 but for rounding, so is any kernel's, and their ratio says nothing.
            if limit is not None and found > limit and max(peak(exact), peak(errors)) > allowance():
                beyond = f"; its {label} of {number(found)} is above the limit of {number(limit)}"
                raise self._mismatch(name, actual, exact, errors > 0, errors, beyond)

    def _mismatch(
        self,
        name: str,
        actual: Tensor,
        exact: Tensor,
        wrong: Tensor,
        errors: Tensor,
        remark: str,
        excess: float = math.inf,
    ) -> _Settled:
        worst = tuple(map(int, np.unravel_index(int(errors.argmax()), tuple(errors.shape))))
        count, at = int(wrong.sum()), f" at {list(worst)}" * bool(worst)
        what = f"{name}{at} is {widened(actual)[worst].item():.8g} and should be {exact[worst].item():.8g}{remark}"
        details = [f"{count:,} of {plural(wrong.numel(), 'element')} {'is' if count == 1 else 'are'} wrong"]
        if 1 < count < wrong.numel():
            places = wrong.nonzero()
            ranges = (f"{low}:{high + 1}" for low, high in zip(places.amin(0), places.amax(0), strict=True))
            details[0] += f", all within [{', '.join(ranges)}]"
        metrics = error_metrics(actual.cpu(), exact)
        if is_inexact(actual) and math.isfinite(metrics.relative):
            details.append(
                f"relative error {number(metrics.relative)}, up to {number(metrics.ulps)} ULPs, "
                f"{metrics.bits_lost:.0f} bits lost, cosine {metrics.cosine:.6g}, MSE {number(metrics.mse)}"
            )
        return _Settled(Verdict("wrong", what, tuple(details), excess))


def form_of(tensor: Tensor) -> str:
    return f"{dtype_name(tensor)}{list(tensor.shape)}"


def _wrong(what: str) -> _Settled:
    return _Settled(Verdict("wrong", what))


def _random_state(device: torch.device) -> list[Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def _is_deliberate(error: Exception) -> bool:
    """Whether a `raise`, an `assert` or a built-in kernel turned the input down, rather than code tripping over it."""
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    if innermost is None or isinstance(error, NotImplementedError) or _UNSUPPORTED.search(str(error)):
        return True
    code = innermost.tb_frame.f_code
    return code is CALL_CODE or dis.opname[code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"


def _summary(error: Exception) -> str:
    return ": ".join(filter(None, [type(error).__name__, str(error).strip().partition("\n")[0][:200]]))


def _places(error: Exception) -> tuple[str, ...]:
    """The kernel's innermost line."""
    foreign = (*torch.__path__, __file__.rpartition("judge")[0])
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(foreign)]
    return tuple(f"{each.filename}:{each.lineno}: {each.line}" for each in frames[-1:])
