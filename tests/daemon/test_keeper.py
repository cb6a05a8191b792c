"""Indexes, dead runs, the limit on a dump directory, and who may get into a run."""

import math
import os
import resource
import shutil
import socket
import time

import pytest

import probe_lsp
from probe_lsp.analysis.run import Run
from probe_lsp.daemon import keeper as keeping
from probe_lsp.daemon.indexes import stored_index
from probe_lsp.trace import layout
from probe_lsp.trace.marks import Launcher, Merged, read_mark, write_mark
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Finding, Step


@pytest.fixture
def dumps(tmp_path):
    return tmp_path / "dumps"


@pytest.fixture
def tend(dumps, monkeypatch):
    monkeypatch.setattr(keeping, "LONGEST_TURN_SECONDS", 999)
    problems = []
    keeper = keeping.Keeper(dumps, problems.append)

    def turn(limit=10**12):
        keeper.tend(limit)
        return problems

    return turn


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def size_of(folder):
    return sum(map(len, contents(folder).values()))


def stored_steps(run):
    return [each.number for each in read_records(layout.processes(run.path)[0]) if isinstance(each, Step)]


def test_ranks_are_merged_and_a_dead_run_is_marked_and_indexed(dumps, write_run, tend):
    live, dead = write_run(dumps, 5, ending="live", ranks=3), write_run(dumps, 300, 7, "died", ranks=2)
    damaged = dead.writers[0].process / layout.INDEX
    damaged.write_bytes(b"junk")
    os.utime(damaged, (1, 1))
    assert tend() == []

    mark = read_mark(dead.path, Merged)
    assert (mark.state, mark.processes, mark.steps, [each.rank for each in mark.findings]) == ("died", 2, 300, [1])
    assert ([stored_index(each.process).steps for each in dead.writers], Run(dead.path).state) == ([300, 300], "died")
    live.writers[2].append([Finding("ab", "nonfinite-forward", "error", 5, 5, 2, "forward", "what", "remedy")])
    tend()
    assert (read_mark(live.path, Merged).state, read_mark(live.path, Merged).findings[0].rank) == ("live", 2)


def test_another_host_believes_the_mark_until_the_run_writes_again(dumps, write_run):
    run = write_run(dumps, 300, ending="live", host="elsewhere")
    assert Run(run.path).state == "live"
    write_mark(run.path, Merged("died", Run(run.path).written, 1, 300, 0, [], []))
    assert Run(run.path).state == "died"
    os.utime(run.writers[0].process / layout.INDEX, (time.time() + 5,) * 2)
    assert Run(run.path).state == "live"


def test_a_run_lasts_as_long_as_its_launcher(dumps, write_run, dead_pid):
    for ranks, pid, state in [(0, os.getpid(), "starting"), (1, os.getpid(), "live"), (0, dead_pid, "ended")]:
        run = write_run(dumps, ranks=ranks)
        write_mark(run.path, Launcher(pid, socket.gethostname(), time.time()))
        assert Run(run.path).state == state


def test_room_is_made_with_what_is_worth_least_and_no_report_changes(dumps, write_run, tend):
    healthy, faulty, dead = write_run(dumps, 1000), write_run(dumps, 1000, 500), write_run(dumps, 1000, 999, "died")
    live = write_run(dumps, 1000, 20, "live")
    tensors = faulty.writers[0].process / "1f3a.safetensors"
    tensors.write_bytes(bytes(100_000))
    (dumps / "notes.txt").write_text("the user's own")
    reports = lambda *runs: [Run(each.path).report() for each in runs]  # noqa: E731
    before = reports(healthy, faulty, dead, live)

    tend(limit := size_of(dumps) - 100_000)
    assert size_of(dumps) < limit
    assert (len(stored_steps(healthy)) < 500, len(stored_steps(faulty))) == (True, 1000)

    tend(250_000)
    assert size_of(dumps) < 250_000
    assert (stored_steps(faulty), tensors.exists()) == (list(range(484, 517)), True)
    assert reports(healthy, faulty, dead, live) == before

    assert tend(1) == []
    assert (healthy.path.exists(), tensors.exists(), stored_steps(faulty)) == (False, False, [])
    assert reports(faulty, dead, live) == before[1:]
    for index in dumps.glob("*/*/index.msgpack"):
        index.unlink()
    assert reports(faulty, dead, live) == before[1:]
    live.writers[0].append([Step(1000, 0.0, True)])
    assert (Run(live.path).report().steps, (dumps / "notes.txt").exists()) == (1001, True)


