"""Each silent rule, on several mechanisms of its kind: one warning, on the line that a user would change."""

import pytest
from silent_scripts import ADAM, BACKBONE, LAYERS, RESUMED, SCALED, UPDATE, assert_warns, script, sgd

HERE = "  # culprit"
DEEP = "self.layers = nn.ModuleList(nn.Linear(32 if i else 8, 32{}) for i in range({}))\nself.last = nn.Linear(32, 1)"
HALF = 'with torch.autocast("cpu", dtype=torch.float16):\n    out = model(x)\n'
ATTENTION = (
    "self.embed = nn.Linear(1, 16)\nself.q, self.k = nn.Linear(16, 16), nn.Linear(16, 16)\nself.last = nn.Linear(16, 1)"
)

FAULTS = {
    "no-gradient": {
        "detach": ("detach cuts", script(forward=f"h = F.relu(self.first(x))\nh = h.detach(){HERE}\nreturn self.last(h)")),
        "data": ("data cuts", script(forward=f"h = self.first(x).tanh()\nh = 2 * h.data{HERE}\nreturn self.last(h)")),
        "no_grad": ("no_grad", script(forward=f"with torch.no_grad():\n    h = self.first(x){HERE}\nreturn self.last(h.relu())")),
        "no_grad from afar": ("no_grad", script(init=BACKBONE, forward=f"@torch.no_grad()\ndef embed():\n    return self.first(x){HERE}\nreturn self.last(embed())")),
        "never called, after a table": ("seen to use", script(init=f"self.table, self.last = nn.Embedding(2, 16), nn.Linear(16, 1)\nself.middle = nn.Linear(16, 16){HERE}", forward="return self.last(self.table((x[:, 0] > 0).long()))")),
        "threshold": ("gt has no derivative", script(forward=f"h = self.first(x)\nh = (h > 0).float(){HERE}\nreturn self.last(h)")),
        "argmax": ("argmax", script(init=f"{LAYERS}\nself.codes = nn.Embedding(32, 32)", forward=f"h = self.first(x)\ni = h.argmax(-1){HERE}\nreturn self.last(self.codes(i))")),
        "round": ("through round", script(forward=f"h = self.first(x)\nh = torch.round(4 * h) / 4{HERE}\nreturn self.last(h)")),
        "softmax of one": ("through softmax", script(init=f"{LAYERS}\nself.score = nn.Linear(32, 1)", forward=f"h = self.first(x).relu()\ns = self.score(h)\nw = s.softmax(-1){HERE}\nreturn self.last(w * h)")),
        "numpy": ("detach", script(forward=f"h = self.first(x)\nh = torch.from_numpy(h.detach().numpy()){HERE}\nreturn self.last(h)")),
        "never called": ("seen to use", script(init=f"{LAYERS}\nself.middle = nn.Linear(32, 32){HERE}")),
        "overwritten": ("does not reach", script(init=f"{LAYERS}\nself.middle = nn.Linear(32, 32)", forward=f"h = self.first(x).relu()\ng = self.middle(h){HERE}\nreturn self.last(h)")),
        "item": ("does not reach", script(init=f"{LAYERS}\nself.aux = nn.Linear(32, 1)", forward=f"h = self.first(x).relu()\nself.extra = self.aux(h){HERE}\nreturn self.last(h)", loss="loss = F.mse_loss(model(x), y) + F.mse_loss(model.extra, -y).item()")),
        "both factors zero": ("exactly 0", script(init=f"{LAYERS}\nself.a, self.b = nn.Parameter(torch.zeros(8, 2)), nn.Parameter(torch.zeros(2, 32))", forward=f"low = x @ self.a @ self.b{HERE}\nreturn self.last(F.relu(self.first(x) + low))")),
        "sample": ("sample drawn by normal", script(forward=f"h = self.first(x)\nh = torch.distributions.Normal(h, 0.1).sample(){HERE}\nreturn self.last(h)")),
        "through a list": ("does not reach", script(init=BACKBONE, forward=f"h = self.first(x){HERE}\nreturn self.last(torch.tensor(h.tolist()))")),
        "second output, only scored": ("does not reach", script(init=f"{LAYERS}\nself.aux = nn.Linear(32, 5)", forward=f"h = self.first(x).relu()\nreturn self.last(h), self.aux(h){HERE}", loss="out, aux = model(x)\nloss = F.mse_loss(out, y) + aux.square().mean().item()")),
        "a scale of 0": ("through mul", script(init=f"{LAYERS}\nself.low = nn.Linear(8, 32)", forward=f"h = self.first(x) + self.low(x) * (4 // 8){HERE}\nreturn self.last(h.relu())")),
        "in a stack of clones": ("detach", script(init="import copy\nlayer = nn.Linear(8, 8)\nself.layers = nn.Sequential(*(copy.deepcopy(layer) for _ in range(2)))", forward=f"h = self.layers[0](x).detach(){HERE}\nreturn self.layers[1](h)[:, :1]")),
        "checkpoint": ("reentrant", script(forward=f"h = checkpoint(self.first, x, use_reentrant=True){HERE}\nreturn self.last(h.relu())", setup=f"from torch.utils.checkpoint import checkpoint\n{ADAM}")),
        "in a list of blocks": ("detach", script(init=DEEP.format("", 3), forward=f"for layer in self.layers:\n    x = x.detach(){HERE}\n    x = layer(x).relu()\nreturn self.last(x)")),
    },
    "stale-gradient": {
        "never cleared": ("the gradients", script(update=f"loss.backward()\nopt.step(){HERE}")),
        "cleared every other step": ("", script(update=f"if step % 2 == 0: opt.zero_grad()\nloss.backward()\nopt.step(){HERE}")),
        "resumed": ("the gradients", script(setup=RESUMED, update=f"loss.backward()\nopt.step(){HERE}")),
        "outside the model": ("gradient of", script(setup="gain = nn.Parameter(torch.ones(()))\nopt = torch.optim.Adam([*model.parameters(), gain])", loss="loss = F.mse_loss(gain * model(x), y)", update=f"model.zero_grad()\nloss.backward()\nopt.step(){HERE}")),
        "second optimizer": ("SGD", script(setup="opt, other = torch.optim.Adam(model.first.parameters()), torch.optim.SGD(model.last.parameters(), 0.01)", update=f"{UPDATE}\nother.step(){HERE}")),
        "and diverging": ("", script(setup=sgd(0.1, ""), update=f"loss.backward()\nopt.step(){HERE}", steps=14)),
        "by hand": ("this update", script(setup="", update=f"loss.backward()\nfor p in model.parameters(): p.data -= 1e-3 * p.grad{HERE}")),
        "the generator's, left on the critic": ("", script(setup=f"critic = mlp(1, 8, 1)\nother = torch.optim.Adam(critic.parameters())\n{ADAM}", data=f"(critic(model(x).detach()).mean() - critic(y).mean()).backward()\nother.step(){HERE}\nother.zero_grad()", loss="loss = -critic(model(x)).mean()")),
        "under a scaler": ("", script(setup=f'{ADAM}\nscaler = torch.amp.GradScaler("cpu", 64.0)', update=f"scaler.scale(loss).backward()\nscaler.step(opt){HERE}\nscaler.update()")),
    },
    "not-optimized": {
        "left out": ("last.weight and last.bias", script(setup=f"opt = torch.optim.Adam(model.first.parameters()){HERE}")),
        "large head left out": ("last.0.weight", script(init="self.first = nn.Linear(8, 4)\nself.last = mlp(4, 64, 1)", setup=f"opt = torch.optim.Adam(model.first.parameters()){HERE}")),
        "second tower": ("", script(setup=f"tower = Net()\n{ADAM}{HERE}", loss="loss = F.cross_entropy(model(x) @ tower(x).T, torch.arange(32))")),
        "dict": ("plain list", script(init=f'self.first = nn.Linear(8, 32)\nself.heads = {{"a": nn.Linear(32, 1)}}{HERE}', forward='return self.heads["a"](self.first(x).relu())')),
        "replaced": ("no longer uses", script(init="self.first = mlp(8, 32, 32)\nself.last = nn.Linear(32, 5)", setup=f"{ADAM}\nmodel.last = nn.Linear(32, 1){HERE}")),
        "copied": ("no longer uses", script(setup=f"import copy\n{ADAM}{HERE}\nmodel = copy.deepcopy(model)")),
        "rebuilt after training": ("no longer uses", script(setup=ADAM + HERE, data="if step == 20: model = Net()", steps=50)),
        "given the target network": ("a model like it", script(setup=f"target = Net()\nopt = torch.optim.Adam(target.parameters()){HERE}", data="with torch.no_grad(): y = y + target(x)")),
        "unfrozen too late": ("became trainable", script(init=BACKBONE, setup=f"model.first.requires_grad_(False)\nopt = torch.optim.Adam(model.last.parameters()){HERE}", data="if step == 4: model.requires_grad_(True)")),
        "built in forward": ("forward builds", script(init="self.first = nn.Linear(8, 32)", forward=f"h = self.first(x).relu()\nreturn nn.Linear(32, 1)(h){HERE}")),
        "plain tensor": ("gain", script(init=f"{LAYERS}\nself.gain = torch.ones(32, requires_grad=True)", forward=f"h = self.first(x).relu() * self.gain{HERE}\nreturn self.last(h)")),
        "converted parameter": ("gain", script(init=f"{LAYERS}\nself.gain = nn.Parameter(torch.ones(32).double()).float()", forward=f"h = self.first(x).relu() * self.gain{HERE}\nreturn self.last(h)")),
        "in the loss": ("", script(setup=f"critic = nn.Linear(1, 1)\n{ADAM}{HERE}", loss="loss = F.mse_loss(critic(model(x)), y)")),
    },
    "no-update": {
        "no step": ("never called", script(setup=ADAM + HERE, update="opt.zero_grad()\nloss.backward()\nopt.step")),
        "not in place": ("as before", script(setup="", update=f"model.zero_grad()\nloss.backward()\nwith torch.no_grad():\n    for p in model.parameters(): p = p - 0.1 * p.grad{HERE}")),
        "one of two": ("SGD.step() is never", script(setup=f"opt = torch.optim.Adam(model.first.parameters())\nother = torch.optim.SGD(model.last.parameters(), 0.01){HERE}", update="model.zero_grad()\nloss.backward()\nopt.step()")),
        "cleared too late": ("cleared between", script(update=f"loss.backward()\nopt.zero_grad()\nopt.step(){HERE}")),
        "zeroed, with decay": ("cleared between", script(setup="opt = torch.optim.AdamW(model.parameters())", update=f"loss.backward()\nopt.zero_grad(set_to_none=False)\nopt.step(){HERE}")),
        "scheduler never steps": ("stays at 0", script(setup=f"{ADAM}{HERE}\nwarm = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: min(1, s / 5))")),
        "schedule ran out": ("fell from", script(setup=f"{ADAM}{HERE}\ndecay = torch.optim.lr_scheduler.StepLR(opt, 1, 0.1)", update=f"{UPDATE}\ndecay.step()")),
    },
    "lost-update": {
        "bfloat16": ("bfloat16", script(setup=f"model.bfloat16()\nopt = torch.optim.AdamW(model.parameters(), lr=1e-5){HERE}", loss="loss = F.mse_loss(model(x.bfloat16()).float(), y)")),
        "float16": ("float16", script(setup=f"model.half()\n{sgd(1e-5, HERE)}", loss="loss = F.mse_loss(model(x.half()).float(), y)")),
        "after a warm-up": ("", script(setup=f"model.bfloat16()\nopt = torch.optim.Adam(model.parameters(), lr=1e-5){HERE}\nwarm = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: min(1, s / 20))", loss="loss = F.mse_loss(model(x.bfloat16()).float(), y)", update=f"{UPDATE}\nwarm.step()", steps=50)),
        "by hand": ("100%", script(setup="model.bfloat16()", loss="loss = F.mse_loss(model(x.bfloat16()).float(), y)", update=f"model.zero_grad()\nloss.backward()\nwith torch.no_grad():\n    for p in model.parameters(): p -= 1e-7 * p.grad{HERE}")),
        "float32, by SGD": ("float32", script(setup=sgd(1e-9, HERE))),
        "float32": ("float32", script(setup=f"opt = torch.optim.Adam(model.parameters(), lr=1e-11){HERE}")),
    },
    "large-update": {
        "adam": ("learning rate of 1", script(forward="return self.last(F.leaky_relu(self.first(x), 0.2))", setup=f"opt = torch.optim.Adam(model.parameters(), lr=1){HERE}")),
        "diverging sgd": ("SGD", script(init="self.first = nn.Linear(8, 1)", forward="return self.first(x)", setup=sgd(1.3, HERE))),
    },
    "exploding-gradient": {
        "from the start": ("from the start", script(init=DEEP.format("", 8) + "\nfor each in self.layers: nn.init.normal_(each.weight)", forward=f"for layer in self.layers:\n    x = layer(x){HERE}\n    x = x.relu()\nreturn self.last(x)")),
        "beside an idle optimizer": ("from the start", script(init=DEEP.format("", 8) + "\nfor each in self.layers: nn.init.normal_(each.weight)", forward=f"for layer in self.layers:\n    x = layer(x){HERE}\n    x = x.relu()\nreturn self.last(x)", setup=f"idle = torch.optim.SGD(Net().parameters())\n{ADAM}")),
        "chaotic recurrence": ("way back", script(init="self.cell = nn.Linear(32, 32)\nnn.init.normal_(self.cell.weight, std=0.5)\n" + LAYERS, forward=f"h = self.first(x)\nfor _ in range(60):\n    h = torch.tanh(self.cell(h)){HERE}\nreturn self.last(h)")),
        "growing gain": ("output of mul", script(forward=f"h = self.first(x).relu()\nh = h * 1.5 ** max(0, step - 30){HERE}\nreturn self.last(h)", steps=50)),
        "late inputs": ("an input of linear", script(forward=f"h = self.first(x){HERE}\nreturn self.last(h.relu())", data="x = torch.from_numpy(x.numpy() * (1000 if step >= 40 else 1))", steps=50)),
        "backward only": ("that of sqrt", script(init=f"{LAYERS}\nself.gate = nn.Linear(8, 1)", forward=f"g = self.gate(x)\nd = g - g.detach() + (1e-14 if step >= 10 else 1.0)\nd = d.sqrt(){HERE}\nreturn self.last(self.first(x).relu()) + d")),
    },
    "vanishing-gradient": {
        "sigmoids": ("sigmoid", script(init=DEEP.format("", 10), forward=f"for layer in self.layers:\n    x = layer(x)\n    x = torch.sigmoid(x){HERE}\nreturn self.last(x)", setup=sgd(0.05))),
        "small weights": ("linear", script(init=DEEP.format(", bias=False", 6) + "\nfor each in self.layers: nn.init.normal_(each.weight, std=0.005)", forward=f"for layer in self.layers:\n    x = layer(x){HERE}\n    x = x.tanh()\nreturn self.last(x)", setup=sgd(0.05))),
        "through time": ("rnn_tanh", script(init=f"{LAYERS}\nself.rnn = nn.RNN(1, 32)", forward=f"start = self.first(x)[None]\nstates, _ = self.rnn(torch.rand(40, 32, 1), start){HERE}\nreturn self.last(states[-1])", setup=sgd(0.05))),
        "sequential": ("", script(init="self.net = mlp(8, *[16] * 12, 1, act=nn.Sigmoid)", forward=f"return self.net(x){HERE}")),
        "constant": ("mul", script(forward=f"h = self.first(x).relu()\nh = h * 1e-8{HERE}\nreturn self.last(h)", setup=sgd(0.05))),
    },
    "dead-layer": {
        "bias": ("every unit", script(init=f"{LAYERS}\nnn.init.constant_(self.first.bias, -10)", forward=f"h = self.first(x)\nh = F.relu(h, inplace=True){HERE}\nreturn self.last(h)")),
        "first of several": ("every unit", script(init=DEEP.format(", bias=False", 3) + "\nself.layers[0].bias = nn.Parameter(torch.full((32,), -9.0))", forward=f"h = self.layers[0](x).relu(){HERE}\nh = self.layers[1](h).relu()\nreturn self.last(self.layers[2](h).relu())")),
        "output": ("every unit", script(init=f"{LAYERS}\nnn.init.constant_(self.last.bias, -5)", forward=f"h = self.first(x).tanh()\nreturn F.relu(self.last(h)){HERE}")),
        "most units": ("of the units", script(init=f"{LAYERS}\nself.first.bias.data[2:] = -10", forward=f"h = F.relu(self.first(x)){HERE}\nreturn self.last(h)")),
        "gelu": ("gelu", script(init=f"{LAYERS}\nnn.init.constant_(self.first.bias, -12)", forward=f"h = F.gelu(self.first(x)){HERE}\nreturn self.last(h)")),
        "late": ("every unit", script(forward=f"h = F.relu(self.first(x)){HERE}\nreturn self.last(h)", data="if step == 37: model.first.bias.data -= 20", steps=50)),
        "by the learning rate": ("", script(forward=f"h = F.relu(self.first(x)){HERE}\nreturn self.last(h)", setup="opt = torch.optim.Adam(model.parameters(), lr=2)", data="x = x.abs() + 3", steps=24)),
        "all zeros": ("every unit", script(init=f"{LAYERS}\nfor each in self.parameters(): nn.init.zeros_(each)", forward=f"h = F.relu(self.first(x)){HERE}\nreturn self.last(h)")),
    },
    "saturated-layer": {
        "raw inputs": ("tanh", script(forward=f"h = self.first(x)\nh = torch.tanh(h){HERE}\nreturn self.last(h)", data="x = 100 * x + 300")),
        "large weights": ("sigmoid", script(init=f"{LAYERS}\nnn.init.normal_(self.first.weight, std=15)", forward=f"h = self.first(x).sigmoid(){HERE}\nreturn self.last(h)")),
        "output": ("sigmoid", script(forward=f"h = self.last(self.first(x).relu())\nreturn torch.sigmoid(h){HERE}", setup=sgd(1e-3), data="x, y = 1000 * x + 3000, (y > 0).float()")),
        "recurrent cell": ("rnn_tanh_cell", script(init="self.cell, self.last = nn.RNNCell(8, 32), nn.Linear(32, 1)", forward=f"h = self.cell(x){HERE}\nreturn self.last(h)", data="x = 300 * x")),
        "closed gate": ("sigmoid", script(init=f"{LAYERS}\nself.gate = nn.Linear(8, 32)\nself.gate.bias.data -= 12", forward=f"gate = self.gate(x).sigmoid(){HERE}\nreturn self.last(gate * self.first(x))", setup=sgd(0.05))),
        "suddenly": ("tanh", script(forward=f"h = self.first(x).tanh(){HERE}\nreturn self.last(h)", data="if step >= 8: x = x * 500", steps=24)),
        "clamp": ("cuts off", script(init=f"{LAYERS}\nnn.init.constant_(self.last.bias, 9)", forward=f"h = self.last(self.first(x).relu())\nreturn h.clamp(-1, 1){HERE}")),
        "attention": ("softmax", script(init=ATTENTION, forward=f"h = self.embed(x[..., None])\nscores = 200 * self.q(h) @ self.k(h).mT\nweights = scores.softmax(-1){HERE}\nreturn self.last((weights @ h).mean(1))", setup=sgd(1e-4))),
    },
    "underflow": {
        "cast": ("cast to float16", script(forward=f"x = x * 1e-8\nx = x.half(){HERE}\nreturn self.last(self.first(x.float()).relu())")),
        "product": ("prod", script(init="self.first = nn.Linear(8, 400)", forward=f"p = self.first(x).sigmoid()\nlikelihood = p.prod(-1){HERE}\nreturn (likelihood + 1e-12).log()", loss="loss = -model(x).mean()")),
        "gradient": ("gradient", script(loss=f"{HALF}out = out.float(){HERE}\nloss = 1e-7 * F.mse_loss(out, y)")),
    },
    "loss-scale-collapse": {
        "overflowing gradient": ("skipped", script(setup=f'{ADAM}\nscaler = torch.amp.GradScaler("cpu", 256.0)', loss=f"{HALF}out = out.float(){HERE}\nloss = 1e8 * F.mse_loss(out, y)", update=SCALED, steps=13)),
    },
    "broadcast": {
        "loss function": ("[32, 1] against [32]", script(loss=f"loss = F.mse_loss(model(x), y[:, 0]){HERE}")),
        "loss module": ("[32, 32]", script(loss=f"loss = nn.SmoothL1Loss()(model(x).squeeze(), y){HERE}")),
        "weights": ("mul", script(loss=f"errors = (model(x) - y).abs()\nweighted = errors * torch.rand(32){HERE}\nloss = weighted.sum() / 32")),
        "target": ("add", script(loss=f"with torch.no_grad():\n    target = y[:, 0] + 0.9 * model(x + 1){HERE}\nloss = F.mse_loss(model(x), target)")),
        "inside the model": ("add", script(forward=f"h = self.last(self.first(x).relu())\nreturn h + x.mean(1){HERE}", loss="loss = (model(x) - y).pow(2).mean()")),
        "by hand": ("mul", script(loss=f"p, t = model(x).sigmoid(), (y[:, 0] > 0).float()\nloss = -(t * p.log() + (1 - t) * (1 - p).log()).mean(){HERE}")),
        "images": ("[8, 8, 2, 2]", script(loss=f"depth = model(x).view(8, 1, 2, 2)\nerror = depth - y.view(8, 2, 2){HERE}\nloss = error.abs().mean()")),
        "column of targets": ("sub", script(data="y = y[:, 0].unsqueeze(1)", loss=f"loss = (model(x).squeeze(1) - y).square().sum(1).mean(){HERE}")),
    },
    "growing-logits": {
        "explicit": ("attention logits", script(init=ATTENTION, forward=f"h = self.embed(x[..., None])\nscores = 1.2**step * self.q(h) @ self.k(h).mT\nweights = scores.softmax(-1){HERE}\nreturn self.last((weights @ h).mean(1))", setup=sgd(1e-5), steps=70)),
        "fused": ("attention logits", script(init=ATTENTION, forward=f"h = self.embed(x[..., None])\nh = F.scaled_dot_product_attention(1.2**step * self.q(h), self.k(h), h){HERE}\nreturn self.last(h.mean(1))", setup=sgd(1e-5), steps=70)),
    },
}  # fmt: skip


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("rule", "name"), [(rule, name) for rule, faults in FAULTS.items() for name in faults])
def test_fault(rule, name, scripts):
    saying, source = FAULTS[rule][name]
    assert_warns(scripts.watched(source, "auto"), rule, saying)
