"""Driving the browser with Textual's pilot, from tests that are not async."""

import asyncio
import time

from probe_tui.app import Browser

STACK = """
    class Block(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.up, self.down, self.gain = nn.Linear(8, 16), nn.Linear(16, 8), gain

        def forward(self, x):
            return x + self.down(F.relu(self.up(x)) * self.gain)

    class Head(nn.Module):
        def forward(self, x, floor):
            energy = x.square().sum(1)
            return torch.log(energy - floor)  # culprit

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*[Block({gain} if n == 2 else 1.0) for n in range(4)])
            self.head = Head()

        def forward(self, x, floor):
            return self.head(self.blocks(x), floor)

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses, norms = [], []
    for step in range({steps}):
        scores = model(torch.randn(32, 8), 1e6 * (step >= {fault}))
        loss = scores.mean()
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append({{name: p.grad.norm().item() for name, p in model.named_parameters()}})
        optimizer.step()
"""


def stack(steps=12, fault=10**6, gain=1.0):
    return STACK.format(steps=steps, fault=fault, gain=gain)


class Screen:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def lines(self):
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def words(self):
        """However the lines are wrapped."""
        return " ".join(self.text.split())

    @property
    def cursor(self):
        return " ".join(next(line for line in self.lines if line.lstrip("│").startswith("▌")).split())

    def line(self, part):
        return " ".join(next((line for line in self.lines if part in line), f"no {part!r} in {self.text}").split())

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.pilot.pause()

    async def click(self, part):
        y, line = next((y, line) for y, line in enumerate(self.lines) if part in line)
        await self.pilot.click(offset=(line.index(part), y))
        await self.pilot.pause()

    async def until(self, part):
        deadline = time.monotonic() + 45
        while part not in self.words:
            assert time.monotonic() < deadline, f"no {part!r} in\n{self.text}"
            await self.pilot.pause(0.05)


def browse(place, reference=None, size=(80, 24)):
    """Runs the decorated function at once, with the screen of a browser that has read the whole run."""

    async def drive(check):
        app = Browser(place, reference)
        async with app.run_test(size=size, notifications=True) as pilot:
            while app.follower.is_reading:
                await pilot.pause(0.02)
            await pilot.pause()
            await check(Screen(pilot))

    return lambda check: asyncio.run(drive(check))
