"""What a job of Hydra's is as a trial: its parameters, its seed, and what counts as its code."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from lightning_qdaq.devices.masks import MASK, ORDER
from lightning_qdaq.errors import warn
from lightning_qdaq.store.identity import encode_params, trial_id
from lightning_qdaq.sweep.planning.space import MAX_SEED, TrialSpec, make_trials

# By these a trial stays on its GPUs, and its ranks find each other.
_PINNED = frozenset(
    f"""
    {MASK} {ORDER} HIP_VISIBLE_DEVICES RANK LOCAL_RANK GROUP_RANK NODE_RANK WORLD_SIZE
    LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID
    """.split()
)
_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")


@dataclass(frozen=True)
class HydraJob:
    """One list of overrides that a sweeper has asked for.

    Attributes:
        position: Its place in this command, from 0. Another command may put it elsewhere.
        config: Composed once, so that an edit during the sweep reaches no job of the batch.
        params: The overrides by their keys, without the seed.
        seed: ``None`` if neither an override nor the config has one.
        overrides_seed: Whether an override gives it. Only then is the job seeded with it.
        settings: What counts as its own code.
        variables: Those that its config reads from the launcher's environment.
    """

    position: int
    config: DictConfig
    params: dict[str, Any]
    seed: int | None
    overrides_seed: bool
    settings: dict[str, str]
    variables: frozenset[str]

    @property
    def id(self) -> str:
        return trial_id(encode_params(self.params), self.seed or 0)

    def trial(self, shown: Collection[str]) -> TrialSpec:
        (trial,) = make_trials(self.params, [self.seed or 0], shown)
        return replace(trial, settings=self.settings)


def read_job(position: int, config: DictConfig, seed_key: str | None) -> HydraJob:
    """Return the job that has this composed config."""
    _keep_pinning(config)
    params = _params(overrides_of(config))
    content: Any = OmegaConf.to_container(config, resolve=False, enum_to_str=True)
    variables = content.pop("hydra")["job"]["env_set"]
    leaves = dict(_leaves(content))
    seed, overrides_seed = None, False
    if seed_key is not None:
        # What cannot seed a generator, such as null or -1, stays a parameter.
        if _is_seed(params.get(seed_key)):
            seed, overrides_seed = params.pop(seed_key), True
        elif seed_key not in params and _is_seed(leaves.get(seed_key)):
            seed = leaves[seed_key]
    # Unresolved, since the time and the job's folder would make every command differ. The order of
    # keys can matter, as among transforms, but not that of the keys which overrides have added.
    added = tuple(f"{key}." for key in (*params, seed_key))
    order = [key for key in leaves if not f"{key}.".startswith(added)]
    text = repr([sorted(leaves.items()), order])
    settings = {"the composed config": text, "hydra.job.env_set": repr(sorted(variables.items()))}
    read = frozenset(_VARIABLE.findall(f"{text} {variables}")) - _PINNED
    for name in sorted(read):
        settings[f"the variable {name}"] = repr(os.environ.get(name))
    return HydraJob(
        position=position,
        config=config,
        params=params,
        seed=seed,
        overrides_seed=overrides_seed,
        settings=settings,
        variables=read.intersection(os.environ).difference(variables),
    )


def overrides_of(config: DictConfig) -> list[str]:
    """Return the job's overrides as they were typed, with their interpolations unresolved."""
    return cast("list[str]", OmegaConf.to_container(config.hydra.overrides.task, resolve=False))


def _params(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the overrides as parameters.

    ``a=1``, ``+a=1`` and ``++a=1`` are one parameter, and one that only reads the trial is none.
    """
    params: dict[str, Any] = {}
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        key, value = override.get_key_element().lstrip("+"), override.value()
        if override.is_delete():
            params[key] = True
        elif not (isinstance(value, str) and re.fullmatch(r"\$\{qdaq:\w+\}", value)):
            params[key] = value
    return params


def _leaves(node: object, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict) and node:
        for key, child in node.items():
            yield from _leaves(child, f"{path}.{key}" if path else str(key))
    else:
        yield path, node


def _is_seed(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value <= MAX_SEED


def _keep_pinning(config: DictConfig) -> None:
    """Remove from ``env_set`` the variables that would take the job off its slot."""
    job = config.hydra.job
    for name in sorted(_PINNED.intersection(job.env_set)):
        with read_write(job), open_dict(job):
            del job.env_set[name]
        if name not in job.env_copy:
            warn(
                f"{name} in hydra.job.env_set is ignored, so that each job stays on its slot. "
                "Remove it, and choose GPUs with hydra.launcher.devices."
            )
