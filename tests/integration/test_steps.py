"""Steps are found without edits, however the loop is written."""

import gc
import textwrap

import pytest
import torch

from probe_lsp.trace import layout
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Deep, Step

MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x, bad=False):
        h = self.layer(x)
        return torch.log(h.abs() + 1 - 99 * bad)  # culprit

model, x = Net(), torch.randn(5, 3)
"""

LOOPS = {
    "a closure": """
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
        for step in range(9):
            def closure():
                optimizer.zero_grad()
                loss = model(x, step == 6).sum()
                loss.backward()
                return loss
            optimizer.step(closure)
    """,
    "accumulation": """
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(9):
            for part in range(3):
                model(x, (step, part) == (6, 1)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """,
    "two forward passes, then their backward passes": """
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(9):
            losses = model(x).sum(), model(x, step == 6).sum()
            for loss in losses:
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """,
    "a scaler that skips steps": """
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**18)
        for step in range(9):
            with torch.autocast(DEVICE, torch.float16):
                loss = model(x, step == 6).float().sum()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
    "updates by hand": """
        for step in range(9):
            model(x, step == 6).sum().backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 0.01 * p.grad
                    p.grad.zero_()
    """,
    "autograd.grad": """
        for step in range(9):
            gradients = torch.autograd.grad(model(x, step == 6).sum(), list(model.parameters()))
            for p, gradient in zip(model.parameters(), gradients):
                p.data -= 0.01 * gradient
    """,
    "two optimizers": """
        critic = nn.Linear(3, 1)
        first, second = torch.optim.Adam(critic.parameters()), torch.optim.Adam(model.parameters())
        for step in range(9):
            first.zero_grad(), second.zero_grad()
            critic(x).sum().backward()
            first.step()
            critic(model(x, step == 6)).sum().backward()
            second.step()
    """,
    "a second optimizer that steps now and then": """
        critic = nn.Linear(3, 1)
        first, second = torch.optim.Adam(critic.parameters()), torch.optim.Adam(model.parameters())
        for step in range(9):
            first.zero_grad(), second.zero_grad()
            critic(model(x).detach()).sum().backward()
            first.step()
            if step % 3 == 0:
                critic(model(x, step == 6)).sum().backward()
                second.step()
    """,
    "validation first, and a teacher": """
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        teacher = Net()
        with torch.no_grad():
            for _ in range(4):
                model(x)
        for step in range(9):
            output = model(x, step == 6)
            with torch.no_grad():
                target = teacher(x)
            F.mse_loss(output, target).backward()
            optimizer.step()
            optimizer.zero_grad()
    """,
    "another thread": """
        import threading
        def train():
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for step in range(9):
                model(x, step == 6).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    """,
    "inference": "for step in range(9):\n    with torch.no_grad():\n        model(x, step == 6)",
    "inference mode": "for step in range(9):\n    with torch.inference_mode():\n        model(x * 2, step == 6)",
    "inference that leaves gradients on": "model.eval()\nfor step in range(9):\n    model(x, step == 6)",
}


@pytest.mark.parametrize("deep", ["never", "always"])
@pytest.mark.parametrize("loop", LOOPS)
def test_loop(loop, deep, anywhere):
    run = anywhere.watched(MODEL + textwrap.dedent(LOOPS[loop]), deep)
    run.assert_blames("forward", 6)
    assert run.report.steps == 9
    assert (run.report.deep_steps > 0) == (deep == "always")


def test_a_resumed_run_goes_on_from_the_optimizers_count(anywhere):
    loop = """
optimizer = torch.optim.Adam(model.parameters())
state = {"step": torch.tensor(500.0, device="cpu"), "exp_avg": torch.zeros(3, 3), "exp_avg_sq": torch.ones(3, 3)}
optimizer.load_state_dict({"state": {0: state}, "param_groups": optimizer.state_dict()["param_groups"]})
for step in range(500, 505):
    model(x, step == 503).sum().backward()
    optimizer.step()
"""
    anywhere.watched(MODEL + loop).assert_blames("forward", 503)


def test_no_module_and_no_optimizer(anywhere):
    source = """
    w = torch.ones(3, requires_grad=True)
    for step in range(9):
        loss = ((torch.rand(5, 3) @ w) ** 2).mean() * (step != 6)
        loss.backward()
        with torch.no_grad():
            direction = w.grad / w.grad.norm()  # culprit
            w -= 0.01 * direction
        w.grad = None
    """
    run = anywhere.watched(source)
    run.assert_blames("update", 6, "0/0")
    assert run.report.steps == 9


