"""However and whenever a trainer or its launcher ends, the trace holds what was printed and all but a second of steps.

tests/daemon/test_killed_daemon.py does the same to the daemon.
"""

import os
import random
import signal
import sys
import time
from itertools import pairwise

import psutil
import pytest
from ranks import wait_until
from trainers import FIRST_FAULT_LINE, MOST_FAULTS, Trainers, in_a_network_of_its_own, stored_lines

from probe_lsp.trace import layout
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.summary import Summary

# A step that a busy machine held up counts for no more than this.
LONGEST_STEP_SECONDS = 0.02
SMALLEST_LIMIT = "100kB"
# What the trainer does to itself on SIGUSR1.
ENDINGS = {
    "exit": "os._exit(9)",
    "segfault": "ctypes.string_at(0)",
    "gil": "os.write(2, b'holding'); ctypes.PyDLL(None).sleep(999)",
}
ON_SIGNAL = """
import ctypes, resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGUSR1, lambda *_: exec({!r}))
"""


def seeds(quick, in_all):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(in_all)]


def endless(folder, chance):
    return Trainers(folder, 20_000, bad=sorted(chance.sample(range(3, 300), MOST_FAULTS)))


def wait_for_a_moment(trainers, chance):
    """Any at all, or right after a finding was printed."""
    trainers.reach(1)
    if chance.random() < 0.3:
        count = chance.randint(1, MOST_FAULTS // 2)
        while len(trainers.printed) < count and len(trainers.times()) < 400 and trainers.is_running:
            time.sleep(0.0005)
    else:
        time.sleep(chance.uniform(0, 3))


def assert_nothing_is_lost(trainers, size=1):
    run = trainers.run
    assert set(trainers.printed) & set(range(FIRST_FAULT_LINE + MOST_FAULTS)) <= set(stored_lines(run))
    assert "probe: cannot" not in trainers.stderr
    stored = dict.fromkeys(range(size), 0)
    for process, tail in run.tails.items():
        whole = Summary()
        for record in read_records(process):
            whole.add(record)
        assert (whole.steps, whole.findings, whole.gaps) == (tail.summary.steps, tail.summary.findings, [])
        assert tail.summary.gaps == []
        if whole.header:
            stored[whole.header.rank] = whole.steps
    for rank, steps in stored.items():
        lost = [later - earlier for earlier, later in pairwise(trainers.times(rank)[steps:])]
        print(f"lost {len(lost)} steps, {sum(lost):.2f} s; {len(trainers.printed)} findings printed")
        assert sum(min(seconds, LONGEST_STEP_SECONDS) for seconds in lost) < 1
        # probe has seen a step end before the program says so.
        assert steps <= len(trainers.times(rank)) + 1


@pytest.mark.parametrize("seed", seeds(3, 110))
def test_a_killed_trainer(seed, tmp_path):
    chance = random.Random(seed)
    size, deep = 1 + (seed % 4 == 2), chance.choice(["auto", "always", "always"])
    with endless(tmp_path, chance).fork({"deep": deep, "max_size": SMALLEST_LIMIT}, size) as trainers:
        wait_for_a_moment(trainers, chance)
        for process in chance.sample(trainers.processes, size):
            process.kill()
        assert -signal.SIGKILL in trainers.wait()
        assert_nothing_is_lost(trainers, size)


@pytest.mark.parametrize("seed", seeds(1, 5))
@pytest.mark.parametrize("ending", ["terminate", *ENDINGS])
def test_other_sudden_ends(ending, seed, tmp_path):
    chance = random.Random(f"{ending} {seed}")
    before = ON_SIGNAL.format(ENDINGS.get(ending, ""))
    with endless(tmp_path, chance).fork({"max_size": SMALLEST_LIMIT}, before=before) as trainers:
        wait_for_a_moment(trainers, chance)
        [process] = trainers.processes
        os.kill(process.pid, signal.SIGTERM if ending == "terminate" else signal.SIGUSR1)
        if ending == "gil":
            wait_until(lambda: "holding" in trainers.stderr)
            time.sleep(chance.uniform(0, 2))
            process.kill()
        status = {"terminate": -signal.SIGTERM, "exit": 9, "segfault": -signal.SIGSEGV, "gil": -signal.SIGKILL}[ending]
        assert trainers.wait() == [status]
        assert_nothing_is_lost(trainers)


def test_a_long_call_that_holds_the_gil_in_the_middle_of_a_write_is_no_stall(tmp_path):
    hold = """
import ctypes, sys, probe_lsp.capture.disk
probe_lsp.capture.disk.SECONDS_UNTIL_STALLED = 1
calls = [1]
sys.addaudithook(lambda event, args: event == "open" and "000000.m" in str(args[0]) and calls and ctypes.PyDLL(None).sleep(2 * calls.pop()))
"""
    with Trainers(tmp_path, 5).fork({}, before=hold) as trainers:
        assert (trainers.wait(), trainers.stderr) == ([0], "probe: no findings in 5 steps (5 deep)\n")


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_a_killed_probe_run(seed, tmp_path):
    """Before it has become the program, while that imports torch, or in training."""
    chance = random.Random(seed)
    with endless(tmp_path, chance).launch("--deep=always", f"--max-size={SMALLEST_LIMIT}", "train.py") as trainers:
        if seed < 2 or seed % 2:
            while not (tmp_path / ".probe").exists():
                time.sleep(0.0001)
            time.sleep(chance.choice([0, 0.001, 0.01, 0.3]) * chance.random())
        else:
            wait_for_a_moment(trainers, chance)
        trainers.processes[0].kill()
        assert trainers.wait() == [-signal.SIGKILL]
        wait_until(lambda: layout.runs(tmp_path / ".probe"))
        assert_nothing_is_lost(trainers)
    with Trainers(tmp_path, 5).fork({}) as following:
        assert (following.wait(), following.run.report().steps) == ([0], 5)


@pytest.mark.parametrize("seed", seeds(0, 10))
def test_a_killed_torchrun_leaves_its_ranks_training(seed, tmp_path):
    wrapper = in_a_network_of_its_own()
    chance, steps = random.Random(seed), 400
    bad = sorted(chance.sample(range(3, steps), MOST_FAULTS // 2))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    with Trainers(tmp_path / "plain", steps, bad).fork(None, 2) as plain:
        plain.wait()
    with Trainers(tmp_path, steps, bad) as trainers:
        trainers.launch(f"--max-size={SMALLEST_LIMIT}", "--", *torchrun, "train.py", wrapper=wrapper)
        trainers.reach(chance.randint(1, steps // 2))
        ranks = psutil.Process(trainers.processes[0].pid).children()
        trainers.processes[0].kill()
        try:
            trainers.wait()
        finally:
            for rank in filter(psutil.Process.is_running, ranks):
                rank.kill()
        assert trainers.states == plain.states
        assert_nothing_is_lost(trainers, 2)
        assert (trainers.run.state, trainers.run.report().steps, len(trainers.printed)) == ("ended", steps, len(bad))
