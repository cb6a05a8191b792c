"""Training scripts that lose precision, each in its own way, and sound ones that look as if they did."""

import textwrap


def program(body, data="torch.randn(32, 16)", after="", dtype="float32", autocast=None, width=16, loss=None, steps=2):
    """`body` is the forward method of a module in front of a small classifier. `after` runs once the model is built."""
    return f"""
class Front(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
    def forward(self, x):
{textwrap.indent(textwrap.dedent(body).strip(), " " * 8)}
model = nn.Sequential(Front(), nn.Linear({width}, 24), nn.GELU(), nn.Linear(24, 4)).to(torch.{dtype})
{textwrap.dedent(after)}
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range({steps}):
    x = {data}
    with torch.autocast("cpu", torch.{autocast or "bfloat16"}, enabled={bool(autocast)}):
        out = model(x).reshape(-1, 4)
        y = torch.randint(4, (len(out),))
{textwrap.indent(textwrap.dedent(loss or "loss = F.cross_entropy(out.float(), y)").strip(), " " * 8)}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
"""


def custom_op(name, body):
    return f"""
@torch.library.custom_op("precision_tests::{name}", mutates_args=())
def {name}(x: torch.Tensor) -> torch.Tensor:
{textwrap.indent(textwrap.dedent(body).strip(), " " * 4)}
{name}.register_autograd(lambda ctx, gradient: gradient)
"""


