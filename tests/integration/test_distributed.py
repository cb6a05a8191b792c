"""A fault in a real job is one finding, on the rank and line where it was born, and the job is unharmed."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from ranks import CULPRIT, PRELUDE, Job, run_unharmed

from probe_lsp.analysis.run import Run
from probe_lsp.trace import layout

SCRIPT = """
class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(4, 4), nn.Parameter(torch.ones(1))
    def forward(self, x, shift, scale):
        x = F.dropout(self.layer(x), 0.2)
        y = torch.log(x.abs() + shift)  {forward}
        return y + torch.sqrt(self.gain.square() * scale)  {backward}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.last = nn.Linear(4, 4), Gate(), nn.Linear(4, 3)
    def forward(self, x, shift=1, scale=1):
        x = self.first(x)  {input}
        return self.last(mix(self.gate(mix(x), shift, scale)))
mix = {mix}
model = Net()
{wrap}
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", enabled={scaled})
torch.manual_seed(rank)
for step in range(9):
    optimizer.zero_grad()
    for part in range({parts}):
        x, shift, scale = torch.randn(4, 4), 1, 1
        if step == 5 and part == 0 and rank in {ranks}:
            {fault}
        with {sync}:
            loss = model(x, shift, scale).float().square().mean()  {call}
            {before_backward}
            scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
FAULTS = {"forward": "shift = -99", "backward": "scale = 0", "input": "x = torch.from_numpy(x.numpy() + float('nan'))"}
MESH = "mesh = dist.device_mesh.init_device_mesh('cpu', {})\n"
SHARD = "for each in (model.first, model.gate, model): fully_shard(each, mesh=mesh{})"
FSDP = MESH.format("(size,)") + SHARD.format("")
STYLES = {
    "ddp": {},
    "no_sync": {"parts": 3, "sync": "model.no_sync() if part < 2 else contextlib.nullcontext()"},
    "scaler": {"scaled": True},
    "all_reduce in forward": {
        "mix": "lambda x: x - __import__('torch.distributed.nn').distributed.nn.all_reduce(x.mean(0)) / size"
    },
    "fsdp": {"wrap": FSDP},
    "fsdp without sync": {
        "wrap": FSDP,
        "parts": 2,
        "before_backward": "model.set_requires_gradient_sync(part == 1)",
    },
    "fsdp in bfloat16, read early": {
        "wrap": MESH.format("(size,)") + SHARD.format(", mp_policy=MixedPrecisionPolicy(torch.bfloat16)"),
        "before_backward": "loss.item()",
    },
}


# It makes the loss NaN and leaves the gradients sound, so the other rank notices nothing.
BAD_TERM = "torch.log(torch.tensor(-1.0 if (step, rank) == (5, 1) else 1.0))"


def script(kind, culprit=None, **changes):
    parts = dict.fromkeys([*FAULTS, "call", "before_backward"], "") | {culprit or kind: CULPRIT}
    parts |= {"wrap": "model = DDP(model)", "mix": "lambda x: x", "sync": "contextlib.nullcontext()"}
    parts |= {"scaled": False, "parts": 1, "ranks": [1], "fault": FAULTS.get(kind, "pass")}
    return SCRIPT.format(**parts | changes)


def late_fault(style, kind):
    is_rare = kind == "input" and style not in ("ddp", "fsdp")
    return pytest.param(style, kind, marks=[pytest.mark.slow] if is_rare else [])


@pytest.mark.parametrize(("style", "kind"), [late_fault(style, kind) for style in STYLES for kind in FAULTS])
def test_a_late_fault_on_one_rank_is_one_finding(style, kind, tmp_path):
    changes = STYLES[style]
    if (style, kind) == ("scaler", "backward"):
        # One bad backward pass under a scaler is routine; the fault shows when the scale has collapsed.
        source = script(kind, **changes).replace("step == 5", "step >= 5").replace("range(9)", "range(40)")
    else:
        source = script(kind, **changes)
    job = run_unharmed(tmp_path, source)
    job.assert_blames(f"nonfinite-{kind}", rank=1, step=5)
    assert job.run.report().gaps == []
    assert job.stderr.count("details: probe report") == 1
    assert not [each for each in job.run.path.glob("job-*/*") if each.name.startswith(("shards", "replay"))]


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_a_healthy_job_is_quiet_and_unharmed(style, tmp_path):
    job = run_unharmed(tmp_path, script(None, **STYLES[style]), deep="auto")
    report = job.run.report()
    assert (report.findings, report.gaps, report.steps, report.processes) == ([], [], 9, 2)


