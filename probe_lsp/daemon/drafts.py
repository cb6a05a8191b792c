"""Clearing away the half-written files that a killed process has left."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

SECONDS_UNTIL_ABANDONED = 60
# As `layout.replace_file` names them.
_DRAFT = re.compile(r".+\.[0-9a-f]{8}\.tmp")


def remove_abandoned_drafts(run: Path) -> None:
    for folder, _, names in os.walk(run):
        for draft in (Path(folder, name) for name in names if _DRAFT.fullmatch(name)):
            with suppress(OSError):
                if draft.lstat().st_mtime < time.time() - SECONDS_UNTIL_ABANDONED:
                    draft.unlink()
