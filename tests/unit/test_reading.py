"""Runs without an index, runs that are still being copied in, and large graphs."""

import os
import pty
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from probe_lsp.analysis.browsing.course import Course
from probe_lsp.analysis.history import History
from probe_lsp.analysis.run import Run
from probe_lsp.trace import layout
from probe_lsp.trace.framing import PREAMBLE, frame
from probe_lsp.trace.reader import Cursor
from probe_lsp.trace.records import Deep, End, Graph, GraphNode, Header, Source, Step
from probe_lsp.trace.stats import COLUMNS, Packed
from probe_lsp.trace.writer import TraceWriter

STEPS = 300
HEADER = Header(0, 1, 1, "elsewhere", 1.0, "train.py", "/", {}, "auto")


def write_run(dumps, ended=True):
    layout.create_run(run := layout.new_run_path(dumps))
    writer = TraceWriter(run / "rank0-1", 10**9, largest_segment=2000)
    writer.append([HEADER, *(Step(number, 1.0, True, float(number)) for number in range(STEPS))])
    writer.append([Source("late.py", zlib.compress(b"x = 1")), *[End(2.0)] * ended])
    writer.close()
    return writer.process


def without_index(process):
    (process / layout.INDEX).unlink()
    return process


@pytest.mark.parametrize("index", [None, b"rubbish"])
def test_a_rebuilt_index_is_stored_and_spares_the_next_reader_the_history(index, tmp_path):
    process = without_index(write_run(tmp_path))
    if index:
        (process / layout.INDEX).write_bytes(index)
    assert Run(process.parent, seconds=0).state == "reading"
    assert Run(process.parent).report().steps == STEPS
    layout.segment_path(process, 1).write_bytes(b"rubbish" * 9)
    run = Run(process.parent, seconds=0)
    assert (run.state, run.report().steps, run.report().gaps) == ("ended", STEPS, [])


def test_a_run_that_is_read_in_slices_comes_to_the_same(tmp_path):
    run, shares = Run(without_index(write_run(tmp_path)).parent, seconds=0), []
    while run.is_reading:
        shares.append(run.share_read())
        run.refresh(seconds=1e-4)
    assert shares == sorted(shares) and (shares[0], run.share_read(), run.report().steps) == (0, 1, STEPS)


def test_no_index_is_stored_for_a_live_run_or_through_a_link(tmp_path):
    live = without_index(write_run(tmp_path / "live", ended=False))
    outside = without_index(write_run(tmp_path / "outside"))
    (link := tmp_path / outside.parent.name).symlink_to(outside.parent)
    assert (Run(live.parent).state, Run(link).report().steps) == ("live", STEPS)
    assert not (live / layout.INDEX).exists() and not (outside / layout.INDEX).exists()


@pytest.mark.parametrize(("segment", "share"), [(0, 0), (2, 0), (2, 0.5)])
def test_records_that_arrive_behind_a_reader_are_read_in_their_order(segment, share, tmp_path):
    process = without_index(write_run(tmp_path))
    content = (late := layout.segment_path(process, segment)).read_bytes()
    late.write_bytes(content[: int(len(content) * share)]) if share else late.unlink()
    run, course = Run(process.parent), Course(process)
    assert course.read() and run.report().steps < STEPS and not (process / layout.INDEX).exists()
    late.write_bytes(content)
    assert run.refresh() and course.read() and not run.refresh()
    assert (run.report().steps, course.loss.points.low[:, 0].tolist()) == (STEPS, list(range(STEPS)))


def test_a_snapshot_is_looked_for_only_where_the_index_has_it(tmp_path):
    process = write_run(tmp_path)
    # Any reader that opened it would refuse the run.
    layout.segment_path(process, 1).write_bytes(b"PROBE\n\7\0\7\0")
    run = Run(process.parent)
    assert (run.snapshot_of("late.py"), run.snapshot_of("none.py")) == (["x = 1"], None)


def test_a_dump_of_msprobes_is_read_in_slices_and_left_as_it_is(tmp_path):
    dump = shutil.copytree(Path(__file__).parents[1] / "msprobe-dumps" / "v26-mix-nan" / "dump", tmp_path / "dump")
    before, run = sorted(dump.rglob("*")), Run(dump, seconds=0)
    assert run.state == "reading" and 0 < run.share_read() < 1
    assert run.refresh() and run.report().findings and sorted(dump.rglob("*")) == before


def test_a_large_graph_is_read_in_slices_and_a_damaged_one_costs_only_itself(tmp_path):
    nodes = [GraphNode("add", 0, f"block{row % 7}", (row - 1,), "float32", (2, 3)) for row in range(5000)]
    rows = Packed.of([1.0] * COLUMNS * len(nodes))
    records = [Graph(0, nodes), Deep(0, 0, rows, rows, False), Graph(1, ["no node"]), Deep(1, 1, rows, rows, False)]
    layout.segment_path(tmp_path, 0).write_bytes(PREAMBLE + b"".join(map(frame, records)))
    history, slices = History(tmp_path), 0
    while not history.read(seconds=0):
        slices += 1
    assert slices > len(records) and len(history.damage) == 1
    assert [each.layout.graph for each in history.frames] == list(Cursor(tmp_path))[:1]


def test_the_bar_shows_only_at_a_terminal(tmp_path):
    process = write_run(tmp_path)
    code = (
        "from probe_lsp.cli import main, progress;"
        "progress.SECONDS_UNTIL_A_BAR, progress.SECONDS_BETWEEN_REDRAWS = 0, 1e-4;"
        f"main.main(['report', {str(tmp_path)!r}])"
    )

    def report(stderr):
        without_index(process)
        command, environment = [sys.executable, "-c", code], os.environ | {"TERM": "xterm"}
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, env=environment, check=True)

    screen, its_end = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(its_end, "wb") as terminal:
        piped = report(subprocess.PIPE)
        assert (report(terminal).stdout, piped.stderr) == (piped.stdout, b"")
        assert b"indexing the run" in shown.read(1 << 16)
