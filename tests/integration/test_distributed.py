"""Two gloo ranks on loopback: probe does no harm, and says what it cannot do."""

import json

import pytest

RANKS = """
import os, torch.distributed as dist
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
    def forward(self, x):
        return torch.log(self.layer(x).abs() + 1 - x[:, :1].floor().clamp(0, 99).eq(99) * 99)

def main(rank, store):
    dist.init_process_group("gloo", "file://" + store, rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Net()
    {wrap}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(24):
        x = torch.randn(4, 4) + 999 * (step == {bad} and rank == 1)
        optimizer.zero_grad()
        {backward}
        optimizer.step()
    local = [getattr(p, "_local_tensor", p).tolist() for p in model.parameters()]
    open(f"weights{{rank}}", "w").write(repr(local))
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (os.path.abspath(f"store{{os.getpid()}}"),), 2, start_method="fork")
"""
PLAIN_BACKWARD = "model(x).square().sum().backward()"
STYLES = {
    "ddp": ("model = nn.parallel.DistributedDataParallel(model)", PLAIN_BACKWARD, None),
    "fsdp": (
        "from torch.distributed.fsdp import fully_shard; fully_shard(model, mesh=dist.device_mesh.init_device_mesh('cpu', (2,)))",
        PLAIN_BACKWARD,
        "FSDP",
    ),
    "pipeline": (
        "from torch.distributed import pipelining as p; "
        "schedule = p.ScheduleGPipe(p.PipelineStage(model, rank, 2, torch.device('cpu')), 2, loss_fn=F.mse_loss)",
        "schedule.step(x) if rank == 0 else schedule.step(target=torch.ones(4, 4))",
        "pipeline",
    ),
}


def run(style, bad, scripts, shell, tmp_path):
    wrap, backward, _ = STYLES[style]
    script = scripts.write(RANKS.format(wrap=wrap, backward=backward, bad=bad))
    weights = []
    for command in (["python"], ["probe", "run"]):
        result = shell(*command, script)
        assert result.returncode == 0, result.stderr
        weights.append([(tmp_path / f"weights{rank}").read_text() for rank in range(2)])
    assert weights[0] == weights[1]
    return json.loads(shell("probe", "report", "--format", "json").stdout)


@pytest.mark.parametrize("style", STYLES)
def test_a_healthy_run_is_unharmed(style, scripts, shell, tmp_path):
    report = run(style, None, scripts, shell, tmp_path)
    gap = STYLES[style][2]
    assert (report["findings"], report["run"]["steps"]) == ([], 24)
    assert [gap in each for each in report["run"]["gaps"]] == [True] * bool(gap)


@pytest.mark.parametrize(("style", "line"), [("ddp", 9), ("fsdp", 20)])
def test_a_fault_on_one_rank_is_one_finding(style, line, scripts, shell, tmp_path):
    findings = run(style, 20, scripts, shell, tmp_path)["findings"]
    assert [(f["rank"], f["step"], f["line"], f["exact"]) for f in findings] == [(1, 20, line, style == "ddp")], (
        findings
    )
