"""Sweeps of Lightning Trainers over a shared GPU queue, with callbacks, data and helpers.

Names are imported on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from lightning_qdaq.callbacks.setup import ExperimentSetup
    from lightning_qdaq.callbacks.timer import Timer
    from lightning_qdaq.datamodules.catalog import dataset_mean_std, dataset_num_classes
    from lightning_qdaq.datamodules.cifar import CIFARDataModule
    from lightning_qdaq.datamodules.dataset import load_dataset
    from lightning_qdaq.devices.queue import DeviceQueue
    from lightning_qdaq.errors import (
        ArgumentError,
        DataError,
        DeviceError,
        DeviceTimeoutError,
        FolderError,
        QdaqError,
        SweepError,
    )
    from lightning_qdaq.helpers.args import clone_args, load_args, save_args
    from lightning_qdaq.helpers.cuda import (
        DeviceConfigs,
        DeviceInfo,
        make_multi_gpu,
        set_cuda_device,
    )
    from lightning_qdaq.helpers.distributed import (
        DistributedSampler,
        get_sampler,
        get_world_size,
        is_main_process,
    )
    from lightning_qdaq.helpers.layers import (
        count_params,
        find_layers,
        find_named_layers,
        find_param_by_name,
    )
    from lightning_qdaq.helpers.logs import setup_logging
    from lightning_qdaq.helpers.plots import plot_samples
    from lightning_qdaq.helpers.runs import ensure_dir, generate_run_base_dir, time_delta_now
    from lightning_qdaq.helpers.seeding import set_seed
    from lightning_qdaq.helpers.tensors import (
        batch_to_cuda,
        clone_cpu,
        input_from_batch,
        num_bits,
        pack,
        unpack,
    )
    from lightning_qdaq.metrics import MeanAccumulator
    from lightning_qdaq.outcomes import TrialResult
    from lightning_qdaq.sweep.api import run_sweep
    from lightning_qdaq.sweep.folder import load_results
    from lightning_qdaq.sweep.jobs import Job, start
    from lightning_qdaq.sweep.launch import launch
    from lightning_qdaq.sweep.results import SweepResults
    from lightning_qdaq.trial import Trial, current_trial
    from lightning_qdaq.worker.command import Command

__all__ = [
    "ArgumentError",
    "CIFARDataModule",
    "Command",
    "DataError",
    "DeviceConfigs",
    "DeviceError",
    "DeviceInfo",
    "DeviceQueue",
    "DeviceTimeoutError",
    "DistributedSampler",
    "ExperimentSetup",
    "FolderError",
    "Job",
    "MeanAccumulator",
    "QdaqError",
    "SweepError",
    "SweepResults",
    "Timer",
    "Trial",
    "TrialResult",
    "batch_to_cuda",
    "clone_args",
    "clone_cpu",
    "count_params",
    "current_trial",
    "dataset_mean_std",
    "dataset_num_classes",
    "ensure_dir",
    "find_layers",
    "find_named_layers",
    "find_param_by_name",
    "generate_run_base_dir",
    "get_sampler",
    "get_world_size",
    "input_from_batch",
    "is_main_process",
    "launch",
    "load_args",
    "load_dataset",
    "load_results",
    "make_multi_gpu",
    "num_bits",
    "pack",
    "plot_samples",
    "run_sweep",
    "save_args",
    "set_cuda_device",
    "set_seed",
    "setup_logging",
    "start",
    "time_delta_now",
    "unpack",
]

_MODULES = {
    "callbacks.setup": ("ExperimentSetup",),
    "callbacks.timer": ("Timer",),
    "datamodules.catalog": ("dataset_mean_std", "dataset_num_classes"),
    "datamodules.cifar": ("CIFARDataModule",),
    "datamodules.dataset": ("load_dataset",),
    "devices.queue": ("DeviceQueue",),
    "errors": (
        "ArgumentError",
        "DataError",
        "DeviceError",
        "DeviceTimeoutError",
        "FolderError",
        "QdaqError",
        "SweepError",
    ),
    "helpers.args": ("clone_args", "load_args", "save_args"),
    "helpers.cuda": ("DeviceConfigs", "DeviceInfo", "make_multi_gpu", "set_cuda_device"),
    "helpers.distributed": (
        "DistributedSampler",
        "get_sampler",
        "get_world_size",
        "is_main_process",
    ),
    "helpers.layers": ("count_params", "find_layers", "find_named_layers", "find_param_by_name"),
    "helpers.logs": ("setup_logging",),
    "helpers.plots": ("plot_samples",),
    "helpers.runs": ("ensure_dir", "generate_run_base_dir", "time_delta_now"),
    "helpers.seeding": ("set_seed",),
    "helpers.tensors": (
        "batch_to_cuda",
        "clone_cpu",
        "input_from_batch",
        "num_bits",
        "pack",
        "unpack",
    ),
    "metrics": ("MeanAccumulator",),
    "outcomes": ("TrialResult",),
    "sweep.api": ("run_sweep",),
    "sweep.jobs": ("Job", "start"),
    "sweep.launch": ("launch",),
    "sweep.folder": ("load_results",),
    "sweep.results": ("SweepResults",),
    "trial": ("Trial", "current_trial"),
    "worker.command": ("Command",),
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # A visible __getattr__ would make type checkers accept any misspelt name.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
