"""A failure here means that Lightning has moved what ``loop_points.py`` or ``logged.py`` uses."""

import lightning
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from torchmetrics import SumMetric

from lightning_qdaq.private import fit_loop, logged, loop_points
from lightning_qdaq.private.interposing import Interposer
from tests.sweeping import Net

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "max_epochs": 2}


class Recorder:
    def __init__(self, on_step=lambda: None):
        self.seen, self.on_step = [], on_step

    def __getattr__(self, point):
        def note(*proceed):
            self.seen.append(point.partition("_")[2])
            if point == "after_step":
                self.on_step()
            for call in proceed:
                call()

        return note


def observed(recorder, **options):
    trainer = lightning.Trainer(**QUIET | {"max_epochs": 1} | options)
    loop_points.observe(trainer, recorder, interposer := Interposer(lambda: True))
    return trainer, interposer


def test_the_points_come_in_order_and_the_loop_is_left_as_it_was():
    trainer, interposer = observed(recorder := Recorder(), limit_train_batches=2)
    trainer.fit(Net())
    assert recorder.seen == [
        *("sanity_check", "run", "data", "train_start", "data", "batches"),
        *("step", "step_end", "step", "validation_end", "step_end"),
        *("epoch", "train_end"),
    ]
    interposer.undo()
    assert "run" not in vars(trainer.fit_loop)


def test_an_epochs_sums_and_metrics_can_be_put_back():
    def on_step():
        if trainer.global_step == 1:
            model.total.update(3)
            saved.update(sums=logged.epoch_sums(trainer))
            saved.update(metrics=logged.metric_states(trainer))
            saved["sums"][0]["state"]["value"] = torch.tensor(20.0)
            model.total.reset()
        elif loop_points.is_epoch_ending(trainer):
            logged.restore_epoch_sums(trainer, saved["sums"])
            logged.restore_metrics(trainer, saved["metrics"])

    saved, model = {}, Net()
    model.total = SumMetric()
    trainer, _ = observed(Recorder(on_step))
    trainer.fit(model)
    assert (trainer.callback_metrics["train_loss"], model.total.compute()) == (5, 3)
    assert "total.sum_value" not in model.state_dict()


def test_a_finders_checkpoint_is_known_by_its_name():
    class Probe(lightning.Callback):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            paths.append(trainer.ckpt_path)

    paths, finder = [], LearningRateFinder(num_training_steps=2, update_attr=False)
    lightning.Trainer(callbacks=[finder, Probe()], **QUIET).fit(Net())
    assert [fit_loop.is_finders(path) for path in paths] == [True]


def test_saver_progress():
    assert loop_points.saver_progress(ModelCheckpoint())["_last_global_step_saved"] == 0
