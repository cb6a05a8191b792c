import ast
import json
import math
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from probe_lsp.analysis.repro import NoRepro, finding_by_id, write_repro
from probe_lsp.analysis.repro_offer import may_have_repro
from probe_lsp.analysis.repro_script import script_for
from probe_lsp.analysis.run import Run
from probe_lsp.errors import OptionError, TraceError
from probe_lsp.numerics.exhibits import MadeCall, exhibit_of
from probe_lsp.trace.calls import Call, Given, Input, Items, Made, Named, Recipe

CASES = {
    path.parent: kind
    for path in sorted((Path(__file__).parents[1] / "cases").glob("*/expect.json"))
    if (kind := json.loads(path.read_text()).get("kind", "")).startswith(("nonfinite", "precision"))
}
PROGRAM = """
model = nn.Linear(4, {width})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
h = model(torch.randn({rows}, 4))
{body}
out.sum().backward()
optimizer.step()
"""


def program(body="out = h.log()", rows=8, width=4):
    return PROGRAM.format(body=body, rows=rows, width=width)


@pytest.fixture
def repro(scripts, capsys):
    """Writes the script of a run's first finding and runs it. Returns the script and what it printed."""

    def write_and_run(run):
        script = write_repro(Run(run.directory), run.findings[0], scripts.folder)
        return script, execute(script, capsys)

    return write_and_run


def execute(script, capsys, status=0):
    with pytest.raises(SystemExit) as exited:
        exec(compile(script.read_text(), script, "exec"), {"__file__": str(script)})
    torch.use_deterministic_algorithms(False)
    printed = capsys.readouterr().out
    assert exited.value.code == status, printed
    return printed


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_case_reproduces(case, scripts, repro, monkeypatch):
    monkeypatch.syspath_prepend(case)
    monkeypatch.delitem(sys.modules, "model", raising=False)
    run = scripts.watched(case / "train.py", "auto", perturb=CASES[case] == "precision")

    script, printed = repro(run)

    assert may_have_repro(run.findings[0])
    assert printed.endswith("\nreproduced\n")
    assert len(script.read_text().splitlines()) < 80


@pytest.mark.parametrize(
    ("body", "call"),
    [
        ("out = h.clone().log_()", "aten.log_.default(x0)"),
        ("out = torch.div(h, h - h, rounding_mode='floor')", "rounding_mode='floor'"),
        ("out = (h * 1e6).to(torch.float16)", "dtype=torch.float16"),
        ("out = h.t().log()", "new_empty_strided"),
        ("out = h + torch.empty(4)", "aten.empty."),
        ("out = (h * 0).sqrt_()", "autograd.grad([y0], leaves, [incoming0]"),
        ("out = torch.var_mean(h * 0, 1)[0].sqrt()", "aten.sqrt.default"),
        ("out = torch.complex(h * 0, h * 0).log().real", "view_as_complex"),
        ("out = torch.linalg.eigh(torch.eye(4) + (h * 0).sum(0).diag())[1] @ torch.randn(4)", "grad([y0[1]]"),
    ],
)
def test_the_exact_call_is_made(body, call, scripts, repro):
    script, _ = repro(scripts.watched(program("torch.use_deterministic_algorithms(True); " + body)))

    assert call in script.read_text()


@pytest.mark.parametrize(
    "body",
    [
        "out = (h.abs() * keep).log()",
        "out = (h.abs() * keep).sqrt()",
        "out = h.masked_fill(keep == 0, -math.inf).softmax(-1)",
    ],
)
def test_a_large_call_is_cut_down_to_the_fault(body, scripts, repro):
    run = scripts.watched(program(f"keep = torch.ones(1100, 1); keep[700] = 0; {body}", rows=1100, width=1024))

    _, printed = repro(run)

    assert "x0: float32[1, 1024]" in printed


def test_a_later_optimizer_step_takes_its_state_along(scripts, repro):
    run = scripts.watched("""
        model = nn.Linear(4, 4)
        optimizer = torch.optim.RMSprop(model.parameters(), momentum=0.5)
        for scale in (1, 1, 1e25):
            optimizer.zero_grad()
            (model(torch.randn(8, 4)).sum() * scale).backward()
            optimizer.step()
    """)

    script, _ = repro(run)

    assert "torch.optim.RMSprop([weight], lr=0.01, momentum=0.5" in script.read_text()
    assert "optimizer.state[weight]['square_avg']" in script.read_text()


@pytest.mark.parametrize("body", ["out = h.log()", "out = (h * 0).sqrt()", "out = h.log().max(1).values"])
def test_without_a_replay_the_inputs_are_drawn(body, scripts, repro):
    _, printed = repro(scripts.watched(program(body), "always", replay=False))

    assert "drawn to match" in printed


def test_a_mended_script_says_that_the_fault_is_gone(scripts, repro, capsys):
    script, _ = repro(scripts.watched(program()))
    script.write_text(script.read_text().replace("log.default(x0)", "log.default(x0.abs())"))

    assert execute(script, capsys, status=1).endswith("not reproduced\n")


def test_a_perturbed_runs_finding_reproduces(scripts, repro):
    body = "x = h + 1e4; out = h * ((x * x).mean(-1, keepdim=True) - x.mean(-1, keepdim=True) ** 2)"

    _, printed = repro(scripts.watched(program(body), perturb=True))

    assert "precision-cancellation" in printed and "result in float64" in printed