# By name: the rule, and the script. Its line is marked as the culprit.
FAULTY = {
    "variance by moments": ("cancellation", program("""
        mean = x.mean(-1, keepdim=True)
        square = (x * x).mean(-1, keepdim=True)
        variance = square - mean * mean  # culprit
        return (x - mean) * torch.rsqrt(variance.clamp_min(0) + 1e-2)
    """, "50000 + 2 * torch.randn(32, 16)")),
    "variance by moments in bfloat16": ("cancellation", program("""
        h = self.linear(x) + 12
        mean = h.mean(-1, keepdim=True)
        variance = h.pow(2).mean(-1, keepdim=True) - mean.pow(2)  # culprit
        return (h - mean) / (variance.relu() + 1e-2).sqrt()
    """, autocast="bfloat16")),
    "variance by moments in each of several layers": ("cancellation", program("""
        for _ in range(3):
            h = self.linear(F.layer_norm(x, [16])) / 2 + 1000
            mean = h.mean(-1, keepdim=True)
            variance = (h * h).mean(-1, keepdim=True) - mean * mean  # culprit
            x = (h - mean) / variance.clamp_min(1e-5).sqrt()
            for _ in range(8):
                x = 1.1 * F.silu(x)
        return x
    """)),
    "variance of a few rows": ("cancellation", program("""
        mean = x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean * mean  # culprit
        return (x - mean) * torch.rsqrt(variance.clamp_min(0) + 1e-4)
    """, "torch.cat([1000 + 0.1 * torch.randn(8, 16), 100 * torch.randn(24, 16)])")),
    "distances by expansion": ("cancellation", program("""
        centres = 6371000 + torch.linspace(-500, 500, 16)[:, None].expand(16, 16)
        cross = x @ centres.T
        squared = x.square().sum(-1, keepdim=True) + centres.square().sum(-1) - 2 * cross  # culprit
        return squared.clamp_min(0).sqrt() / 2000
    """, "6371000 + 300 * torch.randn(32, 16)")),
    "one minus exp": ("cancellation", program("""
        rate = F.softplus(self.linear(x)) * 1e-7
        chance = 1 - torch.exp(-rate)  # culprit
        return chance * 1e7
    """)),
    "finite difference": ("cancellation", program("""
        ahead, here = torch.tanh(self.linear(x + 1e-7)), torch.tanh(self.linear(x))
        return (ahead - here) / 1e-7  # culprit
    """)),
    "preferences from long sums": ("cancellation", program("return self.linear(x)", "torch.randn(2048, 16)", autocast="bfloat16", loss="""
        scores = out.log_softmax(-1).gather(1, y[:, None]).view(8, 256).sum(1)
        loss = -F.logsigmoid(0.5 * (scores[:4] - scores[4:])).float().mean()  # culprit
    """)),
    "outside any module": ("cancellation", program("return self.linear(x)", loss="""
        shifted = out + 3000
        spread = (shifted * shifted).mean(0) - shifted.mean(0) ** 2  # culprit
        loss = F.cross_entropy(out / (spread.clamp_min(0) + 1e-3).sqrt(), y)
    """)),
    "positions in bfloat16": ("cast", program("""
        h = self.linear(x)
        positions = torch.arange(x.shape[0]).to(h.dtype)  # culprit
        angles = positions[:, None] * 0.7 ** torch.arange(8)
        return h + torch.cat([angles.sin(), angles.cos()], -1)
    """, "torch.randn(2048, 16)", autocast="bfloat16")),
    "arange in float16": ("cast", program("""
        positions = torch.arange(8000, 8064, dtype=x.dtype)  # culprit
        return x + torch.sin(positions.float()[:, None] * torch.linspace(0.1, 1, 16)).to(x.dtype)
    """, "torch.randn(64, 16).half()", dtype="float16")),
    "angles under autocast": ("cast", program("""
        positions = torch.arange(x.shape[0]).float()[:, None]
        angles = positions @ (0.7 ** torch.arange(16.0))[None]  # culprit
        return self.linear(x) * angles.cos()
    """, "torch.randn(2048, 16)", autocast="bfloat16")),
    "angles that hardly matter yet": ("cast", program("""
        angles = torch.outer(torch.arange(len(x), dtype=x.dtype), (0.7 ** torch.arange(16)).to(x.dtype))  # culprit
        return x + 1e-3 * angles.sin()
    """, "torch.randn(1024, 16).bfloat16()", dtype="bfloat16")),
    "timestamps before the model": ("cast", program("""
        return (x - x[:, :1]) / 300
    """, "(1_700_000_000 + torch.randint(60, (32, 16)).cumsum(1)).float()  # culprit")),
    "raw readings in bfloat16": ("cast", program("""
        x = x.to(torch.bfloat16)  # culprit
        return F.layer_norm(x.float(), (16,))
    """, "1013 + 5 * torch.randn(32, 16)")),
    "frequencies cast with the model": ("cast", program("""
        angles = torch.arange(4000, 4032).float()[:, None] * self.frequencies.float()
        return x * angles.cos().to(x.dtype)
    """, "torch.randn(32, 16).bfloat16()", """
        model[0].register_buffer("frequencies", 0.9 ** torch.arange(16.0))
        model.to(torch.bfloat16)  # culprit
    """)),
    "ids through bfloat16": ("cast", program("""
        ids = torch.randint(4000, (len(x),))
        ids = ids.to(x.dtype)  # culprit
        return self.table(ids.long())
    """, "torch.randn(32, 16).bfloat16()", "model[0].table = nn.Embedding(4100, 16).bfloat16()", "bfloat16")),
    "ids beside features": ("cast", program("""
        rows = torch.cat([torch.randint(1 << 30, (32, 1)), x], 1)  # culprit
        return rows[:, 1:] + self.table(rows[:, 0].long() % 100)
    """, after="model[0].table = nn.Embedding(100, 16)")),
    "a branch that the residual swallows": ("accumulation", program("""
        stream = x + self.linear(x - 300)  # culprit
        return F.layer_norm(stream, (16,))
    """, "torch.full((32, 16), 300.0).bfloat16()", dtype="bfloat16")),
    "running sum in bfloat16": ("accumulation", program("""
        total = torch.zeros_like(x[0])
        for row in x:
            total = total + row  # culprit
        return total / len(x)
    """, "torch.rand(600, 4, 16).bfloat16()", dtype="bfloat16", steps=1)),
    "sum in place": ("accumulation", program("""
        total = torch.full_like(x, 4.0)
        for _ in range(200):
            total += 0.01 * x  # culprit
        return total - 4
    """, "torch.rand(8, 16).bfloat16()", dtype="bfloat16", steps=1)),
    "log of one plus": ("accumulation", program("""
        grown = 1 + self.linear(x) * 1e-7  # culprit
        return torch.log(grown) * 1e7
    """)),
    "squares underflow": ("underflow", program("""
        squares = x * x  # culprit
        return (x.float() * torch.rsqrt(squares.float().mean(-1, keepdim=True) + 1e-12)).clamp(-4, 4).half()
    """, "(1e-4 * torch.randn(32, 16)).half()", dtype="float16")),
    "product of probabilities": ("underflow", program("""
        chances = torch.sigmoid(x)
        joint = chances.prod(1)  # culprit
        return torch.log(joint.double() + 1e-300).float() / 100
    """, "torch.randn(8, 200, 16)")),
    "softmax and then log": ("underflow", program("""
        chances = torch.softmax(x * 12, -1)  # culprit
        return (chances.float() + 1e-30).log().half() / 20
    """, "torch.randn(32, 16).half()", dtype="float16")),
    "gradients without a loss scale": ("underflow", program("return self.linear(x)", autocast="float16", loss="""
        loss = F.cross_entropy(out.float(), y) * 1e-6  # culprit
    """)),
    "squares overflow": ("overflow", program("""
        power = x.pow(2).mean(-1, keepdim=True)  # culprit
        return x * torch.rsqrt(power + 1e-3)
    """, "(150 * torch.randn(32, 16)).half()", dtype="float16")),
    "normal equations": ("ill-conditioned", program("""
        basis = torch.linspace(0, 1, 16)[:, None] ** torch.arange(8)
        fitted = torch.linalg.solve(basis.T @ basis, basis.T @ x.T)  # culprit
        return fitted.T / 1e4
    """, width=8)),
    "kernel that drops a tail": ("kernel", custom_op("doubled", """
        out = 2 * x
        if x.dtype == torch.float32:
            out[:, -3:] = 0
        return out
    """) + program("return doubled(self.linear(x))  # culprit")),
    "kernel that ignores strides": ("kernel", custom_op("tripled", """
        return 3 * x.as_strided(x.shape, (x.shape[1], 1))
    """) + program("return tripled(self.linear(x).T).T  # culprit")),
    "kernel with a race": ("nondeterministic", "import os\n" + custom_op("racy", """
        return x * torch.tensor(list(os.urandom(x.shape[1]))).to(x.dtype) / 128
    """) + program("return racy(self.linear(x))  # culprit")),
}  # fmt: skip

