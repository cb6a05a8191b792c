"""DDP replicas that drift apart get one warning, on the line to change; those that are meant to differ get none."""

import pytest
from ranks import CULPRIT, Job, run_unharmed

SCRIPT = """
net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
{before}
model = DDP(net{wrapping})
optimizer = torch.optim.Adam(model.parameters(), 0.01)
{after}
torch.manual_seed(rank)
def loss_of(module):
    return module(torch.randn(4, 8)).square().mean()  {forward}
for step in range({steps}):
    optimizer.zero_grad()
    {backward}
    {update}
    {end}
"""
BACKWARD, UPDATE = "loss_of(model).backward()", "optimizer.step()"
LOCAL = "with model.no_sync(): loss_of(model).backward()"
ALGORITHMS = "from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local, default_hooks; "
DRIFTS = {
    "round the wrapper": ({"backward": "loss_of(model.module).backward()", "forward": CULPRIT}, "goes round"),
    "last pass under no_sync": ({"backward": f"{BACKWARD}\n    {LOCAL}", "forward": CULPRIT}, "under no_sync"),
    "unfrozen late": (
        {"before": "net[0].requires_grad_(False)", "after": "net.requires_grad_()", "forward": CULPRIT},
        "is not the same on both",
    ),
    "scheduler on a local metric": (
        {
            "after": "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=6)",
            "end": f"plateau.step(step if rank else -step)  {CULPRIT}",
        },
        "lr is 0.01 on the first and 0.001 on the second",
    ),
    "update skipped on one rank": ({"update": f"if (step, rank) != (9, 1): optimizer.step()  {CULPRIT}"}, "updates"),
    "noise in the gradients": (
        {"update": f"net[2].weight.grad.add_(torch.randn(1, 8))  {CULPRIT}\n    {UPDATE}"},
        "changes the averaged gradients",
    ),
    "weights written on the first rank": (
        {"end": f"if step == 9 and rank == 0: net[0].weight.data.mul_(0.9)  {CULPRIT}"},
        "writes to them",
    ),
    "checkpoint loaded on the first rank": (
        {"after": f"if rank == 0: net[0].load_state_dict(nn.Linear(8, 8).state_dict())  {CULPRIT}"},
        "writes to them",
    ),
}
HEALTHY = {
    "accumulation": {"backward": f"{LOCAL}\n    {BACKWARD}"},
    "buffers of each rank": {"wrapping": ", broadcast_buffers=False"},
    "compressed gradients": {"after": ALGORITHMS + "model.register_comm_hook(None, default_hooks.fp16_compress_hook)"},
    "local SGD": {
        "after": ALGORITHMS
        + "model.register_comm_hook(local.PostLocalSGDState(None, dist.new_subgroups(1)[0], 4), local.post_localSGD_hook)"
    },
    "local SGD by hand": {
        "backward": LOCAL,
        "end": "[dist.all_reduce(p.data.div_(size)) for p in net.parameters() if step % 7 == 6]",
    },
    "ZeRO": {"after": "optimizer = dist.optim.ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)"},
    "an expert on each rank": {
        "before": "DDP._set_params_and_buffers_to_ignore_for_model(net, ['2.weight', '2.bias']); net[2].bias.data += rank"
    },
    "groups of their own": {"wrapping": ", process_group=dist.new_subgroups(1)[0]"},
    "uneven inputs": {
        "steps": 6,
        "backward": "with model.join():\n        for _ in range(2 + 3 * rank):",
        "update": f"        optimizer.zero_grad(); {BACKWARD}; {UPDATE}",
    },
    "noise for the pass only": {
        "backward": f"noise = torch.randn(8, 8) / 10; net[0].weight.data += noise; {BACKWARD}; net[0].weight.data -= noise"
    },
    "made equal after each update": {
        "end": "[dist.broadcast(p.data, 0) for p in net.parameters()]",
        "after": "optimizer.param_groups[0]['lr'] *= 1 + rank",
    },
    "gradients averaged by hand": {
        "backward": "loss_of(net).backward(); [dist.all_reduce(p.grad) for p in net.parameters()]"
    },
    "evaluation on one rank": {"end": "if rank == 0: net.eval(); loss_of(net); net.train()"},
}


def script(**changes):
    parts = dict.fromkeys(["before", "wrapping", "after", "forward", "end"], "")
    return SCRIPT.format(**parts | {"steps": 30, "backward": BACKWARD, "update": UPDATE} | changes)


@pytest.mark.parametrize("cause", DRIFTS)
def test_drift_is_one_warning_on_its_cause(cause, tmp_path):
    changes, saying = DRIFTS[cause]
    finding = Job.start(tmp_path, script(**changes)).wait().assert_blames("replica-drift", rank=1)
    assert finding.severity == "warning" and saying in finding.what


def test_many_drifting_ranks_are_one_warning_and_unharmed(tmp_path):
    run_unharmed(tmp_path, script(**DRIFTS["round the wrapper"][0]), size=3).assert_blames("replica-drift", rank=None)


@pytest.mark.parametrize("style", HEALTHY)
def test_there_is_no_false_alarm(style, tmp_path):
    job = Job.start(tmp_path, script(**HEALTHY[style])).wait()
    assert (job.findings("replica", "nonfinite"), job.run.report().gaps) == ([], []), job.stderr
