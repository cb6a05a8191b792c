"""Making a finding, with an id that stays the same for its cause."""

import zlib
from collections.abc import Sequence

from probe_lsp.analysis.phrases import library_place, short_place
from probe_lsp.trace.records import Finding, Related, Site


def make_finding(
    rule: str, step: int, rank: int, site: Site | None, *, what: str, related: Sequence[Related] = (), **fields: object
) -> Finding:
    user, library = (site.user, site.library) if site else (None, None)
    if library:
        related = [Related(library, what), *related]
        what = f"in {library_place(library)}, {what}"
    # The same for every step and rank, and on every machine.
    identity = [rule, fields["severity"], fields.get("exact", True)]
    identity += [(short_place(place), place.column, place.end_column) for place in (user, library) if place]
    return Finding(
        id=f"{zlib.crc32(repr(identity).encode(errors='replace')):08x}",
        rule=rule,
        step=step,
        last_step=step,
        rank=rank,
        what=what,
        location=user,
        library=library,
        related=list(related),
        **fields,  # type: ignore[arg-type]
    )
