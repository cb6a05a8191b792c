"""Numbers, tensors and places in words."""

import math
import re

from probe_lsp.trace.records import Location, Operand

INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")


def number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e5 else f"{value + 0.0:.3g}"


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    if 0 < share < 0.01:
        return f"{100 * share:.1g}%" if share >= 1e-4 else "under 0.01%"
    return f"{min(99, 100 * share) if share < 1 else 100 * share:.0f}%"


def count(value: float) -> str:
    """An imported dump tells only that there were some."""
    return "some" if 0 < value < 1 else f"{value:,.0f}"


def plural(amount: float, noun: str) -> str:
    return f"{count(amount)} {noun}{'' if amount == 1 else 'es' if noun.endswith('s') else 's'}"


def bad_values(tensor: Operand, of_total: bool = True) -> str:
    """Such as "17 NaN of 4,096", or only "NaN" for a scalar."""
    stats = tensor.stats
    kinds = [(each, name) for each, name in ((stats.nan, "NaN"), (stats.posinf, "Inf"), (stats.neginf, "-Inf")) if each]
    total = math.prod(tensor.shape) * (2 if "complex" in tensor.dtype else 1)
    if total == 1 and kinds:
        return kinds[0][1]
    is_counted = all(each >= 1 for each, _ in kinds)
    return " and ".join(f"{count(each)} {name}" for each, name in kinds) + f" of {total:,}" * (of_total and is_counted)


def describe(tensor: Operand) -> str:
    stats = tensor.stats
    parts = []
    if stats.min == stats.max:
        parts.append(f"{'=' if math.prod(tensor.shape) == 1 else 'all'} {number(stats.min)}")
    elif not math.isnan(stats.min):
        parts.append(f"{number(stats.min)} to {number(stats.max)}, mean {number(stats.mean)}")
        if stats.zero:
            parts.append(plural(stats.zero, "zero"))
    if stats.nonfinite:
        parts.append(bad_values(tensor, of_total=False))
    return f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}] {', '.join(parts)}".rstrip()


def short_place(location: Location) -> str:
    return re.split(r"[/\\]", location.file)[-1] + f":{location.line}"


def library_place(location: Location) -> str:
    """The file from its package's name on."""
    return INSTALLED.split(location.file)[-1] + f":{location.line}"
