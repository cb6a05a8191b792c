"""Each quick fix is made for a real finding, and the script is sound with it."""

import pytest

from probe_lsp.analysis.fixes import remedies, silence
from probe_lsp.source.edits import Point, Span, span_of, split_lines
from probe_lsp.source.syntax import Syntax, applied

SCRIPT = """
w = nn.Parameter(torch.tensor([[0.0, 1.0], [0.5, 1.0]], dtype=torch.{dtype}))
x, zeros, ones = w * 1, w * 0, torch.ones(2, dtype=torch.long)
{code}
(y.float().mean() / 1e6).backward()
"""


def fixed(scripts, source):
    run = scripts.watched(source)
    [finding] = [each for each in run.findings if each.rule.startswith("nonfinite")]
    lines = split_lines(run.path.read_text())
    fixes = remedies(finding, Syntax(lines), span_of(finding.location))
    return run.path, ["\n".join(applied(fix.edits, lines)) for fix in fixes]


@pytest.mark.parametrize(
    ("dtype", "code", "expected"),
    [
        ("float32", "y = torch.log(x)", "y = torch.log(x.clamp_min(1e-8))"),
        ("float32", "y = (x - 1).sqrt()", "y = (x - 1).clamp_min(1e-8).sqrt()"),
        ("float32", "y = (x\n    .square()\n    .sqrt())", "y = (x\n    .square().clamp_min(1e-8)\n    .sqrt())"),
        ("float32", "y = torch.log1p(-x)", "y = torch.log1p((-x).clamp_min(-1 + 1e-6))"),
        ("bfloat16", "y = x.acos()", "y = x.clamp(-1 + 1e-2, 1 - 1e-2).acos()"),
        ("float32", "y = x ** 0.5", "y = x.clamp_min(1e-8) ** 0.5"),
        ("float32", "y = zeros / zeros.sum()", "y = zeros / zeros.sum().clamp_min(1e-8)"),
        ("float32", "y = zeros.sum() / (ones > 1).sum()", "y = zeros.sum() / (ones > 1).sum().clamp_min(1)"),
        ("float32", "y = 1 / x", "y = 1 / x.clamp_min(1e-8)"),
        ("float32", "y = x * 1; y /= zeros.detach()", "y = x * 1; y /= zeros.detach().clamp_min(1e-8)"),
        ("float16", "y = zeros / (zeros.abs() + 1e-8)", "y = zeros / (zeros.abs() + 1e-4)"),
        ("float16", "n = zeros.abs() + 1e-9\ny = zeros / n", "n = zeros.abs() + 1e-4\ny = zeros / n"),
        ("float16", "y = F.normalize(zeros, dim=(0),)", "y = F.normalize(zeros, dim=(0),eps=1e-4)"),
        ("float32", "p = 0.5\ny = x ** p", "y = x.clamp_min(1e-8) ** p"),
        ("float32", "n = 2\ny = n / x", "y = n / x.clamp_min(1e-8)"),
        ("float16", "lr = 1e-8\nEPS = 1e-8\ny = zeros / (zeros.abs() + EPS)", "lr = 1e-8\nEPS = 1e-4"),
        ("float16", "def f(v, eps=1e-8): return v / (v.abs() + eps)\ny = f(zeros)", "eps=1e-4"),
        ("float16", "a, b = x.sum() * 200, x * 300\ny = a * b", "y = a * b.float()"),
        ("float16", "y = (x * 12).exp()", "y = (x * 12).float().exp()"),
        ("float16", "y = (x * 300) ** 2", "y = (x * 300).float() ** 2"),
        (
            "float32",
            "q = x * 300\nwith torch.autocast('cpu', torch.float16):\n    y = q @ q.mT",
            "    with torch.autocast(q.device.type, enabled=False):\n        y = q.float() @ q.mT.float()",
        ),
    ],
)
def test_the_first_fix_mends_the_fault(dtype, code, expected, scripts):
    path, [text, *_] = fixed(scripts, SCRIPT.format(dtype=dtype, code=code))
    assert expected in text
    path.write_text(text)
    assert not [each for each in scripts.watched(path).findings if each.severity == "error"]


