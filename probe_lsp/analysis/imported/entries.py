"""One step of a dump, in the same terms for msprobe 1.0, 8 and 26."""

import functools
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from probe_lsp.errors import TraceError
from probe_lsp.trace.layout import check_file
from probe_lsp.trace.limits import LONGEST_NAME, Shape
from probe_lsp.trace.msprobe_layout import StepFiles
from probe_lsp.trace.records import Operand
from probe_lsp.trace.stats import UNMEASURED, Stats

LARGEST_FILE = 1 << 30
_BYTES_OF_AN_ENDING = 4096
# Stands for a count that is only known not to be 0. Any count below 1 is worded as "some".
SOME = 0.5
_SIDE_FILES = ("stack.json", "construct.json")
_MODULE = re.compile(r"Module\.(?:(.*)\.)?([^.]+)\.(forward|backward|parameters_grad)(?:\.\d+)?")
_API = re.compile(r"([^.]+)\.(.+)\.\d+\.(forward|backward)")
_SAVED = re.compile(r"(.+)\.\d+\.debug")

Direction = Literal["forward", "backward", "parameters_grad", "saved"]


class Dumped(NamedTuple):
    """A tensor. `identity` is equal for equal tensors, which is all that a dump tells of the data flow."""

    operand: Operand
    identity: tuple[Any, ...]
    requires_grad: bool
    checksum: str | None
    file: str | None


class Entry(NamedTuple):
    key: str
    direction: Direction
    # An API's name, a module's class or a saved value's name.
    op: str
    # The module that it is, or that it ran in.
    module: str
    is_module: bool
    is_collective: bool
    inputs: list[Dumped | float]
    outputs: list[Dumped]
    parameters: dict[str, Dumped]

    @property
    def forward_key(self) -> str:
        head, _, tail = self.key.rpartition(f".{self.direction}")
        return f"{head}.forward{tail or '.0' * self.is_module}"


class DumpedStep(NamedTuple):
    task: str
    entries: list[Entry]
    stacks: dict[str, list[str]]


def read_step(files: StepFiles) -> DumpedStep:
    """Raises TraceError. The stacks and the hierarchy are optional, also for msprobe."""
    path = files.main
    try:
        dump = _load(path)
        sides: list[dict[str, Any]] = [_load(files.files[name]) if name in files.files else {} for name in _SIDE_FILES]
        stacks, parents = sides
        if stacks and all(map(str.isdecimal, stacks)):
            stacks = {key: frames for keys, frames in stacks.values() for key in keys}
        entries = [each for key, fields in dump["data"].items() for each in _entries(key, fields, parents)]
        if _is_out_of_order(entries):
            raise TraceError(f"{_name(path)} has lost the order of its calls: was it saved with sorted keys?")
        return DumpedStep(str(dump.get("task")), entries, {key: list(map(str, stacks[key] or ())) for key in stacks})
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise TraceError(f"{_name(path)} is not as msprobe writes it ({type(error).__name__}: {error})") from error
    except MemoryError:
        raise TraceError(f"{_name(path)} does not fit in memory") from None


def _is_out_of_order(entries: list[Entry]) -> bool:
    places = {entry.key: index for index, entry in enumerate(entries)}
    backward = [each for each in entries if each.direction == "backward" and each.forward_key in places]
    return bool(backward) and all(places[each.key] < places[each.forward_key] for each in backward)


def _load(path: Path) -> Any:
    check_file(path, LARGEST_FILE, _name(path))
    if any(folder.is_symlink() for folder in path.parents[:2]):
        raise TraceError(f"{_name(path)} lies behind a link")
    try:
        with path.open("rb") as file:
            # msprobe creates its side files empty, and fills a file in place. One that has no end is not read.
            if not (size := file.seek(0, os.SEEK_END)) and path.name.lower() in _SIDE_FILES:
                return {}
            file.seek(max(0, size - _BYTES_OF_AN_ENDING))
            if b"}" not in file.read():
                raise ValueError("it does not end as JSON does")
            file.seek(0)
            # This parser takes NaN and Infinity, which msprobe writes bare.
            return json.load(file)
    except (OSError, ValueError) as error:
        raise TraceError(f"{_name(path)} is half-written or damaged ({error})") from error


