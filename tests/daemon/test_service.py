"""The daemon as a real process."""

import json
import os

import psutil
import pytest

from probe_lsp.analysis.run import Run
from probe_lsp.daemon import lifetime
from probe_lsp.trace import layout


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    folder.mkdir()
    yield folder
    while lifetime.stop(folder):
        pass


@pytest.fixture
def status(probe, project):
    return lambda: json.loads(probe("daemon", "status", "--format", "json", project).out)


def test_it_survives_two_starts_at_once_a_kill_and_a_planted_pid(project, spawn, probe, status, eventually):
    assert status() == {"running": False, "project": str(project), "pid": None}
    starts = [spawn("-m", "probe_lsp", "daemon", "start", project) for _ in range(3)]
    said = sorted(each.communicate()[0] for each in starts)
    first = psutil.Process(status()["pid"])
    assert [line.split(" for ")[0] for line in said] == ["started the daemon", *["the daemon is already running"] * 2]
    assert all(line.endswith(f"process {first.pid}\n") for line in said)
    assert first.net_connections("all") == []

    first.kill()
    eventually(lambda: not status()["running"])
    bystander = spawn("-c", "import time; time.sleep(99)")
    [file] = project.glob(".probe/daemon-*/status.json")
    file.write_text(file.read_text().replace(str(first.pid), str(bystander.pid)))
    assert probe("daemon", "stop", project).out.startswith("no daemon is running")
    assert probe("daemon", "start", project).out.startswith("started")
    assert status()["pid"] not in (first.pid, bystander.pid)
    assert probe("daemon", "stop", project).out.startswith("stopped")
    assert (status()["running"], bystander.poll()) == (False, None)


def test_it_hooks_the_projects_training_and_no_other(
    project, tmp_path, trainee, scripts, spawn, probe, status, eventually
):
    source = "\nif not os.fork(): os.chdir(os.pardir + '/' + os.pardir); time.sleep(999)\ntrain(pause=0.02)"
    (project / "sub").mkdir()
    (project / "probe_lsp.py").write_text("raise SystemExit('the project must not be imported')")
    assert probe("daemon", "start", project).status == 0
    inside = spawn(scripts.write(trainee + source), cwd=project / "sub")
    assert inside.stdout.readline() == "training\n"
    if any(
        "ptrace" in each
        for each in eventually(lambda: status()["hooked"] or status()["problems"])
        if each != inside.pid
    ):
        pytest.skip("ptrace is forbidden here")
    assert status()["hooked"] == [inside.pid]

    psutil.Process(status()["pid"]).kill()
    (project / "sub" / "bad").touch()
    [run] = layout.runs(project / ".probe")
    assert eventually(lambda: Run(run).report().findings)[0].op == "log"

    assert probe("detach", inside.pid, "--wait", 120).status == 0
    assert probe("daemon", "start", project).status == 0
    eventually(lambda: status()["runs"] == {"ended": 1})
    assert (status()["hooked"], status()["problems"], inside.poll()) == ([], [], None)
    assert not (tmp_path / ".probe").exists()


def test_it_follows_its_settings_and_a_dump_directory_that_is_made_again(project, probe, status, write_run, eventually):
    (project / "pyproject.toml").write_text("[tool.probe]\ndir = 'dumps'\nmax-total-size = '200kB'")
    assert probe("daemon", "start", project).status == 0
    (project / "dumps").rename(project / "old")
    run = write_run(project / "dumps", 2000, fault_at=1000, ending="died")
    eventually(lambda: status().get("runs") == {"died": 1} and status()["size"] < 200_000)
    assert (Run(run.path).report().steps, len(Run(run.path).report().findings)) == (2000, 1)
    assert "1 died" in probe("daemon", "status", project).out


def test_it_refuses_what_it_cannot_keep_safely(project, tmp_path, probe, status, eventually):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    assert probe("daemon", "start", project).status == probe("daemon", "stop", project).status == 0
    [folder] = project.glob(".probe/daemon-*")
    for link in (folder, project / ".probe"):
        link.rename(tmp_path / link.name)
        link.symlink_to(elsewhere)
        result = probe("daemon", "start", project)
        assert (result.status, f"{link} is a link" in result.err, result.err.count("\n")) == (1, True, 1)
    (project / "pyproject.toml").write_text("[tool.probe]\nmax-total-size = 'lots'")
    assert "'lots' is not a size" in probe("daemon", "start", project).err
    assert "is not a folder" in probe("daemon", "start", project / "absent").err
    assert (os.listdir(elsewhere), status()["running"]) == ([], False)
