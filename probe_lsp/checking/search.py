"""Going through the campaigns until a case fails, and shrinking that one."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from random import Random
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, configuration, find, settings
from hypothesis.errors import Flaky, NoSuchExample, Unsatisfiable
from hypothesis.strategies import SearchStrategy

from probe_lsp.checking.bench import Bench
from probe_lsp.checking.campaigns import Campaigns
from probe_lsp.checking.cases import Case

LEAST_CASES_IN_A_CAMPAIGN = 2
# The next rung of a ladder may take sixteen times as long.
SLOWEST_RUNG_SECONDS = 0.5
SECONDS_FOR_SHRINKING = 10.0


class Search:
    def __init__(self, bench: Bench, seed: int, seconds: float, on_stage: Callable[[str, float], None]) -> None:
        """`on_stage` is told what is being tried, and what share of the whole is done."""
        self._bench, self._seed, self._on_stage = bench, seed, on_stage
        self._deadline = time.monotonic() + seconds
        self.was_cut_short = False

    def failure(self, campaigns: Campaigns, dtypes: Sequence[str], cases: int) -> Case | None:
        drawn = [(dtype, campaign) for dtype in dtypes for campaign in campaigns.drawn(dtype)]
        ladders = [(dtype, ladder) for dtype in dtypes for ladder in campaigns.ladders(dtype)]
        shares, stages = sum(campaign.share for _, campaign in drawn), len(drawn) + len(ladders)
        with _scratch_home():
            for stage, (dtype, campaign) in enumerate(drawn):
                self._on_stage(f"{dtype}, {campaign.name}", stage / stages)
                count = max(LEAST_CASES_IN_A_CAMPAIGN, round(cases * campaign.share / shares))
                if found := self._find(campaign.cases, count, stage, self._time_for_one_of(len(drawn) - stage + 8)):
                    return found
        for stage, (dtype, ladder) in enumerate(ladders, len(drawn)):
            self._on_stage(f"{dtype}, large sizes", stage / stages)
            if found := self._climb(ladder, self._time_for_one_of(stages - stage)):
                return found
        return None

    def _time_for_one_of(self, stages: int) -> float:
        """When a stage must end, so that a slow kernel still meets all of them. Most need far less than a share."""
        now = time.monotonic()
        return now + (self._deadline - now) * min(1, 4 / stages)

    def _find(self, cases: SearchStrategy[Case], count: int, stage: int, end: float) -> Case | None:
        failures: list[Case] = []

        def fails(case: Case) -> bool:
            nonlocal end
            if case not in self._bench.verdicts and time.monotonic() > end:
                self.was_cut_short = self.was_cut_short or not failures
                return False
            if self._bench.verdict(case).is_failure:
                if not failures:
                    self._on_stage("shrinking a failure", 1.0)
                    end = time.monotonic() + SECONDS_FOR_SHRINKING
                failures.append(case)
            return self._bench.verdict(case).is_failure

        chosen = settings(
            settings.get_profile("default"),
            max_examples=count,
            database=None,
            deadline=None,
            derandomize=False,
            phases=(Phase.generate, Phase.shrink),
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        with suppress(NoSuchExample, Unsatisfiable, Flaky):
            find(cases, fails, settings=chosen, random=Random(f"{self._seed} {stage}"))
        # Of equally small ones, the last is the plainest.
        return min(reversed(failures), key=lambda case: case.elements, default=None)

    def _climb(self, ladder: list[Case], end: float) -> Case | None:
        for case in ladder:
            # Other work on the machine must not change which cases are tried.
            started = time.thread_time()
            if time.monotonic() > end:
                self.was_cut_short = True
                break
            if self._bench.verdict(case).is_failure:
                return case
            if time.thread_time() - started > SLOWEST_RUNG_SECONDS:
                break
        return None


@contextmanager
def _scratch_home() -> Iterator[None]:
    """Hypothesis would leave a folder of caches in the user's working directory."""
    before: Any = configuration.storage_directory(intent_to_write=False)
    with tempfile.TemporaryDirectory() as folder:
        configuration.set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(getattr(before, "path", before))
