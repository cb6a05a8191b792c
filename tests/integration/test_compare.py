"""Two runs of a small model: what is aligned, what is blamed, and what a comparison leaves behind."""

import math
import random

import pytest
import torch
from comparing import (
    SMALL,
    assert_agree,
    edited,
    line_of,
    recorded,
    warnings_between,
)
from msgspec.structs import replace
from ranks import Job
from safetensors.torch import load_file
from scripting import Scripts

from probe_lsp.analysis.comparing.runs import aligned_step, aligned_steps, compare_runs
from probe_lsp.analysis.run import Run
from probe_lsp.numerics.saved_pairs import measure_saved
from probe_lsp.trace.framing import PREAMBLE, FrameReader, frame
from probe_lsp.trace.records import Deep, Graph, Record
from probe_lsp.trace.stats import Packed

BF16 = ("out = run(x)", "out = torch.autocast('cpu', torch.bfloat16)(run.__call__)(x)")
LONG = ("range(3)", "range(40)")
GAIN = ("self.gain = 0.5", "self.gain = 0.6")
HARMLESS = {
    "a wrapper": ("run = model", "run = nn.Sequential(__import__('collections').OrderedDict(inner=model))"),
    "a compiled model": ("run = model", "run = torch.compile(model, backend='eager')"),
    "casts": ("self.up(self.norm(x))", "self.up(self.norm(x.double().float())).clone()"),
    "a metric": ("    loss.backward()", "    loss.backward(); accuracy = (out.argmax(1) == step).float().mean()"),
    "an evaluation first": ("    x = inputs", "    with torch.no_grad(), torch.random.fork_rng(): model(inputs[-8:])\n    x = inputs"),
    "a rewritten formula": ("self.gain * self.down(h)", "self.down(3 * h - 2 * h) * 2 / 4"),
    "a rewritten loss": ("F.cross_entropy(out, labels[rows])", "F.nll_loss((out - out.amax()).log_softmax(1), labels[rows])"),
    "a fused optimizer": ("1e-3)", "1e-3, fused=True)"),
    "a loss scale": ("loss.backward()\n    optimizer.step()", "scaler = torch.amp.GradScaler('cpu'); scaler.scale(loss).backward()\n    scaler.step(optimizer)"),
    "bfloat16": BF16,
}  # fmt: skip
CUSTOM = """class Twice(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda _, gradient: 2 * gradient)
class Block"""
FAULTS = {
    "an option": (('"none"', '"tanh"'), "call", "F.gelu", 0, "approximate='tanh'"),
    "an attribute": (GAIN, "call", "x + self.gain", 0, "0.6 where the reference has 0.5"),
    "a later step": (("x = inputs[rows]", "x = inputs[rows]; model[1].gain = 0.5 + (step == 2)"), "call", "x + self.gain", 2, "1.5"),
    "evaluation mode": (("h, 0.1)", "h, 0.1, False)"), "call", "F.dropout", 0, "the reference calls dropout"),
    "an extra draw": (("run = model", "run = model; torch.rand(1)"), "random", "F.dropout", 0, "other random numbers"),
    "later data": (("(step % 64)", "(step % 2)"), "inputs", "rows = ", 2, "0.0 where the reference has 16.0"),
    "a factor on the loss": (("loss.backward()", "(loss / 4).backward()"), "call", "loss.backward()", 0, "flows back from div"),
    "a frozen weight": (("run = model", "run = model; model[2].bias.requires_grad_(False)"), "call", "run = model", 0, "2.bias gets a gradient only in the reference"),
    "no zero_grad": (("optimizer.zero_grad()", "pass"), "call", "optimizer.zero_grad()", 1, "had not cleared"),
    "a schedule": (("x = inputs[rows]", "x = inputs[rows]; optimizer.param_groups[0]['lr'] /= 1 + step"), "settings", "x = inputs", 1, "the learning rate is 0.0005"),
    "another optimizer": (("optim.Adam(", "optim.SGD("), "update", "optimizer = ", 0, "the update of"),
}  # fmt: skip


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return recorded(Scripts(tmp_path_factory.mktemp("reference"), "cpu"), SMALL)


