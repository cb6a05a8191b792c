"""What the daemon and the start-up hook cost, whether the daemon keeps up, and how soon a process is hooked.

    python benchmarks/daemon.py [idle | ranks | latency | start-up ...]

Everything happens in a temporary project, and the start-up hook goes into a temporary environment.
"""

import contextlib
import io
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil

from probe_lsp.cli.main import main as probe_main
from probe_lsp.daemon import lifetime, processes
from probe_lsp.daemon.retention import files_of
from probe_lsp.trace import layout
from probe_lsp.trace.marks import Merged, read_mark
from probe_lsp.trace.records import End, Finding, Header, Step
from probe_lsp.trace.stats import Packed
from probe_lsp.trace.writer import TraceWriter

MOST_IDLE_PERCENT, MOST_IDLE_MEGABYTES = 0.5, 60
RANKS, STEPS_A_SECOND, MOST_SECONDS_BEHIND = 256, 5, 3.0
TOTAL_SIZE = 16_000_000
MOST_SECONDS_TO_ATTACH, MOST_START_UP_MILLISECONDS = 1.0, 1.0
NORMS = [(0, Packed.of([1.0] * 300))]
TRAINING = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
optimizer = torch.optim.AdamW(model.parameters())
print(flush=True)
while True:
    optimizer.zero_grad()
    model(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()
"""


def probe(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        assert probe_main(list(map(str, arguments))) == 0


@contextlib.contextmanager
def daemon_of(project):
    try:
        yield psutil.Process(lifetime.start(project)[0])
    finally:
        lifetime.stop(project)


@contextlib.contextmanager
def training_in(project):
    with subprocess.Popen([sys.executable, "-c", TRAINING], cwd=project, stdout=PIPE, stderr=DEVNULL) as process:
        try:
            process.stdout.readline()
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def cpu_seconds(process):
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9


def new_run(project, ranks):
    run = layout.new_run_path(project / ".probe")
    layout.create_run(run)
    writers = [TraceWriter(layout.process_path(run, rank, 1), 10**9, TOTAL_SIZE // 4 // ranks) for rank in range(ranks)]
    for rank, writer in enumerate(writers):
        writer.append([Header(rank, ranks, os.getpid(), socket.gethostname(), time.time(), "", "", {}, "auto")])
    return run, writers


def idle(project, seconds=20):
    for _ in range(200):
        _, [writer] = new_run(project, 1)
        writer.append([Step(0, 0.0, True), End(0.0)])
        writer.close()
    with daemon_of(project) as daemon:
        time.sleep(4)
        before = cpu_seconds(daemon)
        time.sleep(seconds)
        percent, megabytes = 100 * (cpu_seconds(daemon) - before) / seconds, daemon.memory_info().rss / 1e6
    print(f"idle, with 200 old runs and {len(psutil.pids())} processes: {percent:.2f}% of a core, {megabytes:.0f} MB")
    return percent < MOST_IDLE_PERCENT and megabytes < MOST_IDLE_MEGABYTES


def ranks(project, seconds=20):
    """Each rank writes twice a second, as a real one does. The run outgrows the limit, so thinning is included."""
    (project / "pyproject.toml").write_text(f"[tool.probe]\nmax-total-size = {TOTAL_SIZE}")
    run, writers = new_run(project, RANKS)
    with daemon_of(project) as daemon:
        before, began, step, lags, sizes = cpu_seconds(daemon), time.monotonic(), 0, [], []
        while (elapsed := time.monotonic() - began) < seconds:
            first, step = step, int(elapsed * STEPS_A_SECOND)
            for writer in writers:
                writer.append([Step(each, time.time(), True, 1.0, gradient_norms=NORMS) for each in range(first, step)])
            lags.append((step - (mark.steps if (mark := read_mark(run, Merged)) else 0)) / STEPS_A_SECOND)
            sizes.append(sum(each.st_size for each in files_of(run)))
            time.sleep(0.5 - (time.monotonic() - began) % 0.5)
        percent, megabytes = 100 * (cpu_seconds(daemon) - before) / elapsed, daemon.memory_info().rss / 1e6
        writers[-1].append([Finding("1f3a", "nonfinite-forward", "error", step, step, RANKS - 1, "forward", "", "")])
        began = time.monotonic()
        while not read_mark(run, Merged).findings:
            time.sleep(0.01)
    print(
        f"{RANKS} ranks at {STEPS_A_SECOND} steps a second: {percent:.0f}% of a core, {megabytes:.0f} MB; the merged "
        f"index is {statistics.median(lags):.1f} s behind (at most {max(lags):.1f} s), and has a finding after "
        f"{time.monotonic() - began:.1f} s; the directory peaks at {max(sizes) / TOTAL_SIZE:.2f} of its limit"
    )
    return max(lags) < MOST_SECONDS_BEHIND


def latency(project):
    times = []
    with training_in(project) as process:
        for _ in range(5):
            began = time.monotonic()
            subprocess.run([sys.executable, "-m", "probe_lsp", "attach", str(process.pid)], stdout=DEVNULL, check=True)
            times.append(time.monotonic() - began)
            probe("detach", process.pid)
    print(f"probe attach, from start to exit: {times[0]:.2f} s at first, then {statistics.median(times[1:]):.2f} s")
    with daemon_of(project), training_in(project) as process:
        began = time.monotonic()
        while not processes.run_of(process):
            time.sleep(0.01)
        print(f"the daemon has hooked a new process {time.monotonic() - began:.2f} s after its first step began")
    return max(times) < MOST_SECONDS_TO_ATTACH


def start_up(project):
    """CPU time, taken inside each start, since the starts themselves vary by more than the hook costs."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / "venv"], check=True)
    python = project / "venv" / "bin" / "python"
    probe("hook", "on", "--python", python)
    [switch] = project.glob("venv/lib/*/site-packages/_probe_dormant.pth")
    timer = "import time; print('at', time.process_time_ns())\n"
    switch.with_name("_probe_d.pth").write_text(timer)
    switch.with_name("_probe_e.pth").write_text(timer)
    costs = []
    for _ in range(50):
        # Python reads a virtual environment's .pth files twice.
        stamps = list(map(int, re.findall(r"\d+", subprocess.check_output([python, "-c", ""], text=True))))
        costs.append((sum(stamps[1::2]) - sum(stamps[::2])) / 1e6)
    print(f"the start-up hook adds {statistics.median(costs):.2f} ms to a start")
    return statistics.median(costs) < MOST_START_UP_MILLISECONDS


def main(names):
    parts, results = {"idle": idle, "ranks": ranks, "latency": latency, "start-up": start_up}, []
    for name in names or parts:
        with tempfile.TemporaryDirectory() as folder:
            results.append(parts[name](Path(folder).resolve()))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
