"""Real gloo jobs on loopback. Ranks are forked from one server that has imported torch, which makes a job cheap."""

import multiprocessing
import os
import runpy
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

from probe_lsp.analysis.run import Run
from probe_lsp.trace import layout

CULPRIT = "# culprit"
LONGEST_JOB_SECONDS = 120
PRELUDE = """\
import contextlib, os, time, torch, torch.distributed as dist, torch.nn.functional as F, probe_lsp
from torch import nn
from torch.distributed.fsdp import fully_shard, MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel as DDP
"""
# Each rank starts a run of its own, as on a host of its own.
LAUNCH = """\
import os, runpy, torch, torch.distributed as dist, probe_lsp
os.chdir(FOLDER)
os.dup2(os.open(f"{NAME}.stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)
if OPTIONS is not None:
    probe_lsp.start(**OPTIONS)
dist.init_process_group("gloo", f"file://{FOLDER}/{NAME}.store", rank=RANK, world_size=SIZE)
torch.manual_seed(0)
scope = runpy.run_path("train.py", {"rank": RANK, "size": SIZE}, "__main__")
tensors = [each for parameter in scope["model"].parameters() for each in (parameter, parameter.grad) if each is not None]
with open(f"{NAME}.state{RANK}", "wb") as file:
    for each in [*tensors, *scope["model"].buffers(), torch.get_rng_state()]:
        file.write(getattr(each, "_local_tensor", each).detach().numpy().tobytes())
if dist.is_initialized():
    dist.barrier()
probe_lsp.stop()
"""
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.optim", "probe_lsp.capture.lifecycle"]
)


@dataclass
class Job:
    folder: Path
    name: str
    processes: list

    @classmethod
    def start(cls, folder, source, name="watched", size=2, unwatched=(), **options):
        for file, text in (("train.py", PRELUDE + textwrap.dedent(source)), ("launch.py", LAUNCH)):
            if not (folder / file).exists():
                (folder / file).write_text(text)
        processes = []
        for rank in range(size):
            chosen = None if rank in unwatched else {"deep": "never"} | options
            scope = {"FOLDER": str(folder), "NAME": name, "RANK": rank, "SIZE": size, "OPTIONS": chosen}
            processes.append(_SERVER.Process(target=runpy.run_path, args=(os.fspath(folder / "launch.py"), scope)))
            processes[-1].start()
        return cls(folder, name, processes)

    def wait(self, statuses=None):
        deadline = time.monotonic() + LONGEST_JOB_SECONDS
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        found = [process.exitcode for process in self.processes]
        self.kill()
        assert found == (statuses or [0] * len(found)), self.stderr
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()

    @property
    def stderr(self):
        path = self.folder / f"{self.name}.stderr"
        return path.read_text() if path.exists() else ""

    @property
    def states(self):
        return [(self.folder / f"{self.name}.state{rank}").read_bytes() for rank in range(len(self.processes))]

    @property
    def run(self):
        [path] = [each for each in layout.runs(self.folder / ".probe") if not each.is_symlink()]
        return Run(path)

    def findings(self, *prefixes):
        return [each for each in self.run.report().findings if each.rule.startswith(prefixes)]

    def assert_blames(self, rule, rank, step=None, exact=True):
        """One finding, on the line that is marked as the culprit, in the report and printed once."""
        lines = (self.folder / "train.py").read_text().splitlines()
        [line] = [number for number, text in enumerate(lines, 1) if text.endswith(CULPRIT)]
        findings = self.findings("nonfinite", "replica")
        seen = [(each.rule, each.rank, each.location and each.location.line, each.exact) for each in findings]
        assert seen == [(rule, findings[0].rank if findings and rank is None else rank, line, exact)], self.stderr
        assert step in (None, findings[0].step)
        headlines = [each for each in self.stderr.splitlines() if each.startswith(("error[", "warning[replica"))]
        assert len(headlines) == 1 and (rank is None or f"rank {rank}" in headlines[0]), self.stderr
        assert "turned off" not in self.stderr
        return findings[0]


def run_unharmed(folder, source, size=2, **options):
    """Watched, and with the weights, gradients, buffers and random state of the same job unwatched."""
    plain = Job.start(folder, source, "plain", size, unwatched=range(size)).wait()
    watched = Job.start(folder, source, size=size, **options).wait()
    assert watched.states == plain.states
    return watched


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