@pytest.mark.parametrize("name", HARMLESS)
def test_what_leaves_the_numbers_alone_gives_no_warning(name, reference, scripts):
    assert_agree(reference, Run(scripts.watched(edited(SMALL, HARMLESS[name]), deep="auto").directory), 3)


@pytest.mark.parametrize("name", FAULTS)
def test_each_kind_of_difference_is_named_as_such(name, reference, scripts):
    edit, rule, culprit, step, saying = FAULTS[name]
    [finding] = warnings_between(reference, recorded(scripts, SMALL, edit))
    assert (finding.rule, finding.location.line, finding.step) == (f"compare-{rule}", line_of(SMALL, culprit), step)
    assert saying in finding.what


@pytest.mark.parametrize("name", ["a wrapper", "casts", "an evaluation first", "a rewritten formula"])
def test_a_harmless_change_does_not_shift_the_blame(name, reference, scripts):
    fault = ("loss = F.cross_entropy(out,", "loss = F.cross_entropy(out * 2,")
    [finding] = warnings_between(reference, recorded(scripts, SMALL, HARMLESS[name], fault))
    assert (finding.op, "cross_entropy" in finding.location.text) == ("mul", True)


def test_a_changed_size_is_named(scripts):
    groups = [("nn.LayerNorm(16)", f"nn.GroupNorm({count}, 16)") for count in (4, 2)]
    [finding] = warnings_between(*(recorded(scripts, SMALL, each) for each in groups))
    assert finding.what.startswith("group_norm was given 2 where the reference has 4")


def test_a_call_fewer_at_the_end_of_a_long_preparation_is_not_blamed_on_its_start(scripts):
    chain = "".join(f".add({number}).sin()" for number in range(8))
    source = edited(SMALL, ("for step", f"inputs = inputs{chain}\ninputs = inputs.abs().sqrt()\nfor step"))
    source = edited(source, ("x = inputs[rows]", "x = inputs[rows].clone()"))
    [finding] = warnings_between(recorded(scripts, source), recorded(scripts, source, (".sqrt()", "")))
    assert (finding.rule, finding.location.line) == ("compare-inputs", line_of(source, "inputs.abs()"))
    assert "the reference calls sqrt here" in finding.what


def test_a_wrong_derivative_is_found_on_its_forward_line(reference, scripts):
    edits = ("class Block", CUSTOM), ("self.up(self.norm(x))", "Twice.apply(self.up(self.norm(x)))")
    [finding] = warnings_between(reference, recorded(scripts, SMALL, *edits))
    assert (finding.phase, finding.module, "Twice.apply" in finding.location.text) == ("backward", "1", True)


def test_another_seed_is_named_with_the_weights_and_the_data_that_it_changes(reference, scripts):
    target = recorded(scripts, SMALL, ("model = nn", "torch.manual_seed(7)\nmodel = nn"))
    findings = compare_runs(reference, target).report.findings
    assert {each.location.text for each in findings if each.severity != "info"} == {"torch.manual_seed(7)"}
    assert [each.rule for each in findings if each.location][:2] == ["compare-weights", "compare-inputs"]
    assert any("the seed is 7, and 0 in the reference" in each.what for each in findings)


@pytest.mark.parametrize(
    "change",
    [
        "layer.weight = nn.Parameter(layer.weight.T)",
        "layer.weight.data.copy_(layer.weight.T.clone())",
        "layer.load_state_dict({'weight': layer.weight.T.clone()}, False)",
    ],
)
def test_other_weights_are_shown_where_they_were_last_set_also_without_an_edit(change, scripts, monkeypatch):
    source = edited(SMALL, ("(16, 4))", f"(16, 16))\nlayer = model[2]\nif getattr(math, 'is_target', False): {change}"))
    reference = recorded(scripts, source)
    monkeypatch.setattr(math, "is_target", True, raising=False)
    [finding] = warnings_between(reference, recorded(scripts, source))
    assert (finding.rule, finding.location.line) == ("compare-weights", line_of(source, change))
    assert "the same values seem to stand in another order" in finding.notes


