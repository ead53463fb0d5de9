import math
import random

import pytest
from scipy import stats

from lightning_qdaq import ArgumentError, QdaqError
from lightning_qdaq.analysis.statistics.bound import tied_with_best
from lightning_qdaq.analysis.statistics.inference import Sample, TTest
from tests.analysis.samples import results, scored, trial

HIGH, LOW = [0.91, 0.93, 0.92, 0.95], [0.80, 0.86, 0.83]


def test_the_interval_is_students():
    (row,) = scored({"a": HIGH}).summary()
    assert row.interval == pytest.approx(stats.ttest_1samp(HIGH, 0).confidence_interval())


@pytest.mark.parametrize("scores", [[0.5], ["failed"], [0.5, math.nan], [0.5, math.inf]])
def test_without_two_finite_seeds_there_is_no_interval(scores):
    assert all(map(math.isnan, scored({"a": scores}).summary()[0].interval))


@pytest.mark.parametrize("seeds", [2, 5])
def test_the_interval_covers_the_true_mean_in_95_of_100_sweeps(seeds):
    rng = random.Random(0)
    ends = [Sample.of([rng.gauss(0, 1) for _ in range(seeds)]).interval for _ in range(1000)]
    assert sum(low < 0 < high for low, high in ends) == pytest.approx(950, abs=20)


def normal(std, seeds):
    return lambda rng: [rng.gauss(0, std) for _ in range(seeds)]


def accuracy_on_ten(rng):
    return [sum(rng.random() < 0.8 for _ in range(10)) / 10 for _ in range(2)]


@pytest.mark.parametrize(
    ("best", "rival", "rivals"),
    [
        (normal(1, 3), normal(1, 3), 1),
        (normal(1, 5), normal(1, 5), 11),
        (normal(10, 3), normal(1, 3), 3),
        (normal(0, 3), normal(1, 3), 7),
        (normal(1, 10), normal(5, 2), 11),
        (normal(5, 2), normal(1, 10), 1),
        (accuracy_on_ten, accuracy_on_ten, 11),
    ],
    ids=["two", "many", "erratic", "constant", "more seeds", "fewer seeds", "coarse"],
)
def test_the_true_best_is_tied_even_if_it_is_best_by_a_hair(best, rival, rivals):
    rng, found = random.Random(0), 0
    for _ in range(500):
        samples = [Sample.of(draw(rng)) for draw in [best, *[rival] * rivals]]
        found += tied_with_best(samples, "max")[0]
    assert found >= 475


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_ranking_marks_the_rows_that_it_cannot_tell_from_the_first(mode):
    scores = {"a": [0.90, 0.91, 0.92], "b": [0.89, 0.90, 0.92], "c": [0.50, 0.51, 0.52]}
    sign = 1 if mode == "max" else -1
    summary = scored({x: [sign * s for s in v] for x, v in scores.items()}, mode=mode).summary()
    assert [row.tied for row in summary] == [True, True, False]
    assert [line.endswith("tied") for line in str(summary).splitlines()[3:6]] == [0, 1, 0]
    assert (
        "cannot tell that these rows are behind the first (95% level): 2." in summary.to_markdown()
    )


@pytest.mark.parametrize(("others", "is_tied"), [(0.1, False), (0.89, True)])
def test_more_close_rivals_take_more_evidence_but_distant_rows_do_not(others, is_tied):
    pair = {"a": [0.90, 0.91, 0.92], "b": [0.87, 0.88, 0.89]}
    crowd = {x: [others, others + 0.01, others + 0.02] for x in range(20)}
    assert not scored(pair, mode="max").summary()[1].tied
    rows = scored(pair | crowd, mode="max").summary()
    assert next(row.tied for row in rows if row.params["x"] == "b") == is_tied