def test_an_optimizers_eps_is_raised_where_it_is_made(scripts):
    code = "optimizer = torch.optim.Adam([w], lr=0.1)\ny = zeros"
    path, [text] = fixed(scripts, SCRIPT.format(dtype="float16", code=code) + "optimizer.step()")
    assert "Adam([w], lr=0.1, eps=1e-4)" in text
    path.write_text(text)
    assert scripts.watched(path).scope["w"].isfinite().all()


AUTOCAST = "q = x * 300\nwith torch.autocast('cpu', torch.float16):\n    "


@pytest.mark.parametrize(
    ("dtype", "code"),
    [
        ("float32", "y = x / (x - 0.5)"),
        ("float32", "y = x / 0"),
        ("float32", "y = x.masked_fill(x > -1, -math.inf).softmax(-1)"),
        ("float32", "log = lambda v: torch.distributions.Normal(v, v, validate_args=False).entropy()\ny = log(x)"),
        ("float32", "import torch as th\ny = th.log(x)"),
        ("float32", "y = torch.div(x + 1, other=zeros)"),
        ("float32", "y = x * 1; y.log_()"),
        ("float32", "y = (x - 0.5) ** -2"),
        ("float32", "base = -2.0\ny = base ** (x - 1)"),
        ("float32", "base = 0.0\ny = base ** (x - 1)"),
        ("float32", "y = torch.lgamma(x - 1)"),
        ("float32", "y = x * (ones - 2).sqrt()"),
        ("float16", "y = x * 12; y.exp_()"),
        ("float16", "layer = nn.Linear(2, 2).half()\ny = layer((x * 12).exp())"),
        ("float16", "e = (x * 12).exp()\nshares = e / e.sum()\ny = shares @ x"),
        ("float16", "scale = 300\ny = torch.mul(scale, x * 300)"),
        ("float16", "tiny = float('1e-12')\ny = F.normalize(zeros, 2, 0, tiny)"),
        ("float32", AUTOCAST + "y = (q @ q.mT) @ x.half()"),
        ("float32", AUTOCAST + "b = None\n    y = F.linear(q, q, b)"),
        ("float32", AUTOCAST + "y = F.linear(q, q, bias=x[0].half())"),
        ("float32", AUTOCAST + "formula = 'ij,kj'\n    y = torch.einsum(formula, q, q)"),
    ],
)
def test_no_fix_is_offered_that_would_be_wrong(dtype, code, scripts):
    assert fixed(scripts, SCRIPT.format(dtype=dtype, code=code))[1] == []


def test_a_number_that_only_has_the_size_of_the_eps_is_left(scripts):
    code = "lr = 1e-8\ntiny = float('1e-8')\ny = zeros / (zeros.abs() + tiny)"
    assert all("lr = 1e-8" in text for text in fixed(scripts, SCRIPT.format(dtype="float16", code=code))[1])


def test_an_eps_that_may_be_given_already_is_not_given_twice(scripts):
    code = "optimizer = torch.optim.Adam([w], **{'eps': 1e-8})\ny = zeros"
    assert fixed(scripts, SCRIPT.format(dtype="float16", code=code) + "optimizer.step()")[1] == []


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("y = f(x)  ", "y = f(x)  # probe: ignore[rule]  "),
        ("y = f(x)  # probe: ignore[other]", "y = f(x)  # probe: ignore[other, rule]"),
        ("y = x / \\\n  z", "y = x / \\\n  z  # probe: ignore[rule]"),
        ('y = f("""a\nb""")', 'y = f("""a\nb""")  # probe: ignore[rule]'),
    ],
)
def test_the_ignore_comment_goes_where_it_is_one(before, after):
    lines = split_lines(before)
    fix = silence("rule", Syntax(lines), Span(Point(0, 4), Point(len(lines) - 1, len(lines[-1]))))
    assert "\n".join(applied(fix.edits, lines)) == after
