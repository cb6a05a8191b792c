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
    seen = [(each.rule, each.step, each.location.text.strip()) for each in findings]
    assert seen == [("nonfinite-update", 3, "average.update_parameters(model)")]
