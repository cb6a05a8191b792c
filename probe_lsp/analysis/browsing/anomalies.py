"""Where a run's findings and a step's NaN lie in the tree."""

from collections.abc import Mapping, Sequence

import numpy as np

from probe_lsp.analysis.browsing.branches import Branch
from probe_lsp.analysis.browsing.moment import Item, Moment
from probe_lsp.trace.records import Finding, Site

# A line in a loop may make thousands of calls.
MOST_MARKED_CALLS = 256


class Anomalies:
    def __init__(self, moment: Moment, findings: Sequence[Finding], sites: Mapping[int, Site]) -> None:
        """`findings` has the worst first."""
        self._moment = moment
        # The call that each finding blames, by its id, or else its module.
        self.blamed: dict[str, Item] = {}
        # The worst finding in a call, or in or below a branch.
        self.worst: dict[Item, Finding] = {}
        for finding in findings:
            calls = self._calls_of(finding, sites)
            if not calls and not finding.module:
                continue
            items: Sequence[Item] = calls or [moment.branches.at(finding.module)]
            self.blamed[finding.id] = next((row for row in calls if moment.origins[row]), items[0])
            owners = {moment.owner(item) for item in items}
            for item in (*items, *owners, *(each for owner in owners for each in owner.ancestors())):
                self.worst.setdefault(item, finding)
        rows = np.flatnonzero(moment.origins)
        owners = {moment.branches.all[index] for index in np.unique(moment.placement.owners[rows])}
        # The calls where NaN or Inf enters, and the branches above them.
        self.with_origins: set[Item] = {*rows.tolist(), *owners, *(each for one in owners for each in one.ancestors())}

    def all(self) -> tuple[list[Branch], list[int]]:
        blamed = self.blamed.values()
        calls = {*np.flatnonzero(self._moment.origins).tolist(), *(each for each in blamed if isinstance(each, int))}
        return [each for each in blamed if isinstance(each, Branch)], sorted(calls)

    def _calls_of(self, finding: Finding, sites: Mapping[int, Site]) -> list[int]:
        """An expression may make several calls, of which the last gives its result."""
        place, moment = (finding.location, finding.library), self._moment
        if not (finding.exact and any(place)):
            return []
        there = moment.placement.at_sites([site.id for site in sites.values() if (site.user, site.library) == place])
        rows = np.flatnonzero(there & ~moment.placement.is_parameter)
        if finding.module:
            owners = [
                paths[finding.module].index for paths in moment.branches.paths.values() if finding.module in paths
            ]
            rows = rows[np.isin(moment.placement.owners[rows], owners or [moment.branches.outside.index])]
        is_last = np.diff(rows, append=-1) != 1
        origins = rows[moment.origins[rows]]
        marked: list[int] = (origins if len(origins) else rows[is_last])[:MOST_MARKED_CALLS].tolist()
        return marked
