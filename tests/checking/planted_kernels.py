"""Kernels written as a GPU's would be, in blocks and with hand-made derivatives. Each takes a bug to plant in it."""

import math

import torch
import torch.nn.functional as F

BLOCK = 64


def swiglu_reference(gate, up):
    return F.silu(gate) * up


def swiglu(bug=None):
    class SwiGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            shape = torch.broadcast_shapes(gate.shape, up.shape)
            count = math.prod(shape)
            g, u = (each.expand(shape).reshape(-1).float() for each in (gate, up))
            if bug == "strides" and gate.shape == shape and 0 not in gate.stride():
                g = gate.as_strided((count,), (1,)).float()
            if bug == "broadcasting" and count:
                u = up.reshape(-1).float().repeat(count // up.numel())
            out = torch.empty(count, dtype=gate.dtype)
            end = count // BLOCK * BLOCK if bug == "tail" and count > BLOCK else count
            out[:end] = (g * torch.sigmoid(g) * u)[:end]
            if bug == "grid limit":
                out[65536:] = 0
            if bug == "writes input" and gate.is_contiguous() and gate.shape == shape:
                gate.data.copy_(out.view(shape))
            return out.view(shape).float() if bug == "dtype" else out.view(shape)

        @staticmethod
        def backward(ctx, grad):
            gate, up = ctx.saved_tensors
            if bug == "gradient strides" and 0 not in grad.stride():
                grad = grad.as_strided(grad.shape, torch.empty(grad.shape).stride())
            g, u, grad = gate.float(), up.float(), grad.float()
            s = torch.sigmoid(g)
            slope = s if bug == "gradient" else s * (1 + g * (1 - s))
            return (grad * u * slope).to(gate.dtype), (grad * g * s).to(up.dtype)

    return SwiGLU


def softmax_reference(x, dim=-1):
    return torch.softmax(x, dim)


def softmax(bug=None):
    def kernel(x, dim=-1):
        dim = -1 if bug == "option" else dim
        rows = x.float().movedim(dim, -1)
        size = rows.shape[-1]
        padded = F.pad(rows, (0, -size % BLOCK), value=0.0 if bug == "padding" else -math.inf)
        top = padded.amax(-1, keepdim=True).detach()
        top = {"overflow": top * 0, "maximum starts at 0": top.clamp_min(0)}.get(bug, top)
        powers = (padded - top).exp()
        return (powers / powers.sum(-1, keepdim=True))[..., :size].movedim(-1, dim).to(x.dtype)

    return kernel


def layer_norm_reference(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def layer_norm(bug=None):
    def kernel(x, weight, bias, eps=1e-5):
        wide = x.float()
        mean = wide.mean(-1, keepdim=True)
        variance = (wide - mean).square().mean(-1, keepdim=True)
        if bug == "one-pass variance":
            variance = (wide.square().mean(-1, keepdim=True) - mean * mean).clamp_min(0)
        if bug == "square in half":
            variance = (wide - mean).to(x.dtype).square().float().mean(-1, keepdim=True)
        spread = variance.sqrt() + eps if bug == "eps" else (variance + eps).sqrt()
        return ((wide - mean) / spread * weight.float() + bias.float()).to(x.dtype)

    return kernel


def matmul_reference(a, b):
    return a @ b


def matmul(bug=None):
    def kernel(a, b):
        (rows, inner), (_, columns) = a.shape, b.shape
        a, b = F.pad(a, (0, -inner % BLOCK)), F.pad(b, (0, 0, 0, -inner % BLOCK))
        blocks = a.float().unflatten(1, (-1, BLOCK)).transpose(0, 1) @ b.float().unflatten(0, (-1, BLOCK))
        if bug != "half accumulator":
            return blocks.sum(0).to(a.dtype)
        total = torch.zeros(rows, columns, dtype=a.dtype)
        for block in blocks:
            total = total + block.to(a.dtype)
        return total

    return kernel


def leaky_relu_reference(x, slope=0.01):
    return F.leaky_relu(x, slope)


def leaky_relu(bug=None):
    workspaces = {}

    def kernel(x, slope=0.01):
        out = torch.where(x > 0, x, x * slope)
        if bug == "hides NaN":
            return out.nan_to_num(0.0, math.inf, -math.inf)
        if bug == "shared workspace":
            return workspaces.setdefault((x.shape, x.dtype), torch.empty_like(out)).copy_(out.detach())
        return out

    return kernel


KERNELS = {
    "swiglu": (swiglu, swiglu_reference),
    "softmax": (softmax, softmax_reference),
    "layer_norm": (layer_norm, layer_norm_reference),
    "matmul": (matmul, matmul_reference),
    "leaky_relu": (leaky_relu, leaky_relu_reference),
}
# For the command line.
good_swiglu, swiglu_with_bad_tail = swiglu(), swiglu("tail")