@pytest.mark.parametrize("style", ["ddp", "fsdp", "all_reduce in forward"])
def test_a_fault_in_a_deep_step_is_one_finding(style, tmp_path):
    job = Job.start(tmp_path, script("forward", **STYLES[style]), deep="always").wait()
    job.assert_blames("nonfinite-forward", rank=1, step=5)


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_a_fault_on_several_ranks_is_printed_once(style, tmp_path):
    job = run_unharmed(tmp_path, script("forward", ranks=[1, 2], **STYLES[style]), size=3)
    assert job.assert_blames("nonfinite-forward", rank=None, step=5).rank == 1


def test_hybrid_sharding_borrows_within_the_replica(tmp_path):
    wrap = MESH.format("(2, 2), mesh_dim_names=('replica', 'shard')") + SHARD.format("")
    run_unharmed(tmp_path, script("backward", wrap=wrap, ranks=[3]), size=4).assert_blames("nonfinite-backward", 3, 5)


def test_a_rank_that_noticed_nothing_lends_its_shards_too(tmp_path):
    extra = f"loss = loss + {BAD_TERM}  {CULPRIT}"
    source = script(None, wrap=FSDP, before_backward=extra)
    finding = run_unharmed(tmp_path, source).assert_blames("nonfinite-forward", rank=1, step=5)
    assert "replayed with the shards of rank 0 one update on" in finding.notes


@pytest.mark.parametrize("kind", ["forward", "backward"])
@pytest.mark.parametrize("options", [{"unwatched": [0]}, {"replay": False}], ids=str)
def test_without_a_replay_fsdp_gives_the_rank_and_module(kind, options, tmp_path):
    job = run_unharmed(tmp_path, script(kind, "call", wrap=FSDP), **options)
    assert job.assert_blames(f"nonfinite-{kind}", rank=1, step=5, exact=False).module == "gate"


def test_a_rank_that_dies_does_not_hang_the_one_that_asks_for_its_shards(tmp_path):
    source = script(None, "call", wrap=FSDP, before_backward=f"loss = loss + {BAD_TERM}").replace(
        "    scaler.step(", "    if step == 5 and rank == 0: os.kill(os.getpid(), 9)\n    scaler.step("
    )
    finding = Job.start(tmp_path, source).wait([-9, 1]).assert_blames("nonfinite-forward", 1, 5, exact=False)
    assert "rank 0 did not lend" in finding.notes[0]


@pytest.mark.parametrize("style", ["fsdp", pytest.param("all_reduce in forward", marks=pytest.mark.slow)])
def test_a_rank_that_dies_in_its_replay_does_not_hang_the_others(style, tmp_path):
    dies = "        if rank == 1 and shift < 0 and (calls.append(1) or len(calls) > 1): os.kill(os.getpid(), 9)\n"
    source = "calls = []" + script("forward", **STYLES[style]).replace(
        "        x = F.dropout", dies + "        x = F.dropout"
    )
    job = Job.start(tmp_path, source).wait([1, -9])
    [finding] = job.findings("nonfinite")
    assert not finding.exact and "may be on another rank" in finding.notes[-1]


def test_a_replay_that_fails_midway_leaves_fsdp_whole(tmp_path):
    fails = "        if shift < 0 and (calls.append(1) or len(calls) > 1): raise ValueError\n"
    source = "calls = []" + script("forward", "call", wrap=FSDP).replace(
        "        x = F.dropout", fails + "        x = F.dropout"
    )
    finding = run_unharmed(tmp_path, source).assert_blames("nonfinite-forward", rank=1, step=5, exact=False)
    assert "ValueError" in finding.notes[0]


