"""Coverage-guided fuzzing of the frame reader, the decoder and the report, with atheris.

    pip install atheris && cd tests && python -m fuzz.frames -max_total_time=300

Each input is read as raw bytes between two sound records, and again as a payload behind a right checksum.
"""

import struct
import sys
import tempfile
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["probe_lsp.trace", "probe_lsp.analysis"]):
    from probe_lsp.analysis.report import merge
    from probe_lsp.analysis.text import Printer
    from probe_lsp.trace.framing import PREAMBLE, FrameReader, frame
    from probe_lsp.trace.records import End, Gap, Record
    from probe_lsp.trace.summary import Summary

import samples

FIRST, LAST = Gap("first"), End(2.0)


def read(file, data):
    sealed = frame(None)[:4] + struct.pack("<II", len(data), zlib.crc32(data)) + data
    for middle in (data, sealed):
        file.write_bytes(PREAMBLE + frame(FIRST) + middle + frame(LAST))
        records = list(FrameReader(file, Record))
        assert (records[0], records[-1]) == (FIRST, LAST)
        assert list(FrameReader(file, Record, kinds=(End,)))[-1] == LAST
        summary = Summary()
        for record in records:
            summary.add(record)
        assert Printer("", colour=False, show_ranks=True).report(merge([summary])).replace("\n", "").isprintable()


def main():
    with tempfile.TemporaryDirectory() as folder:
        (corpus := Path(folder, "corpus")).mkdir()
        for segment in samples.TRACES.glob("*/rank*/000000.msgpack"):
            for value in samples.values_in(segment):
                (corpus / value[0]).write_bytes(frame(value)[12:])
                (corpus / f"framed-{value[0]}").write_bytes(frame(value))
        atheris.Setup([*sys.argv, str(corpus)], lambda data: read(Path(folder, "segment"), data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
