"""`probe ps`, `attach`, `detach` and `hook` on real processes."""

import json
import os
import pwd
import random
import shutil
import signal
import stat
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from probe_lsp.analysis.run import Run
from probe_lsp.daemon import attaching, waking
from probe_lsp.trace import layout, mailbox
from probe_lsp.trace.mailbox import Letter, Reply

SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
WAIT = ("--wait", 120)


def may_ptrace():
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    return not scope.exists() or os.geteuid() == 0 or int(scope.read_text()) == 0


needs_ptrace = pytest.mark.skipif(not may_ptrace(), reason="ptrace is forbidden here")


def listed(probe, folder):
    return [each for each in json.loads(probe("ps", "--format", "json").out) if each["directory"] == str(folder)]


def finish(process, folder):
    (folder / "stop").touch()
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return out.strip(), err


def assert_untouched(scripts, trainee, outcome):
    assert scripts.plain(trainee + f"result = train({outcome.split()[0]})").scope["result"] == outcome


def environment_without(folder, *lacking, python=sys.executable):
    """A virtual environment with this one's packages, but for some. None of them is probe."""
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    [site] = folder.glob("lib/*/site-packages")
    for each in SITE_PACKAGES.iterdir():
        if not each.name.startswith(("probe_lsp", "_probe", "__pycache__", *lacking)) and each.suffix != ".pth":
            (site / each.name).symlink_to(each)
    return folder / "bin" / "python"


@needs_ptrace
@pytest.mark.parametrize(("cycles", "pause"), [(3, 0.02), pytest.param(200, 0, marks=pytest.mark.slow)])
def test_cycles_leave_the_weights_bit_identical(cycles, pause, trainee, scripts, spawn, probe, tmp_path):
    process = spawn(scripts.write(trainee + f"print(train(pause={pause}))"), "--token", "hf_SECRET")
    assert process.stdout.readline() == "training\n"
    seconds = []
    for _ in range(cycles):
        began = time.monotonic()
        assert probe("attach", process.pid, *WAIT).out.startswith(f"attached to process {process.pid}: {tmp_path}")
        seconds.append(time.monotonic() - began)
        assert [each["watched"] for each in listed(probe, tmp_path)] == [True]
        assert probe("detach", process.pid, *WAIT).out == f"detached from process {process.pid}\n"
    assert [each["watched"] for each in listed(probe, tmp_path)] == [False]
    assert probe("detach", process.pid).err == f"probe: probe is not watching process {process.pid}\n"
    outcome, err = finish(process, tmp_path)

    assert_untouched(scripts, trainee, outcome)
    assert (err.count("probe: no findings in"), len(err.splitlines())) == (cycles, cycles)
    runs = [Run(each) for each in layout.runs(tmp_path / ".probe")]
    assert [run.state for run in runs] == ["ended"] * cycles
    assert 3 <= runs[0].last_step.number < runs[-1].last_step.number < int(outcome.split()[0])
    assert not any(b"SECRET" in file.read_bytes() for file in tmp_path.glob(".probe/*/*/*"))
    print(f"{outcome.split()[0]} steps; attached in {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s")


