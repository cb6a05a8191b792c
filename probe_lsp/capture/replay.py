"""Running recorded calls again, behind a fence, to see where a non-finite value is born."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from probe_lsp.analysis.evidence import Event
from probe_lsp.capture import ambient
from probe_lsp.capture.collectives import Exchange
from probe_lsp.capture.fence import Fence, Refusal
from probe_lsp.capture.models import Models, Root, parameters_of
from probe_lsp.capture.nests import tensors_in, with_tensors
from probe_lsp.capture.ranks import Ranks
from probe_lsp.capture.sites import Sites, Stop
from probe_lsp.capture.tape import Call, Opaque, SideOutput, Tape, Use, ancestors, opaques_in, sources_of
from probe_lsp.capture.tracker import MOST_SAVED_BYTES, MakeTracker
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.exhibits import Exhibit
from probe_lsp.numerics.flat import host_copy
from probe_lsp.numerics.statistics import measure
from probe_lsp.trace.records import Phase

LEAST_SECONDS = 60.0
# A replay measures every tensor, and waits for the device each time.
TIMES_THE_STEP = 100


@dataclass
class Request:
    """What to run again, and where to look for the bad value afterwards."""

    # The losses or outputs. With none, `calls` has a call that runs its own backward pass or update.
    targets: Sequence[Use] = ()
    calls: Sequence[Call] = ()
    # For a bad gradient: what the backward pass started from, and the loss scale to take out of it.
    seeds: Sequence[Tensor | None] | None = None
    loss_scale: float = 1.0
    # For a bad buffer or weight: how to get the tensors to look at.
    victims: Callable[[], Sequence[Tensor | None]] | None = None
    # Tensors that the faulty step itself spoiled, and that must be made finite for it to be repeated.
    spoiled: Sequence[Tensor] = ()
    # Whether their infinities become the largest finite values, as for a weight that grew and grew, or 1 and -1.
    keeps_size: bool = True
    phase: Phase = "forward"
    backward_is_ahead: bool = False
    # The last call raised because of the bad value, and will again.
    ends_in_error: bool = False


@dataclass
class Outcome:
    events: list[Event] = field(default_factory=list)
    sink: int | None = None
    obstacle: str | None = None
    # Whether the calls ran to their end, whatever they showed.
    completed: bool = False
    batch: list[Tensor] = field(default_factory=list)
    saved_inputs: dict[int, list[Tensor]] = field(default_factory=dict)
    exhibits: dict[int, Exhibit] = field(default_factory=dict)
    stored_tensors: dict[int, Tensor] = field(default_factory=dict)
    stops: dict[int, Stop] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Whether values from other ranks may have had a part, and the events that are known to be such values.
    communicates: bool = False
    has_unseen_write: bool = False
    received: set[int] = field(default_factory=set)
    has_borrowed_weights: bool = False


class _Finished(BaseException):
    pass


class Replay:
    def __init__(
        self, request: Request, tape: Tape, models: Models, sites: Sites, keeps_frames: bool, ranks: Ranks | None = None
    ) -> None:
        self._request, self._tape, self._models, self._sites = request, tape, models, sites
        self._keeps_frames, self._ranks = keeps_frames, ranks
        self._outcome = Outcome()
        self._fence = Fence()
        self._results: dict[int, dict[int | SideOutput, Tensor]] = {}
        self._side_outputs: dict[int, list[SideOutput]] = {}
        self._leaves: dict[int, Tensor] = {}
        self._is_sound: dict[Use, bool] = {}
        self._paths = {key: path for root in list(models.roots.values()) for key, path in root.paths.items()}
        self._is_differentiating = False

    def run(self, step_seconds: float, make_tracker: MakeTracker) -> Outcome:
        outcome = self._outcome
        deadline = time.monotonic() + max(LEAST_SECONDS, TIMES_THE_STEP * step_seconds)
        tracker = self._tracker = make_tracker(self._sites, self._fence, deadline, self._keeps_frames)
        try:
            with self._fence:
                if self._ranks:
                    tracker.exchange = Exchange(self._ranks.peers)
                    self._fence.on_exit(tracker.exchange.end)
                calls = self._prepare()
                with suppress(_Finished), tracker:
                    self._run_calls(calls)
            outcome.completed = True
            if outcome.sink is None:
                outcome.obstacle = "it did not happen again when probe replayed the step"
        except Refusal as refusal:
            outcome.obstacle = f"the step cannot be replayed: {refusal}"
            outcome.sink = tracker.sent
        except (Exception, SystemExit) as error:
            if self._request.ends_in_error:
                bad = [index for index, event in enumerate(tracker.events) if event.output.stats.nan]
                outcome.sink = max(bad, default=len(tracker.events) - 1 if tracker.events else None)
            outcome.obstacle = (
                f"the replay failed with {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            )
        outcome.events, outcome.stops = tracker.events, tracker.stops
        outcome.communicates, outcome.has_unseen_write = tracker.communicates, tracker.has_unseen_write
        outcome.received = tracker.received
        outcome.exhibits = tracker.calls.finish()
        outcome.saved_inputs, outcome.stored_tensors = tracker.saved_inputs, tracker.stored_tensors
        # The tracker's frames refer back to this object, which must not keep the tensors until a collection.
        tracker.boundary = None
        self._results.clear()
        self._leaves.clear()
        return outcome

    # What the hooks call while the replay runs

    def call_module(self, call: Callable[..., Any], module: Module, args: Any, kwargs: Any) -> Any:
        names = self._tracker.modules
        if not names and id(module) not in self._paths:
            # So far it has run only inside compiled code.
            self._paths |= {id(each): path for path, each in module.named_modules(prefix=self._models.path_of(module))}
        names.append(self._paths.get(id(module)) or (names[-1] if names else type(module).__name__))
        try:
            return call(module, *args, **kwargs)
        finally:
            names.pop()

    def intercepts_backward(self, losses: Sequence[Any], seeds: Sequence[Tensor | None]) -> bool:
        """Take the place of a backward pass that the replayed code itself starts, which would add to real gradients."""
        if self._is_differentiating:
            return False
        self._look_for_sink(tensors_in(losses), seeds)
        if self._outcome.sink is not None:
            raise _Finished
        return True

    def refuse_optimizer_step(self) -> None:
        if self._request.phase != "update":
            raise _Finished

    # Choosing the calls and turning the state back

    def _prepare(self) -> list[Call]:
        request = self._request
        starts = [*request.calls, *sources_of(request.targets)]
        calls = ancestors(starts, self._must_be_remade)
        rewinds = self._writes_to_undo(calls)
        calls = ancestors([*calls, *rewinds], self._must_be_remade)
        if not calls:
            raise Refusal("probe did not see the calls that led to it")
        self._fence.preserve(self._callable(call) for call in calls)
        self._borrow_weights([call.root for call in calls if call.root and call.root.sharded_by])
        self._fence.preserve(each.item for call in calls for each in opaques_in([call.args, call.kwargs]))
        self._fence.preserve(parameters_of(self._models.optimizers()))
        for name, is_parameter, tensor in self._models.named_tensors():
            self._tracker.name(tensor, "parameter" if is_parameter else "buffer", name)
        for tensor in request.spoiled:
            with internals.unobserved():
                self._fence.overwrite(
                    tensor, tensor.nan_to_num() if request.keeps_size else tensor.nan_to_num(0, 1, -1)
                )
        for call in sorted(rewinds, key=lambda call: -call.order):
            for target, content in call.undo or ():
                self._fence.overwrite(target, content)
        self._keep_batch(calls)
        return calls

    def _borrow_weights(self, sharded: list[Root]) -> None:
        for root in sharded:
            if not (self._ranks and self._ranks.shards.knows(root.module())):
                raise Refusal(f"the model is sharded by {root.sharded_by}, and one rank cannot run it alone")
        if sharded and self._ranks:
            self._outcome.notes += self._ranks.shards.make_whole([root.module() for root in sharded], self._fence)
            self._outcome.has_borrowed_weights = True

    def _must_be_remade(self, use: Use) -> bool:
        """A finite tensor that is still as the call saw it serves as it is."""
        if use not in self._is_sound:
            tensor = self._unchanged(use)
            has_history = any(call.live for call in sources_of([use]))
            is_differentiated = use.requires_grad and any(call.differentiable for call in sources_of([use]))
            self._is_sound[use] = not has_history or not (
                tensor is None or is_differentiated or measure(tensor).nonfinite
            )
        return not self._is_sound[use]

    def _writes_to_undo(self, calls: list[Call]) -> list[Call]:
        """All recorded writes to the memory of any tensor that these calls take from the program."""
        tensors = [use.value() for call in calls for use in call.uses if not self._has_maker(use)]
        latest = [self._tape.last_write_to(tensor) for tensor in tensors if tensor is not None]
        writes: dict[int, Call] = {}
        for call in latest:
            while call is not None and call.live and call.order not in writes:
                writes[call.order] = call
                call = next((use.write for use in call.uses if use.write), None)
        return list(writes.values()) if any(call.undo for call in writes.values()) else []

    def _keep_batch(self, calls: list[Call]) -> None:
        outer_calls = [call for call in calls if not call.is_outermost_function] or calls
        inputs = (use.value() for call in outer_calls for use in call.uses if not use.requires_grad)
        batch = list({id(each): each for each in inputs if each is not None and internals.is_ordinary(each)}.values())
        self._tracker.batch_size = next((each.shape[0] for each in batch if each.dim()), None)
        if sum(each.nbytes for each in batch) <= MOST_SAVED_BYTES:
            self._outcome.batch = [host_copy(each) for each in batch]

    # Running them

    def _run_calls(self, calls: list[Call]) -> None:
        request, tracker = self._request, self._tracker
        tracker.boundary, tracker.phase = sys._getframe(), request.phase
        tracker.backward_is_ahead = request.backward_is_ahead
        last_users = {use.value.call.order: call for call in calls for use in call.uses if use.value.call}
        for use in (*request.targets, *(use for call in calls for use in call.uses)):
            if use.value.call and isinstance(use.value.index, SideOutput):
                self._side_outputs.setdefault(use.value.call.order, []).append(use.value.index)
        needed_at_the_end = {call.order for call in sources_of(request.targets)}
        with ExitStack() as stack:
            if request.backward_is_ahead:
                # The program's own activations are still there, and a second set might not fit.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse_backward))
            for call in calls:
                self._run_call(call)
                for use in call.uses:
                    maker = use.value.call
                    if maker and last_users[maker.order] is call and maker.order not in needed_at_the_end:
                        self._results.pop(maker.order, None)
        self._look_for_sink([self._tensor_for(use, prefer_replayed=True) for use in request.targets], request.seeds)

    def _run_call(self, call: Call) -> None:
        function, snapshot = self._callable(call), call.snapshot
        copies = {}
        if snapshot:
            for (holder, name), value in snapshot.attributes:
                holder[name] = value
                if isinstance(value, Tensor) and call.root and (known := call.root.name_of_buffer((holder, name))):
                    self._tracker.name(value, "buffer", known)
            for tensor, content in snapshot.contents:
                self._fence.overwrite(tensor, content)
            if isinstance(function, Module) and function.training != snapshot.training:
                function.train(snapshot.training)
            copies = {call.uses[position]: copy for position, copy in snapshot.inputs.items()}
        self._tracker.outer_place, self._tracker.outer_stop = call.place, call.stop
        with ambient.modes_set_to(call.modes):
            args, kwargs = self._fill_in([call.args, call.kwargs], copies)
            with internals.unobserved():
                ambient.set_random_states([*(call.random or ()), *(snapshot.random if snapshot else ())])
            for (holder, name), use in call.borrowed or ():
                holder[name] = self._tensor_for(use)
            first_node, self._tracker.made = internals.next_sequence_number(), []
            result = function(*args, **kwargs)
        results: dict[int | SideOutput, Tensor] = dict(enumerate(tensors_in(result)))
        for wanted in self._side_outputs.get(call.order, ()):
            if (found := self._find_side_output(wanted, first_node)) is not None:
                results[wanted] = found
        self._results[call.order] = results

    def _find_side_output(self, wanted: SideOutput, first_node: int) -> Tensor | None:
        """Whatever kept it the first time keeps it now. Its place in the call may differ by a cached cast or two."""
        alive = (
            tensor for made in self._tracker.made if (tensor := made()) is not None and tensor.shape == wanted.shape
        )
        alike = (tensor for tensor in alive if tensor.grad_fn is not None and tensor.grad_fn.name() == wanted.node)
        number = first_node + wanted.nodes_before
        return min(alike, key=lambda tensor: abs(internals.number_of(tensor.grad_fn) - number), default=None)

    def _callable(self, call: Call) -> Callable[..., Any]:
        function = call.function or (call.root.module() if call.root else None)
        if function is None:
            raise Refusal(f"{call.name} no longer exists")
        return internals.wrapped_module(function) if isinstance(function, Module) else function

    def _fill_in(self, item: Any, copies: dict[Use, Tensor]) -> Any:
        if isinstance(item, Use):
            if item in copies and not self._was_remade(item):
                return copies[item].clone()
            return self._tensor_for(item)
        if isinstance(item, Opaque):
            if item.cache_length is not None:
                _rewind_cache(item.item, item.cache_length)
            filled = {key: self._tensor_for(use) for key, use in item.uses.items()}
            return with_tensors(item.item, lambda tensor: filled.get(id(tensor), tensor))
        if type(item) is dict:
            return {key: self._fill_in(each, copies) for key, each in item.items()}
        if type(item) in (list, tuple):
            return type(item)([self._fill_in(each, copies) for each in item])
        return item

    def _tensor_for(self, use: Use, prefer_replayed: bool = False) -> Tensor:
        original, maker = use.value(), use.value.call
        tensor = original
        if maker and self._was_remade(use):
            tensor = self._results[maker.order][use.value.index]
            # The program's own tensor is the surer one; the replayed one tells where its bad values came from.
            if not (prefer_replayed or maker.differentiable or use.requires_grad) and self._unchanged(use) is not None:
                assert original is not None
                with internals.dispatch_modes_suspended():
                    self._tracker.inherit(original, tensor)
                tensor = original
        elif tensor is None:
            raise Refusal("one of its inputs no longer exists")
        elif maker and maker.live and isinstance(use.value.index, SideOutput) and measure(tensor).nonfinite:
            raise Refusal(f"{maker.name} did not give out the bad value again, as when a hook has been removed")
        elif maker and not maker.live and not use.requires_grad and measure(tensor).nonfinite:
            self._note_lost_maker(maker)
        if use.requires_grad and not (
            isinstance(tensor, torch.nn.Parameter) or (tensor is not original and tensor.requires_grad)
        ):
            if id(use.value) not in self._leaves:
                self._leaves[id(use.value)] = tensor.detach().requires_grad_()
            return self._leaves[id(use.value)]
        return tensor

    def _note_lost_maker(self, maker: Call) -> None:
        site = self._sites.site(maker.place)
        if place := site.user or site.library:
            self._outcome.notes = [f"it came from {maker.name} on line {place.line}, which probe could not run again"]

    def _was_remade(self, use: Use) -> bool:
        maker = use.value.call
        return maker is not None and use.value.index in self._results.get(maker.order, ())

    def _has_maker(self, use: Use) -> bool:
        return use.value.call is not None and use.value.call.live

    def _unchanged(self, use: Use) -> Tensor | None:
        tensor = use.value()
        return tensor if tensor is not None and internals.version_of(tensor) == use.version else None

    # Finding the bad value

    def _look_for_sink(self, targets: list[Tensor], seeds: Sequence[Tensor | None] | None) -> None:
        request = self._request
        candidates: Sequence[Tensor | None] = targets
        if request.victims:
            candidates = request.victims()
        elif request.seeds is not None and seeds is not None:
            candidates = self._gradients(targets, seeds)
        with internals.dispatch_modes_suspended():
            sources = [
                source
                for each in candidates
                if each is not None and (source := self._tracker.source_of(each)) is not None
            ]
        # A NaN says more than an infinity, which may be a mask.
        self._outcome.sink = min(
            sources, key=lambda each: (not self._tracker.events[each].output.stats.nan, each), default=None
        )

    def _gradients(self, losses: list[Tensor], seeds: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        leaves, is_reentrant = _leaves_of(losses)
        self._tracker.modules.clear()
        self._is_differentiating = True
        try:
            with ambient.modes_set_to((False, False, (), ())):
                scaled = [
                    (torch.ones_like(loss) if seed is None else seed) / self._request.loss_scale
                    for loss, seed in zip(losses, seeds, strict=True)
                ]
                if not is_reentrant:
                    return torch.autograd.grad(losses, leaves, scaled, allow_unused=True, retain_graph=True)
                return self._accumulated_gradients(losses, scaled, leaves)
        finally:
            self._is_differentiating = False

    def _accumulated_gradients(
        self, losses: list[Tensor], seeds: list[Tensor], leaves: list[Tensor]
    ) -> list[Tensor | None]:
        """A reentrant checkpoint hides its parameters from `autograd.grad`, so this needs a real backward pass."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise Refusal("a backward pass through a reentrant checkpoint would wake the gradient reducer")
        known = [each for each in self._models.parameters() if each is not None]
        leaves = list(
            {id(each): each for each in (*leaves, *known, *parameters_of(self._models.optimizers()))}.values()
        )
        self._fence.preserve(leaves)
        for leaf in leaves:
            self._fence.on_exit(internals.take_post_accumulate_hooks(leaf))
            leaf.grad = None
        torch.autograd.backward(losses, seeds, retain_graph=True)
        return [leaf.grad for leaf in leaves]


def _leaves_of(losses: list[Tensor]) -> tuple[list[Tensor], bool]:
    pending: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    seen = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    leaves = [node.variable for node in seen if hasattr(node, "variable")]
    return leaves, any("Checkpoint" in type(node).__name__ for node in seen)


def _rewind_cache(cache: Any, length: int) -> None:
    if (added := int(cache.get_seq_length()) - length) > 0:
        try:
            cache.crop(-added)
        except Exception as error:
            raise Refusal("its key-value cache cannot be turned back") from error


def _refuse_backward(_: None) -> Tensor:
    raise Refusal("the code differentiates inside the forward pass")
