import contextlib
import io
import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import probe_lsp
from probe_lsp.analysis.recordings import entries
from probe_lsp.analysis.run import Run
from probe_lsp.cli.main import main
from probe_lsp.errors import OptionError
from probe_lsp.msprobe import PrecisionDebugger, seed_all
from probe_lsp.msprobe.config import read_config
from probe_lsp.msprobe.translation import translate
from probe_lsp.recording_plan import plan_from
from probe_lsp.selection import Names
from probe_lsp.trace import layout
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Perturbed

DUMPS = Path(__file__).parent.parent / "msprobe-dumps"
FOLDERS = sorted(each.parent.name for each in DUMPS.glob("v*/config.json"))


def switched(name):
    return (DUMPS / name).read_text().replace("from msprobe.pytorch import", "from probe_lsp.msprobe import")


@pytest.fixture
def run_with(scripts, monkeypatch):
    """Runs one of msprobe's scripts with only its import changed, or a script of the test's own."""
    monkeypatch.chdir(scripts.folder)

    def run(config, *arguments, script="train.py", source=None):
        if isinstance(config, dict):
            Path("config.json").write_text(json.dumps({"dump_path": "dump"} | config))
        path = scripts.write(source) if source else scripts.folder / script
        if not source:
            path.write_text(switched(script))
        file = "config.json" if isinstance(config, dict) else str(DUMPS / config / "config.json")
        monkeypatch.setattr(sys, "argv", [script, file, *arguments])
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            try:
                result = scripts.plain(path)
            finally:
                probe_lsp.stop()
                if torch.distributed.is_initialized():
                    torch.distributed.destroy_process_group()
        result.stderr, result.directory = stderr.getvalue(), layout.find_run(scripts.folder / "dump")
        result.report = Run(result.directory).report()
        return result

    return run


def listed(run):
    return list(entries(run.directory, Names("*"), plan_from("", {}), pytest.fail))


def names(run):
    return [each.call.module if each.call.kind == "module" else each.call.name for each in listed(run)]


def dumped(folder, step=1):
    [file] = DUMPS.glob(f"{folder}/dump/step{step}/*/dump.json")
    return json.loads(file.read_text())["data"]


@pytest.mark.parametrize("folder", [each for each in FOLDERS if "free" not in each])
def test_every_config_gives_its_expected_finding(run_with, folder):
    is_faulty = folder.endswith("nan")
    script = "train_v1.py" if folder.startswith("v1") else "train.py"
    run = run_with(folder, *["--fault"] * is_faulty, *["--save"] * ("debug" in folder), script=script)
    seen = [(each.rule, each.step, each.location.line, each.op, each.module) for each in run.findings]
    assert (seen, run.report.gaps) == ([("nonfinite-forward", 1, 23, "log", "gate")] * is_faulty, [])
    assert ("no effect" in run.stderr) == ("overflow" in folder)
    if "debug" in folder:
        watched = probe_lsp.load("watched", run.directory)
        assert [(each.step, each.outputs["step"]) for each in watched] == [(0, 0), (1, 1)]
        assert [each.outputs[0].stats.nan for each in listed(run)] == [0, 1]
    elif "overflow" in folder:
        assert (listed(run), (run.directory / run.findings[0].tensors).is_file()) == ([], True)
    else:
        config = json.loads((DUMPS / folder / "config.json").read_text())
        steps = config["step"] or [0, 1]
        kinds = {"L0": {"module"}, "L1": {"operator"}, "mix": {"module", "operator"}}[config["level"]]
        assert ({each.step for each in listed(run)}, {each.call.kind for each in listed(run)}) == (set(steps), kinds)


@pytest.mark.parametrize(("folder", "dtype"), [("bf16", "bfloat16"), ("fp32", "float32"), ("backward", "bfloat16")])
def test_free_benchmark_raises_no_false_alarm(run_with, folder, dtype):
    run = run_with(f"v8-free-benchmark-{folder}", dtype, script="healthy.py")
    # With weights in bfloat16, its LayerNorm does lose every update.
    assert {each.rule for each in run.findings} <= ({"lost-update"} if dtype == "bfloat16" else set())
    perturbed = [each for each in read_records(*layout.processes(run.directory)) if isinstance(each, Perturbed)]
    assert [(each.step, each.mode) for each in perturbed] == [(step, "bit_noise") for step in range(3)]
    assert any(call.phase == "backward" for call in perturbed[0].calls) == (folder == "backward")


