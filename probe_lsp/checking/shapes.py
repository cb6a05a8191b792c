"""What tensors a kernel takes, in the small language of `--input`, such as `..., 2*d` or `n: index<c`."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from probe_lsp.errors import OptionError
from probe_lsp.trace.pure_functions import DTYPES

MOST_LEADING_DIMS = 2
LARGEST_FIXED_TENSOR = 1 << 26
_ANY = "..."
_DIM = re.compile(r"(?:(?:([1-9]\d{0,8})\s*\*\s*)?([A-Za-z]\w*|\.\.\.)|([1-9]\d{0,8}))(\??)", re.ASCII)
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"


class Dim(NamedTuple):
    """`factor` times the size that is drawn for `name`; without a name, just `factor`."""

    name: str
    factor: int = 1
    may_be_one: bool = False

    def size(self, sizes: Mapping[str, int]) -> int:
        return self.factor * sizes.get(self.name, 1)

    def __str__(self) -> str:
        text = self.name if self.factor == 1 and self.name else "*".join(filter(None, [str(self.factor), self.name]))
        return text + "?" * self.may_be_one


class Spec(NamedTuple):
    """One tensor. Without a `dtype` it has the one being tested. Integers lie from 0 to `below` if that is given."""

    dims: tuple[Dim, ...]
    dtype: str | None = None
    low: float = -math.inf
    high: float = math.inf
    below: Dim | None = None

    def __str__(self) -> str:
        values = f"index<{self.below}" if self.below else self.dtype
        return ", ".join(map(str, self.dims)) + (f": {values}" if values else "")


class Family(NamedTuple):
    """Shapes that belong together, and what is known about the reference on them."""

    specs: dict[str, Spec]
    # False for shapes that the reference happens to take, so that any error from the kernel is a way of declining.
    is_required: bool = True
    # Whether a broadcast tensor may also leave out its leading dimensions.
    drops_dims: bool = True
    is_elementwise: bool = False
    # The most ordinary values on which the reference is finite.
    plain_values: str = "normal"
    takes_minus_infinity: bool = False
    # The dimensions with whose square the work grows, as it does with attention's length.
    quadratic: frozenset[str] = frozenset()

    @property
    def names(self) -> list[str]:
        """Of its dimensions, the innermost first."""
        dims = [dim for spec in self.specs.values() for dim in (*reversed(spec.dims), *filter(None, [spec.below]))]
        return list(dict.fromkeys(dim.name for dim in dims if dim.name))

    @property
    def rank(self) -> int:
        return len(next(iter(self.specs.values())).dims)

    @property
    def broadcasts(self) -> bool:
        return any(dim.may_be_one for spec in self.specs.values() for dim in spec.dims)

    def volume(self, sizes: Mapping[str, int]) -> int:
        """A measure of the work: as many elements as there would be in a tensor with all of the dimensions."""
        dims = [dim for spec in self.specs.values() for dim in spec.dims]
        factors = {name: max(dim.factor for dim in dims if dim.name == name) for name in {dim.name for dim in dims}}
        return math.prod(
            int((factors.get(name, 1) * max(1, sizes.get(name, 1))) ** (1 + (name in self.quadratic)))
            for name in self.names
        )

    def __str__(self) -> str:
        return ", ".join(f"{name}[{spec}]" for name, spec in self.specs.items())


def parse_families(inputs: Mapping[str, str]) -> list[Family]:
    """One for each number of dimensions that `...` may stand for."""
    specs = {name: _parse(name, text) for name, text in inputs.items()}
    has_any = any(dim.name == _ANY for spec in specs.values() for dim in spec.dims)
    return [
        Family({name: _with_leading(spec, count) for name, spec in specs.items()})
        for count in range(MOST_LEADING_DIMS + 1 if has_any else 1)
    ]


def _with_leading(spec: Spec, count: int) -> Spec:
    dims: list[Dim] = []
    for dim in spec.dims:
        dims += [dim._replace(name=f"_{number}") for number in range(count)] if dim.name == _ANY else [dim]
    return spec._replace(dims=tuple(dims))


def _parse(name: str, text: str) -> Spec:
    shape, _, values = text.partition(":")
    try:
        spec = Spec(tuple(_dim(each) for each in shape.split(",")) if shape.strip() else ())
        for word in values.split():
            spec = _constrained(spec, word)
        if math.prod(dim.factor for dim in spec.dims) > LARGEST_FIXED_TENSOR:
            raise ValueError(f"it has more than {LARGEST_FIXED_TENSOR:,} elements")
    except ValueError as error:
        raise OptionError(f"cannot read {text!r} as the input {name}: {error}") from None
    return spec


def _dim(text: str) -> Dim:
    if not (found := _DIM.fullmatch(text.strip())):
        raise ValueError(f"{text.strip()!r} is not a dimension such as 64, n, 2*n, n? or ...")
    return Dim(found[2] or "", int(found[1] or found[3] or 1), bool(found[4]))


def _constrained(spec: Spec, word: str) -> Spec:
    if word in DTYPES:
        return spec._replace(dtype=word)
    if word == "positive":
        return spec._replace(low=0.0)
    if word.startswith("index<"):
        return spec._replace(dtype=spec.dtype or "int64", below=_dim(word.removeprefix("index<")))
    if (ends := re.fullmatch(rf"({_NUMBER})\.\.({_NUMBER})", word)) and float(ends[1]) <= float(ends[2]):
        return spec._replace(low=float(ends[1]), high=float(ends[2]))
    raise ValueError(f"{word!r} is none of a dtype, positive, a range such as 0..1, and index<n")
