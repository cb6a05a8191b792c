"""A small variational autoencoder on sensor readings. It trains well until one batch holds a dead sensor."""

import torch
import torch.nn.functional as F
from torch import nn


class Autoencoder(nn.Module):
    def __init__(self, samples=32, latent=4):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(samples, 64), nn.GELU(), nn.Linear(64, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 64), nn.GELU(), nn.Linear(64, samples))

    def forward(self, readings):
        centred = readings - readings.mean(dim=1, keepdim=True)
        signal = centred / centred.std(dim=1, keepdim=True)
        mean, log_variance = self.encoder(signal).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * torch.exp(0.5 * log_variance)
        divergence = 0.5 * (mean.square() + log_variance.exp() - log_variance - 1).mean()
        return F.mse_loss(self.decoder(code), signal) + 0.01 * divergence


def read_sensors(count=32, samples=32):
    phase, frequency = torch.rand(2, count, 1)
    waves = torch.sin(6.28 * phase + (0.2 + 0.3 * frequency) * torch.arange(samples))
    is_alive = torch.rand(count, 1) > 1e-4
    return waves * is_alive


torch.manual_seed(0)
model = Autoencoder()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(600):
    loss = model(read_sensors())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}", flush=True)
