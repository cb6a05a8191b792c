"""What a torch function does, as far as its name tells."""

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from probe_lsp.analysis import operators
from probe_lsp.capture.nests import tensors_in


class Role(Enum):
    COMPUTES = auto()
    WRITES = auto()
    # Changes a tensor's shape or storage in place.
    RESHAPES = auto()
    # Sets whether a tensor requires a gradient.
    MARKS = auto()
    # `parameter.data = tensor` and `parameter.grad = tensor`.
    BINDS = auto()
    # Hands a tensor's value to Python.
    READS = auto()
    # Makes a tensor from data that is not torch's.
    IMPORTS = auto()
    # Neither makes nor changes values, and never warns in the caller's name.
    INERT = auto()
    # Neither makes nor changes values, but may warn.
    PASSES = auto()


class Traits(NamedTuple):
    name: str
    role: Role
    is_random: bool
    only_moves: bool
    only_rearranges: bool
    is_loss: bool
    function: Callable[..., Any]


_NAMES = {
    Role.INERT: """shape size dim ndim numel dtype device requires_grad is_cuda is_cpu is_sparse is_meta layout stride
        __len__ __hash__ is_leaf grad_fn is_floating_point is_complex is_contiguous is_nested data_ptr _version backward
        _set_grad_enabled element_size _base untyped_storage""",
    Role.PASSES: """share_memory_ register_hook retain_grad record_stream numpy __array__ __deepcopy__
        __reduce_ex__ __setstate__ _coalesced_ _record_function_enter_new _record_function_exit""",
    Role.RESHAPES: """detach_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_ resize_as_ set_ as_strided_
        rename_""",
    Role.MARKS: "requires_grad_",
    Role.READS: "item tolist __float__ __format__ __repr__ __bool__",
    Role.IMPORTS: "tensor as_tensor asarray new_tensor frombuffer from_file",
    Role.WRITES: """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__
        __iand__ __ior__ __ixor__ __ilshift__ __irshift__""",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_SETTERS = {"data": Role.BINDS, "grad": Role.BINDS, "requires_grad": Role.MARKS}
_RANDOM = re.compile(
    r"rand|dropout|normal_?$|bernoulli|nomial|poisson$|uniform|exponential|gumbel|rrelu|geometric|cauchy|_gamma"
    r"|dirichlet|attention|fractional|lstm|gru|rnn|orthogonal|lowrank|lobpcg"
)
known: dict[Callable[..., Any], Traits] = {}


def learn(function: Callable[..., Any]) -> Traits:
    name = accessor = getattr(function, "__name__", type(function).__name__).partition(".")[0]
    if accessor in ("__get__", "__set__", "__delete__"):
        attribute = function.__self__  # type: ignore[attr-defined]
        name = getattr(attribute, "__name__", None) or getattr(attribute.fget, "__name__", "attribute")
    if accessor in ("__set__", "__delete__"):
        role = _SETTERS.get(name, Role.PASSES) if accessor == "__set__" else Role.PASSES
    elif accessor == "__get__" and name in ("grad", "_grad"):
        role = Role.PASSES
    else:
        role = _ROLES.get(name, Role.WRITES if name.endswith("_") and not name.endswith("__") else Role.COMPUTES)
    is_loss = name.endswith(("_loss", "cross_entropy", "with_logits", "kl_div"))
    known[function] = Traits(
        name,
        role,
        bool(_RANDOM.search(name)),
        operators.only_moves(name),
        operators.only_rearranges(name),
        is_loss,
        function,
    )
    return known[function]


def written_tensors(traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if kwargs and kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    if traits.role is Role.WRITES or (kwargs and kwargs.get("inplace") is True):
        return tensors_in(args[0] if args else next(iter(kwargs.values()), None))
    return []
