"""Each steering command, on a real sweep that Python has started."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_qdaq import DeviceQueue, load_results
from lightning_qdaq.cli.commands import steer
from lightning_qdaq.cli.main import main
from lightning_qdaq.console.screens import Screen
from lightning_qdaq.store.exchange import requests
from lightning_qdaq.store.ownership import launcher_of
from tests.processes import PATIENCE, is_alive, strays, wait_until
from tests.sweeping import TERMINAL, announced, hold, launcher, statuses, sweep

QDAQ = [sys.executable, "-m", "lightning_qdaq"]
GRID = {"n": [0, 1, 2]}


def held(trial):
    print(f"\x1b[31mtrial {trial.params['n']}\x1b[0m \x1b]0;title\x07")
    hold(f"{trial.params['n']}-{trial.attempt}")
    print("released")
    return trial.params["n"]


@pytest.fixture
def running(fake_gpus):
    """Trial 0 runs on GPU 0 of two, and the others wait."""
    fake_gpus(2)
    call = launcher(held, GRID, devices=[0], retries=0)
    announced("0-1")
    yield call
    call.process.kill()


def finish(call):
    Path("go").touch()
    return [(trial.status, trial.attempts) for trial in call.result()]


def becomes(*expected):
    wait_until(lambda: statuses(load_results("out")) == list(expected))


def test_cancel_ends_running_and_waiting_trials_for_good_and_is_no_failure(running, qdaq):
    first = load_results("out")[0].id
    assert qdaq("cancel", "out", first[:6], "n=1").out == "Cancelled 2 trials.\n"
    announced("2-1")
    assert not is_alive(announced("0-1"))
    assert finish(running) == [("cancelled", 1), ("cancelled", 0), ("completed", 1)]
    assert statuses(sweep(held, GRID)) == ["cancelled", "cancelled", "completed"]
    assert "1 completed" in (shown := qdaq("status", "out").out)
    assert shown.count("cancelled") >= 3
    assert '"request":"cancel ' in Path("out/journal.jsonl").read_text()
    assert qdaq("wait", "out").status == 0


def test_retry_runs_a_cancelled_and_a_failed_trial_again(running, qdaq):
    qdaq("cancel", "out", "n=0")
    os.kill(announced("1-1"), signal.SIGKILL)
    becomes("cancelled", "failed", "running")
    answer = qdaq("retry", "out", "seed=0").out
    assert answer == "2 trials may run again. Left as they are: 1 running.\n"
    assert finish(running) == [("completed", 2), ("completed", 2), ("completed", 1)]


def test_pause_now_frees_the_gpu_and_resume_goes_on_with_no_retry_used(running, qdaq):
    assert "Interrupting 1 trial" in qdaq("pause", "out", "--now").out
    with DeviceQueue([0]).acquire(timeout=PATIENCE):
        becomes("interrupted", "pending", "pending")
    assert "The sweep is paused, as process" in qdaq("status", "out").out
    assert statuses(load_results("out")) == ["interrupted", "pending", "pending"]
    assert qdaq("resume", "out").out == "Resumed.\n"
    assert finish(running) == [("completed", 2), ("completed", 1), ("completed", 1)]


def test_stop_lets_the_running_trial_end_and_run_sweep_returns(running, qdaq):
    assert "1 trial will run to the end" in qdaq("stop", "out").out
    assert "is stopping" in qdaq("resume", "out").err
    assert finish(running) == [("completed", 1), ("pending", 0), ("pending", 0)]
    assert "Stopped: 1 completed, 2 pending. To resume" in TERMINAL.read_text()
    assert qdaq("wait", "out").status == 0


def test_stop_now_interrupts(running, qdaq):
    qdaq("stop", "out", "--now")
    assert statuses(running.result()) == ["interrupted", "pending", "pending"]
    assert not strays()


def test_use_adds_slots_and_takes_them_away(running, qdaq):
    assert "GPU 7 does not exist" in qdaq("use", "out", "7").err
    assert qdaq("use", "out", "0,1").out == "The slots are now GPU 0; GPU 1.\n"
    announced("1-1")
    assert "Interrupting 1 trial" in qdaq("use", "out", "1", "--now").out
    becomes("interrupted", "running", "pending")
    assert finish(running) == [("completed", 2), ("completed", 1), ("completed", 1)]
    assert [trial.slot for trial in load_results("out")] == [[1]] * 3


def test_status_has_the_pid_and_the_silence(running, qdaq):
    os.utime(load_results("out")[0].log, (0, 0))
    wait_until(lambda: '"event":"process"' in Path("out/journal.jsonl").read_text())
    first, second, _ = json.loads(qdaq("status", "out", "--json").out)["trials"]
    assert (first["pid"], second["pid"], second["silent_seconds"]) == (announced("0-1"), None, None)
    assert first["silent_seconds"] > 0
    assert str(first["pid"]) in (shown := qdaq("status", "out").out)
    assert "silent" in shown
    assert "On disk: " in shown


def test_logs_watch_and_wait_follow_the_sweep_to_its_end(running, qdaq):
    assert qdaq("logs", "out").out == "==> n=0 seed=0 <==\ntrial 0 \\x1b]0;title\\x07\n"
    commands = (["logs", "out", "n=0", "--follow"], ["status", "out", "--watch"], ["wait", "out"])
    logs, watch, wait = (
        subprocess.Popen([*QDAQ, *command], stdout=subprocess.PIPE, text=True)
        for command in commands
    )
    assert logs.stdout.readline().startswith("trial 0")
    assert "1 running" in watch.stdout.readline()
    assert wait.poll() is None
    finish(running)
    assert logs.communicate()[0] == "released\n"
    assert "out: 3 completed" in watch.communicate()[0]
    assert (wait.communicate()[0], wait.returncode) == ("out: 3 completed\n", 0)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, 137)])
def test_wait_has_the_status_of_a_launcher_that_was_ended(running, qdaq, number, status):
    os.kill(running.process.pid, number)
    assert qdaq("wait", "out").status == status


def test_a_trial_that_matches_nothing_is_an_error_that_lists_near_ones(running, qdaq):
    answer = qdaq("cancel", "out", "n=0", "n=11")
    assert (answer.status, "No trial matches 'n=11'. The nearest: n=1," in answer.err) == (2, True)
    assert "(n=" in qdaq("logs", "out", "zzz").err
    assert statuses(load_results("out"))[0] == "running"


def test_with_no_launcher_cancel_and_retry_apply_to_the_folder_and_the_rest_say_so(running, qdaq):
    running.process.kill()
    qdaq("wait", "out")
    assert "holds for its next run" in qdaq("cancel", "out", "seed=0").out
    qdaq("retry", "out", "n=1")
    for command in (["pause"], ["resume"], ["use", "0"]):
        answer = qdaq(command[0], "out", *command[1:])
        assert (answer.status, "No sweep is running" in answer.err) == (2, True)
    assert "nothing to stop" in qdaq("stop", "out").out
    Path("go").touch()
    assert statuses(sweep(held, GRID)) == ["cancelled", "completed", "cancelled"]


def test_a_request_that_was_not_answered_never_acts(running, qdaq, monkeypatch):
    monkeypatch.setattr(steer, "PATIENCE_SECONDS", 0.1)
    os.kill(running.process.pid, signal.SIGSTOP)
    assert "has not answered" in qdaq("stop", "out", "--now").err
    assert not list(Path("out").glob("request-*"))
    requests.post(Path("out"), launcher_of(Path("out")).token, requests.Request("stop"))
    running.process.kill()
    running.process.join()
    Path("go").touch()
    assert statuses(sweep(held, GRID)) == ["completed"] * 3
    assert not list(Path("out").glob("request-*"))


def test_someone_who_may_not_write_the_folder_cannot_steer_it(running):
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    os.chmod("out", 0o555)
    answer = subprocess.run([*as_user, *QDAQ, "stop", "out"], capture_output=True, text=True)
    os.chmod("out", 0o755)
    assert (answer.returncode, "Only someone who may write" in answer.stderr) == (2, True)
    assert finish(running) == [("completed", 1)] * 3


def test_inline_answers_during_a_trial_and_refuses_to_end_it(qdaq):
    call = launcher(held, GRID, devices=["cpu"], backend="inline")
    announced("0-1")
    for command in (["cancel", "out", "n=0"], ["pause", "out", "--now"]):
        assert "cannot be ended from outside" in qdaq(*command).err
    assert qdaq("cancel", "out", "n=1").status == 0
    assert finish(call) == [("completed", 1), ("cancelled", 0), ("completed", 1)]


def test_a_detached_sweep_outlives_its_terminal():
    script = "touch started; while [ ! -e go ]; do sleep 0.05; done; exit {n}"
    Path("s.yaml").write_text(f"command: [sh, -c, '{script}']\ngrid: {{n: [0, 1]}}\ndevices: [cpu]")
    shell = f"{' '.join(QDAQ)} run s.yaml --detach --out out; kill -HUP 0"
    said = subprocess.run(
        ["sh", "-c", shell], capture_output=True, text=True, start_new_session=True
    )
    assert "qdaq status out --watch" in said.stdout
    again = subprocess.run(
        [*QDAQ, "run", "s.yaml", "--detach", "--out", "out"], capture_output=True
    )
    assert (again.returncode, b"is in use by process" in again.stderr) == (2, True)
    Path("go").touch()
    assert subprocess.call([*QDAQ, "wait", "out"]) == 1
    assert statuses(load_results("out")) == ["completed", "failed"]
    assert "Finished: 1 completed, 1 failed." in Path("out/launcher.log").read_text()


def test_detach_reports_a_sweep_that_cannot_start():
    Path("t.py").write_text("import no_such_module\ndef train(trial): pass")
    Path("s.yaml").write_text("target: t.py:train\ndevices: [cpu]\nout: out")
    said = subprocess.run([*QDAQ, "run", "s.yaml", "--detach"], capture_output=True, text=True)
    assert (said.returncode, "no_such_module" in said.stderr) == (2, True)


def test_the_live_view_leaves_room_for_the_ranking(running, qdaq, monkeypatch):
    drawn = []
    monkeypatch.setenv("LINES", "18")
    monkeypatch.setattr(Screen, "refresh", 1)
    monkeypatch.setattr(Screen, "draw", lambda _, x: drawn.append(x) or Path("go").touch())
    qdaq("status", "out", "--watch")
    assert len(drawn[0]) < 18
    assert "2 of 3 trials, running and failed first" in "\n".join(drawn[0])


def test_use_warns_of_slots_of_another_size():
    def work(trial):
        return held(trial) if trial.params["n"] == 0 else 1

    call = launcher(work, {"n": [0, 1]}, devices=["cpu"])
    announced("0-1")
    assert main(["use", "out", "[[cpu,cpu]]"]) == 0
    finish(call)
    first, second = load_results("out")
    assert (first.warnings, "ran on 2 devices" in second.warnings[0]) == ((), True)
    assert "slots of a new size" in TERMINAL.read_text()


def test_status_follows_a_link_to_the_folder_and_has_the_pid_of_a_confirming_trial(qdaq):
    def work(trial):
        return held(trial) if trial.seed else 1

    call = launcher(work, {"n": [0]}, devices=["cpu"], confirm=1)
    pid = announced("0-1")
    Path("link").symlink_to("out")

    def shown():
        return json.loads(qdaq("status", "link", "--json").out)

    wait_until(lambda: shown()["confirmation"]["trials"][0]["pid"] == pid)
    assert os.path.getsize("out/journal.jsonl") <= shown()["bytes"]
    finish(call)
