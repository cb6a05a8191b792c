"""Reading one process's trace."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from probe_lsp.trace import layout
from probe_lsp.trace.framing import FrameReader
from probe_lsp.trace.records import Gap, Record
from probe_lsp.trace.summary import Summary


def read_records(process: Path, segment: int = 0, offset: int = 0) -> Iterator[Record]:
    """The records from a position on. Damage appears among them as a gap."""
    for number in layout.segment_numbers(process):
        if number < segment:
            continue
        path = layout.segment_path(process, number)
        reader = FrameReader[Record](path, Record, offset if number == segment else 0)
        yield from reader
        if reader.damaged:
            yield Gap(f"damaged records in {process.name}/{path.name} were passed over")


def read_summary(process: Path) -> Summary:
    """The index, brought up to date; a missing or damaged index is rebuilt in memory."""
    index = process / layout.INDEX
    summary = next(iter(FrameReader[Summary](index, Summary)), Summary()) if index.is_file() else Summary()
    for record in read_records(process, summary.segment, summary.offset):
        summary.add(record)
    return summary
