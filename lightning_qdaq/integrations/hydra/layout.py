"""Give each trial the folder of its Hydra job.

Hydra numbers jobs by their position in the command, so a second command would give one job's
folder to another. Here a job keeps its first number and folder for good, and when it starts
afresh, its earlier files move aside.
"""

from __future__ import annotations

import itertools
import os
import secrets
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict, read_write

from lightning_qdaq.backends.registry import end_jobs
from lightning_qdaq.integrations.hydra import exchange
from lightning_qdaq.integrations.hydra.jobs import HydraJob
from lightning_qdaq.store.events import Definition, Event, Restored, Shelved
from lightning_qdaq.store.exchange.jobs import job_folders
from lightning_qdaq.store.folder import SweepFolder, TrialLayout
from lightning_qdaq.store.hydra_jobs import JobNumber, read_job_numbers, write_job_numbers
from lightning_qdaq.store.journal import unwritable
from lightning_qdaq.store.record import Record
from lightning_qdaq.system.files import replacing

REPLACED = "replaced"


class JobLayout(TrialLayout):
    """The layout of Hydra's ``hydra.sweep.dir``.

    Attributes:
        jobs: Those of the present batch, by their trials' ids.
    """

    def __init__(self, folder: SweepFolder) -> None:
        self.jobs: dict[str, HydraJob] = {}
        self._root = folder.root
        self._state = folder.state
        self._ownership = folder.ownership
        self._given = read_job_numbers(folder.root)  # By the job's folder.
        self._numbers = {job.number for job in self._given.values()}
        self._homes = {job.trial_id: name for name, job in self._given.items()}
        self._earlier = {record.trial.dir for record in folder.state.records.values()}

    def place(self, events: list[Event]) -> list[Event]:
        known = len(self._given)
        leaving = {event.id for event in events if isinstance(event, Definition | Shelved)}
        self._forget_cluster_jobs({key for key in leaving if key in self._state.records})
        placed = [self._move_files_for(event) for event in events]
        if len(self._given) > known:
            self._ownership.renew()
            write_job_numbers(self._root, self._given)
        return placed

    def prepare(self, record: Record) -> None:
        job, folder = self.jobs[record.trial.id], self._state.folder(record)
        exchange.save_config(folder, self.config(job))
        if not job.overrides_seed and not record.attempts:  # Its retries get the same.
            with replacing(exchange.seed_file(folder)) as draft:
                draft.write_text(f"{secrets.randbits(31)}\n")

    def config(self, job: HydraJob) -> DictConfig:
        """Return the job's config, with the number and the folder that it has here."""
        record = self._state.records[job.id]
        folder = os.path.realpath(self._state.folder(record))
        given = self._given.get(record.trial.dir)
        parent, subdir = _location(job.config, given.number if given else job.position)
        if os.path.realpath(os.path.join(parent, subdir)) != folder:
            subdir = os.path.relpath(folder, os.path.realpath(parent))
        hydra = job.config.hydra
        with read_write(hydra), open_dict(hydra):
            # As plain text: in the job's process, a resolver might give another answer.
            hydra.sweep.dir, hydra.sweep.subdir = parent, subdir
            hydra.runtime.output_dir = os.path.abspath(os.path.join(parent, subdir))
        return job.config

    def _move_files_for(self, event: Event) -> Event:
        if isinstance(event, Definition):
            return self._placed(event)
        if isinstance(event, Shelved):
            record = self._state.records[event.id]
            self._homes.setdefault(event.id, record.trial.dir)
            target = self._set_aside(self._state.folder(record))
            return replace(event, moved_to=os.path.relpath(target, self._root))
        if isinstance(event, Restored):
            shelved = self._state.shelved[event.id][event.index]
            home = self._state.folder(shelved.record)
            try:
                if shelved.moved_to:
                    _move_back(self._root / shelved.moved_to, home)
            except OSError as error:
                raise unwritable(home, error) from error
        return event

    def _placed(self, trial: Definition) -> Definition:
        earlier = self._state.records.get(trial.id)
        if earlier:  # It starts afresh.
            self._set_aside(self._state.folder(earlier))
            return replace(trial, dir=earlier.trial.dir)
        if trial.id not in self._homes:  # Else the journal has lost its line.
            folder, number = self._free_place(self.jobs[trial.id])
            self._given[folder] = JobNumber(trial.id, number)
            self._homes[trial.id] = folder
            self._numbers.add(number)
        return replace(trial, dir=self._homes[trial.id])

    def _free_place(self, job: HydraJob) -> tuple[str, int]:
        """Return a folder and a number that no job has, as near to its position as can be."""
        numbers = (n for n in itertools.count(job.position) if n not in self._numbers)
        number = next(numbers)
        first = folder = self._folder_for(job, number)
        while not self._is_free(folder):
            next_number = next(numbers)
            folder = self._folder_for(job, next_number)
            if folder == first:  # Its name does not follow its number, so it gets a suffix.
                stem = "" if first == os.curdir else f"{first}-"
                names = (f"{stem}{n}" for n in itertools.count(number))
                return next(filter(self._is_free, names)), number
            number = next_number
        return folder, number

    def _forget_cluster_jobs(self, trials: set[str]) -> None:
        """End the cluster jobs of trials that start afresh. They would pass for new attempts."""
        if not trials:
            return
        left = [job for job, ticket in job_folders(self._root) if ticket.trial in trials]
        if left:
            end_jobs(self._root, trials)
        for job in left:
            job.discard()

    def _set_aside(self, folder: Path) -> Path:
        """Move a job's files into ``replaced``, and return where. Jobs within it stay."""
        names = (self._root / REPLACED / f"{folder.name}-{n}" for n in itertools.count(1))
        target = next(name for name in names if not os.path.lexists(name))
        others = {self._root / name for name in (*self._given, *self._earlier)} - {folder}
        try:
            if folder.exists():
                _move(folder, target, sparing=[p for p in others if p.is_relative_to(folder)])
        except OSError as error:
            raise unwritable(target, error) from error
        return target

    def _folder_for(self, job: HydraJob, number: int) -> str:
        path = os.path.join(*_location(job.config, number))
        return os.path.relpath(os.path.realpath(path), self._root)

    def _is_free(self, folder: str) -> bool:
        path = self._root / folder
        is_empty = not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir()))
        return is_empty and folder not in self._given and folder not in self._earlier


def _move(source: Path, target: Path, sparing: Collection[Path]) -> None:
    if source in sparing:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if not any(path.is_relative_to(source) for path in sparing):
        shutil.move(source, target)
        return
    for child in list(source.iterdir()):
        _move(child, target / child.name, sparing)


def _move_back(source: Path, home: Path) -> None:
    if not os.path.lexists(home):
        home.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, home)
        return
    for child in list(source.iterdir()):  # Other jobs' folders have kept it in place.
        _move_back(child, home / child.name)
    source.rmdir()


def _location(config: DictConfig, number: int) -> tuple[str, str]:
    """Give the job ``number``, and return its ``hydra.sweep.dir`` and ``hydra.sweep.subdir``."""
    with read_write(config.hydra), open_dict(config.hydra):
        config.hydra.job.id, config.hydra.job.num = str(number), number
    current: Any = HydraConfig.instance()
    before, current.cfg = current.cfg, config  # For ${hydra:job.num}.
    try:
        return str(config.hydra.sweep.dir), str(config.hydra.sweep.subdir)
    finally:
        current.cfg = before
