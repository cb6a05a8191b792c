"""A fault in an average of weights is shown where the average is updated, however late it is first called."""

import pytest

SCRIPT = """
model = nn.Linear(4, 4)
average = torch.optim.swa_utils.AveragedModel(model, avg_fn=lambda old, new, count: old + (new - old) / (count - 3))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(10):
    optimizer.zero_grad()
    model(torch.randn(4, 4)).square().mean().backward()
    optimizer.step()
    average.update_parameters(model)
    if step >= {first_call}:
        with torch.no_grad():
            average(torch.randn(4, 4))
"""


@pytest.mark.parametrize("first_call", [0, 8, 99])
def test_it_is_one_finding_on_the_update(first_call, scripts):
    findings = scripts.watched(SCRIPT.format(first_call=first_call)).findings
    [found] = findings
    place = found.location
    assert (found.rule, found.step, found.exact) == ("nonfinite-update", 3, True)
    assert place.text[place.column - 1 : place.end_column - 1] == "(new - old) / (count - 3)"


BY_HAND = """
import copy
model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6)))
average = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(12):
    optimizer.zero_grad()
    {loss}
    optimizer.step()
    with torch.no_grad():
        for ours, theirs in zip(average.parameters(), model.parameters()):
            {update}
with torch.no_grad():
    average(torch.randn(4, 32))
"""
LOSS = "model(torch.randn(4, 32)).square().mean().backward()"


@pytest.mark.parametrize(
    ("update", "saying"),
    [
        ("ours.add_((theirs - ours) / (step - 8))", "division by 0"),
        ("ours.data.mul_(0.5).add_(theirs.data / (step - 8))", "division by 0"),
        ("ours.detach().view(-1).add_(theirs.view(-1) / (step - 8))", "division by 0"),
        ("ours.mul_(1e30 if step >= 7 else 1)", "beyond float32's range"),
    ],
)
def test_an_average_by_hand_gets_the_true_reason(update, saying, scripts):
    run = scripts.watched(BY_HAND.format(loss=LOSS, update=f"{update}  # culprit"))
    assert run.assert_blames("update", 8, saying).rows == []


def test_an_average_of_spoiled_weights_is_no_second_finding(scripts):
    loss = "(model(torch.randn(4, 32)).square().mean() - 9 * (step == 8)).sqrt().backward()  # culprit"
    scripts.watched(BY_HAND.format(loss=loss, update="ours.lerp_(theirs, 0.01)")).assert_blames("forward", 8)
