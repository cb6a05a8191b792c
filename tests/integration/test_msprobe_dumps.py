"""msprobe's own dumps, opened as they are."""

import json
import os
import shutil
from pathlib import Path

import pytest

from probe_lsp.analysis.run import Run
from probe_lsp.analysis.streams import find_run
from probe_lsp.cli.main import main

DUMPS = Path(__file__).parents[1] / "msprobe-dumps"
LOG = ("nonfinite-forward", "log", 23, 1, 0, True)
EXPECTED = {
    "L0-nan": [("nonfinite-forward", "LogGate", 35, 1, 0, False)],
    "2rank-nan": [("nonfinite-forward", "log", 23, 1, 1, True)],
    "debug-nan": [("nonfinite-forward", "watched.loss", None, 1, 0, False)],
}


def found_in(path):
    findings = Run(find_run(path)).report().findings
    return [(f.rule, f.op, f.location and f.location.line, f.step, f.rank, f.exact) for f in findings]


@pytest.fixture
def dump(tmp_path):
    return shutil.copytree(DUMPS / "v26-mix-nan" / "dump", tmp_path / "mes données" / "dump")


@pytest.mark.parametrize("name", sorted(each.name for each in DUMPS.glob("v*")))
def test_each_dump_gives_its_finding_and_no_other(name):
    assert found_in(DUMPS / name) == EXPECTED.get(name.partition("-")[2], [LOG] * name.endswith("nan"))


@pytest.mark.parametrize(("level", "lines"), [("mix", (17, 12)), ("L1", (17, 12)), ("L0", (30, 29))])
def test_masks_and_absorbed_infinities_are_healthy_and_a_backward_fault_has_its_forward_line(level, lines):
    found = [(rule, line, step) for rule, _, line, step, _, _ in found_in(DUMPS / f"kinds-{level}")]
    assert found == [("nonfinite-backward", lines[0], 2), ("nonfinite-forward", lines[1], 3)]


@pytest.mark.parametrize("part", ["", "step1", "step1/proc8557", "step1/proc8557/dump.json"])
def test_any_part_of_a_dump_may_be_named(part, dump, capsys):
    assert main(["report", str(dump / part), "--format", "json", "--fail-on", "error"]) == 2
    report = json.loads(capsys.readouterr().out)
    assert (report["run"]["steps"], report["findings"][0]["module"]) == (1 if part else 2, "gate")
    assert "log made some NaN: its input went down to -0.764" in report["findings"][0]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_another_system_saves_them(encoding, dump):
    for file in list(dump.rglob("*.json")):
        text = file.read_text()
        file.unlink()
        file.with_name(file.name.upper()).write_text(text, encoding, newline="\r\n")
    (dump / "step1").rename(dump / "Step1")
    assert found_in(dump) == [LOG]


def test_a_step_that_is_being_written_is_named_and_read_once_it_is_whole(dump):
    [file] = dump.glob("step1/*/dump.json")
    content = file.read_bytes()
    file.write_bytes(content[:999])
    run = Run(dump)
    [gap] = run.report().gaps
    assert gap.startswith("step 1: step1/proc8557/dump.json is half-written or damaged") and run.report().steps == 1
    file.write_text('{"data": {"Torch.log.0.forward": 7}}')
    assert run.refresh() and "is not as msprobe writes it" in run.report().gaps[0]
    file.write_bytes(content)
    assert run.refresh() and (run.report().gaps, run.report().steps, len(run.report().findings)) == ([], 2, 1)
    assert not run.refresh()


def test_a_rerun_into_the_same_folder_replaces_the_last(dump):
    run = Run(dump)
    for folder in dump.glob("*/*"):
        os.utime(folder, (0, 0))
    shutil.copytree(DUMPS / "v26-mix-clean" / "dump", dump, dirs_exist_ok=True)
    assert run.refresh() and (run.report().findings, run.report().processes) == ([], 1)


def test_watch_judges_a_dump(dump, shell):
    result = shell("probe", "watch", dump, "--fail-on", "error", "--format", "jsonl")
    events = {event["event"]: event for event in map(json.loads, result.stdout.splitlines())}
    assert (result.returncode, events["finding"]["line"], events["run"]["step"]) == (2, 23, 1)


def test_keywords_named_shape_and_dtype_are_not_taken_for_a_tensor(dump):
    path = dump / "step1" / "proc8557" / "dump.json"
    content = json.loads(path.read_text())
    keywords = {"shape": {"type": "torch.Size", "value": [5]}, "dtype": {"type": "torch.dtype", "value": "torch.half"}}
    next(iter(content["data"].values()))["input_kwargs"] = keywords
    path.write_text(json.dumps(content))
    assert found_in(dump) == [LOG]


def test_a_dump_that_was_saved_with_sorted_keys_blames_nothing(dump):
    path = dump / "step1" / "proc8557" / "dump.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    report = Run(dump).report()
    assert report.findings == [] and "sorted keys" in report.gaps[0]
