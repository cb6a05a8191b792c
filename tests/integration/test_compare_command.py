"""`probe compare` on runs, on msprobe's dumps and on checkpoints."""

import copy
import csv
import io
import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from comparing import (
    SMALL,
    edited,
    line_of,
    recorded,
)
from safetensors.torch import save_file

from probe_lsp.analysis.run import Run
from probe_lsp.cli.main import main

DUMPS = Path(__file__).parents[1] / "msprobe-dumps"
GAIN = ("self.gain = 0.5", "self.gain = 0.6")


@pytest.fixture
def compare(capsys):
    def run(*arguments, status=0):
        assert main(["compare", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status == 1 else printed.out

    return run


def found(compare, reference, target):
    findings = json.loads(compare(reference, target, "--format", "json"))["findings"]
    return [(f["rule"], f["op"], f["line"], f["step"], f["rank"]) for f in findings if f["severity"] != "info"]


def rewrite(dump, pattern, change):
    for file in dump.glob(f"{pattern}/dump.json"):
        content = json.loads(file.read_text())
        change(content["data"])
        file.write_text(json.dumps(content))


def test_findings_are_kept_with_the_target_but_not_among_its_own(compare, scripts, capsys):
    reference, target = recorded(scripts, SMALL), recorded(scripts, SMALL, GAIN)
    text = compare(reference.path, target.path, "--fail-on", "warning", status=2)
    assert f"train.py:{line_of(SMALL, 'x + self.gain')}:20  step 0, module 0" in text
    assert f"edited since the reference: train.py:{line_of(SMALL, GAIN[0])}  self.gain = 0.6" in text
    assert target.refresh()
    assert [each.rule for each in target.report(compared=True).findings] == ["compare-call"]
    assert main(["report", str(target.path), "--fail-on", "warning"]) == 0
    assert "no findings" in capsys.readouterr().out
    assert "agree exactly" in compare(recorded(scripts, SMALL, GAIN).path, target.path)
    assert Run(target.path).report(compared=True).findings == []


def test_a_target_that_cannot_be_written_to_is_compared_all_the_same(compare, scripts):
    reference, target = recorded(scripts, SMALL), recorded(scripts, SMALL, GAIN)
    (target.path / "comparison.msgpack").mkdir()
    assert len(found(compare, reference.path, target.path)) == 1


def test_an_ignore_comment_silences_it(compare, scripts):
    comment = ("self.down(h)", "self.down(h)  # probe: ignore[compare-call]")
    assert "1 ignored" in compare(recorded(scripts, SMALL).path, recorded(scripts, SMALL, GAIN, comment).path)


def test_cells_stay_text_in_a_spreadsheet(compare, scripts):
    named = ("run = model", "run = nn.Sequential(); run.add_module('=SUM(1);@x\\x1b', model)")
    paths = recorded(scripts, SMALL, named).path, recorded(scripts, SMALL, named, GAIN).path
    [finding] = csv.DictReader(io.StringIO(compare(*paths, "--format", "csv")))
    assert (finding["rule"], finding["module"]) == ("compare-call", "'=SUM(1);'@x\\x1b.0")
    rows = list(csv.DictReader(io.StringIO(compare(*paths, "--format", "csv", "--table"))))
    assert next((row["step"], row["op"]) for row in rows if row["verdict"] == "first") == ("0", "mul")
    assert len(json.loads(compare(*paths, "--format", "json", "--table"))) == len(rows)
    assert len(compare(*paths, "--table").splitlines()) == len(rows) + 1


def test_statistics_are_compared_without_torch(scripts, shell):
    paths = recorded(scripts, SMALL).path, recorded(scripts, SMALL, GAIN).path
    for pair in (paths, (DUMPS / "v26-mix-clean", DUMPS / "v26-mix-nan")):
        done = shell("python", "-X", "importtime", "-m", "probe_lsp", "compare", *pair)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert ("1 warning" in done.stdout, "msgspec" in imported, imported & {"torch", "numpy"}) == (True, True, set())


def test_a_run_agrees_with_itself_and_the_user_is_told(capsys):
    run = str(DUMPS.parent / "traces" / "format-1")
    assert main(["compare", run, run]) == 0
    printed = capsys.readouterr()
    assert "no findings" in printed.out and "name the runs in it" in printed.err


def test_what_cannot_be_compared_is_refused_with_the_cause(compare, scripts, tmp_path):
    run = recorded(scripts, SMALL, ("range(3)", "range(1)")).path
    torch.save({"w": torch.ones(1)}, tmp_path / "w.pt")
    assert "does not exist" in compare(run, tmp_path / "missing", status=1)
    assert "no step in common" in compare(run, DUMPS / "v26-md5-clean", status=1)
    assert "a run and the other a checkpoint" in compare(run, tmp_path / "w.pt", status=1)


@pytest.mark.parametrize(
    ("reference", "target"),
    [
        ("v26-mix-clean", "v26-mix-nan"),
        ("v8-mix-clean", "v8-mix-nan"),
        ("v26-tensor-clean", "v26-tensor-nan"),
        ("v26-md5-clean", "v8-L1-nan"),
        ("v8-mix-clean", "v1-mix-nan"),
    ],
)
def test_two_dumps_part_at_the_changed_scalar(reference, target, compare):
    before = sorted((DUMPS / target).rglob("*"))
    assert found(compare, DUMPS / reference, DUMPS / target) == [("compare-call", "add", 22, 1, 0)]
    text = compare(DUMPS / reference, DUMPS / target)
    assert "0.0 where the reference has 2.0" in text
    assert ("in the saved tensors, the largest error is 2" in text) == ("tensor" in target)
    assert sorted((DUMPS / target).rglob("*")) == before


def test_clean_dumps_of_two_versions_agree(compare):
    assert "no findings in 2 steps (2 deep): the runs agree exactly" in compare(
        DUMPS / "v8-mix-clean", DUMPS / "v26-mix-clean"
    )


def test_a_checksum_alone_gives_the_first_bits_that_differ(compare, tmp_path):
    dump = shutil.copytree(DUMPS / "v26-md5-clean" / "dump", tmp_path / "dump")
    rewrite(dump, "*/*", lambda data: data["Torch.log.0.forward"]["output"][0].update(md5="00000000"))
    [note] = json.loads(compare(DUMPS / "v26-md5-clean", dump, "--format", "json"))["findings"]
    assert (note["severity"], note["line"], "checksum" in note["message"]) == ("info", 23, True)


def test_a_saved_tensor_that_cannot_be_loaded_leaves_the_statistics(compare, tmp_path):
    dump = shutil.copytree(DUMPS / "v26-tensor-nan" / "dump", tmp_path / "mes données")
    [file] = dump.rglob("Tensor.__add__.0.forward.output.0.pt")
    torch.save(Path("no tensor"), file)
    text = compare(DUMPS / "v26-tensor-clean", dump)
    assert "train.py:22" in text and "only running its code could load" in text


def dumped_program(scripts, *edits):
    """The program behind the dumps, without msprobe."""
    source = (DUMPS / "train.py").read_text()
    lines = ["" if "debugger" in line.lower() or '"--save"' in line else line for line in source.splitlines()]
    path = scripts.folder / "train.py"
    path.write_text(edited("\n".join(lines), *edits))
    return scripts.watched(path, deep="auto").directory


def test_a_run_is_compared_with_a_dump_call_by_call_or_module_by_module(compare, scripts):
    clean, faulty = dumped_program(scripts), dumped_program(scripts, ('"--fault" in sys.argv and ', ""))
    for dump in ("v26-mix-clean", "v8-mix-clean", "v26-md5-clean"):
        assert found(compare, DUMPS / dump, clean) == found(compare, clean, DUMPS / dump) == []
        assert found(compare, DUMPS / dump, faulty) == [("compare-call", "add", 22, 1, 0)]
    assert found(compare, faulty, DUMPS / "v26-L0-nan") == found(compare, faulty, DUMPS / "v26-L1-nan") == []
    assert found(compare, clean, DUMPS / "v26-L0-nan") == [("compare-call", "LogGate", 35, 1, 0)]
    assert found(compare, clean, DUMPS / "v26-L1-nan") == [("compare-call", "add", 22, 1, 0)]


def test_only_the_rank_where_it_began_is_blamed(compare, tmp_path):
    faulty = DUMPS / "v26-2rank-nan" / "dump"
    reference, target = (shutil.copytree(faulty, tmp_path / name) for name in ("reference", "target"))
    shutil.rmtree(reference / "step1" / "rank1")
    assert "not compared: rank 1, which only the target has" in compare(reference, target)
    shutil.copytree(faulty / "step1" / "rank0", reference / "step1" / "rank1")
    assert {rank for *_, rank in found(compare, reference, target)} == {1}


@pytest.fixture
def state():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8))
    return dict(model.state_dict())


