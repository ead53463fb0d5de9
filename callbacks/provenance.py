"""Where a run came from: its command line, code, libraries and device."""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

import lightning_qdaq
from lightning_qdaq.trial import current_trial

_OPTIONAL_LIBRARIES = ("pytorch_lightning", "torchmetrics", "torchvision")


def describe_run(seed: int, device: torch.device, world_size: int) -> dict[str, Any]:
    """Return the content of ``run.json``."""
    trial = current_trial()
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "seed": seed,
        "trial": None if trial is None else trial.id,
        "command": _command(),
        "cwd": os.getcwd(),
        "git": _git_state(_code_folder()),
        "host": platform.node(),
        "device": _describe_device(device),
        "world_size": world_size,
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "versions": _versions(),
    }


def summarise(run: Mapping[str, Any]) -> list[str]:
    """Return a description as lines for the log."""
    git = run["git"]
    edits = " with uncommitted changes" if git and git["dirty"] else ""
    return [
        f"Seed {run['seed']}, {run['world_size']} process(es) on {run['device']} ({run['host']})",
        f"Command: {shlex.join(run['command'])}",
        f"Git commit: {git['commit'] if git else 'none'}{edits}",
        "Versions: " + ", ".join(f"{name} {number}" for name, number in run["versions"].items()),
    ]


def _command() -> list[str]:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec is not None and sys.argv[:1] == [spec.origin]:
        return [sys.executable, "-m", spec.name.removesuffix(".__main__"), *sys.argv[1:]]
    return [sys.executable, *sys.argv]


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


def _code_folder() -> Path:
    """Return the script's folder; for a notebook or an installed command, the working one."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or ".").resolve()
    commands = Path(sysconfig.get_path("scripts")).resolve()
    is_installed = "site-packages" in script.parts or script.parent == commands
    return script.parent if script.is_file() and not is_installed else Path.cwd()


def _git_state(folder: Path) -> dict[str, Any] | None:
    # Without optional locks, so that trials which start together never block the user's own git.
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        output = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = output.stdout.decode(errors="replace").split("\n")[:-1]
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    if headers.get("branch.oid", "(initial)") == "(initial)":
        return None
    return {
        "commit": headers["branch.oid"],
        "branch": headers.get("branch.head"),
        "dirty": len(lines) > len(headers),
    }