def test_checksums_are_msprobes_own(run_with):
    theirs = [each for key, each in dumped("v26-md5-clean").items() if key.endswith(".forward") and "add_." not in key]
    ours = [each for each in listed(run_with("v26-md5-clean")) if each.call.kind == "operator"]
    # Results may differ in their last bits from one processor to another, but the random batch does not.
    assert f"{ours[0].inputs[0].checksum:08x}" == theirs[0]["input_args"][0]["md5"]
    assert [each.outputs[0].stats.max for each in ours] == pytest.approx([each["output"][0]["Max"] for each in theirs])


def test_tensors_are_msprobes_own(run_with):
    run = run_with("v26-tensor-clean")
    assert names(run) == ["tanh", "add", "log"]
    [folder], [log] = DUMPS.glob("v26-tensor-clean/dump/step1/*/dump_tensor_data"), probe_lsp.load("log", run.directory)
    ours = {"forward.input": log.inputs[0], "forward.output": log.value}
    for side, tensor in (ours | {"backward.input": log.gradient, "backward.output": log.input_gradients[0]}).items():
        torch.testing.assert_close(tensor, torch.load(folder / f"Torch.log.0.{side}.0.pt", weights_only=True))


def test_every_name_in_a_dump_selects_its_call(run_with):
    keys = [key for key in dumped("v26-mix-clean") if ".forward" in key and "add_." not in key]
    run = run_with({"level": "mix", "step": [1], "statistics": {"tensor_list": keys}})
    assert len(keys) == len(listed(run)) - 1 == 10
    assert all(each.outputs[0].file for each in listed(run))
    assert "matched" not in run.stderr


@pytest.mark.parametrize(
    ("level", "section", "expected"),
    [
        ("mix", {"list": ["gate", "linear.1"]}, ["gate", "tanh", "add", "log", "mul", "linear"]),
        ("L1", {"list": ["gate", "Tensor."]}, ["add", "mul"]),
        ("L0", {"list": ["Linear"]}, ["fc1", "fc2"]),
        ("L1", {"scope": ["Torch.log.0.forward", "Functional.linear.1.forward"]}, ["log", "mul", "linear"]),
        ("L1", {"scope": ["Torch.log.0.backward", "Torch.tanh.0.backward"]}, ["tanh", "add", "log"]),
        ("L0", {"scope": ["Module.fc1.Linear.forward.0", "Module.gate.LogGate.forward.0"]}, ["fc1", "gate"]),
    ],
)
def test_list_and_scope(run_with, level, section, expected):
    assert names(run_with({"level": level, "step": ["1-3"], "statistics": section})) == expected


def test_structure_and_data_mode(run_with):
    assert not any(each.outputs[0].stats for each in listed(run_with({"task": "structure"})))
    last = listed(run_with({"statistics": {"data_mode": ["backward", "input"]}}))[-1]
    assert (last.outputs[0].stats, last.outputs[0].gradients[0].stats.max, last.inputs[0].gradients) == (None, 1, [])


def test_grad_probe_needs_neither_start_nor_step(run_with):
    source = """
        from probe_lsp.msprobe import PrecisionDebugger
        debugger = PrecisionDebugger("config.json")
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        debugger.monitor(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            optimizer.zero_grad()
            model(torch.randn(3, 2)).sum().backward()
            optimizer.step()
    """
    section = {"param_list": ["1.weight"], "bounds": [-1, 0, 1]}
    run = run_with({"task": "grad_probe", "step": [1, 3], "grad_probe": section}, source=source)
    assert [(each.step, each.call.module) for each in listed(run)] == [(1, "1"), (3, "1")]
    assert listed(run)[-1].inputs[1].gradients[0].stats.max == run.scope["model"][1].weight.grad.max()
    assert "config.json: grad_probe.bounds has no effect: no histograms" in run.stderr


@pytest.mark.parametrize("task", ["acc_check", pytest.param("run_ut", marks=pytest.mark.slow)])
def test_acc_check_leaves_a_run_to_check(run_with, task, capsys):
    run = run_with({"task": task, task: {"white_list": [], "black_list": ["log"]}})
    assert f"probe check {run.directory}" in run.stderr
    assert f"{task}.black_list has no effect" in run.stderr
    assert "white_list" not in run.stderr
    assert main(["check", str(run.directory)]) == 0
    assert "agree with float64" in capsys.readouterr().out


