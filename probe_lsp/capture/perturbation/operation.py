"""One call of an ATen operator, and what must be known to make it a second time with other arguments."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probe_lsp.analysis import operators
from probe_lsp.capture import ambient
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import PLAIN_TYPES, is_inexact

# One rounding may change their result altogether, or they have several right results. The program's own is taken.
_DISCONTINUOUS = re.compile(
    r"(floor|ceil|round|trunc|fix|sg?i?gn|heaviside|nextafter|frexp|floor_divide|hardshrink|threshold|histc|histogram"
    r"|unique.*|mode|svd|eigh?|qr|geqrf|lu.*|ldl.*|.*fake_quant.*|eq|ne|lt|le|gt|ge|logical_.*)$"
)
# Their second argument decides which side of a kink each element is on.
_KINKED = re.compile(r"(threshold|hardtanh|leaky_relu|hardsigmoid|hardswish|hardshrink|softshrink)_backward$")
# There is no rounding in them, or their arguments are no values.
_INERT = re.compile(
    r"((new_)?(zeros|ones)(_like)?|zero|set|record_stream|unsafe_view|unsafe_split.*|local_scalar_dense|assert.*"
    r"|as_strided.*|amp_.*|is_.*|pin_memory|.*check_errors)$"
)
_RANDOM_LAYERS = re.compile(r"dropout|attention|rnn|lstm|gru")


class Traits(NamedTuple):
    name: str
    raw_name: str
    is_custom: bool
    writes: bool
    # Whether it computes values that another precision or input would change smoothly.
    is_smooth: bool
    only_moves: bool
    may_be_random: bool
    # Normalisations and fused layers also return what only their backward pass needs.
    has_helper_outputs: bool


@functools.cache
def traits_of(op: Any) -> Traits:
    namespace, raw_name = internals.operator_name(op)
    is_custom = namespace not in ("aten", "prims", "profiler")
    name = raw_name if is_custom else operators.canonical(raw_name)
    is_seeded = torch.Tag.nondeterministic_seeded in op.tags
    is_smooth = not (op.is_view or torch.Tag.inplace_view in op.tags or namespace == "profiler") and (
        is_custom
        or not (
            name in operators.UNINITIALISED
            or _INERT.match(name)
            or _DISCONTINUOUS.match(name)
            or (name == "div" and "mode" in op.__name__)
            or (is_seeded and not _RANDOM_LAYERS.search(name))
        )
    )
    return Traits(
        name + "_backward" * (name == "attention" and "backward" in raw_name),
        raw_name,
        is_custom,
        bool(internals.written_arguments(op, (), {})),
        is_smooth,
        not is_custom and operators.only_moves(raw_name),
        is_seeded or is_custom,
        not is_custom and "backward" not in raw_name and bool(re.search("norm|attention|rnn|lstm|gru|_loss", name)),
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie in its storage as they are. Some derivatives make zeros that have no memory at all."""
    if type(tensor) not in PLAIN_TYPES or not internals.is_ordinary(tensor) or tensor.is_conj() or tensor.is_meta:
        return False
    return bool(tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize or not tensor.numel())


def flattened(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [each for item in value for each in flattened(item)] if isinstance(value, list | tuple) else []


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_mapped(item, change) for item in value]
    return change(value) if isinstance(value, Tensor | torch.dtype) else value