def test_settings_are_a_note(reference, scripts):
    target = recorded(scripts, SMALL, ("run = model", "run = model; torch.use_deterministic_algorithms(True)"))
    [note] = compare_runs(reference, target).report.findings
    assert (note.severity, note.what) == ("info", "deterministic algorithms is True, and False in the reference")


def test_rounding_that_grows_over_many_steps_is_no_warning(scripts):
    fast = ("1e-3", "3e-2")
    assert warnings_between(recorded(scripts, SMALL, LONG, fast), recorded(scripts, SMALL, LONG, fast, BF16)) == []


def test_a_call_that_takes_and_gives_float32_may_round_to_bfloat16_inside(scripts):
    cell = [("nn.LayerNorm(16)", "nn.GRUCell(16, 16)"), ("self.norm(x)", "self.norm(x.float(), x.float())")]
    assert_agree(recorded(scripts, SMALL, *cell), recorded(scripts, SMALL, *cell, BF16), 3)


def test_a_number_that_was_read_from_a_rounded_tensor_is_no_changed_argument(scripts):
    read = ("(out, labels[rows])", "(out + x[:, :4] * out.std().item(), labels[rows])")
    assert_agree(recorded(scripts, SMALL, read), recorded(scripts, SMALL, read, BF16), 3)


def test_a_router_that_rounding_tips_is_a_note(scripts):
    routed = ("h = F.dropout(h, 0.1)", "h = h * torch.linspace(-9, 9, 32)[(h / h.detach() + h / 1e3).argmax(1), None]")
    comparison = compare_runs(recorded(scripts, SMALL, routed), recorded(scripts, SMALL, routed, BF16))
    assert {each.severity for each in comparison.report.findings} == {"info"}
    assert comparison.has_parted and any("rounding tipped argmax" in each.what for each in comparison.report.findings)


@pytest.mark.parametrize("deep", ["auto", "never"])
def test_a_step_that_is_not_deep_is_named_by_its_loss(deep, scripts):
    late = ("x = inputs[rows]", "x = inputs[rows] * (1 + 2 * (step == 25))")
    [finding] = warnings_between(*(recorded(scripts, SMALL, LONG, *edit, deep=deep) for edit in ([], [late])))
    assert (finding.step, finding.exact, "the runs agreed in step 24" in finding.what) == (25, False, True)


def test_inference_is_compared_call_by_call(scripts):
    source = (
        SMALL[: SMALL.index("optimizer = ")] + "with torch.no_grad():\n    for _ in range(2): model(torch.ones(2, 16))"
    )
    [finding] = warnings_between(recorded(scripts, source), recorded(scripts, source, GAIN))
    assert (finding.location.line, finding.step) == (line_of(SMALL, "x + self.gain"), 0)


def fed_back(update, then_trains=False):
    """Inference on what comes of its own outputs, which NumPy hides from probe."""
    loop = f"""x = torch.randn(64, 16)
for _ in range(4):
    with torch.no_grad():
        out = run(x)
    x = torch.from_numpy(({update}).float().repeat(1, 4).numpy().copy())
"""
    return edited(SMALL, ("for step", f"{loop}for step")) if then_trains else SMALL[: SMALL.index("for step")] + loop


def test_outputs_that_come_back_as_data_keep_their_rounding_and_are_no_steps(scripts):
    source = fed_back("out", then_trains=True)
    rounded = ("        out = run(x)", f"        {BF16[1]}")
    assert_agree(recorded(scripts, source), recorded(scripts, source, rounded), 3)