@pytest.mark.parametrize("is_msprobes", [False, True])
def test_diff_check_finds_and_saves_the_first_call_that_differs(run_with, is_msprobes):
    bench = DUMPS / "v26-mix-clean" / "dump" if is_msprobes else run_with("v26-md5-clean").directory
    config = {"task": "diff_check", "level": "mix", "diff_check": {"bench_path": str(bench), "diff_nums": 1}}
    run_with(config).assert_quiet()
    run = run_with(config, "--fault")
    [finding] = [each for each in run.findings if each.rule.startswith("compare")]
    assert (finding.step, finding.location.line) == (1, 22)


def test_fix_changes_the_listed_calls(run_with):
    section = {"handler_type": "fix", "list": ["Torch.log.0.forward"]}
    assert "*log* changed" in run_with({"task": "free_benchmark", "free_benchmark": section}, "--bf16").stderr


def test_start_stop_module_dump_and_custom_apis(run_with):
    source = """
        import types
        from probe_lsp.msprobe import PrecisionDebugger, module_dump, module_dump_end
        PrecisionDebugger("config.json")
        PrecisionDebugger(task="nan_check")
        kernels = types.SimpleNamespace(twice=lambda x: torch.from_numpy(x.detach().numpy() * 2))
        original = kernels.twice
        PrecisionDebugger.register_custom_api(kernels, "twice", "Mine")
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
            def forward(self, x):
                x = self.a(x).cos()
                PrecisionDebugger.start()
                module_dump(self.b, "unit")
                x = self.b(x)
                module_dump_end()
                x = x + kernels.twice(x)
                PrecisionDebugger.stop()
                return x.sin()
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        PrecisionDebugger.set_init_step(500)
        for step in range(500, 504):
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            PrecisionDebugger.step()
        PrecisionDebugger.restore_custom_api(kernels, "twice")
    """
    config = {"task": "tensor", "step": [500, 502], "tensor": {"list": ["Mine.twice", "add", "linear", "sin", "cos"]}}
    run = run_with(config, source=source)
    run.assert_quiet()
    expected = [(step, name) for step in (500, 502) for name in ("unit", "twice", "add")]
    assert [(each.step, each.call.name) for each in listed(run)] == expected
    twice = probe_lsp.load("twice", run.directory)[0]
    assert torch.equal(twice.value, 2 * twice.inputs[0])
    assert run.scope["kernels"].twice is run.scope["original"]


def test_token_range_and_a_step_of_the_programs_own(run_with):
    source = """
        from probe_lsp.msprobe import PrecisionDebugger
        debugger, model = PrecisionDebugger("config.json"), nn.Embedding(9, 9).eval()
        for request in range(3):
            debugger.start(model, token_range=[1, 2])
            for token in range(4):
                with torch.no_grad():
                    model(torch.tensor([[request + token]]))
            debugger.stop()
            debugger.step()
    """
    run = run_with({"level": "L0", "step": [1]}, source=source)
    assert [(each.call.token, each.inputs[0].stats.max) for each in listed(run)] == [(1, 2), (2, 3)]


@pytest.mark.slow
def test_forked_ranks_give_the_expected_finding(shell, tmp_path):
    launcher = """
def rank(number):
    os.environ.update(RANK=str(number), WORLD_SIZE="2")
    dist.init_process_group = functools.partial(dist.init_process_group, store=dist.FileStore("store"), rank=number, world_size=2)
    main()
import functools
PrecisionDebugger(sys.argv[1])
torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
"""
    (tmp_path / "train.py").write_text(switched("train.py").partition("if __name__")[0] + launcher)
    result = shell("python", "train.py", DUMPS / "v26-2rank-nan" / "config.json", "--fault")
    run = layout.find_run(tmp_path / "dump")
    assert [(each.rank, each.step, each.location.line) for each in Run(run).report().findings] == [(1, 1, 23)], (
        result.stderr
    )
    reduced = probe_lsp.load("all_reduce", run)
    assert {(each.step, each.rank, each.line) for each in reduced} == {(1, 0, 57), (1, 1, 57)}


