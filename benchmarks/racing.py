"""What race and prune save, and how often they and the statistics err, by replaying tables.

CURVES is a folder with stepback.csv.gz, algoperf.csv.gz and rtdl.csv.gz. Each has a line per epoch,
with the columns task, optimizer, lr, weight_decay, lr_schedule, seed, epoch and val_acc. Without
it, only the simulations run. They have 20 rows and 10 seeds.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import math
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.replay import Curves, Played, grid_winner, play, score

CONFIGURATION = ("optimizer", "lr", "weight_decay", "lr_schedule")
ROWS = 20
SEEDS = 10
EPOCHS = 30


@dataclass(frozen=True)
class Measure:
    """A share, as the mean of a value for each sweep, with the bound that it should keep."""

    name: str
    values: Sequence[float]
    most: float | None = None
    least: float | None = None

    def cells(self) -> list[str]:
        share, sweeps = fmean(self.values), len(self.values)
        error = stdev(self.values) / math.sqrt(sweeps) if sweeps > 1 else math.nan
        target = ""
        if self.most is not None:
            target = f"≤ {self.most:.1%}{': missed' if share > self.most else ''}"
        elif self.least is not None:
            target = f"≥ {self.least:.1%}{': missed' if share < self.least else ''}"
        return [self.name, f"{share:.1%} ± {100 * error:.1f}", f"{sweeps:,}", target]


# Real tables.


def read_tasks(path: Path) -> list[Curves]:
    """Return a table for each task in the file."""
    if not path.is_file():
        raise SystemExit(f"{path} does not exist.")
    runs = defaultdict[tuple[str, ...], dict[int, float]](dict)
    keys = ("task", *CONFIGURATION, "seed")
    with gzip.open(path, "rt", encoding="utf-8-sig", newline="") as file:
        lines = csv.DictReader(file)
        lacking = {*keys, "epoch", "val_acc"}.difference(lines.fieldnames or ())
        if lacking:
            raise SystemExit(f"{path} has no column {min(lacking)}.")
        for line in lines:
            runs[tuple(line[key] for key in keys)][int(line["epoch"])] = float(line["val_acc"])
    tasks = defaultdict[str, dict[tuple[str, ...], list[list[float]]]](dict)
    for (task, *configuration, _), curve in runs.items():
        tasks[task].setdefault(tuple(configuration), []).append([curve[e] for e in sorted(curve)])
    return [list(rows.values()) for rows in tasks.values()]


def deviation(seeds: Sequence[Sequence[float]]) -> float:
    return stdev(map(max, seeds)) if len(seeds) > 1 else 0.0


def extended(table: Curves, draw: random.Random) -> Curves:
    """Return the table with its rows and seeds shuffled, and with ten seeds in each row.

    Those beyond its own are normal draws with the row's mean and deviation.
    """
    rows = []
    for seeds in draw.sample(table, len(table)):
        mean, spread = score(seeds), deviation(seeds)
        drawn = [[draw.gauss(mean, spread)] for _ in range(SEEDS - len(seeds))]
        rows.append([*draw.sample(seeds, len(seeds)), *drawn][:SEEDS])
    return rows


def leaders_deviation(table: Curves) -> float:
    """Return the deviation between seeds, pooled over the best three rows."""
    leaders = sorted(table, key=score)[-3:]
    return math.sqrt(fmean(deviation(seeds) ** 2 for seeds in leaders))


def finds_winner(tables: Sequence[Curves], played: Sequence[Played]) -> list[bool]:
    return [p.winner == grid_winner(t) for t, p in zip(tables, played, strict=True)]


def compute(played: Iterable[Played]) -> list[float]:
    return [each.compute for each in played]


def on_real_tables(folder: Path, repeats: int, draw: random.Random) -> Iterator[Measure]:
    stepback, algoperf, rtdl = (
        read_tasks(folder / f"{name}.csv.gz") for name in ("stepback", "algoperf", "rtdl")
    )
    for name, tasks, cap, least in (
        ("stepback", stepback, 0.1, 0.9),
        ("AlgoPerf", algoperf, 0.15, 0.88),
    ):
        tables = [extended(task, draw) for task in tasks for _ in range(repeats)]
        played = [play(t, race=True, prune=True, max_trials=cap * len(t) * SEEDS) for t in tables]
        found = finds_winner(tables, played)
        yield Measure(f"{name}: the grid's winner within {cap} of its compute", found, least=least)
        played = [play(table, race=True, prune=True) for table in tables]
        found = finds_winner(tables, played)
        yield Measure("... with `race` and `prune`, no cap", found, least=0.9)
        yield Measure("... the compute that this takes", compute(played))

    tables = [extended(task, draw) for task in rtdl for _ in range(repeats)]
    played = [play(table, race=True, margin=leaders_deviation(table)) for table in tables]
    yield Measure("RTDL: compute with a margin of one deviation", compute(played), most=0.27)
    yield Measure("... the grid's winner", finds_winner(tables, played), least=0.98)

    tied = [fmean(row.tied for row in play(task).results.summary()[1:]) for task in stepback]
    yield Measure("Rows tied on stepback at three seeds", tied, most=0.2)
    missed = []
    for task in stepback:
        truth = [(score(seeds), deviation(seeds)) for seeds in task]
        for _ in range(repeats * 2):
            table = [[[draw.gauss(*row)] for _ in range(3)] for row in truth]
            missed.append(not _is_tied(play(table), grid_winner(task)))
    yield Measure("... the best is neither first nor tied", missed, most=0.05)


def _is_tied(played: Played, index: int) -> bool:
    return any(row.tied for row in played.results.summary() if row.params["row"] == index)


# Simulations.


def scores(
    draw: random.Random, means: Sequence[float], noises: Sequence[float] = (), seeds: int = SEEDS
) -> Curves:
    """Return a table of scores around ``means``. Their noise is by default 1."""
    rows = zip(means, noises or [1] * len(means), strict=True)
    return [[[draw.gauss(mean, noise)] for _ in range(seeds)] for mean, noise in rows]


def diverging(table: Curves, draw: random.Random) -> Curves:
    """Return the table with one run in twenty far below all others."""
    return [[[-50.0] if draw.random() < 0.05 else run for run in seeds] for seeds in table]


def crossing_curves(draw: random.Random, epochs: int = EPOCHS) -> Curves:
    """Return curves of which those that end higher rise more slowly."""

    def curve(quality: float, share: float) -> float:
        return (0.8 + 0.1 * quality) * (1 - math.exp(-share * 30 * 0.2**quality))

    return _curves(draw, curve, epochs)


def warm_up_curves(draw: random.Random, epochs: int = EPOCHS) -> Curves:
    """Return curves under warm-up and decay. Higher rates end higher, but trail until then."""

    def curve(quality: float, share: float) -> float:
        rate = min(share / 0.2, (1 + math.cos(math.pi * (share - 0.2) / 0.8)) / 2)
        return (0.8 + 0.1 * quality) * (1 - math.exp(-10 * share)) - 0.3 * quality * rate

    return _curves(draw, curve, epochs)


def _curves(draw: random.Random, curve: Callable[[float, float], float], epochs: int) -> Curves:
    table = []
    for _ in range(ROWS):
        quality = draw.random()
        shape = [curve(quality, epoch / epochs) for epoch in range(1, epochs + 1)]
        shifts = [draw.gauss(0, 0.003) for _ in range(SEEDS)]
        table.append([[draw.gauss(value + shift, 0.002) for value in shape] for shift in shifts])
    return table


def pruning(sweeps: int, draw: random.Random) -> Iterator[Measure]:
    for name, simulate, most in (
        ("crossing curves", crossing_curves, 0.05),
        ("warm-up and decay", warm_up_curves, 0.15),
    ):
        tables = (simulate(draw) for _ in range(max(sweeps // 4, 1)))
        lost = [grid_winner(t) in play(t, race=True, prune=True).pruned for t in tables]
        yield Measure(f"The winner is pruned, with {name}", lost, most=most)


def racing(sweeps: int, draw: random.Random) -> Iterator[Measure]:
    def means(spread: float) -> list[float]:
        return sorted((draw.gauss(0, spread) for _ in range(ROWS)), reverse=True)

    noises = [3] + [1] * (ROWS - 1)
    played = (play(scores(draw, means(1), noises), race=True) for _ in range(sweeps))
    dropped = [0 in each.dropped for each in played]
    yield Measure("A best that is three times noisier is dropped", dropped, most=0.025)

    played = (play(scores(draw, means(3)), race=True) for _ in range(max(sweeps // 4, 1)))
    yield Measure("Compute when the means spread by three deviations", compute(played), most=0.42)

    tables = (diverging(scores(draw, means(1)), draw) for _ in range(max(sweeps // 4, 1)))
    dropped = [0 in play(table, race=True).dropped for table in tables]
    yield Measure("The best is dropped when 5% of all runs diverge", dropped, most=0.05)

    # With a margin of 0, the race ends at the first look that finds either row behind.
    tables = (scores(draw, [0, 0], seeds=30) for _ in range(2 * sweeps))
    decided = [play(t, race=True, margin=0).results.verdict.state == "decided" for t in tables]
    name = 'Two equal rows are "decided", with a look after each of 30 seeds'
    yield Measure(name, decided, most=0.025)

    wrong = []
    for _ in range(max(sweeps // 4, 1)):
        truth = means(1)
        each = play(scores(draw, truth, seeds=30), seeds="auto")
        verdict = each.results.verdict
        shortfall = truth[0] - truth[each.winner]
        wrong.append(verdict.state != "open" and shortfall > (verdict.margin or 0))
    yield Measure('"Within margin" is false, under `seeds="auto"`', wrong, most=0.05)


def comparing(sweeps: int, draw: random.Random) -> Iterator[Measure]:
    identical = [0.0] * ROWS
    found, missed = [], []
    for _ in range(sweeps):
        played = play(scores(draw, identical, seeds=5), baseline={"row": 0})
        found.append(played.results.compare().p < 0.05)
        missed.append(not played.results.baseline.tied)  # type: ignore[union-attr]
    yield Measure("`compare()` gives p < 0.05 among identical rows", found, most=0.055)
    yield Measure("... a given one of them is not tied", missed, most=0.05)
    tables = (scores(draw, identical) for _ in range(max(sweeps // 2, 1)))
    raced = (play(table, race=True, margin=1, baseline={"row": 0}) for table in tables)
    found = [each.results.compare().p < 0.05 for each in raced]
    yield Measure("... p < 0.05 after a race", found, most=0.055)


def beside_optuna(sweeps: int, draw: random.Random) -> Iterator[Measure]:
    """Race close rows. Optuna's pruners see the mean so far, or each score, after every seed."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)

    def ours(table: Curves) -> tuple[float, Collection[int]]:
        played = play(table, race=True)
        return played.compute, played.dropped

    def pruned_by(pruner: optuna.pruners.BasePruner, table: Curves) -> tuple[float, set[int]]:
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.RandomSampler(), pruner=pruner
        )
        sees_means = isinstance(pruner, optuna.pruners.MedianPruner)
        trials, dropped = 0, set()
        for row, seeds in enumerate(table):
            trial = study.ask()
            for seed in range(SEEDS):
                trials += 1
                trial.report(score(seeds[: seed + 1]) if sees_means else max(seeds[seed]), seed)
                if seed < SEEDS - 1 and trial.should_prune():
                    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                    dropped.add(row)
                    break
            else:
                study.tell(trial, score(seeds))
        return trials / (ROWS * SEEDS), dropped

    truths = [[draw.gauss(0, 0.5) for _ in range(ROWS)] for _ in range(max(sweeps // 10, 1))]
    tables = [scores(draw, means) for means in truths]
    bests = [means.index(max(means)) for means in truths]
    players: dict[str, Callable[[Curves], tuple[float, Collection[int]]]] = {
        "`race`": ours,
        "Optuna's median pruner": partial(pruned_by, optuna.pruners.MedianPruner()),
        "Optuna's Wilcoxon pruner": partial(pruned_by, optuna.pruners.WilcoxonPruner()),
    }
    for name, player in players.items():
        costs, drops = zip(*map(player, tables), strict=True)
        lost = [best in dropped for best, dropped in zip(bests, drops, strict=True)]
        yield Measure(f"Means spread by half a deviation: {name} drops the best", lost)
        yield Measure("... its compute", costs)


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    groups = {"pruning": pruning, "racing": racing, "comparing": comparing, "optuna": beside_optuna}
    parser = argparse.ArgumentParser("python -m benchmarks.racing", description=__doc__)
    parser.add_argument("curves", nargs="?", type=Path, metavar="CURVES")
    parser.add_argument("--sweeps", type=int, default=600, help="the size of a simulation")
    parser.add_argument("--repeats", type=int, default=25, help="the sweeps of each real task")
    parser.add_argument("--only", choices=["real", *groups], help="one group of measures")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if min(arguments.sweeps, arguments.repeats) < 1:
        parser.error("--sweeps and --repeats must be at least 1")
    if arguments.only == "real" and not arguments.curves:
        parser.error("--only real needs CURVES")

    parts = {name: partial(simulate, arguments.sweeps) for name, simulate in groups.items()}
    if arguments.curves:
        parts = {"real": partial(on_real_tables, arguments.curves, arguments.repeats), **parts}
    print_row(["Measure", "Ours ± standard error", "Sweeps", "Target"])
    print_row(["---"] * 4)
    for name, measure_all in parts.items():
        if arguments.only in (None, name):
            for measure in measure_all(random.Random(arguments.seed)):
                print_row(measure.cells())


if __name__ == "__main__":
    main()
