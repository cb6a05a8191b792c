"""Each step is of another kind, and none changes the weights. Usage: kinds.py CONFIG.json"""
import sys

import torch
from torch import nn
from msprobe.pytorch import PrecisionDebugger


class Attention(nn.Module):
    def forward(self, x, diagonal):
        scores = (x @ x.T).masked_fill(torch.ones(4, 4).triu(diagonal).bool(), float("-inf"))
        return torch.softmax(scores.view(2, 2, 4), -1).view(4, 4) @ x


class Root(nn.Module):
    def forward(self, x, floor):
        return torch.sqrt((x - x.min().detach()).abs() + floor)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention, self.root, self.last = nn.Linear(3, 3), Attention(), Root(), nn.Linear(3, 1)

    def forward(self, x, step):
        x = self.first(x)
        if step == 1:
            x = torch.sqrt(x.clamp(min=0))
        x = self.attention(x, 0 if step == 3 else 1)
        return self.last(self.root(x, 0.0 if step == 2 else 1.0))


debugger = PrecisionDebugger(config_path=sys.argv[1])
torch.manual_seed(0)
model = Net()
for step in range(4):
    debugger.start(model=model)
    model(torch.randn(4, 3), step).square().mean().backward()
    model.zero_grad()
    debugger.stop()
    debugger.step()
