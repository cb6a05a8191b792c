import math
import re
from pathlib import Path

from browsing import browse, stack

from probe_lsp.analysis.phrases import number

DUMPS = Path(__file__).parents[1] / "msprobe-dumps"


def norm_of(run, step, prefix=""):
    return number(math.hypot(*(norm for name, norm in run.scope["norms"][step].items() if name.startswith(prefix))))


def test_it_opens_on_the_worst_finding_and_leads_to_its_call(scripts, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run = scripts.watched(stack(fault=8), deep="auto")
    finding = run.assert_blames("forward", 8)

    @browse(run.directory)
    async def _(screen):
        assert "train.py · ended · step 11 · ✖ 1 error" in screen.lines[0]
        assert f"error[nonfinite-forward] train.py:{finding.location.line}:16 step 8" in screen.words
        row = next(row for row, line in enumerate(screen.lines) if "│ " in line and "torch.log" in line)
        code, carets = screen.lines[row : row + 2]
        assert code[carets.index("^") : carets.rindex("^") + 1] == "torch.log(energy - floor)"
        assert finding.what in screen.words
        await screen.press("space")
        assert "the origin" in screen.words and "loss = scores.mean()" in screen.words
        await screen.press("x")
        assert "nonfinite-forward" in screen.text and "esc close" in screen.text
        await screen.press("escape", "enter")
        assert "Deep step 8" in screen.text and re.match(r"▌✖ log .*\[32\] NaN", screen.cursor)
        assert "✖" in screen.line("head Head") and "✖" in screen.line("▾ Net") and "✖" not in screen.line("blocks")
        await screen.press("home", "a")
        assert screen.cursor.startswith("▌✖ log")
        await screen.press("4")
        assert "!!!" in screen.text and "✖" in screen.line("└") and "NaN/Inf" in screen.line("─ loss")
        await screen.press("w")
        await screen.until(f"Wrote repro_{finding.id}.py")
        await screen.press("d")
        await screen.until("has ended")

    assert "torch.log" in (tmp_path / f"repro_{finding.id}.py").read_text()


def test_the_tree_folds_searches_and_sorts(scripts):
    run = scripts.watched(stack(gain=3.0), deep="auto")

    @browse(run.directory, size=(130, 40))
    async def _(screen):
        assert "no findings in 12 steps (12 deep)" in screen.text
        assert number(run.scope["losses"][-1]) in screen.line("─ loss")
        await screen.click("Modules")
        fold = "0…3 4 \N{MULTIPLICATION SIGN} Block"
        assert f"{fold} f32 [32,8]" in screen.line(fold) and norm_of(run, 11) in screen.line(fold)
        assert "down" not in screen.text
        await screen.press("slash", *"2.up", "enter")
        assert "up Linear f32 [32,16]" in screen.cursor and norm_of(run, 11, "blocks.2.up") in screen.cursor
        await screen.press("right", "down")
        weight = run.scope["model"].blocks[2].up.weight
        ratio = 0.01 * run.scope["norms"][11]["blocks.2.up.weight"] / weight.norm().item()
        shown = re.search(r"update ratio (\S+)", screen.text)[1]
        assert screen.cursor.startswith("▌ weight") and math.isclose(float(shown), ratio, rel_tol=0.05)
        await screen.press("left", "left", "left_square_bracket")
        assert "Deep step 10" in screen.text and norm_of(run, 10, "blocks.2.up") in screen.cursor
        await screen.click("grad  ")
        order = sorted("0123", key=lambda block: -float(norm_of(run, 10, f"blocks.{block}")))
        assert re.findall(r"[▸▾] (\d) Block", screen.text) == order != sorted(order)
        assert "relu" not in screen.text
        await screen.press("m")
        assert "relu" in screen.text
        await screen.press("m", "slash", *"relu", "enter", "n")
        assert "relu in blocks.3" in screen.text
        await screen.press("slash", *"[/x]", "enter")
        await screen.until("No match for [/x]")


def test_the_plots_and_the_heat_map_follow_the_step(scripts):
    run = scripts.watched(stack(steps=40), deep="auto")

    @browse(run.directory)
    async def _(screen):
        await screen.press("4", "g", *"20", "enter", "left")
        assert number(run.scope["losses"][19]) in screen.line("─ loss")
        assert norm_of(run, 19) in screen.line("─ gradient norm")
        assert "at 16" in screen.line("largest value of Net")
        assert f"{number(max(run.scope['losses']))} ┤" in screen.text and re.search("[⠁-⣿]", screen.text)
        await screen.press("l", "plus")
        assert "(log)" in screen.line("─ loss") and screen.line("step  ") == "step 14 16 18 20 22 24"
        await screen.press("minus", "5")
        assert "gradient norm by module and step" in screen.text
        assert re.search(rf"1 Block {norm_of(run, 19, 'blocks.1')} █{{40}}", screen.line("1 Block"))
        await screen.click("2 Block")
        await screen.press("4", "s", "s")
        assert "update ratio of blocks.2" in screen.text
        await screen.press("f")
        assert "step 39 ·" in screen.lines[0]


def test_perturbed_calls_are_ranked_and_rolled_up(scripts):
    source = """
        class Spread(nn.Module):
            def forward(self, x):
                x = x + 300
                return (x * x).mean(1) - x.mean(1) ** 2

        model = nn.Sequential(nn.Linear(8, 8), Spread())
        model(torch.randn(32, 8)).mean().backward()
    """
    run = scripts.watched(source, deep="auto", perturb="shadow,add_noise,layout", perturb_steps="all")

    @browse(run.directory, size=(120, 30))
    async def _(screen):
        await screen.press("6")
        assert screen.line("shadow n").endswith("shadow noise layout fastest layout")
        assert "sub in 1 train.py:6" in screen.cursor
        bits = float(screen.cursor.partition("train.py:6")[2].split()[0])
        assert 15 < bits <= 24 and "bits of float32 lost" in screen.words
        assert re.search(r"time: as it was \S+ µs · \w+ \S+ µs", screen.words)
        await screen.press("s")
        assert "under add_noise" in screen.text
        await screen.press("3")
        assert abs(float(screen.line("1 Spread").split()[-1]) - bits) <= 0.55
        assert float(screen.line("0 Linear").split()[-1]) < 4


def test_two_runs_stand_side_by_side_from_the_picker(scripts):
    reference = scripts.watched(stack(steps=3), deep="auto")
    target = scripts.watched(stack(steps=3, gain=1.1), deep="auto")

    @browse(target.directory.parent)
    async def _(screen):
        await screen.press("7")
        assert "No run to compare with" in screen.text
        await screen.press("c", "enter")
        await screen.until("The runs part in step 0")
        assert screen.cursor.startswith("▌✖ mul blocks.2") and "✖" in screen.line("└")
        assert 0.08 < float(screen.cursor.split()[-1]) < 0.11
        await screen.press("up")
        assert screen.cursor.startswith("▌ relu blocks.2") and screen.cursor.endswith(" 0")
        await screen.press("right_square_bracket")
        await screen.until("Step 1 against")
        await screen.press("o")
        assert screen.words.count("train.py ended 3 no findings") == 2
        await screen.press("down", "enter")
        assert reference.directory.name in screen.lines[0]


def test_ranks_of_a_dump_of_msprobes_with_the_palette_and_help():
    @browse(DUMPS / "v26-2rank-nan")
    async def _(screen):
        blamed = int(re.search(r"rank (\d)", screen.lines[0])[1])
        assert f"rank {blamed}" in screen.line("error[nonfinite-forward]")
        await screen.press("enter")
        assert screen.cursor.startswith("▌✖ log") and "NaN" in screen.cursor
        await screen.press("r")
        await screen.until(f"rank {1 - blamed} ·")
        await screen.until("▌✖ log")
        assert "NaN" not in screen.cursor.partition("…")[0]
        await screen.press("question_mark")
        assert "next anomaly" in screen.text and "open the line in $EDITOR" in screen.text
        await screen.press("escape", "ctrl+p", *"light")
        await screen.until("Light or dark theme")
        await screen.press("enter")
        await screen.until("1 Overview")
        assert not screen.app.current_theme.dark
