"""Finding out what shapes two functions take, by calling them, and how the reference behaves on those."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from probe_lsp.checking import values
from probe_lsp.checking.bench import Bench
from probe_lsp.checking.cases import Case, plain_case
from probe_lsp.checking.judge import Verdict
from probe_lsp.checking.shapes import Dim, Family, Spec
from probe_lsp.checking.sizing import LargestTensor
from probe_lsp.checking.trials import Pass
from probe_lsp.errors import OptionError
from probe_lsp.numerics.error_metrics import widened

MOST_GUESSES_FOR_A_RANK = 600
MOST_REFUSALS_FOR_A_RANK = 4
# Kernels that want whole blocks.
_MULTIPLES = (1, 16, 128)
# All different, so that a wrong guess does not fit by chance; and the last is odd, to tell if it must be even.
_SIZES = (7, 5, 3, 4, 6, 9, 10, 11)
_FREE = Dim("n")
_WEIGHTS = re.compile(r"w\d?|w_\w+|\w*weight\w*|\w*bias\w*|gamma|beta|\w*(mean|var)|kernel|filters?")
_INDICES = re.compile(r"\w*(ids|idx|index|indices|labels?|tokens|positions)")
_MASKS = re.compile(r"\w*mask\w*|cond(ition)?|keep")


class Guesser:
    def __init__(self, bench: Bench, dtypes: Sequence[str], gradients: bool) -> None:
        self._bench, self._subject, self._gradients = bench, bench.subject, gradients
        # The widest that the reference takes is the surest to tell by.
        self._dtypes = sorted(dtypes, key=lambda name: -getattr(torch, name).itemsize)
        self._dtype = self._dtypes[0]
        self._refusals: list[tuple[Family, Verdict]] = []
        self._complaint = ""
        self.notes: list[str] = []

    def guess(self) -> list[Family]:
        subject = self._subject
        found = self._fits(subject.tensors)
        if not found and subject.numbers_by_name:
            refusals, self._refusals = self._refusals, []
            if not (found := self._fits(subject.tensors + subject.numbers_by_name)):
                self._refusals = refusals
        if not found:
            return self._without_a_fit()
        ranks = {each.rank for each in found}
        refused = {family.rank: verdict for family, verdict in reversed(self._refusals) if family.rank not in ranks}
        self.notes += [
            f"{subject.tensors[0]} with {rank} dimension{'s' * (rank != 1)}: {verdict.what}"
            for rank, verdict in sorted(refused.items())
        ]
        return found + [variant for family in found for variant in self._broadcasts(family)]

    def studied(self, family: Family) -> Family:
        """With what can be learnt about the reference."""
        plain = next((kind for kind in values.PLAIN if self._is_finite(family._replace(plain_values=kind))), "normal")
        family = family._replace(plain_values=plain)
        family = family._replace(is_elementwise=self._is_elementwise(family))
        if family.is_elementwise:
            return family
        case = self._case(family)
        masked = self._outputs(case, [case.with_tensors(values=values.MASKED).data()[0], *case.data()[1:]])
        return family._replace(
            takes_minus_infinity=masked is not None and not any(widened(each).isnan().any() for each in masked),
            quadratic=frozenset(name for name in family.names if self._is_quadratic(family, name)),
        )

    def _fits(self, required: list[str]) -> list[Family]:
        optional = self._subject.optional_tensors
        found: list[Family] = []
        for names in [required, *[required + optional] * bool(optional)]:
            for dtype in self._dtypes:
                self._dtype = dtype
                if these := self._families_of(names):
                    found += these
                    break
        return found

    def _without_a_fit(self) -> list[Family]:
        """A kernel that trips over everything is wrong, and the search will say how."""
        if tripped := [family for family, verdict in self._refusals if verdict.is_failure]:
            return tripped[:1]
        if self._refusals:
            family, verdict = self._refusals[0]
            reason = f"the kernel declines all that probe tried, such as {family}, with {verdict.what}"
        else:
            reason = f"the reference takes nothing that probe tried, and said {self._complaint}"
        example = " ".join(f"--input '{name}=m, n'" for name in self._subject.tensors[:2])
        raise OptionError(f"{reason}. Describe the tensors, as in {example}")

    def _families_of(self, names: list[str]) -> list[Family]:
        found = [family for rank in (2, 3, 4) for family in self._families_of_rank(names, rank)]
        # Given vectors, a product of matrices means something else.
        if not any(_FREE.name in family.names for family in found):
            found += self._families_of_rank(names, 1)
        if found and all(family.is_elementwise for family in found):
            scalars = found[0]._replace(specs={name: spec._replace(dims=()) for name, spec in found[0].specs.items()})
            found.append(scalars._replace(is_required=False))
        return found or self._families_of_rank(names, 5)

    def _families_of_rank(self, names: list[str], rank: int) -> list[Family]:
        """The likeliest that both functions take and, if there is one, another with a dimension more."""
        found: list[Family] = []
        refusals = 0
        # A weight or a table has one shape.
        wanted = 1 if _INDICES.fullmatch(names[0]) or any(_WEIGHTS.fullmatch(name.lower()) for name in names[1:]) else 2
        for lead in _leads(names[0], rank):
            for specs in itertools.islice(_guesses(names, lead), MOST_GUESSES_FOR_A_RANK):
                family = Family(specs)
                if (found and _FREE.name not in family.names) or not self._is_meant(family):
                    continue
                if fitted := self._fitted(self.studied(family)):
                    found.append(fitted)
                refusals += not fitted
                if refusals == MOST_REFUSALS_FOR_A_RANK or len(found) == wanted or (fitted and fitted.is_elementwise):
                    return found
            if found or refusals:
                break
        return found

    def _is_meant(self, family: Family) -> bool:
        """Whether the reference takes it, and not by chance, as when uneven chunks broadcast."""
        case = self._case(family)
        larger = self._case(family, {name: size + 4 for name, size in case.sizes})
        if self._outputs(case) is None or self._outputs(larger) is None:
            return False
        # What it also takes as floats is no index, but only promoted.
        guessed = (name for name, spec in family.specs.items() if spec.below and not _INDICES.fullmatch(name.lower()))
        floats = (family._replace(specs=family.specs | {name: Spec(family.specs[name].dims)}) for name in guessed)
        return all(self._outputs(self._case(each)) is None for each in floats)

    def _fitted(self, family: Family) -> Family | None:
        """The family, or the multiples of it that the kernel asks for. None if the kernel raises on them all."""
        first = None
        for multiple in _MULTIPLES:
            scaled = _in_multiples(family, multiple)
            sizes = dict.fromkeys(family.names, 2 if multiple < 64 else 1) if multiple > 1 else None
            verdict = self._bench.judge(self._case(scaled, sizes).with_tensors(requires_grad=self._gradients))
            first = first or verdict
            if verdict.outcome in ("passed", "wrong"):
                # Tripping over a partial block is a bug, and turning one down is not.
                if first.outcome == "raised" and verdict.outcome == "wrong":
                    break
                return scaled if first.outcome == "declined" else family
        assert first
        self._refusals.append((family, first))
        return None

    def _broadcasts(self, family: Family) -> Iterator[Family]:
        (first, lead), *others = family.specs.items()
        if not others or not family.rank:
            return
        if family.is_elementwise and all(spec.dims == lead.dims for _, spec in others):
            specs = {name: _optional(spec, len(spec.dims)) for name, spec in family.specs.items()}
            variant = family._replace(specs=specs)
        elif family.is_elementwise:
            specs = {name: _optional(spec._replace(dims=lead.dims), family.rank) for name, spec in others}
            variant = family._replace(specs={first: lead} | specs, is_required=False)
        else:
            # Those that share the first tensor's batch dimensions.
            batch = max(1, family.rank - 2)
            specs = {
                name: _optional(
                    spec, batch * (len(spec.dims) > 1 and spec.dims[:batch] == lead.dims[:batch] and not spec.below)
                )
                for name, spec in others
            }
            variant = family._replace(specs={first: lead} | specs, is_required=False, drops_dims=False)
        if variant.broadcasts:
            yield variant

    def _case(self, family: Family, sizes: dict[str, int] | None = None) -> Case:
        has_blocks = any(dim.factor > 4 for spec in family.specs.values() for dim in spec.dims if dim.name)
        sizes = sizes or dict(zip(family.names, itertools.cycle((2, 1, 3) if has_blocks else _SIZES)))
        return plain_case(family, sizes, self._dtype, self._subject.plain_options)

    def _outputs(self, case: Case, data: list[Tensor] | None = None) -> list[Tensor] | None:
        """The reference's, on the CPU if it will run there: a wrong guess at an index can be fatal on a GPU."""
        trial = self._bench.trial(case, data)
        has_indices = not all(each.is_float for each in case.tensors)
        for device in dict.fromkeys([torch.device("cpu"), *[trial.device] * (not has_indices)]):
            try:
                # torch's fused attention lets through shapes that make no sense, and hides how much work it does.
                with sdpa_kernel(SDPBackend.MATH):
                    call = Pass(trial, trial.reference, trial.values, device, differentiable=False, is_laid_out=False)
                return call.results(call.written())
            except Exception as error:
                self._complaint = self._complaint or f"{type(error).__name__}: {error}"[:300]
        return None

    def _is_finite(self, family: Family) -> bool:
        outputs = self._outputs(self._case(family))
        return outputs is not None and not any(widened(each).isnan().any() for each in outputs)

    def _is_elementwise(self, family: Family) -> bool:
        """Whether a slice of the inputs, along any dimension, gives that slice of the outputs."""
        case = self._case(family)
        data, whole = case.data(), self._outputs(case)
        if not whole or any(each.shape != data[0].shape for each in whole):
            return False
        if any(each.shape != data[0].shape[data[0].dim() - each.dim() :] for each in data):
            return False
        for dimension, index in itertools.product(range(-data[0].dim(), 0), range(3)):
            part = self._outputs(case, [_slice(each, dimension, index) for each in data])
            if part is None or not all(
                map(_are_alike, part, (_slice(each, dimension, index) for each in whole), strict=False)
            ):
                return False
        return True

    def _is_quadratic(self, family: Family, name: str) -> bool:
        largest: list[int] = []
        for prime in (23, 47):
            with LargestTensor() as meter:
                self._outputs(self._case(family, dict.fromkeys(family.names, 2) | {name: prime}))
            # At these sizes a square table may still be smaller than the inputs.
            if any(size and not size % prime**2 for size in meter.sizes):
                return True
            largest.append(meter.elements)
        return largest[1] > 3 * largest[0]


