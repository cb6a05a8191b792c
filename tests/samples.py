"""The committed traces, laid into a project of their own, and rewritten value by value behind their checksums."""

import base64
import shutil
import struct
from pathlib import Path

import msgspec
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from probe_lsp.trace import layout
from probe_lsp.trace.calls import RECIPE_KEY
from probe_lsp.trace.framing import PREAMBLE, frame
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Source

TRACES = Path(__file__).with_name("traces")
DUMPS = Path(__file__).with_name("msprobe-dumps")
EVERY_FILE = TRACES / "format-1-every-file"


def values_in(file):
    """As plain lists and maps. It shares no code with the reader, so that it can be the reader's judge."""
    content, position, values = file.read_bytes(), len(PREAMBLE), []
    while position < len(content):
        [length] = struct.unpack_from("<I", content, position + 4)
        values.append(msgspec.msgpack.decode(content[position + 12 : (position := position + 12 + length)]))
    return values


def rewrite(file, change):
    """`change` gets the values of a framed file, or a list of the one recipe in a file of tensors."""
    if file.suffix == ".msgpack":
        file.write_bytes(PREAMBLE + b"".join(map(frame, change(values_in(file)))))
        return
    with safe_open(file, "numpy") as opened:
        recipe = (opened.metadata() or {}).get(RECIPE_KEY)
    for changed in change([msgspec.msgpack.decode(base64.b64decode(recipe))]) if recipe else ():
        save_file(load_file(file), file, {RECIPE_KEY: base64.b64encode(msgspec.msgpack.encode(changed)).decode()})


def files_of(run):
    return sorted(each for each in run.rglob("*") if each.suffix in (".msgpack", ".safetensors"))


def copy_run(trace, dumps):
    return Path(shutil.copytree(trace, layout.new_run_path(dumps)))


def write_sources(trace, project):
    """Return the files, which have the text that they ran with."""
    sources = [each for each in read_records(*layout.processes(trace)) if isinstance(each, Source)]
    project.mkdir(parents=True, exist_ok=True)
    for source in sources:
        (project / Path(source.file).name).write_text("\n".join(source.lines()))
    return [project / Path(source.file).name for source in sources]
