"""A plain Trainer goes on exactly from a checkpoint that was written anywhere."""

import os
import pickle
import random
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as stock
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, random_split
from torchmetrics import MeanMetric

from lightning_qdaq import ExperimentSetup, MeanAccumulator, QdaqError
from lightning_qdaq.private import compatibility
from tests.callbacks.noisy import NoisyData, loader, noise, quiet_trainer
from tests.helpers.logging_state import restored_logging  # noqa: F401
from tests.processes import on_ranks

pytestmark = [
    pytest.mark.usefixtures("restored_logging"),
    pytest.mark.filterwarnings("error:.*unbroken"),
]
SEEDS = range(*map(int, os.environ.get("QDAQ_TEST_RESUMES", "0:16").split(":")))
CHOICES = {
    "saver": ["steps", "validation", "own callback", "exception", "max_steps", "should_stop"],
    "data": ["shuffled", "workers", "stream", "stateful", "two", "split in the hooks"],
    "validation": [1.0, 2, 3],
    "accumulate": [1, 1, 2],
    "plateau": ["val", "train", "step"],
    "early stop": [False, True],
}


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.full((4,), index / 16) for index in range(16))


class Stateful:
    def __init__(self):
        self.position = 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.position %= 4
        while self.position < 4:
            self.position += 1
            yield torch.rand(4, 4) + self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Model(lightning.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.log_book = case, []
        self.net = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1))
        self.average = nn.Parameter(torch.zeros(1, 4), requires_grad=False)
        self.mean, self.ours, self.val_mean = MeanMetric(), MeanAccumulator(), MeanMetric()

    def on_train_epoch_start(self):
        self.target = noise()

    def training_step(self, batch):
        batch = sum(batch) if isinstance(batch, list) else batch
        loss = (self.net(batch).tanh() - self.target).square().mean()
        self.mean.update(loss.detach())
        self.ours.update(loss.detach())
        values = {"train": loss, "mean": self.mean, "ours": self.ours}
        self.log_dict(values, on_step=False, on_epoch=True, batch_size=4)
        return loss

    def validation_step(self, batch):
        self.val_mean.update(self.net(batch).mean())
        self.log("val", self.val_mean)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.average += noise()

    def on_train_epoch_end(self):
        self.log_book.append({k: v.item() for k, v in self.trainer.callback_metrics.items()})

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.net.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=9)
        config = {"scheduler": scheduler, "monitor": self.case["plateau"]}
        if self.case["plateau"] == "step":
            config |= {"monitor": "val", "interval": "step", "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def parts(self):
        return random_split(NoisyData(0), [13, 3])

    def train_dataloader(self):
        return {
            "shuffled": loader,
            "workers": lambda: loader(num_workers=1),
            "stream": lambda: DataLoader(Stream(), 4),
            "stateful": Stateful,
            "two": lambda: [loader(), loader()],
            "split in the hooks": lambda: DataLoader(self.parts()[0], 4, shuffle=True),
        }[self.case["data"]]()

    def val_dataloader(self):
        is_split = self.case["data"] == "split in the hooks"
        return DataLoader(self.parts()[1] if is_split else NoisyData(), 8)


class Averaging(Model):
    def on_train_batch_end(self, outputs, batch, index):
        self.average.lerp_(self.net[1].weight.detach() * outputs["loss"], 0.5)


def draw(seed):
    rng = random.Random(seed)
    case = {name: rng.choice(values) for name, values in CHOICES.items()}
    case["saver"] = CHOICES["saver"][seed % len(CHOICES["saver"])]
    return case | {"break": rng.randrange(1, 8 // case["accumulate"])}


def fit(case, *callbacks, ckpt_path=None, **options):
    setup = ExperimentSetup(1, level="ERROR")
    model = (Model if case["saver"] == "own callback" else Averaging)(case)
    callbacks = [setup, *callbacks]
    if case["early stop"]:
        callbacks.append(stock.EarlyStopping("val", 100, patience=2, strict=False))
    trainer = quiet_trainer(
        max_epochs=4,
        callbacks=callbacks,
        val_check_interval=case["validation"],
        accumulate_grad_batches=case["accumulate"],
        enable_checkpointing=any(isinstance(each, stock.Checkpoint) for each in callbacks),
        **options,
    )
    trainer.fit(model, ckpt_path=ckpt_path)
    saved = model if trainer.is_global_zero else model.net  # A checkpoint has rank 0's average.
    state = [each.tolist() for each in saved.state_dict().values()]
    return trainer, (state, trainer.global_step, model.log_book[-1:])


def checkpoints_of(case, folder, **options):
    """Run the case until its checkpoints are written, and return them."""
    kind, step, path = case["saver"], case["break"], f"{folder}/own.ckpt"

    def at_break(action):
        return lambda trainer, *_: trainer.global_step == step and action(trainer)

    def interrupt(trainer):
        raise InterruptedError

    if kind in ("steps", "validation"):
        when = {"every_n_train_steps": 1} if kind == "steps" else {"save_on_train_epoch_end": False}
        fit(case, stock.ModelCheckpoint(folder, save_top_k=-1, **when), **options)
        paths = sorted(Path(folder).iterdir())
        return [paths[step % len(paths)], paths[-1]]
    if kind == "own callback":
        save = at_break(lambda trainer: trainer.save_checkpoint(path))
        fit(case, stock.LambdaCallback(on_train_batch_end=save), **options)
    elif kind == "exception":
        breaker = stock.LambdaCallback(on_train_batch_start=at_break(interrupt))
        try:
            fit(case, breaker, stock.OnExceptionCheckpoint(folder, "own"), **options)
        except InterruptedError:
            return [path]
    elif kind == "max_steps":
        fit(case, max_steps=step, **options)[0].save_checkpoint(path)
    elif case["validation"] == 1.0 and not case["early stop"]:
        stop = at_break(lambda trainer: setattr(trainer, "should_stop", True))
        trainer, _ = fit(case, stock.LambdaCallback(on_train_batch_end=stop), **options)
        trainer.save_checkpoint(path)
    return [path] if os.path.exists(path) else []


def check(case, folder="saved", **options):
    _, unbroken = fit(case, **options)
    for path in checkpoints_of(case, folder, **options):
        torch.load(path, weights_only=True)
        weights, steps, last_epoch = fit(case, ckpt_path=path, **options)[1]
        assert (weights, steps) == unbroken[:2], (case, path)
        assert last_epoch in ([], unbroken[2]), (case, path)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_resumed_fit_ends_as_the_unbroken_one(seed):
    check(draw(seed))


PLAIN = {
    "saver": "steps",
    "data": "shuffled",
    "validation": 1.0,
    "accumulate": 1,
    "plateau": "train",
    "early stop": False,
    "break": 1,
}


def test_two_ranks_resume_with_their_own_sums_and_gradients(tmp_path):
    def run(rank):
        ddp = {"devices": 2, "strategy": "ddp"}
        case = PLAIN | {"plateau": "step", "data": "stream", "saver": "validation"}
        check(case | {"validation": 3, "accumulate": 2, "early stop": True}, "first", **ddp)
        check(PLAIN | {"plateau": "val", "break": 2}, "second", **ddp)

    on_ranks(2, run, tmp_path / "store")


def test_a_step_that_fetches_its_own_batches_resumes():
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            return super().training_step([next(dataloader_iter)[0] for _ in range(2)])

    def run(ckpt_path=None):
        saver = stock.ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = quiet_trainer(max_epochs=2, callbacks=[ExperimentSetup(1), saver])
        model = Fetching(PLAIN)
        trainer.fit(model, ckpt_path=ckpt_path)
        return model.net[1].weight.tolist()

    assert run() == run("saved/step=1.ckpt") == run("saved/step=3.ckpt")


def test_a_checkpoint_from_within_a_step_warns_and_neither_skips_nor_repeats_a_batch():
    def run(*callbacks, **options):
        seen = []
        watcher = stock.LambdaCallback(on_train_batch_end=lambda *args: seen.append(args[3].sum()))
        fit(PLAIN | {"data": "stream"}, watcher, *callbacks, **options)
        return seen

    def save(trainer, *_):
        if trainer.global_step == 6:
            trainer.save_checkpoint("half.ckpt")

    unbroken = run(stock.LambdaCallback(on_before_backward=save))
    with pytest.warns(UserWarning, match="middle of a step"):
        assert run(ckpt_path="half.ckpt") == unbroken[6:]


def test_an_end_hook_that_needs_the_lost_outputs_warns_and_the_fit_goes_on(monkeypatch):
    def keep(self, *_):
        self.outputs = [*getattr(self, "outputs", []), torch.ones(())]

    monkeypatch.setattr(Averaging, "on_train_batch_end", keep)
    monkeypatch.setattr(Averaging, "on_train_epoch_end", lambda self: torch.stack(self.outputs))
    saver = stock.ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_top_k=-1)
    _, unbroken = fit(PLAIN, saver)
    with pytest.warns(UserWarning, match="failed right after resuming"):
        assert fit(PLAIN, ckpt_path="saved/step=4.ckpt")[1] == unbroken


def test_another_batch_size_within_an_epoch_goes_on_with_the_next_epoch(monkeypatch):
    path = checkpoints_of(PLAIN, "saved")[0]
    monkeypatch.setattr(Model, "train_dataloader", lambda self: loader(batch_size=8))
    with pytest.warns(UserWarning, match="goes on with the next epoch"):
        trainer, _ = fit(PLAIN, ckpt_path=path)
    assert trainer.global_step == 2 + 3 * 2


def test_the_trainer_can_be_pickled_for_a_spawned_worker_while_it_fits():
    class Pickler(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            self.size = len(pickle.dumps((trainer.strategy, trainer.callbacks[0], saver)))

    saver, pickler = stock.ModelCheckpoint("saved"), Pickler()
    fit(PLAIN, saver, pickler)
    assert pickler.size


def test_a_lightning_that_has_moved_resumes_from_an_epochs_end_or_refuses(monkeypatch):
    within = compatibility._PARTS[compatibility.Feature.RESUMING_WITHIN_EPOCH]
    monkeypatch.setitem(within, "fit_loop", "_gone")
    savers = [
        stock.ModelCheckpoint("saved", "{epoch}", save_top_k=-1),
        stock.ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1),
    ]
    _, unbroken = fit(PLAIN, *savers)
    assert fit(PLAIN, ckpt_path="saved/epoch=1.ckpt")[1] == unbroken
    with pytest.raises(QdaqError, match=r"within an epoch does not work .* no fit_loop._gone"):
        fit(PLAIN, ckpt_path="saved/step=6.ckpt")
    monkeypatch.setitem(compatibility._PARTS[compatibility.Feature.RESUMING], "fit_loop", "_gone")
    with pytest.raises(QdaqError, match="Exact resuming does not work"):
        fit(PLAIN)


def test_a_loop_that_goes_round_the_patches_is_refused():
    def unpatch(trainer, module):
        del trainer.fit_loop.epoch_loop.advance

    with pytest.raises(QdaqError, match="runs its loop in another way"):
        fit(PLAIN, stock.LambdaCallback(on_train_start=unpatch), stock.ModelCheckpoint("saved"))
