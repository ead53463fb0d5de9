"""Run the groups that are named, or all but pruning, and print a table for each."""

from __future__ import annotations

import argparse
import platform
from importlib import import_module
from importlib.metadata import version

from benchmarks.measure import table
from lightning_qdaq.devices.discovery import visible_gpus
from lightning_qdaq.system.cores import usable_cores

# A name, to the functions that it runs. Their modules are imported late: a launcher's memory is
# measured before this process has mapped torch's libraries, and so shares none of them.
_GROUPS = {
    "launcher": ["launcher:run"],
    "ray": ["launcher:on_ray"],
    "hydra": ["hydra_launcher:run"],
    "command": ["command:run"],
    "data": ["data:run"],
    "components": ["components:run"],
    "pruning": ["pruning:run"],
    "studies": ["studies:run"],
    "freezing": ["freezing:run"],
    "gpu": ["launcher:run_gpu", "data:run_gpu", "components:run_gpu"],
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of: {', '.join(_GROUPS)}")
    groups = parser.parse_args().groups
    if unknown := [name for name in groups if name not in _GROUPS]:
        parser.error(f"{unknown[0]} is none of: {', '.join(_GROUPS)}")
    gpus = visible_gpus()
    if "gpu" in groups and not gpus:
        parser.error("no GPU is visible")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "ray"))
    hardware = (
        f"{usable_cores()} cores ({platform.machine()}), {gpus[0].name if gpus else 'no GPU'}"
    )
    print(f"{hardware}; Python {platform.python_version()}, {libraries}")
    usual = ["launcher", "ray", "hydra", "command", "data", "components", "studies", "freezing"]
    if gpus:
        usual.append("gpu")
    for group in groups or usual:
        figures = []
        for module, function in (entry.split(":") for entry in _GROUPS[group]):
            figures += getattr(import_module(f"benchmarks.{module}"), function)()
        print(f"\n{group}\n\n{table(figures)}", flush=True)


main()
