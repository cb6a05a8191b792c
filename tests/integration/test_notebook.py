"""What a notebook's user sees under each cell, in a real kernel."""

import pytest
from jupyter_client.manager import KernelManager

MODEL = """
class Net(nn.Linear):
    def forward(self, x, shift):
        return torch.{function}(super().forward(x).abs() + shift)
"""
BUILD = "model = Net(4, 4); optimizer = torch.optim.SGD(model.parameters(), 0.01)"
TRAIN = """
for step in range(6):
    optimizer.zero_grad()
    model(torch.randn(8, 4), -9 if step == 4 else 1).mean().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs a cell, and gives its number and what it printed to stderr."""
    folder = tmp_path_factory.mktemp("nb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder / "ipython"))
        manager = KernelManager(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "k.json"))
        manager.start_kernel(cwd=folder)
    client = manager.client()

    def run(source):
        messages = []
        reply = client.execute_interactive(source.lstrip("\n"), output_hook=messages.append, timeout=120)
        printed = [each["content"]["text"] for each in messages if each["content"].get("name") == "stderr"]
        return reply["content"]["execution_count"], "".join(printed)

    try:
        client.start_channels()
        client.wait_for_ready(120)
        run("import torch, probe_lsp; from torch import nn; probe_lsp.start(deep='never')")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_each_edit_of_a_model_gets_its_own_finding(cell):
    for function in ("sqrt", "log", "rsqrt", "log2", "log10", "log1p"):
        number, _ = cell(MODEL.format(function=function))
        cell(BUILD)
        _, printed = cell(TRAIN)
        assert f"error[nonfinite-forward] <cell In[{number}]>:3:16" in printed
        assert f"{function} made 32 NaN" in printed


def test_a_fault_that_is_still_there_is_named_again(cell):
    number, _ = cell(MODEL.format(function="sqrt"))
    cell(BUILD + TRAIN)
    _, printed = cell(BUILD + TRAIN)
    assert printed.count(f"<cell In[{number}]>:3 from step") == 1
    assert cell(BUILD + TRAIN.replace("-9", "1"))[1] == ""


def test_a_timed_cell_has_its_source(cell):
    defining, _ = cell("%%time" + MODEL.format(function="log"))
    training, printed = cell(f"%%time\n{BUILD}{TRAIN}")
    assert f"<cell In[{defining}]>:4:16" in printed
    assert "    4 │         return torch.log(" in printed
    assert f"through <cell In[{training}]>:5" in printed


def test_a_cell_that_dies_of_a_nan_says_where_it_was_born(cell):
    number, printed = cell(
        "layer = nn.Linear(4, 4)\nscale = layer(torch.ones(4)).abs().neg().sqrt()\ntorch.distributions.Normal(scale, 1)"
    )
    assert f"<cell In[{number}]>:2:9" in printed
    assert "sqrt made 4 NaN" in printed


def test_a_second_start_begins_a_new_run_only_for_other_choices(cell):
    cell(MODEL.format(function="sqrt") + BUILD + TRAIN)
    assert cell("probe_lsp.start(deep='never'); probe_lsp.start()")[1] == ""
    assert "details: probe report" in cell("probe_lsp.start(deep='never', on_fault='stop')")[1]
    assert "stopping at step 4" in cell(BUILD + TRAIN)[1]
    cell("probe_lsp.start(deep='never', on_fault='continue')")


def test_an_interrupt_in_the_middle_of_a_hook_does_not_blind_probe(cell):
    interrupted = """
import sys
def interrupt(frame, event, result):
    if event == "return" and frame.f_code.co_name == "remove_function_mode":
        sys.setprofile(None)
        raise KeyboardInterrupt
layer = nn.Linear(4, 4)
sys.setprofile(interrupt)
layer(torch.ones(4))
"""
    cell(interrupted)
    number, printed = cell("layer(torch.ones(4)).abs().neg().sqrt().sum().backward()")
    assert f"<cell In[{number}]>:1:1" in printed
    assert "sqrt made 4 NaN" in printed
