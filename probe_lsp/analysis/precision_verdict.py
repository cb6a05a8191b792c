"""Whether a suspect does harm, and which call lost the bits, from what the experiments on it showed."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from probe_lsp.analysis.precision_trail import LEAST_GAIN, Link, Suspect, tolerance
from probe_lsp.trace.records import Operand, Severity

# An effect counts only if it is so many times that of one honest rounding at the same place.
TIMES_THE_CONTROL = 4.0
SIZEABLE_LOSS = 0.1
BARELY = 1e-6
_SUMS = re.compile(
    r"(nan|cum)?(sum|mean)|matmul|linear|dot|addmv|addbmm|convolution|.*avg_pool.*|(index|scatter)_(add|reduce)"
    r"|index_put|embedding.*|trace"
)
_DIFFERENCES = re.compile(r"add|sub|addc(mul|div)|lerp|(var|std).*|.*(layer|batch|group)_norm|.*dist.*|cross")
_LINEAR_ALGEBRA = re.compile(r".*(solve|inv|cholesky|det|lstsq).*")
_SCALINGS = ("mul", "div", "matmul", "pow", "reciprocal", "exp")
_LOSSES = re.compile(r".*loss.*|.*cross_entropy.*|kl_div")
_NORMALISATIONS = re.compile(r"(var|std).*|.*(layer|batch|group)_norm")


class Effects(NamedTuple):
    """Relative changes that one error makes in an otherwise exact step. Gradients are None without a backward pass."""

    module: float = 0.0
    module_path: str = ""
    result: float = 0.0
    gradient: float | None = None
    weight: str = ""
    all_gradients: float | None = None


@dataclass
class Inspection:
    """The magnifier looked at by itself, and the roundings before it that proved to matter."""

    # Its error on the very inputs that it had, its change for one rounding of those, and between two runs.
    own_error: float = 0.0
    sensitivity: float = 0.0
    rerun_error: float = 0.0
    is_custom: bool = False
    # The call, and the share of its values that were too small for its dtype.
    underflow: tuple[Link, float] | None = None
    cast: Link | None = None
    cancellation: Link | None = None
    # By a call's number: its operands, and for a cast how many distinct values went in and came out.
    inputs: dict[int, list[Operand]] = field(default_factory=dict)
    distinct: dict[int, tuple[int, int]] = field(default_factory=dict)


class Cause(NamedTuple):
    rule: str
    link: Link


class Progress(NamedTuple):
    """Near its optimum a loss is the small difference of large numbers, and that is no fault."""

    is_at_start: bool = True
    has_converged: bool = False
    loss: float = 0.0


def may_do_harm(suspect: Suspect, effects: Effects) -> bool:
    least = BARELY if _is_table_of_angles(suspect) else tolerance(suspect.bits) / 10
    return max(effects.result, _on_training(suspect, effects)) >= least


def cause_of(suspect: Suspect, seen: Inspection) -> Cause:
    magnifier, source = suspect.magnifier, suspect.source
    is_own = not suspect.is_loop and seen.own_error >= magnifier.error / 2
    if overflowed := [each for each in suspect.path if each.has_overflowed]:
        return Cause("overflow", overflowed[0])
    if is_own and seen.rerun_error >= seen.own_error / 4:
        return Cause("nondeterministic", magnifier)
    if seen.underflow:
        return Cause("underflow", seen.underflow[0])
    if suspect.is_loop:
        return Cause("accumulation", magnifier)
    is_benign = seen.sensitivity <= LEAST_GAIN * 2.0**-magnifier.bits
    if is_own and seen.is_custom and seen.own_error >= LEAST_GAIN * seen.sensitivity:
        return Cause("kernel", magnifier)
    if is_own and is_benign and not _DIFFERENCES.fullmatch(magnifier.op):
        if _SUMS.fullmatch(magnifier.op):
            return Cause("accumulation", magnifier)
        # Some of torch's kernels compute in half precision throughout, and lose much that way without being wrong.
        return Cause("kernel" if magnifier.bits >= 24 else "ill-conditioned", magnifier)
    if _LINEAR_ALGEBRA.fullmatch(magnifier.op):
        return Cause("ill-conditioned", magnifier)
    if seen.cast:
        return Cause("cast", seen.cast)
    if seen.cancellation:
        return Cause("cancellation", seen.cancellation)
    # With more error than a few roundings make, no one call before the magnifier is to blame.
    is_one_rounding = source is not magnifier and not is_own and source.error <= 4 * 2.0**-source.bits
    if is_one_rounding and source.op == "add" and _NORMALISATIONS.fullmatch(magnifier.op):
        return Cause("accumulation", source)
    if _DIFFERENCES.fullmatch(magnifier.op) or _SUMS.fullmatch(magnifier.op) or _LOSSES.fullmatch(magnifier.op):
        return Cause("cancellation", magnifier)
    if is_one_rounding:
        if source.op in ("add", "sub", "sum", "cumsum"):
            return Cause("accumulation", source)
        if source.bits < 24:
            return Cause("cast", source)
    return Cause("ill-conditioned", magnifier)


def severity_of(
    suspect: Suspect, cause: Cause, effects: Effects, control: Effects, progress: Progress
) -> Severity | None:
    """None if the error is harmless."""
    limit = tolerance(suspect.bits)
    control = Effects() if cause.rule == "nondeterministic" else control
    harm, usual_harm = _on_training(suspect, effects), _on_training(suspect, control)
    if harm < TIMES_THE_CONTROL * usual_harm:
        harm = 0.0
    spoils_module = effects.module >= max(limit, TIMES_THE_CONTROL * control.module)
    spoils_result = effects.result >= max(limit, TIMES_THE_CONTROL * control.result)
    is_harmful = harm >= limit or (spoils_module and harm >= limit / 10)
    # A wrong loss with sound gradients is only worth a warning if the loss is not just close to zero.
    is_plain_loss_of_terms = cause.rule not in ("cancellation", "ill-conditioned", "cast")
    is_structural = is_plain_loss_of_terms and (progress.is_at_start or suspect.is_loop)
    is_harmful |= spoils_result and (is_structural or progress.loss >= SIZEABLE_LOSS)
    if not (is_harmful or _is_table_of_angles(suspect)):
        return "info" if harm >= limit / 2 else None
    if cause.rule in ("kernel", "nondeterministic", "overflow") and not _is_residual(suspect):
        return "warning"
    is_out_of_reach = (spoils_result and progress.loss >= SIZEABLE_LOSS) or (
        progress.is_at_start and cause.rule in ("cast", "underflow")
    )
    if _is_residual(suspect) and not is_out_of_reach:
        return "info"
    return "info" if progress.has_converged else "warning"


def _on_training(suspect: Suspect, effects: Effects) -> float:
    if effects.gradient is None or effects.all_gradients is None:
        return effects.result
    # Some weights' true gradients are all but zero, and the backward pass of any network makes noise of those.
    is_noise = suspect.worst.phase == "backward" and suspect.bits != 11
    return effects.all_gradients if is_noise else effects.gradient


def _is_table_of_angles(suspect: Suspect) -> bool:
    """Wrong position codes do little while attention is still uniform, but training cannot make them right."""
    path = suspect.magnifier.path()
    is_from_exact = path[0].parent is None and all(each.only_moves or each.op in _SCALINGS for each in path[1:-1])
    return suspect.magnifier.op in ("sin", "cos", "polar") and is_from_exact and suspect.bits <= 11


def _is_residual(suspect: Suspect) -> bool:
    """A prediction less its target, which training is meant to cancel."""
    link = suspect.magnifier
    return bool(_LOSSES.fullmatch(link.op)) or (link.op == "sub" and link.compares and link.feeds_even)