def test_values_that_are_equal_by_chance_borrow_the_noise_of_the_other_rows():
    runs = [(x, s, v) for x, row in [(0, (0.9, 0.9)), (1, (0.7, 0.8))] for s, v in enumerate(row)]
    sweep = results(*(trial({"x": x}, s, -v, metrics={"acc": v}) for x, s, v in runs))
    for low, high in (sweep.summary()[0].interval, sweep.summary("acc")[0].interval):
        assert high - low == pytest.approx(2 * stats.t.isf(0.025, 1) * 0.05 / math.sqrt(2))


def test_exact_scores_are_tied_only_if_equal():
    summary = scored({"a": [1.0, 1.0], "b": [1.0, 1.0], "c": [1.1, 1.1]}).summary()
    assert [row.tied for row in summary] == [True, True, False]
    assert summary[0].interval == (1.0, 1.0)


def test_one_seed_says_nothing():
    sweep = scored({"a": [0.1], "b": [9.0]})
    assert [row.tied for row in sweep.summary()] == [True, True]
    assert "With one seed, nothing can be said" in str(sweep.summary())
    comparison = sweep.compare()
    assert comparison.difference == -8.9
    assert all(map(math.isnan, [comparison.p, *comparison.interval]))
    assert "with one seed nothing can be said" in str(comparison)


def test_rows_that_are_far_behind_or_diverged_are_not_tied():
    scores = {"a": [1.0, 2.0], "dropped": [11.5, 12.5], "nan": [0.0, math.nan], "none": ["failed"]}
    assert [r.tied for r in scored(scores, ["dropped"]).summary()] == [True, False, False, False]


def test_a_drop_alone_does_not_show_that_a_row_is_behind():
    scores = {"a": [1.0, 1.1, 1.2], "ahead": [1.5, 0.0], "lost": [1.1, 1.2, "failed"]}
    scores["poor"] = [90.0, 90.1, "cancelled"]
    rows = scored(scores, ["ahead", "lost", "poor"]).summary()
    assert [row.params["x"] for row in rows if row.tied] == ["a", "ahead", "lost"]


def test_a_comparison_with_a_row_that_fell_behind_says_that_it_is_biased():
    sweep = scored({"a": [1.0, 1.1], "b": [5.0, 5.1], "c": [6.0, 6.1, "failed"]}, ["b", "c"])
    assert "a race dropped x=b for these seeds' scores" in str(sweep.compare())
    assert "race" not in str(sweep.compare(b={"x": "c"}))


def test_a_mean_over_folds_is_compared_with_another_such_mean():
    runs = [(x, fold, seed) for x in (0, 1) for fold in (0, 10) for seed in (0, 1)]
    sweep = results(*(trial({"x": x, "fold": f}, s, x + f + s / 10) for x, f, s in runs))
    first = sweep.summary(over="fold")[0]
    assert sweep.compare(first).difference == pytest.approx(-1)
    assert sweep.compare({"x": 1}, first).difference == pytest.approx(1)


def test_a_comparison_is_welchs_and_reads_as_a_sentence():
    sweep = scored({"low": LOW, "high": HIGH, "poor": [0.1, 0.2]}, mode="max")
    comparison = sweep.compare({"x": "high"}, {"x": "low"})
    reference = stats.ttest_ind(HIGH, LOW, equal_var=False)
    assert comparison.difference == pytest.approx(0.0975)
    assert comparison.p == pytest.approx(reference.pvalue)
    assert comparison.interval == pytest.approx(reference.confidence_interval())
    assert str(comparison) == (
        "Mean score was 0.0975 higher with x=high than with x=low (0.9275 against 0.8300; 4 and 3 "
        "seeds; 95% CI of the difference 0.0357 to 0.1593; Welch's t-test, p = 0.015)."
    )


