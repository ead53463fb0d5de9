"""The numbers of a Hydra sweep's jobs, by which people name them."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from lightning_qdaq.errors import FolderError
from lightning_qdaq.store import paths
from lightning_qdaq.store.journal import unwritable
from lightning_qdaq.system.files import replacing


class JobNumber(NamedTuple):
    trial_id: str
    number: int


def read_job_numbers(root: Path) -> dict[str, JobNumber]:
    """Return the trial and the number of each job folder. Any other sweep has none."""
    path = root / paths.HYDRA_JOBS
    try:
        jobs = json.loads(path.read_bytes())
        return {name: JobNumber(str(key), int(number)) for name, (key, number) in jobs.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise FolderError(
            f"Cannot read {path}: {error}. Delete it to go on. Jobs keep their folders, but one "
            "that resumes may get another hydra.job.num."
        ) from error


def write_job_numbers(root: Path, jobs: Mapping[str, JobNumber]) -> None:
    path = root / paths.HYDRA_JOBS
    try:
        with replacing(path) as draft, draft.open("w") as file:
            json.dump(jobs, file)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise unwritable(path, error) from error
