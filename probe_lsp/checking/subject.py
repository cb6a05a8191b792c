"""A kernel and its reference, with what their signatures say about how to call them."""

import enum
import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from probe_lsp.errors import OptionError

Function = Callable[..., Any]
_LEFT_OUT = Parameter.empty
_BY_NAME: dict[str, list[Any]] = {
    "dim": [-1, 0, 1, -2],
    "axis": [-1, 0, 1, -2],
    "eps": [1e-5, 1e-2],
    "epsilon": [1e-5, 1e-2],
    "reduction": ["mean", "sum", "none"],
    "approximate": ["none", "tanh"],
}
_BY_TYPE: dict[str, list[Any]] = {"bool": [False, True], "int": [2, 1, 3], "float": [0.5, 0.125, 2.0]}
_NUMBER_NAMES = re.compile(r"alpha|temperature|tau|lr|p|\w*slope|\w*cap|threshold|\w+_scale")
_FLAG_NAMES = re.compile(r"(is|use|has)_\w+|causal|keepdim|training")
_OPTIONAL_TENSOR_NAMES = re.compile(r"w|b|weight|bias|gamma|beta|residual|\w*mask")
# How a kernel does its work, which is not the reference's to say.
_NEVER_VARIED = re.compile(r"out|inplace|ignore_index|_\w*")


class Subject:
    def __init__(self, kernel: Any, reference: Any, tensors: Sequence[str], options: Mapping[str, Sequence[Any]]):
        """`tensors` and `options` are those that the user has named, if any."""
        self._kernel, self._reference = _Callee(kernel), _Callee(reference)
        self.kernel = self._kernel.function
        ours, theirs = self._kernel.parameters, self._reference.parameters
        parameters = theirs or ours or _published(reference) or _published(kernel)
        if not parameters and not tensors:
            raise OptionError("neither function has a signature that names its arguments: give them with --input")
        if unknown := [name for name in (*tensors, *options) if name not in parameters and name not in ours]:
            if theirs or ours:
                raise OptionError(f"there is no argument {unknown[0]!r}: the reference takes {', '.join(parameters)}")
            parameters = {name: Parameter(name, Parameter.POSITIONAL_ONLY) for name in tensors}
        self._positional = [name for name, each in parameters.items() if _is_positional(each)]
        self.tensors: list[str] = []
        self.optional_tensors: list[str] = []
        # Only their names say that they are numbers, and an `alpha` may as well be a tensor.
        self.numbers_by_name: list[str] = []
        choices = {name: list(values) for name, values in options.items()}
        for name, parameter in parameters.items():
            is_required = parameter.default is Parameter.empty
            if name in choices or not (is_required or name in ours or not ours):
                continue
            if name not in tensors and (found := _choices(parameter)) is not None:
                choices[name] = found
                if is_required and parameter.annotation is Parameter.empty and _NUMBER_NAMES.fullmatch(name):
                    self.numbers_by_name.append(name)
            elif is_required or name in tensors:
                self.tensors.append(name)
            elif not tensors:
                self.optional_tensors.append(name)
        if not self.tensors:
            raise OptionError("the functions seem to take no tensor: name those that they take with --input")
        if missing := [name for name in self.tensors if tensors and name not in tensors]:
            raise OptionError(f"give {missing[0]} too, with --input or --option")
        if missing := [name for name, values in choices.items() if not values]:
            raise OptionError(f"give the values to try for {missing[0]}, as in --option {missing[0]}=1,2")
        # By their spelling, which is how a case holds them. The empty one leaves the option out.
        self.options = {
            name: {"" if each is _LEFT_OUT else repr(each): each for each in values} for name, values in choices.items()
        }
        ignored = parameters.get("ignore_index")
        self.ignored_index = ignored.default if ignored and type(ignored.default) is int else None

    @property
    def plain_options(self) -> tuple[tuple[str, str], ...]:
        return tuple((name, next(iter(choices))) for name, choices in self.options.items())

    def bound(self, names: Sequence[str], options: Sequence[tuple[str, str]]) -> list[Callable[[list[Tensor]], Any]]:
        """The kernel and the reference, as functions of the tensors with these names."""
        chosen = {name: self.options[name][spelling] for name, spelling in options if spelling}

        def bind(callee: _Callee) -> Callable[[list[Tensor]], Any]:
            return lambda tensors: callee.call(chosen | dict(zip(names, tensors, strict=True)), self._positional)

        return [bind(self._kernel), bind(self._reference)]


