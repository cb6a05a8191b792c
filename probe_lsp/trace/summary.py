"""What one process's records add up to. Stored as its index, so that opening a run does not read its history."""

import msgspec

from probe_lsp.trace.limits import ByName, Count, Many
from probe_lsp.trace.records import Deep, End, Finding, Gap, GapKind, Header, Omitted, Record, Repeat, Source, Step


class Summary(msgspec.Struct):
    header: Header | None = None
    steps: Count = 0
    inference_steps: Count = 0
    deep_steps: Count = 0
    findings: ByName[Finding] = {}
    gaps: Many[str] = []
    ended: bool = False
    # The first byte of the trace that is not counted here.
    segment: Count = 0
    offset: Count = 0
    last_step: Step | None = None
    # The segment that holds each file's snapshot. The index of an earlier probe does not say.
    sources: dict[str, Count] | None = None
    gap_kinds: dict[str, GapKind] = {}

    def segment_of(self, file: str) -> int | None:
        """From which to search for its snapshot; None if there is none."""
        return 0 if self.sources is None else self.sources.get(file)

    def add(self, record: Record) -> None:
        match record:
            case Step():
                self.steps += record.training
                self.inference_steps += not record.training
                self.last_step = record
            case Deep():
                self.deep_steps += 1
            case Omitted():
                self.steps += record.steps
                self.inference_steps += record.inference_steps
                self.deep_steps += record.deep_steps
            case Finding(replaces=str(vague)) if earlier := self.findings.pop(vague, None):
                self.findings[record.id] = msgspec.structs.replace(record, step=earlier.step, count=earlier.count + 1)
            case Finding():
                self.findings[record.id] = record
            case Repeat() if first := self.findings.get(record.finding):
                count = first.count + record.times
                self.findings[first.id] = msgspec.structs.replace(first, last_step=record.step, count=count)
            case Gap() if record.text not in self.gap_kinds:
                self.gaps.append(record.text)
                self.gap_kinds[record.text] = record.kind
            case Header():
                self.header, self.sources = record, self.sources or {}
            case Source() if self.sources is not None:
                self.sources.setdefault(record.file, self.segment)
            case End():
                self.ended = True
