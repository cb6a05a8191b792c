"""`probe run` as a real process: the program sees and does what it would without it."""

import json
import os
import signal
import subprocess
import sys

import pytest

FAULTY = """
def train(bad_step=3, steps=5):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        (model(torch.ones(2)).abs() + 1 - 9 * (step == bad_step)).sqrt().sum().backward()
        optimizer.step()
"""
SELF_PORTRAIT = """
import signal, sys
print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, sys.flags, sys.stdin.read())
print([signal.getsignal(each) for each in signal.valid_signals()])
sys.exit(7)
"""


def report(shell, *arguments):
    return json.loads(shell("probe", "report", "--format", "json", *arguments).stdout)


def without_probes_lines(text):
    return [line for line in text.splitlines() if not line.startswith("probe")]


@pytest.mark.parametrize("program", [["portrait.py"], ["-m", "portrait"]])
def test_the_program_sees_the_same_world(program, shell, tmp_path):
    (tmp_path / "portrait.py").write_text(SELF_PORTRAIT)
    arguments = [*program, "--dir", "two words", "-m", "--", "--help"]

    plain, watched = shell("python", *arguments, input="typed"), shell("probe", "run", *arguments, input="typed")

    assert (watched.returncode, watched.stdout) == (7, plain.stdout)
    assert "nothing was watched" in watched.stderr
    assert report(shell)["run"]["gaps"] == ["no process ran a training step or a module's inference"]


@pytest.mark.parametrize("deep", ["never", "always"])
def test_an_uncaught_error_has_the_same_traceback(deep, scripts, shell):
    source = """
    class Net(nn.Linear):
        def forward(self, x):
            return F.cross_entropy(super().forward(x), torch.tensor([9]))
    try:
        Net(2, 2)(torch.ones(1, 2))
    finally:
        try:
            F.mse_loss(torch.ones(2), torch.ones(2)).backward()
        finally:
            F.cross_entropy(torch.ones(2, 2), torch.ones(3))
    """
    script = scripts.write(source)
    plain, watched = shell("python", script), shell("probe", "run", "--deep", deep, script)
    assert "Target 9 is out of bounds" in plain.stderr
    assert (watched.returncode, without_probes_lines(watched.stderr)) == (1, plain.stderr.splitlines())


def test_the_finding_goes_to_stderr_and_into_every_format(scripts, shell, tmp_path):
    watched = shell("probe", "run", "--dir", "my dumps", scripts.write(FAULTY + "train()"))

    assert (watched.returncode, watched.stdout) == (0, "")
    assert "error[nonfinite-forward] train.py:7:9  step 3\n" in watched.stderr
    assert "probe: 1 error in 5 steps (5 deep)" in watched.stderr
    [run] = (tmp_path / "my dumps").iterdir()
    assert f"probe report 'my dumps/{run.name}'" in watched.stderr
    assert run.stat().st_mode & 0o077 == 0

    result = report(shell, "my dumps")
    assert result["run"] == {"steps": 5, "deep_steps": 5, "gaps": [], "ended": True, "ignored": 0}
    expected = {"rule": "nonfinite-forward", "severity": "error", "file": str(tmp_path / "train.py"), "line": 7}
    expected |= {"column": 9, "end_line": 7, "end_column": 73, "step": 3, "last_step": 4, "count": 2, "op": "sqrt"}
    assert result["findings"][0].items() >= expected.items()

    [sarif] = json.loads(shell("probe", "report", run, "--format", "sarif").stdout)["runs"][0]["results"]
    assert sarif["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "train.py"},
        "region": {"startLine": 7, "startColumn": 9, "endLine": 7, "endColumn": 73},
    }
    text = shell("probe", "report", "my dumps", "--fail-on", "error")
    assert (text.returncode, "^^^ sqrt made 2 NaN of 2: its input went down to" in text.stdout) == (2, True)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert b"dumps" not in subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_child_processes_are_watched_and_data_loaders_are_not(method, scripts, shell, tmp_path):
    source = f"""
import multiprocessing
if __name__ == "__main__":
    print(list(torch.utils.data.DataLoader(range(4), 2, num_workers=1, multiprocessing_context="{method}")))
    child = multiprocessing.get_context("{method}").Process(target=train)
    child.start()
    child.join()
"""
    scripts.write(FAULTY + source)
    watched = shell("probe", "run", "--", "sh", "-c", f"'{sys.executable}' train.py")

    assert watched.stdout == "[tensor([0, 1]), tensor([2, 3])]\n"
    assert watched.stderr.count("probe: ") == 1
    assert len(list(tmp_path.glob(".probe/*/rank*"))) == 1
    result = report(shell)
    assert (result["run"]["ended"], [each["step"] for each in result["findings"]]) == (True, [3])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_ends_it_as_usual_and_the_printed_finding_is_stored(number, scripts, shell, tmp_path):
    script = scripts.write(FAULTY + "train(3, 10**9)")
    command = [sys.executable, "-m", "probe_lsp", "run", script]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        assert any("nonfinite-forward" in line for line in process.stderr)
        process.send_signal(number)
        assert "probe_lsp" not in process.stderr.read()
    assert process.returncode == -number
    result = report(shell)
    assert (result["run"]["ended"], result["findings"][0]["step"]) == (number == signal.SIGINT, 3)


