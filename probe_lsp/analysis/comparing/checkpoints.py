"""Two checkpoints: which files they are, and the findings that follow from their tensors' errors."""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from probe_lsp.analysis.comparing.distance import roundoff
from probe_lsp.analysis.comparing.forward import FLOOR, ROUNDINGS
from probe_lsp.analysis.comparing.telling import by_how_much, some_of
from probe_lsp.analysis.phrases import plural
from probe_lsp.errors import TraceError
from probe_lsp.trace.records import Finding, Severity

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
# As transformers and its kin name a model's files, beside those of its optimizer and its trainer.
_MODEL_FILES = ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model", "consolidated")
MOST_LISTED = 5


class Entry(NamedTuple):
    """One name. Each side has a tensor's dtype and shape, or a plain value, or None if it lacks the name."""

    name: str
    reference: str | None
    target: str | None
    is_tensor: bool = False
    dtypes: tuple[str, str] | None = None
    error: float = math.nan
    # Both are NaN for tensors of different shapes.
    largest: float = math.nan
    cosine: float = math.nan

    @property
    def allowed(self) -> float:
        unit = max(map(roundoff, self.dtypes)) if self.dtypes else 0.0
        return max(FLOOR, ROUNDINGS * unit * (len(set(self.dtypes or ())) > 1)) if unit else 0.0


def checkpoint_files(path: Path) -> list[Path]:
    """Empty if it is neither such a file nor a folder of them."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in SUFFIXES and path.exists() else []
    for suffix in SUFFIXES:
        files = sorted(each for each in path.iterdir() if each.suffix.lower() == suffix)
        if shards := [each for each in files if each.stem.lower().partition("-0")[0] in _MODEL_FILES]:
            return shards
    files = sorted(each for each in path.iterdir() if each.suffix.lower() in SUFFIXES)
    if len(files) > 1:
        raise TraceError(f"{path} holds several checkpoints ({some_of([each.name for each in files])}): name one")
    return files


def checkpoint_findings(entries: list[Entry]) -> Iterator[Finding]:
    tensors = [each for each in entries if each.is_tensor]
    differing = [each for each in tensors if each.error > each.allowed and not math.isnan(each.largest)]
    if differing:
        worst = sorted(differing, key=lambda each: -each.error)[:MOST_LISTED]
        what = f"{len(differing):,} of {plural(len(tensors), 'tensor')} differ; the first is {_how(differing[0])}"
        notes = [f"furthest apart: {_how(each)}" for each in worst] if len(differing) > 1 else []
        what = what if len(differing) > 1 else f"one of {plural(len(tensors), 'tensor')} differs: {_how(differing[0])}"
        yield _finding("compare-weights", "warning", what, differing[0].name, notes)
    if unlike := [each for each in tensors if each.reference and each.target and math.isnan(each.largest)]:
        told = [f"{each.name} is {each.target}, and {each.reference} in the reference" for each in unlike]
        yield _finding("compare-weights", "warning", told[0], unlike[0].name, told[1:MOST_LISTED])
    for side, lacking in (
        ("reference", [e for e in tensors if not e.target]),
        ("target", [e for e in tensors if not e.reference]),
    ):
        if lacking:
            what = f"only the {side} has {some_of([each.name for each in lacking])}"
            yield _finding("compare-weights", "warning", what, lacking[0].name, [])
    plain = [each for each in entries if not each.is_tensor and each.reference and each.target]
    if told := [
        f"{e.name} is {e.target}, and {e.reference} in the reference" for e in plain if e.reference != e.target
    ]:
        yield _finding("compare-settings", "info", told[0], "", told[1:MOST_LISTED])


def _how(entry: Entry) -> str:
    if entry.largest == math.inf:
        return f"{entry.name}, with NaN or Inf where the other has none"
    return f"{entry.name}, {by_how_much(entry.error)} (largest error {entry.largest:.3g}, cosine {entry.cosine:.6g})"


def _finding(rule: str, severity: Severity, what: str, name: str, notes: list[str]) -> Finding:
    identity = f"{zlib.crc32(what.encode(errors='replace')):08x}"
    remedy = "`--table` lists every tensor; compare the runs that made them to get the line"
    module = name.rpartition(".")[0] or None
    return Finding(identity, rule, severity, 0, 0, 0, "update", what, remedy, module=module, notes=notes)
