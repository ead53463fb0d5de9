"""What a cluster's node must have in common with the launcher."""

from __future__ import annotations

import hashlib
import os
import sys
from functools import cache
from pathlib import Path

from lightning_qdaq import __version__

_PACKAGE = Path(__file__).parents[1]


@cache
def describe_build() -> str:
    """Return text that is equal on two machines exactly if they can exchange trials.

    Trials travel as pickles of this package's classes and of the user's bytecode. So the package's
    source and Python's minor version must match. A version number alone would not tell: every
    commit between two releases has the same.
    """
    python = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
    return f"lightning-qdaq {__version__} (source {source_digest(_PACKAGE)}) on {python}"


def source_digest(package: Path) -> str:
    """Digest a package's modules. A checkout and its wheel agree, wherever each lies."""
    modules = []
    # A checkout has two of its subpackages as links.
    for parent, folders, files in os.walk(package, followlinks=True):
        folders[:] = [name for name in folders if name.isidentifier()]
        names = [name for name in files if name.endswith(".py") and name[:-3].isidentifier()]
        modules += [Path(parent, name) for name in names]
    digest = hashlib.sha256()
    for module in sorted(modules):
        digest.update(f"\0{module.relative_to(package).as_posix()}\0".encode())
        digest.update(module.read_bytes())
    return digest.hexdigest()[:12]


def build_mismatch(node: str, nodes_build: str, launchers_build: str) -> str:
    return (
        f"{node} has {nodes_build}, but the launcher has {launchers_build}. Install the same on "
        "both. If the package has changed since the sweep began, start the sweep again."
    )