@needs_ptrace
@pytest.mark.parametrize("tries", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_ctrl_c_or_a_kill_during_an_attach_does_not_hurt(tries, trainee, scripts, spawn, probe, tmp_path):
    process = spawn(scripts.write(trainee + "print(train(pause=0.02))"))
    assert process.stdout.readline() == "training\n"
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    for number in [signal.SIGINT, signal.SIGKILL] * (tries // 2):
        command = spawn("-m", "probe_lsp", "attach", process.pid, start_new_session=True, preexec_fn=restore)
        # To the whole group, as from a terminal, and just as the process is being woken.
        script = mailbox.path_of(process.pid, "py")
        before = layout.stamp_of(script)
        while command.poll() is None and layout.stamp_of(script) == before:
            pass
        time.sleep(random.random() * 0.005)
        if command.poll() is None:
            os.killpg(command.pid, number)
        assert "Traceback" not in command.communicate()[1]
        assert probe("attach", process.pid, *WAIT).status == 0
        assert probe("detach", process.pid, *WAIT).status == 0
    assert_untouched(scripts, trainee, finish(process, tmp_path)[0])


@needs_ptrace
def test_a_launcher_means_its_ranks_and_not_their_loaders(trainee, scripts, spawn, probe, tmp_path, eventually):
    source = """
import itertools, torch.distributed as dist
def main(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    loader = torch.utils.data.DataLoader(torch.randn(64, 32), 16, num_workers=1, persistent_workers=True)
    train(pause=0.02, wrap=nn.parallel.DistributedDataParallel, batches=itertools.chain.from_iterable(itertools.repeat(loader)))
torch.multiprocessing.start_processes(main, (), 2, start_method="fork")
"""
    launcher = spawn(scripts.write(trainee + source), env={"RANK": "0"})
    assert "training" in launcher.stdout.readline()
    ranks = psutil.Process(launcher.pid).children()
    [loader] = ranks[0].children()
    assert [(each["pid"], each["launcher"]) for each in listed(probe, tmp_path)] == [
        (each.pid, launcher.pid) for each in ranks
    ]
    assert "only serves training" in probe("attach", loader.pid).err

    assert probe("attach", launcher.pid, *WAIT).out.count("attached to") == 2
    assert probe("attach", ranks[1].pid).out.startswith("already watching")
    assert probe("detach", ranks[1].pid, *WAIT).status == probe("attach", ranks[1].pid, *WAIT).status == 0
    (tmp_path / "bad").touch()
    [run] = layout.runs(tmp_path / ".probe")
    eventually(lambda: Run(run).report().findings)
    assert probe("detach", launcher.pid, *WAIT).out.count("detached from") == 2

    report = Run(run).report()
    assert (report.processes, report.ended, [each.op for each in report.findings]) == (3, True, ["log"])


def test_the_start_up_hook_wakes_an_environment_without_probe(trainee, scripts, spawn, probe, tmp_path, monkeypatch):
    python = environment_without(tmp_path / "venv", "msgspec", "safetensors")
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    modules = lambda: set(subprocess.check_output([python, "-c", "import sys; print(*sys.modules)"], text=True).split())  # noqa: E731
    files, loaded = set(site.rglob("_probe*")), modules()
    assert "is off" in probe("hook", "status", "--python", python).out
    assert "is on" in probe("hook", "on", "--python", python).out
    # Newer Pythons load this codec to read any .pth file.
    assert modules() - loaded - {"encodings.utf_8_sig"} == {"_probe_dormant"}
    # The main thread only waits here, as in a program that trains beside its user interface.
    source = "import threading; thread = threading.Thread(target=train, kwargs={'pause': 0.02}); thread.start(); thread.join()"
    process = spawn(scripts.write(trainee + source), python=python, env={"PYTHONPATH": ""})
    assert process.stdout.readline() == "training\n"
    monkeypatch.delattr(sys, "remote_exec")

    (tmp_path / "file").touch()
    refused = probe("attach", process.pid, "--dir", tmp_path / "file" / "dumps", *WAIT)
    assert (refused.status, f"cannot write traces to {tmp_path}/file/dumps: Not a directory" in refused.err) == (
        1,
        True,
    )
    assert probe("attach", process.pid, "--dir", tmp_path / "dumps", *WAIT).status == 0
    (tmp_path / "bad").touch()
    assert any("error[nonfinite-forward] train.py:11:" in line for line in process.stderr)
    finish(process, tmp_path)

    [finding] = Run(layout.find_run(tmp_path / "dumps")).report().findings
    assert (finding.op, bool(finding.tensors)) == ("log", True)
    assert "is off" in probe("hook", "off", "--python", python).out
    assert (set(site.rglob("_probe*")), modules()) == (files, loaded)


def test_detach_reaches_probe_run_without_ptrace(trainee, scripts, spawn, probe, tmp_path):
    process = spawn("-m", "probe_lsp", "run", scripts.write(trainee + "print(train(pause=0.02))"))
    assert process.stdout.readline() == "training\n"
    assert probe("detach", process.pid, *WAIT).status == 0
    run = Run(layout.find_run(tmp_path / ".probe"))
    assert (run.state, [each["watched"] for each in listed(probe, tmp_path)]) == ("ended", [False])
    assert_untouched(scripts, trainee, finish(process, tmp_path)[0])


PRETENDER = (
    "import sys, time, types; sys.modules['torch'] = types.SimpleNamespace(__version__={!r}); print(flush=True)\n"
)


@needs_ptrace
@pytest.mark.parametrize(
    ("prelude", "lacking", "cause"),
    [
        ("import time; print(flush=True)\n", (), "it has not imported torch"),
        (PRETENDER.format("2.4.1+cu121"), (), "it runs torch 2.4.1+cu121, and probe needs 2.15 or later"),
        (PRETENDER.format("2.16.0"), ("numpy",), "its environment lacks numpy: run `{python} -m pip install numpy`"),
        (
            PRETENDER.format("2.16.0") + "sys.implementation.cache_tag = 'cpython-399'\n",
            ("msgspec",),
            "its environment lacks msgspec: run `{python} -m pip install msgspec`",
        ),
    ],
    ids=["torch", "version", "numpy", "another Python"],
)
def test_a_process_says_exactly_what_it_lacks(prelude, lacking, cause, spawn, tmp_path):
    python = environment_without(tmp_path / "venv", *lacking)
    process = spawn("-c", prelude + "while True: time.sleep(0.01)", python=python, env={"PYTHONPATH": ""})
    process.stdout.readline()
    worker = psutil.Process(process.pid)
    letter = attaching.ask_to_attach(worker, attaching.options_for(worker, None))
    assert attaching.reply_to(worker, letter, time.monotonic() + 60) == Reply(
        letter.sent, "failed", cause.format(python=python)
    )
    assert process.poll() is None


@needs_ptrace
def test_a_blocked_call_is_not_cut_short_and_the_attach_is_queued(spawn):
    source = "import ctypes, time; print(flush=True); print(ctypes.CDLL(None).read(0, ctypes.create_string_buffer(9), 9), flush=True); time.sleep(99)"
    process = spawn("-c", source, stdin=subprocess.PIPE)
    process.stdout.readline()
    worker = psutil.Process(process.pid)
    letter = attaching.ask_to_attach(worker, attaching.options_for(worker, None))
    assert "once its main thread is back" in attaching.reply_to(worker, letter, 0).detail
    print("abc", file=process.stdin, flush=True)
    assert process.stdout.readline() == "4\n"
    assert attaching.reply_to(worker, letter, time.monotonic() + 60).state == "failed"


@needs_ptrace
@pytest.mark.parametrize(
    ("python", "switch", "cause"),
    [
        (sys.executable, "1", "remote debugging switched off; run `probe hook on`"),
        ("/usr/bin/python3", "", "it does not run Python 3"),
    ],
)
def test_a_refusal_names_the_cause_and_the_way_out(python, switch, cause, spawn):
    if not shutil.which(python):
        pytest.skip("needs another Python")
    code = "import sys, time; print(sys.implementation.cache_tag, flush=True); time.sleep(99)"
    process = spawn("-c", code, python=python, env={"PYTHON_DISABLE_REMOTE_DEBUG": switch})
    if process.stdout.readline().strip() == sys.implementation.cache_tag and not switch:
        pytest.skip("needs another Python")
    worker = psutil.Process(process.pid)
    with pytest.raises(attaching.Refusal, match=cause):
        attaching.ask_to_attach(worker, attaching.options_for(worker, None))
    assert not attaching.is_asked_to_attach(worker)


def test_bad_targets_are_named_in_one_line(probe, spawn, dead_pid):
    idle = spawn("-c", "import time; time.sleep(99)")
    for arguments, cause in [
        (("attach", dead_pid), f"there is no process {dead_pid}"),
        (("attach", 10**30), "there is no process"),
        (("detach", -4), "there is no process -4"),
        (("attach", idle.pid), "has imported torch"),
        (("attach", idle.pid, "--wait", "nan"), "--wait must be 0 or more"),
        (("hook", "status", "--python", "/no/such/python"), "is not a Python 3"),
    ]:
        result = probe(*arguments)
        assert (result.status, result.out, cause in result.err, result.err.count("\n")) == (1, "", True, 1)


def test_a_mailbox_that_others_can_reach_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(mailbox, "folder", lambda: tmp_path / "mail")
    mailbox.send(1, Letter(5, "detach"))
    assert (mailbox.read(1, Letter, 5), mailbox.read(1, Letter, 6)) == (Letter(5, "detach"), None)
    (tmp_path / "mail").chmod(0o777)
    assert mailbox.read(1, Letter, 0) is None
    with pytest.raises(Exception, match="only you can reach"):
        mailbox.send(1, Letter(5, "detach"))


@pytest.mark.slow
@needs_ptrace
def test_another_user_is_kept_out_and_can_attach_to_their_own(trainee, scripts, spawn, probe, request):
    python = Path(sys.executable).resolve()
    if os.geteuid() or not all(each.stat().st_mode & stat.S_IXOTH for each in python.parents):
        pytest.skip("it takes root, and a Python that any user can run")
    folder, nobody = Path(tempfile.mkdtemp(dir="/tmp")), pwd.getpwnam("nobody")
    request.addfinalizer(lambda: shutil.rmtree(folder))
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    python = environment_without(folder / "venv", python=python)
    as_nobody = {"python": python, "user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "cwd": folder}
    as_nobody["env"] = {"PYTHONPATH": str(waking.PACKAGE.parent), "HOME": str(folder)}

    def theirs(*arguments):
        command = spawn("-m", "probe_lsp", *arguments, **as_nobody)
        return "".join(command.communicate())

    script = shutil.copy(scripts.write(trainee + "train(pause=0.02)"), folder)
    own, roots = spawn(script, **as_nobody), spawn(script, cwd=folder)
    assert own.stdout.readline() == roots.stdout.readline() == "training\n"

    assert [
        each["pid"] for each in json.loads(theirs("ps", "--format", "json")) if each["directory"] == str(folder)
    ] == [own.pid]
    assert "attached to" in theirs("attach", own.pid, *WAIT)
    assert "detached from" in theirs("detach", own.pid, *WAIT)
    assert "belongs to root" in theirs("attach", roots.pid)
    assert "use an environment of your own" in theirs("hook", "on")
    # As under sudo: the trace is still the owner's.
    assert probe("attach", own.pid, *WAIT).status == 0
    assert "no findings" in theirs("report")

    assert probe("attach", roots.pid, "--dir", folder / "private", *WAIT).status == 0
    for command in (["report"], ["request", "pause"], ["watch", "--fail-on", "error"]):
        assert "Permission denied" in theirs(*command, "private")
    (folder / "pyproject.toml").write_text("[tool.probe]\nshare = true")
    assert (
        probe("detach", roots.pid, *WAIT).status
        == probe("attach", roots.pid, "--dir", folder / "shared", *WAIT).status
        == 0
    )
    assert "no findings" in theirs("report", "shared")
    assert "Permission denied" in theirs("request", "pause", "shared")
