"""The likely reason why a call made non-finite values, and the way out."""

import math
from typing import NamedTuple

from probe_lsp.analysis import operators
from probe_lsp.analysis.evidence import Argument, Event
from probe_lsp.analysis.phrases import number, plural
from probe_lsp.trace.stats import Stats

LARGEST = {
    "float64": 1.797e308,
    "float32": 3.403e38,
    "bfloat16": 3.39e38,
    "float16": 65504.0,
    "float8_e5m2": 57344.0,
    "float8_e4m3fn": 448.0,
}
# Anything below half the smallest subnormal rounds to 0.
ROUNDS_TO_ZERO_BELOW = {"float32": 2.0**-150, "bfloat16": 2.0**-134, "float16": 2.0**-25}


class Reason(NamedTuple):
    why: str
    remedy: str
    is_overflow: bool = False


_AWAY_FROM_ZERO = "away from 0, for example with clamp_min(eps), or leave those elements out beforehand"
_UNKNOWN = Reason("its inputs were finite", "check that the inputs lie in this operator's domain")

# The interval on which each function is real, and whether it is still finite at the ends.
DOMAINS = {
    **dict.fromkeys((*operators.LOGARITHMS, "rsqrt"), (0.0, math.inf, False)),
    "sqrt": (0.0, math.inf, True),
    "log1p": (-1.0, math.inf, False),
    "acosh": (1.0, math.inf, True),
    **dict.fromkeys(("acos", "asin"), (-1.0, 1.0, True)),
    **dict.fromkeys(("atanh", "erfinv"), (-1.0, 1.0, False)),
    **dict.fromkeys(("logit", "ndtri"), (0.0, 1.0, False)),
    **dict.fromkeys(("lgamma", "digamma"), (0.0, math.inf, False)),
}
_DIVISIONS = ("div", "reciprocal", "remainder", "fmod", "floor_divide", "addcdiv")
_NORMALISATIONS = (
    "layer_norm",
    "group_norm",
    "batch_norm",
    "instance_norm",
    "rms_norm",
    "normalize",
    "weight_norm_interface",
)
_EXPONENTIALS = ("exp", "expm1", "exp2", "sinh", "cosh")
_FAST_GROWING = (*_EXPONENTIALS, *_DIVISIONS, "pow", "prod", "cumprod", "tan", "det", "matrix_exp", "matrix_power")
_FACTORISATIONS = ("cholesky", "inv", "inverse", "solve", "solve_triangular", "logdet", "slogdet", "lstsq", "lu_solve")

_SINGULAR_DERIVATIVES = {
    names: Reason(why, remedy)
    for names, why, remedy in (
        (("hypot", "atan2", "angle", "abs"), "it has no derivative at (0, 0)", "add a small eps to one argument"),
        (
            ("norm", "cdist", "pdist", "dist", "normalize", "cosine_similarity", "weight_norm_interface"),
            "a vector's length has no derivative at 0",
            "compute it as (x.square().sum(-1) + eps).sqrt()",
        ),
        (("std", "std_mean"), "it has no derivative where all values are equal", "use (x.var() + eps).sqrt()"),
        (
            ("svd", "eigh", "eig", "qr", "pinv"),
            "the derivative divides by gaps between eigenvalues or singular values, and some are equal or 0",
            "add a little noise to the diagonal, or use only the values (svdvals, eigvalsh)",
        ),
        (
            ("logsumexp", "logaddexp", "logcumsumexp"),
            "every term of a row is -inf",
            "mask with a large finite number, such as torch.finfo(x.dtype).min",
        ),
    )
}