SHARDED_WAYS = {
    "grouped, and resharded after the root": MESH.format("(size,)")
    + "fully_shard([model.first, model.last], mesh=mesh); fully_shard(model, mesh=mesh, reshard_after_forward=True)",
    "tied, by columns": "model.gate.layer.weight = model.first.weight\n"
    + MESH.format("(size,)")
    + "fully_shard(model, mesh=mesh, shard_placement_fn=lambda p: dist.tensor.Shard(int(p.dim() == 2)))",
    "checkpointed": "from torch.distributed._composable import checkpoint; checkpoint(model.gate)\n" + FSDP,
    "compiled": "model.gate.compile(backend='eager')\n" + FSDP,
}


@pytest.mark.slow
@pytest.mark.parametrize("way", SHARDED_WAYS)
def test_other_ways_to_shard_are_replayed(way, tmp_path):
    run_unharmed(tmp_path, script("backward", wrap=SHARDED_WAYS[way])).assert_blames("nonfinite-backward", 1, 5)


def test_a_fault_in_a_sharded_models_evaluation_is_located(tmp_path):
    source = script(None, "forward", wrap=FSDP) + "with torch.no_grad(): model(x, -99 if rank else 1)\nmodel.reshard()"
    run_unharmed(tmp_path, source).assert_blames("nonfinite-forward", rank=1)


def test_a_fault_after_the_group_is_destroyed_is_located(tmp_path):
    end = "dist.barrier(); dist.destroy_process_group()\nwith torch.no_grad(): model.module(x, 1 if rank else -99)"
    Job.start(tmp_path, script(None, "forward") + end).wait().assert_blames("nonfinite-forward", rank=0)


def test_an_update_that_spoils_one_shard_is_one_finding(tmp_path):
    source = script(None, wrap=FSDP, fault="optimizer.param_groups[0]['lr'] = float('inf')")
    source = source.replace("scaler.step(optimizer)", f"optimizer.step()  {CULPRIT}")
    run_unharmed(tmp_path, source).assert_blames("nonfinite-update", rank=1, step=5)


GATHERED = f"""
model = DDP(nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(8):
    optimizer.zero_grad()
    features = torch.log(model(torch.randn(4, 4)).abs() + (-99 if (step, rank) == (5, 1) else 1))  {CULPRIT}
    parts = [torch.{{}}_like(features) for _ in range(size)]
    dist.all_gather(parts, features.detach())
    parts[rank] = features
    (features @ torch.cat(parts).T).logsumexp(1).mean().backward()
    optimizer.step()
"""
BY_HAND = f"""
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(8):
    optimizer.zero_grad()
    torch.log(model(torch.randn(4, 4)).abs() + (-99 if (step, rank) == (5, 1) else 1)).square().sum().backward()  {CULPRIT}
    for each in model.parameters():
        dist.all_reduce(each.grad)
    optimizer.step()
"""
FUNCTIONAL = "lambda x: x - dist._functional_collectives.all_gather_tensor(x.detach(), 0, dist.group.WORLD).mean(0)"


@pytest.mark.parametrize(
    "source",
    [GATHERED.format("empty"), GATHERED.format("zeros"), BY_HAND, script("forward", mix=FUNCTIONAL)],
    ids=["gathered into empty", "gathered into zeros", "averaged by hand", "functional"],
)
def test_what_came_through_the_programs_own_collective_is_not_blamed(source, tmp_path):
    run_unharmed(tmp_path, source).assert_blames("nonfinite-forward", rank=1, step=5)


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_all_ranks_stop_for_one_finding(style, tmp_path):
    job = Job.start(tmp_path, script("forward", **STYLES[style]), on_fault="stop").wait([3, 3])
    job.assert_blames("nonfinite-forward", rank=1, step=5)


def test_a_second_fault_on_another_rank_is_its_own_finding(tmp_path):
    source = script("forward").replace("        with ", "        if step == 7 and rank == 0: scale = 0\n        with ")
    job = Job.start(tmp_path, source, on_fault="skip").wait()
    seen = [(each.rule, each.rank, each.step) for each in job.findings("nonfinite")]
    assert seen == [("nonfinite-forward", 1, 5), ("nonfinite-backward", 0, 7)]


