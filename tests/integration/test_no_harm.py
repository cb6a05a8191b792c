"""With probe, and even after a replay, a run is what it would have been."""

import gc
import textwrap
import traceback
import warnings
import weakref

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks

import probe_lsp
from probe_lsp.capture import guard

FINGERPRINT = """
def fingerprint(*things):
    print(torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: (t._version, t.tolist()), things))
    print(torch.rand(1, device="cpu").item(), torch.rand(1).item(), random.random(), np.random.rand())
"""

STATEFUL = """
seen, passes = [], 0
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("average", torch.zeros(4))
        self.generator = torch.Generator(DEVICE).manual_seed(1)
        self.history, self.calls, self.memory = [], 0, torch.zeros(4)

    def forward(self, x, bad):
        global passes
        passes += 1
        print("forward", passes)
        self.calls += 1
        self.history.append(self.calls)
        h = F.dropout(self.norm(self.layer(x)), 0.3) + torch.randn(4, generator=self.generator)
        h = h * random.random() + np.random.rand()
        self.average.lerp_(h.detach().mean(0), 0.1)
        self.memory = self.memory + h.detach().sum(0)
        self.norm.bias.data = self.norm.bias.data * 0.99
        return {result}

model = Net()
model.layer.register_forward_hook(lambda *_: seen.append(len(seen)))
model.norm.weight.register_post_accumulate_grad_hook(lambda _: print("accumulated"))
optimizer = torch.optim.Adam(model.parameters())
for step in range(8):
    loss = model(torch.randn(5, 4), step == 5).sum()
    {read}
    loss.backward()
    fingerprint([p.grad for p in model.parameters()], model.state_dict(), model.memory)
    print(model.calls, model.history, seen, passes, model.generator.get_state().sum())
    if step != 5:
        optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("rule", "result", "read"),
    [
        ("forward", "h + (torch.ones(1) - 9 * bad).log()  # culprit", ""),
        ("forward", "h + (torch.ones(1) - 9 * bad).log()  # culprit", "loss.item()"),
        ("backward", "(h * h * (not bad) + (not bad)).sqrt()  # culprit", ""),
        (
            "backward",
            "torch.utils.checkpoint.checkpoint(lambda h: (h * h * (not bad) + (not bad)).sqrt(), h, use_reentrant=True)"
            "  # culprit",
            "",
        ),
    ],
)
def test_a_replay_leaves_every_state_as_it_would_have_been(rule, result, read, anywhere):
    source = "import torch.utils.checkpoint" + FINGERPRINT + STATEFUL.format(result=result, read=read)
    run = anywhere.watched(source)
    run.assert_blames(rule, 5)
    assert run.stdout == anywhere.plain(source).stdout


def test_a_replay_leaves_the_state_of_a_weights_gradient_hook_alone(scripts):
    source = """
        class Clipper:
            calls = 0
            def clip(self, gradient):
                self.calls += 1
        layer, clipper, seen = nn.Linear(2, 2), Clipper(), []
        layer.weight.register_hook(clipper.clip)
        layer.bias.register_hook(lambda gradient: seen.append(1))
        (layer(torch.ones(2)) * 0).sqrt().sum().backward()  # culprit
    """
    run = scripts.watched(source)
    run.assert_blames("backward", 0)
    assert (run.scope["clipper"].calls, run.scope["seen"]) == (1, [1])


HEALTHY = {
    "transformer, then its fused evaluation": """
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        optimizer = torch.optim.AdamW(model.parameters())
        padding = torch.arange(6) >= torch.tensor([[6], [3]])
        for step in range(4):
            optimizer.zero_grad()
            model(torch.randn(2, 6, 8), src_key_padding_mask=padding).prod(-1).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        with torch.no_grad():
            extra = model.eval()(torch.randn(2, 6, 8), src_key_padding_mask=padding)
    """,
    "packed recurrence and sparse embeddings": """
        model = nn.ModuleList([nn.Embedding(9, 4, sparse=DEVICE == "cpu"), nn.LSTM(4, 4)])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            optimizer.zero_grad()
            packed = nn.utils.rnn.pack_padded_sequence(model[0](torch.randint(9, (5, 2))), torch.tensor([5, 3], device="cpu"))
            output, (extra, _) = model[1](packed)
            output.data.sum().backward()
            optimizer.step()
    """,
    "lazy modules, scripts and torch.func": """
        script, trace = (getattr(torch.jit, name, lambda module, *_: module) for name in ("script", "trace"))
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), script(nn.Linear(4, 2)))
        model(torch.randn(3, 5))
        optimizer = torch.optim.RMSprop(model.parameters())
        for step in range(4):
            optimizer.zero_grad()
            model(torch.randn(3, 5)).sum().backward()
            optimizer.step()
            extra = torch.vmap(torch.func.grad(lambda x: model[0](x).sin().sum()))(torch.randn(3, 5))
        traced = trace(model[0], torch.randn(3, 5))
        print(torch.fx.symbolic_trace(model[0]).code, traced(torch.ones(1, 5)))
        print(torch.export.export(model[0], (torch.ones(1, 5),)).graph)
    """,
    "views of weights that outlive an update": """
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with torch.no_grad():
            row = model.weight[0]
        for step in range(4):
            optimizer.zero_grad()
            model(torch.randn(3, 4)).sum().backward()
            optimizer.step()
            with torch.no_grad():
                model.weight[1].zero_()
                extra = row.mul_(0.5) * 2
    """,
    "the user's own modes, and swapped tensors": """
        from torch.utils.flop_counter import FlopCounterMode
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            optimizer.zero_grad()
            with torch.device(DEVICE), FlopCounterMode(display=False) as counter:
                F.linear(model(torch.randn(3, 4)), model.weight).sum().backward()
            optimizer.step()
            print(counter.get_total_flops())
            extra = torch.randn(2) * 2
            torch.utils.swap_tensors(extra, torch.zeros(2))
        with torch.device("meta"):
            print(nn.Linear(2, 2)(torch.ones(2)).shape)
    """,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("deep", ["never", "auto", "always"])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_bit_identical(name, deep, anywhere):
    source = (
        FINGERPRINT + textwrap.dedent(HEALTHY[name]) + "fingerprint(model.state_dict(), optimizer.state_dict(), extra)"
    )
    run = anywhere.watched(source, deep)
    run.assert_quiet()
    assert run.report.steps == 4
    assert run.stdout == anywhere.plain(source).stdout


LOOP = """
model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
optimizer = torch.optim.Adam(model.parameters())
for step in range(6):
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
"""


def test_a_pickled_model_holds_nothing_of_probe(scripts):
    source = LOOP + "import io; stream = io.BytesIO(); torch.save(model, stream)"
    pickled = scripts.watched(source, "always").scope["stream"].getvalue()
    assert b"probe" not in pickled
    assert len(pickled) == len(scripts.plain(source).scope["stream"].getvalue())


@pytest.mark.parametrize("deep", ["never", "always"])
def test_a_deleted_model_and_its_activations_are_freed(deep, scripts):
    source = """
    import weakref
    model = nn.Sequential(nn.Linear(3, 1_000_000), nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(6):
        optimizer.zero_grad()
        output = model(torch.randn(2, 3))
        reference, loss = weakref.ref(output), (output * 2).sum()
        del output
        loss.backward()
        assert reference() is None
        optimizer.step()
    with torch.no_grad():
        model(torch.randn(2, 3)).argmax()
    reference = weakref.ref(model[0].weight)
    del model, optimizer, loss
    import gc; gc.collect()
    assert reference() is None
    """
    scripts.watched(source, deep).assert_quiet()


def test_stop_removes_every_hook(tmp_path):
    def state():
        return (
            torch.nn.Module.__call__,
            torch.compile,
            torch.autograd._engine_run_backward,
            dict(vars(torch.autograd.function._SingleLevelFunction)),
            dict(vars(torch.optim.Optimizer)),
            len(_global_optimizer_pre_hooks),
            torch._C._len_torch_function_stack(),
        )

    before = state()
    with probe_lsp.watch(tmp_path) as run:
        assert state() != before
        assert probe_lsp.start(tmp_path) == run
        layer = torch.nn.Linear(2, 2)
        batch = torch.ones(2) * 2
        layer(batch)
    reference = weakref.ref(batch)
    del batch
    gc.collect()
    assert state() == before
    assert reference() is None


def test_a_fault_inside_probe_turns_it_off_with_one_line(scripts, monkeypatch):
    real = guard.Guard.finish_step

    def finish_step(self, number, *args):
        return real(self, number, *args) if number < 3 else 1 / 0

    monkeypatch.setattr(guard.Guard, "finish_step", finish_step)
    source = FINGERPRINT + LOOP + "fingerprint(model.state_dict())"

    run = scripts.watched(source, "auto")

    assert run.stdout == scripts.plain(source).stdout
    assert run.stderr.count("turned off by a fault of its own") == 1
    assert run.report.steps == 3
    assert "from step 3 on: probe turned off (ZeroDivisionError" in run.report.gaps[0]


@pytest.mark.parametrize("deep", ["never", "always"])
def test_caught_errors_and_warnings_point_where_they_would(deep, tmp_path):
    def observe():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(3))
        with pytest.raises(RuntimeError) as error:
            model(torch.ones(2, 2))
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.tensor(torch.ones(1))
            torch.nn.functional.mse_loss(torch.ones(2, 1), torch.ones(2))
        frames = [(each.filename, each.lineno) for each in traceback.extract_tb(error.tb)]
        return frames, [(each.filename, each.lineno) for each in caught]

    plain = observe()
    with probe_lsp.watch(tmp_path, deep=deep):
        assert observe() == plain


def test_an_unwritable_directory_is_refused_by_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(probe_lsp.errors.TraceError, match="cannot write traces"):
        probe_lsp.start(tmp_path / "file" / "dumps")
    with pytest.raises(ValueError, match="deep must be one of auto, always, never"):
        probe_lsp.start(tmp_path, deep="sometimes")