@pytest.mark.slow
def test_a_llama_trains_to_the_same_bits_at_level_mix(run_with, scripts):
    source = """
        from transformers import LlamaConfig, LlamaForCausalLM
        from probe_lsp.msprobe import PrecisionDebugger
        model = LlamaForCausalLM(LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2))
        optimizer = torch.optim.AdamW(model.parameters())
        debugger = PrecisionDebugger("config.json")
        for step in range(3):
            ids = torch.randint(64, (2, 8))
            debugger.start(model)
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            debugger.stop(); debugger.step()
    """
    plain = scripts.plain("\n".join(line for line in source.splitlines() if "debugger" not in line))
    run = run_with({"task": "tensor", "level": "mix"}, source=source)
    run.assert_quiet()
    assert all(map(torch.equal, plain.scope["model"].parameters(), run.scope["model"].parameters(), strict=True))
    assert len(probe_lsp.load("LlamaRMSNorm", run.directory)) == 3 * 5


CONFIG = {
    "task": "tensor",
    "dump_path": "mes données/dump",
    "step": [0, "4-6"],
    "level": "L0",
    "tensor": {"list": ["fc"]},
}
TEXT = json.dumps(CONFIG, indent=2, ensure_ascii=False)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("task", "Task").replace("tensor", "TENSOR").replace('"L0"', '" l0"').encode(),
        TEXT.replace("    0,", '"0",').replace("4-6", "4 - 6").encode(),
    ],
)
def test_a_config_as_people_save_it(tmp_path, content):
    (file := tmp_path / "ma config é.json").write_bytes(content)
    result = translate(read_config(file))
    seen = (result.detail, result.dump_path, result.choices["steps"], result.choices["only"], result.listed)
    assert (seen, result.notes) == (("tensors", "mes données/dump", "0,4-6", ["modules"], ["fc"]), [])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (TEXT.encode("cp1252"), "is not UTF-8"),
        (b'{"task": "tensor",\n}', "config.json:.* is not JSON"),
        (b"", "is not JSON"),
        (b"[]", "must hold an object"),
        (b'{"step": [1], "Step": [2]}', "step is given twice"),
        (rb'{"dump_path": "C:\temp"}', "dump_path has a control character"),
        (b'{"task": "nan_check"}', "task nan_check reads a register of an NPU"),
        (b'{"level": "L2"}', "level L2 records the kernels of an NPU"),
        (b'{"task": "stats"}', 'task must be one of statistics, .*, not "stats"'),
        (b'{"step": ["6-4"]}', 'step must be a list of numbers .*, not "6-4"'),
        (b'{"rank": [true]}', "rank must be a list of numbers .*, not true"),
        (b'{"statistics": {"data_mode": ["both"]}}', "statistics.data_mode must be one of"),
        (b'{"statistics": {"scope": ["a", "b", "c"]}}', "statistics.scope must be the full names"),
        (b'{"task": "", "tensor": {}}', "task is missing"),
        (b'{"task": "diff_check"}', "diff_check.bench_path is missing"),
    ],
)
def test_a_bad_config_is_refused_before_anything_starts(tmp_path, content, said):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(OptionError, match=said):
        PrecisionDebugger(tmp_path / "config.json", dump_path=tmp_path / "dump" if b"dump" not in content else None)
    assert not (tmp_path / "dump").exists()


def test_each_key_without_effect_is_named(run_with):
    config = {
        "task": "statistics",
        "levle": "L0",
        "risk_level": "CORE",
        "load": {"path": "x"},
        "async_dump": True,
        "tensor": {"list": ["x"]},
    }
    stderr = run_with(config | {"statistics": {"slice": [{"dim": 0}], "list": ["Tanh", "log"]}}).stderr
    named = [line.split()[2] for line in stderr.splitlines() if "has no effect" in line]
    assert sorted(named) == ["levle", "load", "risk_level", "statistics.slice"]
    assert "is it level?" in stderr
    assert "no call matched 'Tanh' in list" in stderr


def test_seed_all(monkeypatch):
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
        monkeypatch.setattr(torch.nn.functional, name, getattr(torch.nn.functional, name))
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    draws = []
    for seed in (1, 1, 2):
        seed_all(seed, rm_dropout=True)
        draws.append((random.random(), np.random.rand(), torch.rand(1).item()))
    assert draws[0] == draws[1]
    assert not set(draws[0]) & set(draws[2])
    assert torch.nn.Dropout(0.9)(torch.ones(99)).min() == 1
