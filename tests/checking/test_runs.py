from pathlib import Path

import numpy as np
import pytest
import torch

from probe_lsp.analysis.drawing import draw_like
from probe_lsp.analysis.run import Run
from probe_lsp.checking import recorded
from probe_lsp.checking.recorded import Program, Unrunnable
from probe_lsp.checking.runs import check_run
from probe_lsp.cli.main import main
from probe_lsp.errors import TraceError
from probe_lsp.numerics.statistics import measure
from probe_lsp.trace.calls import Call, Given, Input, Items, Made, Signature
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Operand

PROGRAM = """
class Shift(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 1)
    backward = staticmethod(lambda ctx, gradient: gradient)
model = nn.Sequential(
    nn.Embedding(50, 8), nn.Conv1d(6, 6, 3, stride=2), nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6), nn.ReLU(inplace=True),
    nn.Dropout(0.1), nn.Flatten(), nn.Linear(18, 5), nn.LayerNorm(5),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range({steps}):
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(torch.randint(50, (16, 6)))
    logits = torch.tanh(Shift.apply(logits.float()))
    labels = torch.randint(5, (16,)).masked_fill(torch.arange(16) < 3, -100)
    optimizer.zero_grad()
    F.cross_entropy(logits, labels, label_smoothing=0.1).backward()
    optimizer.step()
"""


def checked(run):
    return check_run(Run(run.directory), None, None, None, 0, lambda *progress: None)


def signatures(run):
    return [each for process in Run(run.directory).tails for each in read_records(process) if type(each) is Signature]


def test_a_call_is_recorded_once_with_all_its_arguments(scripts):
    few, many = (signatures(scripts.watched(PROGRAM.format(steps=steps), "always")) for steps in (1, 5))

    assert few == many
    assert [each.call.args[3] for each in many if each.op == "conv1d"] == [Items("tuple", (2,)), Items("tuple", (1,))]
    assert {each.call.autocast for each in many} == {"bfloat16", None}
    assert ("label_smoothing", 0.1) in many[-1].call.kwargs


def test_sound_operators_agree_and_the_rest_is_named(scripts, capsys):
    run = scripts.watched(PROGRAM.format(steps=2), "auto")

    assert main(["check", str(run.directory)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "all 10 distinct calls agree with float64 on the CPU, run on cpu",
        "  9 with gradients, 0 from saved tensors",
        "  1 passed over (dropout): it draws random numbers",
        "  not recorded, as they are not among torch's pure functions: apply",
    ]


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize(
    ("operator", "sloppy", "saying"),
    [
        (
            "tanh",
            lambda x: 2 * torch.sigmoid(2 * x.half() if x.dtype is torch.float32 else 2 * x).to(x.dtype) - 1,
            "the output",
        ),
        (
            "tanh_backward",
            lambda g, y: g * (1 - y * y) * (1.01 if g.dtype is torch.float32 else 1),
            "the gradient of input 0",
        ),
    ],
)
def test_a_wrong_operator_is_shown_on_its_line(operator, sloppy, saying, scripts, capsys):
    run = scripts.watched(PROGRAM.format(steps=2), "auto")

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(operator, sloppy, "CPU")
        assert main(["check", str(run.directory)]) == 2

    printed = capsys.readouterr().out
    assert f"train.py:14:14  torch.tanh: {saying} at" in printed
    assert "1 of 10 distinct calls differ" in printed


def test_a_findings_saved_tensors_are_used(scripts):
    run = scripts.watched("""
        weight = nn.Parameter(torch.full((4,), 30.0, dtype=torch.float16))
        F.soft_margin_loss(weight, -torch.ones(4, dtype=torch.float16)).backward()
    """)

    [(job, verdict)] = checked(run).failures

    assert verdict.what == "the output is inf and should be 30"
    assert run.findings[0].id in job.source


def test_bags_empty_memory_and_sums_of_logarithms_are_no_false_alarm(scripts):
    run = scripts.watched(
        """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.bags, self.norm = nn.EmbeddingBag(20, 6, mode="sum"), nn.LayerNorm(1, bias=False).bfloat16()
            def forward(self, ids):
                h = self.bags(ids, torch.arange(0, 400, 2))
                h = torch.empty_like(h).copy_(h) + self.norm(9 * h[:, :1].bfloat16())
                return F.ctc_loss(h[:, None].log_softmax(2), torch.randint(1, 6, (1, 30)), [200], [30])
        Model()(torch.randint(20, (400,))).backward()
        """,
        "auto",
    )

    report = checked(run)

    assert report.failures == []
    assert report.passed_over == {"its result is whatever the memory held": {"empty_like": 1}}


def test_a_dump_of_msprobes_is_refused_with_the_way_out(capsys):
    assert main(["check", str(Path(__file__).parents[1] / "msprobe-dumps" / "v26-mix-clean")]) == 1
    assert "run the program under `probe run`" in capsys.readouterr().err


def test_a_large_call_is_made_smaller(scripts, monkeypatch):
    monkeypatch.setattr(recorded, "MOST_ELEMENTS", 200)

    report = checked(scripts.watched(PROGRAM.format(steps=1), "auto"))

    assert (report.passed, report.made_smaller, report.failures) == (10, 6, [])


def test_a_run_without_deep_steps_is_no_pass(scripts):
    with pytest.raises(TraceError, match="only deep steps record"):
        checked(scripts.watched(PROGRAM.format(steps=1), "never"))


def test_a_trace_can_neither_name_another_function_nor_ask_for_much_memory():
    for function in ("torch.save", "torch.ops.aten.from_file.default", "os.system", "torch.ops.aten.log.missing"):
        with pytest.raises(Unrunnable):
            Program([Call(function, ())], Made(0))
    with pytest.raises(Unrunnable):
        Program([Call("torch.zeros", (1 << 40,), (("device", "cpu"),))], Made(0))
    repeat = Program([Call("torch.Tensor.repeat", (Given(0), 1 << 20, 1 << 20))], Made(0))

    assert not repeat.fits([Input("float32", (2,))])
    assert not repeat.fits([Input("float32", (1 << 40,))])


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x * 3 + 100_000,
        lambda x: x.relu(),
        lambda x: x.exp(),
        lambda x: x.masked_fill(x > 1, -torch.inf).masked_fill(x < -2, torch.nan),
        lambda x: (x * 10).long(),
    ],
)
def test_drawn_values_match_the_statistics(make):
    tensor = make(torch.randn(100, 100, generator=torch.Generator().manual_seed(0)))
    wanted = measure(tensor)

    drawn = draw_like(Operand(str(tensor.dtype)[6:], (100, 100), wanted), (100, 100), np.random.default_rng(0), True)

    found = measure(torch.from_numpy(drawn))
    assert (found.min, found.max, found.nan, found.neginf) == (wanted.min, wanted.max, wanted.nan, wanted.neginf)
    assert found.norm == pytest.approx(wanted.norm, rel=0.1)
    assert found.mean == pytest.approx(wanted.mean, abs=(wanted.max - wanted.min) / 100)
