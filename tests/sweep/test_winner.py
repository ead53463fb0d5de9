"""Whatever befalls a sweep of clearly separated rows, every way to ask names the one winner."""

import random
import shutil
import signal
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from hypothesis import Phase, given, settings, strategies as st

from lightning_qdaq import load_results
from lightning_qdaq.cli.main import main
from lightning_qdaq.store.events import Finished, Outcome, Report
from lightning_qdaq.store.folder import SweepFolder
from tests.sweep.fakes import FAILED, FakeRunner, simulate

NOISE = 0.01  # Between the seeds of a row. Rows are 1 apart.


@dataclass
class Case:
    """``losses`` says what ends a trial, by its row and seed. A higher row is a better one."""

    rows: list[int]
    seeds: int
    mode: str
    losses: dict[tuple[int, int], str]
    baseline: int | None
    slots: int
    interruptions: list[int]
    salt: int

    def script(self, attempt):
        row, seed = attempt.params["x"], attempt.seed
        chance = random.Random(f"{self.salt} {row} {seed}")
        yield from [None] * chance.randrange(3)
        sign, score = (1 if self.mode == "max" else -1), row + chance.gauss(0, NOISE)
        # A trial that is lost may have looked like the winner until then.
        is_lost = (row, seed) in self.losses
        yield Report(0, {"y": sign * (99 if is_lost else score - 0.5)})
        if is_lost:
            status = self.losses[row, seed]
            return FAILED if status == "failed" else Outcome(status)
        yield Report(1, {"y": sign * score})
        return Outcome("completed")

    def run(self, **options):
        shutil.rmtree("out", ignore_errors=True)
        options |= {"seeds": range(self.seeds), "monitor": "y", "mode": self.mode}
        options["baseline"] = None if self.baseline is None else {"x": self.baseline}
        for tick in [*self.interruptions, None]:
            runner = FakeRunner(self.script, ["cpu"] * self.slots)
            runner.on_tick = lambda runner=runner, tick=tick: interrupt_at(runner, tick)
            results = simulate(runner, {"x": self.rows}, on_failure="continue", **options)
        with closing(SweepFolder(Path("out"))) as folder:
            folder.record([Finished(0.0, 0)])
        return results


def interrupt_at(runner, tick):
    if runner.now == tick:
        runner.scheduler.interrupts.received.append(signal.SIGINT)


@st.composite
def cases(draw):
    rows = draw(st.permutations(range(draw(st.integers(2, 5)))))
    seeds = draw(st.integers(5, 8))
    # Each row keeps most of its seeds.
    lost = st.dictionaries(
        st.integers(0, seeds - 1),
        st.sampled_from(["failed", "timeout", "cancelled"]),
        max_size=(seeds - 1) // 2,
    )
    return Case(
        rows=list(rows),
        seeds=seeds,
        mode=draw(st.sampled_from(["min", "max"])),
        losses={(row, seed): how for row in rows for seed, how in draw(lost).items()},
        baseline=draw(st.none() | st.sampled_from(rows)),
        slots=draw(st.integers(1, 4)),
        interruptions=draw(st.lists(st.integers(1, 30), max_size=2)),
        salt=draw(st.integers(0, 999)),
    )


def rows_that_keep_spares(results):
    for trial in results:
        if trial.status == "completed":
            (trial.dir / "checkpoints").mkdir(exist_ok=True)
            (trial.dir / "checkpoints/last.ckpt").touch()
    assert main(["clean", "out", "--keep", "1"]) == 0
    return {trial.params["x"] for trial in results if any(Path(trial.dir).rglob("*.ckpt"))}


@settings(max_examples=30, phases=[Phase.generate])
@given(cases())
def test_the_race_the_grid_and_the_folder_name_one_winner_and_keep_spares_it(case):
    winner = max(case.rows)
    wanted = {winner, case.baseline} - {None}
    for options in ({}, {"race": True, "confirm": 1}):
        results = case.run(**options)
        assert results.best_params == load_results("out").best_params == {"x": winner}
        spared = rows_that_keep_spares(results)
        assert spared >= wanted
        # A row that has lost a seed may be retried, so its rivals keep their checkpoints too.
        assert spared == wanted or case.losses
    assert {trial.params["x"] for trial in results.confirmation} == wanted


def test_a_lucky_survivor_does_not_win():
    losses = {(1, seed): "failed" for seed in range(1, 5)}
    case = Case([0, 1], 5, "max", losses, None, 2, [], 0)
    assert case.run().best_params == case.run(race=True).best_params == {"x": 0}
