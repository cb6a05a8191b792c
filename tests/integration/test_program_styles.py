"""Programs with several models, with torch.func, or with no optimizer."""

import pytest

from probe_lsp.trace import layout
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Step

PER_SAMPLE = """
from torch.func import functional_call, grad, vmap
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def loss_of(weights, x, y):
    return (functional_call(model, weights, x).squeeze() - y.log()) ** 2{inside}
for step in range(8):
    x, y, kept = torch.randn(6, 4), torch.ones(6), torch.ones(6)
    {spoiled}[2] = -1.0 if step == 6 else 1.0
    weights = {{name: each.detach() for name, each in model.named_parameters()}}
    gradients = vmap(grad(loss_of), in_dims=(None, 0, 0))(weights, x, y)
    shares = kept.sqrt() / 6{outside}
    for name, each in model.named_parameters():
        each.grad = torch.einsum("b,b...->...", shares, gradients[name])
    optimizer.step()
"""


@pytest.mark.parametrize("deep", ["never", "always"])
@pytest.mark.parametrize(("spoiled", "inside", "outside"), [("y", "  # culprit", ""), ("kept", "", "  # culprit")])
def test_per_sample_gradients(spoiled, inside, outside, deep, scripts):
    run = scripts.watched(PER_SAMPLE.format(spoiled=spoiled, inside=inside, outside=outside), deep)
    run.assert_blames("update", 6, "went down to -1")


def test_a_transform_inside_a_loss_and_inside_compiled_code(scripts):
    source = """
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    def slopes(x):
        return torch.func.vmap(torch.func.grad(lambda point: model(point).sum()))(x)
    traced = torch.compile(slopes, backend="eager", fullgraph=True)
    for step in range(6):
        optimizer.zero_grad()
        (slopes(torch.randn(5, 2)) - traced(torch.randn(5, 2))).square().mean().backward()
        optimizer.step()
    """
    run = scripts.watched(source, "auto")
    assert [each for each in run.findings if each.rule.startswith("nonfinite")] == []
    assert (run.report.steps, run.report.gaps) == (6, [])
    assert run.scope["model"][0].weight.equal(scripts.plain(source).scope["model"][0].weight)


@pytest.mark.parametrize(
    ("call", "path"), [("critic", "critic.1"), ("both.critic", "critic.1"), ("[critic][0]", "Sequential_2.1")]
)
def test_a_second_model_with_the_same_paths_is_told_apart(call, path, scripts):
    source = f"""
    import types
    class Log(nn.Module):
        def forward(self, x):
            return x.log()  # culprit
    actor, critic = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), nn.Sequential(nn.Linear(2, 2), Log())
    both = types.SimpleNamespace(critic=critic)
    critic[0].bias.data.fill_(-9)
    with torch.no_grad():
        {call}(actor(torch.ones(1, 2)))
    """
    assert scripts.watched(source).assert_blames("forward", 1).module == path


@pytest.mark.parametrize("before", ["model(x)", "with torch.no_grad(): model(x)", "model.eval()(x); model.train()"])
def test_the_first_pass_after_inference_is_training_without_an_optimizer_too(before, scripts):
    source = f"""
    model, x = nn.Linear(3, 3), torch.randn(5, 3)
    for _ in range(3):
        {before}
    for step in range(4):
        model(x).sum().backward()
        for each in model.parameters():
            each.data -= 0.01 * each.grad
            each.grad = None
    """
    [process] = layout.processes(scripts.watched(source).directory)
    steps = [each for each in read_records(process) if isinstance(each, Step)]
    assert [each.number for each in steps if each.training] == [0, 1, 2, 3]
    assert len(steps) <= 3 + 4


@pytest.mark.parametrize(("inside", "line"), [(True, "h = model(x)"), (False, "loss = ")])
def test_without_a_replay_the_call_that_is_named_is_not_before_the_fault(inside, line, scripts):
    source = f"""
    model = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(8):
        x = torch.randn(5, 3) / (1.0 - (step == 6 and {inside}))
        h = model(x)
        loss = (h.square().mean() - 99 * (step == 6)).sqrt()
        loss.backward()
        optimizer.step()
    """
    [found] = scripts.watched(source, replay=False).findings
    assert found.location.text.startswith(f"    {line}")
    assert found.what.endswith("born in or before this call")


def test_a_growing_dividend_is_not_offered_as_the_cause_of_a_division_by_zero(scripts):
    source = """
    model = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for step in range(8):
        x = torch.full((5, 3), step + 1.0) / torch.full((5, 3), float(step != 7))  # culprit
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
    """
    found = scripts.watched(source, "always").assert_blames("forward", 7, "division by 0")
    assert not any("has been" in note for note in found.notes)


def test_a_layer_of_a_sequential_that_overflows_at_two_calls_is_one_finding(scripts):
    source = """
    model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))
    with torch.no_grad():
        for each in model.parameters():
            each.fill_(1e30)
        model(torch.ones(4, 2))  # culprit
        model(torch.ones(3, 2))
    """
    assert scripts.watched(source).assert_blames("forward", 0).count == 2


@pytest.mark.parametrize(("models", "steps"), [(2, 40), (100, 3)])
def test_a_later_model_gets_deep_steps_of_its_own_but_not_each_of_a_hundred(models, steps, scripts):
    source = f"""
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(8, 32), nn.Linear(32, 1)
        def forward(self, x):
            return self.last(torch.tanh(self.first(x)))
    for fold in range({models}):
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range({steps}):
            x = torch.randn(32, 8)
            optimizer.zero_grad()
            F.mse_loss(model(100 * x + 300 if {models} == 2 and fold else x), x[:, :1]).backward()
            optimizer.step()
    """
    run = scripts.watched(source, "auto")
    assert [each.rule for each in run.findings] == ["saturated-layer"] * (models == 2)
    assert 32 < run.report.deep_steps < 70