def reason_for(event: Event) -> Reason:
    name = operators.canonical(event.op)
    if event.forward_arguments is not None:
        return _derivative_reason(name, event, event.forward_arguments)
    inputs = _tensors(event.arguments)
    found = (
        _lost_epsilon(event.arguments, event.output.dtype)
        or _infinity_to_nan(name, event, inputs)
        or _outside_domain(name, inputs)
        or _division(name, event)
        or _empty_reduction(name, event)
        or _power(name, event.arguments)
    )
    if found:
        return found
    if name in _FACTORISATIONS:
        return Reason("the matrix is singular, or not positive definite", "add a small multiple of the identity to it")
    if name.startswith("ctc_loss"):
        return Reason(
            "a target is too long to be aligned with its input", "drop such samples, or pass zero_infinity=True"
        )
    peak = max((each.peak for each in inputs if not math.isnan(each.peak)), default=0.0)
    largest = LARGEST.get(event.output.dtype, math.inf)
    can_overflow = name in _FAST_GROWING or largest < 1e5 or peak > 1e9
    if (event.output.stats.inf and can_overflow) or peak * peak > largest:
        return _overflow(name, event.output.dtype, peak)
    if name in _NORMALISATIONS:
        return Reason("it divides by a spread or length of 0", "use an eps that is above 0 in this dtype")
    return _UNKNOWN


def _tensors(arguments: list[Argument]) -> list[Stats]:
    return [each.operand.stats for each in arguments if each.operand]


def _lost_epsilon(arguments: list[Argument], dtype: str) -> Reason | None:
    for each in arguments:
        if each.lost_epsilon and each.operand and each.operand.stats.zero:
            return Reason(
                f"the eps of {each.lost_epsilon:g} that should keep its input from 0 rounds to 0 in {dtype}",
                "compute this in float32, or raise the eps to 1e-4 or more",
            )
    return None


def _infinity_to_nan(name: str, event: Event, inputs: list[Stats]) -> Reason | None:
    if not event.output.stats.nan:
        return None
    masked = any(each.neginf for each in inputs)
    if name in operators.SOFTMAXES and (masked or (name == "attention" and not any(s.peak > 1e4 for s in inputs))):
        return Reason(
            "a row is fully masked, so it has no finite score to normalise",
            "leave each row one position to attend to, or mask with torch.finfo(x.dtype).min and zero such rows",
        )
    literal = any(each.number is not None and math.isinf(each.number) for each in event.arguments)
    if not literal and not any(each.inf for each in inputs):
        return None
    if name in ("add", "sub", "sum", "mean"):
        return Reason("it computes inf - inf", "mask with a large finite number, such as torch.finfo(x.dtype).min")
    if name in ("mul", "matmul", "linear"):
        return Reason(
            "it computes 0 * inf", "select with torch.where or masked_fill; multiplying by 0 keeps no inf out"
        )
    return Reason("it is undefined for the infinity in its input", "replace the infinity with a finite value first")


def _outside_domain(name: str, inputs: list[Stats]) -> Reason | None:
    if name not in DOMAINS or not inputs:
        return None
    low, high, finite_at_ends = DOMAINS[name]
    x = inputs[0]
    remedy = (
        f"keep the input above {low:g}, for example with clamp_min"
        if high == math.inf
        else f"keep the input inside ({low:g}, {high:g}), for example with clamp({low:g} + eps, {high:g} - eps)"
    )
    if x.min < low:
        return Reason(f"its input went down to {_beside(x.min, low)}", remedy)
    if x.max > high:
        return Reason(f"its input went up to {_beside(x.max, high)}", remedy)
    if finite_at_ends:
        return None
    if name in operators.LOGARITHMS and x.max <= 1:
        remedy += "; for a probability, start from the logits with log_softmax or logsigmoid"
    return Reason(f"its input reached {low if x.min == low else high:g}", remedy)


def _beside(value: float, bound: float) -> str:
    """With enough digits to show that it is past the bound."""
    return number(value) if float(number(value)) != bound else f"{value:.9g}"


def _division(name: str, event: Event) -> Reason | None:
    if name not in _DIVISIONS or not event.arguments:
        return None
    divisor = event.arguments[: {"reciprocal": 1, "addcdiv": 3}.get(name, 2)][-1]
    zeros = divisor.operand.stats.zero if divisor.operand else divisor.number == 0
    if not zeros:
        return None
    how = "0/0" if event.output.stats.nan and not event.output.stats.inf else "a division by 0"
    return Reason(f"it is {how}, with {plural(zeros, 'zero')} in the divisor", f"keep the divisor {_AWAY_FROM_ZERO}")


