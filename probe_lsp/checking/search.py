"""Going through the campaigns until a case fails, and shrinking that one."""

import math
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
SLOW_CASE_SECONDS = 0.5
# In elements. A case so small is slow only because something is being compiled.
ALWAYS_WORTH_TRYING = 2048
SHARE_OF_TIME_FOR_DRAWN = 0.6
SECONDS_FOR_SHRINKING = 10.0


class Search:
    def __init__(self, bench: Bench, seed: int, seconds: float, on_stage: Callable[[str, float], None]) -> None:
        """`on_stage` is told what is being tried, and what share of the whole is done."""
        self._bench, self._seed, self._on_stage = bench, seed, on_stage
        self._seconds, self._most_elements = seconds, math.inf
        self.was_cut_short = False

    def failure(self, campaigns: Campaigns, dtypes: Sequence[str], cases: int) -> Case | None:
        drawn = [(dtype, campaign) for dtype in dtypes for campaign in campaigns.drawn(dtype)]
        ladders = [(dtype, ladder) for dtype in dtypes for ladder in campaigns.ladders(dtype)]
        shares = [campaign.share for _, campaign in drawn]
        stages, began = len(drawn) + len(ladders), time.monotonic()
        with _scratch_home():
            for stage, (dtype, campaign) in enumerate(drawn):
                self._on_stage(f"{dtype}, {campaign.name}", stage / stages)
                count = max(LEAST_CASES_IN_A_CAMPAIGN, round(cases * campaign.share / sum(shares)))
                end = _end_of(campaign.share / sum(shares[stage:]), began + self._seconds * SHARE_OF_TIME_FOR_DRAWN)
                if found := self._find(campaign.cases, count, stage, end):
                    return found
        for stage, (dtype, ladder) in enumerate(ladders, len(drawn)):
            self._on_stage(f"{dtype}, large sizes", stage / stages)
            if found := self._climb(ladder, _end_of(1 / (stages - stage), began + self._seconds)):
                return found
        return None

    def _timed(self, case: Case) -> tuple[bool, bool]:
        """Whether it fails, and whether it is slow. Other work on the machine must not change the latter."""
        started = time.thread_time()
        return self._bench.verdict(case).is_failure, time.thread_time() - started > SLOW_CASE_SECONDS

    def _find(self, cases: SearchStrategy[Case], count: int, stage: int, end: float) -> Case | None:
        failures: list[Case] = []

        def fails(case: Case) -> bool:
            nonlocal end
            is_late = time.monotonic() > end
            if case not in self._bench.verdicts and (is_late or case.elements > self._most_elements):
                self.was_cut_short |= is_late and not failures
                return False
            is_failure, is_slow = self._timed(case)
            if is_failure and not failures:
                self._on_stage("shrinking a failure", 1.0)
                end = time.monotonic() + SECONDS_FOR_SHRINKING
            elif is_slow and not failures:
                self._most_elements = max(case.elements // 2, ALWAYS_WORTH_TRYING)
            failures.extend([case] * is_failure)
            return is_failure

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
            if time.monotonic() > end:
                self.was_cut_short = True
                break
            is_failure, is_slow = self._timed(case)
            if is_failure or is_slow:
                return case if is_failure else None
        return None


def _end_of(share: float, deadline: float) -> float:
    """When a stage with this share of what is left must end, so that a slow kernel still meets every stage."""
    now = time.monotonic()
    return now + (deadline - now) * min(1, 1.5 * share)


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
