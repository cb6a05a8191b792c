"""Long loops of small calls without a gradient, as in rollouts, sampling and averages of weights."""

import pytest

from probe_lsp.analysis.run import Run
from probe_lsp.trace import layout

REPLAY_BUFFER = """
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(6):
    batch = np.random.rand(8, 5).astype(np.float32)
    batch[5, 4] = np.nan if step == 4 else 0
    state, reward = {load}(batch).split([4, 1], 1)
    with torch.no_grad():
        target = reward.flatten() + 0.9 * model(state).flatten()  # culprit
    optimizer.zero_grad()
    F.mse_loss(model(state).flatten(), target).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("load", ["torch.from_numpy", "torch.Tensor"])
def test_a_nan_from_a_replay_buffer_is_shown_where_it_is_first_computed_with(load, scripts):
    assert scripts.watched(REPLAY_BUFFER.format(load=load)).assert_blames("input", 4).rows == [5]


# Far more calls than the tape keeps come before the fault, which is in turn 180 of the second rollout.
ROLLOUT = """
model = nn.Linear(3, 3)
optimizer = torch.optim.Adam(model.parameters())
for step in range(2):
    states, x = torch.zeros(200, 3), torch.ones(1, 3)
    with {mode}:
        for turn in range(200):
            bad = (step, turn) == (1, 180)
            x = torch.distributions.Normal(model(x).tanh(), 0.1).sample()
            {line}
            states[turn] = x
    optimizer.zero_grad()
    model(states.clone()).square().mean().backward()
    optimizer.step()
"""
LINES = {
    "computed": "x = x / torch.tensor(1.0 - bad)  # culprit",
    "in place": "x /= 1.0 - bad  # culprit",
    "from random numbers": "x = (torch.rand(1, 3) - 0.999 * bad).log()  # culprit",
    "from a list that changes": "parts = [x, x - 9 * bad]; x = (torch.cat(parts) + 3).sqrt()[1:]; parts.clear()  # culprit",
    "from a tensor that is written to later": "y = x.abs() - 9 * bad; x = y.sqrt(); y.fill_(1)  # culprit",
    "through a view": "x = x.clone(); x[0, :2].mul_(1e30 if bad else 1).mul_(1e30 if bad else 1)  # culprit",
}


@pytest.mark.parametrize("line", LINES)
def test_a_fault_late_in_a_rollout_has_its_line(line, scripts):
    source = ROLLOUT.format(mode="torch.no_grad()", line=LINES[line]).replace("0.1)", "0.1, validate_args=False)")
    scripts.watched(source).assert_blames("forward", 1)


@pytest.mark.parametrize("mode", ["torch.no_grad()", "torch.inference_mode()"])
def test_a_healthy_rollout_is_quiet_and_the_same(mode, scripts):
    source = ROLLOUT.format(mode=mode, line="x = x.to_sparse().to_dense()")
    source = source.replace("states[turn] = x", "states[turn] = x.clone()")
    run = scripts.watched(source)
    run.assert_quiet()
    assert run.scope["model"].weight.equal(scripts.plain(source).scope["model"].weight)


def test_a_long_loop_keeps_no_large_tensor_alive(scripts):
    source = """
    import weakref
    model, x = nn.Linear(3, 3), torch.ones(3)
    with torch.no_grad():
        for _ in range(300):
            x = model(x).tanh()
        large = torch.ones(4 << 20)
        memory, total = weakref.ref(large.untyped_storage()), large[:3].sum()
        del large
        is_freed = memory() is None
    """
    assert scripts.watched(source).scope["is_freed"]


def test_a_watched_block_that_dies_of_a_nan_says_where_it_was_born(scripts):
    source = """
    model, x = nn.Linear(3, 3), torch.ones(1, 3)
    with torch.no_grad():
        for turn in range(60):
            scores = model(x) / (1.0 - (turn == 50))  # culprit
            x = F.one_hot(torch.multinomial(scores.softmax(-1), 1)[0], 3).float()
    """
    with pytest.raises(RuntimeError, match="nan"):
        scripts.watched(source)
    [found] = Run(layout.find_run(scripts.folder / "dumps")).report().findings
    assert found.location.text.endswith("# culprit")


def test_a_sampler_that_dies_of_a_reported_output_adds_no_finding(scripts):
    source = """
    import transformers
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    class Late(nn.Module):
        def forward(self, h):
            self.calls = getattr(self, "calls", 0) + 1
            return h / (1.0 - (self.calls > 20))  # culprit
    model.transformer.h[0].mlp.dropout = Late()
    model.generate(torch.ones(1, 1).long(), do_sample=True, min_new_tokens=30, max_new_tokens=30, pad_token_id=0)
    """
    with pytest.raises(RuntimeError, match="nan"):
        scripts.watched(source, "auto")
    [found] = Run(layout.find_run(scripts.folder / "dumps")).report().findings
    assert found.location.text.endswith("# culprit")


@pytest.mark.parametrize("change", ["r.requires_grad_()", "r.requires_grad = True", "r.unsqueeze_(0).requires_grad_()"])
def test_a_tensor_that_is_written_to_and_then_given_a_gradient_is_replayed_as_it_was(change, scripts):
    source = f"""
    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(12):
        r = torch.rand(8, 1) + 0.1
        r[0] = 1.0 - (step == 10)
        {change}
        u = model(r)
        (slope,) = torch.autograd.grad(u, r, torch.ones_like(u), create_graph=True)
        residual = slope / r  # culprit
        optimizer.zero_grad()
        residual.square().mean().backward()
        optimizer.step()
    """
    scripts.watched(source).assert_blames("forward", 10, "division by 0")
