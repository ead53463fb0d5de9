"""Run a job again outside its sweep, for ``qdaq reproduce``."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from omegaconf import open_dict, read_write

from lightning_qdaq.errors import TrialFailure
from lightning_qdaq.integrations.hydra import exchange
from lightning_qdaq.system.files import replacing
from lightning_qdaq.trial import Trial


@dataclass(frozen=True)
class RepeatedJob:
    """Calls ``app`` with the config and the seed of the job in ``original``, in another folder."""

    app: Callable[[Trial], object]
    original: Path

    def __call__(self, trial: Trial) -> object:
        try:
            config = exchange.load(exchange.config_file(self.original))
        except OSError as error:
            raise TrialFailure(f"The job's config cannot be read: {error}") from error
        hydra = config.hydra
        with read_write(hydra), open_dict(hydra):
            hydra.sweep.dir, hydra.sweep.subdir = str(trial.dir.parent), trial.dir.name
            hydra.runtime.output_dir, hydra.runtime.cwd = str(trial.dir), os.getcwd()
        exchange.save_config(trial.dir, config)
        seed = exchange.drawn_seed(self.original)
        if seed is not None:
            with replacing(exchange.seed_file(trial.dir)) as draft:
                draft.write_text(f"{seed}\n")
        return self.app(trial)
