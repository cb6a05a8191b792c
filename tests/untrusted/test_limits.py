"""Files that are huge, deeply nested or made to expand are refused at once, in a process with little memory."""

import json
import os
import resource
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib

import pytest
import samples
import torch

from probe_lsp.errors import TraceError
from probe_lsp.numerics.saved_tensors import load_values
from probe_lsp.trace import limits
from probe_lsp.trace.framing import LARGEST_RECORD, PREAMBLE, FrameReader, frame
from probe_lsp.trace.records import LARGEST_SOURCE, Finding, Gap, Location, Record, Source, Step

MEMORY = 600 << 20
# Many times what all of them take, and a small part of what any one would take without its limit.
CPU_SECONDS = 60
HUGE = 1 << 36
MARKER = frame(None)[:4]
SEGMENT = "rank0-815/000000.msgpack"
DRIVER = """
import contextlib, io, json, sys
from probe_lsp.cli.main import main
for arguments in json.load(sys.stdin):
    with contextlib.redirect_stdout(text := io.TextIOWrapper(io.BytesIO())), contextlib.redirect_stderr(text):
        main(arguments)
    print(json.dumps(text.detach().getvalue().decode()))
"""


def sealed(payload):
    return MARKER + struct.pack("<II", len(payload), zlib.crc32(payload)) + payload


def sparse(file, start=None, size=HUGE):
    if start is not None:
        file.write_bytes(start)
    os.truncate(file, size)


def inserted(content):
    """Before the sound records, none of which may be lost."""
    return lambda file: file.write_bytes(PREAMBLE + content() + file.read_bytes()[len(PREAMBLE) :])


def appended(content):
    return lambda file: file.write_bytes(file.read_bytes() + content())


def many_sources():
    deflated = zlib.compress(b"\n" * 8 * LARGEST_SOURCE)
    places = [Location(f"/{number}.py", 1, 1, 1, 2, "x") for number in range(200)]
    findings = (Finding(each.file, "broadcast", "info", 0, 0, 0, "forward", "", "", each) for each in places)
    return b"".join(map(frame, [*(Source(each.file, deflated) for each in places), *findings]))


def many_findings():
    findings = (Finding(str(number), "broadcast", "info", 0, 0, 0, "forward", "", "") for number in range(10_000))
    return b"".join(map(frame, findings))


WHOLE, DAMAGED = "1 error, 1 warning in 7 steps", "were passed over"
# For each: a file of a run, how it is spoiled, a command, and what that must say.
RUNS = {
    "sparse segment": (SEGMENT, sparse, "report", WHOLE, DAMAGED),
    "overlong record": (SEGMENT, inserted(lambda: MARKER + struct.pack("<II", LARGEST_RECORD + 1, 0)), "report", WHOLE, DAMAGED),
    "false markers": (SEGMENT, appended(lambda: (MARKER + struct.pack("<II", 4 << 20, 0)) * 700_000), "report", WHOLE, DAMAGED),
    "bare markers": (SEGMENT, appended(lambda: MARKER * (4 << 20)), "report", WHOLE, DAMAGED),
    "nested field": (SEGMENT, inserted(lambda: sealed(b"\x94\xa3gap\xa0\xa7damaged" + b"\x91" * 10**6 + b"\0")), "report", WHOLE, DAMAGED),
    "nested argument": (SEGMENT, inserted(lambda: sealed(b"\x95\xa9signature\0\xa0\x92\xa0\x91" + b"\x93\xa5items\xa4list\x91" * 10**5)), "report", WHOLE, DAMAGED),
    "counted list": (SEGMENT, inserted(lambda: sealed(b"\x93\xaaparameters\0\xdd\xff\xff\xff\xff")), "report", WHOLE, DAMAGED),
    "expanding list": (SEGMENT, inserted(lambda: sealed(b"\x92\xa5model\xdd\0\xa0\0\0" + b"\x92\xa0\xa0" * 0xA00000)), "report", WHOLE, DAMAGED),
    "expanding sources": (SEGMENT, appended(many_sources), "report", "200 notes in 7 steps"),
    "many findings": (SEGMENT, appended(many_findings), "report", "10,000 notes in 7 steps"),
    "sparse index": ("rank0-815/index.msgpack", lambda file: sparse(file, PREAMBLE), "report", WHOLE),
    "sparse comparison": ("comparison.msgpack", sparse, "report", WHOLE),
    "sparse launcher": ("launcher.msgpack", lambda file: sparse(file, b""), "request deep", "has ended"),
    "sparse recording": ("rank0-815/recorded.msgpack", sparse, "show", "tanh in layers.1", DAMAGED),
    "sparse tensors": ("rank0-815/b6d2324c.safetensors", sparse, "repro b6d2", "larger than the 128 MiB"),
    "counted tensors": ("rank0-815/b6d2324c.safetensors", lambda file: file.write_bytes(struct.pack("<Q", HUGE) + b"{}"), "repro b6d2", "is damaged"),
    "sparse settings": ("pyproject.toml", lambda file: sparse(file, b"[tool.probe]"), "report", "more than 1,048,576 characters"),
}  # fmt: skip
TENSOR = {"type": "torch.Tensor", "dtype": "torch.float32", "Max": 1.0, "Min": 0.0}


def with_output(output, key="Torch.log.0.forward"):
    return lambda file: file.write_text(json.dumps({"data": {key: {"output": [output]}}}))


