"""Pairs of a correct kernel and its reference that round differently, many of them in half precision throughout."""

import math

import torch
import torch.nn.functional as F


def rms_norm_in_float32(x, weight, eps=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b, eps=1e-5):
        rows = x.reshape(-1, x.shape[-1]).float()
        centred = rows - rows.mean(1, keepdim=True)
        rstd = torch.rsqrt(centred.square().mean(1, keepdim=True) + eps)
        ctx.save_for_backward(centred * rstd, rstd, w)
        return (centred * rstd * w.float() + b.float()).to(x.dtype).view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        normed, rstd, w = ctx.saved_tensors
        rows = grad.reshape(normed.shape).float()
        scaled = rows * w.float()
        dx = (scaled - scaled.mean(1, keepdim=True) - normed * (scaled * normed).mean(1, keepdim=True)) * rstd
        return dx.to(w.dtype).view(grad.shape), (rows * normed).sum(0).to(w.dtype), rows.sum(0).to(w.dtype), None


def tiled_attention(q, k, v, causal=False):
    top = torch.full((*q.shape[:-1], 1), -math.inf)
    total, out = torch.zeros_like(top), torch.zeros(*q.shape[:-1], v.shape[-1])
    for start in range(0, k.shape[-2], 256):
        keys, values = k[..., start : start + 256, :].float(), v[..., start : start + 256, :]
        scores = q.float() @ keys.mT / math.sqrt(q.shape[-1])
        if causal:
            is_later = torch.arange(start, start + keys.shape[-2]) > torch.arange(q.shape[-2])[:, None]
            scores = scores.masked_fill(is_later, -math.inf)
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True)).detach()
        weights, carried = (scores - new_top).exp(), (top - new_top).exp()
        total = total * carried + weights.sum(-1, keepdim=True)
        out, top = out * carried + weights.to(v.dtype).float() @ values.float(), new_top
    return (out / total).to(q.dtype)


def cross_entropy(logits, target, ignore_index=-100):
    wide, counted = logits.float(), target != ignore_index
    losses = wide.logsumexp(-1) - wide.gather(-1, target.clamp_min(0)[..., None])[..., 0]
    return (losses.where(counted, 0).sum() / counted.sum()).to(logits.dtype)


def rotary(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def rotary_reference(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def whole_blocks(x):
    assert x.shape[-1] % 16 == 0 and x.is_contiguous(), "needs whole, contiguous blocks"
    return x.float().unflatten(-1, (-1, 16)).sum(-1).sum(-1).to(x.dtype)


def softmax_in_half(x):
    powers = (x - x.amax(-1, keepdim=True).detach()).exp()
    return powers / powers.sum(-1, keepdim=True, dtype=torch.float32).to(x.dtype)


def gelu_by_erf(x):
    return 0.5 * x * (1 + torch.erf(x * 0.7071067811865476))


def gelu_by_tanh(x):
    wide = x.float()
    return (0.5 * wide * (1 + torch.tanh(0.7978845608028654 * (wide + 0.044715 * wide**3)))).to(x.dtype)


def cosine(a, b):
    a32, b32 = a.float(), b.float()
    return ((a32 * b32).sum(-1) / (a32.norm(dim=-1).clamp_min(1e-8) * b32.norm(dim=-1).clamp_min(1e-8))).to(a.dtype)


PAIRS = {
    "silu in half": (lambda gate, up: gate * torch.sigmoid(gate) * up, lambda gate, up: F.silu(gate) * up),
    "gelu in half": (gelu_by_erf, lambda x: F.gelu(x)),
    "gelu by tanh": (gelu_by_tanh, lambda x: F.gelu(x, approximate="tanh")),
    "bias and gelu": (lambda x, bias: F.gelu(x.float() + bias).to(x.dtype), lambda x, bias: F.gelu(x + bias)),
    "packed gate": (lambda x: x[..., : x.shape[-1] // 2] * x[..., x.shape[-1] // 2 :].sigmoid(), lambda x: F.glu(x)),
    "softplus": (lambda x: torch.logaddexp(x, torch.zeros_like(x)), lambda x: F.softplus(x)),
    "mish in half": (lambda x: x * torch.tanh(F.softplus(x)), lambda x: F.mish(x)),
    "softmax in half": (softmax_in_half, lambda x: x.softmax(-1)),
    "log softmax in half": (lambda x: x - x.logsumexp(-1, keepdim=True), lambda x: x.log_softmax(-1)),
    "rms norm": (rms_norm_in_float32, lambda x, weight, eps=1e-6: F.rms_norm(x, x.shape[-1:], weight, eps)),
    "layer norm": (LayerNorm, lambda x, w, b, eps=1e-5: F.layer_norm(x, x.shape[-1:], w, b, eps)),
    "attention": (
        tiled_attention,
        lambda q, k, v, causal=False: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
    ),
    "cross entropy": (
        cross_entropy,
        lambda logits, target, ignore_index=-100: F.cross_entropy(logits.flatten(0, -2), target.flatten()),
    ),
    "rotary": (rotary, rotary_reference),
    "linear": (lambda x, weight, bias: x @ weight.mT + bias, lambda x, weight, bias: F.linear(x, weight, bias)),
    "sum in order": (lambda x: x.float().cumsum(-1)[..., -1].to(x.dtype), lambda x: x.sum(-1)),
    "whole blocks": (whole_blocks, lambda x: x.sum(-1)),
    "cosine": (cosine, lambda a, b: F.cosine_similarity(a.float(), b.float(), dim=-1).to(a.dtype)),
    "row maximum": (lambda x: x.max(-1).values, lambda x: x.amax(-1)),
    "argmax": (lambda x: x.shape[-1] - 1 - x.flip(-1).argmax(-1), lambda x: x.argmax(-1)),
    "lerp in half": (lambda a, b, alpha=0.3: a * (1 - alpha) + b * alpha, lambda a, b, alpha=0.3: a.lerp(b, alpha)),
    "in place": (lambda x, y: x.copy_(x + 2 * y), lambda x, y: x.add_(y, alpha=2)),
    "embedding": (lambda ids, table: table.float()[ids].to(table.dtype), lambda ids, table: F.embedding(ids, table)),
}
