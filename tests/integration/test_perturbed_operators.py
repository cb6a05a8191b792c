"""Every mode, forward and backward, on torch's own operator samples: no failure, no changed bit, no kernel blamed."""

import contextlib
import io
import itertools
import warnings

import pytest
import torch
from test_operator_sweep import UNINITIALISED, bits

import probe_lsp
from probe_lsp.analysis.run import Run
from probe_lsp.capture.nests import tensors_in, with_tensors

PARTS = 4
MOST_SAMPLES = 2


class Apply(torch.nn.Module):
    def __init__(self, op, sample, dtype):
        super().__init__()
        self.op, self.sample = op, sample
        self.weight = torch.nn.Parameter(torch.ones((), dtype=dtype))

    def forward(self):
        given = [self.sample.input, list(self.sample.args)]
        first, others = with_tensors(given, lambda each: each * self.weight if each.requires_grad else each)
        outputs = tensors_in(self.op(first, *others, **self.sample.kwargs))
        return [each for each in outputs if each.layout is torch.strided]


def train(op, dtype):
    torch.manual_seed(0)
    results = []
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=differentiable), MOST_SAMPLES):
        model = Apply(op, sample, dtype)
        optimizer = torch.optim.SGD(model.parameters(), 0)
        with contextlib.suppress(RuntimeError):
            outputs = model()
            sum((each.abs().float().nan_to_num(0, 0, 0).sum() for each in outputs), model.weight.float() * 1).backward()
            results += map(bits, [*outputs, model.weight.grad])
        optimizer.step()
    return [*results, bits(torch.get_rng_state())]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("part", range(PARTS))
def test_every_operator(part, dtype, tmp_path):
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    ops = [
        op for op in op_db[part::PARTS] if dtype in op.dtypes and not op.name.startswith((*UNINITIALISED, "jiterator"))
    ]
    wrong = []
    for op in ops:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            plain = train(op, dtype)
            with probe_lsp.watch(tmp_path, deep="never", perturb="all", perturb_backward=True) as run:
                is_same = train(op, dtype) == plain
            is_same = is_same or train(op, dtype) != plain
        report = Run(tmp_path / run).report()
        blamed = [
            each.what for each in report.findings if each.rule in ("precision-kernel", "precision-nondeterministic")
        ]
        if not is_same or blamed or report.gaps:
            wrong.append((op.full_name, is_same, blamed, report.gaps))
    assert wrong == []
