"""Which step is deep, and turning a finished one into records."""

import math
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from probe_lsp.analysis.deep_flow import DeepFlow
from probe_lsp.capture.clock import FIRST_DEEP_STEPS, is_deep
from probe_lsp.capture.deep import DeepStep, Node
from probe_lsp.capture.headroom import Headroom
from probe_lsp.capture.recorder import Recorder
from probe_lsp.capture.signatures import Signatures
from probe_lsp.capture.sites import Sites
from probe_lsp.capture.sketcher import Sketcher
from probe_lsp.capture.weight_watch import WeightWatch
from probe_lsp.numerics.on_cpu import load_kernel
from probe_lsp.trace.records import Deep, Graph, GraphNode
from probe_lsp.trace.stats import Packed

DEEP_STEPS_AFTER_AN_UNLOCATED_FAULT = 16
MOST_LATER_MODELS = 8
STEPS_BETWEEN_LOOKS_AT_WEIGHTS_WHEN_ALL_ARE_DEEP = 16
# While a weight with a gradient stands still, the next look comes after this share of the steps so far.
SHARE_OF_STEPS_AFTER_A_STALL = 1 / 8


class DeepSteps:
    def __init__(self, policy: str, recorder: Recorder, sites: Sites, weights: WeightWatch) -> None:
        self._policy, self._recorder, self._sites, self._weights = policy, recorder, sites, weights
        self.signatures = Signatures(recorder.define)
        self.current: DeepStep | None = None
        self.sketcher_for: Callable[[DeepStep, int, bool], Sketcher | None] = lambda *_: None
        # Steps that the user has asked for, whatever the policy.
        self.requested = 0
        self._extra = self._later_models = 0
        self._headroom = Headroom()
        self._look_for_headroom = self._look_for_stall = math.inf
        self._graph_parts: tuple[list[Node], dict[str, int], list[int]] = ([], {}, [])
        self._graph = -1
        # Whatever their numbers, since the run may be resumed or joined.
        self.want_more(FIRST_DEEP_STEPS)

    def want_more(self, steps: int = DEEP_STEPS_AFTER_AN_UNLOCATED_FAULT) -> None:
        self._extra = 0 if self._policy == "never" else max(self._extra, steps)

    def greet_model(self) -> None:
        """The next fold's or cell's model gets first steps of its own. Not so all those of a loop that builds them."""
        self._later_models += 1
        if self._later_models <= MOST_LATER_MODELS:
            self.want_more(FIRST_DEEP_STEPS)

    def begin(self, step: int) -> None:
        self.current = self._weights.look = None
        if step >= self._look_for_headroom or step >= self._look_for_stall:
            self._headroom.looks += step >= self._look_for_headroom and not is_deep("auto", step)
            self._look_for_headroom = self._look_for_stall = math.inf
            self.want_more(1)
        if self.requested or self._extra or is_deep(self._policy, step):
            is_routine = not (self.requested or self._extra or is_deep("auto", step))
            self._weights.begin(not is_routine or not step % STEPS_BETWEEN_LOOKS_AT_WEIGHTS_WHEN_ALL_ARE_DEEP)
            self.requested, self._extra = max(0, self.requested - 1), max(0, self._extra - 1)
            # The kernel's memory and loading time pay only when every step is deep, and on the CPU.
            wants_kernel = self._policy == "always" and not torch.cuda.is_initialized()
            self.current = DeepStep(load_kernel() if wants_kernel else None)
            self.current.sketcher = self.sketcher_for(self.current, step, is_routine)

    def finish(self, step: int, faulty: bool) -> None:
        deep = self.current
        if deep and deep.failure:
            raise deep.failure
        if deep and deep.nodes and self._recorder.has_room():
            statistics = deep.read()
            values, gradients = (Packed.of(list(chain.from_iterable(rows))) for rows in statistics)
            if (parts := (deep.nodes, dict(deep.calls), deep.outputs)) != self._graph_parts:
                self._graph_parts, self._graph = parts, self._graph + 1
                self._recorder.define(Graph(self._graph, [GraphNode(*node) for node in deep.nodes], *parts[1:]))
            updates = self._weights.finish(deep)
            sketch = deep.sketcher.read() if deep.sketcher else None
            self._recorder.add(Deep(step, self._graph, values, gradients, faulty, updates, sketch=sketch))
            if updates and not faulty:
                self._look_for_headroom = self._headroom.next_look(step, deep.nodes, statistics[0])
                if self._weights.saw_a_stall:
                    self._look_for_stall = step * (1 + SHARE_OF_STEPS_AFTER_A_STALL)
        self.current = None

    def flow(self, tensor: Tensor | None) -> tuple[DeepFlow, int | None] | None:
        """The current step's flow so far, and the event that is `tensor`."""
        if self.current is None:
            return None
        flow = DeepFlow([GraphNode(*node) for node in self.current.nodes], *self.current.read(), self._sites.by_id)
        node = None if tensor is None else self.current.node_of(tensor)
        return flow, None if node is None else flow.event_of.get(node)
