"""No file of probe's holds a secret from the environment or the command line."""

import base64
import re
import subprocess
import sys
import zlib

import pytest
from ranks import wait_until
from trainers import in_a_network_of_its_own

import probe_lsp
from probe_lsp.daemon import lifetime
from probe_lsp.trace import layout
from probe_lsp.trace.masking import Mask
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Gap, Source

MARK = "s3cr3t"
# It hands its secrets to a module, which puts them into an exception when it is replayed.
CARELESS = """
import os, sys, torch.distributed as dist
os.environ["WANDB_API_KEY"] = "s3cr3t-in-the-source"
if "RANK" in os.environ:
    dist.init_process_group("gloo")
secrets = [os.environ["HF_TOKEN"], os.environ["DATABASE_URL"], os.environ["WANDB_API_KEY"], *sys.argv[-3:]]
class Net(nn.Linear):
    def forward(self, x, step, *secrets):
        if os.path.exists(once := f"called-{os.getpid()}-{step}"):
            raise ValueError(f"no access with {secrets}")
        open(once, "w").close()
        return (super().forward(x).abs() + 1 - 99 * (step == 20)).log()
model = Net(2, 2)
optimizer = torch.optim.SGD([{"params": model.parameters(), "name": secrets[0]}], 0.1)
for step in range(22):
    model(torch.ones(2), step, *secrets, "s3cr3t-in-the-source").square().sum().backward()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
"""
ENVIRONMENT = {
    "HF_TOKEN": "hf_s3cr3t_from_the_environment",
    "DATABASE_URL": "postgres://me:s3cr3t-in-a-url@localhost/runs",
    "UNREMARKABLE": "s3cr3t that nothing gives away",
}
ARGUMENTS = ["--api-key=s3cr3t-after-a-sign", "--password", "s3cr3t-as-a-word"]


def everything_in(dumps):
    """The bytes of each file, and what is packed inside them."""
    contents = [bytes(path) + path.read_bytes() for path in dumps.rglob("*") if path.is_file()]
    for content in list(contents):
        contents += map(base64.b64decode, re.findall(rb'"probe\.recipe":"(.*?)"', content))
    for process in (each for run in layout.runs(dumps) for each in layout.processes(run)):
        contents += [zlib.decompress(each.deflated) for each in read_records(process) if isinstance(each, Source)]
    return b"\n".join(contents)


def assert_keeps_no_secret(dumps):
    stored = everything_in(dumps)
    assert re.findall(rb".{0,30}%b.{0,30}" % MARK.encode(), stored) == []
    for masked in (b"no access with ('****", b'"WANDB_API_KEY"] = "****', b"postgres://me:****"):
        assert masked in stored


def test_a_careless_program_with_everything_switched_on(scripts, shell, tmp_path, monkeypatch):
    monkeypatch.setenv("DAEMON_TOKEN", "s3cr3t-of-the-daemon")
    script = scripts.write(CARELESS)
    lifetime.start(tmp_path)
    try:
        options = ["--record=tensors", "--record-steps=1", "--perturb", "--perturb-steps=2"]
        command = ["env", "INLINE=s3cr3t-of-env", sys.executable, script, "--other=s3cr3t-unused", *ARGUMENTS]
        result = shell("probe", "run", *options, "--", *command, env=ENVIRONMENT)
        assert result.returncode == 0, result.stderr
        wait_until(lambda: list(tmp_path.glob(".probe/*/merged.msgpack")))
    finally:
        lifetime.stop(tmp_path)
    assert_keeps_no_secret(tmp_path / ".probe")
    [call] = probe_lsp.load("Net", tmp_path / ".probe")
    assert call.inputs[2] == "*" * len(ENVIRONMENT["HF_TOKEN"])


@pytest.mark.slow
def test_under_torchrun(scripts, tmp_path, monkeypatch):
    for name, value in (ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-id=s3cr3t-id"]
    probe = [
        sys.executable,
        "-m",
        "probe_lsp",
        "run",
        "--record=statistics",
        "--record-steps=1",
        "--",
        sys.executable,
        "-m",
    ]
    command = [*in_a_network_of_its_own(), *probe, *torchrun, scripts.write(CARELESS), *ARGUMENTS]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    assert_keeps_no_secret(tmp_path / ".probe")


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("AWS_SECRET_ACCESS_KEY", "wJalrXUtnFEMI/K7MDENG", True),
        ("AWS_ACCESS_KEY_ID", "AKIAIOSFODNN7", True),
        ("PGPASSWORD", "correct horse battery", True),
        ("GITHUB_PAT", "ghp_0123456789", True),
        ("TOKENIZER_NAME", "bert-base-uncased-2", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/home/me/project-1", False),
        ("LABEL_KEY", "encoder", False),
    ],
)
def test_names_and_paths_are_not_mistaken_for_secrets(name, value, is_secret, monkeypatch):
    monkeypatch.setenv(name, value)
    assert Mask().over(Gap(f"é {value}.")).text == f"é {'*' * len(value) if is_secret else value}."
