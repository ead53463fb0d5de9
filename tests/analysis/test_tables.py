import re

import pytest
from hypothesis import given, strategies as st

from lightning_qdaq.analysis.display.tables import Table
from tests.analysis.markup import Page

texts = st.text(st.sampled_from("\\{}$&#^_~%<>|*[]`'\"!-=\n\r\x1b\x07\u202e aé1"), max_size=12)


def everywhere(text):
    return Table([text, "b"], [[text, "2"]], notes=[text])


@given(texts)
def test_a_terminal_gets_no_control_character(text):
    lines = everywhere(text).to_text().split("\n")
    assert len(lines) == 4
    assert all(line.isprintable() for line in lines)


@given(texts)
def test_html_gets_no_element(text):
    page = Page(everywhere(f"<b>{text}").to_html())
    assert page.tags == {"div", "table", "thead", "tbody", "tr", "th", "td", "p"}


@given(texts)
def test_latex_keeps_its_rows_and_columns_and_runs_no_command(text):
    row = everywhere(text).to_latex().split("\n")[5].removesuffix(r" & 2 \\")
    rest = re.sub(r"\\[&%$#_{}]|\\text[a-z]+\{(\\char34)?\}|\{[][*]?\}", "", row)
    assert not set(rest) & set("\\{}$&#^_~%[]*")


@pytest.mark.parametrize(
    ("text", "escaped"),
    [
        ("val_acc", "val_acc"),
        ("_a_", r"\_a\_"),
        ("a|b", r"a\|b"),
        ("**a** `b` $c$", r"\*\*a\*\* \`b\` \$c\$"),
        ("![a](b)", r"!\[a\](b)"),
        ("<b>&amp;", "&lt;b&gt;&amp;amp;"),
        ("a\nb", r"a\\nb"),
    ],
)
def test_markdown_gets_no_markup(text, escaped):
    lines = everywhere(text).to_markdown().split("\n")
    assert lines[2].startswith(f"| {escaped} ")
    assert lines[-1] == escaped


def test_latex_forms_no_ligature():
    assert r"-{}- '{}' ,{}, & 2 \\" in everywhere("-- '' ,,").to_latex()


def test_cells_that_look_like_numbers_are_left_alone():
    assert Table(["a"], [["1e-3"], ["007"]]).to_text().split()[2:] == ["1e-3", "007"]
