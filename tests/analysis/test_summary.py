import enum
import math
from pathlib import PurePosixPath

import pytest

from lightning_qdaq import ArgumentError
from tests.analysis.markup import Page
from tests.analysis.samples import epochs, large_sweep, results, trial


class Norm(enum.Enum):
    BATCH = 1


@pytest.fixture
def summary():
    runs = [(0.1, 0, 0.7), (0.1, 1, 0.8), (0.01, 0, 0.9), (0.01, 1, 0.9)]
    trials = [
        trial({"lr": lr, "epochs": 5}, seed, score, history=epochs("val_acc", [score]))
        for lr, seed, score in runs
    ]
    return results(*trials, monitor="val_acc", mode="max").summary()


def cells(*values):
    table = str(results(*(trial({"x": value}, 0, 1.0) for value in values)).summary())
    return [line.split()[1] for line in table.splitlines()[3 : 3 + len(values)]]


def test_it_prints_mean_and_deviation_and_names_constants_once(summary):
    verdict, *lines = str(summary).splitlines()
    assert verdict.startswith("Open: lr=0.01 leads, but lr=0.1 may be better")
    assert [" ".join(line.split()) for line in lines if "--" not in line] == [
        "# lr val_acc seeds note",
        "1 0.01 0.9000 ± 0.0000 2/2",
        "2 0.1 0.7500 ± 0.0707 2/2 tied",
        "Ranked by mean val_acc, highest first.",
        "tied: the seeds so far cannot tell that this row is behind the first (95% level).",
        "In every row: epochs=5",
    ]


def test_a_notebook_gets_a_table(summary):
    page = Page(summary._repr_html_())
    assert "table" in page.tags
    assert "0.7500 ± 0.0707" in page.text


def test_exports_take_a_number_of_decimals(summary):
    assert r"2 & 0.1 & 0.75 $\pm$ 0.07 & 2/2 \\" in summary.to_latex(digits=2).splitlines()
    assert "|2|0.1|0.8±0.1|2/2|" in summary.to_markdown(1).replace(" ", "").splitlines()
    with pytest.raises(ArgumentError, match="digits"):
        summary.to_latex(-1)


def test_a_slice_is_a_shorter_table(summary):
    assert "0.9000" in summary[:1].to_latex()
    assert "0.7500" not in summary[:1].to_latex()


def test_returned_numbers_are_not_passed_off_as_the_monitor():
    sweep = results(trial({"x": 1}, 0, 3.0, metrics={"loss": 0.5}), monitor="loss")
    assert sweep.summary().metric == "score"


def test_rows_say_what_became_of_their_other_seeds():
    sweep = results(
        trial({"x": 1}, 0, 1.0, stale=True),
        trial({"x": 1}, 1, 1.0),
        trial({"x": 2}, 0, math.nan),
        trial({"x": 2}, 1, status="failed"),
        trial({"x": 3}, 0, 0.5, "pruned"),
    )
    assert [row.mixed for row in sweep.summary()] == [True, False, False]
    assert [" ".join(line.split()) for line in str(sweep.summary()).splitlines()[3:6]] == [
        "1 1 1.0000 ± 0.0000 2/2 mixed",
        "2 2 nan 1/2 1 failed",
        "3 3 - 0/1 pruned",
    ]


def test_values_read_as_they_were_written():
    values = [dict, math.sqrt, Norm.BATCH, PurePosixPath("a/b"), None, "007", "", 1, 1.0, True]
    expected = ["dict", "sqrt", "Norm.BATCH", "a/b", "None", "007", "''", "1", "1.0", "True"]
    assert cells(*values) == expected


def test_different_values_never_look_alike():
    assert cells(1, "1") == ["1", "'1'"]
    assert cells(1 / 3, 0.5) == ["0.333333", "0.5"]
    assert cells(0.1, 0.10000001) == ["0.1", "0.10000001"]
    long = [f"{'a' * 40}{middle}{'z' * 40}" for middle in "12"]
    assert cells(*long) == long
    assert len(cells(long[0], "b")[0]) < 50


@pytest.mark.parametrize(
    ("score", "shown"), [(3e-7, "3.000e-07"), (0.0012, "0.001200"), (1234.56, "1234.6")]
)
def test_small_and_large_scores_keep_their_digits(score, shown):
    assert shown in str(results(trial({}, 0, score)).summary()).split()


def test_a_long_table_is_whole_in_print_and_short_at_a_prompt():
    summary = large_sweep().summary()
    assert str(summary).count("/2") == 250
    assert repr(summary).count("/2") == 60
    assert "The best 60 of 250 rows" in repr(summary)
