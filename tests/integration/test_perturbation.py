"""`--perturb` and `--fix`: what they record, select and refuse, and that training stays as it is."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from precision_programs import FAULTY, program

import probe_lsp
from probe_lsp.analysis import perturbed
from probe_lsp.capture.perturbation import variants
from probe_lsp.capture.perturbation.operation import Operation
from probe_lsp.capture.perturbation.shadows import Shadows
from probe_lsp.cli import run as run_command
from probe_lsp.cli.main import main
from probe_lsp.errors import OptionError
from probe_lsp.perturbation_plan import MODES
from probe_lsp.selection import Names, Steps
from probe_lsp.settings import load_settings
from probe_lsp.trace import layout
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Perturbed, Site

SOUND = program("return torch.tanh(self.linear(x))", steps=4)
STATEFUL = """
import torch.utils.checkpoint
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout2d(0.2), nn.RReLU())
        self.head = nn.utils.spectral_norm(nn.Linear(4, 3))
        self.register_buffer("average", torch.zeros(4))
        self.generator, self.calls = torch.Generator().manual_seed(1), 0
    def forward(self, x):
        self.calls += 1
        x.mul_(1.5)
        h = self.layers(x).mean((2, 3))
        self.average.lerp_(h.detach().mean(0), 0.1)
        h = h + torch.randn(h.shape, generator=self.generator) * random.random() * np.random.rand() - self.average
        h[:, 0] += h.sum(1)
        return torch.utils.checkpoint.checkpoint(lambda h: self.head(F.dropout(h, 0.1)), h, use_reentrant=False)
model = Net()
sizes = []
model.layers[0].weight.register_hook(lambda gradient: sizes.append(gradient.norm()) or gradient / sum(sizes))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(5):
    for part in range(2):
        x = torch.randn(6, 3, 5, 5)
        x[0].neg_()
        F.cross_entropy(model(x), torch.randint(3, (6,))).backward()
    optimizer.step()
    optimizer.zero_grad()
