"""Opens traces and dumps with well-formed but inconsistent content in the front ends.

    cd tests && python -m fuzz.runs traces|dumps [--seconds N] [--seed N] [--only commands,editor,browser,check,daemon]

A case takes a tenth of a second or more, too long for coverage to guide it, so each is drawn from its seed.
A failure is printed once for each line that raises it, with the seed that gives it again.
"""

import argparse
import contextlib
import faulthandler
import itertools
import json
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import front_ends
import samples
from fuzz import mutations

from probe_lsp.trace import layout

# Of CPU time, since the machine may be busy. Waiting may take ten times as long.
LONGEST_SECONDS = 30
MEMORY = 8 << 30
FRONT_ENDS = ("commands", "editor", "browser", "check", "daemon")


def changed_trace(chance, project):
    trace = chance.choice([samples.EVERY_FILE, *sorted(samples.TRACES.glob("format-*"))])
    sources = samples.write_sources(trace, project)
    reference, run = (samples.copy_run(trace, project / ".probe") for _ in range(2))
    [process] = layout.processes(run)
    if chance.random() < 0.2:
        shutil.copytree(process, run / "rank1-2")
    for file in samples.files_of(run):
        if file.name == layout.INDEX and chance.random() < 0.7:
            file.unlink()
        elif chance.random() < (0.95 if file.stem.isdigit() else 0.4):
            samples.rewrite(file, lambda values: mutations.mutate(values, chance))
    return run, reference, sources


def changed_dump(chance, project):
    dump = chance.choice(sorted(each for each in samples.DUMPS.glob("*/dump") if any(each.rglob("*.json"))))
    run = Path(shutil.copytree(dump, project / f"dump{chance.getrandbits(32)}"))
    sources = [Path(shutil.copy(samples.DUMPS / name, project)) for name in ("train.py", "kinds.py")]
    for file in sorted(run.rglob("*.json")):
        if chance.random() < 0.7:
            content = json.loads(file.read_text() or "{}")
            entries = content.get("data", content)
            parts = [entries, *chance.sample(list(entries.values()), min(len(entries), 6))]
            for part in chance.sample(parts, chance.randint(1, len(parts))):
                mutations.mutate([part], chance)
            # JSON can spell what no other text holds: half of a surrogate pair, and integers of any size.
            text = json.dumps(content).replace("\\u202e", "\\ud800").replace(str(2**64 - 1), "9" * 400)
            file.write_text(text)
    return run, dump, sources


class Fuzzer:
    def __init__(self, project, chosen):
        self.project, self.chosen, self.client = project, chosen, None
        self.cases, self.failures = Counter(), Counter()

    def open(self, seed, run, reference, sources):
        for name in self.chosen:
            self.cases[name] += 1
            try:
                with time_limit():
                    texts = getattr(self, name)(run, reference, sources)
                assert all(line.isprintable() for text in texts for line in text.split("\n")), "a control character"
            except (Exception, Hang) as error:
                self.tell(seed, name, error)

    def commands(self, run, reference, sources):
        copy = shutil.copytree(reference, self.project / "out" / "reference")
        texts = front_ends.commands(run, copy, self.project / "out")
        for script in self.project.glob("out/*.py"):
            compile(script.read_text(), script, "exec")
        return texts

    def editor(self, run, reference, sources):
        client = self.client = self.client or front_ends.Editor(self.project)
        for source in sources:
            client.open(source)
        front_ends.editor(client, run, sources)
        return []

    def browser(self, run, reference, sources):
        return front_ends.browser(run, reference)

    def check(self, run, reference, sources):
        return front_ends.probe("check", run)[1:]

    def daemon(self, run, reference, sources):
        front_ends.daemon(run.parent)
        return []

    def tell(self, seed, name, error):
        text = "".join(traceback.format_exception(error, limit=-6))
        place = [line for line in text.splitlines() if 'File "' in line and "probe_" in line][-1:]
        self.failures[key := (name, type(error).__name__, *place)] += 1
        if self.failures[key] == 1:
            print(f"--- seed {seed}, {name}\n{text[-2500:]}", flush=True)
        if name == "editor":
            self.close()

    def close(self):
        if self.client:
            self.client.process.kill()
        self.client = None


class Hang(BaseException):
    pass


@contextlib.contextmanager
def time_limit():
    def give_up(*_):
        raise Hang

    for number in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, give_up)
    signal.setitimer(signal.ITIMER_PROF, LONGEST_SECONDS)
    signal.alarm(10 * LONGEST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("traces", "dumps"))
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default=",".join(FRONT_ENDS))
    args = parser.parse_args()
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    # numpy's would be printed among a command's output, or across the browser's screen.
    warnings.simplefilter("error", RuntimeWarning)
    make, deadline = changed_trace if args.kind == "traces" else changed_dump, time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        project = Path(folder)
        with contextlib.closing(Fuzzer(project, args.only.split(","))) as fuzzer:
            for seed in itertools.count(args.seed):
                fuzzer.open(seed, *make(random.Random(seed), project))
                for each in filter(Path.is_dir, project.iterdir()):
                    shutil.rmtree(each)
                if time.monotonic() > deadline:
                    break
    print(f"seeds {args.seed} to {seed}: {dict(fuzzer.cases)}; {fuzzer.failures.total()} failed")
    for key, count in fuzzer.failures.items():
        print(count, *key)
    return bool(fuzzer.failures)


if __name__ == "__main__":
    sys.exit(main())
