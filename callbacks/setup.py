"""A callback that makes a run repeatable and findable."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn

from lightning_qdaq.callbacks import rank_streams, seed_choice
from lightning_qdaq.callbacks.initial_weights import UnseededWeights
from lightning_qdaq.callbacks.provenance import RunRecord
from lightning_qdaq.callbacks.resuming.callback import ExactResume
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.helpers.args import plain_args
from lightning_qdaq.helpers.logs import checked_level, log_beside_user, log_exception, log_line
from lightning_qdaq.helpers.seeding import checked_seed
from lightning_qdaq.private import fit_loop
from lightning_qdaq.private.cpython import calling_frames
from lightning_qdaq.private.interposing import Interposer
from lightning_qdaq.trial import current_trial


class ExperimentSetup(ExactResume):
    """Seeds a run, logs it, records where it came from, and makes it resume exactly.

    It seeds when it is constructed, so construct it before the model and before any random split.

    Args:
        seed: ``None`` keeps the seed in force (a trial's, or ``PL_GLOBAL_SEED``) without
            reseeding, or else draws one for all ranks. One that differs from a seed which was
            given to ``seed_everything`` is refused.
        log_file: Where the root logger goes, besides standard output; by default ``log.txt`` in
            the Trainer's log folder. ``run.json`` and the rest of the record lie beside it.
        level: The lowest level that is logged. A level that you have set on a logger stays.
        deterministic: Allow PyTorch only algorithms that give the same result every time.
        args: The run's arguments, to be recorded. In a sweep they default to the trial's
            parameters.

    Attributes:
        seed: The run's seed. After ``fit`` has resumed, it is the checkpoint's.

    Example:
        >>> setup = ExperimentSetup(seed=1, level="WARNING")
        >>> model = torch.nn.Linear(2, 2)
        >>> trainer = Trainer(callbacks=[setup], accelerator="cpu")
    """

    def __init__(
        self,
        seed: int | None = None,
        *,
        log_file: str | Path | None = None,
        level: str | int = "INFO",
        deterministic: bool = False,
        args: Any = None,
    ) -> None:
        super().__init__()
        if not isinstance(log_file, str | os.PathLike | None):
            raise ArgumentError(f"log_file must be a path or None, not {log_file!r}.")
        if args is None and (trial := current_trial()) is not None:
            args = trial.params
        self._args = None if args is None else plain_args(args)
        self._level = checked_level(level)
        self._log_file = None if log_file is None else Path(log_file).absolute()
        self._is_seed_given = seed is not None
        self._is_seed_drawn = False
        self._unseeded: UnseededWeights | None = None
        self._has_unseeded_model = False
        self._line = _calling_line()
        self._own_stream: dict[str, Any] | None = None
        self._folder: Path | None = None
        self._record: RunRecord | None = None
        self._hooks = Interposer()
        given = None if seed is None else checked_seed(seed)
        if given is not None:
            seed_choice.refuse_another_seed(given)

        # Only the Trainer knows the other ranks' numbers for certain, so their lines wait for it.
        rank = getattr(rank_zero_only, "rank", 0) or int(os.environ.get("NODE_RANK") or 0)
        log_beside_user(None if rank else self._log_file, self._level, rank)
        self.seed = self._apply_seed(given)
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.backends.cudnn.benchmark = False
            torch.use_deterministic_algorithms(True)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._agree_on_seed(trainer)
        path = self._log_file or _log_folder(trainer) / "log.txt"
        rank = trainer.global_rank
        if rank:
            path = path.with_stem(f"{path.stem}.rank{rank}")
        log_beside_user(path, self._level, rank)
        if self._folder != path.parent:
            self._folder, self._record = path.parent, None
        self._has_unseeded_model = False
        if stage == "fit":
            # Before a strategy casts or shards the weights. A checkpoint may yet replace them.
            self._has_unseeded_model = bool(self._unseeded and self._unseeded.are_in(pl_module))
            self._branch_workers_in(trainer)
        if self._record is None and not self._has_unseeded_model:
            self._write_record(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._hooks.undo()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if not fit_loop.is_finders(trainer.ckpt_path):
            self._has_unseeded_model = False
            if self._record is None:
                self._write_record(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._own_stream = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_unseeded_model:
            torch.default_generator.seed()  # Or running a notebook's cell again would pass.
            raise ArgumentError(
                f"The model was built before ExperimentSetup set seed {self.seed}, so that seed "
                f"would not repeat the run. Move `setup = ExperimentSetup(...)` ({self._line}) "
                "above the line that builds the model, and pass callbacks=[setup]."
            )
        self._unseeded = None
        if trainer.ckpt_path is not None:
            self._follow_checkpoint_seed(trainer)
        # Not earlier: `setup`, `configure_model` and `train_dataloader` need equal streams.
        if trainer.world_size > 1:
            rank_streams.branch_generators(self.seed, trainer.global_rank, trainer.global_step)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1:
            loaders = fit_loop.train_loaders(trainer) + fit_loop.validation_loaders(trainer)
            rank_streams.share_sampling(loaders, self.seed, trainer.current_epoch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # With no sanity check, the validation loaders come into being after the epoch has begun.
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.on_train_epoch_start(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is not None:  # With no step left, training has not started.
            self._follow_checkpoint_seed(trainer)
        # The script may go on to split its data again, for the next fold.
        if trainer.world_size > 1:
            self._own_stream = rank_streams.join_generators(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        own, device = self._own_stream, trainer.strategy.root_device
        with nullcontext() if own is None else rank_streams.back_on(own, device):
            super().on_save_checkpoint(trainer, pl_module, checkpoint)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._hooks.undo()
        log_exception(exception)  # A sweep or a notebook catches it before sys.excepthook can.

    def _apply_seed(self, given: int | None) -> int:
        seed = seed_choice.seed_in_force() if given is None else given
        if seed is None:
            seed, self._is_seed_drawn = seed_choice.draw_seed(), True
        elif given is None and seed_choice.has_been_applied(seed):
            os.environ["PL_SEED_WORKERS"] = "1"
            return seed
        self._unseeded = UnseededWeights()
        seed_choice.apply_seed(seed)
        return seed

    def _agree_on_seed(self, trainer: Trainer) -> None:
        seed = trainer.strategy.broadcast(self.seed)
        if seed != self.seed and self._is_seed_drawn:
            log_line(
                logging.WARNING,
                f"This rank drew seed {self.seed} before it could reach rank 0, and takes {seed} "
                "from here on. Data that was split before now may differ between ranks: "
                "pass a seed.",
            )
            self.seed = seed
            seed_choice.apply_seed(seed)

    def _branch_workers_in(self, trainer: Trainer) -> None:
        def process(original: Callable[[object], object], loader: object) -> object:
            if trainer.training:
                rank_streams.branch_workers(loader, trainer.global_rank)
            return original(loader)

        self._hooks.undo()
        self._hooks = Interposer()
        if trainer.world_size > 1:
            self._hooks.around(trainer.strategy, "process_dataloader", process)

    def _follow_checkpoint_seed(self, trainer: Trainer) -> None:
        seed = seed_choice.seed_in_force()
        if seed is None or seed == self.seed:
            return
        if self._is_seed_given:
            rank_zero_warn(
                f"The run goes on with its checkpoint's seed {seed} and random state, not with "
                f"seed {self.seed}. To start afresh from these weights, use load_from_checkpoint."
            )
        self.seed = seed
        seed_choice.claim_seed_in_force()
        self._write_record(trainer)

    def _write_record(self, trainer: Trainer) -> None:
        if not trainer.is_global_zero or self._folder is None:
            return
        if self._record is None:
            self._record = RunRecord(self._folder, self._args)
        for line in self._record.write(self.seed, trainer):
            log_line(logging.INFO, line)


def _calling_line() -> str:
    """Return the place in the user's code at which the callback is being constructed."""
    for frame in calling_frames():
        path = frame.f_code.co_filename
        if path != __file__ and "site-packages" not in path:
            return f"{path}, line {frame.f_lineno}"
    return "in the config"


def _log_folder(trainer: Trainer) -> Path:
    # Loggers that keep nothing on disk have no folder.
    folder = str(trainer.log_dir or trainer.default_root_dir).removeprefix("file://")
    if "://" in folder:
        raise ArgumentError(
            f"The Trainer's log folder {folder} is remote, and a log is appended to line by line. "
            "Pass ExperimentSetup a local log_file."
        )
    return Path(folder).absolute()