def test_checkpoints_agree_across_wrappers_formats_and_dtypes(compare, state, tmp_path):
    torch.save({"model": {f"module.{name}": each for name, each in state.items()}, "step": 3}, tmp_path / "a.pt")
    narrow = [(name, each.bfloat16() if each.is_floating_point() else each) for name, each in state.items()]
    (tmp_path / "b").mkdir()
    save_file(dict(narrow[:3]), tmp_path / "b" / "model-00001-of-00002.safetensors")
    save_file(dict(narrow[3:]), tmp_path / "b" / "model-00002-of-00002.safetensors")
    torch.save({}, tmp_path / "b" / "optimizer.pt")
    assert "no findings in 9 tensors: they agree to" in compare(tmp_path / "a.pt", tmp_path / "b")


def test_checkpoints_differ_in_values_shapes_names_and_plain_numbers(compare, state, tmp_path):
    other = copy.deepcopy(state) | {"0.weight": state["0.weight"].T, "2.bias": torch.ones(3), "extra": torch.ones(1)}
    other["2.weight"][0, 0] = math.nan
    torch.save(state | {"lr": 0.1}, tmp_path / "a.pt")
    torch.save(other | {"lr": 0.2}, tmp_path / "b.ckpt")
    text = compare(tmp_path / "a.pt", tmp_path / "b.ckpt")
    for told in ("2 of 10 tensors differ; the first is 0.weight", "2.weight, with NaN", "2.bias is float32[3]"):
        assert told in text
    assert "only the target has extra" in text and "lr is 0.2, and 0.1 in the reference" in text
    rows = json.loads(compare(tmp_path / "a.pt", tmp_path / "b.ckpt", "--table", "--format", "json"))
    assert {row["name"]: row["error"] for row in rows}.items() >= {"0.bias": 0, "2.weight": "inf"}.items()


def test_a_bad_checkpoint_is_refused_and_its_code_is_not_run(compare, state, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(state, good := tmp_path / "good.pt")
    torch.save({"w": MakesAFolder()}, tmp_path / "code.pt")
    torch.save({"w": torch.ones(1).expand(1 << 40)}, tmp_path / "huge.pt")
    torch.save({"step": 1}, tmp_path / "plain.pt")
    (tmp_path / "cut.pt").write_bytes(good.read_bytes()[:200])
    (tmp_path / "text.safetensors").write_text("hello")
    causes = {"code.pt": "running its code", "huge.pt": "no data", "plain.pt": "no tensors", "cut.pt": "cannot load"}
    for name, cause in (causes | {"text.safetensors": "cannot load", "": "several checkpoints"}).items():
        assert cause in compare(good, tmp_path / name, status=1)
    assert not (tmp_path / "made").exists()