def test_lost_precision_shows_against_float64(tmp_path, capsys):
    x = 1e5 + torch.randn(64)
    square = x * x
    difference = square - (rounded := x.double().square().float())
    calls = [MadeCall(torch.mul, (x, x), {}, square), MadeCall(torch.sub, (square, rounded), {}, difference)]
    exhibit = exhibit_of("imprecise", calls, difference, error=1.0)
    (tmp_path / "lost.safetensors").write_bytes(exhibit.serialise())
    (tmp_path / "lost.py").write_text(script_for(exhibit.recipe, []))

    assert "relative error of the result: 1\n" in execute(tmp_path / "lost.py", capsys)


def test_the_command_needs_no_torch_and_the_script_no_probe(scripts, shell):
    run = scripts.watched(program())
    name = f"repro_{run.findings[0].id}.py"
    without = "import sys, runpy; sys.modules[{!r}] = None; runpy.run_{}({!r}, run_name='__main__')"

    written = shell("python", "-c", without.format("torch", "module", "probe_lsp"), "repro", name[6:9], "dumps")
    shown = shell("python", "-c", without.format("probe_lsp", "path", name))

    assert (written.returncode, written.stdout.splitlines()[-1]) == (0, f"run it with: python {name}"), written.stderr
    assert (shown.returncode, shown.stdout.splitlines()[-1]) == (0, "reproduced"), shown.stderr
    assert "out = h.log()" in shown.stdout


def test_nothing_is_overwritten(scripts, tmp_path):
    run = Run(scripts.watched(program()).directory)
    [finding] = run.report().findings
    (mine := tmp_path / "mine.safetensors").write_text("mine")
    (tmp_path / f"repro_{finding.id}.py").symlink_to(tmp_path / "elsewhere")

    with pytest.raises(OptionError, match=r"mine\.safetensors exists"):
        write_repro(run, finding, tmp_path / "mine.py")

    assert write_repro(run, finding, tmp_path).name == f"repro_{finding.id}_2.py"
    assert mine.read_text() == "mine"
    assert not (tmp_path / "mine.py").exists() and not (tmp_path / "elsewhere").exists()


def test_a_prefix_must_be_one_findings(scripts):
    run = Run(scripts.watched(program()).directory)
    [tail] = run.tails.values()
    [finding] = tail.summary.findings.values()
    tail.summary.findings = {name: replace(finding, id=name) for name in ("1f3a", "1f4b")}

    assert finding_by_id(run, "1f4").id == "1f4b"
    with pytest.raises(OptionError, match="more than one finding: 1f3a"):
        finding_by_id(run, "1f")
    with pytest.raises(OptionError, match="no finding '9': it has 1f3a"):
        finding_by_id(run, "9")


def test_a_finding_without_a_call_says_why(scripts, tmp_path):
    run = Run(scripts.watched(program(), replay=False).directory)
    [finding] = run.report().findings

    with pytest.raises(NoRepro, match="--deep always"):
        write_repro(run, finding, tmp_path)
    with pytest.raises(NoRepro, match="no single call"):
        write_repro(run, replace(finding, rule="dead-layer"), tmp_path)


def test_a_trace_cannot_choose_a_file(scripts, tmp_path):
    run = Run(scripts.watched(program()).directory)
    [finding] = run.report().findings
    stored, outside = run.path / finding.tensors, tmp_path / "outside.safetensors"
    outside.write_bytes(stored.read_bytes())
    stored.with_name("link.safetensors").symlink_to(outside)

    for name in (str(outside), "../../outside.safetensors", f"{stored.parent.name}/link.safetensors", "a/\0"):
        with pytest.raises(TraceError, match="not one of the run's"):
            write_repro(run, replace(finding, tensors=name), tmp_path)
    assert write_repro(run, replace(finding, id="../../up"), tmp_path) == tmp_path / "repro_up.py"
    save_file(load_file(outside), stored, {"probe.recipe": "junk"})
    with pytest.raises(TraceError, match="damaged"):
        write_repro(run, finding, tmp_path)


def recipe_of(call, dtype="float32"):
    return Recipe("nonfinite", (Input(dtype, (1,), key="x"),), (call,), Made(0))


@pytest.mark.parametrize(
    "recipe",
    [
        recipe_of(Call("torch.load", ("weights.pt",))),
        recipe_of(Call("torch.ops.aten.from_file.default", ("notes.txt",))),
        recipe_of(Call("torch.log(x0); print", ())),
        recipe_of(Call("torch.ops.aten.log.default\n", ())),
        recipe_of(Call("torch.log", (Named("hub"),))),
        recipe_of(Call("torch.log", (Given(1),))),
        recipe_of(Call("torch.log", (Made(0),))),
        recipe_of(Call("torch.log", (), (("a=print(1),b", 1),))),
        recipe_of(Call("torch.log", (), autocast="float16) or print(1")),
        recipe_of(Call("torch.log", ()), dtype="float32);print(1"),
    ],
)
def test_a_trace_cannot_choose_code(recipe):
    with pytest.raises(TraceError):
        script_for(recipe, [])


def test_strings_stay_literals():
    text = '"""\'\n{actual}\\\x1b[2J\nprint(1)#'
    call = Call("torch.einsum", (text, Items("list", (text, math.nan))), (("from", text),))

    tree = ast.parse(script_for(replace(recipe_of(call), inputs=(Input("float32", (), key=text),)), [text]))

    assert sum(isinstance(node, ast.Constant) and node.value == text for node in ast.walk(tree)) == 5
