"""What one process's records add up to. Stored as its index, so that opening a run does not read its history."""

from __future__ import annotations

import msgspec

from probe_lsp.trace.records import Deep, End, Finding, Gap, Header, Omitted, Record, Repeat, Step


class Summary(msgspec.Struct):
    header: Header | None = None
    steps: int = 0
    inference_steps: int = 0
    deep_steps: int = 0
    findings: dict[str, Finding] = {}
    gaps: list[str] = []
    ended: bool = False
    # The first byte of the trace that is not counted here.
    segment: int = 0
    offset: int = 0
    last_step: Step | None = None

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
            case Gap() if record.text not in self.gaps:
                self.gaps.append(record.text)
            case Header():
                self.header = record
            case End():
                self.ended = True
