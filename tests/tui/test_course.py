import math

import numpy as np
import pytest
from browsing import stack

from probe_lsp.analysis.browsing import series
from probe_lsp.analysis.browsing.measures import Statistic
from probe_lsp.analysis.browsing.opened import Opened
from probe_lsp.trace import layout
from probe_lsp.trace.framing import PREAMBLE, frame
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.thinning import thin
from probe_tui.lines import fit


def course_of(run):
    course = Opened(run.directory).course
    course.read()
    return course


def test_a_series_stays_small_and_keeps_its_extremes(monkeypatch):
    monkeypatch.setattr(series, "MOST_CELLS", 400)
    values = np.random.default_rng(0).random((100_000, 2))
    values[31_337], values[77_777, 1] = (50, -50), np.inf
    kept = series.Series()
    for start in range(0, len(values), 100):
        kept.add(range(start, start + 100), values[start : start + 100])
    points = kept.points
    assert len(points.steps) <= 200 and points.before(99_990).high.tolist() == [values[99_990].tolist()]
    assert (points.before(31_337).high[0, 0], points.before(31_337).low[0, 1]) == (50, -50)
    assert points.bad.sum() == 1 and points.before(77_777).bad.tolist() == [[False, True]]
    assert points.grid(0, 99_999, 10, is_low=False).argmax(axis=0).tolist() == [3, 7]


def test_every_deep_step_can_be_reached_even_after_thinning(scripts):
    run = scripts.watched(stack(steps=52), deep="always")
    course = course_of(run)
    block = course.branches.at("blocks.1")
    for step in range(52):
        moment = course.moment(step)
        norm = math.hypot(*(value for name, value in run.scope["norms"][step].items() if name.startswith("blocks.1")))
        assert moment.deep.step == step and moment.value(Statistic.GRADIENT_NORM, block) == pytest.approx(norm, 1e-4)
        loss = moment.result(int(moment.placement.output[course.branches.at("Net").index]) + 1).value.max
        assert loss == pytest.approx(run.scope["losses"][step], 1e-5)
        assert moment.value(Statistic.UPDATE_RATIO, block) > 0
    records = thin(list(read_records(course.process)), [])
    layout.replace_file(layout.segment_path(course.process, 0), PREAMBLE + b"".join(map(frame, records)))
    assert [course.moment(step).deep.step for step in (3, 5, 11)] == [3, 4, 11]


def test_two_models_with_the_same_paths_keep_their_own_calls(scripts):
    source = """
        maker, critic = nn.Sequential(nn.Linear(2, 5), nn.Tanh()), nn.Sequential(nn.Linear(5, 3), nn.ReLU())
        optimizer = torch.optim.SGD([*maker.parameters(), *critic.parameters()], lr=0.1)
        for step in range(2):
            optimizer.zero_grad()
            (critic(maker(torch.randn(4, 2))).sum() - critic(torch.randn(4, 5)).sum()).backward()
            optimizer.step()
    """
    moment = course_of(scripts.watched(source, deep="auto")).moment(1)
    calls = [
        [moment.result(int(row)).op for row in moment.placement.roll_up.members(root.children[1])]
        for root in moment.branches.roots[1:]
    ]
    assert calls == [["tanh"], ["relu", "relu"]]


def test_gradients_are_shown_without_the_loss_scale(scripts):
    source = """
        model, scaler = nn.Sequential(nn.Linear(4, 1, bias=False)), torch.amp.GradScaler("cpu", init_scale=1024.0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(2):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(1, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    course = course_of(scripts.watched(source, deep="auto"))
    moment, layer = course.moment(1), course.branches.at("0")
    call = int(moment.placement.output[layer.index])
    assert course.gradient_norm.points.high.ravel().tolist() == [2, 2]
    assert moment.value(Statistic.GRADIENT_NORM, layer) == 2 and moment.result(call).gradient.max == 1
    assert course.over_steps(Statistic.GRADIENT_PEAK, call, moment).high.ravel().tolist() == [1, 1]


def test_inference_before_training_is_not_taken_for_its_steps(scripts):
    source = """
        model = nn.Sequential(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters())
        with torch.no_grad():
            for call in range(4):
                model(torch.ones(7, 4))
        for step in range(3):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
    """
    course = course_of(scripts.watched(source, deep="auto"))
    assert [each.step for each in course.deep_steps] == course.loss.points.steps.tolist() == [0, 1, 2]
    assert {course.moment(step).result(course.branches.at("0")).node.shape for step in range(3)} == {(2, 1)}


def test_masks_and_uninitialised_memory_are_no_alarm(scripts):
    source = """
        class Attention(nn.Linear):
            def forward(self, x):
                scores = super().forward(x) + torch.full((4, 4), torch.finfo(x.dtype).min).triu(1)
                return torch.empty_like(x).copy_(scores.softmax(1))

        torch.use_deterministic_algorithms(True)  # torch.empty gives NaN
        try:
            Attention(4, 4)(torch.randn(4, 4)).square().sum().backward()
        finally:
            torch.use_deterministic_algorithms(False)
    """
    course = course_of(scripts.watched(source, deep="always"))
    moment = course.moment(None)
    assert any(moment.result(row).value.nan for row in range(len(moment.placement.nodes)))
    assert not moment.origins.any()
    assert 120 < moment.value(Statistic.HEADROOM, course.branches.at("Attention")) < 130


def test_a_place_that_is_cut_keeps_its_line():
    assert fit([("modeling_t5.py:312", "")], 12) == [("modelin…:312", "")]
