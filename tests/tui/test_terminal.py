import os
import shlex
import shutil
import subprocess
import sys
import time

import psutil
import pytest

TRAINING = """
    import os, time
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while not os.path.exists("stop"):
        loss = torch.sqrt(model(torch.randn(8, 4)) + 2 - 9 * os.path.exists("fault")).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.1)
"""


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_following_and_steering_a_live_run_in_tmux(scripts, tmp_path):
    script, probe = scripts.write(TRAINING), [sys.executable, "-m", "probe_lsp"]
    editor = shlex.join(["sh", "-c", 'echo "editing $0 $1"; read line'])
    environment = os.environ | {"OMP_NUM_THREADS": "1", "VISUAL": editor}

    def tmux(*arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-S", "socket", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout

    def until(part, *keys):
        if keys:
            tmux("send-keys", *keys)
        deadline = time.monotonic() + 120
        while part not in " ".join((screen := tmux("capture-pane", "-p", "-J")).split()):
            assert time.monotonic() < deadline, f"no {part!r} in\n{screen}"
            time.sleep(0.1)

    tmux(
        "new-session",
        "-d",
        "-x",
        "80",
        "-y",
        "24",
        "sh",
        "-c",
        f'{shlex.join(probe)} view; echo "status $?"; read line',
    )
    training = None
    try:
        until("There is no run in .probe yet")
        training = subprocess.Popen([*probe, "run", "--deep", "never", script], cwd=tmp_path, env=environment)
        until("train.py · live · step")
        until("No deep step", "3")
        until("Deep step", "d")
        # All at once, as over a slow connection.
        until("No match for nowhere", "/nowhere", "Enter")
        until("step 1 of", "g1", "Enter")
        until("· live ·", "f")
        until("Bits lost under shadow", "6", "p")
        until("· paused ·", "P")
        until("· live ·", "P")
        (tmp_path / "fault").touch()
        until("sqrt made 32 NaN", "2")
        script.write_text("# Two lines\n# more.\n" + script.read_text())
        until(f"editing +9 {script}", "e")
        until("sqrt made 32 NaN", "Enter")
        (tmp_path / "stop").touch()
        until("· ended ·")
        [browser] = psutil.Process(int(tmux("display", "-p", "#{pane_pid}"))).children()
        assert not any("libtorch" in each.path for each in browser.memory_maps())
        until("status 0", "q")
    finally:
        tmux("kill-server")
        if training:
            training.kill()
            training.wait()
