"""The precision rules: each kind of loss is found on its line, and what only looks like one is left alone."""

import re
import shlex

import pytest
from precision_programs import FAULTY, HEALTHY, program
from scripting import CULPRIT

from probe_lsp.perturbation_plan import MODES

LOOPS = ("running sum in bfloat16", "sum in place")
SOUND_NETWORK = """
model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 64)).to(torch.{0})
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(3):
    loss = F.cross_entropy(model(torch.randn(32, 64).to(torch.{0})), torch.randint(64, (32,)))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def the_finding(run, rule):
    lines = run.path.read_text().splitlines()
    seen = [(each.rule, lines[each.location.line - 1].endswith(CULPRIT)) for each in run.findings]
    assert (seen, run.report.gaps) == ([(f"precision-{rule}", True)], []), run.stderr
    return run.findings[0]


def slow_if(condition, name):
    return pytest.param(name, marks=pytest.mark.slow) if condition else name


@pytest.mark.parametrize("name", [slow_if(name == LOOPS[0], name) for name in FAULTY])
def test_a_loss_of_precision_is_found_on_its_line(scripts, name):
    rule, source = FAULTY[name]
    finding = the_finding(scripts.watched(source, perturb=True), rule)
    assert (finding.step, finding.severity) == (0, "warning")
    assert re.search(r"is off by .*, with (all \d+|\d+ of \d+) bits lost|whole numbers only up to", finding.what)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_sound_program_is_quiet_and_unchanged(scripts, name):
    run = scripts.watched(HEALTHY[name], perturb=True)
    run.assert_quiet()
    assert "probe: perturbed" in run.stderr
    assert run.stdout == scripts.plain(HEALTHY[name]).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", HEALTHY)
def test_a_sound_program_is_quiet_in_every_mode_and_phase(scripts, name):
    run = scripts.watched(HEALTHY[name], perturb="all", perturb_backward=True)
    run.assert_quiet()
    assert run.stdout == scripts.plain(HEALTHY[name]).stdout


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_no_mode_has_anything_to_say_about_a_plain_network(scripts, dtype):
    run = scripts.watched(SOUND_NETWORK.format(dtype), perturb="all", perturb_backward=True)
    assert (run.report.findings, run.report.gaps) == ([], [])
    assert f"in 3 steps ({', '.join(MODES)})" in run.stderr


def test_a_finding_says_what_the_error_does_and_counts_its_steps(scripts):
    finding = the_finding(scripts.watched(FAULTY["positions in bfloat16"][1], perturb=True), "cast")
    assert finding.what.startswith("the cast to bfloat16 leaves 641 of 2,048 distinct values: ")
    assert re.fullmatch(
        r"this alone changes the output of module 0 by \d+%, the loss by .* and the gradient of .* by \d+%",
        finding.notes[0],
    )
    assert [each.location.line for each in finding.related] == [finding.location.line + 2]
    assert (finding.count, finding.last_step) == (2, 1)


@pytest.mark.parametrize(
    ("mode", "name", "rule"),
    [
        ("add_noise", "variance by moments", "cancellation"),
        ("bit_noise", "positions in bfloat16", "cast"),
        ("improve_precision", "squares underflow", "underflow"),
        ("improve_precision", "kernel that drops a tail", "kernel"),
        ("to_cpu", "squares underflow", "underflow"),
        ("no_change", "kernel with a race", "nondeterministic"),
        ("layout", "kernel that ignores strides", "kernel"),
    ],
)
def test_a_named_mode_finds_the_faults_of_its_kind(scripts, mode, name, rule):
    the_finding(scripts.watched(FAULTY[name][1], perturb=mode), rule)


def test_a_fault_that_begins_later_is_dated_so(scripts):
    source = (
        FAULTY["variance by moments"][1].replace("50000 +", "50000 * (step >= 3) +").replace("range(2)", "range(5)")
    )
    assert the_finding(scripts.watched(source, perturb=True), "cancellation").step == 3


def test_a_fault_behind_a_closed_gate_is_found_once_that_opens(scripts):
    source = FAULTY["variance by moments"][1].replace("+ 1e-2)", "+ 1e-2) * step")
    assert the_finding(scripts.watched(source, perturb=True), "cancellation").step == 1


def test_inference_is_perturbed_too(scripts):
    model = FAULTY["variance by moments"][1].partition("optimizer =")[0]
    run = scripts.watched(model + "with torch.no_grad():\n    model(50000 + torch.randn(8, 16))", perturb=True)
    assert "the result by" in the_finding(run, "cancellation").notes[0]


def test_a_derivative_that_cancels_is_found_in_the_backward_pass(scripts):
    function = """
class Shifted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()
    @staticmethod
    def backward(ctx, gradient):
        large = gradient + 1e5
        return large - 1e5  # culprit
"""
    run = scripts.watched(
        function + program("return Shifted.apply(self.linear(x))"), perturb=True, perturb_backward=True
    )
    assert the_finding(run, "cancellation").phase == "backward"


@pytest.mark.parametrize("name", ["variance by moments", "positions in bfloat16", "sum in place", "log of one plus"])
def test_the_fix_that_a_finding_suggests_cures_it(scripts, name):
    rule, source = FAULTY[name]
    faulty = scripts.watched(source, perturb=True)
    [pattern] = shlex.split(the_finding(faulty, rule).remedy.partition("--fix")[2])
    fixed = scripts.watched(source, perturb=True, fix=pattern)
    fixed.assert_quiet()
    assert fixed.stdout != faulty.stdout
    assert f"--fix {pattern} changed" in fixed.stderr


PRETRAINED = """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained({0!r}, dtype=torch.bfloat16).train()
tokens = transformers.AutoTokenizer.from_pretrained({0!r})("The ferry leaves at nine, unless the fog comes in.", return_tensors="pt").input_ids
model(tokens, labels=tokens).loss.backward()
"""
LLAMA = """
import transformers
class Rotary(nn.Module):
    def forward(self, x, position_ids):
        frequencies = 10000 ** -(torch.arange(0, 16, 2) / 16)
        angles = position_ids[..., None].to({0}) * frequencies.to({0})  # culprit
        both = torch.cat([angles, angles], -1)
        return both.cos().to(x.dtype), both.sin().to(x.dtype)
config = transformers.LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=4096)
model = transformers.LlamaForCausalLM(config).bfloat16()
model.model.rotary_emb = Rotary()
tokens = torch.randint(64, (1, 4096))
model(tokens, labels=tokens).loss.backward()
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_pretrained_model_in_bfloat16_is_quiet(scripts, name):
    run = scripts.watched(PRETRAINED.format(name), perturb=True)
    run.assert_quiet()
    assert "in 1 step (shadow)" in run.stderr


@pytest.mark.slow
def test_rotary_angles_in_bfloat16_are_caught_on_their_line(scripts):
    the_finding(scripts.watched(LLAMA.format("x.dtype"), perturb=True), "cast")
    scripts.watched(LLAMA.format("torch.float32"), perturb=True).assert_quiet()
