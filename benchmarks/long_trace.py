"""A long run's trace, made by stretching a real one: GPT-2's twelve layers, narrow enough to train in seconds."""

import contextlib
import io
import runpy

from msgspec.structs import replace

import probe_lsp
from probe_lsp.capture.clock import is_deep
from probe_lsp.trace import layout
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Deep, End, Finding, Graph, Step
from probe_lsp.trace.writer import TraceWriter

SCRIPT = """import torch
from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(GPT2Config(n_embd=48, vocab_size=256, bos_token_id=0, eos_token_id=0, use_cache=False))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(9):
    tokens = torch.randint(256, (2, 16))
    loss = model(tokens, labels=tokens).loss
    loss = torch.log(loss - 99 * (step == 8))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def stretched_run(project, steps):
    """Return the script, the run's writer, which is left open, and a real finding that is not in the trace."""
    script = project / "train.py"
    script.write_text(SCRIPT)
    with contextlib.redirect_stderr(io.StringIO()), probe_lsp.watch(project / "seed") as seed:
        runpy.run_path(str(script))
    [process] = layout.processes(project / seed)
    records = list(read_records(process))
    graph = next(each for each in records if isinstance(each, Graph))
    guarded = [each for each in records if isinstance(each, Step)][:8]
    deep = [each for each in records if isinstance(each, Deep) and not each.faulty and each.graph == graph.id]

    layout.create_run(run := layout.new_run_path(project / ".probe"))
    writer = TraceWriter(run / process.name, 1 << 40)
    writer.append([*(each for each in records if not isinstance(each, Step | Graph | Deep | Finding | End)), graph])
    for number in range(steps):
        extra = [replace(deep[number % len(deep)], step=number)] if is_deep("auto", number) else []
        writer.append([*extra, replace(guarded[number % len(guarded)], number=number)])
    return script, writer, next(each for each in records if isinstance(each, Finding))
