"""The traces of earlier versions open whole. Neither they nor what `first-of-each-kind.json` says of them may change."""

import json
import shutil
import typing

import msgspec
import pytest
from samples import EVERY_FILE, TRACES, files_of, values_in

import probe_lsp
from probe_lsp.analysis.run import Run
from probe_lsp.trace import layout
from probe_lsp.trace.control import Control
from probe_lsp.trace.framing import FrameReader
from probe_lsp.trace.marks import Launcher, Merged
from probe_lsp.trace.recorded import Outline, Recorded
from probe_lsp.trace.records import Record
from probe_lsp.trace.summary import Summary
from probe_lsp.trace.tensor_files import saved_recipe

KINDS = {"index": Summary, "control": Control, "launcher": Launcher, "merged": Merged, "recorded": Outline | Recorded}
REPORTS = {
    "format-1": (24, 17, 0, [("nonfinite-forward", 16, 8, 23)]),
    "format-1-probe-0.2": (24, 20, 0, [("broadcast", 0, 20, 13), ("loss-spike", 20, 1, 13)]),
    "format-1-every-file": (7, 5, 1, [("nonfinite-forward", 3, 2, 12), ("broadcast", 0, 3, 20)]),
}


def records_in(file):
    reader = FrameReader(file, KINDS.get(file.stem, Record))
    records = list(reader)
    assert (reader.damaged, reader.offset) == (0, file.stat().st_size)
    return records


def holds(now, then):
    """Whether a value still has all that it had. It may have gained fields."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], each) for key, each in then.items())
    if isinstance(then, list):
        return len(now) >= len(then) and all(map(holds, now, then, strict=False))
    return repr(now) == repr(then)


def named(value):
    """With its fields' names, and only the start of what is long."""
    if isinstance(value, msgspec.Struct) or hasattr(value, "_asdict"):
        value = value._asdict() if isinstance(value, tuple) else msgspec.structs.asdict(value)
        return {name: named(each) for name, each in value.items()}
    if isinstance(value, dict):
        return {str(key): named(value[key]) for key in list(value)[:1]}
    if isinstance(value, list | tuple):
        return list(map(named, value[:2]))
    return value[:8].hex() if isinstance(value, bytes) else repr(value) if isinstance(value, float) else value


def first_of_each_kind():
    files = [file for file in files_of(TRACES) if file.suffix == ".msgpack"]
    records = [
        record
        for file in sorted(files, key=lambda file: EVERY_FILE in file.parents)
        for record in records_in(file)[::-1]
    ]
    [finding, _] = Run(EVERY_FILE).report().findings
    return {type(each).__name__: named(each) for each in [*records, saved_recipe(EVERY_FILE, finding)[0]]}


@pytest.mark.parametrize("file", sorted(TRACES.rglob("*.msgpack")), ids=lambda file: str(file.relative_to(TRACES)))
def test_every_value_of_every_frame_is_read(file):
    read = msgspec.msgpack.decode(msgspec.msgpack.encode(records_in(file)))
    assert len(read) == len(values_in(file)) > 0 and holds(read, values_in(file))


def test_each_field_keeps_its_meaning():
    then = json.loads((TRACES / "first-of-each-kind.json").read_text())
    now = first_of_each_kind()
    assert [kind for kind in then if not holds(now[kind], then[kind])] == []


def test_a_new_kind_of_record_gets_a_trace_too():
    assert {kind.__name__ for kind in typing.get_args(Record | Outline | Recorded)} <= first_of_each_kind().keys()


@pytest.mark.parametrize("name", REPORTS)
def test_the_report_is_the_same_from_the_index_and_from_the_records(name, tmp_path):
    bare = shutil.copytree(TRACES / name, tmp_path / name, ignore=shutil.ignore_patterns(layout.INDEX))
    report, rebuilt = Run(TRACES / name).report(), Run(bare).report()
    findings = [(each.rule, each.step, each.count, each.location.line) for each in report.findings]
    assert (report.steps, report.deep_steps, len(report.gaps), findings) == REPORTS[name]
    assert report.ended and repr(rebuilt) == repr(report)
    assert all(
        Run(TRACES / name).snapshot_of(f.location.file)[f.location.line - 1] == f.location.text for f in report.findings
    )


def test_recorded_tensors_load():
    old, new = (probe_lsp.load("*", run) for run in (TRACES / "format-1-probe-0.2", EVERY_FILE))
    assert [(each.name, each.step) for each in old + new] == [("tanh", 2), ("loss", 2), ("tanh", 1), ("sqrt", 1)]
    for call in (old[0], new[0]):
        assert call.value.allclose(call.inputs["0"].tanh())