def _name(path: Path) -> str:
    return "/".join(path.parts[-3:])


def _entries(key: str, fields: Any, parents: dict[str, Any]) -> Iterator[Entry]:
    if len(key) > LONGEST_NAME:
        raise ValueError(f"a call's name has more than {LONGEST_NAME:,} characters")
    if saved := _SAVED.fullmatch(key):
        for name, tensor in _named(fields, saved[1]):
            yield Entry(key, "saved", name, "", False, False, [], [tensor], {})
        return
    module, api = _MODULE.fullmatch(key), _API.fullmatch(key)
    match = module or api
    if match is None:
        return
    direction: Any = match[3]
    if not module:
        parent = parents.get(key)
        module = _MODULE.fullmatch(str(parent[0] if isinstance(parent, list) else parent))
    named = fields if direction == "parameters_grad" else fields.get("parameters") or {}
    parameters = {name: tensor for name in named for _, tensor in _named(named[name], name)}
    given = {} if direction == "parameters_grad" else fields
    yield Entry(
        key,
        direction,
        match[2],
        (module and module[1]) or "",
        match is not api,
        match[1] == "Distributed",
        _arguments([given.get("input_args"), given.get("input_kwargs"), given.get("input")]),
        [each for each in _arguments(given.get("output")) if isinstance(each, Dumped)],
        parameters,
    )


def _arguments(value: Any) -> list[Dumped | float]:
    if isinstance(value, list):
        return [each for item in value if item for each in _arguments(item)]
    if not isinstance(value, dict):
        return []
    if _is_tensor(value):
        return [_tensor(value)]
    if isinstance(kind := value.get("type"), str):
        return [float(value["value"])] if kind in ("float", "int") else []
    return _arguments(list(value.values()))


def _named(value: Any, name: str) -> Iterator[tuple[str, Dumped]]:
    if _is_tensor(value):
        yield name, _tensor(value)
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named(item, f"{name}.{key}")


def _is_tensor(value: Any) -> bool:
    """A call's keywords, or a saved dict's keys, may have these names too."""
    return isinstance(value, dict) and isinstance(value.get("dtype"), str) and isinstance(value.get("shape"), list)


def _tensor(fields: dict[str, Any]) -> Dumped:
    dtype, shape = str(fields["dtype"]).removeprefix("torch."), _shape(*fields["shape"])
    numbers = [
        math.nan if (each := fields.get(name)) is None else float(each) for name in ("Min", "Max", "Mean", "Norm")
    ]
    stats = UNMEASURED if fields.get("Max") is None else _stats(math.prod(shape), *numbers)
    file, checksum = fields.get("data_name"), fields.get("md5")
    return Dumped(
        Operand(dtype, shape, stats),
        (dtype, shape, *(None if each != each else each for each in numbers)),
        fields.get("requires_grad") is not False,
        checksum if isinstance(checksum, str) else None,
        file if isinstance(file, str) and not re.search(r"[/\\]", file) else None,
    )


@functools.lru_cache(4096)
def _shape(*sizes: Any) -> tuple[int, ...]:
    shape: tuple[int, ...] = msgspec.convert(sizes, Shape)
    return shape


def _stats(elements: int, low: float, high: float, mean: float, norm: float) -> Stats:
    """msprobe counts nothing, and one NaN hides all else. A norm may overflow where no element does."""
    some, nan = (elements if low == high or elements == 1 else SOME), math.nan
    if low != low or high != high:
        return Stats(nan, nan, nan, nan, some, 0, 0, 0)
    if math.isinf(low) or math.isinf(high):
        return Stats(nan, nan, nan, nan, 0, some * (high == math.inf), some * (low == -math.inf), 0)
    mean, norm = (each if math.isfinite(each) else nan for each in (mean, norm))
    return Stats(low, high, mean, norm, 0, 0, 0, some * (low == 0 or high == 0))
