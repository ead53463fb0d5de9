"""The benchmark's replay of a table is a sweep of it."""

import random

from benchmarks import racing, replay
from tests.sweep.strategies.tables import Sweep


def test_a_replay_decides_as_a_sweep_does():
    table = [seeds[:3] for seeds in racing.crossing_curves(random.Random(0), epochs=12)[:10]]
    table += [[[0.01 * row] * 12] * 3 for row in range(30)]
    choices = {"race": True, "prune": True}
    played = replay.play(table, **choices)
    options = {"seeds": range(3), "monitor": "loss", "mode": "max", **choices}
    sweep = Sweep(lambda x, seed: table[x][seed], {"x": range(len(table))}, **options)
    assert played.pruned
    assert played.dropped == sweep.dropped.keys()
    assert played.winner == sweep.results.best_params["x"]
    assert played.results.verdict.regret == sweep.results.verdict.regret
    epochs = sum(len(trial.history) for trial in sweep.results)
    assert round(played.compute * 40 * 3 * 12) == epochs
