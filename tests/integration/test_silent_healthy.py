"""Trainings that look like silent faults, and are none."""

import pytest
from silent_scripts import ADAM, BACKBONE, LAYERS, RESUMED, SCALED, UPDATE, script, sgd

EXPERTS = "self.router = nn.Linear(8, 4)\nself.router.bias.data[3] = -50\nself.experts = nn.ModuleList(mlp(8, 8, 1) for _ in range(4))"
GATE = "gate, pick = self.router(x).softmax(-1).max(-1)\n"
GAN = f"critic = mlp(1, 16, 1, act=nn.LeakyReLU)\nother = torch.optim.RMSprop(critic.parameters(), 1e-3)\n{ADAM}"
CRITIC = "other.zero_grad()\n(critic(model(x).detach()).mean() - critic(y).mean()).backward()\nother.step()\n"
WARM = "\nwarm = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: {})"

HEALTHY = {
    "frozen": script(setup=f"model.first.requires_grad_(False)\n{ADAM}"),
    "unfrozen later": script(setup="opt = torch.optim.Adam(model.last.parameters())", data='if step == 18: opt.add_param_group({"params": model.first.parameters()})', steps=28),
    "detached at first": script(forward="h = self.first(x).relu()\nreturn self.last(h.detach() if step < 18 else h)", steps=22),
    "frozen by its rate": script(setup='opt = torch.optim.Adam([{"params": model.first.parameters(), "lr": 0}, {"params": model.last.parameters()}])'),
    "backbone in eval": script(forward="with torch.no_grad(): h = self.first(x).relu()\nreturn self.last(h)", setup=f"model.first.eval()\n{ADAM}"),
    "backbone left out": script(init=BACKBONE, setup="opt = torch.optim.Adam(model.last.parameters())"),
    "backbone under no_grad": script(init=BACKBONE, forward="with torch.no_grad():\n    h = self.first(x)\nreturn self.last(h)"),
    "biases alone": script(setup="opt = torch.optim.Adam([model.first.bias, model.last.bias])"),
    "input alone": script(setup="shift = torch.zeros(8, requires_grad=True)\nopt = torch.optim.Adam([shift])", data="x = x + shift"),
    "attached teacher": script(setup=f"teacher = Net()\n{ADAM}", data="y = y + 0.9 * teacher(x)"),
    "target inside the model": script(init=f"{LAYERS}\nself.target = nn.Linear(8, 1)", forward="with torch.no_grad(): t = self.target(x)\nreturn self.last(self.first(x).relu()) - t"),
    "spare head": script(init=f"{LAYERS}\nself.classes = nn.Linear(32, 5)"),
    "bias that cancels": script(setup="opt = torch.optim.Adam(model.parameters(), lr=0.1)", loss="loss = F.relu(1 - (model(x + 3) - model(x - 3))).mean()", steps=30),
    "loss on a derivative": script(forward="return self.last(self.first(x).tanh())", loss="[slope] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)\nloss = (slope - 1).square().mean()"),
    "resumed when sharp": script(init=f"{LAYERS}\nself.first.weight.data *= 30", forward="return self.last(self.first(x).tanh())", setup=RESUMED),
    "perceptual loss": script(setup=f"judge = mlp(1, 8, 8).eval()\n{ADAM}", loss="loss = F.mse_loss(judge(model(x)), judge(y))"),
    "teacher": script(setup=f"teacher = Net()\n{ADAM}", data="with torch.no_grad(): y = teacher(x)"),
    "moving average": script(init=f"{LAYERS}\nself.slow = nn.Linear(8, 32)", update=f"{UPDATE}\nwith torch.no_grad():\n    for a, b in zip(model.slow.parameters(), model.first.parameters()): a.lerp_(b, 0.001)"),
    "lora with a warm-up": script(init=f"{LAYERS}\nself.requires_grad_(False)\nself.a, self.b = nn.Linear(8, 2, bias=False), nn.Linear(2, 32, bias=False)\nnn.init.zeros_(self.b.weight)", forward="return self.last(F.relu(self.first(x) + self.b(self.a(x))))", setup=ADAM + WARM.format("s / 1000"), update=f"{UPDATE}\nwarm.step()"),
    "warm-up in bfloat16": script(setup="model.bfloat16()\nopt = torch.optim.Adam(model.parameters(), lr=1e-2)" + WARM.format("s / 2000"), loss="loss = F.mse_loss(model(x.bfloat16()).float(), y)", update=f"{UPDATE}\nwarm.step()"),
    "decay to zero": script(setup=ADAM + WARM.format("1 - s / 16"), update=f"{UPDATE}\nwarm.step()", steps=17),
    "master weights": script(setup="master = [p.detach().clone().requires_grad_() for p in model.parameters()]\nmodel.bfloat16()\nopt = torch.optim.Adam(master, lr=1e-5)", loss="loss = F.mse_loss(model(x.bfloat16()).float(), y)", update="model.zero_grad()\nloss.backward()\nfor m, p in zip(master, model.parameters()): m.grad = p.grad.float()\nopt.step()\nfor m, p in zip(master, model.parameters()): p.data.copy_(m)"),
    "layer scale": script(init=f"{LAYERS}\nself.branch = mlp(8, 16, 16, 8)\nself.gamma = nn.Parameter(torch.full((8,), 1e-6))", forward="return self.last(self.first(x + self.gamma * self.branch(x)).relu())", setup=sgd(1e-4)),
    "zero head": script(init=f"{LAYERS}\nnn.init.zeros_(self.last.weight)", setup="opt = torch.optim.Adam(model.parameters(), lr=0.05)"),
    "tiny start": script(init="self.net = mlp(8, 16, 16, 16, 1, bias=False)\nfor each in self.parameters(): each.data *= 0.01", forward="return self.net(x)", setup="opt = torch.optim.Adam(model.parameters(), lr=0.01)", steps=60),
    "sparse embedding": script(init="self.table = nn.Embedding(5000, 8, sparse=True)", forward="return self.table(torch.randint(5000, (32,))).sum(1, keepdim=True)", setup="opt = torch.optim.SparseAdam(model.parameters())"),
    "idle expert, skipped": script(init=EXPERTS, forward=GATE + "out = torch.zeros(32, 1)\nfor i in pick.unique().tolist(): out[pick == i] = self.experts[i](x[pick == i])\nreturn out * gate[:, None]"),
    "idle expert, empty batch": script(init=EXPERTS, forward=GATE + "out = torch.zeros(32, 1)\nfor i, each in enumerate(self.experts): out[pick == i] = each(x[pick == i])\nreturn out * gate[:, None]"),
    "idle expert, masked": script(init=EXPERTS, forward=GATE + "return sum(each(x) * (gate * (pick == i))[:, None] for i, each in enumerate(self.experts))"),
    "idle expert, gathered": script(init=EXPERTS, forward=GATE + "return torch.cat([each(x) for each in self.experts], 1).gather(1, pick[:, None]) * gate[:, None]"),
    "idle head": script(init='self.first = nn.Linear(8, 32)\nself.heads = nn.ModuleDict({"a": nn.Linear(32, 1), "b": nn.Linear(32, 5)})', forward='return self.heads["a"](self.first(x).relu())'),
    "encoder and its template": script(init="self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)\nself.encoder = nn.TransformerEncoder(self.layer, 2)\nself.last = nn.Linear(8, 1)", forward="return self.last(self.encoder(x.view(8, 4, 8))).view(32, 1)"),
    "switched-off term": script(init=f"{LAYERS}\nself.aux = nn.Linear(32, 1)", forward="h = self.first(x).relu()\nself.extra = self.aux(h)\nreturn self.last(h)", loss="loss = F.mse_loss(model(x), y) + 0.0 * F.mse_loss(model.extra, -y)"),
    "wasserstein gan": script(setup=GAN, data=CRITIC + "for p in critic.parameters(): p.data.clamp_(-0.01, 0.01)", loss="loss = -critic(model(x)).mean()"),
    "several critic steps": script(setup=GAN, data=3 * CRITIC, loss="loss = -critic(model(x)).mean()", steps=10),
    "toggled gan": script(setup=GAN, data="critic.requires_grad_(True)\n" + CRITIC + "critic.requires_grad_(False)", loss="loss = -critic(model(x)).mean()"),
    "accumulation": script(update="(loss / 3).backward()\nif step % 3 == 2:\n    opt.step()\n    opt.zero_grad(set_to_none=False)", steps=36),
    "two periods": script(setup="opt, slow = torch.optim.Adam(model.first.parameters()), torch.optim.Adam(model.last.parameters())", update=f"{UPDATE}\nif step % 4 == 3:\n    slow.step()\n    slow.zero_grad()"),
    "cleared through data": script(update="loss.backward()\nopt.step()\nfor p in model.parameters(): p.grad.data.zero_()"),
    "assigned gradients": script(update="for p, g in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))): p.grad = g\nopt.step()"),
    "by hand": script(setup="", update="model.zero_grad()\nloss.backward()\nfor p in model.parameters(): p.data -= 0.01 * p.grad"),
    "accumulation by hand": script(setup="", update="loss.backward()\nif step % 2:\n    for p in model.parameters(): p.data -= 0.01 * p.grad\n    model.zero_grad()"),
    "closure": script(setup="opt = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn='strong_wolfe')", loss="def closure():\n    opt.zero_grad()\n    loss = F.mse_loss(model(x), y)\n    loss.backward()\n    return loss", update="opt.step(closure)", steps=12),
    "two phases": script(setup="opts = [torch.optim.Adam(model.parameters()), torch.optim.Adam(model.last.parameters())]", data="opt = opts[step >= 4]"),
    "coordinates": script(init=f"{LAYERS}\nself.t = torch.randn(32, 8, requires_grad=True)", forward="return self.last(self.first(self.t).tanh())", loss="u = model(x)\nloss = (torch.autograd.grad(u.sum(), model.t, create_graph=True)[0] - u).square().mean()"),
    "hinge": script(loss="loss = F.relu(1 - (10 + model(x))).mean() + F.relu(model(x) - 50).mean() + F.mse_loss(model(x), y)"),
    "sparse code": script(init="self.first = nn.Linear(8, 256)\nnn.init.constant_(self.first.bias, -1.2)\nself.last = nn.Linear(256, 1)"),
    "confident classifier": script(init="self.first = nn.Linear(8, 1)", forward="return self.first(x).sigmoid()", setup="opt = torch.optim.Adam(model.parameters(), lr=0.5)", data="x[:, 0] += 3 * x[:, 0].sign()", loss="loss = F.binary_cross_entropy(model(x), (x[:, :1] > 0).float())", steps=70),
    "long recurrence": script(init="self.cell = nn.RNNCell(8, 16)\nself.start = nn.Parameter(torch.zeros(16))\nself.last = nn.Linear(16, 1)", forward="h = self.start.expand(32, -1)\nfor _ in range(30): h = self.cell(x, h)\nreturn self.last(h)"),
    "raw targets": script(setup="opt = torch.optim.Adam(model.parameters(), lr=0.05)", data="x, y = 10 * x + 50, 1e5 + 1e4 * y", steps=40),
    "new task": script(setup=sgd(0.2), init="self.first = nn.Linear(8, 1)", forward="return self.first(x)", data="y = x[:, :1] if step < 40 else x[:, 1:2]", steps=50),
    "batches of one": script(setup=sgd(0.003), loss="loss = F.mse_loss(model(x[:1]), y[:1])", steps=400),
    "next fold": script(data=f"if step == 30:\n    model = Net()\n    {ADAM}\ny = y * (10 if step >= 30 else 1)", steps=40),
    "scaler finding its scale": script(setup=f'{ADAM}\nscaler = torch.amp.GradScaler("cpu", 2.0**30)', loss='with torch.autocast("cpu", dtype=torch.float16):\n    loss = F.mse_loss(model(x), y)', update=SCALED, steps=40),
    "pairs of one vector": script(loss="s = model(x).squeeze(1)\nloss = F.softplus(-(s.unsqueeze(1) - s) * (y - y[:, 0]).sign()).mean()"),
    "pairs of two vectors": script(loss="good, bad = model(x)[:, 0], model(-x)[:, 0]\ngood = good.unsqueeze(1)\nloss = F.relu(1 - (good - bad)).mean()"),
    "pairs with targets, updated by hand": script(setup="", loss="loss = (y[:, 0][:, None] - model(x)[:, 0]).abs().mean()", update="loss.backward()\nwith torch.no_grad():\n    for p in model.parameters(): p -= 0.01 * p.grad; p.grad = None"),
    "pairs with targets": script(loss="loss = (y[:, 0][:, None] - model(x)[:, 0]).abs().mean()"),
    "nearest neighbours": script(loss="loss = (model(x) - y[:, 0]).abs().min(1).values.mean()"),
    "squared distances": script(forward="return self.first(x)", init="self.first = nn.Linear(8, 4)", loss="a, b = model(x), model(x + 1)\nloss = (a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T).mul(-1).exp().mean()"),
    "frequencies": script(init="self.last = nn.Linear(32, 1)", forward="return self.last((x[:, :1] * torch.linspace(0, 3, 32)).sin())"),
    "broadcast in a metric": script(loss="out = model(x)\nloss = F.mse_loss(out, y)\nerror = (out - y[:, 0]).abs().mean().item()"),
}  # fmt: skip


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name, scripts):
    scripts.watched(HEALTHY[name], "auto").assert_quiet()
