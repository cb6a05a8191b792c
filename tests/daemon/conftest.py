import os
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from probe_lsp.cli.main import main
from probe_lsp.trace import layout
from probe_lsp.trace.records import End, Finding, Header, Step
from probe_lsp.trace.stats import Packed
from probe_lsp.trace.writer import TraceWriter

# It trains until a file tells it to stop, and goes wrong when another tells it to.
TRAINEE = """
import hashlib, os, time
def train(steps=None, pause=0.0, wrap=lambda model: model, batches=None):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1)))
    optimizer = torch.optim.AdamW(model.parameters())
    step = 0
    while not os.path.exists("stop") if steps is None else step < steps:
        x = torch.randn(16, 32) if batches is None else next(batches)
        loss = (model(x).abs() + 1 - 999 * os.path.exists("bad")).log().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step == 3 and steps is None:
            print("training", flush=True)
        time.sleep(pause)
    return f"{step} {hashlib.sha1(repr([each.tolist() for each in model.state_dict().values()]).encode()).hexdigest()}"
"""


@pytest.fixture
def trainee():
    return TRAINEE


@pytest.fixture
def eventually():
    def wait(condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return result

    return wait


@pytest.fixture
def spawn(tmp_path):
    """Starts Python in the background, and ends it and its children with the test."""
    started = []

    def start(*arguments, python=sys.executable, env=None, **keywords):
        keywords = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | keywords
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | (env or {})
        started.append(subprocess.Popen([python, *map(str, arguments)], env=environment, **keywords))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
        with process:
            pass


@pytest.fixture
def probe(capsys):
    """The command, in this process."""

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def dead_pid():
    with subprocess.Popen(["true"]) as process:
        return process.pid


@pytest.fixture
def write_run(dead_pid):
    """A run of made-up steps, written by the real writer."""

    def write(
        dumps, steps=10, fault_at=None, ending="ended", ranks=1, severity="error", host=None, what="log made NaN"
    ):
        run = layout.new_run_path(dumps)
        layout.create_run(run)
        pid, writers = os.getpid() if ending == "live" else dead_pid, []
        for rank in range(ranks):
            writer = TraceWriter(layout.process_path(run, rank, pid), 10**9, largest_segment=50_000)
            writer.append(
                [Header(rank, ranks, pid, host or socket.gethostname(), time.time(), "train.py", "/", {}, "auto")]
            )
            norms = [(0, Packed.of([1.0] * 100))]
            writer.append(
                Step(number, number / 5, True, 1 / (1 + number), gradient_norms=norms) for number in range(steps)
            )
            if fault_at is not None and rank == ranks - 1:
                writer.append(
                    [
                        Finding(
                            "1f3a", "nonfinite-forward", severity, fault_at, fault_at, rank, "forward", what, "mend it"
                        )
                    ]
                )
            if ending == "ended":
                writer.append([End(time.time())])
                writer.close()
            elif ending == "died":
                for file in writer.process.iterdir():
                    os.utime(file, (time.time() - 1000,) * 2)
            writers.append(writer)
        return SimpleNamespace(path=run, writers=writers)

    return write
