"""The trace format: damage, the size limit and the index."""

import math
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from probe_lsp.errors import TraceError
from probe_lsp.trace import layout
from probe_lsp.trace.framing import PREAMBLE, FrameReader, frame
from probe_lsp.trace.reader import read_records, read_summary
from probe_lsp.trace.records import Deep, End, Finding, Gap, Graph, GraphNode, Record, Repeat, Step
from probe_lsp.trace.stats import Packed
from probe_lsp.trace.writer import TraceWriter


def step(number):
    return Step(number, 1.5, True, 0.25, gradient_norms=[(0, Packed.of([1.0] * 50))])


def finding(number):
    return Finding("1f3a", "nonfinite-forward", "error", number, number, 0, "forward", "what", "remedy")


def write(process, records, max_size=10**9):
    writer = TraceWriter(process, max_size)
    writer.append(records)
    writer.close()
    return layout.segment_path(process, 0)


RECORDS = [step(0), Gap("é \U0001f600"), finding(1), step(1), Repeat("1f3a", 2), step(2), End(9.0)]


def test_a_damaged_byte_costs_only_its_record_and_is_reported(tmp_path):
    path = write(tmp_path, RECORDS)
    content, start = path.read_bytes(), len(PREAMBLE)
    for index, record in enumerate(RECORDS[:-1]):
        for position in range(start, start := start + len(frame(record))):
            path.write_bytes(content[:position] + bytes([content[position] ^ 0x55]) + content[position + 1 :])
            *records, gap = read_records(tmp_path)
            assert records == RECORDS[:index] + RECORDS[index + 1 :]
            assert "damaged" in gap.text


def test_a_sound_frame_with_the_wrong_content_is_passed_over(tmp_path):
    layout.segment_path(tmp_path, 0).write_bytes(PREAMBLE + frame(["step", "seven"]) + frame({"a": 1}) + frame(step(3)))
    assert read_summary(tmp_path).steps == 1


def test_a_newer_format_is_refused_by_name(tmp_path):
    layout.segment_path(tmp_path, 0).write_bytes(b"PROBE\n" + struct.pack("<HH", 2, 2))
    with pytest.raises(TraceError, match=r"000000.msgpack is in trace format 2, and this probe reads format 1"):
        read_summary(tmp_path)


@pytest.mark.parametrize(
    ("value", "wide"), [(1.5, False), (0.0, False), (math.inf, False), (1e300, True), (1e-300, True)]
)
def test_numbers_are_packed_narrow_unless_that_would_lose_them(value, wide):
    packed = Packed.of([math.nan, value])
    assert (packed.wide, packed.numbers()[1], math.isnan(packed.numbers()[0])) == (wide, value, True)


def long_run():
    graph = Graph(0, [GraphNode("log", 0, "", (), "float32", (2,))])
    yield graph
    for number in range(20_000):
        if number == 3000:
            yield finding(number)
        elif number > 3000:
            yield Repeat("1f3a", number)
        yield step(number)
        if not number % 50:
            yield Deep(number, 0, Packed.of([1.0] * 8), Packed.of([1.0] * 8), False)


def test_the_size_limit_thins_old_steps_but_keeps_findings_their_steps_and_the_counts(tmp_path):
    write(tmp_path, long_run(), max_size=400_000)

    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 400_000
    records = list(read_records(tmp_path))
    numbers = [each.number for each in records if isinstance(each, Step)]
    assert {*range(2984, 3017), *range(19_900, 20_000)} <= set(numbers)
    assert sum(number < 10_000 for number in numbers) < sum(number >= 10_000 for number in numbers)
    for number in layout.segment_numbers(tmp_path):
        kinds = {type(each) for each in FrameReader(layout.segment_path(tmp_path, number), Record)}
        assert (Deep in kinds) == (Graph in kinds)

    indexed = read_summary(tmp_path)
    (tmp_path / layout.INDEX).write_bytes(b"rubbish")
    assert read_summary(tmp_path).findings == indexed.findings
    for summary in (indexed, read_summary(tmp_path)):
        found = summary.findings["1f3a"]
        assert (summary.steps, summary.deep_steps, found.count, found.last_step) == (20_000, 400, 17_000, 19_999)


def test_opening_a_run_reads_its_index_and_only_what_came_after(tmp_path):
    path = write(tmp_path, RECORDS)
    path.write_bytes(PREAMBLE.ljust(path.stat().st_size, b"?") + frame(step(3)))
    summary = read_summary(tmp_path)
    assert (summary.steps, summary.gaps, list(summary.findings)) == (4, ["é \U0001f600"], ["1f3a"])


def test_reading_a_trace_does_not_import_torch():
    run = Path(__file__).parents[1] / "traces" / "format-1"
    code = f"import sys; from probe_lsp.cli.main import main; main(['report', {str(run)!r}]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("(17 deep)\nFalse\n")
