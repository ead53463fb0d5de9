"""The backends by name."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from lightning_qdaq import checks
from lightning_qdaq.backends.base import Backend
from lightning_qdaq.backends.inline import InlineBackend
from lightning_qdaq.backends.local import LocalBackend
from lightning_qdaq.backends.ray import RayBackend
from lightning_qdaq.backends.slurm import SlurmBackend
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.options import Options

BACKENDS: dict[str, type[Backend]] = {
    "local": LocalBackend,
    "inline": InlineBackend,
    "ray": RayBackend,
    "slurm": SlurmBackend,
}


def find_backend(options: Options) -> Backend:
    """Return the backend that ``options`` names, once it has checked them."""
    checks.one_of("backend", options.backend, list(BACKENDS))
    for name, backend in BACKENDS.items():
        given = [option for option in backend.own_options if getattr(options, option) is not None]
        if given and name != options.backend:
            raise ArgumentError(
                f"{given[0]} needs backend={name!r}, but the backend is {options.backend!r}."
            )
    return BACKENDS[options.backend](options)


def review_jobs(root: Path) -> None:
    """With no launcher in ``root``: note there what has become of the jobs that one has left."""
    for backend in BACKENDS.values():
        backend.review_jobs(root)


def end_jobs(root: Path, trials: Collection[str] | None = None) -> int:
    """With no launcher in ``root``: end the jobs of these trials, or all, and say how many."""
    return sum(backend.end_jobs(root, trials) for backend in BACKENDS.values())
