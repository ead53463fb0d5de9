"""Trainers in a trial: build one on the slot, or fit a plain one to it."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from lightning_qdaq.callbacks.base import is_named
from lightning_qdaq.callbacks.evaluation.callback import TrialEvaluation
from lightning_qdaq.callbacks.resuming.callback import ExactResume
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.private.trainer import set_default_folder, start_method
from lightning_qdaq.runtime.lightning.checkpoints import BestCheckpoint, LastCheckpoint
from lightning_qdaq.runtime.lightning.reporter import Reporter
from lightning_qdaq.runtime.lightning.trackers import name_runs
from lightning_qdaq.text import show_slot

if TYPE_CHECKING:
    from lightning_qdaq.runtime.session import Context, Session


def build_trainer(session: Session, options: dict[str, Any]) -> Trainer:
    context, rules = session.context, session.context.rules
    _check_options(context, options)
    folder = session.stage.folder
    given = options.get("callbacks") or []
    callbacks = list(given) if isinstance(given, list | tuple) else [given]
    bare = bool(options.get("barebones"))
    if options.get("enable_checkpointing") is not False and not bare:
        own = [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]
        for callback in own:
            callback.dirpath = callback.dirpath or os.path.realpath(folder)
        if rules.monitor and rules.mode and not own:
            callbacks.append(BestCheckpoint(folder, rules.monitor, rules.mode))
        callbacks.append(LastCheckpoint(folder))
    has_bar = any(type(callback).__name__.endswith("ProgressBar") for callback in callbacks)
    options = {"default_root_dir": context.dir, "enable_progress_bar": has_bar, **options}
    if options.get("logger") in (None, True) and not bare:
        options["logger"] = _logger(options["default_root_dir"] or context.dir)
    options.update(_placement(context), callbacks=callbacks)
    trainer = Trainer(**options)
    # The entry point has done this already, unless the package runs without being installed.
    trainer.callbacks[:0] = adopt(session, trainer, trainer.loggers)  # type: ignore[attr-defined]
    return trainer


def adopt(
    session: Session, trainer: Any, loggers: list[Any], *, default_folder: bool = False
) -> list[Callback]:
    """Fit a Trainer to the trial, and return the callbacks that it still lacks.

    Args:
        trainer: Of either import name, and possibly still under construction.
        default_folder: Whether it was given no ``default_root_dir``.
    """
    if session.context.rules.role.lasts:
        _check_trainer(session.context, trainer)
        name_runs(session, loggers)
        if default_folder:  # Else trials that start together race for lightning_logs/version_N.
            set_default_folder(trainer, os.fspath(session.context.dir))
        for callback in trainer.callbacks:
            if session.context.attempt > 1 and is_named(callback, "SaveConfigCallback"):
                callback.overwrite = True  # LightningCLI would refuse the earlier attempt's file.
    # Lightning adds to the user's own list, which may serve a second Trainer, or a second trial.
    trainer.callbacks[:] = [
        c for c in trainer.callbacks if not isinstance(c, Reporter) or c.session is session
    ]
    present = {type(callback) for callback in trainer.callbacks}
    needed: list[Callback] = [Reporter(session), ExactResume()]
    if session.context.rules.role.lasts and session.context.world_size > 1:
        needed.append(TrialEvaluation())
    return [callback for callback in needed if type(callback) not in present]


def _placement(context: Context) -> dict[str, Any]:
    if context.cuda_indices:
        return {"accelerator": "cuda", "devices": context.cuda_indices[: context.world_size]}
    return {"accelerator": "cpu", "devices": context.world_size}


def _check_options(context: Context, options: dict[str, Any]) -> None:
    size = context.world_size
    agreeing: dict[str, list[object]] = {
        "accelerator": ["auto", *(("cuda", "gpu") if context.cuda_indices else ("cpu",))],
        "devices": ["auto", -1, size, str(size), _placement(context)["devices"]],
        "num_nodes": [1],
    }
    for name, values in agreeing.items():
        if options.get(name, values[0]) not in values:
            raise ArgumentError(
                f"trial.trainer({name}={options[name]!r}) contradicts the trial's slot, "
                f"{show_slot(context.slot)}. Leave it out, and choose with run_sweep's devices."
            )


def _check_trainer(context: Context, trainer: Any) -> None:
    size = trainer.num_devices * trainer.num_nodes
    method = start_method(trainer)
    on_gpu = trainer.strategy.root_device.type == "cuda"
    if size != context.world_size:
        problem = f"has a world size of {size}, but the slot's is {context.world_size}"
    elif on_gpu and trainer.device_ids != context.cuda_indices:
        problem = "is on a GPU outside the slot"
    elif size > 1 and method != "popen":
        problem = f"would {method} processes, but the sweep has started the ranks; use 'ddp'"
    else:
        return
    arguments = ", ".join(f"{name}={value!r}" for name, value in _placement(context).items())
    raise ArgumentError(
        f"This Trainer {problem}. On {show_slot(context.slot)}, pass {arguments} "
        "or use trial.trainer()."
    )


def _logger(folder: str | os.PathLike[str]) -> Logger:
    if find_spec("tensorboard") or find_spec("tensorboardX"):
        return TensorBoardLogger(os.fspath(folder), name="", version="")
    # A version per attempt: a CSVLogger deletes the metrics that it finds in its folder.
    return CSVLogger(os.fspath(folder), name="")
