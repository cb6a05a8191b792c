import gc
import json
import math
import re
import sys
import threading
import zlib
from pathlib import Path

import pytest
import torch

import probe_lsp
from probe_lsp.analysis.recordings import entries
from probe_lsp.capture.recording import shelf
from probe_lsp.cli.main import main
from probe_lsp.errors import OptionError, TraceError
from probe_lsp.recording_plan import plan_from
from probe_lsp.selection import Names
from probe_lsp.trace import layout
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.recorded import RECORDED, read_recorded
from probe_lsp.trace.records import Deep, Graph

MODEL = """
    import probe_lsp
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.drop = nn.Linear(6, 6), nn.Dropout(0.2)
        def forward(self, x):
            h = self.fc(x)
            h.relu_()
            return x + self.drop(h)
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(6, 3)
        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return self.head(x)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
"""
TRAINING = (
    MODEL
    + """
    kept = []
    for step in range(6):
        x, y = torch.randn(4, 6), torch.randint(3, (4,))
        logits = model(x)
        logits.retain_grad()
        loss = F.cross_entropy(logits, y)
        loss.backward()
        kept.append((x, model.head.weight.detach().clone(), model.head.weight.grad.clone(), logits))
        optimizer.step()
        optimizer.zero_grad()
"""
)


def listed(run):
    return list(entries(run.directory, Names("*"), plan_from("", {}), pytest.fail))


def calls(run):
    return [f"{each.call.module}:{each.call.name}" for each in listed(run)]


def test_tensors_and_gradients_are_the_programs_own(anywhere):
    run = anywhere.watched(TRAINING, record="tensors", record_steps="0,4-5", record_modules="head")
    run.assert_quiet()
    loaded = probe_lsp.load("head", run.directory)
    assert [each.step for each in loaded] == [0, 4, 5]
    for call in loaded:
        _, weight, weight_gradient, logits = run.scope["kept"][call.step]
        assert torch.equal(call.inputs["weight"], weight.cpu())
        assert torch.equal(call.input_gradients["weight"], weight_gradient.cpu())
        assert torch.equal(call.value, logits.cpu())
        assert torch.equal(call.gradient, logits.grad.cpu())
    assert re.search(r"recorded 6 calls, with \d+ tensors: probe show", run.stderr)


def test_a_call_that_writes_is_recorded_before_and_after(scripts):
    run = scripts.watched(TRAINING, record="tensors", record_steps=1, record_ops="relu")
    call = probe_lsp.load("relu", run.directory)[0]
    assert call.inputs[0].min() < 0
    assert torch.equal(call.value, call.inputs[0].relu())
    assert torch.equal(call.input_gradients[0], call.gradient * (call.inputs[0] > 0))


def test_a_write_that_leaves_the_version_alone_is_seen(scripts):
    source = """
        class Doubling(nn.Linear):
            def forward(self, x):
                h = x.exp()
                h[:1].mul_(2)
                return h.sum()
        with torch.inference_mode():
            Doubling(1, 1)(torch.zeros(2))
    """
    run = scripts.watched(source, record="tensors")
    assert probe_lsp.load("exp", run.directory)[0].value.tolist() == [1, 1]
    assert probe_lsp.load("sum", run.directory)[0].inputs[0].tolist() == [2, 1]


def test_what_a_collective_wrote_is_recorded(scripts):
    source = """
        import torch.distributed as dist
        class Gathering(nn.Linear):
            def forward(self, x):
                h = x.exp()
                dist.all_reduce(h, dist.ReduceOp.SUM)
                # What a second rank would have added, written as a collective writes it.
                dist.all_reduce(h, async_op=True).wait()
                np.from_dlpack(h)[:] += 1
                return h.sum()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            Gathering(1, 1)(torch.zeros(2))
        finally:
            dist.destroy_process_group()
    """
    directory = scripts.watched(source, record="tensors").directory
    waited_for, unfinished = probe_lsp.load("all_reduce", directory)
    assert (waited_for.outputs[0].tolist(), len(unfinished.outputs)) == ([1, 1], 0)
    assert probe_lsp.load("sum", directory)[0].inputs[0].tolist() == [2, 2]