print([each.tolist() for each in model.state_dict().values()], model.calls, x.sum().item())
print(torch.rand(1).item(), random.random(), np.random.rand(), torch.rand(1, generator=model.generator).item())
"""


def records(run, kind=Perturbed):
    [process] = layout.processes(run.directory)
    return [each for each in read_records(process) if isinstance(each, kind)]


def test_training_with_state_writes_in_place_and_randomness_is_bit_identical(scripts):
    run = scripts.watched(STATEFUL, perturb="all", perturb_backward=True)
    run.assert_quiet()
    assert run.stdout == scripts.plain(STATEFUL).stdout
    assert [each.step for each in records(run) if each.mode == "shadow"] == [0, 1, 2, 3, 4]
    assert not any(call.error for each in records(run) if each.mode == "no_change" for call in each.calls)


def test_a_write_to_a_slice_is_not_taken_for_nondeterministic(scripts):
    source = program("h = self.linear(x).repeat(1, 6)\nh[:, :24].sigmoid_()\nreturn h[:, 8:24]")
    assert scripts.watched(source, perturb="no_change").report.findings == []


def test_every_mode_records_each_call_and_module_in_both_phases(scripts):
    source = program("return torch.tanh(self.linear(x))", "torch.randn(32, 16).bfloat16()", dtype="bfloat16", steps=1)
    found = {each.mode: each for each in records(scripts.watched(source, perturb="all", perturb_backward=True))}
    assert sorted(found) == sorted(MODES)
    for mode, record in found.items():
        tanh = {call.phase: call for call in record.calls if call.op == "tanh"}
        assert sorted(tanh) == ["backward", "forward"]
        assert {"0", "0.linear", "3"} <= record.modules.keys()
        if mode in ("no_change", "layout"):
            assert tanh["forward"].error == 0
        else:
            assert all(1e-4 < call.error < (1 if mode == "change_value" else 0.05) for call in tanh.values())


def test_a_sites_results_are_put_into_words(scripts):
    run = scripts.watched(FAULTY["variance by moments"][1], perturb="shadow,bit_noise,layout")
    sites = {each.id for each in records(run, Site) if each.user == run.findings[0].location}
    noise, layouts, shadow = perturbed.at_sites(records(run), sites)
    assert noise.startswith("bit_noise, step 1: sub changes by ")
    assert layouts.startswith("layout, step 1: sub does not change with strided inputs, and takes ")
    assert shadow.startswith("shadow, step 1: sub is off by ")
    assert shadow.endswith("24 bits of float32 lost")
    assert perturbed.in_module(records(run), "0")[-1].startswith("shadow, step 1: its output is off by ")


def test_tensors_in_nested_arguments_are_perturbed(scripts):
    run = scripts.watched(program("return torch.cat(torch._foreach_add([x, x * 2], [x * 3, x]))"), perturb="bit_noise")
    errors = {each.op: each.error for each in records(run)[0].calls}
    assert 0 < errors["add"] < 1e-6 and 0 < errors["cat"] < 1e-6


def test_rows_of_a_large_call_give_the_error_of_the_whole(scripts):
    source = program("return torch.softmax(self.linear(x), -1)", "torch.randn(4100, 16)", steps=1)
    for record in records(scripts.watched(source, perturb="add_noise,improve_precision")):
        assert all(1e-8 < call.error < 1e-6 for call in record.calls if call.op in ("linear", "softmax", "gelu"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_noise_reaches_every_magnitude_and_spares_special_values(dtype):
    values = torch.cat([torch.logspace(-3, 4, 9000), -torch.logspace(-3, 4, 1000)]).to(dtype)
    special = torch.tensor([0, math.inf, -math.inf, torch.finfo(dtype).min], dtype=dtype)
    for change in (variants.Noise().added, variants.with_last_bit_flipped):
        changes = (change(values).double() / values.double() - 1).abs()
        assert 0 < changes.min() <= changes.max() < 5 * torch.finfo(dtype).eps
        assert torch.equal(change(special)[:3], special[:3])
        assert change(special)[3].isfinite()
    assert variants.with_ends_swapped(torch.arange(4.0).view(2, 2)).tolist() == [[3, 1], [2, 0]]


def test_layouts_are_timed_and_a_costly_one_is_skipped(scripts):
    body = """
        pictures = F.conv2d(x.view(32, 1, 4, 4).repeat(1, 2, 1, 1), torch.ones(1, 2, 1, 1))
        return self.linear(pictures.view(32, 16).T.contiguous().T.tanh()) + x[:1].expand(500, 16).mean(0)
    """
    [record] = records(scripts.watched(program(body, steps=1), perturb="layout"))
    tried = {(call.op, call.variant) for call in record.calls}
    assert {("convolution", "channels_last"), ("convolution", "strided"), ("tanh", "contiguous")} <= tried
    assert all(call.seconds > 0 and call.own_seconds > 0 and call.error < 1e-5 for call in record.calls)
    assert ("mean" in {op for op, _ in tried}, record.skipped) == (False, 2)


def test_steps_modules_and_operators_are_selected(scripts):
    run = scripts.watched(SOUND, perturb="shadow,add_noise", perturb_steps=[0, "2-3"], perturb_modules="Front")
    assert sorted({each.step for each in records(run)}) == [0, 2, 3]
    assert {call.module for each in records(run) for call in each.calls} == {"0", "0.linear"}
    run = scripts.watched(SOUND, perturb="shadow,add_noise", perturb_ops=["ta*", "gelu"])
    assert {call.op for each in records(run) for call in each.calls} == {"tanh", "gelu"}
    run = scripts.watched(SOUND, perturb=True, perturb_modules="Front,linear,decoder", perturb_ops="tanh,tahn")
    assert "(shadow); no module matched 'decoder'; no operator matched 'tahn'\n" in run.stderr
    assert "no step was perturbed" in scripts.watched(SOUND, perturb=True, perturb_steps=9).stderr


def test_calls_beyond_the_memory_limit_are_left_out(scripts):
    source = program("return self.linear(x).repeat(100, 1).tanh()[:32]", steps=1)
    run = scripts.watched(source, perturb="shadow,add_noise", perturb_memory="200kB")
    for record in records(run):
        assert ("tanh" in {call.op for call in record.calls}, record.skipped > 0) == (False, True)
        assert "gelu" in {call.op for call in record.calls}
    assert "--perturb-memory left out" in run.stderr


def test_shadows_stay_within_the_limit_and_go_with_their_tensors():
    shadows, kept = Shadows(1_000_000), []
    while shadows.has_room_for(Operation(torch.ops.aten.ones.default, ([10_000],), {}), [tensor := torch.ones(10_000)]):
        shadows.keep(tensor, tensor.double())
        kept.append(tensor)
    assert len(kept) == 11
    kept.pop()
    assert shadows.has_room_for(Operation(torch.ops.aten.ones.default, ([10_000],), {}), [tensor])


def test_a_step_that_cannot_be_perturbed_is_a_gap(scripts):
    [gap] = scripts.watched(SOUND, perturb=True, replay=False).report.gaps
    assert gap == "precision, in a step that could not be perturbed (replay is switched off)"


def test_a_live_run_is_perturbed_on_request(scripts):
    asking = f"""
import time
from probe_lsp.capture import lifecycle
from probe_lsp.cli.main import main
def batch(step):
    while step == 1 and main(["request", "perturb", {str(scripts.folder / "dumps")!r}, "--steps=2", "--modes=bit_noise"]):
        time.sleep(0.05)
    while step == 1 and not lifecycle._hooks.session._steering.has_news:
        time.sleep(0.05)
    return torch.randn(8, 16)
