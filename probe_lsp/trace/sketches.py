"""What a trace holds only so that it can be compared with another."""

from typing import Literal

import msgspec

from probe_lsp.trace.limits import ByName, Many, Name, Number, Shape, Shaped
from probe_lsp.trace.stats import Packed

# How many of a tensor's elements are kept. Statistics are blind to their order, and these are not.
SPOTS = 16


class _Part(msgspec.Struct, array_like=True, frozen=True):
    pass


class Maker(_Part, frozen=True):
    """A call that helped to make a tensor before its deep step began. `spots` are its result's, or empty."""

    op: Name
    site: Number
    arguments: str
    spots: Packed


class Sketch(_Part, frozen=True):
    """A row of spots for each node of a deep step, and for some of its data the calls that made it, in order."""

    spots: Packed
    makers: dict[Number, Many[Maker]]
    # A digest of torch's generators as the step began.
    random: int


class InitialTensor(Shaped, frozen=True):
    """`site` is where it was last written to, or else where it was made."""

    name: Name
    dtype: Name
    shape: Shape
    site: Number | None


class Setup(msgspec.Struct, array_like=True, frozen=True, tag="setup"):
    """A record: the process, a model or an optimizer as it was first used. Tensors have statistics and spots."""

    kind: Literal["process", "model", "optimizer"]
    name: Name
    site: Number | None
    settings: ByName[str]
    tensors: Many[InitialTensor] = []
    values: Packed = Packed(False, b"")
    spots: Packed = Packed(False, b"")
