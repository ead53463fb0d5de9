import os
import shutil
from pathlib import Path

import pytest

from lightning_qdaq import load_results
from lightning_qdaq.analysis.loading import results_of
from lightning_qdaq.cli.main import main
from lightning_qdaq.store.events import Outcome, Report
from lightning_qdaq.store.folder import read_state
from lightning_qdaq.sweep import cleaning
from tests.processes import Call, wait_until
from tests.sweep.fakes import FAILED, FakeRunner, simulate
from tests.sweeping import TERMINAL, hold, sweep

GRID = {"n": [3, 0, 1, 2, -1]}


def saves(trial):
    folder = trial.dir / "checkpoints"
    folder.mkdir(exist_ok=True)
    (folder / "last.ckpt").write_bytes(b"x" * 2**20)
    os.link(folder / "last.ckpt", folder / "best.ckpt")
    Path("outside.ckpt").touch()
    (folder / "link.ckpt").symlink_to(Path("outside.ckpt").absolute())
    (trial.dir / "elsewhere").symlink_to(Path.cwd())
    assert trial.params["n"] >= 0
    return trial.params["n"]


def with_checkpoints():
    return sorted(trial.params["n"] for trial in load_results("out") if trial.checkpoint)


def test_keep_spares_the_best_the_baseline_and_what_may_resume():
    sweep(saves, GRID, keep=1, baseline={"n": 2}, on_failure="continue")
    assert with_checkpoints() == [-1, 0, 2]
    assert "Deleted 6 checkpoints, which frees 2" in TERMINAL.read_text()
    assert Path("outside.ckpt").exists()


def test_clean_applies_keep_to_a_folder_and_a_dry_run_deletes_nothing(capsys):
    sweep(saves, GRID, on_failure="continue")
    assert main(["clean", "out", "--keep", "2", "--dry-run"]) == 0
    assert "Would delete 6 checkpoints" in capsys.readouterr().out
    assert with_checkpoints() == [-1, 0, 1, 2, 3]
    moved = load_results("out")[0].dir
    moved.rename("moved")
    moved.symlink_to(Path("moved").absolute())
    assert main(["clean", "out", "--keep", "2"]) == 0
    assert with_checkpoints() == [-1, 0, 1, 3]


def test_checkpoints_go_during_the_sweep_but_not_those_of_a_row_that_may_yet_win():
    def fn(trial):
        if (trial.params["n"], trial.seed) == (2, 1):
            hold("last")
        return saves(trial) - 10 * trial.seed * (trial.params["n"] == 2)

    def eagerly():
        from lightning_qdaq import run_sweep

        cleaning._LEAST_SECONDS, cleaning._LOOK_SHARE = 0, 1
        options = {"devices": ["cpu"], "out": "out", "keep": 1, "mode": "min"}
        return run_sweep(fn, {"n": [0, 1, 2]}, seeds=[0, 1], **options)

    call = Call(eagerly, output=TERMINAL)
    wait_until(lambda: Path("last.pid").exists() and with_checkpoints() == [0, 0, 2])
    Path("go").touch()
    call.result()
    assert with_checkpoints() == [2, 2]


def test_an_unfinished_race_keeps_every_checkpoint_as_any_row_may_win(capsys):
    def fn(trial):
        if (trial.params["n"], trial.seed) == (0, 1):
            assert main(["stop", str(trial.dir.parents[1])]) == 0
        return saves(trial) - 10 * trial.seed * trial.params["n"]

    options = {"seeds": [0, 1], "race": True, "keep": 1, "devices": ["cpu"]}
    sweep(fn, {"n": [0, 1, 2]}, **options)
    assert main(["clean", "out", "--keep", "1"]) == 0
    assert "The race has not ended" in capsys.readouterr().out
    assert with_checkpoints() == [0, 0, 1, 2]
    sweep(fn, {"n": [0, 1, 2]}, **options)
    assert with_checkpoints() == [2, 2]


def simulated(grid, *, fails=(), **options):
    """A sweep whose trials report ``n`` and its negative, and each leave one checkpoint."""

    def script(attempt):
        n = attempt.params["n"]
        yield Report(0, {"loss": n + attempt.seed / 10, "gain": -n})
        return FAILED if (n, attempt.seed) in fails else Outcome("completed")

    known = {trial.id for trial in load_results("out")} if os.path.exists("out") else set()
    options = {"monitor": "loss", "on_failure": "continue", **options}
    for trial in simulate(FakeRunner(script), grid, **options):
        if trial.id not in known:
            (trial.dir / "checkpoints").mkdir(exist_ok=True)
            (trial.dir / "checkpoints/last.ckpt").touch()


