"""What a trial needs of a Trainer, of either import name, beyond its public interface."""

from __future__ import annotations

import operator
from typing import Any

from lightning_utilities import compare_version

from lightning_qdaq.errors import QdaqError
from lightning_qdaq.private.cpython import calling_frames


def is_older(trainer: Any, version: str) -> bool:
    """Whether its package is. The two import names are installed apart, and may differ."""
    package = type(trainer.fit_loop).__module__.partition(".")[0]
    return compare_version(package, operator.lt, version)


def under_construction() -> tuple[Any, bool]:
    """The Trainer that is asking for callbacks, and whether it was given a ``default_root_dir``.

    Lightning passes a factory nothing, and by the first hook the log folder has been made.
    """
    arguments = _constructor_arguments()
    return arguments["self"], bool(arguments["default_root_dir"])


def given_loggers() -> list[Any]:
    """Those of the Trainer under construction, which has yet to take them."""
    given = _constructor_arguments()["logger"]
    return list(given) if isinstance(given, list | tuple) else [given]


def _constructor_arguments() -> dict[str, Any]:
    for frame in calling_frames():
        in_lightning = frame.f_globals.get("__name__", "").endswith(".trainer.trainer")
        if in_lightning and frame.f_code.co_name == "__init__":
            return frame.f_locals
    raise QdaqError("This version of Lightning builds its Trainer in a way that is not supported.")


def set_default_folder(trainer: Any, folder: str) -> None:
    trainer._default_root_dir = folder


def start_method(trainer: Any) -> str:
    """How its strategy would start further ranks."""
    return getattr(trainer.strategy, "_start_method", "popen")


def send_to_parent(trainer: Any, parcel: object) -> None:
    """Have ``parcel`` pickled with the results that a spawned rank returns to its parent."""
    launcher = trainer.strategy.launcher
    if hasattr(launcher, "get_extra_results"):
        collect = launcher.get_extra_results
        launcher.get_extra_results = lambda trainer: collect(trainer) | {"lightning_qdaq": parcel}


def logged_hyperparameters(module: Any) -> dict[str, Any]:
    return dict(module.hparams_initial) if module._log_hyperparams else {}
