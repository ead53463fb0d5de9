"""Whether the installed Lightning still has the private parts that a feature stands on."""

from __future__ import annotations

import operator
import sys
from enum import Enum
from typing import Any

from lightning_qdaq.errors import QdaqError

SUPPORTED = "lightning>=2.5,<2.7"


class Feature(Enum):
    RESUMING = "Exact resuming"
    RESUMING_WITHIN_EPOCH = "Resuming within an epoch"
    EXACT_EVALUATION = "Exact evaluation on several devices"


# For each object, by its path from the Trainer, the attributes that are read, set or wrapped.
_PARTS: dict[Feature, dict[str, str]] = {
    Feature.RESUMING: {
        "fit_loop": (
            "run skip reset setup_data on_run_start on_advance_start advance on_advance_end "
            "on_run_end on_iteration_done total_batch_idx epoch_progress.current.processed "
            "_combined_loader _data_fetcher _last_train_dl_reload_epoch _restarting"
        ),
        "fit_loop.epoch_loop": (
            "on_run_start advance on_advance_end done on_iteration_done _results "
            "_num_ready_batches_reached val_loop._results "
            "batch_progress.current.completed val_loop._has_run val_loop._combined_loader"
        ),
        "fit_loop.trainer": "_run_sanity_check",
        "_logger_connector": "on_epoch_end _callback_metrics",
        "_checkpoint_connector": "_restore_modules_and_callbacks",
    },
    Feature.RESUMING_WITHIN_EPOCH: {
        "fit_loop": "_load_combined_loader_states",
        "fit_loop.epoch_loop": (
            "reset _restarting _batches_that_stepped _should_accumulate update_lr_schedulers"
        ),
        "_logger_connector": "_first_loop_iter",
    },
    Feature.EXACT_EVALUATION: {
        "test_loop": (
            "run reset setup_data on_run_end _evaluation_step _store_dataloader_outputs "
            "_combined_loader _max_batches _has_run _results.valid_items _results.dataloader_idx"
        ),
        "predict_loop": "reset setup_data max_batches _combined_loader",
        "fit_loop": "on_advance_end",
        "strategy": "_forward_redirection",
        "_data_connector": "_prepare_dataloader",
        "_accelerator_connector": "use_distributed_sampler",
        "_logger_connector": "on_epoch_end",
    },
}


def moved_parts(trainer: Any, feature: Feature) -> list[str]:
    """Return the parts that ``feature`` needs and ``trainer`` lacks."""
    paths = [
        f"{owner}.{name}" for owner, names in _PARTS[feature].items() for name in names.split()
    ]
    return [path for path in paths if not _has(trainer, path)]


def require(trainer: Any, feature: Feature) -> None:
    """Refuse to go on if a part that ``feature`` needs has moved."""
    moved = moved_parts(trainer, feature)
    if moved:
        raise unsupported(trainer, feature, f"has no {moved[0]}")


def unsupported(trainer: Any, feature: Feature, difference: str) -> QdaqError:
    return QdaqError(
        f"{feature.value} does not work with Lightning {_version(trainer)}, whose Trainer "
        f"{difference}. Upgrade lightning-qdaq, or install '{SUPPORTED}'."
    )


def _has(trainer: Any, path: str) -> bool:
    owner_path, _, name = path.rpartition(".")
    try:
        owner = operator.attrgetter(owner_path)(trainer)
    except AttributeError:
        return False
    return name in dir(owner)  # Reading a property may have effects.


def _version(trainer: Any) -> str:
    package = type(trainer.fit_loop).__module__.partition(".")[0]
    return str(sys.modules[package].__version__)
