"""An evaluation on several ranks equals that of one process."""

import importlib
import os
import random

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, LambdaCallback
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils import data
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

from lightning_qdaq import ArgumentError, MeanAccumulator
from lightning_qdaq.callbacks.evaluation.callback import ExactEvaluation, TrialEvaluation
from tests.callbacks.noisy import quiet_trainer
from tests.processes import on_ranks
from tests.sweeping import sweep

SEEDS = range(*map(int, os.environ.get("QDAQ_TEST_EVALUATIONS", "0:14").split(":")))
RANKS = 3
DDP = {"devices": RANKS, "strategy": "ddp"}
KINDS = ["plain", "plain", "shuffled", "subset", "drop last", "buckets", "unbatched", "divided"]


def samples(count):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))
    return data.TensorDataset(x, torch.arange(count) % 3, torch.arange(count))


class Buckets(list):
    sampler = None  # Lightning 2.5.0 expects one of every batch sampler.


class Subclass(data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def loader(kind, count, size, ranks):
    dataset = samples(count)
    if kind == "divided":
        rank = torch.distributed.get_rank() % ranks
        return Subclass(dataset, size, sampler=data.DistributedSampler(dataset, ranks, rank, False))
    options = {
        "plain": {"batch_size": size},
        "shuffled": {"batch_size": size, "shuffle": True},
        "subset": {"batch_size": size, "sampler": data.SubsetRandomSampler(range(0, count, 2))},
        "drop last": {"batch_size": min(size, count), "drop_last": True},
        "buckets": {"batch_sampler": Buckets(range(i, count, 4) for i in range(min(4, count)))},
        "unbatched": {"batch_size": None, "sampler": [[index] for index in range(count)]},
    }
    return data.DataLoader(dataset, **options[kind])


def draw(seed):
    rng = random.Random(seed)
    loaders = [
        (rng.choice(KINDS), rng.choice([1, 2, 5, 12, 17]), rng.choice([1, 2, 4, 32]))
        for _ in range(rng.choice([1, 1, 2, 3]))
    ]
    is_ordered = not any(kind in ("shuffled", "subset") for kind, _, _ in loaders)
    return {
        "loaders": loaders,
        "is_ordered": is_ordered,
        "stage": rng.choice(["fit", "validate", "test"]),
        "sync": rng.random() < 0.5,
        "end hook": rng.random() < 0.5,
        "limit": rng.choice([1.0, 1.0, 4]) if is_ordered else 1.0,
        "package": rng.choice(["lightning.pytorch", "lightning.pytorch", "pytorch_lightning"]),
    }


def model_of(case):
    class Model(importlib.import_module(case["package"]).LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))
            self.scores = MetricCollection([MulticlassAccuracy(3), MulticlassAUROC(3)])
            self.mean, self.ours = MeanMetric(), MeanAccumulator()
            self.seen = []

        def training_step(self, batch):
            return self.layers(batch[0]).square().mean()

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            x, y, index = batch
            logits = self.layers(x)
            losses = nn.functional.cross_entropy(logits, y, reduction="none")
            self.seen.append(index)
            self.log("loss", losses.mean(), on_step=True, on_epoch=True, sync_dist=case["sync"])
            self.log("count", float(len(x)), reduce_fx="sum", sync_dist=case["sync"])
            self.log("worst", losses.max(), reduce_fx="max")
            if 1 in index:
                self.log("rare", losses[index == 1].mean(), batch_size=1)
            if case["is_ordered"] and not case["end hook"]:
                self.log("spread", losses.max() - losses.min())
            self.scores.update(logits, y)
            self.mean.update(losses)
            self.ours.update(losses.mean(), len(x))
            self.log_dict({**self.scores, "mean": self.mean, "ours": self.ours})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        test_step = validation_step

    class WithEndHook(Model):
        def on_validation_epoch_end(self):
            own, self.seen = torch.cat([torch.empty(0), *self.seen]), []
            self.log("mean index", own.mean(), sync_dist=case["sync"])
            self.log("all indices", self.all_gather(own).sum())

        on_test_epoch_end = on_validation_epoch_end

    torch.manual_seed(0)
    return WithEndHook() if case["end hook"] else Model()


def evaluate(case, model, stage, ranks):
    loaders = [loader(*each, ranks) for each in case["loaders"]]
    limits = {"limit_val_batches": case["limit"], "limit_test_batches": case["limit"]}
    trainer = quiet_trainer(
        case["package"],
        callbacks=[ExactEvaluation()],
        max_epochs=2,
        enable_checkpointing=False,
        **limits,
        **(DDP if ranks > 1 else {}),
    )
    if stage == "fit":
        trainer.fit(model, data.DataLoader(samples(12), 2), loaders)
        return [{name: value.item() for name, value in trainer.callback_metrics.items()}]
    return getattr(trainer, stage)(model, loaders, verbose=False)


def alone(case, weights):
    model = model_of(case)
    model.load_state_dict(weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "is_initialized", lambda: False)
        patch.setattr(torch.distributed, "get_rank", lambda: 0)
        results = evaluate(case, model, "validate", ranks=1)
    if case["stage"] == "fit":
        return [{name: value for each in results for name, value in each.items()}]
    return results


