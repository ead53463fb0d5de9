"""What becomes of a resume that cannot be exact. A sweep's trial decides otherwise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_qdaq.callbacks.resuming.data import DataChange
from lightning_qdaq.callbacks.resuming.state import Point, ResumeState
from lightning_qdaq.errors import ArgumentError

_NEW_RUN = "To train these weights on other data, use load_from_checkpoint in place of ckpt_path."


class FitListener:
    """Is told how a fit goes. This one, for a plain Trainer, warns or refuses."""

    def around_load(self, read: Callable[[Any], dict[str, Any]], path: Any) -> dict[str, Any]:
        return read(path)

    def around_write(
        self, write: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, **options: Any
    ) -> None:
        write(checkpoint, filepath, **options)

    def is_resume(self, path: Any) -> bool:
        """Whether the checkpoint at ``path`` may be of this very run, and not only its start."""
        return bool(path)

    def on_begin(self) -> None:
        """The checkpoint is loaded and the loaders are made."""

    def on_restored(self) -> None:
        """The checkpoint's ``callback_metrics`` are back."""

    def on_redraw(self) -> None:
        """A batch of the interrupted epoch was drawn again."""

    def on_point(self, point: Point) -> None:
        """The loop passes ``point``, where a checkpoint holds whole steps."""

    def on_nothing_left(self) -> None:
        """The checkpoint is that of a finished fit, and the loop does not run."""

    def on_inexact(self, text: str) -> None:
        rank_zero_warn(text)

    def on_stopped_early(self, trainer: Any) -> None:
        rank_zero_warn(
            "EarlyStopping had ended this run, so it trains no further. To train on, resume it "
            "without that callback."
        )
        trainer.should_stop = True

    def on_other_data(self, change: DataChange, state: ResumeState, *, has_seed: bool) -> None:
        """``has_seed`` says whether the data was made under the checkpoint's seed."""
        if change is not DataChange.SAMPLES and has_seed:
            self.on_inexact(
                "The training data seems to differ from the checkpoint's. If it is split at "
                "random, samples that were trained on may now be validated on."
            )
            return
        advice = "Let its split follow from the seed."
        if state.seed is not None:
            advice = f"Pass ExperimentSetup(seed={state.seed}), before the data is split."
        raise ArgumentError(
            "The training data is not that of the checkpoint, so the run might validate on samples "
            f"that it has trained on. {advice} {_NEW_RUN}"
        )

    def on_fewer_batches(self) -> None:
        raise ArgumentError(
            "The training loader gives fewer batches than the checkpoint's epoch has already had. "
            f"Use a loader that gives the same batches under the same seed. {_NEW_RUN}"
        )
