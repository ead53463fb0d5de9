"""The plugin behind ``--quick``: a test is skipped at the moment that it would become slow."""

import functools
import multiprocessing.process
import os
import subprocess

import pytest

_REASON = "starts a process or a Trainer"
_skips = []


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """An inline trial catches the skip, and would fail its test with it."""
    _skips.clear()
    try:
        return (yield)
    finally:
        if _skips:
            pytest.skip(_REASON)


@pytest.fixture(autouse=True, scope="session")
def _no_process_or_trainer():
    from lightning.pytorch import Trainer

    def skip(*args, **kwargs):
        _skips.append(_REASON)
        pytest.skip(_REASON)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiprocessing.process.BaseProcess, "start", skip)
        patch.setattr(subprocess.Popen, "_execute_child", skip)
        patch.setattr(os, "fork", skip)
        # With the Trainer's signature, which LightningCLI reads.
        patch.setattr(
            Trainer, "__init__", functools.wraps(Trainer.__init__)(lambda *_, **__: skip())
        )
        yield
