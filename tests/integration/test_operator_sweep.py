"""torch's own operator samples give the same bits with and without probe, forward and backward."""

import contextlib
import io
import itertools
import random
import warnings

import pytest
import torch

import probe_lsp
from probe_lsp.analysis.run import Run
from probe_lsp.capture.nests import tensors_in

PARTS = 2
# Their results are whatever the memory held.
UNINITIALISED = ("empty", "new_empty", "resize")


class Apply(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, op, sample):
        return op(sample.input, *sample.args, **sample.kwargs)


def bits(tensor):
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return tensor.dtype, tensor.shape, tensor.stride(), flat.view(torch.uint8).numpy().tobytes()


def outcomes(op, dtype, most_samples):
    """For each sample, outside a module and inside one: the bits of the outputs and gradients, or the error."""
    module, results = Apply(), []
    optimizer = torch.optim.SGD(module.parameters(), 0)
    for call in (module.forward, module):
        torch.manual_seed(0)
        random.seed(0)
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        # `op.sample_inputs` inspects the whole stack, which takes far longer than the test.
        for sample in itertools.islice(op.sample_inputs_func(op, "cpu", dtype, differentiable), most_samples):
            try:
                outputs = tensors_in(call(op, sample))
                results.append([bits(each) for each in outputs])
                losses = [each for each in outputs if each.requires_grad and each.layout is torch.strided]
                inputs = [
                    each for each in tensors_in([sample.input, sample.args]) if each.requires_grad and each.is_leaf
                ]
                if losses:
                    torch.autograd.backward(losses, [torch.randn_like(each) for each in losses])
                    results.append([bits(each.grad) for each in inputs if each.grad is not None])
                optimizer.step()
            except Exception as error:
                results.append(repr(error))
        results.append(bits(torch.get_rng_state()))
    return results


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(
    ("dtype", "most_samples"),
    [
        (torch.float32, 2),
        *(pytest.param(each, None, marks=pytest.mark.slow) for each in (torch.float32, torch.bfloat16)),
    ],
)
def test_every_operator(part, dtype, most_samples, tmp_path):
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    ops = [op for op in op_db[part::PARTS] if dtype in op.dtypes and not op.name.startswith(UNINITIALISED)]
    with warnings.catch_warnings(action="ignore"):
        plain = {op.full_name: outcomes(op, dtype, most_samples) for op in ops}
        for deep in ("never", "always"):
            with contextlib.redirect_stderr(io.StringIO()), probe_lsp.watch(tmp_path, deep=deep) as run:
                changed = [op for op in ops if outcomes(op, dtype, most_samples) != plain[op.full_name]]
            # An operator may also differ from itself, where it reads memory that it did not write.
            changed = [op.full_name for op in changed if outcomes(op, dtype, most_samples) == plain[op.full_name]]
            report = Run(tmp_path / run).report()
            assert (deep, changed, report.gaps) == (deep, [], [])
            assert (report.deep_steps > len(ops)) == (deep == "always")
    print(f"{len(ops)} operators, {sum(map(len, plain.values()))} results")
