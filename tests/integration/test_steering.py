"""`probe request` on running processes: alone, and as the ranks of a job."""

import re
import subprocess
import sys
import time

import pytest
from ranks import Job, wait_until

from probe_lsp.analysis.run import Run
from probe_lsp.daemon.requests import ask
from probe_lsp.errors import TraceError
from probe_lsp.trace import layout
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Deep

ALONE = """
import os, time
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
step = 0
while not os.path.exists("enough"):
    model(torch.randn(4, 4)).square().mean().backward()
    optimizer.step()
    print(step, file=open("steps0", "a"))
    step += 1
    time.sleep(0.02)
"""
TOGETHER = """
model = DDP(nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
{start}
for step in range(100_000):
    model(torch.randn(4, 4)).square().mean().backward()
    optimizer.step()
    print(step, file=open(f"steps{{rank}}", "a"))
    time.sleep(0.02 * rank)
    enough = torch.tensor(float(os.path.exists("enough")))
    dist.all_reduce(enough)
    if enough:
        break
"""


def steps_done(folder, rank=0):
    path = folder / f"steps{rank}"
    return len(path.read_text().split()) if path.exists() else 0


def deep_steps(run):
    processes = layout.processes(run.path)
    return [[each.step for each in read_records(process) if isinstance(each, Deep)] for process in processes]


def test_a_process_pauses_resumes_and_takes_deep_steps(scripts, shell, tmp_path):
    command = [sys.executable, "-m", "probe_lsp", "run", "--deep", "never", scripts.write(ALONE)]
    log = tmp_path / "stderr"
    with log.open("w") as stderr, subprocess.Popen(command, cwd=tmp_path, stderr=stderr) as process:
        try:
            wait_until(lambda: steps_done(tmp_path))
            assert "will pause" in shell("probe", "request", "pause").stdout
            paused_after = int(wait_until(lambda: re.search(r"paused after step (\d+)", log.read_text()))[1])
            assert "once the run is resumed" in shell("probe", "request", "deep", "--steps", 3).stdout
            run = Run(layout.find_run(tmp_path / ".probe"))
            time.sleep(1)
            assert (run.state, steps_done(tmp_path)) == ("paused", paused_after)
            shell("probe", "request", "resume")
            wait_until(lambda: steps_done(tmp_path) > paused_after + 5)
            (tmp_path / "enough").touch()
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert deep_steps(run) == [[paused_after + 1, paused_after + 2, paused_after + 3]]
    assert "has ended" in shell("probe", "request", "pause").stderr


@pytest.fixture
def running(tmp_path):
    jobs = []

    def start(source, size, **options):
        jobs.append(job := Job.start(tmp_path, source, size=size, **options))
        wait_until(lambda: all(steps_done(tmp_path, rank) > 3 for rank in range(size)))
        wait_until(lambda: len(job.run.tails) == size - len(options.get("unwatched", ())))
        return job

    yield start
    for job in jobs:
        job.kill()


def paused_after(job, count):
    steps = re.findall(r"paused after step (\d+)", job.stderr)
    return len(steps) == count and steps


def test_ranks_pause_after_the_same_step_and_take_the_same_deep_steps(running, tmp_path):
    job = running(TOGETHER.format(start=""), size=3)
    for turn in (1, 2):
        ask(job.run, "pause")
        [step] = set(wait_until(lambda turn=turn: paused_after(job, 3 * turn))[-3:])
        assert [steps_done(tmp_path, rank) for rank in range(3)] == [int(step)] * 3
        ask(job.run, "resume")
        wait_until(lambda step=step: steps_done(tmp_path) > int(step) + 3)
    ask(job.run, "deep", 2)
    wait_until(lambda: all(len(each) == 2 for each in deep_steps(job.run)))
    (tmp_path / "enough").touch()
    first, *others = deep_steps(job.wait().run)
    assert others == [first, first] and first[1] == first[0] + 1


@pytest.mark.parametrize("ahead", [0, 1])
def test_ranks_that_count_steps_differently_pause_together(ahead, running, tmp_path):
    resumed = "optimizer.state[model.module.weight]['step'] = 500"
    job = running(TOGETHER.format(start=f"if rank == {ahead}: {resumed}"), size=2)
    ask(job.run, "pause")
    first, second = map(int, wait_until(lambda: paused_after(job, 2)))
    assert abs(first - second) == 500 and steps_done(tmp_path, 0) == steps_done(tmp_path, 1)


def test_a_job_with_an_unwatched_rank_is_not_paused(running):
    job = running(TOGETHER.format(start=""), size=2, unwatched=[1])
    with pytest.raises(TraceError, match="not in 1 rank"):
        ask(job.run, "pause")