"""
    run = scripts.watched(asking + program("return self.linear(x)", "batch(step)", steps=6))
    run.assert_quiet()
    assert [(each.mode, each.step) for each in records(run)] == [("bit_noise", 2), ("bit_noise", 3)]


@pytest.mark.parametrize("pattern", ["Front", "0", "train.py:8-10", "mean,mul,sub"])
def test_fix_computes_the_matching_calls_in_float64(scripts, pattern):
    source = FAULTY["variance by moments"][1].replace("print(loss.item())", "front = model[0](x)")
    scope = scripts.watched(source, fix=pattern).scope
    exact = scope["Front"]()(scope["x"].double())
    assert scope["front"].dtype is torch.float32
    assert torch.allclose(scope["front"].double(), exact, atol=0.01)
    assert not torch.allclose(scope["Front"]()(scope["x"]).double(), exact, atol=1)


def test_fix_on_the_cpu_raises_half_types_and_says_what_matched_nothing(scripts):
    source = "index = torch.zeros(1000, dtype=torch.long)\nnn.Linear(1, 1)(torch.ones(1))\n"
    source += (
        "total = torch.zeros(1, 1).bfloat16().index_put_((index,), torch.ones(1000, 1).bfloat16(), accumulate=True)"
    )
    assert scripts.plain(source).scope["total"] == 256
    run = scripts.watched(source, fix="index_put@cpu,decoder")
    assert run.scope["total"] == 1000
    assert "--fix index_put@cpu changed 1 call, decoder matched no call" in run.stderr


def test_fix_keeps_checkpoints_and_randomness_working(scripts):
    run = scripts.watched(STATEFUL, fix="Net")
    run.assert_quiet()
    assert run.stdout.splitlines()[1] == scripts.plain(STATEFUL).stdout.splitlines()[1]


@pytest.mark.parametrize(
    ("words", "modes", "program_words"),
    [
        ("--perturb train.py --perturb x", "shadow", "train.py --perturb x"),
        ("--perturb -m train --perturb", "shadow", "-m train --perturb"),
        ("--perturb=layout,bit_noise -- torchrun --perturb", "bit_noise,layout", "-- torchrun --perturb"),
        ("train.py --perturb", "", "train.py --perturb"),
    ],
)
def test_the_command_line_keeps_modes_and_program_apart(monkeypatch, words, modes, program_words):
    def run(program, directory, options):
        raise SystemExit((options.perturb, " ".join(program)))

    monkeypatch.setattr(run_command, "run", run)
    with pytest.raises(SystemExit) as ended:
        main(["run", *words.split()])
    assert ended.value.code == (modes, program_words)


def test_the_project_can_choose_all_of_it(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.probe]\nperturb = true\nperturb-steps = [0, "5-9"]\nperturb-ops = ["sub"]\nperturb-memory = "1MB"'
    )
    options = load_settings(tmp_path).options()
    assert (options.perturb, options.perturb_steps, options.perturb_ops) == ("shadow", "0,5-9", "sub")
    assert options.perturb_memory == 1_000_000
    assert [load_settings(tmp_path).options(perturb=off).perturb for off in ("off", False)] == ["", ""]


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"perturb": "noise"}, "no perturbation mode 'noise'"),
        ({"perturb_steps": "9-2"}, "'9-2' selects no steps"),
        ({"perturb_steps": ""}, "'' selects no steps"),
        ({"perturb_memory": "lots"}, "not a size"),
        ({"fix": "train.py:x"}, "no pattern to fix"),
        ({"fix": "sub@gpu"}, "no pattern to fix"),
    ],
)
def test_a_bad_option_is_refused(tmp_path, options, saying):
    with pytest.raises(OptionError, match=saying):
        probe_lsp.start(tmp_path, **options)


def test_selections():
    assert [step for step in range(210) if step in Steps("0, 4-6,100-/50")] == [0, 4, 5, 6, 100, 150, 200]
    paths = ["blocks.3.attn", "blocks.3.mlp", "self_attn", "head.1"]
    assert [path for path in paths if Names("attn,head.*").match_module(path, "X")] == ["blocks.3.attn", "head.1"]


@pytest.mark.slow
def test_the_command_perturbs_and_only_when_asked(scripts, shell):
    loaded = "import sys; print(any('perturb' in each or 'precision' in each for each in sys.modules if 'probe_lsp' in each))"
    path = scripts.write(FAULTY["variance by moments"][1].replace("print(loss.item())", "") + loaded)
    plain, asked = shell("probe", "run", path), shell("probe", "run", "--perturb", path)
    assert (plain.stdout, asked.stdout) == ("False\n", "True\n")
    assert "warning[precision-cancellation] train.py:" in asked.stderr


DATA_PARALLEL = """
import sys
torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
torch.manual_seed(int(sys.argv[1]))
"""


@pytest.mark.slow
def test_data_parallel_training_is_perturbed_and_unchanged(scripts, shell):
    wrapped = "model = nn.parallel.DistributedDataParallel(model)\noptimizer ="
    path = scripts.write(DATA_PARALLEL + FAULTY["variance by moments"][1].replace("optimizer =", wrapped))

    def job(store, *command):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda rank: shell(*command, path, rank, scripts.folder / store), range(2)))

    plain, watched = job("first", "python"), job("second", "probe", "run", "--perturb=all", "--perturb-backward")
    assert [each.stdout for each in watched] == [each.stdout for each in plain] != ["", ""]
    said = "".join(each.stderr for each in watched)
    assert ("warning[precision-cancellation]" in said, "not watched" in said) == (True, False)
