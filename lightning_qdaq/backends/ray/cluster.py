"""The Ray cluster: join it, see what it offers, and check that its nodes can run trials."""

from __future__ import annotations

import logging
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lightning_qdaq.backends.build import build_mismatch, describe_build
from lightning_qdaq.backends.ray.requests import Resources
from lightning_qdaq.errors import ArgumentError, FolderError, QdaqError, warn

try:
    import ray
except ModuleNotFoundError as error:
    raise ArgumentError("backend='ray' needs Ray. Install it with: pip install ray") from error
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_HOW_TO_START = (
    "Start one with `ray start --head`, add machines with `ray start --address=HOST:PORT`, and set "
    "RAY_ADDRESS=HOST:PORT. Or call ray.init() before the sweep."
)
_CONNECT_SECONDS = 5.0
_APPEAR_SECONDS = 5.0  # A network file system shows a new file with a delay.


@dataclass(frozen=True)
class RayNode:
    id: str
    name: str
    resources: Resources

    @property
    def placement(self) -> dict[str, Any]:
        """Ray's options for work that runs here, and takes nothing from the trials."""
        strategy = NodeAffinitySchedulingStrategy(self.id, soft=False)
        return {"num_cpus": 0, "scheduling_strategy": strategy}


@contextmanager
def joined() -> Iterator[None]:
    """Use the caller's connection, or for the length of the block one to ``RAY_ADDRESS``."""
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        raise ArgumentError(f"backend='ray' needs a cluster. {_HOW_TO_START}")
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.port:  # Ray itself would keep trying for minutes.
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError) as error:
        raise ArgumentError(
            f"No cluster answers at RAY_ADDRESS={address}: {error}. {_HOW_TO_START}"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def living_nodes() -> list[RayNode]:
    return [
        RayNode(
            node["NodeID"],
            f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:8]})",
            Resources(*(int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))),
        )
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]


def check_nodes(nodes: Sequence[RayNode], out: Path, cwd: str) -> dict[str, str]:
    """Refuse a node that cannot run trials. Return each node's working directory, by its id."""

    # Nested, so that it travels whole, to a node that may lack this package.
    def look(token: str, folder: str, patience: float) -> tuple[str, bool, bool]:
        import importlib
        import os
        import time

        try:
            build = importlib.import_module("lightning_qdaq.backends.build").describe_build()
        except ImportError as error:
            is_absent = error.name == "lightning_qdaq"
            build = "no lightning-qdaq" if is_absent else f"an unfit lightning-qdaq ({error})"
        deadline, shared = time.monotonic() + patience, os.path.dirname(token)
        while not os.path.exists(token) and time.monotonic() < deadline:
            time.sleep(0.1)
        return build, os.path.exists(token) and os.access(shared, os.W_OK), os.path.isdir(folder)

    task: Any = ray.remote(look)
    answers = {}
    with tempfile.NamedTemporaryFile(prefix=".probe-", dir=out) as token:
        calls = [
            task.options(**n.placement).remote(token.name, cwd, _APPEAR_SECONDS) for n in nodes
        ]
        for node, call in zip(nodes, calls, strict=True):
            with suppress(RayError):  # A node that has just been lost runs no trial either.
                try:
                    answers[node] = ray.get(call)
                except RayTaskError as error:
                    raise QdaqError(f"The node {node.name} cannot run trials: {error}") from error
    for node, (build, shares_out, has_cwd) in answers.items():
        if build != describe_build():
            raise QdaqError(build_mismatch(f"The node {node.name}", build, describe_build()))
        if not shares_out:
            raise FolderError(
                f"The node {node.name} cannot see and write {out}. Pass an out on a filesystem "
                "that all nodes share, under the same path."
            )
        if not has_cwd:
            warn(f"The node {node.name} lacks the folder {cwd}, so its trials run in {out}.")
    return {node.id: cwd if has_cwd else str(out) for node, (_, _, has_cwd) in answers.items()}