BLOCK = ["{0}:Block", "{0}.fc:Linear", "{0}.fc:linear", "{0}:relu_", "{0}.drop:Dropout", "{0}.drop:dropout", "{0}:add"]


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({"modules": "blocks.1"}, [each.format("blocks.1") for each in BLOCK]),
        ({"modules": "Linear", "only": "modules"}, ["blocks.0.fc:Linear", "blocks.1.fc:Linear", "head:Linear"]),
        ({"modules": "blocks.0", "ops": ["lin*", "add"]}, ["blocks.0.fc:linear", "blocks.0:add"]),
        ({"ops": "cross_entropy"}, [":cross_entropy"]),
        ({"range": "add#1..head", "only": "operators"}, ["blocks.1:add", "head:linear"]),
        ({"range": "relu..Dropout", "only": "modules"}, ["blocks.0.drop:Dropout", "blocks.1.drop:Dropout"]),
        ({"range": "..blocks.0.fc", "only": "modules"}, ["Net:Net", "blocks.0:Block", "blocks.0.fc:Linear"]),
    ],
)
def test_calls_are_chosen_by_pattern_and_range(scripts, choices, expected):
    options = {f"record_{name}": value for name, value in choices.items()}
    assert calls(scripts.watched(TRAINING, record_steps=4, **options)) == expected


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("forward", {"input", "output"}),
        ("forward,outputs", {"output"}),
        ("backward", {"input gradient", "output gradient"}),
        ("backward,inputs", {"output gradient"}),
        ("outputs", {"output", "input gradient"}),
    ],
)
def test_sides(scripts, only, expected):
    run = scripts.watched(TRAINING, record="tensors", record_steps=0, record_ops="cross_entropy", record_only=only)
    [entry] = listed(run)
    sides = {"input": entry.inputs[0], "output": entry.outputs[0]}
    seen = {name for name, each in sides.items() if each.stats}
    assert seen | {f"{name} gradient" for name, each in sides.items() if each.gradients} == expected
    [(_, recorded)] = read_recorded(*layout.processes(run.directory))
    # The labels are an input too.
    assert sum(each is not None for each in recorded.files) == len(expected) + ("input" in expected)


@pytest.mark.parametrize(("detail", "held"), [("structure", 0), ("statistics", 1), ("checksums", 2), ("tensors", 3)])
def test_each_detail_adds_to_the_last(scripts, detail, held):
    run = scripts.watched(TRAINING, record=detail, record_steps=2, record_modules="Net", record_only="modules")
    x, value = run.scope["kept"][2][0], listed(run)[0].inputs[0]
    assert (value.dtype, value.shape) == ("float32", (4, 6))
    assert [each is not None for each in (value.stats, value.checksum, value.file)] == [n < held for n in range(3)]
    assert value.checksum in (None, zlib.crc32(x.numpy().tobytes()))
    assert value.stats is None or value.stats.max == x.max()
    assert run.report.deep_steps == (held > 1)


def test_rows_name_their_nodes_in_the_deep_step(scripts):
    run = scripts.watched(TRAINING, record="checksums", record_steps=3)
    [process] = layout.processes(run.directory)
    [graph, deep] = [each for each in read_records(process) if isinstance(each, Graph | Deep)]
    [(outline, recorded)] = read_recorded(process)
    assert deep.step == recorded.step == 3
    for call in outline.calls:
        if call.module:
            row = call.outputs[0].row
            node = outline.rows[row].node
            assert call.kind == "module" or graph.nodes[node].op == call.name
            assert deep.values.rows()[node] == recorded.stats.rows()[row]


