"""Results in groups: picking one, the paper's table, the figure and the report."""

import math
import random
import shutil
import subprocess
from pathlib import Path

import pandas
import pytest
from matplotlib import pyplot
from scipy import stats

from lightning_qdaq import ArgumentError, load_results
from tests.analysis.markup import Page
from tests.analysis.samples import Folder, epochs, results, trial

BY = ["method", "data"]
# The rate that wins on validation is the one that does worse on the test set.
VAL = {("sgd", "easy"): 0.9, ("adam", "easy"): 0.8, ("sgd", "hard"): 0.4, ("adam", "hard"): 0.4}


def add(folder, params, seeds, val, test, **options):
    for seed in seeds:
        noise = random.Random(f"{params} {seed}").gauss(0, 0.002)
        final = {"test_acc": test + noise, "error": 1 - test - noise}
        folder.run(params, seed, *epochs("val_acc", [0.1, val + noise]), final, **options)


@pytest.fixture
def folder():
    folder = Folder("study", monitor="val_acc", by=BY)
    for (method, data), val in VAL.items():
        add(folder, {"method": method, "data": data, "lr": 0.1}, range(4), val, val - 0.02)
        add(folder, {"method": method, "data": data, "lr": 1.0}, range(4), val - 0.05, val + 0.05)
    return folder


@pytest.fixture
def study(folder):
    return load_results(folder.path)


def test_each_group_has_its_own_ranking_and_verdict(study):
    assert [row.params for row in study.winners] == [
        {"method": method, "data": data, "lr": 0.1} for method, data in VAL
    ]
    lines = str(study.summary()).splitlines()
    assert lines[2].startswith("[method=sgd data=hard] Decided: lr=0.1 has the best mean val_acc")
    assert [line.split()[0] for line in lines[6:14]] == ["1", "2"] * 4
    assert [row[0] for row in study.summary().layout(limit=5).rows] == ["1"] * 4
    assert study.summary().to_latex(bold={"val_acc": "max"}).count("textbf") == 4
    assert [group.group_params["data"] for group in study.groups] == ["easy"] * 2 + ["hard"] * 2
    assert len(study.summary(over="data")) == 4


@pytest.mark.parametrize("name", ["best", "best_params", "verdict"])
def test_what_needs_one_winner_points_to_where(study, name):
    with pytest.raises(ArgumentError, match=r"4 groups .* where\(method='sgd', data='easy'\)"):
        getattr(study, name)
    assert getattr(study.where({"method": "adam"}, data="hard"), name)


def test_two_groups_are_compared_by_their_winners(study):
    easy = study.where(data="easy")
    comparison = easy.compare({"method": "sgd"}, {"method": "adam"}, metric="test_acc")
    assert comparison.difference == pytest.approx(0.1, abs=0.01)
    with pytest.raises(ArgumentError, match="where"):
        easy.compare()


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"dataset": "easy"}, "'dataset', which is no parameter. They are: method, data, lr"),
        ({"data": "esay"}, "No trial has data='esay'. They have data=easy, data=hard."),
    ],
)
def test_where_refuses_what_no_trial_has(study, wanted, message):
    with pytest.raises(ArgumentError, match=message):
        study.where(**wanted)


def test_where_finds_a_whole_number_and_a_class_in_a_loaded_folder():
    Folder("a").run({"net": dict, "lr": 1.0}, 0, 0.5).run({"net": list, "lr": 2.0}, 0, 0.6)
    loaded = load_results("a")
    assert [len(loaded.where(**params)) for params in ({"net": dict}, {"lr": 2})] == [1, 1]
    with pytest.raises(ArgumentError, match="No trial has all of"):
        loaded.where(net="dict", lr=2)


def test_a_cell_is_chosen_on_the_score_and_agrees_with_pandas(study):
    table = study.table("method", "data", metric="test_acc")
    frame = study.to_pandas().query("lr == 0.1").groupby(BY)["test_acc"]
    for key, values in frame:
        cell = table[key]
        assert (cell.params["lr"], cell.n, cell.trials) == (0.1, 4, 8)
        assert (cell.mean, cell.std) == pytest.approx((values.mean(), values.std()))
        reference = stats.t.interval(0.95, 3, values.mean(), values.sem())
        assert cell.interval == pytest.approx(reference)
    assert [table[key].tied for key in VAL] == [True, False, True, True]
    assert table.to_latex().count(r"\textbf") == table.to_markdown().count("**") / 2 == 3
    assert table.to_latex(bold="best").count(r"\textbf") == 2
    assert "adam, hard: lr=0.1; 2 configurations tried in 8 trials." in table.notes
    assert pandas.read_csv(table.to_csv("t.csv"))["mean"][0] == pytest.approx(0.88, abs=0.01)