def test_data_is_blamed_on_its_edit_and_not_on_the_rounding_in_an_earlier_maker(scripts):
    source = edited(fed_back("out", then_trains=True), ("for step", "kept = x + 1\ninputs = kept * 2\nfor step"))
    source = edited(source, ("inputs[rows]", "inputs[:8].clone()"))
    edits = ("        out = run(x)", f"        {BF16[1]}"), ("kept * 2", "kept * 5")
    [finding] = warnings_between(recorded(scripts, source), recorded(scripts, source, *edits))
    assert (finding.rule, finding.op, finding.location.line) == ("compare-inputs", "mul", line_of(source, "kept * 2"))


def test_a_token_that_rounding_tips_is_a_note(scripts):
    source = fed_back("(out.float() * 300).round() % 2")
    comparison = compare_runs(recorded(scripts, source), recorded(scripts, source, BF16))
    assert {each.severity for each in comparison.report.findings} == {"info"}
    assert comparison.has_parted and "rounding may have tipped" in comparison.report.findings[-1].what


def test_runs_of_different_programs_do_not_agree(reference, scripts):
    comparison = compare_runs(
        reference, recorded(scripts, "with torch.no_grad(): nn.Conv1d(1, 1, 1)(torch.ones(1, 3))")
    )
    assert comparison.verdict == "they seem to be of different programs"


@pytest.mark.parametrize(
    ("record", "saying"),
    [(None, "is not as in the reference"), ("checksums", "has other bits"), ("tensors", "differs by")],
)
def test_a_reordering_that_spots_miss_is_found_by_its_edit_its_checksum_or_its_tensor(record, saying, scripts):
    edits = [
        ("h = F.dropout(h, 0.1)", f"h = h.flatten()[[{first}, *range(2, 256)]].view(8, 32)")
        for first in ("0, 1", "1, 0")
    ]
    [finding] = compare_runs(
        *(recorded(scripts, SMALL, each, record=record) for each in edits), measure_saved
    ).report.findings
    assert (finding.location.line, finding.severity) == (line_of(SMALL, "F.dropout"), "warning")
    assert saying in finding.what


def test_a_step_s_pairs_hold_every_call_of_both_runs_and_the_first_divergence(reference, scripts):
    target = recorded(scripts, SMALL, GAIN, HARMLESS["casts"])
    step = aligned_step(reference, target)
    first = step.pairs[step.first_divergence]
    assert (step.step, first.target.node.op, first.target.node.module, first.differs) == (0, "mul", "0", True)
    assert first.error == pytest.approx(1 / 6, rel=0.2)
    assert all(pair.error == 0 or math.isnan(pair.error) for pair in step.pairs[: step.first_divergence])
    assert [pair.target.node.op for pair in step.pairs if not pair.reference].count("clone") == 2
    alone = [pair.reference.node.op for pair in aligned_step(target, reference, 2).pairs if not pair.target]
    assert alone == ["double", "float", "clone"] * 2
    assert aligned_step(reference, target, 3) is None


@pytest.mark.parametrize("edits", [[], [BF16]])
def test_against_reports_as_it_goes_and_saves_the_call_s_tensors(edits, reference, scripts):
    source = edited(SMALL, ("h = F.gelu(h,", "h = F.gelu(-h if self is model[1] else h,"), *edits)
    run = scripts.watched(source, deep="auto", against=reference.path)
    [finding] = run.findings
    assert (finding.rule, finding.op, finding.module, run.report.gaps) == ("compare-call", "neg", "1", [])
    assert "warning[compare-call]" in run.stderr
    tensors = load_file(run.directory / finding.tensors)
    assert torch.equal(tensors["output"], torch.nn.functional.gelu(tensors["input0"]))
    plain = scripts.plain(source).scope["model"]
    assert all(map(torch.equal, run.scope["model"].parameters(), plain.parameters(), strict=True))


