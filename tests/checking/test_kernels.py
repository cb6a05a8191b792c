import enum
from pathlib import Path
from typing import Literal

import pytest
import torch
import torch.nn.functional as F
from honest_kernels import PAIRS
from planted_kernels import KERNELS

from probe_lsp.checking import KernelMismatch, check_kernel
from probe_lsp.checking.bench import Bench
from probe_lsp.checking.inference import Guesser
from probe_lsp.checking.judge import Limits
from probe_lsp.checking.shapes import parse_families
from probe_lsp.checking.subject import Subject
from probe_lsp.cli.main import main

# What is tried must not depend on how busy the machine is.
PATIENT = {"seconds": 3600, "device": "cpu"}
BRIEF = PATIENT | {"dtypes": ["float32"], "cases": 60}
slow = pytest.mark.slow
PLANTED = [
    ("swiglu", "tail", "float32", "the output at [64] is nan"),
    ("swiglu", "strides", "float32", ", strides ["),
    ("swiglu", "broadcasting", "float32", "the output at ["),
    ("swiglu", "gradient", "float32", "the gradient of gate"),
    ("swiglu", "gradient strides", "float32", "the incoming gradient is not contiguous"),
    ("swiglu", "writes input", "float32", "it writes to its input gate"),
    ("swiglu", "dtype", "bfloat16", "and the reference's is bfloat16[1]"),
    ("swiglu", "grid limit", "float32", "is 0 and should be"),
    ("softmax", "option", "float32", "dim = "),
    ("softmax", "padding", "float32", "should be 1,"),
    ("softmax", "overflow", "float32", "is nan"),
    ("softmax", "maximum starts at 0", "float32", "values far below 0"),
    ("layer_norm", "one-pass variance", "float32", "bits lost"),
    ("layer_norm", "square in half", "float16", "float16["),
    ("layer_norm", "eps", "float32", "should be"),
    ("matmul", "half accumulator", "bfloat16", "values all equal"),
    ("leaky_relu", "hides NaN", "float32", "is 0 and should be nan"),
    ("leaky_relu", "shared workspace", "float32", "also called on other data"),
]
TAKE_LONG = ("one-pass variance", "square in half", "maximum starts at 0", "grid limit")


def mismatch(kernel, reference, **options):
    with pytest.raises(KernelMismatch) as raised:
        check_kernel(kernel, reference, **options)
    return raised.value.report


def guessed(kernel, reference):
    bench = Bench(Subject(kernel, reference, [], {}), torch.device("cpu"), Limits(), lambda: None)
    return Guesser(bench, ["float32"], gradients=True).guess()


@pytest.mark.parametrize(
    ("name", "bug", "dtype", "saying"),
    [pytest.param(*each, id=each[1], marks=[slow] * (each[1] in TAKE_LONG)) for each in PLANTED],
)
def test_a_planted_bug_is_found(name, bug, dtype, saying):
    make, reference = KERNELS[name]
    cases = 30 if bug in ("grid limit", "half accumulator") else 200

    assert saying in str(mismatch(make(bug), reference, dtypes=[dtype], cases=cases, **PATIENT))


@pytest.mark.parametrize(("name", "dtype"), [("swiglu", "float16"), ("layer_norm", "float32")])
def test_a_correct_kernel_passes_briefly(name, dtype):
    make, reference = KERNELS[name]

    report = check_kernel(make(), reference, **BRIEF | {"dtypes": [dtype]})

    assert report.passed[dtype] > report.with_gradients > 50


@slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("name", "bug"), [each[:2] for each in PLANTED])
def test_the_defaults_find_each_planted_bug(name, bug, seed):
    make, reference = KERNELS[name]

    assert mismatch(make(bug), reference, seed=seed, **PATIENT).case


@slow
@pytest.mark.parametrize("name", [*KERNELS, *PAIRS])
def test_the_defaults_pass_each_correct_kernel(name):
    kernel, reference = PAIRS.get(name) or (KERNELS[name][0](), KERNELS[name][1])

    assert len(check_kernel(kernel, reference, **PATIENT).passed) == 3


