"""The daemon's own process: `python -m probe_lsp.daemon.service PROJECT`."""

import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from probe_lsp.daemon.keeper import Keeper, problem_of
from probe_lsp.daemon.scout import Scout
from probe_lsp.daemon.status import Status, dump_directory_of, write_status
from probe_lsp.errors import ProbeError
from probe_lsp.options import parse_size
from probe_lsp.settings import load_settings

SECONDS_BETWEEN_TURNS = 1.0
SECONDS_BETWEEN_SETTINGS = 5.0
MOST_PROBLEMS = 20


class Service:
    def __init__(self, project: Path) -> None:
        self._project = project
        self._problems: deque[str] = deque(maxlen=MOST_PROBLEMS)
        self._scout = Scout(project, self._complain)
        self._keeper = Keeper(dump_directory_of(project), self._complain)
        self._published: Status | None = None
        self._read_settings()
        self._publish()

    def serve(self) -> None:
        while self._project.is_dir():
            if time.monotonic() > self._settings_due:
                self._try(self._read_settings)
            self._try(self._scout.look)
            self._try(lambda: self._keeper.tend(self._limit))
            self._try(self._publish)
            time.sleep(SECONDS_BETWEEN_TURNS)

    def _read_settings(self) -> None:
        self._settings_due = time.monotonic() + SECONDS_BETWEEN_SETTINGS
        settings = load_settings(self._project)
        self._limit = parse_size(settings.max_total_size)
        if (directory := dump_directory_of(self._project, settings)) != self._keeper.directory:
            self._keeper = Keeper(directory, self._complain)

    def _publish(self) -> None:
        keeper = self._keeper
        hooked, problems = sorted(self._scout.hooked), list(self._problems)
        status = Status(os.getpid(), keeper.size, self._limit, keeper.states(), hooked, problems)
        # A dump directory that the user has removed is not made again for this.
        if status != self._published and keeper.directory.is_dir():
            write_status(self._project, keeper.directory, status)
            self._published = status

    def _try(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._complain(problem_of(error))

    def _complain(self, problem: str) -> None:
        if problem not in self._problems:
            self._problems.append(problem)


def main() -> None:
    """The starter waits until stderr is closed, and shows what came before."""
    # An exception, so that no draft of a file is left behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        service = Service(Path(sys.argv[1]))
    except (ProbeError, OSError) as error:
        sys.exit(str(error))
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    service.serve()


if __name__ == "__main__":
    main()
