"""The callback that turns what a Trainer logs into the trial's history."""

from __future__ import annotations

import signal
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from lightning import LightningModule, Trainer

from lightning_qdaq.callbacks.base import Callback
from lightning_qdaq.callbacks.resuming.state import TrialState
from lightning_qdaq.errors import Pruned
from lightning_qdaq.outcomes import Reason
from lightning_qdaq.private.fit_loop import is_finders
from lightning_qdaq.private.logged import callback_metrics
from lightning_qdaq.runtime.lightning import digests, trackers
from lightning_qdaq.runtime.lightning.checkpoints import BestCheckpoint, Files
from lightning_qdaq.runtime.lightning.fit import Fit
from lightning_qdaq.runtime.lightning.keeper import keep_evaluated
from lightning_qdaq.runtime.lightning.savers import carry_savers_over, separate_checkpoints
from lightning_qdaq.runtime.values import as_number
from lightning_qdaq.store.events import TEST, VALIDATE, Cause, Notice, is_of_fit

if TYPE_CHECKING:
    from lightning_qdaq.runtime.session import Session


class _Place(NamedTuple):
    """When a fit made its latest entry, and how long the history was with it."""

    epoch: int
    step: int
    history_length: int


class Reporter(Callback):
    """Reports at the end of each validation, epoch and test.

    What is logged at one step makes one entry, although Lightning hands it out in up to three
    hooks. A value that merely lingers in ``callback_metrics`` is not reported again.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self._seen: dict[str, tuple[torch.Tensor, float]] = {}
        self._entry: dict[str, float] = {}
        self._entry_at: _Place | None = None
        self._ended_epoch: int | None = None
        self._files: Files | None = None
        self._fit: Fit | None = None
        self._awaits_first_step = False
        self._first_seed = torch.initial_seed()  # Before DDP reseeds, too late for the weights.

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling a model pickles its Trainer, and the copy must not speak for the trial.
        return Callback, ()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        context = self.session.context
        self._entry_at = self._ended_epoch = None
        if not context.rules.role.lasts:
            return
        self._end_fit()
        trackers.remember_runs(trainer.loggers)
        self._files = Files(self.session, trainer)
        if stage == "fit":
            self.session.note_fit(pl_module)
            self._awaits_first_step = True
            separate_checkpoints(self.session, trainer)
            self._fit = Fit(self.session, trainer, self._files, history=self)
        if self.session.is_program and self.session.count == 0:
            self._check_seed()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_fit()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.session.context.rules.role.lasts:  # Again: by now loggers have chosen theirs.
            separate_checkpoints(self.session, trainer)
            trackers.log_params_first(trainer)
        self._fresh(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.session.context.rules.role.lasts:
            trackers.log_missing_params(trainer)

    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen.clear()  # Lightning is about to clear its own.

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._report_evaluation(trainer, VALIDATE)
        elif not trainer.sanity_checking:
            self._report(trainer, trainer.current_epoch)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_evaluation(trainer, TEST)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ended_epoch = trainer.current_epoch
        self._report(trainer, trainer.current_epoch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.close_epoch(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.close_epoch(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.session.show_life()
        if self._awaits_first_step:
            self._awaits_first_step = False
            self._note_first_step(trainer, pl_module, batch)
        if self.session.pruned:  # `min_epochs` overrules `should_stop`.
            raise Pruned

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self.session.show_life()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_fit()
        self._fresh(trainer)
        self._note_signal(trainer)
        if self.session.pruned:
            raise Pruned

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._end_fit()
        self._note_signal(trainer)
        saver = trainer.checkpoint_callback
        if isinstance(saver, BestCheckpoint) and 'ckpt_path="best"' in str(exception):
            text = (
                f'ckpt_path="best" needs the monitor {saver.monitor!r}, but fit logged only: '
                f"{', '.join(self._seen) or 'nothing'}."
            )
            if not saver.best_model_path:
                self.session.send(Cause(Reason.HOPELESS, text))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._ended_epoch is not None:
            self._report(trainer, self._ended_epoch)
        session, metrics = self.session, callback_metrics(trainer)
        state = TrialState(
            id=session.context.id,
            attempt=session.context.attempt,
            reports=session.count,
            stopped=bool(trainer.should_stop) and not session.pruned,
            unreported=[name for name in metrics if not self._is_seen(name, metrics[name])],
            stage=session.stage.name,
            fit=session.stage.fits,
        )
        if self._fit:
            state = self._fit.complete(
                state, checkpoint, in_epoch_end=self._ended_epoch is not None
            )
        state.write_to(checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if is_finders(trainer.ckpt_path):
            self._fresh(trainer)  # What the search has logged is no part of the history.
        elif trainer.state.fn != "fit":
            # Loading the best weights loads the savers too, with the paths of that time.
            state, context = TrialState.read_from(checkpoint), self.session.context
            if state and state.id == context.id and state.attempt < context.attempt:
                carry_savers_over(self.session, trainer, checkpoint, placeless=[])

    def close_epoch(self, trainer: Trainer) -> None:
        """Add what the module logged in its own ``on_train_epoch_end``, which runs after ours."""
        if self._ended_epoch is not None:
            self._report(trainer, self._ended_epoch)
            self._ended_epoch = None

    def index_at(self, step: int) -> int | None:
        """Return the place in the history of this fit's last entry, if it was made at ``step``."""
        if self._entry_at is None or self._entry_at.step != step:
            return None
        return self._entry_at.history_length - 1

    def mark_reported(self, trainer: Trainer, *, except_for: Collection[str]) -> None:
        """Keep the values that a checkpoint has brought back from being reported again."""
        self._fresh(trainer)
        for name in except_for:
            self._seen.pop(name, None)

    def _end_fit(self) -> None:
        if self._fit:
            self._fit.close()
            self._fit = None

    def _report_evaluation(self, trainer: Trainer, source: str) -> None:
        session = self.session
        entry = self._fresh(trainer)
        is_scored = self._may_give_score(entry, source)
        with session.reporting_from(source):
            session.record(entry)
        if self._files:
            keep_evaluated(session, trainer, self._files, is_best=is_scored)

    def _may_give_score(self, entry: Mapping[str, float], source: str) -> bool:
        """Return whether this evaluation would give the score, were the trial to end with it."""
        session, objective = self.session, self.session.context.rules.objective
        earlier = session.monitor_sources
        value = entry.get(objective.monitor or "")
        if value is None or any(map(is_of_fit, earlier)):
            return False
        if source == TEST and earlier - {TEST}:
            return False
        if objective.score == "last" or isinstance(objective.score, int):
            return True
        return session.best is None or objective.as_loss(value) < session.best

    def _note_first_step(self, trainer: Trainer, model: LightningModule, batch: object) -> None:
        """Describe the state from which the trial trains, if its seed may have been replaced."""
        session, watch = self.session, self.session.seed_watch
        is_resumed = session.context.attempt > 1 and trainer.global_step > 0
        is_suspect = session.is_program or watch.is_replaced
        if is_suspect and not is_resumed and not watch.has_trained:
            values = digests.sample_batch(batch)
            digest = digests.digest_first_step(model, values)
            watch.note_first_step(digest, is_telling=len(values) > 1)
        watch.has_trained = True
        watch.report_fits()

    def _is_seen(self, name: str, tensor: torch.Tensor) -> bool:
        return name in self._seen and self._seen[name][0].data_ptr() == tensor.data_ptr()

    def _report(self, trainer: Trainer, epoch: int) -> None:
        session, rules = self.session, self.session.context.rules
        amend = self._entry_at == _Place(epoch, trainer.global_step, session.count)
        earlier = self._entry if amend else {"epoch": epoch, "step": trainer.global_step}
        entry = earlier | self._fresh(trainer)
        if repr(entry) != repr(earlier):  # As text, in which NaN equals NaN.
            session.record(entry, may_prune=rules.monitor not in earlier, amend=amend)
            self._entry = entry
            self._entry_at = _Place(epoch, trainer.global_step, session.count)
        if rules.prunes:
            session.pruned = trainer.strategy.broadcast(session.pruned)
            trainer.should_stop |= session.pruned

    def _fresh(self, trainer: Trainer) -> dict[str, float]:
        """Return the scalars logged since the last look. Each logging makes a new tensor."""
        fresh = {}
        for name, tensor in trainer.callback_metrics.items():
            value = as_number(tensor) if isinstance(tensor, torch.Tensor) else None
            if value is None:
                continue
            if not self._is_seen(name, tensor):
                fresh[name] = value
                self._seen[name] = tensor, value  # Keeping it keeps its address from being reused.
        return fresh

    def _check_seed(self) -> None:
        """Point out a program that the trial's seed does not reach."""
        # Left alone, PyTorch draws 64 bits, which nobody would type.
        chosen = [seed for seed in (self._first_seed, torch.initial_seed()) if seed < 2**32]
        if chosen[:1] == [self.session.context.seed]:
            return
        fault = f"sets its own seed, {chosen[0]}" if chosen else "sets no seed"
        text = (
            f"The program {fault}, so the sweep's seeds do not reach it. Let it call "
            "lightning.seed_everything() with no argument, or pass it {seed}."
        )
        self.session.send(Notice(text))

    def _note_signal(self, trainer: Trainer) -> None:
        if trainer.received_sigterm:
            self.session.note_signal(signal.SIGTERM)
