"""Small trainings for the silent rules: one template, in which each scenario changes a part or two."""

import textwrap

TEMPLATE = """
def mlp(*widths, act=nn.ReLU, **options):
    layers = [each for a, b in zip(widths, widths[1:]) for each in (nn.Linear(a, b, **options), act())]
    return nn.Sequential(*layers[:-1])
class Net(nn.Module):
    def __init__(self):
        super().__init__()
{init}
    def forward(self, x):
{forward}
model = Net()
{setup}
for step in range({steps}):
    x = torch.randn(32, 8)
    y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
{data}
{loss}
{update}
"""
LAYERS = "self.first = nn.Linear(8, 32)\nself.last = nn.Linear(32, 1)"
ADAM = "opt = torch.optim.Adam(model.parameters(), lr=3e-3)"
UPDATE = "opt.zero_grad()\nloss.backward()\nopt.step()"
RESUMED = (
    f"{ADAM}\nfor p in model.parameters():\n"
    "    opt.state[p] = dict(step=torch.tensor(1030.0), exp_avg=torch.zeros_like(p), exp_avg_sq=torch.ones_like(p))"
)
BACKBONE = "self.first = mlp(8, 32, 32)\nself.last = nn.Linear(32, 1)"
SCALED = "opt.zero_grad()\nscaler.scale(loss).backward()\nscaler.step(opt)\nscaler.update()"


def script(
    init=LAYERS,
    forward="return self.last(F.relu(self.first(x)))",
    setup=ADAM,
    data="",
    loss="loss = F.mse_loss(model(x), y)",
    update=UPDATE,
    steps=20,
):
    depths = {"init": 8, "forward": 8, "setup": 0, "data": 4, "loss": 4, "update": 4}
    parts = {"init": init, "forward": forward, "setup": setup, "data": data, "loss": loss, "update": update}
    indented = {
        name: textwrap.indent(textwrap.dedent(text).strip(), " " * depths[name]) for name, text in parts.items()
    }
    return TEMPLATE.format(steps=steps, **indented)


def sgd(rate, more=""):
    return f"opt = torch.optim.SGD(model.parameters(), lr={rate}){more}"


def assert_warns(run, rule, saying=""):
    """There is one warning and no error, on the line that the script marks as the culprit."""
    [line] = [n for n, text in enumerate(run.path.read_text().splitlines(), 1) if text.endswith("# culprit")]
    seen = [(each.rule, each.severity, each.location and each.location.line) for each in run.findings]
    assert (seen, run.report.gaps) == ([(rule, "warning", line)], []), run.stderr
    assert saying in run.findings[0].what
    return run.findings[0]