def clean(*arguments):
    assert main(["clean", "out", "--keep", "1", *arguments]) == 0
    return with_checkpoints()


def test_a_row_that_waits_for_a_retry_is_spared_until_the_sweep_is_over():
    simulated({"n": [0, 1]}, seeds=[0, 1], fails=[(1, 1)])
    state = read_state(Path("out").resolve())
    assert not cleaning.choose(state, 1, is_over=False).checkpoints
    assert len(cleaning.choose(state, 1, is_over=True).checkpoints) == 1
    assert clean() == [0, 0, 1, 1]  # No end is recorded, as after a killed launcher.


def test_a_row_that_has_lost_a_seed_and_is_ahead_on_the_others_may_yet_win():
    simulated({"n": [0, 1, 2]}, seeds=[0, 1], fails=[(0, 1)])
    cleaning.delete(cleaning.choose(read_state(Path("out").resolve()), 1, is_over=True).checkpoints)
    assert with_checkpoints() == [0, 0, 1, 1]


def test_nothing_is_deleted_if_the_winner_under_a_new_monitor_has_no_checkpoint(capsys):
    simulated({"n": [0, 1, 2]})
    assert clean() == [0]
    simulated({"n": [0, 1, 2]}, monitor="gain")
    assert clean() == [0]
    assert "because n=2 should keep its own, but has none" in capsys.readouterr().out


def test_another_sweep_in_the_folder_keeps_its_checkpoints_until_one_covers_both(capsys):
    simulated({"n": [5, 6]})
    simulated({"n": [0, 1, 5]})
    assert clean() == [0, 5, 6]
    assert "An earlier sweep in this folder has 2 configurations" in capsys.readouterr().out
    simulated({"n": [0, 1, 5, 6]})
    assert clean() == [0]


def test_a_call_with_fewer_seeds_spares_its_own_winner_and_the_folders():
    def script(attempt):
        yield
        return Outcome(
            "completed", attempt.params["n"] - 10 * attempt.seed * (attempt.params["n"] == 1)
        )

    results = simulate(FakeRunner(script), {"n": [0, 1, 2]}, seeds=[0, 1])
    for trial in results:
        (trial.dir / "model.ckpt").touch()
    state = read_state(Path("out").resolve())
    first_seeds = results_of(state, {t.id: None for t in results if t.seed == 0}, state.root)
    chosen = cleaning.choose(state, 1, is_over=True, returned=first_seeds).checkpoints
    assert [path.parent for path in chosen] == [t.dir for t in results if t.name == "n=2 seed=0"]


def test_each_group_keeps_its_best():
    simulated({"n": [0, 1], "data": ["a", "b"]})
    assert clean("--by", "data") == [0, 0]


@pytest.mark.parametrize("inner", ["large", "large.ckpt/0"])
def test_a_winner_inside_a_losers_folder_and_the_file_that_it_links_to_stay(inner):
    simulated({"n": [0, 1]})
    winner, loser = (trial.dir for trial in load_results("out"))
    shutil.move(winner, loser / inner)
    journal, root = Path("out/journal.jsonl"), Path("out").resolve()
    before, after = (str(path.relative_to(root)) for path in (winner, loser / inner))
    journal.write_text(journal.read_text().replace(before, after))
    (loser / "pretrained.ckpt").touch()
    (loser / inner / "start.ckpt").symlink_to(loser / "pretrained.ckpt")
    assert clean() == [0]
    assert (loser / inner / "start.ckpt").exists()


def test_clean_deletes_nothing_while_the_line_that_says_how_to_rank_is_damaged(capsys):
    sweep(saves, {"n": [0, 1]}, mode="max")
    journal = Path("out/journal.jsonl")
    journal.write_text(journal.read_text().replace('{"event":"call"', "?"))
    assert main(["clean", "out", "--keep", "1"]) == 2
    assert "nothing is deleted" in capsys.readouterr().err
    sweep(saves, {"n": [0, 1]}, mode="max")
    assert main(["clean", "out", "--keep", "1"]) == 0
    assert with_checkpoints() == [1]


def test_what_stays_on_the_disk_is_not_counted_as_freed(monkeypatch):
    paths = [Path(name) for name in ("linked", "refused", "plain")]
    for size, path in enumerate(paths, 1):
        path.write_bytes(b"x" * 10**size)
    os.link("linked", "elsewhere")
    unlink = Path.unlink
    monkeypatch.setattr(Path, "unlink", lambda p: os.rmdir(p) if p == paths[1] else unlink(p))
    errors = ["Cannot delete refused: Not a directory."]
    assert cleaning.delete(paths) == cleaning.Deletion(2, 1000, errors)