def test_a_failure_is_shrunk_saved_and_rerun(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    file = Path(__file__).with_name("planted_kernels.py")
    against = ["--against", "planted_kernels:swiglu_reference", "--device", "cpu"]

    status = main(["check", f"{file}:swiglu_with_bad_tail", *against, "--save", "tail.safetensors", "--seconds=3600"])

    printed = capsys.readouterr().out
    assert (status, printed.count("= float32[65], values normal")) == (2, 2)
    assert printed.endswith("--device cpu --rerun tail.safetensors\n")
    assert [each.name for each in tmp_path.iterdir()] == ["tail.safetensors"]
    assert main(["check", "planted_kernels:swiglu_with_bad_tail", *against, "--rerun", "tail.safetensors"]) == 2
    assert main(["check", "planted_kernels:good_swiglu", *against, "--rerun", "tail.safetensors"]) == 0
    assert main(["check", "planted_kernels:good_swiglu", *against, "--save", "tail.safetensors"]) == 1
    assert "it exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        ("torch:exp", "--against"),
        ("--against torch:exp", "name the kernel"),
        ("--cases 5", "is for a kernel"),
        ("nowhere:f --against torch:exp", "No module named 'nowhere'"),
        ("torch:pi --against torch:exp", "is not a function"),
        ("torch:exp --against torch:exp --dtypes float17", "the dtypes must be among"),
        ("torch:exp --against torch:exp --mse nan", "mse must be 0 or more"),
        ("torch:exp --against torch:exp --device warp", "cannot compute on the device warp"),
        ("torch:exp --against torch:exp --input input=n,-1", "'-1' is not a dimension"),
        ("torch:exp --against torch:exp --input input=99999,99999", "more than 67,108,864 elements"),
        ("torch:exp --against torch:exp --rerun missing", "there is no file missing"),
        ("torch:exp --against torch.nn.functional:silu --input y=n", "there is no argument 'y'"),
        ("torch:rand_like --against torch:rand_like --input x=n --cases 1 --dtypes float32", "it draws random numbers"),
    ],
)
def test_bad_input_is_named(arguments, saying, capsys):
    assert main(["check", *arguments.split()]) == 1
    assert saying in capsys.readouterr().err


def test_declining_is_no_failure_and_tripping_is():
    def picky(x):
        assert x.is_contiguous(), "needs contiguous input"
        return x.view(-1).exp().view(x.shape)

    assert "AssertionError: needs contiguous input" in check_kernel(picky, torch.exp, **BRIEF).declined
    assert "view size is not compatible" in str(mismatch(lambda x: x.view(-1).exp().view(x.shape), torch.exp, **BRIEF))


def lstm_gates(gates, c):
    i, f, g, o = gates.chunk(4, -1)
    return o.sigmoid() * (f.sigmoid() * c + i.sigmoid() * g.tanh())


def snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2


def grouped(x, weight):
    return F.group_norm(x, 2, weight)


@pytest.mark.parametrize(
    ("reference", "shapes"),
    [(lstm_gates, "gates[a, 4*b], c[a, b]"), (snake, "x[a, b], alpha[a, b]"), (grouped, "x[a, 2*b, c], weight[2*b]")],
)
def test_shapes_are_guessed_for_gates_for_groups_and_for_a_tensor_with_a_numbers_name(reference, shapes):
    def in_float64(*tensors):
        return reference(*(each.double() for each in tensors)).to(tensors[-1].dtype)

    assert shapes in map(str, guessed(in_float64, reference))


def test_a_square_table_is_noticed_also_while_the_inputs_are_larger():
    def discounted(rewards):
        return rewards @ torch.ones(rewards.shape[-1], rewards.shape[-1], dtype=rewards.dtype).tril()

    assert [each.quadratic for each in guessed(discounted, discounted)] == [{"b"}, {"c"}, {"d"}, {"a"}]


def test_a_module_with_weights_is_checked_also_on_inputs_without_gradients():
    module = torch.nn.RMSNorm(8)

    report = check_kernel(module, module, inputs={"x": "3, 8"}, **BRIEF | {"gradients": False})

    assert report.passed and not report.invalid


