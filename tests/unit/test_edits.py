"""Following an expression through edits. In these texts it stands between « and »."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probe_lsp.source.edits import Edits, Point, Span, split_lines, text_of

OLD = """def first(x):
    y = x + 1
    return «torch.log(y, 'e')» * 2

def second(x):
    return x.exp()
"""


def parse(marked):
    def point(mark):
        before = marked[: marked.index(mark)].replace("«", "").split("\n")
        return Point(len(before) - 1, len(before[-1]))

    return split_lines(marked.replace("«", "").replace("»", "")), Span(point("«"), point("»"))


def follow(new):
    (old_lines, old_span), (new_lines, new_span) = parse(OLD), parse(new)
    followed = Edits(old_lines, new_lines).follow(old_span)
    assert followed.span == new_span, text_of(followed.span, new_lines)
    return followed.is_intact


@pytest.mark.parametrize(
    "new",
    [
        "import os\n\n" + OLD,
        OLD.replace("* 2", "* 3  # why (really)"),
        OLD.replace("return «", "z = f(«").replace("* 2", ")"),
        OLD.replace("    return «", "    if x:\n        return «"),
        OLD.replace("(y, 'e')", '(\n        y,  # input\n        "e",\n    )'),
        "\n\n".join(reversed(OLD.split("\n\n"))),
        "def second(x):\n    return x.exp()\n" * 3 + "class A:\n  def first(x):\n      return «torch.log(y, 'e')» * 2",
        OLD + "def third(y):\n    return torch.log(y, 'e') * 2\n",
    ],
)
def test_it_is_intact_when_only_its_surroundings_or_its_layout_change(new):
    assert follow(new)


@pytest.mark.parametrize(
    "new",
    [
        OLD.replace("(y,", "(y.abs(),"),
        OLD.replace("log", "log1p"),
        OLD.replace("'e'", "'f'"),
        OLD.replace("return «torch.log(y, 'e')» * 2", "«return 0»"),
        OLD.replace("return «torch.log(y, 'e')» * 2", "«# return torch.log(y, 'e') * 2»"),
        "«»",
    ],
)
def test_it_is_not_when_it_was_changed(new):
    assert not follow(new)


OTHER_LINES = st.lists(
    st.sampled_from(["", ")", "a = b + 1", "    return x", "# note", "y = torch.exp(x)"]), max_size=9
)


@settings(derandomize=True, deadline=None, database=None)
@given(OTHER_LINES, OTHER_LINES, OTHER_LINES, OTHER_LINES, st.sampled_from(["", "    ", "é = "]))
def test_it_is_found_whatever_happens_to_the_other_lines(above, below, new_above, new_below, prefix):
    old, span = parse("\n".join([*above, "y = «torch.log(x)» + 1", *below]))
    new, expected = parse("\n".join([*new_above, f"{prefix}y = «torch.log(x)» + 1", *new_below]))
    assert Edits(old, new).follow(span) == (expected, True)


@settings(derandomize=True, deadline=None, database=None)
@given(OTHER_LINES, OTHER_LINES, st.tuples(*[st.integers(-2, 12)] * 4))
def test_any_span_lands_inside_the_text(old, new, numbers):
    start, end = Edits(old, new).follow(Span(Point(*numbers[:2]), Point(*numbers[2:]))).span
    assert 0 <= start.line <= end.line < max(len(new), 1) and min(start.column, end.column) >= 0


@pytest.mark.parametrize(
    ("old", "new", "is_intact"),
    [
        ("y = «a / b»", "y = «a / b».clamp_min(1)", False),
        ("y = «a / b.sum()»", "y = «a / b.sum()»[0]", False),
        ("y = «a / b»", "y = («a / b»).sum()", True),
        ("y = «f(a / b)»", "y = «f(a / b)».sum()", True),
    ],
)
def test_what_is_appended_changes_an_operand_but_not_a_call(old, new, is_intact):
    (old_lines, span), (new_lines, expected) = parse(old), parse(new)
    assert Edits(old_lines, new_lines).follow(span) == (expected, is_intact)


def test_a_long_file_of_like_functions_is_followed_through_new_indents_and_edits_at_both_ends():
    old = [line for n in range(3000) for line in (f"def f{n}(x):", "    return x.log()", "")]
    edits = Edits(old, ["import os", *(line.replace("    ", "\t") for line in old), "main()"])
    for line in range(1, len(old), 3):
        followed = edits.follow(Span(Point(line, 11), Point(line, 18)))
        assert followed == ((Point(line + 1, 8), Point(line + 1, 15)), True)
