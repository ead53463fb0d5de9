"""The public names. Type checkers read this file, and so does ``__init__.py``."""

from lightning_qdaq.analysis.loading import load_results as load_results
from lightning_qdaq.analysis.results import SweepResults as SweepResults
from lightning_qdaq.callbacks.evaluation.callback import ExactEvaluation as ExactEvaluation
from lightning_qdaq.callbacks.setup import ExperimentSetup as ExperimentSetup
from lightning_qdaq.callbacks.timer import Timer as Timer
from lightning_qdaq.command.command import Command as Command
from lightning_qdaq.datamodules.catalog import (
    dataset_mean_std as dataset_mean_std,
    dataset_num_classes as dataset_num_classes,
)
from lightning_qdaq.datamodules.cifar import CIFARDataModule as CIFARDataModule
from lightning_qdaq.datamodules.dataset import load_dataset as load_dataset
from lightning_qdaq.datamodules.recipe import Recipe as Recipe
from lightning_qdaq.devices.queue import DeviceQueue as DeviceQueue
from lightning_qdaq.errors import (
    ArgumentError as ArgumentError,
    DataError as DataError,
    DeviceError as DeviceError,
    DeviceTimeoutError as DeviceTimeoutError,
    FolderError as FolderError,
    QdaqError as QdaqError,
    ScoreError as ScoreError,
    SweepError as SweepError,
)
from lightning_qdaq.helpers.args import (
    clone_args as clone_args,
    load_args as load_args,
    save_args as save_args,
)
from lightning_qdaq.helpers.cuda import (
    DeviceConfigs as DeviceConfigs,
    DeviceInfo as DeviceInfo,
    make_multi_gpu as make_multi_gpu,
    set_cuda_device as set_cuda_device,
)
from lightning_qdaq.helpers.distributed import (
    DistributedSampler as DistributedSampler,
    get_sampler as get_sampler,
    get_world_size as get_world_size,
    is_main_process as is_main_process,
)
from lightning_qdaq.helpers.layers import (
    count_params as count_params,
    find_layers as find_layers,
    find_named_layers as find_named_layers,
    find_param_by_name as find_param_by_name,
)
from lightning_qdaq.helpers.logs import setup_logging as setup_logging
from lightning_qdaq.helpers.plots import plot_samples as plot_samples
from lightning_qdaq.helpers.runs import (
    ensure_dir as ensure_dir,
    generate_run_base_dir as generate_run_base_dir,
    time_delta_now as time_delta_now,
)
from lightning_qdaq.helpers.seeding import set_seed as set_seed
from lightning_qdaq.helpers.tensors import (
    batch_to_cuda as batch_to_cuda,
    clone_cpu as clone_cpu,
    input_from_batch as input_from_batch,
    num_bits as num_bits,
    pack as pack,
    unpack as unpack,
)
from lightning_qdaq.metrics import MeanAccumulator as MeanAccumulator
from lightning_qdaq.outcomes import TrialResult as TrialResult
from lightning_qdaq.sweep.api import run_sweep as run_sweep
from lightning_qdaq.sweep.jobs import Job as Job, start as start
from lightning_qdaq.sweep.launch import launch as launch
from lightning_qdaq.trial import Trial as Trial, current_trial as current_trial

__version__: str
