import pytest

from probe_lsp.trace import layout
from probe_lsp.trace.framing import PREAMBLE, frame
from probe_lsp.trace.records import End, Step

STEPS = 2_000_000


@pytest.mark.slow
def test_a_long_run_without_an_index_shows_progress_while_requests_are_answered(editor, tmp_path):
    layout.create_run(run := layout.new_run_path(tmp_path / ".probe"))
    (process := run / "rank0-1").mkdir()
    layout.segment_path(process, 0).write_bytes(PREAMBLE + frame(Step(7, 1.0, True)) * STEPS + frame(End(2.0)))
    client = editor()
    client.until(lambda: client.progress)
    assert [each["state"] for each in client.request("probe/runs")] == ["reading"]
    client.until(lambda: client.progress[-1]["kind"] == "end", seconds=300)
    shares = [each["percentage"] for each in client.progress[:-1]]
    assert client.progress[0]["kind"] == "begin" and shares == sorted(shares) and shares[0] < shares[-1]
    client.until(lambda: client.status["state"] == "ended")
    assert (process / layout.INDEX).exists()
