"""`probe check` passes torch's own operator samples, on their data and on data drawn to match it."""

import itertools
import random
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from probe_lsp.analysis.recorded_calls import RecordedCall
from probe_lsp.checking.bench import confirmed
from probe_lsp.checking.judge import judge
from probe_lsp.checking.recorded import Program, Unrunnable
from probe_lsp.checking.runs import _drawn
from probe_lsp.numerics.exhibits import Describer, Indescribable, MadeCall
from probe_lsp.numerics.statistics import measure
from probe_lsp.trace.calls import Made, Signature
from probe_lsp.trace.records import Operand

SAMPLES_OF_EACH = 8
WRONG_IN_HALF = {"matrix_exp", "nn.functional.soft_margin_loss", "logcumsumexp", "linalg.vector_norm"}
CPU = torch.device("cpu")


class LastCall(TorchFunctionMode):
    seen = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        describer = Describer()
        with suppress(Indescribable):
            call = describer.add(MadeCall(function, args, kwargs or {}))
            signature = Signature(0, function.__name__, call, describer.inputs())
            self.seen = signature, [each.detach().clone() for each in describer.tensors]
        return function(*args, **(kwargs or {}))


def calls_of(op, dtype):
    torch.manual_seed(0)
    random.seed(0)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = []
    with suppress(Exception):
        samples += itertools.islice(op.sample_inputs_func(op, "cpu", dtype, differentiable), 60)
    for sample in random.sample(samples, min(SAMPLES_OF_EACH, len(samples))):
        with suppress(Exception), LastCall() as last:
            op(sample.input, *sample.args, **sample.kwargs)
        if last.seen and any(each.is_floating_point() for each in last.seen[1]):
            yield last.seen


def verdicts_on(signature, data):
    inputs = signature.inputs
    operands = [Operand(each.dtype, each.shape, measure(tensor)) for each, tensor in zip(inputs, data, strict=True)]
    recorded = RecordedCall(signature, None, "", operands, None)

    def on_drawn(seed):
        return judge(program.trial(inputs, _drawn(recorded, inputs, np.random.default_rng(seed)), CPU, seed))

    with suppress(Unrunnable):
        program = Program([signature.call], Made(0))
        if program.fits(inputs):
            return [judge(program.trial(inputs, data, CPU, 0)), confirmed(on_drawn)]
    return []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_only_kernels_that_are_wrong_are_flagged(dtype):
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    verdicts = [
        (op.full_name, verdict)
        for op in op_db
        if dtype in op.dtypes
        for call in calls_of(op, dtype)
        for verdict in verdicts_on(*call)
    ]

    known = WRONG_IN_HALF if dtype.itemsize == 2 else ()
    assert [(name, each.what) for name, each in verdicts if each.is_failure and name not in known] == []
    assert sum(each.outcome == "passed" for _, each in verdicts) > 3000
