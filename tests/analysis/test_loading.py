import pickle
import shutil
from dataclasses import make_dataclass

import pytest

from lightning_qdaq import ArgumentError, QdaqError, load_results
from lightning_qdaq.store import events
from tests.analysis.markup import Page
from tests.analysis.samples import Folder, config, order


@pytest.fixture
def raced():
    folder = Folder("raced", baselines=[config({"x": "base"})])
    folder.seeds("base", 0.6, 0.62, 0.64).seeds("won", 0.8, 0.82, 0.84).seeds("next", 0.7, 0.8, 0.9)
    folder.seeds("poor", 0.1, 0.2).run({"x": "poor"}, 2, status="pending").drop("poor")
    folder.seeds("slow", 0.05, status="pruned").drop("slow")
    # On new seeds the baseline turns out better.
    folder.seeds("base", 0.9, 0.92, first=100, confirms=True)
    return folder.seeds("won", 0.7, 0.72, first=100, confirms=True)


def test_the_ranking_says_why_rows_left_and_which_is_the_baseline(raced):
    results = load_results(raced.path)
    assert order(results.summary()) == ["won", "next", "base", "poor", "slow"]
    assert [line.split("  ")[-1] for line in str(results.summary()).splitlines()[5:8]] == [
        "baseline",
        "dropped: clearly behind",
        "pruned: clearly behind",
    ]
    assert (len(results), results.baseline.params, results.warnings) == (12, {"x": "base"}, [])
    assert results.compare().difference == pytest.approx(0.2)


def test_the_confirmation_ranks_nothing_and_is_the_sweeps_winner_minus_its_baseline(raced):
    results = pickle.loads(pickle.dumps(load_results(raced.path)))
    assert {trial.seed for trial in results.confirmation} == {100, 101}
    assert (results.best_params, results.summary()[0].n) == ({"x": "won"}, 3)
    comparison = results.confirmation.compare()
    assert comparison.difference == pytest.approx(-0.2)
    assert results.confirmation.compare(results.summary()[0]).difference == comparison.difference
    assert f"On new seeds: {comparison}" in str(results.summary())
    assert len(results.to_dict()["confirmation"]["trials"]) == 4


def test_a_confirmation_that_lost_a_trial_or_its_winner_is_doubted(raced):
    raced.seeds("won", 0.0, first=102, confirms=True, status="failed").seeds("new", 0.9, 1.0, 0.95)
    lost, outdated = load_results(raced.path).warnings
    assert "The confirmation lacks 1 trial (x=won seed=102)" in lost
    assert "x=new, is not the one that was confirmed" in outdated


def test_a_winner_that_was_confirmed_alone_is_shown_with_its_new_mean():
    folder = Folder("a").seeds(1, 0.9, 0.8).seeds(2, 0.1, 0.2)
    results = load_results(folder.seeds(1, 0.6, 0.8, first=9, confirms=True).path)
    assert "On new seeds: Mean acc was 0.7000 ± 0.1414 with x=1 (2 seeds)." in str(
        results.summary()
    )
    with pytest.raises(QdaqError, match="a baseline that did not win"):
        results.confirmation.compare()


def test_a_baseline_that_wins_is_compared_with_the_runner_up():
    folder = Folder("a", baselines=[config({"x": 1})]).seeds(1, 0.9).seeds(2, 0.1).seeds(3, 0.5)
    results = load_results(folder.path)
    assert results.compare().b.params == {"x": 3}
    with pytest.raises(QdaqError, match="pass confirm and baseline"):
        results.confirmation.compare()


def test_the_page_shows_the_intervals_the_race_and_the_confirmation(raced):
    results = load_results(raced.path)
    page = Page(results.save_html("report.html").read_text(encoding="utf-8"))
    assert {"95% interval", "The race", str(results.confirmation.compare())} <= set(page.text)
    assert [len(page.marks(kind)) for kind in ("range", "cell", "cross")] == [4 + 2, 12, 1]


