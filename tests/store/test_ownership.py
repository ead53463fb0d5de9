"""One launcher per folder, also where locks do not reach the other launcher."""

import errno
import os
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest

from lightning_qdaq import FolderError, load_results, run_sweep
from lightning_qdaq.store import ownership
from lightning_qdaq.system import locks
from tests.processes import Call, strays, wait_until
from tests.sweeping import TERMINAL, announced, hold, launcher, statuses, sweep


def held(trial):
    hold(f"running-{trial.attempt}")


def refuse(descriptor, shared):
    raise OSError(errno.ENOSYS, "Function not implemented")


def on_a_cluster(lock, node, function, silence=ownership.SILENCE_SECONDS):
    def main():
        locks._try_lock, ownership._machine, ownership.SILENCE_SECONDS = lock, lambda: node, silence
        return function()

    return Call(main, output=TERMINAL)


def launch():
    return run_sweep(held, devices=["cpu"], out="out")


def status():
    return statuses(load_results("out"))


@pytest.mark.parametrize("lock", [lambda *_: True, refuse], ids=["local locks", "no locks"])
@pytest.mark.parametrize("node", ["first", "second"])
def test_a_second_launcher_is_refused_and_the_status_is_right(lock, node):
    first = on_a_cluster(lock, "first", launch)
    announced("running-1")
    with pytest.raises(FolderError, match=f"in use by process {first.process.pid} on "):
        on_a_cluster(lock, node, launch).result()
    assert on_a_cluster(lock, node, status).result() == ["running"]

    first.process.kill()
    wait_until(lambda: not strays())
    assert on_a_cluster(lock, node, status, silence=0).result() == ["interrupted"]
    Path("go").touch()
    assert statuses(on_a_cluster(lock, node, launch, silence=0.1).result()) == ["completed"]


def test_a_launcher_that_was_taken_for_dead_writes_nothing_when_it_wakes():
    first = on_a_cluster(refuse, "first", launch)
    announced("running-1")
    os.kill(first.process.pid, signal.SIGSTOP)
    Path("go").touch()
    on_a_cluster(refuse, "second", launch, silence=1.1).result()
    journal = Path("out/journal.jsonl").read_bytes()
    os.kill(first.process.pid, signal.SIGCONT)
    with pytest.raises(FolderError):
        first.result()
    assert Path("out/journal.jsonl").read_bytes() == journal


@pytest.mark.parametrize(
    ("number", "times"), [(errno.EIO, 1), (errno.ENOENT, 1), (errno.EACCES, 9)]
)
def test_a_passing_error_in_reading_the_claim_does_not_end_the_sweep(monkeypatch, number, times):
    errors, read_bytes = [OSError(number, os.strerror(number))] * times, Path.read_bytes

    def flaky(path):
        if errors:
            raise errors.pop()
        return read_bytes(path)

    with closing(ownership.Ownership(Path.cwd())) as owned:
        monkeypatch.setattr(Path, "read_bytes", flaky)
        while errors:
            owned.renew()
        assert ownership.launcher_of(Path.cwd()) == owned.claim


def test_a_copy_of_a_running_sweep_has_no_launcher():
    call = launcher(held)
    announced("running-1")
    shutil.copytree("out", "copy")
    assert statuses(load_results("copy")) == ["interrupted"]
    Path("go").touch()
    call.result()
    assert statuses(sweep(held, out="copy")) == ["completed"]


@pytest.mark.parametrize("is_renamed", [True, False])
def test_a_folder_that_is_taken_away_ends_the_sweep_and_uses_no_retry(is_renamed):
    call = launcher(held, {"n": [0, 1]}, devices=["cpu"], retries=3)
    announced("running-1")
    os.rename("out", "old") if is_renamed else shutil.rmtree("out")
    with pytest.raises(FolderError, match="was deleted or renamed"):
        call.result()
    assert (os.path.exists("out"), strays()) == (False, [])
    if is_renamed:
        Path("go").touch()
        assert [trial.attempts for trial in sweep(held, {"n": [0, 1]}, out="old")] == [2, 1]
        assert "failed" not in Path("old/journal.jsonl").read_text()
