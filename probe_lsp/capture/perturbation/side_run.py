"""A replay of a sound step, in which a pass sees every operator, every module's output and the gradients."""

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from probe_lsp.capture import ambient, collectives
from probe_lsp.capture.fence import Refusal
from probe_lsp.capture.models import parameters_of
from probe_lsp.capture.nests import tensors_in
from probe_lsp.capture.perturbation.operation import Operation, flattened, is_plain
from probe_lsp.capture.replay import Replay, Request
from probe_lsp.capture.tape import Call, Use, ancestors, sources_of
from probe_lsp.capture.tracker import Tracker
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import is_inexact
from probe_lsp.selection import Names
from probe_lsp.trace.records import Phase
lazy from probe_lsp.capture.session import Session

# A pass computes each call up to eight times, some of them in float64.
TIMES_SLOWER = 10


class Scope(NamedTuple):
    """What the user has chosen to look at, and how the program's own calls are made."""

    modules: Names
    operators: Names
    memory: int
    make_invoke: Callable[[], Callable[[Operation], Any]] | None


class Where(NamedTuple):
    site: int
    module: str
    op: str
    phase: Phase


class Pass(Tracker):
    """It takes the tracker's care for the program's tensors and its places, and follows no NaN."""

    def __init__(self, scope: Scope, *tracker_arguments: Any) -> None:
        super().__init__(*tracker_arguments)
        self.scope = scope
        self.invoke = scope.make_invoke() if scope.make_invoke else None
        # Calls are numbered, and keep their numbers from one pass over a step to the next.
        self.number = 0
        self.skipped = 0
        self.chosen_modules: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if internals.operator_name(op)[0] in collectives.NAMESPACES or any(hasattr(t, "device_mesh") for t in types):
            raise Refusal(collectives.ALONE)
        result = op(*args, **(kwargs or {})) if op.is_view else self._compute(Operation(op, args, kwargs or {}))
        for output in flattened(result):
            self.made.append(weakref.ref(output))
            if op is torch.ops.aten.lift_fresh.default and output.untyped_storage().resizable():
                self._memory(output).made_here = True
        return result

    def _compute(self, operation: Operation) -> Any:
        if time.monotonic() > self._deadline:
            raise Refusal("it took longer than its time budget")
        traits = operation.traits
        self._protect(operation.op, traits.name, operation.written, operation.args)
        if isinstance(generator := operation.kwargs.get("generator"), torch.Generator):
            self._fence.preserve([generator])
        context, is_derivative = self._context(traits.name, [])
        in_backward = is_derivative or (internals.running_node_number() is not None and not torch.is_grad_enabled())
        site = self._sites.site(context.place).id
        self.number += 1
        if any(map(internals.is_wrapper_subclass, operation.tensors)):
            # Its own Python code must get the call.
            result = operation.run()
        else:
            where = Where(site, context.module or "", context.op, "backward" if in_backward else "forward")
            with internals.unobserved():
                result = self.visit(operation, where)
        for output in flattened(result):
            if not operation.shares_memory_with(output):
                self._memory(output).made_here = True
        return result

    def is_chosen(self, where: Where, operation: Operation) -> bool:
        modules, names = self.scope.modules, self.scope.operators
        return (not modules or where.module in self.chosen_modules) and (
            not names or names.match(where.op, operation.traits.name, operation.traits.raw_name)
        )

    def is_weight(self, tensor: Tensor) -> bool:
        return self._are_weights([tensor])

    def visit(self, operation: Operation, where: Where) -> Any:
        """Make the program's own call, and return its result."""
        raise NotImplementedError

    def inherit(self, tensor: Tensor, twin: Tensor) -> None:
        """The program's own tensor is used in place of its replayed twin."""

    def module_returned(self, path: str, outputs: list[Tensor]) -> None:
        pass

    def step_returned(self, targets: list[Tensor]) -> None:
        pass

    def gradient_returned(self, name: str, gradient: Tensor) -> None:
        pass


class CannotRun(Exception):
    pass


