"""msprobe's way to make two runs start alike."""

import functools
import os
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from probe_lsp.capture.recorder import say
from probe_lsp.errors import OptionError

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """`mode` asks for deterministic algorithms, and `rm_dropout` switches dropout off for the rest of the process."""
    if type(seed) is not int or not 0 <= seed < 1 << 32:
        raise OptionError(f"seed must be a whole number from 0 to {(1 << 32) - 1}, not {seed!r}")
    os.environ["PYTHONHASHSEED"] = str(seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    if mode:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    for name in _DROPOUTS if rm_dropout else ():
        setattr(torch.nn.functional, name, _without_dropping(getattr(torch.nn.functional, name)))
    if is_enhanced:
        say("probe: seed_all's is_enhanced has no effect: repeated random calls go on giving new values")


def _without_dropping(dropout: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(dropout)
    def keep_all(input: torch.Tensor, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
        return dropout(input, 0.0, *args, **kwargs)

    return keep_all