_ATTENTION = """
    h = self.linear(x)
    scores = h @ h.mT / 4
    visible = torch.ones(12, 12).tril().bool() & (torch.arange(12) >= 3)
    scores = scores + torch.zeros(12, 12, dtype=scores.dtype).masked_fill(~visible, {})
    return (scores.softmax(-1) @ h)[:, 3:]
"""
_REGRESSION = """
model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.45)
truth = torch.randn(4, 2)
for step in range(34):
    x = torch.randn(256, 4)
    y = x @ truth
    with torch.autocast("cpu", torch.bfloat16, enabled={}):
        loss = {}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
"""

HEALTHY = {
    "two-pass variance": program("""
        centred = x - x.mean(-1, keepdim=True)
        return centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5)
    """, "50000 + 2 * torch.randn(32, 16)"),
    "mean of what is centred": program("""
        h = F.layer_norm(self.linear(x), (16,))
        mean = h.mean(-1, keepdim=True)
        return (h - mean) / h.std(-1, keepdim=True)
    """, "torch.randn(32, 16).bfloat16()", dtype="bfloat16"),
    "positions in float32": program("""
        angles = torch.arange(x.shape[0]).float()[:, None] * 0.7 ** torch.arange(8)
        h = self.linear(x)
        return h + torch.cat([angles.sin(), angles.cos()], -1).to(h.dtype)
    """, "torch.randn(2048, 16)", autocast="bfloat16"),
    "padding rows masked whole": program(_ATTENTION.format("-1e9"), "torch.randn(4, 12, 16)"),
    "padding rows in bfloat16": program(_ATTENTION.format("-1e4"), "torch.randn(4, 12, 16)", autocast="bfloat16"),
    "Kahan summation": program("""
        total = lost = torch.zeros_like(x[0])
        for row in x:
            term = row - lost
            grown = total + term
            lost, total = (grown - total) - term, grown
        return total / len(x)
    """, "torch.rand(100, 4, 16).bfloat16()", dtype="bfloat16", steps=1),
    "straight-through quantisation": program("""
        h = self.linear(x)
        scale = h.abs().amax() / 127
        h = h + ((h / scale).round() * scale - h).detach()
        return h + (h.sign() - h).detach()
    """, autocast="bfloat16"),
    "float8 on purpose": program("""
        h = self.linear(x)
        return h + (h.to(torch.float8_e4m3fn).to(h.dtype) - h).detach()
    """),
    "bins from rounded values": program("""
        return self.table((x.bfloat16() * 20).round().long().abs()) + self.table((x * 5).bfloat16().abs().long())
    """, after="model[0].table = nn.Embedding(200, 16)"),
    "routing by top-k": program("""
        weights, chosen = self.linear(x).softmax(-1).topk(2)
        return torch.zeros_like(x).scatter(1, chosen, (weights / weights.sum(-1, keepdim=True)).float()) * x
    """, autocast="bfloat16"),
    "policy ratio of one": program("return self.linear(x)", autocast="bfloat16", loss="""
        chosen = out.float().log_softmax(-1).gather(1, y[:, None])[:, 0]
        before = torch.tensor(chosen.tolist())
        gain = torch.randn(len(y))
        loss = -((chosen - before).exp() * (gain - gain.mean())).mean()
    """),
    "distilling from itself": program("return self.linear(x)", autocast="bfloat16", loss="""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            teacher = model(x)
        loss = F.cross_entropy(out, y) + F.kl_div(out.float().log_softmax(-1), teacher.softmax(-1), reduction="batchmean")
    """),
    "regression that converges": _REGRESSION.format(False, "((model(x) - y) ** 2).mean()"),
    "regression at bfloat16's floor": _REGRESSION.format(True, "F.mse_loss(model(x), y)"),
    "chaotic recurrence": program("""
        for _ in range(60):
            x = torch.tanh(self.linear(x) * 6)
        return x.detach()
    """, autocast="bfloat16"),
    "NumPy writes unseen": program("""
        h = (x * 1.1).contiguous()
        h.numpy()[:] = np.sort(h.numpy(), axis=1)
        return self.linear(h)
    """),
    "random custom kernel": custom_op("jittered", "return x + torch.randn_like(x) + np.random.rand()")
        + program("return jittered(self.linear(x))"),
    "decompositions and spectra": program("""
        h = self.linear(x)
        vectors = torch.linalg.eigh(x.T @ x).eigenvectors
        return torch.fft.irfft(torch.fft.rfft(h @ vectors) * 0.5j + 1, 16) + torch.cdist(h, h)[:, :16]
    """),
    "stock layers in float16 with a scaler": """
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.1), nn.GroupNorm(2, 8), nn.Flatten(), nn.Linear(72, 4))
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu")
for step in range(3):
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(torch.randn(8, 3, 8, 8)), torch.randint(4, (8,)))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(loss.item())
""",
    "transformer and LSTM in bfloat16": program("""
        return self.lstm(self.encoder(x))[0]
    """, "torch.randn(4, 12, 16).bfloat16()", """
        model[0].encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).bfloat16()
        model[0].lstm = nn.LSTM(16, 16, batch_first=True).bfloat16()
    """, "bfloat16"),
    "derivative inside the forward pass": program("""
        x = x.requires_grad_()
        return torch.autograd.grad(torch.tanh(self.linear(x)).sum(), x, create_graph=True)[0]
    """),
    "reentrant checkpoint": program("""
        return torch.utils.checkpoint.checkpoint(lambda h: F.dropout(self.linear(h), 0.2), x.requires_grad_(), use_reentrant=True)
    """, after="import torch.utils.checkpoint"),
}  # fmt: skip