@dataclass
class SideRun:
    """One step, to be run any number of times before the guard lets go of its calls."""

    session: Session
    scope: Scope
    request: Request
    step_seconds: float

    def __post_init__(self) -> None:
        # Bits are also lost while a batch or a table is prepared, and a replay for a NaN would leave those calls out.
        tape = self.session.tape
        self.tables = [(each, tape.use(each)) for each in self._held_by_models() if tape.maker_of(each)]
        tables = [use.value.call for _, use in self.tables if use.value.call]
        starts = [*self.request.calls, *sources_of(self.request.targets)]
        wider = [ancestors(each, _is_data) for each in (starts + tables, starts)]
        self._requests = [*(replace(self.request, calls=calls) for calls in wider), self.request]
        self._drops_activations = True
        self.can_differentiate = self.request.seeds is not None

    def run[PassType: Pass](self, make: Callable[..., PassType], backward: bool = False) -> PassType:
        """`make` takes a scope and a tracker's arguments."""
        while True:
            request, backward = self._requests[0], backward and self.can_differentiate
            request = replace(request, backward_is_ahead=self._drops_activations and not backward)
            replay = self.session.investigator.replay = _SideReplay(self, request, backward)
            try:
                outcome = replay.run(TIMES_SLOWER * self.step_seconds, lambda *given: make(self.scope, *given))
            finally:
                self.session.investigator.replay = None
            if outcome.completed:
                return replay.side  # type: ignore[return-value]
            if replay.is_in_backward:
                # As under a reentrant checkpoint, which only a real backward pass can go through.
                self.can_differentiate = False
            elif request.backward_is_ahead and replay.has_called:
                # The code may differentiate inside its forward pass.
                self._drops_activations = False
            elif shorter := [each for each in self._requests if len(each.calls) < len(request.calls)]:
                self._requests = shorter
            else:
                raise CannotRun(outcome.obstacle)

    def _held_by_models(self) -> list[Tensor]:
        """The models' buffers, and the tensors that they keep as attributes."""
        roots = [root.module() for root in list(self.session.models.roots.values())]
        modules = [module for root in roots if root is not None for module in root.modules()]
        held = (each for one in modules for each in (*vars(one).values(), *internals.own_buffers(one).values()))
        return [each for each in held if type(each) is Tensor and is_inexact(each) and not each.requires_grad]

    def weights(self) -> dict[str, Tensor]:
        models = self.session.models
        named = {id(each): (name, each) for name, is_parameter, each in models.named_tensors() if is_parameter}
        used = (use.value() for call in self._requests[-1].calls for use in call.uses if use.requires_grad)
        for each in parameters_of(models.optimizers()) or [each for each in used if each is not None and not named]:
            if id(each) not in named and internals.is_leaf(each):
                named[id(each)] = (models.name_of(each), each)
        weights: dict[str, Tensor] = {}
        for name, each in named.values():
            if each.requires_grad:
                weights[f"{name} ({len(weights)})" if name in weights else name] = each
        return weights


def _is_data(use: Use) -> bool:
    """Weights, also detached ones, are taken as they are: their history is their initialisation and updates."""
    tensor = use.value()
    if isinstance(tensor, Parameter) or (tensor is not None and use.requires_grad and internals.is_leaf(tensor)):
        return False
    aliases = (call for call in sources_of([use]) if call.name in ("data", "detach") and call.uses)
    return all(_is_data(call.uses[0]) for call in aliases)


class _SideReplay(Replay):
    def __init__(self, run: SideRun, request: Request, backward: bool) -> None:
        session = run.session
        super().__init__(request, session.tape, session.models, session.sites, keeps_frames=False)
        self._weights = run.weights() if backward else {}
        self._tables = run.tables
        self.has_called = self.is_in_backward = False

    @property
    def side(self) -> Pass:
        assert isinstance(self._tracker, Pass)
        return self._tracker

    def call_module(self, call: Callable[..., Any], module: Module, args: Any, kwargs: Any) -> Any:
        side = self.side

        def watched(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            *outer, path = side.modules
            if side.scope.modules.match_module(path, type(module).__name__) or (
                outer and outer[-1] in side.chosen_modules
            ):
                side.chosen_modules.add(path)
            result = call(module, *args, **kwargs)
            if not self.is_in_backward:
                with internals.unobserved():
                    side.module_returned(path, _measurable(tensors_in(result)))
            return result

        return super().call_module(watched, module, args, kwargs)

    def _keep_batch(self, calls: list[Call]) -> None:
        pass

    def _run_call(self, call: Call) -> None:
        self.has_called = True
        super()._run_call(call)
        for table, use in self._tables:
            if use.value.call is call and self._was_remade(use):
                self.side.inherit(table, self._results[call.order][use.value.index])

    def _look_for_sink(self, targets: list[Tensor], seeds: Sequence[Tensor | None] | None) -> None:
        with internals.unobserved():
            self.side.step_returned(_measurable(targets))
        if not (self._weights and targets and seeds is not None):
            return
        self.side.modules.clear()
        self.is_in_backward = self._is_differentiating = True
        with ambient.modes_set_to((False, False, (), ())):
            weights = list(self._weights.values())
            gradients = torch.autograd.grad(targets, weights, list(seeds), allow_unused=True)
        self.is_in_backward = self._is_differentiating = False
        with internals.unobserved():
            for name, gradient in zip(self._weights, gradients, strict=True):
                if gradient is not None and is_plain(gradient):
                    self.side.gradient_returned(name, gradient)


def _measurable(tensors: list[Tensor]) -> list[Tensor]:
    return [each for each in tensors if is_inexact(each) and is_plain(each) and each.numel()]