def test_a_kernel_without_a_backward_is_checked_forward():
    report = check_kernel(lambda x: torch.as_tensor(abs(x.numpy())), torch.abs, inputs={"x": "n"}, **BRIEF)

    assert report.with_gradients == 0
    assert "cases without their gradients" in str(report)


def test_given_tolerances_replace_the_derived_ones():
    def by_tanh(x):
        return F.gelu(x, approximate="tanh")

    options = BRIEF | {"inputs": {"x": "256: -3..3"}}

    assert "where rounding explains" in str(mismatch(by_tanh, F.gelu, **options))
    assert "above the limit of 1e-12" in str(mismatch(by_tanh, F.gelu, mse=1e-12, **options))
    assert "relative absolute error" in str(mismatch(by_tanh, F.gelu, rae=1e-6, **options))
    assert check_kernel(by_tanh, F.gelu, mse=1e-5, rae=0.5, **options).passed


def test_a_relative_limit_is_not_held_against_a_result_that_is_all_rounding():
    def centred_sum(x):
        return (x - x.mean(-1, keepdim=True)).sum(-1)

    assert check_kernel(centred_sum, centred_sum, rae=1e-3, inputs={"x": "2, 8: 0..1"}, **BRIEF).passed


def test_inputs_and_options_are_held_to():
    seen = []

    def gather(x, at, power):
        seen.append((x.detach(), at, power))
        return x[..., at] ** power

    inputs = {"x": "..., 2*n: 1..2", "at": "3: int32 index<n"}
    check_kernel(gather, gather, inputs=inputs, options={"power": [2, 0.5]}, **BRIEF | {"gradients": False})

    seen = [each for each in seen if each[0].numel()]
    assert {x.dim() for x, _, _ in seen} == {1, 2, 3}
    assert {(x.shape[-1] % 2, at.dtype, at.shape) for x, at, _ in seen} == {(0, torch.int32, (3,))}
    assert all(at.max() < x.shape[-1] / 2 for x, at, _ in seen)
    assert {power for _, _, power in seen} == {2, 0.5}
    assert [str(each) for each in parse_families({"x": "...?, d", "s": ""})][:2] == ["x[d], s[]", "x[_0?, d], s[]"]


def test_options_come_from_the_signature():
    Mode = enum.Enum("Mode", "A B")

    def reference(x, k: int, kind: Literal["a", "b"], bias=None, mode=Mode.A, causal=False, rate=0.2, out=None): ...

    subject = Subject(reference, reference, [], {})

    assert (subject.tensors, subject.optional_tensors) == (["x"], ["bias"])
    assert {name: list(each) for name, each in subject.options.items()} == {
        "k": ["2", "1", "3"],
        "kind": ["'a'", "'b'"],
        "mode": ["", "<Mode.A: 1>", "<Mode.B: 2>"],
        "causal": ["", "True"],
        "rate": ["", "0.1", "0.6"],
        "out": [""],
    }


def test_the_callers_state_is_left_alone():
    before = torch.get_rng_state()

    with torch.no_grad():
        report = mismatch(lambda x: x.detach() + 0 * x, lambda x: x + 0, **BRIEF)

    assert "the gradient of x" in str(report)
    assert torch.equal(torch.get_rng_state(), before) and not torch.are_deterministic_algorithms_enabled()


@slow
@pytest.mark.parametrize("is_sound", [True, False])
def test_a_registered_operator_meets_opcheck(is_sound):
    @torch.library.custom_op(f"checking_tests::twice_{is_sound}", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(lambda x: torch.empty_like(x, dtype=x.dtype if is_sound else torch.float64))
    twice.register_autograd(lambda ctx, gradient: 2 * gradient)

    if is_sound:
        assert check_kernel(twice, lambda x: x + x, **BRIEF).operators == ["checking_tests.twice_True.default"]
    else:
        assert "fails test_faketensor" in str(mismatch(twice, lambda x: x + x, **BRIEF))
