"""Trials that save weights under one path do not get each other's results."""

import os
import pickle
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_qdaq import Command
from lightning_qdaq.errors import TrialFailure
from lightning_qdaq.private import file_access
from lightning_qdaq.runtime.shared_weights import guarding_weights
from tests.sweeping import statuses, sweep


@contextmanager
def as_trial(name, attempt=1):
    """Yields what the attempt tells the launcher."""
    told = []
    Path(name).mkdir(exist_ok=True)
    rules = SimpleNamespace(out=Path.cwd())
    context = SimpleNamespace(rules=rules, id=name, dir=Path(name), attempt=attempt, rank=0)
    with guarding_weights(SimpleNamespace(context=context, send=lambda m, **_: told.append(m))):
        yield told


def through_file(value, path):
    with open(path, "wb") as file:
        torch.save(value, file)


def by_renaming(value, path):
    torch.save(value, f"draft-{os.urandom(4).hex()}")
    os.replace(next(Path().glob("draft-*")), path)


def by_copying(value, path):
    torch.save(value, "a/last.pt")
    shutil.copyfile("a/last.pt", path)


def after_removing(value, path):
    Path(path).unlink(missing_ok=True)
    torch.save(value, path)


def pickled(value, path):
    Path(path).write_bytes(pickle.dumps(value))


WAYS = [
    *[(save, torch.load, "best.pt") for save in (torch.save, through_file, after_removing)],
    (torch.save, torch.load, "net"),
    (by_renaming, torch.load, "net"),
    (by_copying, torch.load, "model_best.pth.tar"),
    (pickled, lambda path: pickle.loads(Path(path).read_bytes()), "model.pkl"),
    (lambda value, path: np.save(path, value), np.load, "weights.npy"),
]


@pytest.mark.parametrize(("save", "load", "path"), WAYS)
def test_a_trial_fails_if_it_loads_what_another_has_put_in_the_place_of_its_own(save, load, path):
    with as_trial("a") as first:
        save(1, path)
        assert load(path) == 1
    with as_trial("b") as second:
        save(2, path)
        assert load(path) == 2
    assert first == []
    assert f"overwrite one another's weights in {Path(path).absolute()}" in second[0].text
    with pytest.raises(TrialFailure, match=rf"{path}.*trial\.dir"), as_trial("a", attempt=2):  # noqa: SIM117
        with pytest.raises(RuntimeError):  # To catch it is no way out.
            load(path)
    with as_trial("a", attempt=3):
        save(3, path)
        assert load(path) == 3


@pytest.mark.parametrize(("save", "load", "path"), WAYS)
def test_equal_content_is_a_shared_download_and_no_fault(save, load, path):
    for name in "ab":
        with as_trial(name) as told:
            save(1, path)
    with as_trial("a", attempt=2) as later:
        assert load(path) == 1
    assert told == later == []


@pytest.mark.parametrize("path", ["train.log", "vocabulary.pkl", "feature_cache.pt"])
def test_logs_and_caches_may_change(path):
    for name, value in [("a", 1), ("b", 2)]:
        with as_trial(name) as told:
            pickled(value, path)
    with as_trial("a", attempt=2):
        Path(path).read_bytes()
    assert told == []


def test_a_download_that_is_under_way_is_not_taken_for_other_content():
    with as_trial("a"):
        file = open("resnet.pth", "wb", buffering=0)  # noqa: SIM115
        file.write(b"half")
    with as_trial("b") as told:
        Path("resnet.pth").write_bytes(b"half and half")
    file.close()
    with as_trial("a", attempt=2):
        Path("resnet.pth").read_bytes()
    assert told == []


def test_a_library_is_watched_also_if_it_is_imported_later(monkeypatch):
    Path("safetensors").mkdir()
    Path("safetensors/__init__.py").touch()
    Path("safetensors/torch.py").write_text(  # Like the real ones, these raise no audit event.
        "import os\n"
        "def serialize_file(data, filename, metadata=None): os.system(f'echo {data} >{filename}')\n"
        "def safe_open(filename, framework): pass\n"
    )
    monkeypatch.syspath_prepend(".")
    for name in ("safetensors", "safetensors.torch"):
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    for name in "ab":
        with as_trial(name):
            import safetensors.torch

            safetensors.torch.serialize_file(name, "model.safetensors")
    with pytest.raises(TrialFailure), as_trial("a", attempt=2):
        safetensors.torch.safe_open("model.safetensors", framework="pt")
    assert file_access._observers == [None]


SCRIPT = """
import os, pickle, sys, time
n = int(sys.argv[1])
while n and not os.path.exists("saved-0"):
    time.sleep(0.02)
with open("best.pkl", "wb") as file:
    pickle.dump(n, file)
open(f"saved-{n}", "w").close()
while not os.path.exists("saved-1"):
    time.sleep(0.02)
with open("best.pkl", "rb") as file:
    print("tested", pickle.load(file))
"""


def test_a_commands_program_is_watched_and_its_trial_is_not_retried():
    Path("train.py").write_text(SCRIPT)
    command = Command([sys.executable, "train.py", "{n}"], scrape={"n": r"tested (\d)"})
    results = sweep(command, {"n": [0, 1]}, retries=1, on_failure="continue")
    assert (statuses(results), results[0].attempts) == (["failed", "completed"], 1)
    assert "best.pkl, but another trial has since replaced" in results[0].error
    assert any("overwrite one another's weights" in text for text in results.warnings)
