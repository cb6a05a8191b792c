"""Any records, drawn from their declared types, through a file and back."""

import typing
from itertools import accumulate

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import inspect

from probe_lsp.trace import framing
from probe_lsp.trace.calls import Recipe
from probe_lsp.trace.control import Control
from probe_lsp.trace.framing import PREAMBLE, FrameReader, frame, read_single, write_single
from probe_lsp.trace.marks import Launcher, Merged
from probe_lsp.trace.recorded import Outline, Recorded
from probe_lsp.trace.records import Gap, Record, Source, Step
from probe_lsp.trace.stats import Packed
from probe_lsp.trace.summary import Summary

Stored = Record | Outline | Recorded
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
MARKER = frame(None)[:4]


def values_of(kind, depth=0):
    match kind:
        case inspect.NoneType():
            return st.none()
        case inspect.BoolType():
            return st.booleans()
        case inspect.IntType():
            return st.integers(-(2**63) if kind.ge is None else kind.ge, kind.le or (kind.lt or 2**63) - 1)
        case inspect.FloatType():
            return st.floats()
        case inspect.StrType():
            return st.text(max_size=4)
        case inspect.BytesType():
            return st.lists(st.binary(max_size=9) | st.just(MARKER), max_size=3).map(b"".join)
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
        case inspect.UnionType():
            # A call's arguments may nest without end.
            shallow = [each for each in kind.types if depth < 4 or not isinstance(each, inspect.StructType)]
            return st.one_of([values_of(each, depth) for each in shallow or kind.types])
        case inspect.ListType():
            return st.lists(values_of(kind.item_type, depth), max_size=2)
        case inspect.VarTupleType():
            return st.lists(values_of(kind.item_type, depth), max_size=2).map(tuple)
        case inspect.TupleType():
            return st.tuples(*(values_of(each, depth) for each in kind.item_types))
        case inspect.DictType():
            return st.dictionaries(values_of(kind.key_type), values_of(kind.value_type, depth), max_size=2)
    shapes = st.lists(st.integers(0, 2**21), max_size=3).map(tuple)
    fields = {each.name: shapes if each.name == "shape" else values_of(each.type, depth + 1) for each in kind.fields}
    return st.builds(kind.cls, **fields)


def any_of(kind):
    return values_of(inspect.type_info(kind))


def shown(value):
    """Equal also for NaN, and unequal for 0.0 and -0.0, or 1 and 1.0."""
    return repr(value)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("frames") / "000000.msgpack"


@pytest.mark.parametrize(
    "kind", [*typing.get_args(Stored), Summary, Control, Launcher, Merged], ids=lambda k: k.__name__
)
def test_each_kind_comes_back_as_it_was_written(kind, file):
    @settings(seeded, max_examples=15)
    @given(any_of(kind))
    def check(value):
        write_single(file, value)
        assert shown(read_single(file, Stored if kind in typing.get_args(Stored) else kind)) == shown(value)

    check()


@settings(seeded, max_examples=15)
@given(any_of(Recipe))
def test_a_recipe_comes_back_as_it_was_written(recipe):
    assert shown(Recipe.from_metadata(recipe.as_metadata())) == shown(recipe)


@pytest.mark.parametrize("kind", typing.get_args(Stored), ids=lambda kind: kind.__name__)
def test_a_file_cut_at_any_byte_gives_its_whole_records_and_then_the_rest(kind, file):
    @settings(seeded, max_examples=3)
    @given(st.lists(any_of(kind), min_size=2, max_size=2))
    def check(records):
        content = PREAMBLE + b"".join(map(frame, records))
        ends = list(accumulate(map(len, map(frame, records)), initial=len(PREAMBLE)))[1:]
        # One follows the file as it grows byte by byte, and one looks only for this kind.
        followers, followed = [FrameReader(file, Stored), FrameReader(file, Stored, kinds=(kind,))], [[], []]
        with file.open("wb", buffering=0) as growing:
            for cut in range(1, len(content) + 1):
                growing.write(content[cut - 1 : cut])
                fresh, whole = FrameReader(file, Stored), sum(end <= cut for end in ends)
                assert (len(list(fresh)), fresh.damaged) == (whole, 0)
                for reader, seen in zip(followers, followed, strict=True):
                    seen += reader
                    assert (len(seen), reader.damaged) == (whole, 0)
        assert shown(followed) == shown([records, records])

    check()


@settings(seeded, max_examples=150)
@given(st.lists(any_of(Step | Gap | Source), min_size=1, max_size=6), st.integers(1, 80), st.data())
def test_overwritten_bytes_cost_the_records_that_they_touch_wherever_a_window_ends(file, records, window, data):
    frames = list(map(frame, records))
    content = bytearray(b"".join(frames))
    start = data.draw(st.integers(0, len(content) - 1))
    rubbish = data.draw(st.binary(min_size=1, max_size=40) | st.just(MARKER + b"\5\0\0\0"))[: len(content) - start]
    content[start : start + len(rubbish)] = rubbish
    ends = accumulate(map(len, frames))
    sound = [
        one for one, each, end in zip(records, frames, ends, strict=True) if content[end - len(each) : end] == each
    ]
    file.write_bytes(PREAMBLE + content + frame(last := Gap("last")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framing, "_WINDOW", window + 1)
        reader = FrameReader(file, Record)
        assert (shown(list(reader)), reader.damaged > 0) == (shown([*sound, last]), len(sound) < len(records))
        steps = [each for each in sound if isinstance(each, Step)]
        assert shown(list(FrameReader(file, Record, kinds=(Step,)))) == shown(steps)


@seeded
@given(st.lists(st.floats() | st.floats(width=32), max_size=9))
def test_packing_keeps_each_number_to_float32s_precision_whatever_its_size(numbers):
    unpacked = msgspec.msgpack.decode(msgspec.msgpack.encode(Packed.of(numbers)), type=Packed).numbers()
    assert list(unpacked) == pytest.approx(numbers, rel=2**-24, abs=0, nan_ok=True)
