"""A dump directory that is full, read-only, deleted or stalled costs training nothing but one line on stderr."""

import itertools
from functools import cache

import bad_disks
import pytest
from ranks import wait_until
from trainers import FIRST_FAULT_LINE, Trainers, stored_lines

from probe_lsp.daemon import lifetime
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Deep, Graph, Site, Step

STEPS, BREAKS, MENDS = 150, 40, 100
BAD = (25, 60, 80, 120)
LINES = [FIRST_FAULT_LINE + number for number in range(len(BAD))]
SAYS = {
    "deleted": "was deleted; it is made again",
    "over_the_file_limit": "(File too large)",
    "full": "(No space left on device)",
    "read_only": "(Read-only file system)",
} | dict.fromkeys(["stalled", "without_a_server", "frozen"], "(The file system does not answer)")
EXTRAS = {"": {}, "record": {"record": "tensors"}, "perturb": {"perturb": True}, "daemon": {}}
QUICK = [
    ("over_the_file_limit", "for a while", 1, "record"),
    ("deleted", "for a while", 1, "perturb"),
    ("deleted", "for a while", 2, ""),
    ("stalled", "throughout", 2, ""),
    ("stalled", "for a while", 1, "record"),
    ("full", "for a while", 2, ""),
    ("read_only", "throughout", 1, ""),
]


def cases():
    for case in itertools.product(SAYS, ["throughout", "at first", "for a while", "to the end"], [1, 2], EXTRAS):
        kind, when, size, extra = case
        is_early = when in ("throughout", "at first")
        # A limit on files needs a process, and would also hit the file through which these ranks find each other.
        is_impossible = (kind == "deleted" and when != "for a while") or (
            kind == "over_the_file_limit" and (is_early or size > 1)
        )
        if not is_impossible and (not extra or size == 1 or when == "for a while" or case in QUICK):
            yield pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.slow])


@pytest.fixture(scope="module")
def plain_states(tmp_path_factory):
    @cache
    def states(size):
        with Trainers(tmp_path_factory.mktemp("plain"), STEPS, BAD).fork(None, size) as plain:
            assert plain.wait() == [0] * size
        return plain.states

    return states


def complaints(trainers):
    """All that probe said, but for findings and summaries."""
    lines = [line for line in trainers.stderr.splitlines() if line and not line.startswith((" ", "error[", "warning["))]
    return [line for line in lines if " steps (" not in line and ": recorded " not in line]


@pytest.mark.parametrize(("kind", "when", "size", "extra"), [*cases()])
def test_training_goes_on(kind, when, size, extra, plain_states, tmp_path, request):
    trainers = Trainers(tmp_path, STEPS, BAD, gates=[BREAKS, MENDS])
    with trainers, getattr(bad_disks, kind)(tmp_path / ".probe", trainers) as (spoil, mend):
        if extra == "daemon":
            lifetime.start(tmp_path)
            request.addfinalizer(lambda: lifetime.stop(tmp_path))
        if is_early := when in ("throughout", "at first"):
            spoil()
        trainers.fork(EXTRAS[extra], size, bad_disks.AUDIT)
        trainers.reach(BREAKS)
        if not is_early:
            spoil()
        trainers.open_gate(BREAKS)
        trainers.reach(MENDS)
        wait_until(lambda: SAYS[kind] in trainers.stderr and set(LINES[:3]) <= set(trainers.printed))
        if is_mended := when in ("at first", "for a while"):
            mend()
            wait_until(lambda: has_steps(trainers, MENDS))
        trainers.open_gate(MENDS)
        if kind == "frozen":
            # Linux lets no process go that has a thread in a frozen file system.
            wait_until(lambda: " steps (" in trainers.stderr)
            mend()

        assert trainers.wait() == [0] * size, trainers.stderr
        assert trainers.states == plain_states(size)
        assert [SAYS[kind] in line for line in complaints(trainers)] == [True], trainers.stderr
        assert [line for line in trainers.printed if line in LINES] == LINES, trainers.stderr
        if is_mended:
            report = trainers.run.report()
            assert (report.steps, report.ended, report.processes) == (STEPS, True, size)
            assert stored_lines(trainers.run) == LINES
            lost = [gap for gap in report.gaps if "to be recorded" not in gap]
            assert ["were deleted" in gap for gap in lost] == [True] * (kind == "deleted")
            for process in trainers.run.tails:
                assert_is_whole(process, since=MENDS if kind == "deleted" else 0)


def has_steps(trainers, count):
    reports = (trainers.run.report() for _ in trainers.folder.glob(".probe/2*/rank*"))
    return any(report.steps == count and report.processes == len(trainers.processes) for report in reports)


def assert_is_whole(process, since):
    records = list(read_records(process))
    numbers = [each.number for each in records if isinstance(each, Step)]
    assert numbers[-(STEPS - since) :] == [*range(since, STEPS)]
    graphs = {each.id: each for each in records if isinstance(each, Graph)}
    used = {node.site for each in records if isinstance(each, Deep) for node in graphs[each.graph].nodes}
    assert used and used <= {each.id for each in records if isinstance(each, Site)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "read_only", "without_a_server", "frozen"])
def test_probe_run_starts_and_ends_its_program(kind, plain_states, tmp_path):
    trainers = Trainers(tmp_path, STEPS, BAD)
    with trainers, getattr(bad_disks, kind)(tmp_path / ".probe", trainers) as (spoil, mend):
        spoil()
        trainers.launch("train.py")
        if kind == "frozen":
            wait_until(lambda: " steps (" in trainers.stderr)
            mend()
        assert (trainers.wait(), trainers.states, trainers.printed) == ([0], plain_states(1), LINES)
        assert [SAYS[kind] in line for line in complaints(trainers)] == [True], trainers.stderr
