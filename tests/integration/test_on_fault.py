"""--on-fault skip, stop and pdb."""

import pytest

LOOP = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)

    def forward(self, x, bad):
        hidden = self.layer(x).abs() + 1 - 99 * bad
        return self.norm(hidden.sqrt())  # culprit

model, batches = Net(), torch.randn(8, 2, 5, 3)
optimizer = {optimizer}
scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0)
def backward(step, scale=lambda loss: loss):
    model.zero_grad()
    for part in range(2):
        scale(model(batches[step, part], (step, part) == (5, 1)).pow(3).sum()).backward()
for step in {steps}:
    {update}
"""
UPDATES = {
    "plain": "backward(step); optimizer.step()",
    "closure": "optimizer.step(lambda: backward(step))",
    "scaler": "backward(step, scaler.scale); scaler.step(optimizer); scaler.update()",
    "by hand": "backward(step)\n    for p in model.parameters(): p.data -= 0.01 * p.grad",
}


def loop(name, steps="range(8)"):
    optimizer = "None" if name == "by hand" else "torch.optim.AdamW(model.parameters(), 0.1)"
    return LOOP.format(optimizer=optimizer, update=UPDATES[name], steps=steps)


@pytest.mark.parametrize("name", UPDATES)
def test_skip_leaves_the_weights_as_if_the_step_had_not_been(name, anywhere):
    run = anywhere.watched(loop(name), on_fault="skip")

    # With no optimizer, each backward pass is a step.
    assert run.assert_blames("forward", 11 if name == "by hand" else 5).count == 1
    without = anywhere.plain(loop(name, "[0, 1, 2, 3, 4, 6, 7]"))
    for ours, theirs in zip(run.scope["model"].parameters(), without.scope["model"].parameters(), strict=True):
        assert ours.equal(theirs)
    assert run.scope["model"].norm.running_var.isfinite().all()


@pytest.mark.parametrize("name", UPDATES)
def test_stop_ends_the_run_before_the_update(name, anywhere, monkeypatch):
    models = []
    monkeypatch.setattr("builtins.MODELS", models, raising=False)
    source = loop(name).replace("optimizer = ", "MODELS.append(model)\noptimizer = ")

    with pytest.raises(SystemExit) as stopped:
        anywhere.watched(source, on_fault="stop")

    assert stopped.value.code == 3
    before = anywhere.plain(loop(name, "range(5)")).scope["model"]
    assert models[0].layer.weight.equal(before.layer.weight)


def test_pdb_opens_at_the_culprit_and_training_goes_on(scripts, shell):
    script = scripts.write("DEVICE = 'cpu'" + loop("plain") + "print('finished')")
    commands = "p 'LOW', hidden.min().item() < -90, bad\np 'SAVED', probe_inputs[0].equal(hidden)\ncontinue\n"

    result = shell("probe", "run", "--on-fault", "pdb", script, input=commands)

    assert "forward()\n-> return self.norm(hidden.sqrt())" in result.stderr
    assert "('LOW', True, True)" in result.stderr
    assert "('SAVED', True)" in result.stderr
    assert (result.returncode, result.stdout) == (0, "finished\n")