def test_against_says_what_it_could_not_compare_and_the_run_goes_on(reference, scripts, tmp_path):
    run = scripts.watched(edited(SMALL, ("range(3)", "range(5)")), deep="auto", against=reference.path.parent)
    assert (run.report.findings, run.report.gaps) == (
        [],
        ["steps from 3 on were not compared: the reference has none of them"],
    )
    run = scripts.watched(SMALL, deep="auto", against=tmp_path / "gone")
    assert (run.report.steps, "gone does not exist" in run.report.gaps[0]) == (3, True)


def test_of_two_ranks_only_the_one_where_the_runs_part_is_blamed(tmp_path):
    source = edited(SMALL, ("run = model", "run = DDP(model)"), ("(step % 64)", "(step + 4 * rank)"))
    runs = []
    for name, edits in (("a", []), ("b", [("x = inputs[rows]", "x = inputs[rows]; model[0].gain += rank * step")])):
        (tmp_path / name).mkdir()
        runs.append(Job.start(tmp_path / name, edited(source, *edits), deep="auto").wait().run)
    [finding] = warnings_between(*runs)
    assert (finding.rank, finding.step, finding.op, finding.module) == (1, 1, "mul", "0")


@pytest.mark.parametrize("restores_generator", [True, False])
def test_a_resumed_run_is_compared_from_where_it_begins(restores_generator, scripts):
    file = repr(str(scripts.folder / "state.pt"))
    saving = (
        f"    if step == 1: torch.save((model.state_dict(), optimizer.state_dict(), torch.get_rng_state()), {file})\n"
    )
    whole = recorded(scripts, SMALL + saving, ("range(3)", "range(5)"))
    loading = f"saved = torch.load({file}); model.load_state_dict(saved[0]); optimizer.load_state_dict(saved[1])"
    loading += "; torch.set_rng_state(saved[2])" * restores_generator
    resumed = recorded(scripts, SMALL, ("run = model", f"run = model; {loading}"), ("range(3)", "range(2, 5)"))
    found = [(each.rule, each.step) for each in compare_runs(whole, resumed).report.findings]
    assert found == ([] if restores_generator else [("compare-random", 2)])


def test_a_graph_that_makes_no_sense_is_compared_without_a_crash(reference, scripts):
    """A trace is untrusted input."""
    target = recorded(scripts, SMALL, GAIN)
    [segment] = target.path.glob("*/000000.msgpack")
    records, chance = list(FrameReader(segment, Record)), random.Random(0)

    def spoiled(node):
        inputs = [(-1, 10**9, math.nan), (), (0, 0, math.inf)]
        odd = {"inputs": inputs, "shape": [(), (0,), (2**62,)], "site": [-1], "dtype": ["", "int64"]}
        odd |= {"op": ["", "<data>", "<parameter>", "<whole>", "sum"], "module": ["", ".", "a." * 50]}
        field = chance.choice(list(odd))
        return replace(node, **{field: chance.choice(odd[field])}) if chance.random() < 0.3 else node

    def garbled(packed):
        odd = [math.nan, math.inf, -math.inf, 0.0, -1e300, 1e300]
        return Packed.of([chance.choice(odd) if chance.random() < 0.1 else each for each in packed.numbers()[:-9]])

    def changed(record):
        if isinstance(record, Deep) and chance.random() < 0.5:
            sketch = replace(record.sketch, spots=garbled(record.sketch.spots))
            return replace(record, values=garbled(record.values), gradients=garbled(record.gradients), sketch=sketch)
        return (
            replace(record, nodes=[*map(spoiled, record.nodes)], outputs=[-1, 5, 10**6])
            if isinstance(record, Graph)
            else record
        )

    for _ in range(12):
        segment.write_bytes(PREAMBLE + b"".join(frame(changed(each)) for each in records))
        for pair in ((reference, target), (target, reference), (target, target)):
            assert compare_runs(*pair).report.steps and all(step.pairs for step in aligned_steps(*pair))
