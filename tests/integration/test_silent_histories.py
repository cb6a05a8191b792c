"""What the silent rules read from a run's course: forecasts, trends, spikes, and which fault came first."""

import pytest
from silent_scripts import ADAM, LAYERS, SCALED, UPDATE, assert_warns, script, sgd

from probe_lsp.analysis.reducer import Reducer
from probe_lsp.analysis.silent.forecast import trend_towards
from probe_lsp.errors import OptionError
from probe_lsp.settings import load_settings
from probe_lsp.thresholds import Thresholds
from probe_lsp.trace import layout
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Deep, Finding, Model, Repeat, Site, Weights

HERE = "  # culprit"
HALF = 'with torch.autocast("cpu", dtype=torch.float16):\n    loss = F.mse_loss(model(x), y)'
NORMALISED = f"h = self.first(x){HERE}\nreturn self.last(F.layer_norm(h.float(), (32,)))"


@pytest.mark.parametrize(
    ("drift", "steps"),
    [
        ("x = x * 1.7**step", 24),
        ("x = x * 1.1**step", 125),
        ("x = x * (1 + 170 * step)", 110),
        ("x = x * 1.1 ** max(0, step - 140)", 260),
        ("model.first.weight.data *= 1.04", 290),
    ],
)
def test_an_overflow_is_forecast_at_least_5_steps_ahead(drift, steps, scripts):
    # The inputs stay small enough for float16 themselves.
    init = f"{LAYERS}\nself.first.weight.data *= 2"
    run = scripts.watched(script(init, NORMALISED, sgd(1e-3), drift, HALF, steps=steps), "auto")

    error, forecast = run.findings
    assert (error.rule, forecast.rule, forecast.location) == ("nonfinite-forward", "overflow-forecast", error.location)
    assert "of the maximum and will overflow in about" in forecast.what
    lead, told = error.step - forecast.step, int(forecast.what.partition("about ")[2].split()[0])
    assert lead >= 5
    assert lead / 3 <= told <= 3 * lead


@pytest.mark.parametrize("drift", ["x = x * 6000", "x = x * 6000 * (1 - 0.8 ** (step + 1))"])
def test_a_peak_that_is_high_and_levels_off_is_no_forecast(drift, scripts):
    run = scripts.watched(script(LAYERS, NORMALISED, sgd(1e-3), drift, HALF, steps=300), "auto")
    run.assert_quiet()
    assert run.report.deep_steps < 100


def test_the_forecast_follows_the_line_that_fits():
    straight = trend_towards(1000, [(step, 100.0 + 10 * step) for step in range(0, 40, 4)])
    doubling = trend_towards(1024, [(step, 2.0**step) for step in range(6)])
    assert (straight.steps_left, doubling.steps_left) == pytest.approx((54, 5))
    assert trend_towards(1000, [(step, 500.0 + 200 * (step % 2)) for step in range(10)]) is None


def test_a_nan_says_since_when_its_input_was_falling(scripts):
    forward = f"return self.last(self.first(x).tanh()) + torch.log(1 - step / 12.5 + 0 * x[:, :1]){HERE}"
    finding = scripts.watched(script(forward=forward), "auto").assert_blames("forward", 13)
    assert "the input's minimum has been falling since step 0, when it was 1" in finding.notes


def test_a_sudden_nan_has_no_trend(scripts):
    forward = (
        f"return self.last(self.first(x).tanh()) + torch.log(0 * x[:, :1] + 1 - step / 1000 - 2.0 * (step == 13)){HERE}"
    )
    finding = scripts.watched(script(forward=forward), "auto").assert_blames("forward", 13)
    assert not any("since step" in note for note in finding.notes)


SPIKES = {
    "targets": ("y[[3, 17]] += 100", f"loss = F.mse_loss(model(x), y){HERE}", [3, 17], "look at the targets"),
    "inputs": ("x[5] *= 2000", f"loss = (model(x) - y).abs().pow(2).mean(){HERE}", [5], "it starts with the input"),
    "weights": ("model.first.bias.data += 30", f"loss = F.mse_loss(model(x), y){HERE}", [], "the output of first"),
    "tokens": ("x[8:12] *= 3000", f"loss = F.cross_entropy(model(x.view(8, 4, 8)).view(32, 1) * torch.tensor([1, -1]), torch.arange(32) % 2){HERE}", [2], "the input"),
}  # fmt: skip


@pytest.mark.parametrize("kind", SPIKES)
def test_a_spike_names_its_samples_and_layers_and_leaves_training_alone(kind, scripts):
    spoil, loss, rows, saying = SPIKES[kind]
    forward = "return self.last(F.dropout(F.relu(self.first(x)), 0.1))"
    update = f"{UPDATE}\nprint(loss.item())\nmodel.first.bias.data.clamp_(max=1)"
    source = script(forward=forward, data=f"if step == 40: {spoil}", loss=loss, update=update, steps=52)

    run = scripts.watched(source, "auto")

    finding = assert_warns(run, "loss-spike")
    assert (finding.step, finding.count, finding.rows) == (40, 1, rows)
    assert saying in finding.notes[0]
    assert "the gradient rose most in" in finding.notes[1]
    assert run.stdout == scripts.plain(source).stdout


