"""Large traces, made by stretching a real one: GPT-2's twelve layers, narrow enough to train in seconds."""

import shutil
import subprocess
import sys
import time

from msgspec.structs import replace

from probe_lsp.trace import layout
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Deep, End, Finding, Graph, Header, Model, Parameters, Site, Step, Weights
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


def real_run(project, source=SCRIPT):
    """Return the folder of its process."""
    project.mkdir(parents=True, exist_ok=True)
    (project / "train.py").write_text(source)
    command = [sys.executable, "-m", "probe_lsp", "run", "--record", "statistics", "--record-steps", "0", "train.py"]
    subprocess.run(command, cwd=project, check=True, capture_output=True)
    return layout.processes(layout.find_run(project / ".probe"))[0]


class Seed:
    """A real process, whose last step has a fault."""

    def __init__(self, process):
        self.process, self.records = process, list(read_records(process))
        self.finding = next(each for each in self._all(Finding) if each.severity == "error")

    def widen(self, times):
        """The same model, called over and over in each step."""

        def shifted(node, by):
            return replace(node, inputs=tuple(each + by if type(each) is int else each for each in node.inputs))

        def widened(record):
            if isinstance(record, Graph):
                nodes = record.nodes
                return replace(record, nodes=[shifted(node, n * len(nodes)) for n in range(times) for node in nodes])
            if isinstance(record, Deep):
                values, gradients = (_repeated(each, times) for each in (record.values, record.gradients))
                return replace(record, values=values, gradients=gradients, sketch=None)
            return record

        self.records = list(map(widened, self.records))

    def add_towers(self, times):
        """So many times the modules and parameters. The added ones are trained and never called."""
        prefixes = ["", *(f"tower{number}" for number in range(1, times))]

        def grown(record):
            match record:
                case Model():
                    modules = [(prefix + path, kind) for prefix in prefixes for path, kind in record.modules]
                    return Model(modules, record.classes * times, record.built * times)
                case Parameters():
                    return replace(record, names=[prefix + name for prefix in prefixes for name in record.names])
                case Weights():
                    weights = [
                        replace(w, name=p + w.name, module=p + w.module) for p in prefixes for w in record.weights
                    ]
                    return replace(record, weights=weights)
                case Deep(updates=updates) if updates:
                    return replace(record, updates=replace(updates, rows=_repeated(updates.rows, times)))
                case Step():
                    return replace(record, gradient_norms=[(n, _repeated(p, times)) for n, p in record.gradient_norms])
            return record

        self.records = list(map(grown, self.records))

    def findings(self, count):
        """Warnings, spread over the calls of a step."""
        sites, nodes = {site.id: site for site in self._all(Site)}, self.graph.nodes
        for number in range(count):
            node = nodes[number * 7 % len(nodes)]
            place = {"location": sites[node.site].user, "library": sites[node.site].library, "module": node.module}
            yield replace(self.finding, id=f"{number:08x}", rule="dead-layer", severity="warning", **place)

    @property
    def graph(self):
        return self._all(Graph)[0]

    def stretched(self, run, steps, rank=0):
        """Return the writer, which is left open. The finding is not in the trace."""
        layout.create_run(run)
        writer = TraceWriter(layout.process_path(run, rank, 1), 1 << 40)
        for path in self.process.iterdir():
            if path.suffix == ".safetensors" or path.name.startswith("recorded"):
                shutil.copy(path, writer.process)
        graph, guarded = self.graph, self._all(Step)[:8]
        deep = [each for each in self._all(Deep) if not each.faulty and each.graph == graph.id]
        definitions = (
            each for each in self.records if not isinstance(each, Header | Step | Graph | Deep | Finding | End)
        )
        writer.append([replace(self._all(Header)[0], rank=rank), *definitions, graph])

        def history():
            for number in range(steps):
                if number < 16 or not number % 256:
                    yield replace(deep[number % len(deep)], step=number)
                yield replace(guarded[number % len(guarded)], number=number)

        writer.append(history())
        return writer

    def finished(self, run, steps, rank=0, findings=0):
        """It ends in the real finding."""
        writer = self.stretched(run, steps, rank)
        tensors = self.finding.tensors.replace(self.process.name, writer.process.name)
        last = replace(self.finding, step=steps - 1, last_step=steps - 1, rank=rank, tensors=tensors)
        writer.append([*self.findings(findings), last, End(time.time())])
        writer.close()

    def _all(self, kind):
        return [each for each in self.records if isinstance(each, kind)]


def _repeated(packed, times):
    return replace(packed, data=packed.data * times)
