"""A disk that stalls or fills up does not hold training back."""

import errno
import threading

from probe_lsp.capture import recorder
from probe_lsp.trace.writer import TraceWriter

LOOP = """
model = nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(300):
    (model(torch.ones(2)).abs() + 1 - 999 * (step == 290)).sqrt().sum().backward()  # culprit
    optimizer.step()
"""


def test_a_stalled_disk_drops_routine_records_and_keeps_the_finding_and_the_count(scripts, monkeypatch):
    freed, append = threading.Event(), TraceWriter.append
    monkeypatch.setattr("builtins.FREED", freed, raising=False)
    monkeypatch.setattr(TraceWriter, "append", lambda *args: freed.wait() and append(*args))
    monkeypatch.setattr(recorder, "MOST_QUEUED_RECORDS", 50)

    run = scripts.watched(LOOP + "import sys; print('still stalled', file=sys.stderr); FREED.set()")

    assert run.stderr.index("sqrt made 2 NaN") < run.stderr.index("still stalled")
    assert (run.report.steps, run.findings[0].step) == (300, 290)
    assert run.report.gaps == ["some steps were checked but not stored, because the disk was too slow"]


def test_a_full_disk_is_said_once_and_findings_are_still_printed(scripts, monkeypatch):
    def append(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(TraceWriter, "append", append)
    run = scripts.watched(LOOP)
    assert run.stderr.count("(No space left on device); findings will only be printed") == 1
    assert "sqrt made 2 NaN" in run.stderr
    assert "probe: 1 error in 300 steps" in run.stderr
