import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import probe_lsp
from probe_lsp.analysis.run import Run
from probe_lsp.cli.main import main
from probe_lsp.trace import layout

README = Path(__file__).parents[2] / "README.md"


def verdicts(output):
    return {subject.strip(): state for state, subject in re.findall(r"^(ok|limited|broken) +(.{12})", output, re.M)}


def test_the_demo_prints_what_the_readme_shows_and_leaves_a_run_to_open(shell, tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the user was imported')")
    demo = shell("python", "-P", "-m", "probe_lsp", "demo")
    assert demo.returncode == 0, demo.stderr
    shown = README.read_text().split("```\n")[1].splitlines()
    # The last digits of a mean differ from one processor to the next.
    assert [line for line in shown if line not in demo.stderr and "inputs:" not in line] == []
    (tmp_path / "random.py").unlink()
    [finding] = json.loads(shell("probe", "report", "--format", "json").stdout)["findings"]
    assert finding["file"] == str(tmp_path / "probe_demo.py")


def test_the_demo_neither_runs_nor_overwrites_another_script_of_its_name(shell, tmp_path):
    (tmp_path / "probe_demo.py").write_text("print('mine')")
    demo = shell("probe", "demo")
    assert (demo.returncode, demo.stdout, (tmp_path / "probe_demo.py").read_text()) == (1, "", "print('mine')")
    assert "probe_demo.py is here already" in demo.stderr


def test_the_doctor_finds_that_training_works_and_says_how_to_allow_attaching(tmp_path):
    environment = os.environ | {"RANK": "1", "WORLD_SIZE": "2", "PYTHON_DISABLE_REMOTE_DEBUG": "1"}
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environment["PATH"]])
    doctor = subprocess.run(
        [sys.executable, "-m", "probe_lsp", "doctor"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    states = verdicts(doctor.stdout)
    assert (doctor.returncode, states.pop("attach"), set(states.values())) == (0, "limited", {"ok"}), doctor.stdout
    assert "run on cpu" in states
    assert re.search(r"switched off\n +help: run `probe hook on`", doctor.stdout)
    assert os.listdir(tmp_path) == []


def test_the_doctor_names_each_thing_that_is_broken_and_goes_on(shell, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "torch.py").write_text("raise ImportError('libcudart.so.13: cannot open shared object file')")
    (tmp_path / "site" / "textual.py").write_text("")
    (tmp_path / "pyproject.toml").write_text("[tool.probe]\ndeep = 'often'\n")
    (tmp_path / ".probe").write_text("")
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    doctor = shell("probe", "doctor", env={"PYTHONPATH": path, "PATH": ""})
    broken = dict.fromkeys(["settings", "traces", "torch", "view"], "broken")
    assert verdicts(doctor.stdout) == broken | {"PATH": "limited", "lsp": "ok", "file events": "ok"}, doctor.stdout
    assert (doctor.returncode, doctor.stdout.count("help: "), doctor.stderr) == (1, 5, "")
    assert "libcudart.so.13" in doctor.stdout
    assert "'often'" in doctor.stdout


@pytest.mark.parametrize(
    ("word", "hint"), [("rnu", "did you mean run?"), ("train.py", "`probe run SCRIPT`"), ("zzz", "`probe --help`")]
)
def test_an_unknown_command_gets_a_hint(shell, word, hint):
    result = shell("probe", word)
    assert result.returncode == 1
    assert hint in result.stderr


def test_no_command_gets_the_help(shell):
    assert shell("probe").stdout == shell("probe", "--help").stdout != ""


def test_a_dump_directory_may_be_a_link_to_a_scratch_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / ".probe").symlink_to(scratch)
    with probe_lsp.watch():
        torch.nn.Linear(1, 1)(torch.ones(1)).backward()
        assert main(["request", "deep"]) == 0
    assert Run(layout.find_run(scratch)).report().steps == 1
