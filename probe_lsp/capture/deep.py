"""One deep step: statistics of every call's output and of its gradient, with the data flow between them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from probe_lsp.analysis.deep_flow import CHANGED, DATA, PARAMETER
from probe_lsp.capture.nests import is_plain_data
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.statistics import StatsBatch
from probe_lsp.trace.stats import UNMEASURED, Stats

MOST_NODES = 100_000
# As a share of the device's peak so far: tensors are kept alive while they wait for the kernel.
SHARE_OF_MEMORY_FOR_WAITING = 0.01
_DTYPE_NAMES = {each: str(each).removeprefix("torch.") for each in vars(torch).values() if type(each) is torch.dtype}
_NOT_MEASURED = -1

Node = tuple[str, int, str, tuple[int | float, ...], str, tuple[int, ...]]
Inputs = list[int | float]


def dtype_name(tensor: Tensor) -> str:
    return _DTYPE_NAMES.get(tensor.dtype, "unknown")


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return (
        ()
        if tensor.is_nested or isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)
        else tuple(tensor.shape)
    )


class DeepStep:
    """Call its methods `unobserved`."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inference_calls = 0
        self.is_paused = False
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
        self._batch: StatsBatch | None = StatsBatch(max(1 << 20, int(peak * SHARE_OF_MEMORY_FOR_WAITING)))
        self._value_rows: list[int] = []
        self._gradient_rows: dict[int, int] = {}
        self._node_of: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}
        self._last_write: dict[int, int] = {}
        self._hooks: list[Any] = []
        self._last_gradient: tuple[weakref.ref[Tensor], int, int] | None = None
        self.failure: Exception | None = None

    def is_full(self) -> bool:
        return len(self.nodes) >= MOST_NODES

    def inputs(self, args: Sequence[Any], site: int, module: str, nested: bool = False) -> Inputs:
        inputs: Inputs = []
        for each in args:
            kind = type(each)
            if isinstance(each, Tensor):
                known = self._node_of.get(id(each))
                if known and known[0]() is each and known[1] == internals.version_of(each):
                    inputs.append(known[2])
                else:
                    inputs.append(self._add_stranger(each, site, module))
            elif kind is float or (kind is int and len(inputs) == 1 and not nested and abs(each) < 1 << 53):
                inputs.append(float(each))
            elif (kind is list or kind is tuple) and not is_plain_data(each):
                inputs += self.inputs(each, site, module, nested=True)
        return inputs

    def before_write(self) -> None:
        if self._batch:
            self._batch.launch()

    def add(self, op: str, site: int, module: str, inputs: Inputs, outputs: list[Tensor], viewed: Any = None) -> None:
        """`viewed` is the call's first argument if the call only moves values, so that its statistics may serve."""
        edges = tuple(inputs)
        for output in outputs:
            is_view = _shows_the_same_values(output, viewed)
            row = self._value_rows[int(inputs[0])] if is_view else self._measure(output)
            node = self._add_node(output, (op, site, module, edges, dtype_name(output), shape_of(output)), row)
            if internals.version_of(output) and internals.is_ordinary(output):
                self._last_write[output.untyped_storage().data_ptr()] = node
            # A hook on the autograd node, unlike one on a module, leaves the order of gradient sums alone.
            if (maker := output.grad_fn) is not None:
                self._hooks.append(maker.register_prehook(_GradientHook(self, node, output.output_nr)))

    def add_gradient(self, node: int, gradient: Tensor) -> None:
        # A sum or a view hands its gradient on as it is.
        last = self._last_gradient
        earlier = last and last[0]()
        if (
            last
            and earlier is not None
            and last[1] == internals.version_of(earlier)
            and _shows_the_same_values(gradient, earlier)
        ):
            self._gradient_rows[node] = last[2]
        elif self._batch:
            row = self._gradient_rows[node] = self._batch.add(gradient)
            self._last_gradient = (weakref.ref(gradient), internals.version_of(gradient), row)

    def send(self) -> None:
        if self._batch:
            self._batch.send()

    def read(self) -> tuple[list[Stats], list[Stats]]:
        """The statistics of each node, and of its gradient."""
        rows = [*(self._batch.read() if self._batch else ()), UNMEASURED]
        gradients = [rows[self._gradient_rows.get(node, _NOT_MEASURED)] for node in range(len(self.nodes))]
        return [rows[row] for row in self._value_rows], gradients

    def node_of(self, tensor: Tensor) -> int | None:
        known = self._node_of.get(id(tensor))
        return known[2] if known and known[0]() is tensor else None

    def forget_tensors(self) -> None:
        self._node_of.clear()
        self._last_gradient = None

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._batch = [], None
        self.forget_tensors()

    def _measure(self, tensor: Tensor) -> int:
        return self._batch.add(tensor) if self._batch else _NOT_MEASURED

    def _add_stranger(self, tensor: Tensor, site: int, module: str) -> int:
        """A node for a tensor that no recorded call made, or that has changed since."""
        op, edges, row = PARAMETER, (), _NOT_MEASURED
        writer = None
        if not isinstance(tensor, torch.nn.Parameter):
            op = DATA
            if internals.version_of(tensor) and internals.is_ordinary(tensor):
                writer = self._last_write.get(tensor.untyped_storage().data_ptr())
            row = self._measure(tensor)
        node: Node = (op, site, module, edges, dtype_name(tensor), shape_of(tensor))
        return self._add_node(tensor, node if writer is None else (CHANGED, site, module, (writer,), *node[4:]), row)

    def _add_node(self, tensor: Tensor, node: Node, row: int) -> int:
        index = len(self.nodes)
        self.nodes.append(node)
        self._value_rows.append(row)
        self._node_of[id(tensor)] = (weakref.ref(tensor), internals.version_of(tensor), index)
        return index


class _GradientHook:
    __slots__ = ("_node", "_output", "_step")

    def __init__(self, step: DeepStep, node: int, output: int) -> None:
        self._step, self._node, self._output = step, node, output

    @internals.never_compiled
    def __call__(self, gradients: tuple[Tensor | None, ...]) -> None:
        try:
            gradient = gradients[self._output]
            if gradient is not None and not internals.is_tracing() and not internals.is_capturing_cuda_graph():
                with internals.unobserved():
                    self._step.add_gradient(self._node, gradient)
        except Exception as error:
            self._step.failure = error


def _shows_the_same_values(tensor: Tensor, other: Any) -> bool:
    """Whether two tensors lay out the same elements of the same memory, in whatever order."""
    return (
        type(tensor) is Tensor
        and type(other) is Tensor
        and internals.is_ordinary(tensor)
        and internals.is_ordinary(other)
        and tensor.data_ptr() == other.data_ptr()
        and tensor.dtype is other.dtype
        and tensor.numel() == other.numel()
        and (
            (tensor.is_contiguous() and other.is_contiguous())
            or sorted(zip(tensor.stride(), tensor.shape, strict=True))
            == sorted(zip(other.stride(), other.shape, strict=True))
        )
    )
