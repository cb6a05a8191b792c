"""Training steps as users write them, for the benchmarks to time."""

import torch
import torch.nn.functional as F
from torch import nn


def mlp():
    model = nn.Sequential(
        nn.Linear(128, 384),
        nn.ReLU(),
        nn.Linear(384, 384),
        nn.ReLU(),
        nn.Linear(384, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )
    return classifier(model, torch.randn(4096, 128), torch.randint(10, (4096,)), batch=128)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
        self.second = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))

    def forward(self, x):
        return F.relu(x + self.second(self.first(x)))


def convnet():
    stages = []
    for before, width in ((3, 64), (64, 128), (128, 256)):
        stages += [nn.Conv2d(before, width, 3, stride=2, padding=1), Residual(width), Residual(width)]
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    return classifier(model, torch.randn(256, 3, 32, 32), torch.randint(10, (256,)), batch=16)


def classifier(model, inputs, labels, batch):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        rows = torch.randint(len(inputs), (batch,))
        loss = F.cross_entropy(model(inputs[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return model, step


def gpt2(device, batch, length, compiled=False, **shape):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(use_cache=False, **shape)
    model = GPT2LMHeadModel(config).to(device).train()
    run = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        tokens = torch.randint(config.vocab_size, (batch, length), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = run(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return model, step


WORKLOADS = {
    "mlp": mlp,
    "convnet": convnet,
    "transformer": lambda: gpt2(
        "cpu", 4, 128, n_layer=4, n_embd=256, n_head=4, vocab_size=8192, eos_token_id=0, bos_token_id=0
    ),
    "gpt2-16x1024": lambda: gpt2("cuda", 16, 1024),
    "gpt2-16x1024-compiled": lambda: gpt2("cuda", 16, 1024, compiled=True),
    "gpt2-4x128": lambda: gpt2("cuda", 4, 128),
}
ON_CPU = ["mlp", "convnet", "transformer"]


def build(name):
    torch.manual_seed(0)
    return WORKLOADS[name]()


def wait_for_device():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