@pytest.mark.parametrize("options", [{"record": "tensors"}, {"record_modules": "fc", "record_only": "backward"}])
def test_training_is_bit_identical(anywhere, options):
    source = TRAINING + "    state = [*model.parameters(), torch.get_rng_state()]"
    plain, watched = anywhere.plain(source), anywhere.watched(source, **options)
    watched.assert_quiet()
    assert all(map(torch.equal, plain.scope["state"], watched.scope["state"], strict=True))
    assert not any(each._backward_hooks for each in watched.scope["model"].parameters())


def test_a_fault_outside_the_choice_is_found_and_its_replay_is_not_recorded(scripts):
    source = """
        import probe_lsp
        class Net(nn.Linear):
            def forward(self, x, shift):
                h = super().forward(x)
                probe_lsp.save(h, "h")
                return torch.log(h.tanh() + shift)  # culprit
        model = Net(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(4):
            model(torch.randn(8, 4), 0.0 if step == 3 else 2.0).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    run = scripts.watched(source, record_ops="linear", record_steps=3)
    run.assert_blames("forward", 3)
    linear, saved = listed(run)
    assert [len(each.gradients) for each in (linear.inputs[1], linear.outputs[0], saved.outputs[0])] == [1, 1, 1]


def test_steps_of_a_resumed_run_and_of_accumulation(scripts):
    source = """
        import probe_lsp
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        def train(steps):
            for _ in range(steps):
                optimizer.zero_grad()
                for _ in range(2):
                    model(torch.randn(3, 2)).square().sum().backward()
                optimizer.step()
        train(5)
        with probe_lsp.watch(FOLDER, record="tensors", record_steps=5, record_only="modules"):
            train(1)
            gradient = model.weight.grad.clone()
            train(1)
    """
    run = scripts.plain(source.replace("FOLDER", repr(str(scripts.folder))))
    first, second = probe_lsp.load("Linear", scripts.folder)
    assert first.step == second.step == 5
    assert torch.equal(first.input_gradients["weight"], run.scope["gradient"])


@pytest.mark.parametrize("critic_steps", [1, 2])
def test_steps_of_a_loop_with_two_optimizers(scripts, critic_steps):
    source = f"""
        generator, critic = nn.Linear(1, 1), nn.Bilinear(1, 1, 1)
        first, second = (torch.optim.Adam(each.parameters()) for each in (critic, generator))
        for step in range(8):
            number = torch.tensor([float(step)])
            fake = generator(number)
            critic(number, fake.detach()).backward()
            first.step()
            if step % {critic_steps} == {critic_steps} - 1:
                critic(number, fake).backward()
                second.step()
    """
    run = scripts.watched(source, record="tensors", record_steps="3,6-7", record_only="modules")
    loaded = probe_lsp.load("*", run.directory)
    assert all(each.step == each.inputs[0] for each in loaded)
    assert [each.step for each in loaded] == [3] * 3 + [6] * (4 - critic_steps) + [7] * 3
    assert loaded[0].gradient is not None


def test_tensors_past_the_limit_are_named_and_the_rest_goes_on(scripts, capsys):
    source = TRAINING.replace("6, ", "60, ").replace(" 6)", " 60)")
    run = scripts.watched(source, record="tensors", record_modules="fc", max_size="600kB")
    [gap] = run.report.gaps
    assert "do not fit in half of the size limit of 0.6MB: raise --max-size" in gap
    assert gap in run.stderr
    assert sum(each.stat().st_size for each in run.directory.rglob("*") if each.is_file()) < 600_000
    first, *_, last = probe_lsp.load("fc", run.directory)
    assert (first.inputs["weight"].shape, last.step) == ((60, 60), 5)
    with pytest.raises(TraceError, match="'weight' was left out"):
        last.inputs["weight"]
    assert main(["show", str(run.directory), "--steps", "5"]) == 0
    assert "NOT stored" in capsys.readouterr().out


def test_a_full_recording_ends_and_the_guard_goes_on(scripts):
    run = scripts.watched(TRAINING.replace("range(6)", "range(40)"), record="checksums", max_size="100kB")
    last = listed(run)[-1].step
    assert [gap.partition(":")[0] for gap in run.report.gaps] == [f"what was to be recorded from step {last + 1} on"]
    assert run.report.steps == 40 > run.report.deep_steps


def test_large_tensors_go_in_several_files_and_none_is_lost(scripts, monkeypatch):
    monkeypatch.setattr(shelf, "BYTES_IN_A_FILE", 1000)
    monkeypatch.setattr(shelf, "MOST_WAITING_BYTES", 1000)
    run = scripts.watched(TRAINING, record="tensors", record_steps=1)
    assert len(list(run.directory.glob("*/recorded-*.safetensors"))) > 3
    for entry, loaded in zip(listed(run), probe_lsp.load("*", run.directory), strict=True):
        assert entry.outputs[0].checksum == zlib.crc32(loaded.value.numpy().tobytes())


def test_a_disk_that_fails_ends_only_the_recording(scripts):
    source = TRAINING.replace(
        "        kept.append",
        "        if step == 0: (wait_for_the_process_folder() / 'recorded.msgpack').mkdir()\n        kept.append",
    )
    waiting = f"""
    import pathlib, time
    def wait_for_the_process_folder():
        while not (found := list(pathlib.Path({str(scripts.folder)!r}).glob("dumps/*/rank*"))):
            time.sleep(0.01)
        return found[0]
    """
    run = scripts.watched(waiting + source, record="statistics")
    assert "could not be written (Is a directory)" in run.report.gaps[0]
    assert run.report.steps == 6


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"record_modules": "head,atn"}, "no module matched 'atn'"),
        ({"record_ops": "sofmax"}, "recorded nothing: no operator matched 'sofmax'"),
        ({"record_range": "head..tail"}, "no call matched 'tail', which was to end the range"),
        ({"record_steps": "100"}, "recorded nothing: no chosen step or token was reached"),
    ],
)
def test_a_choice_that_fits_nothing_is_said(scripts, options, said):
    assert said in scripts.watched(TRAINING, **options).stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"record": "all"}, "record must be one of"),
        ({"record_ranks": "3-1"}, "'3-1' selects no ranks"),
        ({"record_only": "grads"}, "cannot record only 'grads'"),
        ({"record_range": "head"}, "'head' is no range of calls"),
        ({"record_range": "a#x..b"}, "is no range of calls"),
        ({"record_ops": "add", "record_only": "modules"}, "only modules are to be recorded"),
    ],
)
def test_bad_choices_are_refused(tmp_path, options, said):
    with pytest.raises(OptionError, match=said):
        probe_lsp.start(tmp_path, **options)


def test_the_project_and_a_block_choose(scripts, monkeypatch):
    monkeypatch.chdir(scripts.folder)
    (scripts.folder / "pyproject.toml").write_text('[tool.probe]\nrecord-steps = [0, "4-5"]\nrecord-ops = ["add"]\n')
    source = (
        MODEL
        + """
    import contextlib
    for step in range(6):
        with probe_lsp.record("tensors", ops="relu", modules="blocks.1") if step == 3 else contextlib.nullcontext():
            loss = model(torch.randn(4, 6)).sum()
        loss.backward()
        optimizer.step()
    """
    )
    run = scripts.watched(source)
    expected = [(0, "add"), (0, "add"), (3, "relu_"), (4, "add"), (4, "add"), (5, "add"), (5, "add")]
    assert [(each.step, each.call.name) for each in listed(run)] == expected
    assert probe_lsp.load("relu", run.directory)[0].gradient.shape == (4, 6)
    assert {each.step for each in listed(scripts.watched(source, record="off"))} == {3}


GENERATION = """
    class Model(nn.Embedding):
        def forward(self, ids, cache=None):
            return super().forward(ids)[:, -1]
    class Cache(list):
        def get_seq_length(self):
            return len(self)
    model = Model(9, 9).eval()
    with torch.no_grad():
        for prompt in ([1, 2, 3], [4, 5, 6, 7]):
            ids, cache = torch.tensor([prompt]), Cache()
            for _ in range(5):
                ids = torch.cat([ids, model(ARGUMENTS).argmax(-1, keepdim=True)], 1)
                cache.append(0)
