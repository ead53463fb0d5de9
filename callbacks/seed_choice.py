"""Which seed a run has: the one given, the one in force, or a new one."""

from __future__ import annotations

import copy
import os
import secrets
import zlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_qdaq.callbacks.base import is_named
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.helpers.distributed import has_group
from lightning_qdaq.helpers.seeding import checked_seed, set_seed
from lightning_qdaq.private.cpython import calling_frames
from lightning_qdaq.private.pytorch import default_store
from lightning_qdaq.trial import current_trial

# The seed that an ExperimentSetup has put in force. That of a later run may take its place.
_own_seed: int | None = None


def seed_in_force() -> int | None:
    """Return the seed of ``seed_everything`` or of the environment, if there is one."""
    text = os.environ.get("PL_GLOBAL_SEED")
    try:
        return None if text is None else checked_seed(int(text))
    except ValueError as error:
        raise ArgumentError(
            f"PL_GLOBAL_SEED is {text!r}. Unset it, or set it to an integer from 0 to {2**32 - 1}."
        ) from error


def has_been_applied(seed: int) -> bool:
    """Whether this process was seeded, rather than only inheriting the variable."""
    return current_trial() is not None or torch.initial_seed() == seed


def apply_seed(seed: int) -> None:
    set_seed(seed)
    claim_seed_in_force()


def claim_seed_in_force() -> None:
    global _own_seed
    _own_seed = seed_in_force()


def refuse_another_seed(seed: int) -> None:
    """Refuse ``seed`` if the user has chosen another one, which it would overrule."""
    cli = _running_cli()
    if cli is not None:
        other, source = _seed_of_cli(*cli), "LightningCLI's seed_everything"
    else:
        other, source = _seed_of_script(), "seed_everything or PL_GLOBAL_SEED"
    if other not in (None, seed):
        raise ArgumentError(
            f"ExperimentSetup has seed {seed}, but {source} has seed {other}. Give the seed in one "
            "place: with none of its own, ExperimentSetup keeps the other."
        )
    if cli is not None:  # So that the config which it saves repeats the run.
        _config_of(cli[0])["seed_everything"] = seed


def _seed_of_script() -> int | None:
    seed, trial = seed_in_force(), current_trial()
    if seed is None or seed == _own_seed or (trial is not None and seed == trial.seed):
        return None
    # A rank that Lightning has started inherits the seed from a later line of the script.
    is_inherited = os.environ.get("LOCAL_RANK", "0") != "0" and not has_been_applied(seed)
    return None if is_inherited else seed


def _running_cli() -> tuple[Any, Any] | None:
    """Return the LightningCLI that is building its callbacks, and its ``args``."""
    for frame in calling_frames():
        is_in_cli = frame.f_globals.get("__name__", "").endswith(".cli")
        if is_in_cli and frame.f_code.co_name == "__init__":
            cli = frame.f_locals.get("self")
            if is_named(cli, "LightningCLI") and "args" in frame.f_locals:
                return cli, frame.f_locals["args"]
    return None


def _seed_of_cli(cli: Any, args: Any) -> int | None:
    """Return the number that it was given. By now it has put one in the place of ``True`` too."""
    twin = copy.copy(cli)
    twin.parse_arguments(cli.parser, args)
    given = _config_of(twin).get("seed_everything")
    return None if isinstance(given, bool) else given


def _config_of(cli: Any) -> Any:
    return cli.config[cli.subcommand] if cli.subcommand else cli.config


def draw_seed() -> int:
    """Return a new seed, the same on all ranks that a known launcher started together.

    The ranks must agree now and not only once ``fit`` connects them: scripts split their data in
    between.
    """
    environment = os.environ
    drawn = secrets.randbelow(2**31)
    store = _shared_store()
    if store is not None:
        return int(store.compare_set("lightning_qdaq/seed", "", str(drawn)))
    if "SLURM_STEP_ID" in environment and environment.get("SLURM_NTASKS", "1") != "1":
        step = f"{environment.get('SLURM_JOB_ID')}.{environment['SLURM_STEP_ID']}"
        return zlib.crc32(step.encode()) % 2**31
    return drawn


def _shared_store() -> Any:
    if has_group():
        return default_store()
    if dist.is_available() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun serves this store before it starts the ranks; the group will meet in it too.
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return dist.TCPStore(address, port, timeout=timedelta(minutes=1))  # type: ignore[attr-defined]
    return None