def _empty_reduction(name: str, event: Event) -> Reason | None:
    shape = next((each.operand.shape for each in event.arguments if each.operand), None)
    if shape is None or not event.output.stats.nan:
        return None
    if not math.prod(shape):
        return Reason("its input is empty, so it is 0/0", "skip it when nothing is selected, or sum and divide safely")
    if name in ("nll_loss", "cross_entropy"):
        return Reason(
            "every target is ignored or has weight 0, so the mean is 0/0",
            "skip such batches, or use reduction='sum' and divide by the count clamped to at least 1",
        )
    if name in ("std", "var", "std_mean", "var_mean") and math.prod(shape) == math.prod(event.output.shape):
        return Reason(
            "it is taken over one value, so it divides by n - 1 = 0", "pass correction=0, or drop such batches"
        )
    return None


def _power(name: str, arguments: list[Argument]) -> Reason | None:
    if name != "pow" or len(arguments) < 2 or not arguments[0].operand:
        return None
    base, exponent = arguments[0].operand.stats, arguments[1].number
    if base.min < 0 and (exponent is None or exponent % 1):
        return Reason(f"it takes a fractional power of {number(base.min)}", "clamp the base to be positive first")
    if base.zero and (exponent is None or exponent < 0):
        return Reason("it takes a negative power of 0", f"keep the base {_AWAY_FROM_ZERO}")
    return None


def _overflow(name: str, dtype: str, peak: float) -> Reason:
    largest = f" of {number(LARGEST[dtype])}" if dtype in LARGEST else ""
    if name in _EXPONENTIALS:
        remedy = "bound the exponent with clamp, or stay in log space (logsumexp, softplus)"
    elif dtype.startswith(("float16", "float8")):
        remedy = "compute this in float32 or bfloat16, or scale the inputs down beforehand"
    else:
        remedy = "find what lets the inputs grow: the learning rate, unscaled data or a missing normalisation"
    return Reason(f"the result is beyond {dtype}'s range{largest}, from inputs up to {number(peak)}", remedy, True)


def _derivative_reason(name: str, event: Event, arguments: list[Argument]) -> Reason:
    inputs = _tensors(arguments)
    dtype = event.output.dtype
    if found := _lost_epsilon(arguments, dtype) or _division_derivative(name, arguments):
        return found
    hidden = "; a torch.where or mask afterwards does not protect the gradient"
    if inputs and name in DOMAINS:
        low, high, _ = DOMAINS[name]
        if inputs[0].min <= low or inputs[0].max >= high:
            edge = low if inputs[0].min <= low else high
            if edge and dtype in ("float16", "bfloat16"):
                hidden = f", in float32: beside {edge:g}, {dtype} rounds a small eps away{hidden}"
            return Reason(
                f"its derivative is infinite at {edge:g}", f"keep the input an eps away from {edge:g}{hidden}"
            )
    if inputs and name == "pow" and inputs[0].min <= 0 and not _is_whole_and_positive(arguments[1].number):
        where = "a negative base" if inputs[0].min < 0 else "a base of 0"
        return Reason(f"it has no finite derivative at {where}", f"clamp the base to a small positive eps{hidden}")
    incoming = max((each.peak for each in _tensors(event.arguments) if not math.isnan(each.peak)), default=0.0)
    singular = next((reason for names, reason in _SINGULAR_DERIVATIVES.items() if name in names), None)
    if singular and (event.output.stats.nan or incoming * incoming < LARGEST.get(dtype, math.inf)):
        return singular
    if event.output.stats.inf or incoming * incoming > LARGEST.get(dtype, math.inf):
        return Reason(
            f"the gradient grew beyond {dtype}'s range",
            "compute this in float32, or find what makes the gradient grow on its way here",
            is_overflow=True,
        )
    if any(each.inf for each in (*inputs, *_tensors(event.arguments))):
        return Reason("its derivative computes 0 * inf", f"replace the infinity before this call{hidden}")
    return Reason("it has no finite derivative at these inputs", "keep the inputs away from the singular point")


def _is_whole_and_positive(exponent: float | None) -> bool:
    return exponent is not None and exponent >= 1 and not exponent % 1


def _division_derivative(name: str, arguments: list[Argument]) -> Reason | None:
    if name not in _DIVISIONS or not any(each.zero for each in _tensors(arguments)[-1:]):
        return None
    return Reason(
        "its derivative divides by 0",
        "keep the divisor away from 0; a torch.where or mask afterwards does not protect the gradient",
    )
