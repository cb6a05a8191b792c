"""Long loops of small calls without a gradient, as in rollouts, sampling and averages of weights."""

import pytest

REPLAY_BUFFER = """
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(6):
    batch = np.random.rand(8, 5).astype(np.float32)
    batch[5, 4] = np.nan if step == 4 else 0
    state, reward = {load}(batch).split([4, 1], 1)
    with torch.no_grad():
        target = reward.flatten() + 0.9 * model(state).flatten()  # culprit
    optimizer.zero_grad()
    F.mse_loss(model(state).flatten(), target).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("load", ["torch.from_numpy", "torch.Tensor"])
def test_a_nan_from_a_replay_buffer_is_shown_where_it_is_first_computed_with(load, scripts):
    assert scripts.watched(REPLAY_BUFFER.format(load=load)).assert_blames("input", 4).rows == [5]
