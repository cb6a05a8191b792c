"""kill -9 of the daemon while it attaches, indexes, thins and prunes: training and the next daemon go on."""

import json
import random
import time
from contextlib import suppress

import psutil
import pytest
from test_attach import assert_untouched, finish, needs_ptrace

from probe_lsp.analysis.run import Run
from probe_lsp.daemon import lifetime
from probe_lsp.trace import layout, mailbox

LIMIT = 600_000
STEPS = 1500


def stamps(dumps):
    with suppress(OSError):
        return {path: path.stat().st_mtime_ns for path in dumps.glob("2*/**/*.msgpack")}
    return None


def soon_after(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


@needs_ptrace
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_five_kills(seed, tmp_path, trainee, scripts, spawn, probe, write_run, eventually, request):
    chance, dumps = random.Random(seed), tmp_path / ".probe"
    (tmp_path / "pyproject.toml").write_text(f"[tool.probe]\nmax-total-size = {LIMIT}")
    request.addfinalizer(lambda: lifetime.stop(tmp_path))
    trainer = spawn(scripts.write(trainee + "print(train(pause=0.05))"))
    assert trainer.stdout.readline() == "training\n"
    faulty = []
    for kill in range(5):
        faulty.append(write_run(dumps, STEPS, fault_at=700, ending=chance.choice(["ended", "died"]), ranks=2).path)
        healthy = write_run(dumps, STEPS).path
        before = stamps(faulty[-1].parent)
        daemon = psutil.Process(lifetime.start(tmp_path)[0])
        if kill == 0:
            soon_after(mailbox.path_of(trainer.pid, "letter").exists)
            time.sleep(chance.choice([0, 0.1]) * (seed > 0) * chance.random())
        else:
            soon_after(lambda: (stamps(dumps) or {}).items() - before.items() or not healthy.exists())  # noqa: B023
            time.sleep(chance.uniform(0, 0.15))
        daemon.kill()
        daemon.wait()
        for run in map(Run, layout.runs(dumps)):
            report = run.report()
            assert not any("damaged" in gap for gap in report.gaps)
            assert run.path not in faulty or (report.steps, len(report.findings)) == (STEPS, 1)
        assert all(path.exists() for path in faulty)

    def status():
        return json.loads(probe("daemon", "status", "--format", "json", tmp_path).out)

    assert lifetime.start(tmp_path)[1]
    eventually(lambda: status().get("runs", {}).get("live") and status()["size"] <= LIMIT)
    eventually(lambda: any(Run(run).header.pid == trainer.pid for run in layout.runs(dumps) if Run(run).header))
    assert status()["problems"] == []
    assert psutil.Process(trainer.pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    outcome, said = finish(trainer, tmp_path)
    assert said.startswith("probe: no findings") and said.count("\n") == 1
    assert_untouched(scripts, trainee, outcome)
