"""`# probe: ignore[rule]`."""

import re
from collections.abc import Iterable

IGNORE = re.compile(r"#\s*probe:\s*ignore\b(?:\s*\[([^]]*)\])?", re.IGNORECASE)


def ignores(rule: str, lines: Iterable[str]) -> bool:
    """Whether a comment on one of these lines names the rule, or names none."""
    named = (match[1] for line in lines for match in IGNORE.finditer(line))
    return any(rules is None or rule in rules.lower().replace(",", " ").split() for rules in named)
