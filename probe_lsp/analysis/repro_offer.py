"""Whether to offer `probe repro` with a finding. Light enough for the training process, which prints findings."""

from probe_lsp.trace.records import Finding

# The other rules are about how training goes, which no single call can show.
RULES_ABOUT_CALLS = ("nonfinite", "precision")


def may_have_repro(finding: Finding) -> bool:
    """Only writing it can tell for sure, since that reads the run."""
    has_data = finding.tensors is not None or finding.rule.startswith("nonfinite")
    return finding.rule.startswith(RULES_ABOUT_CALLS) and finding.exact and has_data