def test_auto_takes_the_first_steps_and_thins_out(scripts):

    loop = "optimizer = torch.optim.SGD(model.parameters(), 1e-4)\nfor _ in range(600): optimizer.zero_grad(); loss = model(x).sum(); loss.backward(); optimizer.step()"
    # An earlier test's optimizer would be waited for, in case this loop had a second one.
    gc.collect()
    run = scripts.watched(MODEL + loop, "auto")

    records = list(read_records(*layout.processes(run.directory)))
    assert [each.step for each in records if isinstance(each, Deep)] == [*range(17), 32, 64, 128, 256, 512]
    last = [each for each in records if isinstance(each, Step)][-1]
    model = run.scope["model"]
    assert (last.number, last.loss) == (599, pytest.approx(run.scope["loss"].item()))
    assert last.gradient_norms[0][1].numbers() == pytest.approx([p.grad.norm().item() for p in model.parameters()])


VALIDATION = """
model, x = nn.Linear(3, 3), torch.randn(5, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(9):
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    total = 0
    for batch in range(40):
        labels = torch.full((5,), -100 if batch == 7 else 1)
        {line}
    print(float(total))
"""


@pytest.mark.parametrize(
    "line",
    [
        "total += F.cross_entropy(model(x), labels)  # culprit",
        "total += nn.CrossEntropyLoss()(model(x), labels).item()  # culprit",
        "total += (model(x).sum(1)[labels > 0].sum() / (labels > 0).sum()).item()  # culprit",
    ],
)
def test_a_validation_loss(line, anywhere):
    anywhere.watched(VALIDATION.format(line=line)).assert_blames("forward", 9, "0/0")


def test_a_validation_metric_without_a_case_is_no_finding(anywhere):
    line = "total += ((model(x).argmax(1) == 9).sum() / (labels == 9).sum()).item()"
    anywhere.watched(VALIDATION.format(line=line), "always").assert_quiet()


@pytest.mark.parametrize("test", ["torch.isnan(loss)", "not math.isfinite(loss.item())", "not loss.isfinite().all()"])
@pytest.mark.parametrize("then", ["continue", "break"])
def test_a_loss_that_the_program_drops(test, then, anywhere):
    loop = f"""
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(9):
    loss = model(x, step == 6).sum()
    if {test}:
        {then}
    loss.backward()
    optimizer.step()
"""
    anywhere.watched(MODEL + loop).assert_blames("forward", 6)


def test_masked_logits_in_inference_are_no_finding(anywhere):
    source = """
    class Policy(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(torch.eye(3).bool(), -math.inf).log_softmax(-1)
    policy = Policy(3, 3)
    with torch.no_grad():
        for _ in range(30):
            policy(torch.randn(3, 3))
    """
    anywhere.watched(source).assert_quiet()


SCALED = """
class Net(nn.Linear):
    def forward(self, x, bad):
        return (super().forward(x).float().square() * (not bad) + (not bad)).sqrt()  # culprit
model = Net(3, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
scaler = torch.amp.GradScaler(DEVICE, init_scale={scale}, growth_interval=2)
for step in range(40):
    with torch.autocast(DEVICE, torch.float16):
        loss = model(torch.randn(5, 3), {bad}).mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


@pytest.mark.parametrize("deep", ["never", "always"])
def test_a_scalers_routine_overflows_are_no_finding(deep, anywhere):
    anywhere.watched(SCALED.format(scale=2.0**20, bad="False"), deep).assert_quiet()


@pytest.mark.parametrize(("scale", "bad", "step"), [(4.0, "step == 6", 6), (2.0**14, "step >= 1", 1)])
def test_a_backward_fault_under_a_scaler(scale, bad, step, anywhere):
    anywhere.watched(SCALED.format(scale=scale, bad=bad)).assert_blames("backward", step, "sqrt")


def test_a_gradient_penalty_under_a_scaler_is_no_finding(anywhere):
    source = SCALED.format(scale=2.0**20, bad="False").replace(
        "    optimizer.zero_grad()",
        "    [slope] = torch.autograd.grad(scaler.scale(loss), model.weight, create_graph=True)\n"
        "    loss = loss + (slope / scaler.get_scale()).square().sum()\n"
        "    optimizer.zero_grad()",
    )
    anywhere.watched(source, "auto").assert_quiet()


def test_an_optimizer_left_from_an_earlier_cell_does_not_hold_up_the_first_step(scripts):
    left_over = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), 0.1)
    source = """
        layer = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for step in range(3):
            optimizer.zero_grad()
            layer(torch.ones(2)).sum().backward()
            optimizer.step()
    """
    records = read_records(*layout.processes(scripts.watched(source, deep="auto").directory))
    assert [each.step for each in records if isinstance(each, Deep)] == [0, 1, 2] and not left_over.state


def test_inference_before_training_is_in_the_summary_that_counts_its_deep_steps(scripts):
    source = """
    model = nn.Linear(2, 2)
    with torch.no_grad():
        for _ in range(5):
            model(torch.randn(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 2)).square().mean().backward()
        optimizer.step()
    """
    assert "no findings in 3 steps and 5 earlier inference calls (8 deep)" in scripts.watched(source, "auto").stderr
