"""A trial's checkpoint files: never half written, and written once for several names."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning_utilities import apply_to_collection

from lightning_qdaq.outcomes import Mode, Reason
from lightning_qdaq.private.trainer import is_older
from lightning_qdaq.store.events import Cause
from lightning_qdaq.store.paths import BEST_CHECKPOINT, LAST_CHECKPOINT
from lightning_qdaq.system.files import replacing

if TYPE_CHECKING:
    from lightning_qdaq.runtime.session import Session

_ACTION = "lightning_qdaq.action"


class TrialCheckpointIO(TorchCheckpointIO):
    """Writes each checkpoint beside its place, and then renames it.

    Lightning's own writes to the system's temporary folder, and copies across file systems. What
    lies in the trial's folder is the trial's own, so it is loaded whatever objects it holds.
    """

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._folder = session.context.dir.resolve()

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchCheckpointIO, ()  # A pickled Trainer is no part of the trial.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with telling_of_full_disk(self._session, path):  # Here too: this may be another thread.
            if _ACTION in checkpoint:
                checkpoint[_ACTION]()
                return
            with _replacing(self._session, Path(path)) as draft, draft.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if kwargs.get("weights_only") or not Path(path).resolve().is_relative_to(self._folder):
            return super().load_checkpoint(path, *args, **kwargs)
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=False)
        return checkpoint


class Files:
    """A Trainer's checkpoints on disk. Every rank makes the same calls, which act in order.

    Attributes:
        can_link: Whether each checkpoint is one file, which is replaced and never changed.
    """

    def __init__(self, session: Session, trainer: Any) -> None:
        self._session, self._trainer = session, trainer
        io = trainer.strategy.checkpoint_io
        self._must_copy = type(io).__name__ == "AsyncCheckpointIO" and is_older(trainer, "2.5.4")
        if type(io).__name__ == "TorchCheckpointIO":
            io = trainer.strategy.checkpoint_io = TrialCheckpointIO(session)
        elif type(io).__name__ == "AsyncCheckpointIO":
            if type(io.checkpoint_io).__name__ == "TorchCheckpointIO":
                io = trainer.strategy.checkpoint_io = type(io)(TrialCheckpointIO(session))
            io = io.checkpoint_io
        self._is_ours = isinstance(io, TrialCheckpointIO)
        # A strategy that saves by itself may write a folder, over the files of the one before.
        saving = type(trainer.strategy).save_checkpoint
        self._may_shard = saving.__qualname__ != "Strategy.save_checkpoint"
        self.can_link = self._is_ours and not self._may_shard

    def save(self, path: Path, *, weights_only: bool = False) -> None:
        if not self._may_shard:
            self._trainer.save_checkpoint(path, weights_only)
            return
        draft = path.with_name(f".{path.name}.draft")
        self.remove(draft)
        self._trainer.strategy.barrier()
        self._trainer.save_checkpoint(draft, weights_only)
        self.move(draft, path)

    def snapshot(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Copy the tensors for an older ``AsyncCheckpointIO``: training goes on changing them."""
        if self._must_copy:
            checkpoint = apply_to_collection(checkpoint, torch.Tensor, lambda x: x.detach().clone())
        return checkpoint

    def link(self, source: Path, path: Path) -> None:
        def link() -> None:
            with _replacing(self._session, path) as draft:
                try:
                    os.link(source.resolve(), draft)
                except OSError:  # Another file system, or one without hard links.
                    shutil.copy2(source, draft)

        self._then(link, path)

    def move(self, source: Path, path: Path) -> None:
        def move() -> None:
            old = path.with_name(f".{path.name}.old")
            if not source.exists():  # The user's own CheckpointIO keeps it elsewhere.
                return
            if path.exists() and (path.is_dir() or source.is_dir()):
                remove(old)
                path.rename(old)
            source.replace(path)
            remove(old)

        self._then(move, path)

    def remove(self, path: Path) -> None:
        self._then(lambda: remove(path), path)

    def _then(self, action: Callable[[], None], path: Path) -> None:
        """Act after the writes so far, which an ``AsyncCheckpointIO`` may still have queued."""
        if self._trainer.is_global_zero and self._is_ours:
            self._trainer.strategy.checkpoint_io.save_checkpoint({_ACTION: action}, path)
        elif self._trainer.is_global_zero:
            action()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def is_saving(trainer: Any) -> bool:
    """Whether the Trainer saves checkpoints at all."""
    return not trainer.fast_dev_run and any(
        getattr(saver, "save_top_k", 1) or saver.save_last for saver in trainer.checkpoint_callbacks
    )


@contextmanager
def telling_of_full_disk(session: Session, path: str | Path) -> Iterator[None]:
    try:
        yield
    except BaseException as raised:
        error: BaseException | None = raised
        while error is not None:  # PyTorch's writers raise errors of their own over the system's.
            for number in (errno.ENOSPC, errno.EDQUOT):
                reason = os.strerror(number)
                if reason in str(error):
                    session.send(Cause(Reason.NO_SPACE, f"Cannot write {path}: {reason}."))
                    raise
            error = error.__context__
        raise


def _replacing(session: Session, path: Path) -> AbstractContextManager[Path]:
    return replacing(path, writer=session.context.dir.name[-12:])  # Others may write here too.


class _OneFile(ModelCheckpoint):
    def __init__(self, path: Path, **options: Any) -> None:
        super().__init__(path.parent, path.stem, enable_version_counter=False, **options)


class LastCheckpoint(_OneFile):
    """Stands for the checkpoint to resume from, which the trial writes between Lightning's hooks.

    It gives ``ckpt_path="last"`` its meaning, and ``"best"`` too if there is no monitor.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / LAST_CHECKPOINT, save_on_train_epoch_end=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.best_model_path = os.path.join(str(self.dirpath), LAST_CHECKPOINT)


class BestCheckpoint(_OneFile):
    """Waits for the monitor without complaint: it may come from ``test``, or be returned."""

    def __init__(self, folder: Path, monitor: str, mode: Mode) -> None:
        super().__init__(folder / BEST_CHECKPOINT, monitor=monitor, mode=mode)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor in trainer.callback_metrics:
            super().on_train_epoch_end(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor in trainer.callback_metrics:
            super().on_validation_end(trainer, pl_module)
