"""Storing a recording in the background, within its share of the size limit. Whatever is left out is said."""

from collections.abc import Callable

from msgspec.structs import replace
from torch import Tensor
from torch.nn import Parameter
lazy from safetensors.torch import save

from probe_lsp.capture.recorder import Recorder
from probe_lsp.capture.storage import reason_of
from probe_lsp.numerics.contents import copy_of
from probe_lsp.numerics.flat import dtype_name
from probe_lsp.numerics.torch_internals import version_of
from probe_lsp.trace import layout
from probe_lsp.trace.framing import LARGEST_RECORD, PREAMBLE, frame
from probe_lsp.trace.masking import Mask
from probe_lsp.trace.recorded import LEFT_OUT, RECORDED, Outline, Recorded, RecordedCall, Row, tensor_file
from probe_lsp.trace.records import Gap
from probe_lsp.trace.writer import TraceWriter

SHARE_OF_THE_LIMIT = 0.5
# Of that share; the rest lets statistics and checksums go on once no more tensors fit.
SHARE_FOR_TENSORS = 0.9
BYTES_IN_A_FILE = 32 << 20
MOST_WAITING_BYTES = 2 * BYTES_IN_A_FILE
BYTES_OF_A_TENSORS_HEADER = 128
_WAY_OUT = "raise --max-size, or choose less"


class Shelf:
    def __init__(self, recorder: Recorder, max_size: int, complain: Callable[[str], None]) -> None:
        self._recorder, self._complain = recorder, complain
        self._room = int(max_size * SHARE_OF_THE_LIMIT)
        self._limit = f"half of the size limit of {max_size / 1e6:g}MB"
        self._used = 0
        self._outline = Outline(-1, [], [])
        self._mask = Mask()
        self._file = 0
        self._gathered: dict[str, Tensor] = {}
        self._gathered_bytes = self._gatherer = 0
        # Where each weight is, so that one that does not change, as in generation, is not stored for every step.
        self._weights: dict[object, int] = {}
        self._sent_bytes = self._done_bytes = 0
        self._writer: TraceWriter | None = None
        self._failure: str | None = None
        self._has_refused = False
        self.is_closed = self.is_lost = False
        self.calls = self.tensors = self.left_out = 0

    def put_tensor(self, take: object, tensor: Tensor, row: int, checksum: int | None, step: int) -> int:
        """Return the number of the file that will hold it. Takes share no file, since each numbers its own rows."""
        weight = (row, id(tensor), version_of(tensor), checksum) if isinstance(tensor, Parameter) else None
        if weight in self._weights:
            return self._weights[weight]
        if id(take) != self._gatherer:
            self._send_tensors(step)
            self._gatherer = id(take)
        room = self._room * SHARE_FOR_TENSORS - self._used - BYTES_OF_A_TENSORS_HEADER
        fits = not self.is_closed and (tensor.is_nested or tensor.numel() * tensor.element_size() <= room)
        copy = copy_of(tensor) if fits else None
        if copy is None or copy.nbytes > room:
            self.left_out += 1
            if fits and copy is None:
                self._complain(f"{dtype_name(tensor)} tensors to record whose values cannot be read or stored")
            elif not self._has_refused and not self.is_closed:
                self._has_refused = True
                self._complain(
                    f"some tensors to record, first in step {step}, which do not fit in {self._limit}: {_WAY_OUT}"
                )
            return LEFT_OUT
        file, size = self._file, copy.nbytes + BYTES_OF_A_TENSORS_HEADER
        self._gathered[str(row)] = copy
        if weight:
            self._weights[weight] = file
        self._gathered_bytes += size
        self._used += size
        self.tensors += 1
        if self._gathered_bytes >= BYTES_IN_A_FILE:
            self._send_tensors(step)
        return file

    def put(self, calls: list[RecordedCall], rows: list[Row], recorded: Recorded) -> None:
        """`recorded` gets its outline's id here."""
        is_new = (calls, rows) != (self._outline.calls, self._outline.rows)
        outline = Outline(self._outline.id + is_new, calls, rows)
        mask = self._mask = Mask() if is_new else self._mask
        content = frame(mask.over(outline)) if is_new else b""
        content += frame(mask.over(replace(recorded, outline=outline.id)))
        if len(content) > LARGEST_RECORD:
            self._complain(f"a step's plain values to record, which pass {LARGEST_RECORD >> 20} MiB: save less text")
            return
        if self._used + len(content) > self._room:
            self._close(recorded.step, f"it has filled {self._limit}: {_WAY_OUT}")
        if self.is_closed:
            self._drop_gathered()
            return
        self._send_tensors(recorded.step)
        self._outline = outline
        self._used += len(content)
        self.calls += len(outline.calls)

        def append(writer: TraceWriter) -> None:
            with (writer.process / RECORDED).open("ab") as file:
                file.write(content if file.tell() else PREAMBLE + content)

        self._send(append, len(content), recorded.step)

    def take_back(self, take: object) -> None:
        if id(take) == self._gatherer:
            self._drop_gathered()

    def wait(self, step: int, most_bytes: int = 0) -> None:
        """Until no more than so many bytes are still on their way."""
        # Training waits for a disk that is only slow, and not for one that has stopped.
        is_behind = not self.is_lost and self._sent_bytes - self._done_bytes > most_bytes and not self._recorder.drain()
        reason = self._failure or (is_behind and most_bytes and "the disk does not answer")
        if reason and not self.is_lost:
            self.is_closed = self.is_lost = True
            # The recorder has told of the disk.
            lost = f"it could not be written ({reason}), and its last part is lost too"
            self._recorder.add(Gap(f"what was to be recorded from step {step} on: {lost}"))

    def _drop_gathered(self) -> None:
        self.tensors -= len(self._gathered)
        self._used -= self._gathered_bytes
        self._weights = {weight: file for weight, file in self._weights.items() if file != self._file}
        self._gathered, self._gathered_bytes = {}, 0

    def _close(self, step: int, reason: str) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._complain(f"what was to be recorded from step {step} on: {reason}")

    def _send_tensors(self, step: int) -> None:
        if not self._gathered:
            return
        tensors, size, file = self._gathered, self._gathered_bytes, self._file
        self._gathered, self._gathered_bytes, self._file = {}, 0, file + 1
        self._send(lambda writer: layout.replace_file(tensor_file(writer.process, file), save(tensors)), size, step)

    def _send(self, write: Callable[[TraceWriter], None], size: int, step: int) -> None:
        def task(writer: TraceWriter | None) -> None:
            try:
                self._writer = self._writer or writer
                if writer is None or writer is not self._writer:
                    self._failure = self._failure or "the trace is not there"
                elif not self._failure:
                    writer.set_aside(size)
                    write(writer)
            except Exception as error:
                self._failure = reason_of(error)
                raise
            finally:
                self._done_bytes += size

        self._sent_bytes += size
        self._recorder.in_background(task, size)
        self.wait(step, MOST_WAITING_BYTES)
