"""One deep step: statistics of every call's output and of its gradient, with the data flow between them."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from probe_lsp.analysis.deep_flow import CHANGED, DATA, PARAMETER
from probe_lsp.capture.nests import is_plain_data
from probe_lsp.capture.sketcher import Sketcher
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import dtype_name, shape_of
from probe_lsp.numerics.on_cpu import Kernel
from probe_lsp.numerics.statistics import StatsBatch
from probe_lsp.numerics.torch_internals import version_of
from probe_lsp.trace.stats import UNMEASURED, Stats

MOST_NODES = 20_000
# As a share of the device's peak so far: tensors are kept alive while they wait for the kernel.
SHARE_OF_MEMORY_FOR_WAITING = 0.015
_NOT_MEASURED = -1

Node = tuple[str, int, str, tuple[int | float, ...], str, tuple[int, ...]]
Inputs = list[int | float]


class DeepStep:
    def __init__(self, cpu_kernel: Kernel | None) -> None:
        self.nodes: list[Node] = []
        self.calls: Counter[str] = Counter()
        self.outputs: list[int] = []
        # By id: the tensors from elsewhere that require a gradient, each with its first node.
        self.borrowed: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self.is_recording = True
        self.inference_calls = 0
        # The guard vouches for the weights, unless it sees only this rank's shard of them.
        self.measures_parameters = False
        self.failure: Exception | None = None
        self.sketcher: Sketcher | None = None
        self._batch = StatsBatch(_most_waiting_bytes(), cpu_kernel)
        self._value_rows: list[int] = []
        self._gradient_rows: dict[int, int] = {}
        self._rearrangements: list[int] = []
        self._node_of: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}
        self._last_write: dict[int, int] = {}
        self._last_gradient: tuple[weakref.ref[Tensor], int, int] | None = None
        # Hooks outlive the step with their graph, and must not keep it alive.
        self._reference = weakref.ref(self)

    def pause(self, paused: bool) -> None:
        self.is_recording = not paused and len(self.nodes) < MOST_NODES

    def inputs(self, args: Sequence[Any], site: int, module: str, only_moved: bool = False) -> Inputs:
        """`only_moved` spares measuring a whole data set when the call takes a batch out of it."""
        inputs: Inputs = []
        for each in args:
            kind = type(each)
            if isinstance(each, Tensor):
                known = self._node_of.get(id(each))
                if known and known[0]() is each and known[1] == version_of(each):
                    inputs.append(known[2])
                else:
                    inputs.append(self._add_stranger(each, site, module, only_moved))
            elif kind is float or (kind is int and each is not args[0] and len(args) == 2 and not only_moved):
                inputs.append(float(each))
            elif (kind is list or kind is tuple) and each and not is_plain_data(each):
                inputs += self.inputs([item for item in each if isinstance(item, Tensor)], site, module, only_moved)
        return inputs

    def before_write(self) -> None:
        self._batch.launch()

    def add(self, op: str, site: int, module: str, inputs: Inputs, outputs: list[Tensor]) -> None:
        edges = tuple(inputs)
        for output in outputs:
            node, version = self._add_node(output, op, site, module, edges, self._batch.add(output))
            if version and internals.is_ordinary(output):
                self._last_write[output.untyped_storage().data_ptr()] = node
            # A hook on the autograd node, unlike one on a module, leaves the order of gradient sums alone.
            if (maker := internals.node_of(output)) is not None:
                maker.register_prehook(_GradientHook(self._reference, node, output.output_nr))

    def add_rearrangement(self, op: str, site: int, module: str, source: Any, output: Any) -> bool:
        """A view or copy with the same values needs no measuring. Return False if it is not known to be one."""
        known = self._node_of.get(id(source))
        if not known or type(output) is not Tensor or not isinstance(source, Tensor):
            return False
        if known[0]() is not source or known[1] != version_of(source):
            return False
        row = self._value_rows[known[2]]
        if row == _NOT_MEASURED or output.dtype is not source.dtype:
            return False
        self._rearrangements.append(self._add_node(output, op, site, module, (known[2],), row)[0])
        return True

    def add_gradient(self, node: int, gradient: Tensor) -> None:
        # A sum hands its gradient on as it is.
        last, version = self._last_gradient, version_of(gradient)
        if last is None or last[0]() is not gradient or last[1] != version:
            last = self._last_gradient = (weakref.ref(gradient), version, self._batch.add(gradient))
        self._gradient_rows[node] = last[2]

    def _add_node(
        self, tensor: Tensor, op: str, site: int, module: str, edges: tuple[int | float, ...], row: int
    ) -> tuple[int, int]:
        node, version = len(self.nodes), version_of(tensor)
        self.nodes.append((op, site, module, edges, dtype_name(tensor), shape_of(tensor)))
        self._value_rows.append(row)
        if self.sketcher:
            self.sketcher.add(tensor, op)
        self._node_of[id(tensor)] = (weakref.ref(tensor), version, node)
        if node >= MOST_NODES:
            self.is_recording = False
        return node, version

    def send(self) -> None:
        self._batch.send()

    def read(self) -> tuple[list[Stats], list[Stats]]:
        """The statistics of each node, and of its gradient."""
        rows = [*self._batch.read(), UNMEASURED]
        if self._gradient_rows:
            # Where a rearrangement is its source's only use, the two have the same gradient.
            uses = Counter([each for node in self.nodes for each in node[3] if type(each) is int])
            for node in self._rearrangements:
                source = int(self.nodes[node][3][0])
                if uses[source] == 1 and source in self._gradient_rows:
                    self._gradient_rows[node] = self._gradient_rows[source]
        gradients = [rows[self._gradient_rows.get(node, _NOT_MEASURED)] for node in range(len(self.nodes))]
        return [rows[row] for row in self._value_rows], gradients

    def node_of(self, tensor: Tensor) -> int | None:
        known = self._node_of.get(id(tensor))
        return known[2] if known and known[0]() is tensor else None

    def note_outputs(self, tensors: list[Tensor]) -> None:
        self.outputs += [node for each in tensors if (node := self.node_of(each)) is not None]

    def forget_tensors(self) -> None:
        self._batch.launch()
        self.borrowed.clear()
        self._node_of.clear()
        self._last_gradient = None

    def _add_stranger(self, tensor: Tensor, site: int, module: str, only_moved: bool) -> int:
        """A node for a tensor that no recorded call made, or that has changed since."""
        edges: tuple[int, ...] = ()
        op, row = PARAMETER, _NOT_MEASURED
        if type(tensor) is torch.nn.Parameter:
            if self.measures_parameters:
                row = self._batch.add(tensor)
                # Its memory is freed as soon as its module returns.
                self._batch.launch()
        else:
            op = DATA
            is_written = version_of(tensor) and internals.is_ordinary(tensor)
            if is_written and (writer := self._last_write.get(tensor.untyped_storage().data_ptr())) is not None:
                op, edges = CHANGED, (writer,)
            if edges or not only_moved:
                row = self._batch.add(tensor)
        node, _ = self._add_node(tensor, op, site, module, edges, row)
        if tensor.requires_grad and op != CHANGED:
            self.borrowed.setdefault(id(tensor), (weakref.ref(tensor), node))
        if op == DATA and row == _NOT_MEASURED:
            del self._node_of[id(tensor)]
        return node


class _GradientHook:
    __slots__ = ("_node", "_output", "_step")

    def __init__(self, step: weakref.ref[DeepStep], node: int, output: int) -> None:
        self._step, self._node, self._output = step, node, output

    @internals.never_compiled
    def __call__(self, gradients: tuple[Tensor | None, ...]) -> None:
        if (step := self._step()) is None:
            return
        try:
            gradient = gradients[self._output]
            if gradient is not None and not internals.is_diverted():
                step.add_gradient(self._node, gradient)
        except Exception as error:
            step.failure = error


def _most_waiting_bytes() -> int:
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return max(2 << 20, int(peak * SHARE_OF_MEMORY_FOR_WAITING))
