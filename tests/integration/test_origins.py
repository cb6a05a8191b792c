"""Faults of many kinds, each late in a run and with no deep step, are put on their expression with their reason."""

import textwrap

import pytest

# `bad` is true in step 20 only. The expression works on `h`, which has a gradient.
TRAINING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.drop, self.out = nn.Linear(6, 8), nn.Dropout(0.2), nn.Linear(8, 1)

    def forward(self, x, bad):
        h = self.drop(self.inner(x))
{inside}
        return self.out(h)

model = Net()
optimizer = torch.optim.Adam(model.parameters())
for step in range(23):
    bad = step == 20
    x, y = torch.randn(4, 6), torch.randn(4, 1)
{before}
    h = model(x, bad)
{after}
    loss = F.mse_loss(h, y)
    optimizer.zero_grad()
    loss.backward()
{update}
    optimizer.step()
"""


def training(inside="", before="", after="", update="", top=""):
    def indented(text, spaces):
        return textwrap.indent(textwrap.dedent(text), " " * spaces)

    parts = {"before": before, "after": after, "update": update}
    return textwrap.dedent(top) + TRAINING.format(
        inside=indented(inside, 8), **{k: indented(v, 4) for k, v in parts.items()}
    )


EXPRESSIONS = {
    "log of a negative": ("forward", "went down to -", "h = torch.log(h.abs() + 1 - 9 * bad)  # culprit"),
    "log of zero, times zero": (
        "forward",
        "reached 0",
        "p = h.sigmoid() * (not bad)\nq = p.log()  # culprit\nh = p * q",
    ),
    "acos": ("forward", "went up to 1.0000", "h = torch.acos(h * 0 + (1.000001 if bad else 0.5))  # culprit"),
    "zero over zero": ("forward", "0/0", "w = torch.full_like(h, 1.0 - bad)\nh = h * w / w.sum()  # culprit"),
    "in place": ("forward", "division by 0", "h = h.abs() + 1\nh /= 1.0 - bad  # culprit\nh = h.sum() * h"),
    "through a view": ("forward", "went down", "h = h.abs() + 1 - 9 * bad\nh[:, 1:].log_()  # culprit\nh = h * 2"),
    "fractional power": ("forward", "fractional power", "h = (h.abs() + 1 - 9 * bad) ** 0.3  # culprit"),
    "exp": ("forward", "beyond float32's range", "e = (h + 100 * bad).exp()  # culprit\nh = e / e.sum()"),
    "cast": (
        "forward",
        "beyond float16's range of 65504",
        "g = (h * (1 + 1e6 * bad)).half()  # culprit\nh = g.float()",
    ),
    "lost eps": (
        "forward",
        "eps of 1e-12 that should keep its input from 0 rounds to 0 in float16",
        "h = F.normalize((h + 3).half() * (not bad), dim=-1).float()  # culprit",
    ),
    "empty selection": ("forward", "empty", "h = h + h[h > (1e9 if bad else -1e9)].mean()  # culprit"),
    "std of one": ("forward", "one value", "h = h + h.flatten()[: 1 if bad else 4].std()  # culprit"),
    "mask times zero": (
        "forward",
        "0 * inf",
        "mask = torch.full_like(h, -math.inf if bad else -9.0)\nh = h + mask * 0  # culprit",
    ),
    "masked row under a log mask": (
        "forward",
        "fully masked",
        "s = h + (torch.arange(h.shape[1]) < (not bad)).float().log()\nh = h * s.softmax(-1)  # culprit",
    ),
    "overflow beside a mask": (
        "forward",
        "range",
        "s = (h + 9).masked_fill(torch.eye(*h.shape).bool(), -math.inf)\n"
        "t = (h + 100 * bad).exp()  # culprit\nh = (s + t).softmax(-1)",
    ),
    "after a harmless NaN": (
        "forward",
        "went down",
        "h = h + torch.nan_to_num(h.detach().log(), neginf=0.0)\nh = torch.sqrt(h.abs() + 1 - 99 * bad)  # culprit",
    ),
    "uninitialised": (
        "forward",
        "uninitialised",
        "torch.use_deterministic_algorithms(True)\ng = torch.empty(h.shape)  # culprit\n"
        "g[: 4 - bad] = h[: 4 - bad]\nh = g",
    ),
    "sqrt at zero": ("backward", "infinite at 0", "h = ((h * h + 1) * (not bad)).sqrt()  # culprit"),
    "acos at one": ("backward", "infinite at 1", "h = (h.tanh() * 0.5 * (not bad) + bad).acos()  # culprit"),
    "atan2": ("backward", "(0, 0)", "z = (h + 3) * (1e-20 if bad else 1)\nh = torch.atan2(z, z * 1.1)  # culprit"),
    "division hidden by where": (
        "backward",
        "divides by 0",
        "d = torch.full_like(h, 1.0 - bad)\nq = h / d  # culprit\nh = torch.where(d > 0, q, h)",
    ),
    "equal eigenvalues": (
        "backward",
        "eigenvalues",
        "m = torch.diag(torch.tensor([1.0, 1.0 if bad else 2.0])) + h.nan_to_num().sum() * 0\n"
        "h = h + (torch.linalg.eigh(m)[1] * torch.tensor([[1.0, 2.0], [3.0, 5.0]])).sum()  # culprit",
    ),
    "masked logsumexp": (
        "backward",
        "-inf",
        "t = (h + (-math.inf if bad else 0.0)).logsumexp(-1, keepdim=True)  # culprit\nh = h + t.clamp_min(-9)",
    ),
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("where", ["inside", "after"])
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression(name, where, anywhere):
    rule, saying, code = EXPRESSIONS[name]
    if where == "after":
        code = f"h = h.repeat(1, 8)\n{code}\nh = h.mean(1, keepdim=True)"
    anywhere.watched(training(**{where: code})).assert_blames(rule, 20, saying)


def test_a_finding_has_the_expression_module_inputs_rows_and_path(anywhere):
    code = "shift = torch.tensor([[9.0], [9.0], [-99.0 if bad else 9.0], [9.0]])\né = 1 + torch.log(h + shift)  # culprit\nh = é"
    run = anywhere.watched(training(code))

    finding = run.assert_blames("forward", 20)
    place = finding.location
    assert place.text[place.column - 1 : place.end_column - 1] == "torch.log(h + shift)"
    assert (finding.module, finding.op, finding.rows, finding.count, finding.last_step) == ("Net", "log", [2], 3, 22)
    assert finding.inputs[0].shape == (4, 8)
    assert finding.inputs[0].stats.min < -90
    assert [each.location.text.strip() for each in finding.related] == ["return self.out(h)", "loss = F.mse_loss(h, y)"]


def test_the_batch_and_the_operators_inputs_are_saved(anywhere):
    from safetensors.torch import load_file

    run = anywhere.watched(training("h = torch.log(h.abs() + 1 - 9 * bad)  # culprit", before="if bad: batch = x"))

    saved = load_file(run.directory / run.findings[0].tensors)
    assert saved["batch.0"].equal(run.scope["batch"].cpu())
    assert saved["input.0"].log().isnan().sum() == run.findings[0].inputs[0].shape[0] * 8


def test_the_replay_draws_the_same_dropout_mask(anywhere):
    code = "keep = F.dropout(torch.ones(64), 0.5)\nif bad and (keep == self.seen.setdefault(0, keep)).all():\n    h = h / 0  # culprit"
    source = training(code).replace("model = Net()", "model = Net(); model.seen = {}")
    anywhere.watched(source).assert_blames("forward", 20)


PREPROCESSING = {
    "on the way in": "x = x * (not bad)\nx = x / x.std()  # culprit\nx = x.clamp(-3, 3)",
    "of the targets": "y = torch.log(y.abs() - 9 * bad)  # culprit\ny = y.view(4, 1)",
    "in place on NumPy's data": (
        "x = torch.from_numpy(np.arange(24, dtype='f').reshape(4, 6) * (not bad))\n"
        "x -= x.mean()\nx /= x.std()  # culprit\nx *= 2\nx = x.to(DEVICE)"
    ),
    "by a transform module": "x = nn.Softmax(-1)(x.masked_fill(torch.tensor(bad), -math.inf))  # culprit",
}


@pytest.mark.parametrize("name", PREPROCESSING)
def test_preprocessing(name, anywhere):
    anywhere.watched(training(before=PREPROCESSING[name])).assert_blames("forward", 20)


def test_a_data_set_that_computes(scripts):
    top = """
    class Clips(torch.utils.data.Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            clip = torch.from_numpy(np.full(6, float(index != 82), "f"))
            return clip / clip.abs().max()  # culprit

    batches = iter(torch.utils.data.DataLoader(Clips(), 4))
    """
    assert scripts.watched(training(before="x = next(batches)", top=top)).assert_blames("forward", 20).rows == [2]


@pytest.mark.parametrize("value", ["np.nan", "np.inf"])
def test_bad_data_is_shown_where_it_is_first_computed_with(value, anywhere):
    before = (
        f"table = np.ones((4, 6), 'f'); table[1, 2] = {value} if bad else 0\nx = torch.from_numpy(table).to(DEVICE)"
    )
    source = training(before=before).replace("self.inner(x))", "self.inner(x))  # culprit")
    assert anywhere.watched(source).assert_blames("input", 20).rows == [1]


def test_missing_labels_that_are_masked_too_late(anywhere):
    after = """
    labels = torch.tensor([[1.0], [math.nan if bad else 1.0], [1.0], [1.0]])
    error = (h - labels) ** 2  # culprit
    h = torch.where(labels.isnan(), 0.0, error)
    """
    anywhere.watched(training(after=after)).assert_blames("input", 20)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("where", ["inside", "after"])
def test_checkpointed_code(reentrant, where, anywhere):
    top = """
    from torch.utils.checkpoint import checkpoint
    def block(h, bad):
        return F.dropout(((h * h + 1) * (not bad)).sqrt(), 0.1)  # culprit
    """
    code = f"h = checkpoint(block, h, bad, use_reentrant={reentrant})"
    anywhere.watched(training(top=top, **{where: code})).assert_blames("backward", 20, "sqrt")


@pytest.mark.parametrize("where", ["inside", "after"])
def test_a_custom_backward(where, anywhere):
    top = """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, bad):
            ctx.bad = bad
            return h * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (1.0 - ctx.bad), None  # culprit
    scale = Scale.apply
    """
    anywhere.watched(training(top=top, **{where: "h = scale(h, bad)"})).assert_blames("backward", 20, "div")


def test_a_gradient_penalty(anywhere):
    after = """
    [slope] = torch.autograd.grad(h.sum(), x, create_graph=True)
    h = h + ((slope * slope + 1).sum(1, keepdim=True) * (not bad)).sqrt()  # culprit
    """
    anywhere.watched(training(before="x.requires_grad_()", after=after)).assert_blames("backward", 20)


def test_tensors_inside_other_objects(anywhere):
    top = """
    class Head(nn.Module):
        def forward(self, policy, bad):
            return (policy.scale - 99 * bad).log()  # culprit
    """
    after = "h = Head()(torch.distributions.Normal(h, h.exp(), validate_args=False), bad)"
    anywhere.watched(training(top=top, after=after)).assert_blames("forward", 20)


@pytest.mark.parametrize(
    "state", ["self.calls = getattr(self, 'calls', 0) + 1", "self.calls += 1"], ids=["attribute", "buffer"]
)
def test_a_module_that_counts_its_calls(state, anywhere):
    source = training(f"{state}\nh = h / (self.calls != 21)  # culprit")
    if "+=" in state:
        source = source.replace("model = Net()", "model = Net(); model.register_buffer('calls', torch.tensor(0))")
    anywhere.watched(source).assert_blames("forward", 20)


def test_a_module_that_overwrites_its_input(anywhere):
    source = training(before="x = torch.from_numpy(np.full((4, 6), 1.0 - bad, 'f')).to(DEVICE)")
    source = source.replace("        h = self.drop", "        x /= x.sum()  # culprit\n        h = self.drop")
    anywhere.watched(source).assert_blames("forward", 20, "0/0")


UPDATES = {
    "normalised gradients": """
        for p in model.parameters():
            p.grad *= not bad
            p.grad /= p.grad.norm()  # culprit
    """,
    "replaced gradients": """
        for p in model.parameters():
            g = (p.grad.abs() + 1 - 99 * bad).sqrt()  # culprit
            p.grad = g * 0.1
    """,
}


@pytest.mark.parametrize("name", UPDATES)
def test_gradients_changed_by_hand(name, anywhere):
    anywhere.watched(training(update=UPDATES[name])).assert_blames("update", 20)


def test_weights_changed_after_the_step(anywhere):
    source = training() + "    with torch.no_grad():\n        model.out.weight /= 1.0 - bad  # culprit\n"
    anywhere.watched(source).assert_blames("update", 20, "division by 0")


def test_a_learning_rate_of_nan(anywhere):
    source = training(update="optimizer.param_groups[0]['lr'] = math.nan if bad else 1e-3")
    anywhere.watched(source.replace("optimizer.step()", "optimizer.step()  # culprit")).assert_blames(
        "update", 20, "lr is nan"
    )


def test_optimizer_state_that_overflows_while_the_weights_stay_finite(anywhere):
    source = training(after="h.register_hook(lambda gradient: gradient * (1e25 if bad else 1))")
    run = anywhere.watched(source.replace("optimizer.step()", "optimizer.step()  # culprit"))
    assert "exp_avg_sq" in run.assert_blames("update", 20, "square beyond float32").what


def test_the_users_own_optimizer(scripts):
    top = """
    class Signum(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                direction = p.grad / p.grad.norm()  # culprit
                p.add_(direction, alpha=-0.01)
    """
    source = training(top=top, after="h = h * (not bad)").replace(
        "torch.optim.Adam(model.parameters())", "Signum(model.parameters(), {})"
    )
    scripts.watched(source).assert_blames("update", 20, "0/0")


def test_a_buffer_that_the_forward_pass_spoils(anywhere):
    code = "self.spread = 0.9 * self.spread + 0.1 * (h.detach().var() - 99 * bad).sqrt()  # culprit"
    source = training(code).replace("model = Net()", "model = Net(); model.register_buffer('spread', torch.ones(()))")
    anywhere.watched(source).assert_blames("update", 20, "sqrt")


def test_two_causes_are_two_findings_when_the_weights_survive(anywhere):
    code = "h = h + (torch.ones(1) - 9 * (step == 5)).log()\nh = h + (torch.ones(1) - 9 * bad).sqrt()"
    run = anywhere.watched(training(code), on_fault="skip")
    assert [(each.op, each.step) for each in run.findings] == [("log", 5), ("sqrt", 20)]


@pytest.mark.parametrize("deep", ["never", "always"])
def test_without_replay_only_a_deep_step_gives_the_line(deep, anywhere):
    run = anywhere.watched(training("h = torch.log(h.abs() + 1 - 9 * bad)  # culprit"), deep, replay=False)
    if deep == "always":
        run.assert_blames("forward", 20, "went down")
    else:
        [finding] = run.findings
        assert (finding.exact, finding.location.text.strip()) == (False, "h = model(x, bad)")
        assert finding.notes == ["replay is switched off"]


def test_a_deep_step_gives_the_line_of_a_backward_fault(anywhere):
    run = anywhere.watched(training(EXPRESSIONS["sqrt at zero"][2]), "always", replay=False)
    run.assert_blames("backward", 20, "infinite at 0")


def test_a_fault_that_does_not_repeat_is_said_so_and_later_located_by_a_deep_step(anywhere):
    top = "import itertools; passes = itertools.count()"
    run = anywhere.watched(training("h = h / (next(passes) != 20)  # culprit", top=top))
    assert (run.findings[0].exact, run.findings[0].step) == (False, 20)
    assert "did not happen again" in run.findings[0].notes[0]

    source = training("h = h / (step not in (19, 21))  # culprit")
    assert anywhere.watched(source, "auto", replay=False, on_fault="skip").assert_blames("forward", 19).count == 2


HEALTHY = {
    "a mask": "h = h * h.masked_fill(torch.eye(*h.shape).bool(), -math.inf).softmax(-1)",
    "an absorbed infinity": "h = h + (-(h.detach() * 0).log()).clamp_max(1)",
    "a NaN sentinel": "h = h + torch.where(h > 0, h.detach(), math.nan).nan_to_num()",
    "cleaned at once": "h = h + torch.nan_to_num(h.detach().sqrt())",
    "a logged metric": "(h * 0 / 0).mean().item()",
    "uninitialised but overwritten": "g = torch.empty_like(h); g[:2] = h[:2]; g[2:] = h[2:]; h = g",
    "a best-so-far": "best = torch.tensor(math.inf); best.item(); h = torch.minimum(h, best)",
}


@pytest.mark.parametrize("deep", ["never", "always"])
@pytest.mark.parametrize("where", ["inside", "after"])
@pytest.mark.parametrize("name", HEALTHY)
def test_harmless_values_are_no_finding(name, where, deep, anywhere):
    code = HEALTHY[name]
    if where == "after":
        code = f"h = h.repeat(1, 8)\n{code}\nh = h.mean(1, keepdim=True)"
    anywhere.watched(training(**{where: code}), deep).assert_quiet()


def test_a_nan_that_spreads_before_it_is_hidden_is_a_warning(anywhere):
    code = "g = (h.detach().abs() - 9 * bad).sqrt()  # culprit\nh = h + (g * 2).sum(1, keepdim=True).nan_to_num()"
    finding = anywhere.watched(training(code), "always").assert_blames("forward", 20)
    assert finding.severity == "warning"
    assert "hidden by nan_to_num" in finding.notes[0]


COLLECTING = """
extra = []
def collect(module, inputs, output):
    extra.append(output[: 1 if bad else 4].std(0).mean())  # culprit
handle = model.inner.register_forward_hook(collect)
"""


@pytest.mark.filterwarnings("ignore:std")
def test_an_auxiliary_loss_whose_hook_is_gone_is_not_taken_for_bad_data(anywhere):
    [finding] = anywhere.watched(training(before=COLLECTING, after="handle.remove()\nh = h + sum(extra)")).findings
    assert (finding.rule, finding.exact, finding.location.text.strip()) == (
        "nonfinite-forward",
        False,
        "h = model(x, bad)",
    )
    assert "a hook has been removed" in finding.notes[0]


def test_an_auxiliary_loss_that_leaves_by_a_hook(anywhere):
    source = training(before=COLLECTING, after="h = h + sum(extra)") + "    handle.remove()\n"
    with pytest.warns(UserWarning, match="std"):
        anywhere.watched(source).assert_blames("forward", 20, "one value")


def test_fast_weights_in_a_functional_call(anywhere):
    after = """
    fast = {}
    for name, weight in model.named_parameters():
        fast[name] = weight * (not bad) / (1.0 - bad)  # culprit
    h = torch.func.functional_call(model, fast, (x, bad))
    """
    anywhere.watched(training(after=after)).assert_blames("forward", 20, "0/0")


def test_a_perturbation_that_is_rebound_through_data(anywhere):
    before = """
    delta = torch.zeros_like(x, requires_grad=True)
    [slope] = torch.autograd.grad(model(x + delta, bad).sum() * (not bad), delta)
    delta.data = delta.data + slope / slope.norm()  # culprit
    x = x + delta.detach()
    """
    anywhere.watched(training(before=before)).assert_blames("forward", 20, "0/0")


def test_a_target_network_that_is_averaged_by_hand(anywhere):
    source = training(after="with torch.no_grad(): y = target(x, bad)", top="import copy")
    source = source.replace("model = Net()", "model = Net(); target = copy.deepcopy(model)") + (
        "    for ours, theirs in zip(model.parameters(), target.parameters()):\n"
        "        theirs.data.copy_((theirs.data + ours.data) / (2.0 * (not bad)))  # culprit\n"
    )
    anywhere.watched(source).assert_blames("update", 20, "division by 0")


def test_a_weight_that_is_held_at_minus_infinity_is_no_finding(anywhere):
    source = training(after="h = h + model.moves.softmax(0)[1]") + "    if step > 5: model.moves.data[0] = -math.inf\n"
    source = source.replace("model = Net()", "model = Net(); model.moves = nn.Parameter(torch.zeros(3))")
    anywhere.watched(source).assert_quiet()


def test_a_rebound_buffer_that_stays_bad_is_one_finding(anywhere):
    code = "h = h + self.code\nself.code = self.code + h.detach().mean() * (not bad) / (1.0 - bad)  # culprit"
    source = training(code).replace("model = Net()", "model = Net(); model.register_buffer('code', torch.ones(()))")
    anywhere.watched(source).assert_blames("update", 20)


@pytest.mark.parametrize("deep", ["never", "always"])
def test_metrics_that_are_logged_after_the_backward_pass_are_no_finding(deep, anywhere):
    metrics = "h[h > 1e9].mean().item(), (model.out.weight.grad.norm() / (model.out.weight * 0).norm()).item()"
    anywhere.watched(training(update=metrics) + "    h[h > 1e9].mean().item()\n", deep).assert_quiet()


@pytest.mark.parametrize(
    ("first_line", "encoding", "newline"),
    [("", "utf-8-sig", "\r\n"), ("# coding: latin-1", "latin-1", "\n"), ("\f", "utf-8", "\n")],
)
def test_a_script_as_editors_save_it(first_line, encoding, newline, scripts):
    source = scripts.write(training("é = 'ü' and torch.log(h.abs() + 1 - 9 * bad)\nh = é")).read_text()
    path = scripts.folder / "mes modèles.py"
    path.write_text(f"{first_line}\n{source}", encoding=encoding, newline=newline)

    place = scripts.watched(path).findings[0].location

    assert (place.file, place.line) == (str(path), 11)
    assert place.text[place.column - 1 : place.end_column - 1] == "torch.log(h.abs() + 1 - 9 * bad)"


def test_many_faulty_lines_behind_one_call_are_each_found(scripts):
    lines = "".join(f"            a{n} = (h + 2 - 9 * (step == {5 + 2 * n})).log()\n" for n in range(10))
    source = f"""
    class Net(nn.Linear):
        def forward(self, x, step):
            h = super().forward(x).tanh()
{lines}            return {" + ".join(f"a{n}" for n in range(10))}
    model = Net(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(25):
        optimizer.zero_grad()
        model(torch.randn(4, 3), step).mean().backward()
        optimizer.step()
    """
    assert [(each.location.line, each.step) for each in scripts.watched(source).findings] == [
        (6 + n, 5 + 2 * n) for n in range(10)
    ]
