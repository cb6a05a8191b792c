"""What a kernel's check found, and in words."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from probe_lsp.analysis.phrases import plural
from probe_lsp.analysis.text import printable
from probe_lsp.checking import layouts
from probe_lsp.checking.cases import Case, TensorCase
from probe_lsp.checking.judge import Verdict
from probe_lsp.checking.shapes import Family

MOST_FAMILIES_SHOWN = 4


@dataclass
class KernelReport:
    kernel: str
    reference: str
    seed: int
    # The smallest failing case that was found, and what is wrong with it.
    case: Case | None = None
    verdict: Verdict | None = None
    saved_as: str | None = None
    families: list[Family] = field(default_factory=list)
    are_guessed: bool = False
    # By dtype.
    passed: Counter[str] = field(default_factory=Counter)
    with_gradients: int = 0
    # By reason.
    without_gradients: Counter[str] = field(default_factory=Counter)
    declined: Counter[str] = field(default_factory=Counter)
    invalid: Counter[str] = field(default_factory=Counter)
    not_tried: list[str] = field(default_factory=list)
    operators: list[str] = field(default_factory=list)
    was_cut_short: bool = False
    seconds: float = 0.0

    def __str__(self) -> str:
        headline, *rest = self._failure(self.verdict, self.case) if self.verdict and self.case else self._success()
        return "\n".join(map(printable, [headline, *(f"  {line}" for line in rest)]))

    def _failure(self, verdict: Verdict, case: Case) -> Iterator[str]:
        yield f"{self.kernel} differs from {self.reference}: {verdict.what}"
        yield from verdict.details
        yield f"the smallest failing case, after {plural(self.passed.total(), 'case')} that passed (seed {self.seed}):"
        yield from (f"  {each.name} = {_tensor(each)}" for each in case.tensors)
        tensors = [each.name for each in case.tensors]
        yield from (f"  {name} = {spelling}" for name, spelling in case.options if spelling and name not in tensors)
        if case.gradient_layout != layouts.CONTIGUOUS:
            yield f"  the incoming gradient is not contiguous: {case.gradient_layout}"
        if case.is_interleaved:
            yield "  the kernel is also called on other data, before this call and before its backward pass"
        if self.are_guessed:
            yield "if the kernel is not meant for such input, have it assert so, or describe its input with --input"
        if self.saved_as:
            yield f"saved as {self.saved_as}"

    def _success(self) -> Iterator[str]:
        total = plural(self.passed.total(), "case")
        yield f"{self.kernel} agrees with {self.reference} in {total} ({self.seconds:.1f} s, seed {self.seed})"
        by_dtype = ", ".join(f"{count:,} in {dtype}" for dtype, count in self.passed.items())
        yield f"{by_dtype}; {self.with_gradients:,} with gradients"
        shown = sorted((each for each in self.families if each.rank), key=lambda each: (each.rank == 1, each.rank))
        if shown:
            more = len(shown) - MOST_FAMILIES_SHOWN
            yield "shapes: " + "; ".join(map(str, shown[:MOST_FAMILIES_SHOWN])) + f"; and {more} more" * (more > 0)
        if self.operators:
            yield f"torch.library.opcheck passes {', '.join(self.operators)}"
        yield from (f"not tried, since the kernel does not take it: {each}" for each in self.not_tried)
        for label, reasons in (
            ("without their gradients", self.without_gradients),
            ("declined by the kernel", self.declined),
            ("not taken by the reference", self.invalid),
        ):
            if reasons:
                yield f"{plural(reasons.total(), 'case')} {label}, as in: {reasons.most_common(1)[0][0]}"
        if self.was_cut_short:
            yield "the time ran out before all cases were tried: allow more with --seconds"


def _tensor(case: TensorCase) -> str:
    parts = [f"{case.dtype}{list(case.shape)}"]
    if case.is_float:
        parts.append(f"values {case.values}")
    if (place := case.placement) != layouts.placement(layouts.CONTIGUOUS, case.shape):
        parts.append(f"strides {list(place.strides)}" + f" from offset {place.offset}" * bool(place.offset))
    parts += [f"some of them {case.ignored}"] * (case.ignored is not None) + ["requires grad"] * case.requires_grad
    return ", ".join(parts)
