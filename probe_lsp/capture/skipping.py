"""`--on-fault skip`: keeping one bad pass away from the model."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from probe_lsp.capture.baseline import Baseline
from probe_lsp.capture.checks import Check, ForwardCheck
from probe_lsp.capture.models import parameters_of
from probe_lsp.capture.recorder import rank_and_world_size
from probe_lsp.numerics.norms import Norms, nonfinite_positions


def defuse(check: Check, returned: dict[int, Tensor | None] | None, baseline: Baseline) -> None:
    """Undo what the pass did to the buffers, and zero its gradients, for an update that probe cannot drop."""
    if not isinstance(check, ForwardCheck):
        return
    with torch.no_grad():
        for buffer, content in reversed(check.earlier_buffers):
            buffer.copy_(content)
        check.earlier_buffers = []
        baseline.blamed_buffers.clear()
        # A scaler must see the bad gradients to lower its scale, and other ranks may have found nothing wrong.
        if not check.is_scaled and rank_and_world_size()[1] == 1:
            stored = [each.grad for each in check.parameters if each is not None]
            for gradient in stored if returned is None else returned.values():
                if gradient is not None:
                    gradient.zero_()


def every_rank_agrees(optimizer: Optimizer) -> bool:
    """Ranks share their gradients but not their losses, so only the gradients can decide for all without a word."""
    if rank_and_world_size()[1] == 1:
        return True
    return bool(nonfinite_positions(Norms([each.grad for each in parameters_of([optimizer])]).read()))
