"""torch.compile keeps working, compiles no more often, and its faults get their line."""

import textwrap

import pytest
import torch

MODEL = """
from torch._dynamo.testing import CompileCounterWithBackend
counter = CompileCounterWithBackend("{backend}")
class Gate(nn.Module):
    def forward(self, h, shift):
        return torch.log(h.abs() + shift)  # culprit
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gate = nn.Linear(3, 3), Gate()
    def forward(self, x, shift):
        return self.gate(self.layer(x), shift).square().mean()
model = Net()
optimizer = torch.optim.AdamW(model.parameters())
def train(x, shift, forward=model):
    optimizer.zero_grad()
    loss = forward(x, shift)
    loss.backward()
    optimizer.step()
    return loss
"""
LOOP = """
compiles = []
torch._dynamo.utils.counters.clear()
for number in range(24):
    print(step(torch.randn(4, 3), torch.tensor(-99.0 if number == {bad} else 1.0)).item())
    compiles.append((counter.frame_count, torch._dynamo.utils.counters["frames"]["total"]))
"""
STYLES = {
    "module": "compiled = torch.compile(model, backend=counter)\nstep = lambda *batch: train(*batch, compiled)",
    "fullgraph": "compiled = torch.compile(model, backend=counter, fullgraph=True)\nstep = lambda *batch: train(*batch, compiled)",
    "inner module, in place": "model.gate.compile(backend=counter, fullgraph=True)\nstep = train",
    "function": """
        @torch.compile(backend=counter, fullgraph=True)
        def forward(x, shift):
            return model(x, shift) * 2
        step = lambda *batch: train(*batch, forward)
    """,
    "custom function": """
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)
            backward = staticmethod(lambda context, gradient: gradient * 2)
        alias = Double.apply
        forward = torch.compile(lambda *batch: alias(Double.apply(model(*batch))), backend=counter, fullgraph=True)
        step = lambda *batch: train(*batch, forward)
    """,
    "whole step": "step = torch.compile(train, backend=counter)",
    "optimizer": "optimizer.step = torch.compile(optimizer.step, backend=counter)\nstep = train",
}


def source(style, bad=None, backend="aot_eager"):
    torch.compiler.reset()
    return MODEL.format(backend=backend) + textwrap.dedent(STYLES[style]) + LOOP.format(bad=bad)


@pytest.mark.parametrize("deep", ["never", "auto"])
@pytest.mark.parametrize("style", STYLES)
def test_a_healthy_run_is_the_same_and_compiles_as_often(style, deep, anywhere):
    run = anywhere.watched(source(style), deep)
    plain = anywhere.plain(source(style))

    run.assert_quiet()
    assert (run.stdout, run.report.steps) == (plain.stdout, 24)
    (graphs, frames), (plain_graphs, plain_frames) = run.scope["compiles"][-1], plain.scope["compiles"][-1]
    assert graphs == plain_graphs
    assert frames <= plain_frames
    assert run.scope["compiles"][-1] == run.scope["compiles"][2] > (0, 0)


@pytest.mark.parametrize("style", STYLES)
def test_a_fault_in_compiled_code(style, anywhere):
    run = anywhere.watched(source(style, bad=20), "auto")
    assert run.assert_blames("forward", 20).module.endswith("gate")
    assert run.scope["compiles"][-1] == run.scope["compiles"][2]


def test_an_alias_of_apply_still_compiles_once_probe_has_stopped(scripts):
    alias = scripts.watched(source("custom function").partition("compiles = []")[0]).scope["alias"]
    assert torch.compile(lambda x: alias(x), backend="aot_eager", fullgraph=True)(torch.ones(1)).item() == 2


def test_inductor_under_probe_run(scripts, shell):
    result = shell("probe", "run", scripts.write(source("fullgraph", bad=20, backend="inductor")))
    assert "error[nonfinite-forward] train.py:7:16  step 20, gate\n" in result.stderr
    assert "not watched" not in result.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("deep", ["never", "always"])
def test_cuda_graphs_pass_through_and_are_named_as_a_gap(deep, scripts):
    source = """
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    x = torch.randn(4, 8, device="cuda")
    def step():
        optimizer.zero_grad()
        (model(x.mul_(0.9) + torch.randn_like(x)) * 2).sum().backward()
        optimizer.step()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for _ in range(3):
        graph.replay()
    print(model[0].weight.tolist())
    """
    run = scripts.watched(source, deep)
    assert (run.findings, run.report.gaps) == ([], ["work inside a CUDA graph"])
    assert run.stdout == scripts.plain(source).stdout
