"""Whatever happens to the launcher, no process stays, no lock is held and no result is lost."""

import atexit
import os
import pty
import resource
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from lightning_qdaq import DeviceQueue, FolderError, load_results, run_sweep
from tests.processes import PATIENCE, Call, in_process, is_alive, strays, wait_until
from tests.sweeping import TERMINAL, announce, announced, hold, launcher, statuses, sweep, train

GRID = {"n": [0, 1, 2]}


def second_waits(trial):
    if trial.params["n"] == 1:
        hold("second")
    return trial.params["n"]


def test_ctrl_c_interrupts_says_how_to_go_on_and_reaches_the_caller():
    call = launcher(second_waits, GRID, devices=["cpu"])
    announced("second")
    os.kill(call.process.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        call.result()
    assert statuses(load_results("out")) == ["completed", "interrupted", "pending"]
    assert "run the same call again with out=" in TERMINAL.read_text()
    assert not strays()

    Path("go").touch()
    assert [r.attempts for r in sweep(second_waits, GRID)] == [1, 2, 1]
    assert "Keeping 1 trial" in TERMINAL.read_text()


def test_sigterm_interrupts_and_then_ends_the_caller():
    call = launcher(second_waits, GRID, devices=["cpu"])
    announced("second")
    call.process.terminate()
    call.process.join(PATIENCE)
    assert call.process.exitcode == -signal.SIGTERM
    assert statuses(load_results("out")) == ["completed", "interrupted", "pending"]
    assert not strays()


def test_closing_the_terminal_interrupts():
    def in_terminal(name):
        os.setsid()
        descriptor = os.open(name, os.O_RDWR)  # A session's first terminal becomes its own.
        for stream in (0, 1, 2):
            os.dup2(descriptor, stream)
        run_sweep(second_waits, GRID, devices=["cpu"], out="out")

    window, terminal = pty.openpty()
    call = Call(in_terminal, os.ttyname(terminal))
    announced("second")
    os.close(terminal)
    os.close(window)
    call.process.join(PATIENCE)
    assert call.process.exitcode == -signal.SIGHUP
    assert statuses(load_results("out")) == ["completed", "interrupted", "pending"]
    assert not strays()


def test_a_second_ctrl_c_does_not_wait_for_the_grace_period():
    def stubborn(trial):
        signal.signal(signal.SIGTERM, lambda *_: announce("asked"))
        hold("running")

    def with_endless_grace():
        from lightning_qdaq.system import signals

        signals.STOP_GRACE = 600
        run_sweep(stubborn, devices=["cpu"], out="out")

    call = Call(with_endless_grace, output=TERMINAL)
    announced("running")
    os.kill(call.process.pid, signal.SIGINT)
    assert is_alive(announced("asked"))
    os.kill(call.process.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        call.result()
    assert not strays()


def test_a_killed_launcher_leaves_no_process_and_holds_the_gpu_only_until_they_are_gone(fake_gpus):
    fake_gpus(1)

    def fn(trial):
        if trial.params["n"] == 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            subprocess.Popen(["sleep", "600"], start_new_session=True, env={})
        return second_waits(trial)

    call = launcher(fn, GRID, devices=[0])
    trial = announced("second")
    call.process.kill()
    with DeviceQueue([0]).acquire(timeout=PATIENCE):
        assert not is_alive(trial)
    wait_until(lambda: not strays())
    assert statuses(load_results("out")) == ["completed", "interrupted", "pending"]

    Path("go").touch()
    results = sweep(fn, GRID, devices=[0])
    assert [(r.score, r.attempts) for r in results] == [(0, 1), (1, 2), (2, 1)]


def test_a_result_that_the_launcher_died_before_recording_is_kept():
    def fn(trial):
        atexit.register(announce, "returned")
        hold("running")
        trial.report(loss=0.5)
        return 42

    call = launcher(fn)
    announced("running")
    os.kill(call.process.pid, signal.SIGSTOP)
    Path("go").touch()
    announced("returned")
    call.process.kill()
    wait_until(lambda: not strays())
    for (result,) in (load_results("out"), sweep(fn)):
        assert (result.status, result.score, result.attempts) == ("completed", 42, 1)
        assert result.history == [{"loss": 0.5}]


def test_preemption_signals_every_process_and_counts_as_no_failure():
    def with_endless_patience():
        from lightning_qdaq.process import supervisor

        supervisor._PREEMPTION_SECONDS = 600
        run_sweep(fn, devices=["cpu"], out="out")

    def fn(trial):  # Lightning heeds SIGTERM between batches.
        train(trial, lambda epoch: announce("fit") or time.sleep(0.05), max_epochs=-1)

    call = Call(with_endless_patience, output=TERMINAL)
    announced("fit")
    everyone = psutil.Process(call.process.pid).children(recursive=True)
    for process in reversed(everyone):
        process.terminate()
    call.process.terminate()
    call.process.join(PATIENCE)
    assert statuses(load_results("out")) == ["interrupted"]
    assert not strays()


def test_a_second_launcher_is_refused_with_the_first_ones_process_id():
    first = launcher(second_waits, GRID)
    announced("second")
    with pytest.raises(FolderError, match=f"in use by process {first.process.pid} "):
        sweep(second_waits, GRID)
    assert load_results("out")[1].status == "running"
    Path("go").touch()
    assert statuses(first.result()) == ["completed"] * 3


@pytest.mark.parametrize("backend", ["local", "inline"])
def test_a_full_disk_is_a_clear_error_and_the_sweep_can_go_on(backend):
    def fn(trial):
        trial.report(padding="x" * 200_000)
        return trial.params["n"]

    def on_a_small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        run_sweep(fn, {"n": range(8)}, devices=["cpu"], out="out", backend=backend, progress=False)

    with pytest.raises(FolderError, match=r"Cannot write .*journal\.jsonl: .* is kept"):
        Call(on_a_small_disk, output=TERMINAL).result()
    assert not strays()
    assert 0 < statuses(load_results("out")).count("completed") < 8
    assert not load_results("out").failed
    assert [r.score for r in sweep(fn, {"n": range(8)})] == list(range(8))


def test_a_sweep_runs_from_a_thread():
    def in_thread():
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor() as pool:
            return pool.submit(run_sweep, lambda trial: 3, devices=["cpu"], progress=False).result()

    assert in_process(in_thread)[0].score == 3
