"""The callback that makes a resumed ``fit`` go on exactly as the unbroken one would have."""

from __future__ import annotations

from typing import Any

from lightning import LightningModule, Trainer

from lightning_qdaq.callbacks.base import Callback
from lightning_qdaq.callbacks.resuming.follower import Follower


class ExactResume(Callback):
    """Keeps in checkpoints what Lightning leaves out, and puts it back when ``fit`` resumes.

    It draws no random numbers. Of several in one Trainer, only one acts.

    Example:
        >>> trainer = Trainer(callbacks=[ExactResume()], accelerator="cpu")
    """

    def __init__(self) -> None:
        super().__init__()
        self._follower: Follower | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_follower": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            follower_of(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self._follower is not None:
            self._follower.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._follower is not None:
            self._follower.close()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._follower is not None and self._follower.is_open:
            self._follower.check_epoch()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._follower is not None and self._follower.trainer is trainer:
            self._follower.save(checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and self._follower is not None and self._follower.is_open:
            self._follower.load(checkpoint)

    def follow(self, trainer: Any) -> Follower:
        """Return the follower of the fit that ``trainer`` is setting up."""
        follower = self._follower
        if follower is None or not follower.is_open or follower.trainer is not trainer:
            follower = self._follower = Follower(trainer)
            # A finder runs the loop for its own ends, and takes the callbacks away meanwhile.
            follower.open(lambda: self in trainer.callbacks)
        return follower


def follower_of(trainer: Any) -> Follower:
    """Return the one follower of a fit. A subclass acts before the plain one that a sweep adds."""
    peers = [each for each in trainer.callbacks if isinstance(each, ExactResume)]
    return min(peers, key=lambda peer: type(peer) is ExactResume).follow(trainer)