"""


@pytest.mark.parametrize("arguments", ["ids", "ids[:, -4:]", "ids[:, -1:], cache"])
def test_tokens_count_from_each_prompt(scripts, arguments):
    run = scripts.watched(GENERATION.replace("ARGUMENTS", arguments), record_tokens="1,3-4", record_ops="embedding")
    seen = [(each.step, each.call.token) for each in listed(run)]
    assert seen == [(1, 1), (3, 3), (4, 4), (6, 1), (8, 3), (9, 4)]


def test_a_weight_that_does_not_change_is_stored_once(scripts):
    run = scripts.watched(GENERATION.replace("ARGUMENTS", "ids"), record="tensors", record_ops="embedding")
    assert len({each.inputs[1].file for each in listed(run)}) == 1
    assert torch.equal(probe_lsp.load("embedding", run.directory)[9].inputs[1], run.scope["model"].weight)


@pytest.mark.slow
def test_tokens_of_transformers_generate_in_a_training_step(scripts):
    source = """
        from transformers import LlamaConfig, LlamaForCausalLM
        model = LlamaForCausalLM(LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(2):
            for _ in range(2):
                ids = model.generate(torch.randint(3, 32, (1, 4)), min_new_tokens=12, max_new_tokens=12)
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    run = scripts.watched(source, record="tensors", record_tokens="0,11", record_modules="embed_tokens")
    run.assert_quiet()
    seen = [(each.token, each.inputs[0].shape[1]) for each in probe_lsp.load("embed_tokens", run.directory)]
    assert sorted(seen) == [(0, 4)] * 4 + [(11, 1)] * 4


def test_saved_values_and_their_steps(scripts):
    source = (
        MODEL
        + """
    kept = []
    for step in range(3):
        x = torch.randn(4, 6)
        if step: probe_lsp.save(x, "batch")
        logits = model(x)
        logits.retain_grad()
        probe_lsp.save({"logits": logits, "more": [step, 0.5, "é", None, np.arange(2)]}, "nest[0]")
        loss = logits.square().sum()
        loss.backward()
        optimizer.step()
        probe_lsp.save(loss.item(), "loss")
        kept.append((x, logits, loss.item()))
    """
    )
    run = scripts.watched(source)
    run.assert_quiet()
    batches, nests, losses = (probe_lsp.load(name, run.directory) for name in ("batch", "nest[0]", "loss"))
    kept = run.scope["kept"]
    assert [(each.step, each.value) for each in losses] == [(step, each[2]) for step, each in enumerate(kept)]
    assert [(each.step, torch.equal(each.value, kept[each.step][0]), each.gradient) for each in batches] == [
        (1, True, None),
        (2, True, None),
    ]
    [nest] = probe_lsp.load("nest[0]", run.directory, steps=2)
    assert (len(nests), [nest.value[f"more.{each}"] for each in range(4)]) == (3, [2, 0.5, "é", None])
    assert nest.value["more.4"].tolist() == [0, 1]
    assert torch.equal(nest.gradient["logits"], kept[2][1].grad)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_value_in_a_checkpoint_is_saved_once_with_its_gradient(scripts, is_reentrant):
    source = f"""
        import probe_lsp
        from torch.utils.checkpoint import checkpoint
        def part(x, factor):
            h = x.exp()
            probe_lsp.save(h, "h")
            return h.sin() * 0 + factor * h
        x = torch.zeros(2, requires_grad=True)
        sum(checkpoint(part, x, factor, use_reentrant={is_reentrant}) for factor in (2, 3)).sum().backward()
    """
    saved = probe_lsp.load("h", scripts.watched(source).directory)
    assert [(each.value.tolist(), each.gradient.tolist()) for each in saved] == [([1, 1], [2, 2]), ([1, 1], [3, 3])]


def test_the_output_of_an_evaluation_is_saved_with_its_gradient(tmp_path):
    with probe_lsp.watch(tmp_path):
        scores = torch.nn.Linear(2, 2).eval()(torch.ones(2))
        probe_lsp.save(scores, "scores")
        scores[1].backward()
    [saved] = probe_lsp.load("scores", tmp_path)
    assert (saved.step, saved.gradient.tolist()) == (0, [0, 1])


def test_each_save_takes_the_value_afresh(tmp_path):
    x = torch.zeros(1)
    with probe_lsp.watch(tmp_path):
        for _ in range(2):
            probe_lsp.save(x, "x")
            x.numpy()[0] += 1
    assert [each.value.item() for each in probe_lsp.load("x", tmp_path)] == [0, 1]


def test_a_program_loads_what_it_has_just_saved(tmp_path):
    with probe_lsp.watch(tmp_path):
        probe_lsp.save([0.1] * 1000, "curve")
        assert probe_lsp.load("curve")[0].value.tolist() == [0.1] * 1000


def test_a_huge_sparse_tensor_is_not_made_dense(tmp_path):
    with probe_lsp.watch(tmp_path, max_size="100TB") as run:
        probe_lsp.save(torch.sparse_coo_tensor([[0], [0]], [3.0], (1 << 20, 1 << 20), check_invariants=True), "graph")
    [entry] = entries(Path(run), Names("*"), plan_from("", {}), pytest.fail)
    assert (entry.outputs[0].stats.max, entry.outputs[0].is_left_out) == (3, True)


def test_odd_tensors_are_saved_or_named(tmp_path, capsys):
    base = torch.arange(6.0).view(2, 3)
    kept = {
        "bfloat16": base.bfloat16().t(),
        "complex": torch.complex(base, -base).conj(),
        "bool": base > 2,
        "empty": base[:0],
        "scalar": base[1, 1],
        "column": base[:1, 1],
        "expanded": base[0].expand(2, 3),
    }
    ring = [base.to_sparse(), torch.empty(2, dtype=torch.bits8), object(), math.nan, 1 << 70]
    ring.append(ring)
    with probe_lsp.watch(tmp_path):
        probe_lsp.save(kept, "kept")
        probe_lsp.save(ring, "\x1b[2Jring")
        thread = threading.Thread(target=probe_lsp.save, args=(base, "elsewhere"))
        thread.start()
        thread.join()
    first, second = probe_lsp.load(path=tmp_path)
    assert all(torch.equal(first.value[name], each) for name, each in kept.items())
    assert torch.equal(second.outputs[0], base)
    assert [second.outputs[each] for each in (2, 4)] == ["<object>", str(1 << 70)]
    assert base.untyped_storage().resizable()
    assert main(["show", str(tmp_path)]) == main(["show", str(tmp_path), "--format", "jsonl"]) == 0
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert "values cannot be read or stored" in out
    assert "values to save in a second thread" in out
    assert json.loads(out.splitlines()[-1], parse_constant=pytest.fail)["outputs"][3] == {"name": "3", "value": "nan"}


@pytest.mark.slow
def test_a_save_in_a_compiled_region_is_named_and_breaks_no_graph(scripts):
    source = """
        import probe_lsp
        class Net(nn.Linear):
            def forward(self, x):
                h = super().forward(x)
                probe_lsp.save(h, "h")
                return h.tanh()
        model = torch.compile(Net(2, 2), fullgraph=True, backend="aot_eager")
        model(torch.ones(2)).sum().backward()
    """
    run = scripts.watched(source, record="tensors")
    assert run.report.gaps == ["values to save inside a compiled region"]
    assert probe_lsp.load("Net", run.directory)[0].gradient.tolist() == [1, 1]


def test_a_loaded_tensor_is_the_callers_own(scripts):
    run = scripts.watched("import probe_lsp; probe_lsp.save(torch.ones(2), 'x')")
    [saved] = probe_lsp.load("x", run.directory)
    saved.value.zero_()
    assert saved.value.tolist() == [1, 1]


def test_show(scripts, capsys):
    run = scripts.watched(TRAINING, record="structure", record_steps="1-2", record_modules="drop")
    assert main(["show", str(run.directory), "--steps", "2", "--modules", "blocks.1"]) == 0
    assert capsys.readouterr().out.splitlines()[:6] == [
        "step 2",
        "  blocks.1.drop (Dropout)  train.py:11",
        "  │ in 0  float32[4, 6]",
        "  │ out   float32[4, 6]",
        "    dropout in blocks.1.drop  train.py:11",
        "    │ in 0         float32[4, 6]",
    ]
    assert main(["show", str(run.directory), "--name", "linear"]) == 1
    assert "fits these choices" in capsys.readouterr().err
    with pytest.raises(TraceError, match="was not recorded: use --record tensors"):
        probe_lsp.load("dropout", run.directory)[0].inputs[0]


def test_show_indents_a_call_only_under_a_module_that_it_is_in(scripts, capsys):
    source = "nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Sequential(nn.Tanh()))(torch.ones(2))"
    for choice in ("record_ops", "record_modules"):
        run = scripts.watched(source, record="structure", **{choice: "[Tt]anh"})
        main(["show", str(run.directory), "--name", "tanh" if choice == "record_ops" else "Tanh"])
        titles = [line for line in capsys.readouterr().out.splitlines() if "train.py" in line]
        assert [len(line) - len(line.lstrip()) for line in titles] == [2, 2]


def test_damage_costs_only_what_it_touches(scripts, capsys):
    run = scripts.watched(TRAINING, record="tensors", record_modules="head")
    [process] = layout.processes(run.directory)
    content = bytearray((process / RECORDED).read_bytes())
    content[len(content) // 2] ^= 0xFF
    (process / RECORDED).write_bytes(content[:-5])
    (process / "recorded-000000.safetensors").write_bytes(b"torn")
    with pytest.warns(match="damaged records"):
        loaded = probe_lsp.load("head", run.directory)
    assert len(loaded) == 4
    with pytest.raises(TraceError, match=r"cannot .*safetensors"):
        loaded[0].inputs[0]
    assert main(["show", str(run.directory)]) == 0
    assert "damaged" in capsys.readouterr().err


def test_flags_choose_ranks_and_a_plain_run_imports_nothing_for_it(shell, scripts):
    script = scripts.write(
        """
        import sys
        nn.Linear(2, 2)(torch.ones(2))
        print([name for name in sys.modules if name.startswith("probe") and ("recording" in name or "recorded" in name)])
        """
    )
    assert shell("probe", "run", script).stdout == "[]\n"
    result = shell("probe", "run", "--record-ranks", "0", "--record-ops", "linear", script)
    assert "recorded 1 call: probe show .probe/" in result.stderr
    assert "  linear in Linear  train.py:4\n" in shell("probe", "show").stdout


def test_only_chosen_ranks_record(scripts, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert {each.rank for each in listed(scripts.watched(TRAINING, record_ranks="0,2-3", record_steps=0))} == {2}
    run = scripts.watched(TRAINING, record_ranks="0-1")
    assert (listed(run), "recorded" in run.stderr) == ([], False)


@pytest.mark.slow
@pytest.mark.parametrize("case", sorted((Path(__file__).parents[1] / "cases").glob("*/")), ids=lambda case: case.name)
def test_a_recording_changes_neither_a_case_nor_its_findings(case, scripts, monkeypatch):
    monkeypatch.syspath_prepend(case)
    monkeypatch.delitem(sys.modules, "model", raising=False)
    outcomes = []
    for options in ({}, {"record_modules": "Linear,Conv*"}, {"record": "checksums", "record_steps": "3,20-/7"}):
        gc.collect()
        run = scripts.watched(case / "train.py", "auto", **options)
        outcomes.append((run.stdout, [(each.id, each.step) for each in run.findings], run.report.gaps))
    assert outcomes[0] == outcomes[1] == outcomes[2]
