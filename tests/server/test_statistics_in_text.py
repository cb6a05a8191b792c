"""Inlay hints, hovers, code lenses and the module tree."""

import re

import pytest
from lsp_client import at


def test_hints_and_hover_give_what_each_line_produced(editor, scripts):
    run = scripts.watched(
        """
        layer = nn.Linear(2, 2)
        for step in range(1, 6):
            x = torch.tensor([[-1.0, 0.0], [2.0, 3.0]], requires_grad=True) * step
            for width in (1, 2):
                part = x[:, :width].half() * 4096
            (x.sum() * 2 + layer(x.detach()).sum() * 0).backward()
        """,
        deep="always",
    )
    client = editor()
    client.open(run.path)
    hints = client.until(lambda: (hints := client.hints(run.path)) and "15" in hints[4] and hints)
    # Line 6 is close to overflowing, and beside a finding a hint names its step.
    assert hints == {4: "float32[2, 2] -5…15", 6: "float16[2, *] -20480…61440 (2 calls) in step 4", 7: "float32[] = 40"}
    assert ("workspace/inlayHint/refresh", None) in client.until(lambda: client.asked)

    text = client.hover(run.path, 4, 73)
    assert "`mul` → `float32[2, 2]` · step 4" in text
    assert [line.split() for line in text.split("```")[1].splitlines()[1:]] == [
        ["min", "max", "mean", "norm", "zeros"],
        ["value", "-5", "15", "5", "18.7", "25%"],
        ["gradient", "2", "2", "2", "4"],
    ]
    assert "`▁▃▅▆█` largest value, 3 in step 0 to 15 in step 4" in text
    assert "Headroom in float16: 0.0924 bits; the largest value is 93.8% of its maximum" in client.hover(
        run.path, 6, 35
    )
    assert "`getitem`" in client.hover(run.path, 6, 16)

    client.edit(run.path, "\n", at(0, 0))
    client.edit(run.path, "1", at(7, 37))
    assert list(client.hints(run.path)) == [5, 7, 8] and "4096" not in client.hints(run.path)[7]
    client.notify("workspace/didChangeConfiguration", settings={"probe": {"inlayHints": False}})
    assert client.hints(run.path) == {}


def test_hints_are_from_the_last_sound_step_and_not_from_the_nan_that_follows(editor, train):
    path, client = train(bad=5).path, editor()
    client.open(path)
    client.until(lambda: "NaN in step 5" in (client.hover(path, 9, 30) or ""))
    assert not any("NaN" in label for label in client.hints(path).values())
    assert re.search(r"· step 4.*`.{5}!` largest value", client.hover(path, 9, 30), re.DOTALL)


def test_text_from_a_trace_stays_text_in_a_hover(editor, scripts):
    name = "``[x](command:quit)<img src=x>\x1b$(zap)\n# big"
    run = scripts.watched(
        f"""
        model = nn.Sequential()
        model.add_module({name!r}, nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        """,
        deep="always",
    )
    client = editor()
    client.open(run.path)
    text = client.until(lambda: client.hover(run.path, 4, 1))
    from markdown_it import MarkdownIt

    tokens = [child for token in MarkdownIt().parse(text) for child in token.children or ()]
    assert [each.type for each in tokens if "command" in each.content] == ["code_inline"]
    assert "\x1b" not in text and {each.type for each in tokens}.isdisjoint({"link_open", "html_inline", "image"})


def test_lenses_and_the_module_tree(editor, scripts):
    run = scripts.watched(
        """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.scale = nn.Parameter(torch.ones(1))
            def forward(self, x):
                return (x * self.scale).sqrt()
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList([Block(), Block()])
            def forward(self, x):
                return self.blocks[0](x) + self.blocks[1](x) + self.blocks[1](x)
        class Unused(nn.Module):
            pass
        net = Net()
        net(torch.tensor([4.0])).backward()
        with torch.no_grad():
            net(torch.tensor([-1.0]))
        """,
        deep="always",
    )
    client = editor()
    client.open(run.path)
    lenses = client.until(lambda: (found := client.ask("codeLens", run.path)) and "call" in str(found) and found)
    assert [(each["range"]["start"]["line"], each["command"]["title"]) for each in lenses] == [
        (2, "2 modules, 3 calls a step, gradient norm 2.24"),
        (2, "1 error"),
        (8, "1 call a step, gradient norm 2.24"),
        (8, "1 error"),
    ]
    command = lenses[1]["command"]
    client.command(command["command"], *command["arguments"])
    shown = client.until(lambda: [params for method, params in client.asked if method == "window/showDocument"])
    assert (shown[0]["uri"], shown[0]["selection"]["start"]) == (run.path.as_uri(), at(7, 15))

    [root] = client.request("probe/modules", parent=None)
    [blocks] = client.request("probe/modules", parent=root["id"])
    first, second = client.request("probe/modules", parent=blocks["id"])
    assert (root["name"], root["severity"], blocks["className"], blocks["hasChildren"]) == ("Net", "error", "ModuleList", True)  # fmt: skip
    assert [(each["calls"], each["severity"]) for each in (first, second)] == [(1, "error"), (2, None)]
    assert float(second["gradientNorm"]) == pytest.approx(2) and first["location"]["range"]["start"]["line"] == 11


def test_the_hover_gives_what_perturbation_showed_even_without_a_deep_step(editor, scripts):
    run = scripts.watched(
        """
        layer = nn.Linear(8, 8)
        x = layer(torch.randn(64, 8)) + 1000
        (x.square().mean(0) - x.mean(0).square()).sum().backward()
        """,
        perturb=True,
    )
    client = editor()
    client.open(run.path)
    assert "shadow, step 0: sub is off by" in client.until(lambda: client.hover(run.path, 4, 20))