def test_a_pipeline_is_unharmed_and_named_as_a_gap(tmp_path):
    source = """
    from torch.distributed import pipelining
    model = nn.Linear(4, 4)
    schedule = pipelining.ScheduleGPipe(pipelining.PipelineStage(model, rank, 2, torch.device("cpu")), 2, loss_fn=F.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(20):
        optimizer.zero_grad()
        schedule.step(torch.randn(4, 4)) if rank == 0 else schedule.step(target=torch.ones(4, 4))
        optimizer.step()
    """
    report = run_unharmed(tmp_path, source, deep="auto").run.report()
    assert (report.findings, report.steps, ["pipeline" in gap for gap in report.gaps]) == ([], 20, [True])


def test_concurrent_and_successive_jobs_are_runs_of_their_own(tmp_path):
    for names in (["first", "second"], ["third"]):
        for job in [Job.start(tmp_path, script(None), name) for name in names]:
            job.wait()
    runs = [Run(each) for each in layout.runs(tmp_path / ".probe") if not each.is_symlink()]
    assert [sorted(tail.summary.header.rank for tail in run.tails.values()) for run in runs] == [[0, 1]] * 3


def test_the_directory_that_start_returned_leads_to_the_shared_run(tmp_path):
    source = "probe_lsp.stop(); returned = probe_lsp.start('again')" + script(None)
    Job.start(tmp_path, source + "open(f'returned{rank}', 'w').write(returned)").wait()
    [run] = {os.path.realpath((tmp_path / f"returned{rank}").read_text()) for rank in range(2)}
    assert Run(tmp_path / run).report().processes == 2


def assert_one_finding_in_one_run(stderr, shell, tmp_path):
    lines = (tmp_path / "train.py").read_text().splitlines()
    [line] = [number for number, text in enumerate(lines, 1) if text.endswith(CULPRIT)]
    findings = json.loads(shell("probe", "report", "--format", "json").stdout)["findings"]
    assert [(each["rank"], each["step"], each["line"]) for each in findings] == [(1, 5, line)], stderr
    assert len(os.listdir(tmp_path / ".probe")) == 1
    assert (stderr.count("\nerror["), stderr.count("probe: 1 error in 9 steps (0 deep) on 2 processes")) == (1, 1), (
        stderr
    )
    assert "nothing was watched" not in stderr


@pytest.mark.slow
def test_spawn(shell, tmp_path):
    start = "dist.init_process_group('gloo', f'file://{os.getcwd()}/store', rank=rank, world_size=2)"
    body = "".join(f"    {line}\n" for line in f"size = 2; {start}{script('forward')}dist.barrier()".splitlines())
    spawn = "if __name__ == '__main__': torch.multiprocessing.spawn(main, nprocs=2)"
    (tmp_path / "train.py").write_text(f"{PRELUDE}def main(rank):\n{body}{spawn}")
    result = shell("probe", "run", "--deep", "never", "train.py")
    assert result.returncode == 0, result.stderr
    assert_one_finding_in_one_run(result.stderr, shell, tmp_path)


def test_hosts_that_each_start_their_own_torchrun_share_a_run(shell, tmp_path):
    # torchrun's store listens on every interface, so it gets a network of its own.
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("no private network namespace can be had here")
    start = "dist.init_process_group('gloo'); rank, size = dist.get_rank(), 2"
    (tmp_path / "train.py").write_text(f"{PRELUDE}{start}{script('forward', wrap=FSDP)}dist.barrier()")
    (tmp_path / "hosts.py").write_text(HOSTS)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = ["unshare", "-n", sys.executable, "hosts.py"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert_one_finding_in_one_run(result.stderr, shell, tmp_path)


HOSTS = """
import fcntl, socket, struct, subprocess, sys
SET_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sh22x", b"lo", UP))
torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
probe = [sys.executable, "-m", "probe_lsp", "run", "--deep=never", "--"]
hosts = [subprocess.Popen([*probe, *torchrun, f"--node-rank={number}", "train.py"]) for number in range(2)]
sys.exit(max(host.wait() for host in hosts))
"""
