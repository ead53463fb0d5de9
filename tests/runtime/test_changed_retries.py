"""A retry that is not what the first attempt was starts afresh, or says that it is not exact."""

import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from lightning_qdaq.callbacks.resuming.migration import KEY, TRIAL_KEY
from tests.runtime.retrying import BOTH, QUIET, RANKED, assert_holds_its_score, dies_at, doubts
from tests.sweeping import TERMINAL, Net, die, points, sweep, weights

DIES = {"dies": True}


def fit(trial, data=None, epoch=1, **options):
    model = Net(on_epoch=dies_at(trial, epoch))
    trial.trainer(max_epochs=2, **QUIET, **options).fit(model, data, ckpt_path=trial.checkpoint)


@pytest.mark.parametrize("way", ["Subset", "a data set's own list"])
def test_another_split_starts_afresh(way):
    class Rows(Dataset):
        def __init__(self, rows):
            self.rows = list(rows)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return points()[self.rows[index]]

    def fn(trial):
        rows, epochs = range(trial.attempt, trial.attempt + 12), []
        model = Net(on_epoch=lambda now: epochs.append(now) or dies_at(trial, 1)(now))
        data = DataLoader(Subset(points(), rows) if way == "Subset" else Rows(rows), 4)
        trial.trainer(max_epochs=2, **QUIET).fit(model, data, ckpt_path=trial.checkpoint)
        return {"epochs": epochs}

    (result,) = sweep(fn, DIES, retries=1)
    assert (result.attempts, result.metrics["epochs"]) == (3, [0, 1])
    assert doubts(result, "not that of the checkpoint")


def test_a_retry_that_is_given_no_checkpoint_says_so():
    def fn(trial):
        trial.trainer(max_epochs=2, **QUIET).fit(Net(on_epoch=dies_at(trial, 1)))

    sweep(fn, DIES, retries=1)
    assert "Pass ckpt_path=trial.checkpoint" in TERMINAL.read_text()


def test_persistent_workers_are_doubted():
    def fn(trial):
        fit(trial, DataLoader(points(), 4, num_workers=1, persistent_workers=True))

    unbroken, retried = sweep(fn, BOTH, retries=1)
    assert not unbroken.warnings
    assert doubts(retried, "persistent_workers=False")


def test_another_mode_is_doubted_or_starts_afresh_if_no_epoch_is_left():
    def fn(trial):
        fit(trial, epoch=trial.params["epoch"])
        if trial.attempt == 1:
            die()

    grid = DIES | {"epoch": [1, None]}
    sweep(fn, grid, on_failure="continue", **RANKED)
    halfway, finished = sweep(fn, grid, monitor="val_loss", mode="max")
    assert doubts(halfway, "another monitor or mode")
    assert doubts(finished, "afresh under the new monitor")
    assert_holds_its_score(finished)


def test_another_batch_size_starts_afresh():
    class Sized(Net):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(points(), self.batch_size)

    def fn(trial):
        model = Sized(on_epoch=dies_at(trial, 1))
        finder = BatchSizeFinder(
            steps_per_trial=1, init_val=min(2 * trial.attempt, 4), max_trials=1
        )
        trial.trainer(max_epochs=2, callbacks=finder, **QUIET).fit(
            model, ckpt_path=trial.checkpoint
        )

    (result,) = sweep(fn, DIES, retries=1)
    assert result.attempts == 3
    assert doubts(result, "found another than before")


def test_a_stream_that_has_shrunk_starts_afresh():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(Subset(points(), range(self.size)))

    def fn(trial):
        model, stream = Net(), Stream()
        stream.size = 16 if trial.attempt == 1 else 4
        model.on_before_backward = lambda loss: model.global_step == 6 and die()
        trainer = trial.trainer(max_epochs=1, val_check_interval=2, **QUIET)
        trainer.fit(model, DataLoader(stream, 2), ckpt_path=trial.checkpoint)

    (result,) = sweep(fn, retries=1)
    assert [entry["step"] for entry in result.history] == [2]
    assert doubts(result, "fewer batches")


def test_a_later_fits_checkpoint_in_a_first_fit_that_looks_alike_is_doubted():
    def fn(trial):
        for fold in range(3):
            model = Net(on_epoch=dies_at(trial, 1, fold == 1))
            start = None if fold else trial.checkpoint
            trial.trainer(max_epochs=2, **QUIET).fit(model, ckpt_path=start)

    (result,) = sweep(fn, DIES, retries=1)
    assert doubts(result, "only if the program skips")


@pytest.mark.parametrize("interval", [4, 3], ids=["after an epoch", "within one"])
def test_a_checkpoint_of_the_first_release_goes_on(interval):
    def fn(trial):
        model = Net()
        model.on_before_backward = lambda loss: (
            (trial.params["dies"] and (model.global_step, trial.attempt) == (4 + interval % 4, 1))
            and die()
        )
        trainer = trial.trainer(max_epochs=3, val_check_interval=interval, **QUIET)
        trainer.fit(model, ckpt_path=trial.checkpoint)
        return {"weights": weights(model)}

    last = sweep(fn, BOTH, on_failure="continue", **RANKED)[1].dir / "checkpoints/last.ckpt"
    checkpoint = torch.load(last, weights_only=True)
    state, own = checkpoint[TRIAL_KEY], checkpoint[KEY]["ranks"][0]
    checkpoint[TRIAL_KEY] = {key: state[key] for key in ("id", "attempt", "reports", "stopped")}
    checkpoint[TRIAL_KEY]["metrics"] = {key: value.item() for key, value in own["logged"].items()}
    checkpoint[KEY] = {
        "format": 1,
        "seed": checkpoint[KEY]["seed"],
        "between_epochs": interval == 4,
        "last_reload": 0,
        "stopped_early": False,
        "plateau_steps": {},
        "ranks": {0: own["generators"]},
    }
    last.unlink()  # It may be a link to the best one.
    torch.save(checkpoint, last)
    unbroken, resumed = sweep(fn, BOTH, **RANKED)
    assert_holds_its_score(resumed)
    if interval == 4:
        assert (resumed.history, resumed.warnings) == (unbroken.history, ())
    else:
        assert doubts(resumed, "an earlier release wrote within an epoch")