def test_a_silent_process_on_another_host_may_still_append(dumps, write_run, tend):
    run, _ = write_run(dumps, 50, ending="died", host="elsewhere"), write_run(dumps)
    tend(1)
    run.writers[0].append([Finding("ab", "nonfinite-forward", "error", 50, 50, 0, "forward", "what", "remedy")])
    assert len(Run(run.path).report().findings) == 1


def test_nothing_is_written_through_a_link(dumps, tmp_path, write_run, tend):
    outside = tmp_path / "outside"
    victim = write_run(outside, 500, ending="died")
    process = victim.writers[0].process
    (process / "1f3a.safetensors").write_bytes(b"theirs")
    before = contents(outside)
    runs = [write_run(dumps, 500, ending="died") for _ in range(4)]
    shutil.rmtree(runs[0].path)
    runs[0].path.symlink_to(victim.path)
    (runs[1].path / "rank1-1").symlink_to(process)
    (runs[1].path / "job-00000000").symlink_to(process)
    for link in [*runs[2].writers[0].process.iterdir(), runs[2].path / "merged.msgpack"]:
        link.unlink(missing_ok=True)
        link.symlink_to(process / "000000.msgpack")
    os.mkfifo(runs[3].path / "merged.msgpack")
    tend(1)
    assert contents(outside) == before


def test_damage_and_a_newer_format_are_left_as_they_are(dumps, write_run, tend):
    newer, damaged = write_run(dumps, 50, 1), write_run(dumps, 50, 1)
    index, segment = newer.writers[0].process / layout.INDEX, layout.segment_path(damaged.writers[0].process, 0)
    index.write_bytes(b"PROBE\n\x09\x00\x09\x00")
    segment.write_bytes(content := segment.read_bytes().replace(b"step", b"stop", 1))
    before = contents(newer.path)
    assert "trace format 9" in tend(1)[0]
    assert (contents(newer.path), segment.read_bytes()) == (before, content)


@pytest.mark.parametrize(("share", "mode"), [("false", 0o700), ("true", 0o775)])
def test_a_run_is_private_unless_the_project_shares(share, mode, tmp_path, monkeypatch, request):
    umask = os.umask(0o002)
    request.addfinalizer(lambda: os.umask(umask))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(f"[tool.probe]\nshare = {share}")
    with probe_lsp.watch() as run:
        assert os.stat(run).st_mode & 0o777 == mode


def test_a_killed_writers_drafts_are_cleared_away(dumps, write_run, tend):
    run = write_run(dumps, fault_at=5)
    [process] = layout.processes(run.path)
    old, fresh, foreign = process / "000000.0123abcd.tmp", run.path / "merged.0123abcd.tmp", process / "notes.tmp"
    for path in (old, fresh, foreign):
        path.touch()
        os.utime(path, None if path == fresh else (0, 0))
    tend()
    assert [path.exists() for path in (old, fresh, foreign)] == [False, True, True]


def test_a_run_is_indexed_once_a_full_disk_has_room_again(dumps, write_run, tend, monkeypatch):
    monkeypatch.setattr(keeping, "FINISHED_FILES_A_SECOND", math.inf)
    run = write_run(dumps, ending="died")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        tend()
        problems = set(tend())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    tend()
    assert problems == {f"run {run.path.name}: cannot write (File too large)"}
    assert read_mark(run.path, Merged).state == "died"
