"""The records that wait for the disk, in bounded memory, and what it takes to begin a deleted trace again."""

from msgspec.structs import replace

from probe_lsp.trace.calls import Signature
from probe_lsp.trace.framing import frame
from probe_lsp.trace.records import End, Gap, Graph, Header, Model, Omitted, Parameters, Record, Site, Source, Weights
from probe_lsp.trace.sketches import Setup
from probe_lsp.trace.summary import Summary
from probe_lsp.trace.thinning import thin

MOST_WAITING_BYTES = 16 << 20
# What Python's objects take beyond their content.
BYTES_OF_A_RECORD = 600
THINNED = Gap("some steps were checked but not stored, since the trace could not be written for a while")


class Backlog:
    def __init__(self) -> None:
        self.summary = Summary()
        self._records: list[Record] = []
        self._size = self._kept_size = 0
        self._definitions: list[Record] = []
        self._latest: dict[type, Record] = {}

    def add(self, records: list[Record]) -> None:
        if self._size > max(MOST_WAITING_BYTES, 2 * self._kept_size):
            self._thin()
        # While the disk keeps up, nothing need be weighed.
        self._size += _size_of(records) if self._records else 0
        self._records += records
        for record in records:
            self.summary.add(record)
            if isinstance(record, Graph | Weights):
                self._latest[type(record)] = record
            elif isinstance(record, Header | Setup | Source | Site | Model | Parameters | Signature | End):
                self._definitions.append(record)

    def take(self) -> list[Record]:
        records, self._records = self._records, []
        self._size = self._kept_size = 0
        return records

    def begin_again(self) -> None:
        """In place of all that was added so far: the same counts and findings, and what later records refer to."""
        self.take()
        summary = self.summary
        self._records = [
            *self._definitions,
            *self._latest.values(),
            Omitted(summary.steps, summary.inference_steps, summary.deep_steps),
            *(replace(finding, tensors=None) for finding in summary.findings.values()),
            *map(Gap, summary.gaps),
            Gap("the first steps were checked, but their statistics and tensors were deleted during the run"),
        ]

    def _thin(self) -> None:
        kept = thin([each for each in self._records if each != THINNED], self.summary.findings.values())
        # No deep step that is left may need the latest graph, but the next one will.
        self._records = [*kept, *filter(None, [self._latest.get(Graph)]), THINNED]
        self._size = self._kept_size = _size_of(self._records)


def _size_of(records: list[Record]) -> int:
    return sum(len(frame(record)) + BYTES_OF_A_RECORD for record in records)
