"""Families of operators, by a name that is the same for ATen's spelling and Python's."""

import functools
import re

_SYNONYMS = {
    "truediv": "div",
    "itruediv": "div",
    "true_divide": "div",
    "divide": "div",
    "rtruediv": "reciprocal",
    "rdiv": "reciprocal",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "ipow": "pow",
    "rpow": "pow",
    "iadd": "add",
    "radd": "add",
    "isub": "sub",
    "rsub": "sub",
    "imul": "mul",
    "rmul": "mul",
    "mm": "matmul",
    "bmm": "matmul",
    "mv": "matmul",
    "baddbmm": "matmul",
    "addmm": "linear",
    "to_copy": "to",
    "half": "to",
    "type_as": "to",
    "safe_softmax": "softmax",
    "nll_loss2d": "nll_loss",
    "vector_norm": "norm",
    "arccos": "acos",
    "arcsin": "asin",
    "arctanh": "atanh",
    "arccosh": "acosh",
    "cholesky_ex": "cholesky",
    "inv_ex": "inv",
    "solve_ex": "solve",
    "euclidean_dist": "cdist",
}
_DECORATION = re.compile(r"^(foreach_|native_|cudnn_|linalg_|special_|fused_)|(_forward|_legit.*|_with_update)$")


@functools.lru_cache(4096)
def canonical(op: str) -> str:
    name = _DECORATION.sub("", op.strip("_"))
    return "attention" if "attention" in name else _SYNONYMS.get(name, name)


def family(names: str) -> frozenset[str]:
    return frozenset(names.split())


SOFTMAXES = family("softmax log_softmax softmin masked_softmax attention")
RECURRENT = family("rnn_tanh rnn_relu lstm gru")
LOGARITHMS = family("log log2 log10")
UNINITIALISED = family("empty empty_like empty_strided new_empty new_empty_strided empty_permuted resize Tensor new")
FACTORIES = family("full full_like new_full scalar_tensor tensor as_tensor new_tensor lift_fresh asarray from_numpy")
# Their output has the same values as their first argument, in whatever order.
_REARRANGEMENTS = family(
    """view reshape view_as reshape_as flatten unflatten squeeze unsqueeze transpose permute movedim swapaxes t T mT
    contiguous clone flip roll"""
)
# These only move, select or convert values.
_MOVES = family(
    """alias as_strided cat chunk clone contiguous copy cpu cuda data detach double expand expand_as flatten flip float
    gather getitem index index_put index_select lift_fresh movedim narrow pad constant_pad_nd permute pin_memory repeat
    reshape reshape_alias roll select setitem slice split split_with_sizes squeeze stack t T mT to transpose unbind
    unflatten unfold unsafe_split unsafe_view unsqueeze view view_as"""
)


def only_moves(op: str) -> bool:
    return canonical(op) in _MOVES or only_rearranges(op)


def only_rearranges(op: str) -> bool:
    return canonical(op) in _REARRANGEMENTS


def is_smooth(op: str) -> bool:
    """Whether an operator's derivative is finite wherever its inputs are."""
    return only_moves(op) or canonical(op) in ("add", "sub", "mul", "neg", "sum", "mean", "linear", "matmul", "where")
