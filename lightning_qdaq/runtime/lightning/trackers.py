"""Tell a Trainer's loggers of the trial: its name, sweep and parameters, and its earlier run."""

from __future__ import annotations

import os
import re
import secrets
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_qdaq.private import trackers
from lightning_qdaq.private.trainer import logged_hyperparameters
from lightning_qdaq.redaction import redact_values
from lightning_qdaq.store import paths
from lightning_qdaq.system.files import replacing
from lightning_qdaq.text import show_value
from lightning_qdaq.trial import current_trial

if TYPE_CHECKING:
    from lightning_qdaq.runtime.session import Session

_RUN_FILE = "_qdaq_run_file"  # On a logger: where its run's id is kept for later attempts.


def name_runs(session: Session, loggers: Iterable[Any]) -> None:
    """Before the loggers start their runs. What the user has set stays."""
    if session.context.rank != 0:
        return
    for logger in loggers:
        if _is(logger, "WandbLogger") and not hasattr(logger, _RUN_FILE):
            _name_wandb_run(session, logger)
        elif _is(logger, "MLFlowLogger") and not hasattr(logger, _RUN_FILE):
            _name_mlflow_run(session, logger)


def remember_runs(loggers: Iterable[Any]) -> None:
    """Once the loggers have started their runs."""
    for logger in loggers:
        path = getattr(logger, _RUN_FILE, None)
        if path and logger.version:
            with replacing(path) as draft:
                draft.write_text(logger.version)


def log_params_first(trainer: Any) -> None:
    """With the model's own, since TensorBoard shows only the first set that it gets."""
    for logger in trainer.loggers:
        if type(logger).__name__ in ("TensorBoardLogger", "CSVLogger"):
            logger.log_hyperparams(logged_hyperparameters(trainer.lightning_module) | _params())
            logger.save()


def log_missing_params(trainer: Any) -> None:
    """After Lightning has logged the model's, which come first."""
    if not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        if _is(logger, "WandbLogger"):
            logger.experiment.config.setdefaults(_params())
        elif _is(logger, "MLFlowLogger"):
            trackers.keep_first_params(logger)
            # MLflow refuses other characters in a name, such as the + of a Hydra override.
            logger.log_hyperparams({re.sub(r"[^\w ./-]", "", k): v for k, v in _params().items()})


def _name_wandb_run(session: Session, logger: Any) -> None:
    path, arguments = _run_file(session, logger, "wandb"), trackers.wandb_arguments(logger)
    if arguments is None or getattr(sys.modules.get("wandb"), "run", None):  # It joins that one.
        setattr(logger, _RUN_FILE, None)
        return
    defaults = {
        ("name", "WANDB_NAME"): session.context.name,
        ("group", "WANDB_RUN_GROUP"): _sweep(session),
        ("id", "WANDB_RUN_ID"): path.read_text() if path.exists() else secrets.token_hex(6),
    }
    for (name, variable), value in defaults.items():
        if not arguments.get(name) and not os.environ.get(variable):
            arguments[name] = value


def _name_mlflow_run(session: Session, logger: Any) -> None:
    from mlflow.exceptions import MlflowException

    path, client = _run_file(session, logger, "mlflow"), trackers.mlflow_client(logger)
    if client is None:
        return
    name = {} if trackers.has_mlflow_name(logger) else {"mlflow.runName": session.context.name}
    logger.tags = name | {"sweep": _sweep(session)} | (logger.tags or {})
    try:
        run = client.get_run(path.read_text()).info if path.exists() else None
    except MlflowException:  # The folder has come from another store.
        run = None
    if run and run.lifecycle_stage == "active":
        trackers.continue_mlflow_run(logger, run.run_id)
        trackers.keep_first_params(logger)
        client.update_run(run.run_id, status="RUNNING")


def _run_file(session: Session, logger: Any, kind: str) -> Path:
    """A trial may have several runs, such as one per fold. Each attempt starts them in order."""
    stage = session.stage
    stage.runs += 1
    path = session.context.dir.joinpath("runs", stage.name, f"{kind}-{stage.runs}.txt")
    setattr(logger, _RUN_FILE, path)
    return path


def _sweep(session: Session) -> str:
    """The name of the sweep's folder, in which a job of Hydra's may lie at any depth."""
    above = session.context.dir.parents
    return next((folder for folder in above if (folder / paths.JOURNAL).exists()), above[0]).name


def _params() -> dict[str, Any]:
    trial = current_trial()
    given = {"seed": trial.seed, **redact_values(trial.params)} if trial else {}
    return {k: v if isinstance(v, int | float) else show_value(v) for k, v in given.items()}


def _is(logger: object, kind: str) -> bool:
    """By name, since each of Lightning's import names has its own class."""
    return any(base.__name__ == kind for base in type(logger).__mro__)