def test_a_spike_without_replay_says_so(scripts):
    source = script(data="if step == 20: y += 100", loss=f"loss = F.mse_loss(model(x), y){HERE}", steps=21)
    finding = assert_warns(scripts.watched(source, "auto", replay=False), "loss-spike")
    assert "replay is switched off, or used up" in finding.notes


def test_nothing_follows_from_a_nan(scripts):
    # The spoiled layer's output is 0 from then on, as a dead one's.
    forward = "h = self.first(x) / (step != 9)\nreturn self.last(torch.where(h > 0, h, 0).relu())"
    run = scripts.watched(script(forward=forward, steps=80), "auto")
    assert [(each.rule, each.step) for each in run.findings] == [("nonfinite-forward", 9)]


def test_a_collapsing_scale_and_its_end_are_one_finding(scripts):
    loss = HALF.replace("loss = ", "loss = 1e14 * ")
    setup = f'{ADAM}\nscaler = torch.amp.GradScaler("cpu", 2.0**-8)'
    run = scripts.watched(script(setup=setup, loss=loss, update=SCALED, steps=24), "auto")
    assert [(each.rule, each.step) for each in run.findings] == [("nonfinite-backward", 0)]
    assert "warning[loss-scale-collapse]" in run.stderr


def test_two_unrelated_faults_are_two_findings(scripts):
    source = script(
        setup="opt = torch.optim.Adam(model.first.parameters())", loss="loss = (model(x) - y[:, 0]).abs().mean()"
    )
    assert [each.rule for each in scripts.watched(source, "auto").findings] == ["broadcast", "not-optimized"]


def test_a_long_run_is_told_while_it_goes_on(scripts):
    source = script(forward=f"return self.last(self.first(x).detach()){HERE}", steps=140)
    run = scripts.watched(source, "auto")
    kinds = [type(each).__name__ for each in read_records(*layout.processes(run.directory))]
    assert "Step" in kinds[kinds.index("Finding") :]
    assert assert_warns(run, "no-gradient").step == 0


PHASES = {
    "no-gradient": script(forward="return self.last(hold(self.first(x)))", data="hold = [torch.detach, torch.relu][step // 140]", steps=150),
    "not-optimized": script(setup="opt = torch.optim.Adam(model.first.parameters())", data=f"if step == 140: {ADAM}", steps=170),
    "no-update": script(data="opt.param_groups[0]['lr'] = 1e-3 * (step // 140)", steps=170),
}  # fmt: skip


@pytest.mark.parametrize("rule", PHASES)
def test_a_warning_is_taken_back_when_its_phase_ends(rule, scripts):
    run = scripts.watched(PHASES[rule], "auto")
    [note] = run.report.findings
    assert f"warning[{rule}]" in run.stderr
    assert (note.rule, note.severity, note.step) == (rule, "info", 0)
    assert "was only a phase" in note.what


def test_a_stored_trace_gives_the_same_findings_and_obeys_the_thresholds(scripts):
    source = script(forward=f"return self.last(self.first(30 * x).tanh()){HERE}")
    run = scripts.watched(source, "always")
    records = [
        each for each in read_records(*layout.processes(run.directory)) if not isinstance(each, Finding | Repeat)
    ]

    def findings(thresholds):
        reducer = Reducer(thresholds)
        return [each.id for record in records for each in reducer.feed(record) if isinstance(each, Finding)]

    assert findings(Thresholds()) == [assert_warns(run, "saturated-layer").id]
    assert findings(Thresholds(saturated_slope=0.01)) == []


@pytest.mark.parametrize("line", ["dead-share = 2", "exploding-factor = nan", "patience = 0", "deadshare = 0.5"])
def test_a_bad_threshold_is_refused_by_name(line, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"[tool.probe.thresholds]\n{line}\n")
    with pytest.raises(OptionError, match=line.split()[0]):
        load_settings(tmp_path)


def test_a_model_records_where_its_modules_come_from_and_how_its_weights_move(scripts):
    run = scripts.watched(script(setup=sgd(0.1), data="before = model.last.weight.detach().clone()", steps=1), "auto")
    records = list(read_records(*layout.processes(run.directory)))
    sites = {each.id: each.user for each in records if isinstance(each, Site)}
    model, weights, deep = (next(each for each in records if isinstance(each, kind)) for kind in (Model, Weights, Deep))

    def text(place):
        return place and place.text[place.column - 1 : place.end_column - 1]

    assert [text(each) for each in model.classes] == ["Net", None, None]
    assert [text(sites[each]) for each in model.built] == ["Net()", "nn.Linear(8, 32)", "nn.Linear(32, 1)"]
    ratios = {
        weight.name: row.ratio for weight, row in zip(weights.weights, deep.updates.rows.update_rows(), strict=True)
    }
    before, after = run.scope["before"], run.scope["model"].last.weight.detach()
    assert ratios["last.weight"] == pytest.approx(float((after - before).norm() / before.norm()), rel=1e-5)
