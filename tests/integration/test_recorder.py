"""What waits for the disk stays within bounds, and the counts and findings stay right."""

import resource
import threading

import pytest

from probe_lsp.capture import disk, recorder
from probe_lsp.trace import backlog, layout
from probe_lsp.trace.reader import read_records, read_summary
from probe_lsp.trace.records import Deep, Graph, Step
from probe_lsp.trace.writer import TraceWriter

LOOP = """
model = nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(300):
    (model(torch.ones(2)).abs() + 1 - 999 * (step == 290)).sqrt().sum().backward()  # culprit
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_long_stall_costs_routine_records_and_keeps_the_finding_and_the_count(scripts, monkeypatch):
    freed, append = threading.Event(), TraceWriter.append
    monkeypatch.setattr(TraceWriter, "append", lambda *args: freed.wait() and append(*args))
    monkeypatch.setattr(disk, "SECONDS_UNTIL_STALLED", 0.5)
    monkeypatch.setattr(backlog, "MOST_WAITING_BYTES", 20_000)
    drain = "    import probe_lsp; probe_lsp.capture.lifecycle.current().session.recorder.drain()"

    run = scripts.watched(LOOP + drain, deep="auto")
    [stuck] = [each for each in threading.enumerate() if each.name == "probe-disk"]
    freed.set()
    stuck.join()

    assert "sqrt made 2 NaN" in run.stderr
    [process] = layout.processes(run.directory)
    summary, records = read_summary(process), list(read_records(process))
    assert (summary.steps, summary.ended, summary.gaps) == (300, True, [backlog.THINNED.text])
    assert [each.step for each in summary.findings.values()] == [290]
    numbers = [each.number for each in records if isinstance(each, Step)]
    assert len(numbers) < 150 and numbers[-10:] == [*range(290, 300)]
    graphs = {each.id for each in records if isinstance(each, Graph)}
    assert {each.graph for each in records if isinstance(each, Deep)} <= graphs


def test_steps_that_outrun_their_analysis_are_counted(scripts, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_QUEUED_RECORDS", 50)
    monkeypatch.setattr(recorder, "SECONDS_BETWEEN_WRITES", 60)
    run = scripts.watched(LOOP)
    assert (run.report.steps, run.findings[0].step) == (300, 290)
    assert run.stderr.index("sqrt made 2 NaN") < run.stderr.index("1 error in 300 steps")
    assert run.report.gaps == ["some steps were checked, but came too fast to be analysed and stored"]


def test_a_record_that_cannot_be_stored_costs_only_itself(scripts):
    run = scripts.watched(LOOP + "import probe_lsp; probe_lsp.capture.lifecycle.current().session.note_gap('\\udc80')")
    assert (run.report.steps, run.report.ended, len(run.findings)) == (300, True, 1)
    assert run.report.gaps == ["a gap record could not be stored (UnicodeEncodeError)"]


@pytest.mark.parametrize("room", [0, 7, 100, 3000])
def test_the_writer_goes_on_from_the_byte_where_the_disk_stopped_it(room, tmp_path):
    writer, steps = TraceWriter(tmp_path / "rank0-1", 10**9, 5000), iter(Step(each, 0.0, True) for each in range(1000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        for _ in range(2):
            with pytest.raises(OSError, match="File too large"):
                writer.append(steps)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.append(steps)
    writer.close()
    assert list(read_records(writer.process)) == [Step(each, 0.0, True) for each in range(1000)]
    assert read_summary(writer.process).steps == 1000


def test_a_stderr_on_a_full_disk_keeps_nothing_that_would_spoil_the_exit_status(monkeypatch):
    with open("/dev/full", "w") as full:
        monkeypatch.setattr("sys.stderr", full)
        monkeypatch.setattr("sys.__stderr__", full)
        recorder.say("probe: a finding")
        monkeypatch.undo()
        # As Python does at exit, where a failure makes the status 120.
        assert full.flush() is None
