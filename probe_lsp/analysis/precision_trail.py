"""How error passes from call to call in a shadowed step, and which calls that makes suspects."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from probe_lsp.trace.records import Phase

# A call magnifies error if it puts out this many times what it was given, or what one rounding makes.
LEAST_GAIN = 8.0
LONGEST_PATH = 16
# So many plain steps of arithmetic in a row are a loop.
SHORTEST_LOOP = 24
_ADDITIONS = frozenset({"add", "sub", "addcmul", "addcdiv", "lerp"})
_IN_A_LOOP = _ADDITIONS | {"mul", "div", "to", "copy", "clone", "where"}


def tolerance(bits: int) -> float:
    """The error from which a result counts as spoiled, for values with so many significant bits.

    Healthy networks reach a few percent in bfloat16. A float32 result that is 2% off has lost 18 of its 24 bits.
    """
    return 0.02 if bits > 11 else 0.05 if bits > 8 else 25 * 2.0**-bits


def spoiled_bits(error: float, bits: int) -> float:
    return max(0.0, bits + math.log2(min(error, 1.0))) if error else 0.0


@dataclass(slots=True, eq=False)
class Link:
    """One output of one call. `parent` made the input with the largest error."""

    number: int
    site: int
    module: str
    op: str
    phase: Phase
    dtype: str
    bits: int
    error: float
    parent: Link | None
    only_moves: bool = False
    has_one_input: bool = False
    # It turns values into a dtype with fewer bits than they had.
    narrows: bool = False
    has_overflowed: bool = False
    # It takes the difference of two tensors of one shape, at least one of which is being trained.
    compares: bool = False
    # It is a square, an absolute value or a norm; and whether its own result goes into one, at most scaled.
    is_even: bool = False
    feeds_even: bool = False
    # The error of its inputs' typical elements, where a few huge ones have kept that out of the norm.
    hidden_error: float = 0.0
    # The length of the run of plain arithmetic that it ends, and the error before that run.
    run: int = 0
    error_before_run: float = 0.0

    def __post_init__(self) -> None:
        if parent := self.parent:
            if self.is_even:
                parent.feeds_even = True
                if parent.parent and parent.op in ("mul", "div", "to", "where", "index"):
                    parent.parent.feeds_even = True
            if self.op in _IN_A_LOOP:
                self.run, self.error_before_run = parent.run + 1, parent.error_before_run
                return
        self.error_before_run = self.error

    @property
    def input_error(self) -> float:
        return self.parent.error if self.parent else 0.0

    @property
    def gain(self) -> float:
        return self.error / max(self.input_error, self.hidden_error, 2.0**-self.bits / 2)

    def path(self, length: int = LONGEST_PATH) -> list[Link]:
        """The calls that its error came through, itself last. One that another input drowned is not its source."""
        path = [self]
        while len(path) < length and (parent := path[-1].parent):
            if parent.error > 4 * path[-1].error and not (parent.has_overflowed or path[-1].has_one_input):
                break
            path.append(parent)
        return path[::-1]


@dataclass(slots=True)
class Suspect:
    """`magnifier` is where the error leapt, or the addition of a loop. `spoiled` are the results that show it."""

    magnifier: Link
    worst: Link
    is_loop: bool
    spoiled: list[Link] = field(default_factory=list)

    @property
    def path(self) -> list[Link]:
        """From a little before the magnifier to the worst result."""
        after = [] if self.is_loop else self.worst.path()
        return self.magnifier.path() + [each for each in after if each.number > self.magnifier.number]

    def history(self) -> Iterator[Link]:
        """Its path, and before the magnifier all that handed on more error than rounding makes."""
        yield from self.path
        link = self.magnifier.parent
        while link and link.error > LEAST_GAIN * 2.0**-link.bits:
            yield link
            link = link.parent

    @property
    def bits(self) -> int:
        """Those of the coarsest dtype whose rounding has a part in the error."""
        leading = self.magnifier.path()
        return min(each.bits for each in leading if each is self.magnifier or each.error or each.has_overflowed)

    @property
    def source(self) -> Link:
        """The last call before the magnifier to round in that dtype."""
        bits, earlier = self.bits, self.magnifier.path()[-2::-1]
        rounding = (each for each in earlier if each.bits == bits and (each.narrows or not each.only_moves))
        return next(rounding, self.magnifier)

    @property
    def key(self) -> tuple[object, ...]:
        """Alike for the layers of a model, and for a sine and a cosine of the same angles."""
        link = self.magnifier if self.is_loop or self.magnifier.op in _ADDITIONS else self.source
        return link.site, link.op, link.phase


def suspect_at(link: Link) -> Suspect | None:
    """Whether this result is the first on its way to be spoiled, and by more than the drift of many roundings."""
    if link.error < tolerance(24):
        return None
    path = link.path()
    if link.input_error < link.error / 1.5 or link.input_error < tolerance(link.bits):
        least = max(LEAST_GAIN, math.sqrt(max(each.gain for each in path)))
        if magnifier := next((each for each in path if each.gain >= least), None):
            suspect = Suspect(magnifier, link, is_loop=False)
            floor = tolerance(suspect.bits)
            if link.error >= floor and (link is magnifier or link.input_error < floor):
                return suspect
        if link.gain >= LEAST_GAIN:
            suspect = Suspect(link, link, is_loop=False)
            return suspect if link.error >= tolerance(suspect.bits) else None
    if link.run >= SHORTEST_LOOP and link.error >= max(tolerance(link.bits), LEAST_GAIN * link.error_before_run):
        loop = [each for each in link.path(SHORTEST_LOOP) if not each.only_moves and each.error != each.input_error]
        additions = [each for each in loop if each.op in _ADDITIONS] or loop
        for place, count in Counter((each.site, each.module) for each in additions).most_common(1):
            # The residual stream of a deep network is a long sum too, but not in one module.
            if count >= SHORTEST_LOOP / 4:
                return Suspect([each for each in additions if (each.site, each.module) == place][-1], link, True)
    return None


def gather(suspects: list[Suspect]) -> list[Suspect]:
    """One for each cause, in the order of the step."""
    causes: dict[tuple[object, ...], Suspect] = {}
    for suspect in suspects:
        cause = causes.setdefault(suspect.key, suspect)
        cause.spoiled.append(suspect.worst)
        if suspect.worst.error > cause.worst.error:
            cause.magnifier, cause.worst, cause.is_loop = suspect.magnifier, suspect.worst, suspect.is_loop
    return list(causes.values())
