import asyncio
import re
import struct

import pytest
from browsing import Screen, browse, stack

from probe_lsp.cli.main import main
from probe_lsp.trace import layout
from probe_tui.app import Browser
from probe_tui.editor import editor_command


async def every_view(screen):
    texts = []
    for view in "1234567":
        await screen.press(view)
        texts.append(screen.text)
    return texts


def test_an_empty_directory_waits_and_then_follows_each_new_run(scripts):
    @browse(scripts.folder / "dumps")
    async def _(screen):
        assert "There is no run in" in screen.words and "probe run train.py" in screen.text
        layout.create_run(layout.new_run_path(scripts.folder / "dumps"))
        await screen.until("The run is starting")
        assert all("The run is starting" in text for text in (await every_view(screen))[:6])
        await screen.press("1")
        scripts.watched(stack(steps=3))
        await screen.until("no findings in 3 steps (0 deep)")
        await screen.press("3")
        await screen.until("▾ blocks")
        assert "No deep step" in screen.text


def test_a_damaged_trace_shows_what_is_left_and_a_newer_one_says_why_not(scripts):
    run = scripts.watched(stack(), deep="auto")
    [segment] = run.directory.glob("rank*/000000.msgpack")
    data = bytearray(segment.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 5000] = bytes(5000)
    segment.write_bytes(data)

    @browse(run.directory)
    async def _(screen):
        assert "damaged" in screen.lines[0] and "000000.msgpack were passed over" in screen.words
        await screen.press("3")
        assert "Deep step 11" in screen.text

    segment.write_bytes(data[:6] + struct.pack("<HH", 9, 9) + data[10:])

    @browse(run.directory)
    async def _(screen):
        assert "This run cannot be read" in screen.text and "trace format 9" in screen.words
        await screen.press("o")
        assert "unreadable" in screen.cursor


def test_a_run_that_is_all_nan_without_colour(scripts, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    run = scripts.watched(stack(steps=6, fault=0).replace("torch.log", "torch.sqrt"), deep="auto")

    @browse(run.directory)
    async def _(screen):
        overview, findings, modules, time, heat, *_ = await every_view(screen)
        assert "sqrt made 32 NaN" in overview and "sqrt made 32 NaN" in findings
        assert "Deep step 0" in modules and "!" * 60 in time
        assert "!" * 40 in heat
        await screen.press("5", "s")
        assert re.search("[▁-█]{4}!{30}", screen.line("0 Block"))


def test_markup_and_escape_sequences_in_names_stay_text(scripts):
    source = r"""
        class Log(nn.Module):
            def forward(self, x):
                return x.log()  # [bold]a[/b]

        Log.__name__ = "\x1b]0;title\x07"
        model = nn.Sequential(nn.Linear(4, 4))
        model.add_module("[/x]\x1b[2J", Log())
        model(torch.randn(8, 4)).sum().backward()
    """
    run = scripts.watched(scripts.write(source, "[red]t[@click=app.quit].py"), deep="auto")

    @browse(run.directory, size=(140, 30))
    async def _(screen):
        await screen.press("enter")
        texts = await every_view(screen)
        assert all(line.isprintable() for text in texts for line in text.split("\n"))
        assert all("[red]t[@click=app.quit].py" in text for text in texts)
        assert all(r"[/x]\x1b[2J" in text for text in texts[1:5])
        assert "# [bold]a[/b]" in texts[1] and r"\x1b]0;title\x07" in texts[2]


@pytest.mark.parametrize(
    ("editor", "command"),
    [
        ("", ["vi", "+7", "/a b/$(x).py"]),
        ("emacs -nw", ["emacs", "-nw", "+7", "/a b/$(x).py"]),
        ("'/my apps/code' -w", ["/my apps/code", "-w", "--goto", "/a b/$(x).py:7:3"]),
        ("hx", ["hx", "/a b/$(x).py:7:3"]),
    ],
)
def test_each_editor_is_told_the_line_in_its_own_way(editor, command, monkeypatch, tmp_path):
    monkeypatch.delenv("VISUAL", raising=False)
    monkeypatch.setenv("EDITOR", editor)
    assert editor_command(tmp_path / "/a b/$(x).py", 7, 3) == command


def test_the_command_refuses_what_it_cannot_show(scripts, capsys):
    run = str(scripts.watched(stack(steps=1)).directory)
    for arguments, cause in (([run + "x"], "does not exist"), ([run, run], "both mean"), ([run], "needs a terminal")):
        assert main(["view", *arguments]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_without_an_index_claims_nothing_until_it_is_read(scripts, monkeypatch):
    run = scripts.watched(stack(steps=4, fault=2), deep="auto")
    [index] = run.directory.glob("rank*/index.msgpack")
    index.unlink()
    monkeypatch.setattr("probe_lsp.analysis.browsing.opened.SECONDS_TO_OPEN", 0)
    monkeypatch.setattr("probe_tui.follower.SECONDS_IN_A_SLICE", 0)

    async def drive():
        async with Browser(run.directory).run_test() as pilot:
            screen = Screen(pilot)
            for view in "1234567":
                await screen.press(view, *"asme]", "right", "enter", "plus")
                await screen.click("which has no index")
                assert "which has no index" in screen.text and "findings" not in screen.text
            monkeypatch.setattr("probe_tui.follower.SECONDS_IN_A_SLICE", 1)
            await screen.until("1 error")

    asyncio.run(drive())
    assert index.exists()
