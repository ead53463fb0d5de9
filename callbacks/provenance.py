"""The record of a run: its seed, command line, code, packages and device."""

from __future__ import annotations

import json
import os
import platform
import shlex
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

import lightning_qdaq
from lightning_qdaq.helpers.args import write_json
from lightning_qdaq.redaction import redact_arguments, redact_text, redact_values
from lightning_qdaq.system import origin
from lightning_qdaq.system.files import replacing
from lightning_qdaq.trial import current_trial

_OPTIONAL_LIBRARIES = ("pytorch_lightning", "torchmetrics", "torchvision")
_RUN, _ARGS, _DIFF = "run.json", "args.txt", "diff.patch"


class RunRecord:
    """The files of one run in a log folder. A later run there has ``run-2.json``, and so on."""

    def __init__(self, folder: Path, args: Mapping[str, Any] | None) -> None:
        self.folder = folder
        self._args = None if args is None else redact_values(args)
        self._number = 1
        while not self._claim():
            self._number += 1

    def write(self, seed: int, trainer: lightning.Trainer) -> list[str]:
        """Write the files, and return a summary as lines for the log."""
        run = _describe_run(seed, trainer)
        if run["git"] and run["git"]["dirty"]:
            run["diff"] = self._path(_DIFF).name
            patch = redact_text(origin.uncommitted_diff(origin.code_folder()))
            with replacing(self._path(_DIFF), private=True) as draft:
                draft.write_bytes(patch.encode())
        write_json(self._path(_RUN), run)
        lines = _summarise(run)
        if self._args is not None:
            write_json(self._path(_ARGS), self._args)
            lines.append(f"Arguments: {json.dumps(self._args, ensure_ascii=False)}")
        return [*lines, f"Record: {self._path(_RUN)}"]

    def _claim(self) -> bool:
        """Take this number, unless another run has it or takes it at the same moment."""
        if self._path(_DIFF).exists() or self._has_other_args():
            return False
        try:
            self._path(_RUN).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _has_other_args(self) -> bool:
        """Whether a file of ``save_args`` is in the way."""
        path = self._path(_ARGS)
        if self._args is None or not path.exists():
            return False
        return path.read_bytes().split() != json.dumps(self._args, indent=2).encode().split()

    def _path(self, name: str) -> Path:
        path = self.folder / name
        return path if self._number == 1 else path.with_stem(f"{path.stem}-{self._number}")


def _describe_run(seed: int, trainer: lightning.Trainer) -> dict[str, Any]:
    trial, git = current_trial(), origin.git_state(origin.code_folder())
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "seed": seed,
        "trial": None if trial is None else trial.id,
        "command": redact_arguments(origin.command_line()),
        "cwd": os.getcwd(),
        "git": git and {"commit": git.commit, "branch": git.branch, "dirty": git.is_dirty},
        "diff": None,
        "host": platform.node(),
        "device": _describe_device(trainer.strategy.root_device),
        "world_size": trainer.world_size,
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "versions": _versions(),
        "packages": origin.installed_packages(),
    }


def _summarise(run: Mapping[str, Any]) -> list[str]:
    git = run["git"]
    edits = " with uncommitted changes" if git and git["dirty"] else ""
    return [
        f"Seed {run['seed']}, {run['world_size']} process(es) on {run['device']} ({run['host']})",
        f"Command: {shlex.join(run['command'])}",
        f"Git commit: {git['commit'] if git else 'none'}{edits}",
        "Versions: " + ", ".join(f"{name} {number}" for name, number in run["versions"].items()),
    ]


def _versions() -> dict[str, str]:
    loaded = [sys.modules[name] for name in _OPTIONAL_LIBRARIES if name in sys.modules]
    versions = {"python": platform.python_version()}
    for module in (lightning_qdaq, lightning, torch, np, *loaded):
        versions[module.__name__] = str(module.__version__)
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    return versions


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} - {torch.cuda.get_device_name(device)}"
    return str(device)
