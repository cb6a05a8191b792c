"""`[tool.probe.thresholds]`: where the rules for silent faults draw their lines."""

from __future__ import annotations

import msgspec


class Thresholds(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    pass