def test_bold_follows_the_direction_of_the_shown_metric(study):
    with pytest.raises(ArgumentError, match="A table of 'error' needs mode="):
        study.table("method", "data", metric="error")
    low, high = (study.table(*BY, metric="error", mode=mode) for mode in ("min", "max"))
    assert [table["sgd", "easy"].tied for table in (low, high)] == [True, False]
    assert low["sgd", "easy"].params == high["sgd", "easy"].params


def test_a_cell_shows_its_confirming_seeds(folder):
    add(folder, {"method": "sgd", "data": "easy", "lr": 0.1}, [7, 8], 0.5, 0.6, confirms=True)
    study = load_results(folder.path)
    table = study.table(*BY, metric="test_acc")
    assert (table["sgd", "easy"].mean, table["sgd", "easy"].n) == (pytest.approx(0.6, abs=0.01), 2)
    assert "sgd, easy: lr=0.1; 2 configurations tried in 8 trials; 2 new seeds." in table.notes
    assert table["adam", "easy"].best
    assert [len(study.where(method=m).confirmation) for m in ("sgd", "adam")] == [2, 0]


def test_a_missing_cell_is_a_dash_and_counts_in_no_rank(folder):
    add(folder, {"method": "lion", "data": "easy"}, range(4), 0.85, 0.85)
    folder.run({"method": "lion", "data": "hard"}, 0, status="failed")
    table = load_results(folder.path).table(*BY, mean_rank=True)
    assert table["lion", "hard"] is None
    assert table.layout().rows[2][2:] == ["-", "2.00"]
    assert table.mean_ranks == [1, 3, 2]
    with pytest.raises(KeyError, match="no method 'adamw'"):
        table["adamw", "hard"]


def test_a_seed_without_the_metric_makes_a_dash_and_not_a_mean_of_the_others(folder):
    folder.run({"method": "sgd", "data": "easy", "lr": 0.1}, 9, {"val_acc": 0.9})
    table = load_results(folder.path).table(*BY, metric="test_acc")
    assert table["sgd", "easy"] is None
    assert "test_acc is missing or NaN for one of its 5 seeds" in str(table)


def test_a_table_needs_no_groups_and_no_columns(folder):
    table = load_results(folder.path, by=[]).where(data="easy").table("method")
    assert table["adam"].mean == table["adam", None].mean == pytest.approx(0.8, abs=0.01)
    wide = load_results(folder.path).table(["method", "lr"], "data")
    assert wide[("sgd", 1), "hard"].mean == pytest.approx(0.35, abs=0.01)
    assert "data was chosen by that score too." in load_results(folder.path).table("method").notes


def test_under_over_one_configuration_fills_a_whole_row():
    folder = Folder("a", over=["data"])
    for lr, easy, hard in [(1, 0.9, 0.1), (2, 0.8, 0.5)]:
        folder.run({"m": "a", "lr": lr, "data": "easy"}, 0, easy)
        folder.run({"m": "a", "lr": lr, "data": "hard"}, 0, hard)
    table = load_results("a").table("m", "data")
    assert [table["a", data].mean for data in table.columns] == [0.8, 0.5]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_whatever_the_names():
    names = ["a_b & 50%", "[x]*", r"\input{y}#$", "β≤~^"]
    trials = [
        trial({"m_1": row, "d%": column, "lr_$": lr}, seed, lr + seed)
        for row in names
        for column in names
        for lr in (1.0, 2.0)
        for seed in (0, 1)
    ]
    table = results(*trials).table("m_1", "d%", mean_rank=True)
    body = table.to_latex(percent=True, names={"m_1": "Method", names[0]: "Ours_2"})
    document = f"\\documentclass{{article}}\\begin{{document}}\n{body}\n\\end{{document}}"
    Path("table.tex").write_text(document, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "-draftmode", "table.tex"]
    subprocess.run(command, check=True, capture_output=True)


def test_a_method_has_one_colour_in_every_panel(folder):
    add(folder, {"method": "lion", "data": "hard"}, range(2), 0.6, 0.6)
    figure = load_results(folder.path).plot(by="data")
    easy, hard = ({line.get_label(): line.get_color() for line in ax.lines} for ax in figure.axes)
    assert [ax.get_title() for ax in figure.axes] == ["data=easy", "data=hard"]
    assert list(easy) == ["method=sgd (lr=0.1)", "method=adam (lr=0.1)"]
    assert easy.items() < hard.items()
    assert len(set(hard.values())) == 3
    assert math.isclose(figure.axes[1].lines[0].get_ydata()[-1], 0.4, abs_tol=0.01)
    pyplot.close(figure)


def test_the_report_leads_with_the_table_and_the_verdicts(study):
    page = Page(study.save_html("report.html").read_text(encoding="utf-8"))
    parts = ["Table", "Verdicts", study.verdict_lines[0], "data=hard", "method=adam data=hard"]
    places = [page.text.index(text) for text in parts]
    assert places == sorted(places)
    assert any(text.startswith("test_acc: the mean") for text in page.text)
