"""Tell Hydra's sweeper how a job has ended."""

from __future__ import annotations

import re
from contextlib import suppress

from hydra import version
from hydra.core.utils import JobReturn, JobRuntime, JobStatus
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from lightning_qdaq.errors import QdaqError, warn
from lightning_qdaq.integrations.hydra import exchange
from lightning_qdaq.integrations.hydra.jobs import overrides_of
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.text import printable


def job_return(config: DictConfig, value: object, *, has_failed: bool = False) -> JobReturn:
    """Return what ``run_job`` would have returned. ``config`` loses its node ``hydra``."""
    hydra = config.hydra
    changes_folder = hydra.job.chdir
    if changes_folder is None:  # Only before Hydra 1.4.
        changes_folder = not version.base_at_least("1.2")
    ended = JobReturn(
        overrides=overrides_of(config),
        cfg=config,
        hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
        working_dir=hydra.runtime.get("output_dir") if changes_folder else hydra.runtime.cwd,
        task_name=JobRuntime.instance().get("name"),
        status=JobStatus.FAILED if has_failed else JobStatus.COMPLETED,
    )
    ended.return_value = value
    with read_write(config), open_dict(config):
        del config["hydra"]
    return ended


def returned_value(trial: TrialResult, score: float | None) -> object:
    """Return what a completed job returned, in this command or an earlier one.

    ``score`` is the number that the journal has of it.
    """
    assert trial.dir is not None
    try:
        return exchange.load(exchange.value_file(trial.dir))
    except Exception as error:  # Its file is gone, or its class.
        if score is None:
            warn(
                f"What the job {trial.name} returned cannot be loaded, so Hydra's sweeper gets "
                f"None in its place: {error}"
            )
        return score


def raised_error(trial: TrialResult) -> Exception:
    """Return a failed job's own exception if it has one, caused by its traceback and log."""
    assert trial.dir is not None
    text = f"The job {trial.name} failed:\n{trial.error}\nLog: {trial.log}"
    failure = QdaqError(printable(text, keep="\n\t"))
    rank = re.search(r"^On rank (\d+):", trial.error or "", re.MULTILINE)
    path = exchange.error_file(trial.dir, trial.attempts, int(rank[1]) if rank else 0)
    if trial.status == "failed":
        with suppress(Exception):  # It crashed, or its exception did not survive pickling.
            original: Exception = exchange.load(path)
            original.__cause__ = failure
            return original
    return failure
