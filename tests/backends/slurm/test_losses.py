"""What SLURM does to a job, and what the sweep makes of it."""

import os
import signal
import sys
from pathlib import Path

import pytest

from lightning_qdaq import ArgumentError, QdaqError, load_results
from tests.backends.programs import finish, qdaq, runs, shell, started
from tests.backends.slurm.jobs import job_of, kill, said, status, submit
from tests.processes import wait_until
from tests.sweeping import TERMINAL, statuses

DOWN = 'echo "error: Unable to contact slurm controller (connect failure)" >&2; exit 1'


def test_the_clusters_doings_use_no_retry_and_the_trial_goes_on_from_its_checkpoint(slurm):
    script = (
        'echo "$2" >>resumed; mkdir -p "$1"; echo 1 >"$1"/last.ckpt; '
        "seq -f loss=%g {attempt}; echo {attempt} >>runs-{n}; until [ -e go ]; do sleep 0.1; done"
    )
    call = submit(shell(script, "{dir}/checkpoints", "{checkpoint}"))
    started(0)
    slurm.run("scontrol", "requeue", job_of(0))
    started(0, attempt=2)
    slurm.run("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
    started(0, attempt=3)
    slurm.run("scontrol", "update", f"NodeName={slurm.node}", "State=DOWN", "Reason=test")
    slurm.run("scontrol", "update", f"NodeName={slurm.node}", "State=RESUME")
    started(0, attempt=4)
    assert finish(call) == [("completed", 4)]
    assert runs(0) == [1, 2, 3, 4]
    checkpoint = load_results("out")[0].dir / "checkpoints/last.ckpt"
    assert Path("resumed").read_text().split("\n") == ["", *[str(checkpoint)] * 3, ""]
    assert all(why in TERMINAL.read_text() for why in ("requeued", "pre-empted", "lost its node"))
    assert not slurm.queue()


def test_a_trial_may_outlast_time_limits_only_while_it_makes_progress(slurm):
    # SLURM looks for jobs past their limit twice a minute, which test_page.py waits for. scancel
    # sends the same signals at once.
    slurm.wrap("squeue", 'real "$@" | sed s/CANCELLED/TIMEOUT/')
    script = (  # The last one resumes from the same checkpoint each time.
        '[ {n} = 2 -a ! -e "$1" ] && mkdir "$1" && echo 1 >"$1"/last.ckpt; '
        "[ {n} != 1 ] && seq -f loss=%g {attempt}; "
        "if [ {n}{attempt} != 03 ]; then scancel $SLURM_JOB_ID; exec sleep 1000; fi"
    )
    fn = shell(script, "{dir}/checkpoints", "{checkpoint}")
    call = submit(fn, range(3), retries=3, on_failure="continue")
    assert finish(call) == [("completed", 3), ("failed", 2), ("failed", 3)]
    for trial in load_results("out")[1:]:
        assert "made no progress" in trial.error
        assert "time limit" in trial.error


def test_a_job_that_is_cancelled_killed_or_out_of_memory_is_named_as_such(slurm):
    hog = "import time; x = b'x' * 400_000_000; time.sleep(1000)"
    script = 'echo 1 >runs-{n}; [ {n} = 2 ] && exec "$1" -c "$2"; exec sleep 1000'
    slurm_options = {"mem": "300M"}
    fn = shell(script, sys.executable, hog)
    call = submit(fn, range(3), slurm=slurm_options, on_failure="continue")
    started(0, 1)
    slurm.run("scancel", job_of(0))
    slurm.run("scancel", "--batch", "--signal=USR1", job_of(1))  # As --signal=B:USR1 would.
    said("got SIGUSR1")
    wait_until(lambda: status()[1]["attempts"] == 2 and status()[1]["pid"])
    slurm.run("scancel", "--signal=KILL", job_of(1))
    results = call.result()
    assert statuses(results) == ["failed"] * 3
    assert all("cancelled from outside" in trial.error for trial in results[:2])
    assert "more memory than it had asked for" in results[2].error


def test_a_signal_that_the_user_asked_for_reaches_the_program(slurm):
    script = (
        "trap 'echo loss=2; exit {n}' USR1; echo {attempt} >>runs-{n}; "
        "[ {attempt} = 2 ] || while :; do sleep 0.1; done; echo loss=1"
    )
    call = submit(shell(script), [0, 1], slurm={"signal": "USR1@120"})
    started(0, 1)
    wait_until(lambda: all(trial["pid"] for trial in status()))
    slurm.run("scancel", "--batch", "--signal=USR1", job_of(0), job_of(1))  # As the warning comes.
    ended, resumed = call.result()
    assert (ended.history, ended.attempts) == ([{"loss": 2}], 1)
    assert "warned it of the time limit" in ended.warnings[0]
    assert (resumed.status, resumed.attempts) == ("completed", 2)


def test_a_refusal_is_shown_once_in_sbatchs_words(slurm):
    with pytest.raises(ArgumentError, match="invalid partition specified: nope") as raised:
        submit(ns=range(3), slurm={"partition": "nope"}).result()
    assert (TERMINAL.read_text() + str(raised.value)).count("invalid partition specified") == 1
    assert slurm.calls("sbatch") == 1
    assert "failed" not in statuses(load_results("out"))


def test_a_controller_that_does_not_answer_loses_nothing(slurm):
    timed_out = 'echo "error: Socket timed out on send/recv operation" >&2; exit 1'
    slurm.wrap("sbatch", f'real "$@" >/dev/null; {timed_out}')  # It has got through.
    slurm.wrap("squeue", DOWN)
    call = submit(ns=[0, 1])
    started(0)
    wait_until(lambda: slurm.calls("squeue") >= 2)
    slurm.wrap("sbatch", DOWN)
    slurm.wrap("squeue")
    wait_until(lambda: slurm.calls("sbatch") >= 2)
    slurm.wrap("sbatch")
    started(1)
    os.kill(slurm.controller(), signal.SIGSTOP)
    try:
        polls = slurm.calls("squeue")
        wait_until(lambda: slurm.calls("squeue") > polls)
        Path("go-0").touch()  # Results and requests get through while squeue hangs.
        wait_until(lambda: load_results("out")[0].status == "completed")
        assert "Paused" in qdaq("pause", "out")
    finally:
        os.kill(slurm.controller(), signal.SIGCONT)
    assert finish(call) == [("completed", 1)] * 2
    assert (runs(0), runs(1)) == ([1], [1])
    assert TERMINAL.read_text().count("SLURM does not answer") == 1


def test_a_node_that_lacks_the_folder_is_named(slurm):
    with pytest.raises(QdaqError, match=f"the node {slurm.node} cannot see and write"):
        submit(out=slurm.unshared / "out").result()


def test_a_node_that_lacks_the_environment_is_named(slurm):
    python = slurm.unshared / "python"
    python.symlink_to(sys.executable)
    with pytest.raises(QdaqError, match=rf"(?s)on the node {slurm.node}.*python: not found"):
        submit(python=python).result()
    assert slurm.calls("sbatch") == 1


def test_jobs_whose_end_slurm_does_not_confirm_are_named(slurm, monkeypatch):
    call = submit()
    started(0)
    job = job_of(0)
    kill(call)
    os.kill(slurm.controller(), signal.SIGSTOP)
    try:
        monkeypatch.setattr("lightning_qdaq.backends.slurm.fleet._END_SECONDS", 1)
        refusal = qdaq("stop", "out", "--now", status=2)
        assert f"not confirmed the end of these jobs: {job}" in refusal
    finally:
        os.kill(slurm.controller(), signal.SIGCONT)
