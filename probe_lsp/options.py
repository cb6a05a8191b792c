"""What a user can choose about a run, and how it reaches the processes that `probe run` starts."""

import json
import re
from typing import NamedTuple

from probe_lsp.errors import OptionError

DEEP_CHOICES = ("auto", "always", "never")
ON_FAULT_CHOICES = ("continue", "skip", "stop", "pdb")
ENVIRONMENT_VARIABLE = "PROBE_RUN"
SMALLEST_SIZE_LIMIT = 100_000


class Options(NamedTuple):
    run: str = ""
    deep: str = "auto"
    on_fault: str = "continue"
    replay: bool = True
    max_size: int = 256_000_000
    share: bool = False
    # Comma-separated lists, as on the command line. With no modes, only a request perturbs a step.
    perturb: str = ""
    perturb_steps: str = "auto"
    perturb_modules: str = ""
    perturb_ops: str = ""
    perturb_backward: bool = False
    perturb_memory: int = 2_000_000_000
    fix: str = ""
    # What to record, as on the command line.
    record: str = ""
    record_steps: str = ""
    record_ranks: str = ""
    record_tokens: str = ""
    record_modules: str = ""
    record_ops: str = ""
    record_range: str = ""
    record_only: str = ""
    # A run to compare this one with as it goes, and for how many differing calls to save tensors.
    against: str = ""
    against_calls: int = 1
    # The folder from which to look for `[tool.probe]`.
    project: str = "."
    # Whether probe came into a process that was already running, whose fellow ranks may have it later or never.
    attached: bool = False
    # The process that `probe run` became; it alone says so when nothing was watched.
    leader_pid: int = 0

    def checked(self) -> Options:
        for name, choices in (("deep", DEEP_CHOICES), ("on_fault", ON_FAULT_CHOICES)):
            if getattr(self, name) not in choices:
                raise OptionError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        return self

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, text: str) -> Options:
        return cls(**json.loads(text)).checked()


def parse_size(size: int | str) -> int:
    """Bytes in a size limit such as 500000, "64MB" or "1.5 GiB"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    if not match:
        raise OptionError(f"{size!r} is not a size: write it like 64MB or 2GB")
    number, prefix, binary = match.groups()
    count = int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " ")))
    if count < SMALLEST_SIZE_LIMIT:
        raise OptionError(f"a size limit of {size} is too small: the least is {SMALLEST_SIZE_LIMIT // 1000}kB")
    return count