def check_a_case(seed):
    case = draw(seed)
    model = model_of(case)
    results = evaluate(case, model, case["stage"], RANKS)
    wanted = alone(case, model.state_dict())
    if case["stage"] == "fit":
        results = [{name: results[0][name] for name in wanted[0]}]
    close = [pytest.approx(each, rel=1e-4, abs=1e-6, nan_ok=True) for each in wanted]
    assert results == close, (seed, case, results, wanted)


class Mean(lightning.LightningModule):
    def validation_step(self, batch):
        self.log("mean", batch.float().mean())

    def predict_step(self, batch):
        return batch


class Gathering(Mean):
    def validation_step(self, batch):
        self.log("mean", self.all_gather(batch).float().mean())


class Reducing(Mean):
    def validation_step(self, batch):
        self.log("mean", self.total(batch.float().mean()) / RANKS)

    def total(self, tensor):
        torch.distributed.all_reduce(tensor)
        return tensor


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter([0.0, 0.0, 0.0] if torch.distributed.get_rank() else [7.0])


def mean_of(model, loaders, callback=ExactEvaluation, **options):
    trainer = quiet_trainer(callbacks=[callback()], **DDP, **options)
    return trainer.validate(model, loaders, verbose=False)[0]["mean"]


def check_code_that_talks_to_other_ranks():
    assert mean_of(Gathering(), data.DataLoader(range(7), 2)) == pytest.approx(3)
    assert mean_of(Reducing(), data.DataLoader(range(9), 2)) == pytest.approx(4)
    with pytest.raises(ArgumentError, match="validation_step calls all_reduce"):
        mean_of(Reducing(), data.DataLoader(range(7), 2))
    padded = (21 + 0 + 1) / 9
    assert mean_of(Reducing(), data.DataLoader(range(7)), TrialEvaluation) == pytest.approx(padded)


def check_loaders_that_cannot_be_dealt():
    with pytest.raises(ArgumentError, match="IterableDataset Stream"):
        mean_of(Mean(), data.DataLoader(Stream()))
    assert mean_of(Mean(), data.DataLoader(Stream()), TrialEvaluation) == pytest.approx(1)
    uneven = [data.DataLoader(range(count)) for count in (4, 7)]
    with pytest.raises(ArgumentError, match="max_size_cycle"):
        mean_of(Mean(), CombinedLoader(uneven, "max_size_cycle"))


def check_loaders_that_lightning_does_not_divide():
    rank, seen = torch.distributed.get_rank(), []
    for dataset in (range(7), range(rank, 7, RANKS)):
        model = Mean()
        model.on_validation_batch_start = lambda batch, index: seen.extend(batch.tolist())
        mean = mean_of(model, data.DataLoader(dataset), use_distributed_sampler=False)
        assert mean == pytest.approx(3)
    assert seen == 2 * list(range(rank, 7, RANKS))


def check_a_combined_loader_serves_twice():
    combined = CombinedLoader([data.DataLoader(range(7), 2)], "sequential")
    assert [mean_of(Mean(), combined) for _ in range(2)] == pytest.approx([3, 3])


def check_predictions():
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            assert [each.tolist() for each in predictions] == batch_indices[0]

    for count in (2, 9):
        trainer = quiet_trainer(callbacks=[ExactEvaluation(), Writer("epoch")], **DDP)
        own = trainer.predict(Mean(), data.DataLoader(range(count), 2, drop_last=True))
        everyones = [None] * RANKS
        torch.distributed.all_gather_object(everyones, [int(x) for batch in own for x in batch])
        assert sorted(x for each in everyones for x in each) == list(range(count))


def check_training_means():
    class Training(Mean):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            self.log("mean", batch.float().mean(), on_step=False, on_epoch=True)
            return self.weight * 1

        def on_train_epoch_end(self):
            self.log("rank", float(self.global_rank))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    seen = []
    reader = LambdaCallback(on_train_epoch_end=lambda t, _: seen.append(t.callback_metrics["mean"]))
    callbacks = [reader, ExactEvaluation()]
    trainer = quiet_trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=False, **DDP)
    trainer.fit(Training(), data.DataLoader(range(6)))
    assert (seen, trainer.callback_metrics["rank"]) == ([2.5, 2.5], 1)


def test_an_evaluation_on_three_ranks_equals_that_of_one_process(tmp_path):
    def run(rank):  # One group serves all checks, since starting it takes longer than they do.
        for seed in SEEDS:
            check_a_case(seed)
        check_code_that_talks_to_other_ranks()
        check_loaders_that_cannot_be_dealt()
        check_loaders_that_lightning_does_not_divide()
        check_a_combined_loader_serves_twice()
        check_predictions()
        check_training_means()
        return True

    assert all(on_ranks(RANKS, run, tmp_path / "store"))


def test_a_trial_on_two_devices_scores_all_samples_once():
    def train(trial):
        trial.trainer(enable_checkpointing=False).validate(Mean(), data.DataLoader([0, 0, 60]))

    (result,) = sweep(train, monitor="mean", mode="max", devices=[["cpu", "cpu"]])
    assert result.score == 20
