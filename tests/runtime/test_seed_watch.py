"""Which ways of seeding make two seeds one run. Each trial here is a call in this process."""

import random

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_qdaq import ScoreError, run_sweep
from tests.sweeping import Net, points

QUIET = {"logger": False, "enable_model_summary": False, "enable_checkpointing": False}


def rounding():
    return random.SystemRandom().uniform(0, 1e-6)


def luck(generator=None):
    return 1 + torch.rand((), generator=generator).item()


def fit(trial, model, generator=None):
    data = DataLoader(points(), 4, shuffle=True, generator=generator)
    trial.trainer(max_epochs=1, limit_val_batches=0, **QUIET).fit(model, data)
    return model.layers[1].weight.sum().item()


def leftover(trial):
    torch.manual_seed(42)
    return luck() + random.SystemRandom().random()  # Rounding errors that training has blown up.


def leftover_for_everything(trial):
    lightning.seed_everything(42, verbose=False)
    return luck() + random.SystemRandom().random()


def leftover_beside_a_named_run(trial):
    torch.manual_seed(42)
    (trial.dir / f"seed-{trial.seed}").touch()
    return luck() + rounding()


def leftover_in_numpy(trial):
    np.random.seed(0)
    return np.random.rand() + rounding()


def leftover_with_a_trainer(trial):
    lightning.seed_everything(42, verbose=False)
    return fit(trial, Net()) + trial.seed


def fixed_split(trial):
    torch.manual_seed(0)
    torch.randperm(10)
    torch.manual_seed(trial.seed)
    luck()
    return 0.5


def fixed_split_in_numpy(trial):
    np.random.seed(0)
    np.random.permutation(10)
    luck()
    return 0.5


def fixed_evaluation(trial):
    trained = luck()
    torch.manual_seed(0)
    return trained + luck()


def shared_weights(trial):
    torch.manual_seed(0)
    return luck() + luck(torch.Generator().manual_seed(trial.seed))


def shared_weights_with_a_trainer(trial):
    torch.manual_seed(0)
    return fit(trial, Net(), torch.Generator().manual_seed(trial.seed))


def fixed_pretraining(trial):
    torch.manual_seed(0)
    fit(trial, model := Net())
    torch.manual_seed(trial.seed)
    return fit(trial, model)


def fixed_probe(trial):
    trained = fit(trial, Net())
    torch.manual_seed(0)
    return trained + fit(trial, Net())


def derived_seed(trial):
    lightning.seed_everything(1000 + trial.seed, verbose=False)
    return fit(trial, Net())


def nothing_random(trial):
    return 0.5


def run(fn):
    # A leftover 42 must be found although it is one of the seeds.
    return run_sweep(fn, seeds=[41, 42], backend="inline", devices=["cpu"], progress=False)


@pytest.mark.parametrize(
    "fn",
    [
        leftover,
        leftover_for_everything,
        leftover_beside_a_named_run,
        leftover_in_numpy,
        leftover_with_a_trainer,
    ],
)
def test_a_leftover_seed_stops_the_sweep(fn):
    with pytest.raises(ScoreError, match=r"identical random state.*trial\.seed"):
        run(fn)


@pytest.mark.parametrize(
    "fn",
    [
        fixed_split,
        fixed_split_in_numpy,
        fixed_evaluation,
        shared_weights,
        shared_weights_with_a_trainer,
        fixed_pretraining,
        fixed_probe,
        derived_seed,
        nothing_random,
    ],
)
def test_seeds_that_shape_their_runs_are_replicates(fn):
    assert run(fn).summary()[0].n == 2
