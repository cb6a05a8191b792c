"""Replacing attributes of torch, and putting them back."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from probe_lsp.capture.camouflage import hide_frames

# Takes the original function, then its arguments.
Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_ABSENT = sentinel("_ABSENT")


def intercept(original: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    """A stand-in for `original` that torch.compile sees straight through, and that no traceback shows."""

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        try:
            return handler(original, args, kwargs)
        except BaseException as error:
            hide_frames(error)
            raise

    return intercepted


class Patches(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.handles: list[RemovableHandle] = []

    def remove_handles(self) -> None:
        while self.handles:
            self.handles.pop().remove()

    def replace(self, owner: object, name: str, new: object) -> None:
        self.callback(_put_back, owner, name, new, vars(owner).get(name, _ABSENT))
        setattr(owner, name, new)

    def intercept(self, owner: object, name: str, handler: Handler) -> None:
        self.replace(owner, name, intercept(getattr(owner, name), handler))


def _put_back(owner: object, name: str, ours: object, original: object) -> None:
    # A patch that someone has since wrapped must stay; it only passes calls on from now.
    if vars(owner).get(name) is ours:
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
