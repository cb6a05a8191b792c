"""msprobe, on a torch that is newer than it knows."""

import torch


def precision_debugger(*arguments, **keywords):
    # msprobe wraps this function of TorchScript's, which torch 2.16 no longer has. No workload calls it.
    vars(torch.jit).setdefault("script", lambda function, *_, **__: function)
    from msprobe.pytorch import PrecisionDebugger

    return PrecisionDebugger(*arguments, **keywords)