def _slice(tensor: Tensor, dimension: int, index: int) -> Tensor:
    return tensor.narrow(dimension, index % tensor.shape[dimension], 1) if tensor.dim() >= -dimension else tensor


def _are_alike(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and widened(one).allclose(widened(other), 1e-2, 1e-4, equal_nan=True)


def _optional(spec: Spec, count: int) -> Spec:
    return spec._replace(dims=tuple(dim._replace(may_be_one=number < count) for number, dim in enumerate(spec.dims)))


def _in_multiples(family: Family, multiple: int) -> Family:
    inner = {_FREE.name, *(dim.name for dim in next(iter(family.specs.values())).dims[-2:])}

    def scaled(dim: Any) -> Any:
        return dim._replace(factor=dim.factor * multiple) if dim and dim.name in inner else dim

    specs = {
        name: spec._replace(dims=tuple(map(scaled, spec.dims)), below=scaled(spec.below))
        for name, spec in family.specs.items()
    }
    return family._replace(specs=specs)


def _leads(name: str, rank: int) -> Iterator[Spec]:
    """For the first tensor: any shape, then one that splits into gates or into groups of channels, or is square."""
    dims = tuple(map(Dim, "abcde"[:rank]))
    if _INDICES.fullmatch(name):
        yield Spec(dims, "int64", below=_FREE)
    if _MASKS.fullmatch(name):
        yield Spec(dims, "bool")
    yield Spec(dims)
    for parts in (2, 3, 4):
        yield Spec((*dims[:-1], dims[-1]._replace(factor=parts)))
    if rank > 2:
        yield Spec((dims[0], dims[1]._replace(factor=2), *dims[2:]))
    if rank > 1:
        yield Spec((*dims[:-1], dims[-2]))


def _guesses(names: list[str], lead: Spec) -> Iterator[dict[str, Spec]]:
    """All combinations of the other tensors' candidates, those of the likeliest first."""
    has_weight = False
    candidates = []
    for name in names[1:]:
        is_weight = bool(_WEIGHTS.fullmatch(name.lower())) or (has_weight and name[0] == "b")
        candidates.append(_candidates(name.lower(), lead, is_weight))
        has_weight = has_weight or is_weight
    for total in range(sum(len(each) - 1 for each in candidates) + 1):
        for chosen in _adding_up_to(total, candidates):
            yield dict(zip(names, (lead, *chosen), strict=True))


def _adding_up_to(total: int, candidates: list[list[Spec]]) -> Iterator[tuple[Spec, ...]]:
    if not candidates:
        yield from [()] * (total == 0)
        return
    for position, spec in enumerate(candidates[0][: total + 1]):
        yield from ((spec, *rest) for rest in _adding_up_to(total - position, candidates[1:]))


def _candidates(name: str, lead: Spec, is_weight: bool) -> list[Spec]:
    same, last, batch, n = lead.dims, lead.dims[-1], lead.dims[:-2], _FREE
    half, window = last._replace(factor=1), (Dim("", 3),) * len(batch)
    matrices = [(n, last), (last, n)]
    kernels = [(n, same[1], *window), (same[1], Dim("", 1), *window)] if batch else []
    vectors = [(last,), (n,), same[1:2], same[:1]]
    batched = [(*batch, n, last), (*batch, last, n)]
    parts = [same[:-1], same[-2:], (*same[-2:-1], half), (*same[:-1], half), (*same[:-1], n), same[:-1] + same[-2:-1]]
    if len(same) == 1:
        shapes = [same, ()]
    elif lead.below:
        shapes = [(n, Dim("m")), same, (n,)]
    elif is_weight:
        products = [*matrices, *kernels] if name[0] != "b" and name.startswith(("w", "k", "f")) else []
        shapes = [*products, *vectors, same, *parts, ()]
    else:
        shapes = [same, *batched, *matrices, *parts[:3], *kernels, *vectors, *parts[3:], ()]
    floats = [Spec(each) for each in dict.fromkeys(shapes)]
    labels = [Spec(same[:-1], "int64", below=last), Spec(same[:1] + same[2:], "int64", below=same[:2][-1])]
    indices = [*labels, Spec(same, "int64", below=last), Spec((n,), "int64", below=same[0])]
    indices.append(Spec(same[:1], "int64", below=same[0]))
    masks = [spec._replace(dtype="bool") for spec in floats]
    if _INDICES.fullmatch(name):
        return [*(indices if "label" in name else reversed(indices)), *floats]
    if name.startswith("target"):
        return [*labels, *floats]
    if _MASKS.fullmatch(name):
        return [*masks[:1], *(Spec(each, "bool") for each in parts[-1:]), *masks[1:], *floats]
    return floats if is_weight else [floats[0], *labels[:1], *floats[1:], *indices[1:], masks[0]]