class _Callee:
    def __init__(self, given: Any) -> None:
        owner = getattr(given, "__self__", given)
        is_autograd = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
        self.function: Function = owner.apply if is_autograd else given
        if not callable(self.function):
            raise OptionError(f"{given!r} is not a function")
        self.parameters = _parameters(owner.forward if is_autograd or isinstance(given, torch.nn.Module) else given)
        if is_autograd and owner.setup_context is torch.autograd.Function.setup_context:
            self.parameters = dict(list(self.parameters.items())[1:])
        self._takes_keywords = not is_autograd

    def call(self, values: dict[str, Any], positional: list[str]) -> Any:
        args = [values.pop(name) for name in positional]
        if self.parameters:
            values = {name: value for name, value in values.items() if name in self.parameters}
        if not self._takes_keywords:
            args += [values.pop(name, each.default) for name, each in list(self.parameters.items())[len(args) :]]
        return self.function(*args, **values)


CALL_CODE = _Callee.call.__code__


def _parameters(function: Any) -> dict[str, Parameter]:
    try:
        signature = inspect.signature(function)
    except ValueError, TypeError:
        return {}
    # An annotation may name something that is imported only for type checkers.
    with suppress(Exception):
        signature = inspect.signature(function, eval_str=True)
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return {name: each for name, each in signature.parameters.items() if each.kind not in variadic}


def _published(function: Any) -> dict[str, Parameter]:
    """torch keeps stand-ins for its built-in functions, whose required arguments can be trusted."""
    stand_in = torch.overrides.get_testing_overrides().get(function)
    return {name: each for name, each in _parameters(stand_in).items() if _is_positional(each)}


def _is_positional(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty and parameter.kind is not Parameter.KEYWORD_ONLY


def _choices(parameter: Parameter) -> list[Any] | None:
    """The values to try, the plainest first. None for a tensor."""
    name, default, annotation = parameter.name, parameter.default, parameter.annotation
    words = set() if annotation is Parameter.empty else set(re.findall(r"\w+", str(annotation)))
    kind = next((each for each in _BY_TYPE if each in words), None)
    first = [] if default is Parameter.empty else [_LEFT_OUT]
    if first and _NEVER_VARIED.fullmatch(name):
        return first
    if "Tensor" in words and (not first or default is None):
        return None
    if typing.get_origin(annotation) is typing.Literal:
        return [*first, *typing.get_args(annotation)]
    if isinstance(kinds := type(default) if first else annotation, enum.EnumType):
        return [*first, *kinds.__members__.values()]
    if name in _BY_NAME:
        return [*first, *_BY_NAME[name]]
    if first and default is not None:
        return [*first, *_near(default)]
    if not kind and (_NUMBER_NAMES.fullmatch(name) or (first and name == "scale")):
        kind = "float"
    if kind := kind or (_FLAG_NAMES.fullmatch(name) and "bool"):
        return [*first, *_BY_TYPE[kind]]
    if first:
        return None if _OPTIONAL_TENSOR_NAMES.fullmatch(name) else first
    return [] if words else None


def _near(default: Any) -> list[Any]:
    """Other values that keep a rate or a probability within 0 to 1, and anything else on its side of 0."""
    match default:
        case bool():
            return [not default]
        case int():
            return [default + 1, 2 * default] if default >= 0 else []
        case float() if 0 <= default < 1:
            return [default / 2 or 0.1, (default + 1) / 2]
        case float():
            return [default / 2, 3 * default]
    return []
