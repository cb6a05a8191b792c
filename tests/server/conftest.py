import pytest
from lsp_client import Editor

TRAINING = """
class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, offset):
        hidden = self.layer(x).sigmoid()
        note = "é😀"; return torch.log(hidden + offset)  # culprit

model = Gate()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(6):
    loss = model(torch.randn(8, 4), -2 if step == {bad} else 1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.fixture
def train(scripts):
    """Runs the script above, which fails in step 4 unless told otherwise."""
    return lambda bad=4: scripts.watched(TRAINING.format(bad=bad), deep="always")


@pytest.fixture
def editor(tmp_path):
    """Starts a server on the test's folder. It must end cleanly, having logged no exception."""
    started = []

    def start(root=tmp_path, **options):
        started.append(Editor(root, **options))
        return started[-1]

    yield start
    for each in started:
        assert each.close() == 0
        assert "Traceback" not in "".join(each.log), "".join(each.log)