def test_a_side_that_was_picked_by_its_score_shares_the_error_rate():
    sweep = scored({"low": LOW, "high": HIGH, "poor": [0.1, 0.2], "bad": [0, 0.1]}, mode="max")
    reference = stats.ttest_ind(HIGH, LOW, equal_var=False)
    first, second, *_ = sweep.summary()
    for picked in (sweep.compare(), sweep.compare(first, second), sweep.compare(b={"x": "low"})):
        assert picked.p == pytest.approx(3 * reference.pvalue)
        assert picked.interval == pytest.approx(reference.confidence_interval(1 - 0.05 / 3))
    assert "allowing for the 3 pairs" in str(picked)


def test_two_seeds_against_ten_err_no_more_often_than_the_test_says():
    rng = random.Random(0)
    pairs = [(Sample.of(normal(1, 2)(rng)), Sample.of(normal(1, 10)(rng))) for _ in range(1000)]
    assert sum(TTest.welch(*pair).p < 0.05 for pair in pairs) <= 50


def test_a_paired_comparison_uses_the_seeds_that_both_rows_have():
    sweep = scored({"a": HIGH, "b": [0.90, 0.91, "failed", 0.92]}, mode="max")
    comparison = sweep.compare({"x": "a"}, {"x": "b"}, paired=True)
    reference = stats.ttest_rel([0.91, 0.93, 0.95], [0.90, 0.91, 0.92])
    assert (comparison.difference, comparison.p) == pytest.approx((0.02, reference.pvalue))
    assert comparison.interval == pytest.approx(reference.confidence_interval())
    assert "3 shared seeds" in str(comparison)
    with pytest.raises(ArgumentError, match="no seed in common"):
        scored({"a": [1.0, "failed"], "b": ["failed", 2.0]}).compare(paired=True)


def test_a_comparison_reads_a_metric_where_the_summary_does():
    def run(x, tests):
        history = [{"acc": acc, "test": test} for acc, test in zip((0.9, 0.8), tests, strict=True)]
        return trial({"x": x}, 0, 0.9, history=history, best_metrics=history[0])

    sweep = results(run("a", (5, 1)), run("b", (3, 2)), monitor="acc", mode="max")
    assert [sweep.compare(metric="test", at=at).difference for at in ("best", "last")] == [2, -1]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ([1.5, 2.5], "cannot tell from chance"),
        ([5.0, 6.0, "failed"], "2 and 2 of 3 seeds"),
        ([5.0, math.nan], "x=b has a seed without a finite score"),
        (["failed"], "x=b has no completed seed"),
        ([1.0, 2.0], "was the same with x=a as with x=b"),
        ([1.0, 2.000004], "was 0.0000020 lower"),
    ],
)
def test_the_sentence_claims_no_more_than_the_seeds_show(other, words):
    assert words in str(scored({"a": [1.0, 2.0], "b": other}).compare())


def test_seeds_without_spread_are_not_called_a_test():
    assert "no test" in str(scored({"a": [1.0, 1.0], "b": [2.0, 2.0]}).compare())


def test_rows_are_picked_by_some_of_their_parameters():
    sweep = results(
        *(
            trial({"net": net, "lr": lr}, 0, lr, metrics={"test": 10 * lr})
            for net, lr in [(dict, 1.0), (dict, 2.0), (list, 4.0)]
        )
    )
    assert sweep.compare({"net": list}, {"lr": 2}).difference == 2
    assert sweep.compare({"net": "list"}, metric="test").difference == 30
    assert sweep.compare(b=sweep.summary("test")[0]).difference == 1
    assert sweep.compare({"net": dict}, {"net": list}).difference == -3  # The best of the two.
    with pytest.raises(ArgumentError, match=r"No row has lr=3\. The rows are: net=dict lr=1\.0"):
        sweep.compare({"lr": 3})
    with pytest.raises(ArgumentError, match="b is a row"):
        sweep.compare(None, 1)
    with pytest.raises(ArgumentError, match="Choose one of: test"):
        sweep.compare(metric="tst")
    with pytest.raises(QdaqError, match="takes two rows"):
        sweep[:1].compare()
