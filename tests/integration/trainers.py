"""Real training processes that go wrong on schedule, and tell of each step that they have made."""

import multiprocessing
import os
import re
import runpy
import shutil
import subprocess
import sys
import threading

import pytest
from ranks import wait_until

from probe_lsp.analysis.run import Run
from probe_lsp.trace import layout

MOST_FAULTS = 16
# The faults' gradients are zeroed, so the weights stay sound and every fault is a new finding.
SCRIPT = """\
import hashlib, os, time, torch, torch.distributed as dist
from torch import nn
FAULTS = [
{faults}]
if "RANK" in os.environ:
    dist.init_process_group("gloo")
rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 1))
model = nn.parallel.DistributedDataParallel(net) if size > 1 else net
optimizer = torch.optim.SGD(net.parameters(), 0.01)
torch.manual_seed(rank)
for step in range({steps}):
    while step in {gates} and not os.path.exists(f"go-{{step}}"):
        time.sleep(0.01)
    x = torch.randn(16, 8)
    optimizer.zero_grad()
    if step in {bad} and rank == size - 1:
        FAULTS[{bad}.index(step)](x)
    else:
        (model(x) - x[:, :1]).square().mean().backward()
    if step in {bad}:
        optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    os.write(1, f"step {{rank}} {{time.monotonic()}}\\n".encode())
    time.sleep(0.002)
state = repr([each.tolist() for each in [*net.parameters(), torch.get_rng_state()]])
os.write(1, f"state {{rank}} {{hashlib.sha1(state.encode()).hexdigest()}}\\n".encode())
if size > 1:
    dist.barrier()
"""
FIRST_FAULT_LINE = 4
# Each rank starts a run of its own, as on a host of its own.
LAUNCH = """\
import os, runpy, torch, probe_lsp
os.chdir(FOLDER)
for stream, pipe in enumerate(PIPES, 1):
    os.dup2(pipe.fileno(), stream)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)
exec(BEFORE)
if OPTIONS is not None:
    probe_lsp.start(**OPTIONS)
if SIZE > 1:
    torch.distributed.init_process_group("gloo", f"file://{FOLDER}/store", rank=RANK, world_size=SIZE)
runpy.run_path("train.py", run_name="__main__")
"""
LOOPBACK = """
import fcntl, os, socket, struct, sys
SET_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sh22x", b"lo", UP))
os.execv(sys.argv[1], sys.argv[1:])
"""
# `ranks` has told it what to import.
_SERVER = multiprocessing.get_context("forkserver")


class Trainers:
    """One job. What it prints comes through pipes, which no full disk and no limit on files can touch."""

    def __init__(self, folder, steps, bad=(), gates=()):
        self.folder, self.processes = folder, []
        folder.mkdir(exist_ok=True)
        faults = "    lambda x: (-1 - model(x).abs()).log().square().mean().backward(),\n" * MOST_FAULTS
        (folder / "train.py").write_text(SCRIPT.format(faults=faults, steps=steps, bad=[*bad], gates=[*gates]))
        (folder / "launch.py").write_text(LAUNCH)
        ends, self._pipes = zip(*(_SERVER.Pipe(duplex=False) for _ in range(2)), strict=True)
        self._texts = [b"", b""]
        self._readers = [threading.Thread(target=self._read, args=each, daemon=True) for each in enumerate(ends)]

    def fork(self, options, size=1, before=""):
        """From a server that has imported torch. With `options` of None, probe is left out."""
        for rank in range(size):
            scope = {"FOLDER": str(self.folder), "PIPES": self._pipes, "RANK": rank, "SIZE": size}
            scope |= {"OPTIONS": options, "BEFORE": before}
            self.processes.append(_SERVER.Process(target=runpy.run_path, args=(str(self.folder / "launch.py"), scope)))
            self.processes[-1].start()
        return self._listen()

    def launch(self, *arguments, wrapper=()):
        """`probe run` itself."""
        command = [*wrapper, sys.executable, "-m", "probe_lsp", "run", *arguments]
        out, err = (pipe.fileno() for pipe in self._pipes)
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        self.processes.append(subprocess.Popen(command, cwd=self.folder, env=environment, stdout=out, stderr=err))
        return self._listen()

    def _listen(self):
        for pipe, reader in zip(self._pipes, self._readers, strict=True):
            pipe.close()
            reader.start()
        return self

    def _read(self, number, pipe):
        with pipe:
            while chunk := os.read(pipe.fileno(), 1 << 16):
                self._texts[number] += chunk

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()

    @property
    def stderr(self):
        return self._texts[1].decode(errors="replace")

    @property
    def is_running(self):
        return any(reader.is_alive() for reader in self._readers)

    @property
    def states(self):
        return sorted(re.findall(rb"state .*", self._texts[0]))

    @property
    def printed(self):
        """The line of each error that was printed."""
        return [int(line) for line in re.findall(r"^error\[.*\] train\.py:(\d+)", self.stderr, re.M)]

    @property
    def run(self):
        return Run(layout.find_run(self.folder / ".probe"))

    def times(self, rank=0):
        """When each step had ended."""
        return [float(each) for each in re.findall(rb"step %d (.*)\n" % rank, self._texts[0])]

    def reach(self, steps):
        wait_until(lambda: len(self.times()) >= steps or not self.is_running)
        assert len(self.times()) >= steps, self.stderr

    def open_gate(self, step):
        (self.folder / f"go-{step}").touch()

    def wait(self):
        """For every process of the job, even an orphan. Return the exit statuses."""
        wait_until(lambda: not self.is_running, 120)
        for process in self.processes:
            process.wait(60) if isinstance(process, subprocess.Popen) else process.join(60)
        return [each.returncode if isinstance(each, subprocess.Popen) else each.exitcode for each in self.processes]


def in_a_network_of_its_own():
    """The words to put before torchrun, whose store listens on every interface."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("no private network namespace can be had here")
    return ["unshare", "-n", sys.executable, "-c", LOOPBACK]


def stored_lines(run):
    return [finding.location.line for finding in run.report().findings if finding.severity == "error"]
