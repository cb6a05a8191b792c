"""The cases to try. Each campaign varies one thing beyond the shapes, so that a failure says what it takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from hypothesis import strategies as st
from msgspec.structs import replace

from probe_lsp.checking import layouts, values
from probe_lsp.checking.cases import Case, TensorCase, plain_case
from probe_lsp.checking.shapes import Family
from probe_lsp.checking.subject import Subject

# In a family's volume.
LARGEST_DRAWN = 1 << 14
LARGEST_FOR_VALUES = 1 << 11
LARGEST = 1 << 22
# Primes, so that no block divides them. A sum in half precision goes wrong only after some hundreds of terms or blocks.
LADDER = (67, 263, 1031, 4099, 16411, 65537, 262147)
# A longer sum of ordinary numbers does not fit the dtype.
LONGEST_IN_FLOAT16 = 20_000

Variation = Callable[[st.DrawFn, Family, Case], Case]


class Campaign(NamedTuple):
    """`share` is of all the drawn cases."""

    name: str
    cases: st.SearchStrategy[Case]
    share: float


class Campaigns:
    def __init__(self, subject: Subject, families: list[Family], seed: int, gradients: bool, unit_values: bool) -> None:
        self._subject, self._seed, self._gradients = subject, seed, gradients
        self._broadcasting = [each for each in families if each.broadcasts]
        self._plain = [each for each in families if not each.broadcasts] or families
        self._plain.sort(key=lambda family: (not family.rank, family.rank))
        self._kinds = [each for each in values.KINDS if each in values.OF_UNIT_SIZE or not unit_values]

    def drawn(self, dtype: str) -> Iterator[Campaign]:
        def cases(*variations: Variation, families: list[Family] = self._plain) -> st.SearchStrategy[Case]:
            return self._cases(dtype, families, variations, LARGEST_DRAWN, 1)

        yield Campaign("shapes", cases(), 0.18)
        yield Campaign("strides", cases(_strides), 0.18)
        if self._broadcasting:
            yield Campaign("broadcasting", cases(_broadcast, families=self._broadcasting), 0.14)
        yield Campaign("repeated calls", cases(_frozen, _interleaved), 0.05)
        yield Campaign("empty tensors", self._cases(dtype, self._plain, [_lenient], 16, 0), 0.02)
        for kind in self._kinds:
            families = [each for each in self._plain if each.rank and _takes(each, kind)]
            # With no dimension of 1, since only a few cases are drawn for each kind.
            if families:
                yield Campaign("values", self._cases(dtype, families, [_values(kind)], LARGEST_FOR_VALUES, 3), 0.02)
        yield Campaign(
            "everything", cases(_broadcast, _strides, _frozen, families=self._plain + self._broadcasting), 0.1
        )

    def ladders(self, dtype: str) -> Iterator[list[Case]]:
        """Each has cases that grow, along one dimension or along all, for as long as there is time."""
        lowest = min((family.rank for family in self._plain if family.rank > 1), default=self._plain[0].rank)
        for family in (each for each in self._plain if each.rank == lowest):
            for name in family.names:
                rungs = [dict.fromkeys(family.names, 3) | {name: size} for size in LADDER]
                has_sums = any(name not in [dim.name for dim in spec.dims] for spec in family.specs.values())
                # Terms of one sign are what makes a narrow sum stall.
                if (has_sums or not family.is_elementwise) and getattr(torch, dtype).itemsize <= 2:
                    yield [_summing_along(name, each) for each in self._ladder(family, rungs, dtype, "all equal")]
                    yield self._ladder(family, rungs[:-1], dtype, "between 0 and 1")
                else:
                    yield self._ladder(family, rungs[:-1], dtype, family.plain_values)
        for family in self._plain:
            inner = family.names[:2] + family.names[family.rank :]
            for sizes in ((17, 35, 70, 131, 300), (16, 32, 64, 128, 256)):
                rungs = [
                    dict.fromkeys(family.names, 2) | {name: size + n * (size % 16) for n, name in enumerate(inner)}
                    for size in sizes
                ]
                yield self._ladder(family, rungs, dtype, family.plain_values)

    def _ladder(self, family: Family, rungs: list[dict[str, int]], dtype: str, kind: str) -> list[Case]:
        plain = self._subject.plain_options
        return [
            plain_case(family, sizes, dtype, plain, self._seed, self._gradients).with_tensors(values=kind)
            for sizes in rungs
            if family.volume(sizes) <= (LARGEST if len(family.names) > 2 else LARGEST // 4)
            and (dtype != "float16" or max(sizes.values(), default=0) <= LONGEST_IN_FLOAT16)
        ]

    def _cases(
        self, dtype: str, families: list[Family], variations: Sequence[Variation], volume: int, least: int
    ) -> st.SearchStrategy[Case]:
        subject = self._subject

        @st.composite
        def cases(draw: st.DrawFn) -> Case:
            family = _one_of(draw, families)
            sizes = _sizes(draw, family, volume, least)
            options = tuple((name, _one_of(draw, list(each))) for name, each in subject.options.items())
            case = plain_case(family, sizes, dtype, options, self._seed, self._gradients)
            if subject.ignored_index is not None and draw(st.booleans()):
                case = _each(
                    case, lambda each: replace(each, ignored=subject.ignored_index) if each.dtype == "int64" else each
                )
            for variation in variations:
                case = variation(draw, family, case)
            return case

        return cases()


def _sizes(draw: st.DrawFn, family: Family, volume: int, least: int) -> dict[str, int]:
    """Log-uniform sizes, powers of two and their neighbours. Any dimension may be the one that gets the most room."""
    sizes = dict.fromkeys(family.names, max(least, 1))
    # Fixed multiples come on top, up to a point.
    volume = min(volume * family.volume({}), max(volume, LARGEST // 16))
    waiting = list(sizes)
    while waiting:
        name = waiting.pop(draw(st.integers(0, len(waiting) - 1)))
        room = (volume / family.volume(sizes | {name: 1})) ** (0.5 if name in family.quadratic else 1)
        power = 1 << draw(st.integers(0, max(0, int(math.log2(max(room, 1))))))
        size = draw(st.integers(power // 2 + 1, power)) if draw(st.booleans()) else power + _one_of(draw, (0, -1, 1))
        sizes[name] = max(size, least)
    return sizes


def _one_of[Choice](draw: st.DrawFn, choices: Sequence[Choice]) -> Choice:
    """Several times faster than making a `sampled_from` for each draw."""
    return choices[draw(st.integers(0, len(choices) - 1))]


def _each(case: Case, change: Callable[[TensorCase], TensorCase]) -> Case:
    return replace(case, tensors=tuple(map(change, case.tensors)))


def _summing_along(name: str, case: Case) -> Case:
    """With positive terms for the gradients that are sums along this dimension. In the others those only cancel."""
    case = _each(case, lambda each: replace(each, requires_grad=each.requires_grad and name not in each.dims))
    return replace(case, gradient_values="positive")


def _strides(draw: st.DrawFn, family: Family, case: Case) -> Case:
    case = _each(case, lambda each: replace(each, layout=_one_of(draw, layouts.LAYOUTS)))
    return replace(case, gradient_layout=_one_of(draw, layouts.GRADIENT_LAYOUTS))


def _broadcast(draw: st.DrawFn, family: Family, case: Case) -> Case:
    def broadcast(tensor: TensorCase) -> TensorCase:
        ones = [dim.may_be_one and draw(st.booleans()) for dim in family.specs[tensor.name].dims]
        leading = [*ones, False].index(False)
        dropped = draw(st.integers(0, leading)) if family.drops_dims and leading else 0
        shape = tuple(1 if is_one else size for is_one, size in zip(ones, tensor.shape, strict=True))
        dims = tuple("" if is_one else name for is_one, name in zip(ones, tensor.dims, strict=True))
        return replace(tensor, shape=shape[dropped:], dims=dims[dropped:])

    return _each(case, broadcast)


def _frozen(draw: st.DrawFn, family: Family, case: Case) -> Case:
    return _each(case, lambda each: replace(each, requires_grad=each.requires_grad and not draw(st.booleans())))


def _interleaved(draw: st.DrawFn, family: Family, case: Case) -> Case:
    return replace(case, is_interleaved=True)


def _lenient(draw: st.DrawFn, family: Family, case: Case) -> Case:
    return replace(case, is_required=False)


def _takes(family: Family, kind: str) -> bool:
    if kind in values.AT_THE_LIMITS:
        return family.is_elementwise
    return family.takes_minus_infinity if kind == values.MASKED else kind != family.plain_values


def _values(kind: str) -> Variation:
    def variation(draw: st.DrawFn, family: Family, case: Case) -> Case:
        names = [each.name for each in case.tensors if each.is_float]
        groups = [names[:1]] if kind == values.MASKED else [names, *([name] for name in names[:1] + names)]
        # An honest kernel may multiply or add two of them in another order than the reference.
        chosen = _one_of(draw, groups[kind in values.AT_THE_LIMITS :] or groups)
        case = _each(case, lambda each: replace(each, values=kind) if each.name in chosen else each)
        # A backward pass multiplies inputs together, in whatever order, and some orders overflow.
        overflows = kind in values.AT_THE_LIMITS or (case.dtype == "float16" and kind in values.FAR_FROM_ONE)
        return case.with_tensors(requires_grad=False) if overflows else case

    return variation
