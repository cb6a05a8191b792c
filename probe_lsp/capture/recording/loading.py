"""`probe_lsp.load`: recorded calls and saved values, with their tensors."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from probe_lsp.analysis.recordings import FILTERS, Entry, Value, entries
from probe_lsp.capture import lifecycle
from probe_lsp.capture.recording.recording import recording_of
from probe_lsp.errors import TraceError
from probe_lsp.numerics.saved_tensors import load_values
from probe_lsp.recording_plan import plan_from
from probe_lsp.selection import Names
from probe_lsp.settings import load_settings
from probe_lsp.trace import layout
from probe_lsp.trace.recorded import Plain


class Values(Mapping[str, Tensor | Plain]):
    """By name, or by position. A tensor is read from the disk when it is asked for."""

    def __init__(self, values: dict[str, list[Value]]) -> None:
        self._values = values

    def __getitem__(self, name: str | int) -> Tensor | Plain:
        first, *more = map(_read, self._values[str(name)])
        # Each backward pass of a step adds to a gradient.
        return sum(more, first) if more else first  # type: ignore[arg-type]

    def __contains__(self, name: object) -> bool:
        return str(name) in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Values({', '.join(map(repr, self))})"


@dataclass(frozen=True)
class Loaded:
    name: str
    module: str
    step: int
    rank: int
    token: int | None
    file: str | None
    line: int | None
    inputs: Values = field(repr=False)
    outputs: Values = field(repr=False)
    input_gradients: Values = field(repr=False)
    output_gradients: Values = field(repr=False)

    @property
    def value(self) -> Any:
        """What was saved or returned: itself if it is one value, or else a dictionary of its parts."""
        return self.outputs[""] if "" in self.outputs else dict(self.outputs)

    @property
    def gradient(self) -> Any:
        """As `value`; None if no gradient came."""
        gradients = self.output_gradients
        return gradients[""] if "" in gradients else dict(gradients) or None


def load(name: str, path: str | os.PathLike[str] | None, choices: dict[str, Any]) -> list[Loaded]:
    if (hooks := lifecycle.current()) and hooks.session.recording:
        hooks.gate.safely(recording_of(hooks.session).flush)
        path = path or hooks.session.recorder.job.run
    run = layout.find_run(Path(path or load_settings(os.curdir).dir))
    return list(map(_loaded, entries(run, Names(name), plan_from("", choices, FILTERS), warnings.warn)))


def _loaded(entry: Entry) -> Loaded:
    call, place = entry.call, entry.place
    sides = (entry.inputs, entry.outputs)
    return Loaded(
        call.name,
        call.module,
        entry.step,
        entry.rank,
        call.token,
        place.file if place else None,
        place.line if place else None,
        *(Values({each.name: [each] for each in side}) for side in sides),
        *(Values({each.name: each.gradients for each in side if each.gradients}) for side in sides),
    )


def _read(value: Value) -> Tensor | Plain:
    if value.dtype is None:
        return value.plain
    if value.file is None:
        cause = "was left out, as the run's gaps say" if value.is_left_out else "was not recorded: use --record tensors"
        raise TraceError(f"the {value.dtype} tensor {value.name!r} {cause}".replace(" '' ", " "))
    if not layout.is_own_file(value.file):
        raise TraceError(f"{value.file} is gone, is a link, or is not written yet")
    tensor = load_values(value.file, value.key)[value.key]
    assert isinstance(tensor, Tensor)
    try:
        return torch.view_as_complex(tensor) if "complex" in value.dtype else tensor
    except RuntimeError as error:
        raise TraceError(f"cannot load {value.file}: {error}") from error
