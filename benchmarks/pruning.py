"""What pruning saves on the real CIFAR-10 in ``CIFAR_ROOT``, beside the full grid."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import optuna
from optuna.distributions import CategoricalDistribution

from benchmarks.measure import Figure
from lightning_qdaq import CIFARDataModule, Trial, run_sweep
from lightning_qdaq.cli.demo_training import SmallNet
from lightning_qdaq.integrations.optuna import OptunaSearch

GRID: dict[str, list[float]] = {"lr": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1], "batch": [64, 512]}
EPOCHS = 6


def train(trial: Trial, root: Path) -> None:
    data = CIFARDataModule(root, batch_size=trial.params["batch"], recipe="none", download=False)
    trial.trainer(max_epochs=EPOCHS).fit(SmallNet(trial.params["lr"]), data)


def run() -> list[Figure]:
    if "CIFAR_ROOT" not in os.environ:
        raise SystemExit("The pruning benchmark needs real data: set CIFAR_ROOT to its folder.")
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.GridSampler(GRID, seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    space = {name: CategoricalDistribution(values) for name, values in GRID.items()}
    fn = partial(train, root=Path(os.environ["CIFAR_ROOT"]))
    # Two slots on any machine: with more, more trials would start before the pruner knows anything.
    sweep = partial(run_sweep, fn, devices=["cpu"] * 2, threads=1, monitor="val_acc", mode="max")
    with TemporaryDirectory() as folder:
        full = sweep(GRID, out=Path(folder, "full"))
        pruned = sweep(search=OptunaSearch(space, len(full), study), out=Path(folder, "pruned"))
    epochs = [sum(len(trial.history) for trial in results) for results in (pruned, full)]
    best = [100 * results.summary()[0].mean for results in (pruned, full)]
    return [
        Figure("Training with a median pruner", "epochs", epochs[0], "the full grid", epochs[1]),
        Figure("Best validation accuracy", "%", best[0], "the full grid", best[1]),
    ]
