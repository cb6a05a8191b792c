"""Running a small training script in this process, with or without probe."""

import contextlib
import io
import random
import runpy
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import probe_lsp
from probe_lsp.analysis.report import Report
from probe_lsp.analysis.run import Run as StoredRun

PRELUDE = "import math, random, torch, numpy as np, torch.nn.functional as F; from torch import nn\n"
CULPRIT = "# culprit"

torch.set_num_threads(1)


@dataclass
class Run:
    path: Path
    scope: dict
    stdout: str
    stderr: str = ""
    report: Report | None = None
    directory: Path | None = None

    @property
    def findings(self):
        return [finding for finding in self.report.findings if finding.severity != "info"]

    def assert_quiet(self):
        assert (self.findings, self.report.gaps) == ([], []), self.stderr

    def assert_blames(self, rule, step, saying=""):
        """There is one finding, on the line that the script marks as the culprit."""
        lines = self.path.read_text().splitlines()
        [line] = [number for number, text in enumerate(lines, 1) if text.endswith(CULPRIT)]
        seen = [(each.rule, each.location and each.location.line, each.step, each.exact) for each in self.findings]
        assert (seen, self.report.gaps) == ([(f"nonfinite-{rule}", line, step, True)], []), self.stderr
        assert saying in self.findings[0].what
        return self.findings[0]


class Scripts:
    """Runs scripts in this process, which is much faster than starting Python and torch for each."""

    def __init__(self, folder, device):
        self.folder, self.device = folder, device

    def write(self, source, name="train.py"):
        path = self.folder / name
        path.write_text(PRELUDE + textwrap.dedent(source))
        return path

    def plain(self, source):
        path = source if isinstance(source, Path) else self.write(source)
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        on_device = contextlib.nullcontext() if self.device == "cpu" else torch.device(self.device)
        try:
            with contextlib.redirect_stdout(io.StringIO()) as stdout, on_device:
                scope = runpy.run_path(str(path), {"DEVICE": self.device}, "__main__")
        finally:
            torch.use_deterministic_algorithms(False)
        return Run(path, scope, stdout.getvalue())

    def watched(self, source, deep="never", **options):
        with (
            contextlib.redirect_stderr(io.StringIO()) as stderr,
            probe_lsp.watch(self.folder / "dumps", deep=deep, **options) as directory,
        ):
            run = self.plain(source)
        run.stderr, run.directory = stderr.getvalue(), Path(directory)
        run.report = StoredRun(run.directory).report()
        return run