class Operation:
    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs, self.traits = op, args, kwargs, traits_of(op)
        self.tensors = flattened([args, list(kwargs.values())])
        self.written = flattened(internals.written_arguments(op, args, kwargs)) if self.traits.writes else []
        self.floats = [each for each in self.tensors if is_inexact(each)]
        self.is_random = False
        self._random_states: ambient.RandomStates = []

    @property
    def can_be_repeated(self) -> bool:
        return self.traits.is_smooth and self.kwargs.get("generator") is None and all(map(is_plain, self.tensors))

    def writes_to(self, tensor: Tensor) -> bool:
        return any(tensor is each for each in self.written)

    def shares_memory_with(self, output: Tensor) -> bool:
        """Some operators return a view without declaring it."""
        if internals.is_wrapper_subclass(output) or not internals.has_storage(output):
            return any(each is output for each in self.tensors)
        storage = output.untyped_storage()
        return any(internals.has_storage(each) and each.untyped_storage() is storage for each in self.tensors)

    def outputs(self, result: Any) -> list[Tensor]:
        """What it returned, and then what else it wrote to."""
        returned = flattened(result)
        return returned + [each for each in self.written if not any(each is other for other in returned)]

    def main_outputs(self, result: Any) -> list[Tensor]:
        return self.outputs(result)[: 1 if self.traits.has_helper_outputs else None]

    def run(self, invoke: Callable[[Operation], Any] | None = None) -> Any:
        """The program's own call."""
        if self.traits.may_be_random:
            self._random_states = self._current_random_states()
        result = invoke(self) if invoke else self.op(*self.args, **self.kwargs)
        self.is_random = any(ambient.has_advanced(*pair) for pair in self._random_states)
        return result

    def again(self) -> list[Tensor] | None:
        """The outputs of a call on the side, with the random numbers of the first. None if the kernel refuses it."""
        states = self._current_random_states() if self.traits.may_be_random else []
        ambient.set_random_states(self._random_states)
        try:
            return self.outputs(self.op(*self.args, **self.kwargs))
        except Exception:
            return None
        finally:
            ambient.set_random_states(states)

    def changed(
        self, tensors: Callable[[Tensor], Tensor], dtypes: Callable[[torch.dtype], torch.dtype] | None = None
    ) -> Operation:
        """The same call with other arguments. It never writes to a tensor of this one's."""
        others: dict[int, Tensor] = {}

        def change(item: Tensor | torch.dtype) -> Tensor | torch.dtype:
            if isinstance(item, torch.dtype):
                return dtypes(item) if dtypes else item
            if id(item) not in others:
                other = tensors(item)
                others[id(item)] = other.clone() if other is item and self.writes_to(item) else other
            return others[id(item)]

        kwargs = {key: _mapped(each, change) for key, each in self.kwargs.items()}
        args, name = _mapped(self.args, change), self.traits.name
        if name == "binary_cross_entropy":
            # On a GPU, a value outside this range would end the process.
            args[:2] = [each.clamp(0, 1) for each in args[:2]]
        elif _KINKED.match(name):
            args[1] = self.args[1].to(args[1])
        twin = Operation(self.op, tuple(args), kwargs)
        twin.repeat_randomness_of(self)
        return twin

    def repeat_randomness_of(self, other: Operation) -> None:
        self._random_states = other._random_states

    def copied(self) -> Operation:
        return self.changed(lambda tensor: tensor)

    def widened(self, tensors: Callable[[Tensor], Tensor], dtypes: Callable[[torch.dtype], torch.dtype]) -> Operation:
        """As `changed` for floating-point tensors, and also where the call does not spell its dtype out."""
        default = dtypes(torch.get_default_dtype())
        # Integers that are divided, or meet a Python float, become the default dtype first.
        promotes = not self.floats and torch.Tag.pointwise in self.op.tags

        def widen(tensor: Tensor) -> Tensor:
            if is_inexact(tensor):
                # Contiguous, so that a kernel that misreads strides shows too.
                return tensors(tensor).contiguous() if self.traits.is_custom else tensors(tensor)
            return tensor.to(default) if promotes and tensor.dtype is not torch.bool else tensor

        twin = self.changed(widen, dtypes)
        if not self.tensors and self.kwargs.get("dtype") is None:
            twin.kwargs["dtype"] = default
        if self.traits.raw_name in ("_softmax", "_log_softmax"):
            twin.args = (*twin.args[:2], False)
        return twin

    def on_cpu(self) -> Operation:
        """With half types raised to float32, in which the CPU's kernels are at home."""

        def raised(dtype: torch.dtype) -> torch.dtype:
            return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype

        moved = self.changed(lambda tensor: tensor.cpu())
        if "device" in moved.kwargs:
            moved.kwargs["device"] = torch.device("cpu")
        return moved.widened(lambda tensor: tensor.to(raised(tensor.dtype)), raised)

    def _current_random_states(self) -> ambient.RandomStates:
        hosts = ambient.random_states(ambient.HOST_GENERATORS) if self.traits.is_custom else []
        return ambient.torch_random_states() + hosts
