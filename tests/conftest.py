import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from lightning_qdaq import trial
from tests import fake_nvml, quick

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="skip each test that starts a process or a Trainer"
    )


def pytest_configure(config):
    if config.option.quick:
        config.pluginmanager.register(quick)


def pytest_ignore_collect(collection_path, config):
    """``-m gpu`` imports only the files with such tests, and so needs no library of the others."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(items):
    """The slow files start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        needed = marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} GPU(s)")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working directory, lock folder, cache and environment variables."""
    before = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    private = tmp_path_factory.mktemp("private")
    os.environ["QDAQ_LOCK_DIR"] = str(private / "locks")
    os.environ["XDG_CACHE_HOME"] = str(private / "cache")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def enter_trial(monkeypatch):
    """``enter_trial(seed=3)`` makes this process a trial's, with no sweep around it."""

    def enter(seed, *, params=None, id="id", attempt=1, checkpoint=None):
        runtime = SimpleNamespace(checkpoint=lambda: checkpoint)
        running = trial.Trial(params or {}, seed, id, "name", Path(), attempt, ["cpu"], 0, runtime)
        monkeypatch.setattr(trial, "_current", running)

    return enter


@pytest.fixture
def fake_gpus(tmp_path_factory, monkeypatch):
    """``fake_gpus(4)`` shows four GPUs to this process and to those of ``tests.processes``."""

    def install(count):
        path = tmp_path_factory.mktemp("nvml") / "machine.json"
        os.environ["FAKE_NVML"] = str(path)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        monkeypatch.setitem(sys.modules, "pynvml", fake_nvml.Nvml())
        return fake_nvml.Machine(path, count)

    return install
