"""Running a script and an edited copy of it, and comparing the two runs."""

from probe_lsp.analysis.comparing.runs import compare_runs
from probe_lsp.analysis.run import Run

SMALL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.gain = 0.5
    def forward(self, x):
        h = self.up(self.norm(x))
        h = F.gelu(h, approximate="none")
        h = F.dropout(h, 0.1)
        return x + self.gain * self.down(h)
model = nn.Sequential(Block(), Block(), nn.Linear(16, 4))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
inputs, labels = torch.randn(512, 16), torch.randint(4, (512,))
run = model
for step in range(3):
    rows = torch.arange(8) + 8 * (step % 64)
    x = inputs[rows]
    out = run(x)
    loss = F.cross_entropy(out, labels[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def edited(source, *edits):
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def recorded(scripts, source, *edits, deep="auto", **options):
    run = scripts.watched(edited(source, *edits), deep=deep, **options)
    assert run.report.gaps == [], run.stderr
    return Run(run.directory)


def line_of(source, text):
    """In the script as it is run, which has a line of imports in front."""
    return source[: source.index(text)].count("\n") + 2


def warnings_between(reference, target):
    return [each for each in compare_runs(reference, target).report.findings if each.severity != "info"]


def assert_agree(reference, target, steps):
    for comparison in (compare_runs(reference, target), compare_runs(target, reference)):
        assert [each.what for each in comparison.report.findings if each.severity != "info"] == []
        assert (comparison.has_parted, comparison.report.steps, comparison.report.gaps) == (False, steps, [])
    return comparison
