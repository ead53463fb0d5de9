"""The plugin behind ``--quick``: a test is skipped at the moment that it would become slow."""

import multiprocessing.process
import os
import subprocess

import pytest


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True, scope="session")
def _no_process_or_trainer():
    from lightning.pytorch import Trainer

    def skip(*args, **kwargs):
        pytest.skip("starts a process or a Trainer")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiprocessing.process.BaseProcess, "start", skip)
        patch.setattr(subprocess.Popen, "_execute_child", skip)
        patch.setattr(os, "fork", skip)
        patch.setattr(Trainer, "__init__", skip)
        yield
