"""probe as a stranger gets it: in an environment of its own, far from the checkout."""

import os
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest
import torch
from lsp_client import Editor

ROOT = Path(__file__).parents[2]
TRAINING = """
import time, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
print("training", flush=True)
while True:
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    time.sleep(0.01)
"""


def output_of(*command, **keywords):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **keywords)
    assert result.returncode == 0, result.stdout
    return result.stdout


def a_wheel(folder):
    """By way of the source archive, as an index would have it."""
    output_of(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def a_git_url(folder):
    return f"git+{ROOT.as_uri()}"


def screen_of(command, showing):
    tmux = ["tmux", "-u", "-f", os.devnull, "-S", "socket"]
    output_of(*tmux, "new-session", "-d", "-x", "120", "-y", "40", *command)
    try:
        deadline = time.monotonic() + 120
        while showing not in (screen := output_of(*tmux, "capture-pane", "-p")) and time.monotonic() < deadline:
            time.sleep(0.2)
        return screen
    finally:
        output_of(*tmux, "kill-server")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
@pytest.mark.parametrize("source", [a_wheel, a_git_url])
def test_demo_view_lsp_and_attach_work_after_a_plain_install(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "environment", with_pip=True)
    python = tmp_path / "environment" / "bin" / "python"
    output_of(python, "-m", "pip", "install", source(tmp_path), f"torch=={torch.__version__.partition('+')[0]}")
    monkeypatch.setenv("PATH", f"{python.parent}{os.pathsep}{os.environ['PATH']}")
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)

    assert "error[nonfinite-forward] probe_demo.py:16:18  step 163" in output_of("probe", "demo")
    assert "help:" not in output_of("probe", "doctor")
    assert "dead-layer" in output_of("probe", "explain", "dead-layer")
    assert "div made 32 NaN" in screen_of(["probe", "view"], showing="div made 32 NaN")

    monkeypatch.setattr(sys, "executable", str(python))
    editor = Editor(project)
    try:
        editor.open(project / "probe_demo.py")
        [squiggle] = editor.until(lambda: editor.squiggles(project / "probe_demo.py"))
        assert squiggle["range"]["start"] == {"line": 15, "character": 17}
    finally:
        editor.close()

    with subprocess.Popen([python, "-c", TRAINING], stdout=subprocess.PIPE) as training:
        try:
            training.stdout.readline()
            assert output_of("probe", "attach", "--wait", "120", str(training.pid)).startswith("attached to")
            assert output_of("probe", "detach", "--wait", "120", str(training.pid)).startswith("detached from")
        finally:
            training.kill()
    assert output_of("probe", "report").startswith("no findings in")