def test_a_folder_keeps_the_doubts_of_the_calls_that_made_its_results():
    folder = Folder("a", warnings=["First."]).seeds(1, 0.5).call(warnings=["Ran nothing."])
    folder.call(warnings=["Last."]).seeds(2, 0.6, facts=[events.Doubt("Mine.")])
    with (folder.path / "journal.jsonl").open("a") as journal:
        journal.write("{torn\n")
    with pytest.warns(UserWarning, match="damaged"):
        damage, *rest = load_results(folder.path).warnings
    assert "damaged" in damage
    assert rest == ["First.", "Last.", "1 trial (x=2 seed=0): Mine."]


def test_over_tells_apart_classes_that_load_under_one_name():
    folder = Folder("a", over=["fold"])
    for module in "ab":
        net = make_dataclass("Net", [])
        net.__module__ = module
        folder.run({"net": net, "fold": 0}, 0, 0.2).run({"net": net, "fold": 1}, 0, 0.4)
    assert [row.mean for row in load_results(folder.path).summary()] == pytest.approx([0.3, 0.3])


def test_merged_folders_pool_their_seeds_and_count_a_trial_once():
    a = Folder("a").seeds(1, 0.1, 0.2).seeds(1, 0.0, first=2, status="failed")
    b = Folder("b").seeds(1, 0.9, 0.3, first=1)
    results = load_results(a.path, b.path, "a")
    assert [trial.score for trial in results] == [0.1, 0.2, 0.3]
    assert (len(results.summary()), results.warnings, results.time_report().calls) == (1, [], 2)


def test_rows_of_different_code_stay_apart():
    old, new = Folder("old").seeds(1, 0.1, 0.2), Folder("new", code="2").seeds(1, 0.8, 0.9)
    results = load_results(old.path, new.path)
    assert [(row.code, row.n) for row in results.summary()] == [("new", 2), ("old", 2)]
    assert str(results.summary()).splitlines()[1].split()[:3] == ["#", "x", "code"]
    assert "in new ran other code than those in old (train.py)" in results.warnings[0]
    assert "higher with x=1 in new than with x=1 in old" in str(results.compare())


def test_a_stale_trial_joins_the_folder_that_has_its_code():
    folder = Folder("new").seeds(1, 0.1, 0.2)
    shutil.copytree("new", "old")
    folder.call(code="2").seeds(2, 0.8, 0.9)
    rows = load_results("new", "old").summary()
    assert [(row.code, row.n, row.mixed) for row in rows] == [("new", 2, False), ("old", 2, False)]


def test_a_drop_ends_when_another_folder_has_the_missing_seeds(raced):
    def poor(*seeds):
        folder = Folder(str(seeds)).seeds("poor", *seeds)
        return load_results(raced.path, folder.path).summary()[3]

    assert poor(0.1).dropped
    assert not poor(0.1, 0.2, 0.3).dropped


def test_another_monitor_ranks_from_the_histories():
    folder = Folder("a")
    folder.run({"x": "a"}, 0, {"acc": 0.9, "loss": 0.5}, {"acc": 0.8, "loss": 0.4})
    folder.run({"x": "b"}, 0, {"acc": 0.7, "loss": 0.1}, {"acc": 0.6, "loss": 0.9})
    summary = load_results("a", monitor="loss", mode="min").summary()
    assert (order(summary), summary.metric, summary[0].mean) == (["b", "a"], "loss", 0.1)
    assert order(load_results("a", monitor="acc").summary()) == ["a", "b"]
    assert load_results("a", mode="min").best.score == 0.6
    with pytest.raises(ArgumentError, match="needs mode"):
        load_results("a", monitor="loss")
    with pytest.raises(ArgumentError, match="Choose one of: acc, loss"):
        load_results("a", monitor="los", mode="min")
    with pytest.raises(ArgumentError, match=r"differently: .*highest acc; .*b by the lowest loss"):
        load_results("a", Folder("b", monitor="loss", mode="min").path)


def test_what_was_decided_by_the_old_monitor_is_doubted(raced):
    (raced.path / "best.ckpt").touch()
    raced.seeds("kept", 0.5, 0.6, 0.7, facts=[events.BestSaved("best.ckpt")])
    text = " ".join(load_results(raced.path, mode="min").warnings)
    assert "checkpoints in raced were kept for the highest acc" in text
    assert "dropped or pruned for the highest acc" in text