@pytest.mark.parametrize(
    ("words", "first_line"),
    [(["sh", "job"], ""), (["job.sh"], ""), (["job"], "#!/usr/bin/env sh"), (["--", "job.sh"], "#!/bin/sh -e")],
)
def test_a_command_or_a_shell_script_needs_no_dashes(words, first_line, shell, tmp_path):
    (tmp_path / words[-1]).write_text(f'{first_line}\necho "$1" "${{PROBE_RUN:+watched}}"')
    assert shell("probe", "run", *words, "two words").stdout == "two words watched\n"


def test_python_by_its_path_runs_and_a_notebook_is_refused(shell, tmp_path):
    assert shell("probe", "run", sys.executable, "-c", "print(1)").stdout == "1\n"
    (tmp_path / "train.ipynb").write_text("{}")
    result = shell("probe", "run", "train.ipynb")
    assert (result.returncode, "probe_lsp.start()` in its first cell" in result.stderr) == (1, True)


def test_the_users_own_sitecustomize_still_runs(shell, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('customised')")
    result = shell("probe", "run", "--", sys.executable, "-c", "pass", env={"PYTHONPATH": str(tmp_path / "site")})
    assert result.stdout.endswith("customised\ncustomised\n")


def test_training_goes_on_when_no_trace_can_be_written(scripts, shell, tmp_path):
    (tmp_path / "file").touch()
    result = shell("probe", "run", "--dir", "file/dumps", scripts.write(FAULTY + "train(); print('done')"))
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert result.stderr.count("cannot write to") == 1
    assert "sqrt made 2 NaN" in result.stderr


@pytest.mark.parametrize("check", ["torch.distributions.Normal(h, 1)", "Head()(h)"], ids=["outside", "inside"])
def test_a_crash_over_nan_gets_its_line(check, scripts, shell):
    source = f"""
    class Head(nn.Module):
        def forward(self, h):
            return torch.distributions.Normal(h * 2, 1)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(30):
        h = (model(torch.ones(2)).abs() + 1 - 99 * (step == 20)).log()
        {check}.log_prob(torch.zeros(2)).sum().mul(0.01).backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    assert shell("probe", "run", scripts.write(source)).returncode == 1
    [finding] = report(shell)["findings"]
    assert (finding["op"], finding["line"], finding["step"]) == ("log", 9, 20)
    assert "the check that raised ValueError" in finding["message"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "nothing to run"),
        (["run", "absent.py"], "there is no script 'absent.py'"),
        (["run", "--", "no-such-command"], "no command 'no-such-command' on PATH"),
        (["run", "--max-size", "lots", "x.py"], "'lots' is not a size"),
        (["run", "--deep", "often", "x.py"], "invalid choice: 'often'"),
        (["report"], ".probe does not exist"),
        (["report", "."], "holds no run"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, message, shell, tmp_path):
    result = shell("probe", *arguments)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False)
    assert os.listdir(tmp_path) == []