DUMPS = {
    "sparse JSON": (sparse, "larger than the 1,024 MiB"),
    "smaller sparse JSON": (lambda file: sparse(file, size=1 << 30), "half-written or damaged"),
    "nested JSON": (lambda file: file.write_text("[" * 10**6 + "{}"), "RecursionError"),
    "expanding JSON": (lambda file: file.write_text("[" + "[]," * 10**7 + "{}]"), "does not fit in memory"),
    "long number": (lambda file: file.write_text('{"data": %s}' % ("9" * 10**6)), "half-written or damaged"),
    "long name": (with_output({}, "Module." + "a." * 10**6), "more than 4,096 characters"),
    "long shape": (with_output(TENSOR | {"shape": [2**60] * 10**5}), "length <= 256"),
    "huge shape": (with_output(TENSOR | {"shape": [2**60] * 200}), "so many elements"),
}


def confine():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    folder, commands = tmp_path_factory.mktemp("limits"), {}
    for name, (file, spoil, command, *_) in RUNS.items():
        run = samples.copy_run(samples.EVERY_FILE, folder)
        (run / "rank0-815" / "index.msgpack").unlink()
        spoil(run / file)
        commands[name] = [*command.split(), str(run)]
    live = samples.copy_run(samples.EVERY_FILE, folder)
    (live / "rank0-815" / "index.msgpack").unlink()
    samples.rewrite(live / SEGMENT, lambda values: values[:-1])
    sparse(live / "control.msgpack", PREAMBLE)
    commands["sparse control"] = ["request", "deep", str(live)]
    for name, (spoil, _) in DUMPS.items():
        dump = shutil.copytree(samples.DUMPS / "v26-L0-nan" / "dump", folder / name)
        spoil(next(dump.glob("step0/*/dump.json")))
        commands[name] = ["report", str(dump)]
    # Each thread of numpy's would reserve address space of its own.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", DRIVER],
        input=json.dumps(list(commands.values())),
        cwd=folder,
        env=environment,
        preexec_fn=confine,
        capture_output=True,
        text=True,
    )
    shutil.rmtree(folder)
    lines = result.stdout.splitlines()
    assert result.returncode == 0, (list(commands)[len(lines)], result.stderr)
    return dict(zip(commands, map(json.loads, lines), strict=True))


def test_each_costs_only_itself_and_is_named(said):
    expected = {name: parts for name, (_, _, _, *parts) in RUNS.items()}
    expected |= {name: ["1 error in 1 step", part] for name, (_, part) in DUMPS.items()}
    expected["sparse control"] = ["asked for 1 deep step"]
    assert {name: said[name][-300:] for name in said if not all(part in said[name] for part in expected[name])} == {}


@pytest.mark.parametrize(
    "value",
    [
        ["step", 2**60, 0.0, True],
        ["omitted", -1],
        ["repeat", "1f3a", 0, 2**64 - 1],
        ["site", 0, ["a.py", -1, 1, 1, 1, ""], None],
        ["site", 0, ["a.py", 1, 1, 2**31, 1, ""], None],
        ["parameters", 0, ["a" * (limits.LONGEST_NAME + 1)]],
        ["graph", 0, [["log", 0, "", [], "float32", [-1]]]],
        ["graph", 0, [["log", 0, "", [], "float32", [0, 2**40, 2**40]]]],
    ],
    ids=lambda value: value[0],
)
def test_a_value_out_of_bounds_costs_its_record(value, tmp_path):
    (file := tmp_path / "segment").write_bytes(PREAMBLE + frame(value) + frame(Gap("next")))
    reader = FrameReader(file, Record)
    assert (list(reader), reader.damaged) == ([Gap("next")], 1)


def test_a_segment_with_every_other_record_damaged_gives_the_rest(tmp_path):
    frames = [frame(Step(number, 0.0, True)) for number in range(20_000)]
    content = b"".join(each[:-1] + b"?" if number % 2 else each for number, each in enumerate(frames))
    (file := tmp_path / "segment").write_bytes(PREAMBLE + content)
    assert [each.number for each in FrameReader(file, Record)] == list(range(0, 20_000, 2))


def test_a_search_that_is_given_up_is_not_taken_for_a_torn_tail(tmp_path):
    (file := tmp_path / "segment").write_bytes(PREAMBLE + (MARKER + b"\0\0\0\1") * 200_000 + frame(Gap("beyond")))
    reader = FrameReader(file, Record)
    assert (list(reader), reader.damaged) == ([], 1)


def test_saved_tensors_that_claim_more_than_they_hold_are_refused(tmp_path):
    torch.save(torch.zeros(1).expand(HUGE), tmp_path / "expanded.pt")
    torch.save(torch.zeros(10**6), tmp_path / "plain.pt")
    with zipfile.ZipFile(tmp_path / "plain.pt") as plain, zipfile.ZipFile(tmp_path / "deflated.pt", "w") as deflated:
        for name in plain.namelist():
            deflated.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    header = json.dumps({"x": {"dtype": "F32", "shape": [HUGE], "data_offsets": [0, 4 * HUGE]}}).encode()
    (tmp_path / "counted.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    sparse(
        tmp_path / "sparse.npy",
        b"\x93NUMPY\1\0\x40\0{'descr': '|O', 'fortran_order': False, 'shape': (68719476736,)}\n",
    )
    sparse(tmp_path / "sparse.pt", b"")
    causes = {
        "expanded.pt": "no data for most",
        "deflated.pt": "it is compressed",
        "counted.safetensors": "cannot load",
    }
    for name, cause in (causes | {"sparse.npy": "no checkpoint", "sparse.pt": "cannot load"}).items():
        with pytest.raises(TraceError, match=cause):
            load_values(tmp_path / name)
        (tmp_path / name).unlink()
