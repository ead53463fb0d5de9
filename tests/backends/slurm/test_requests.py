"""What a job asks for, and what it gets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_qdaq import ArgumentError, run_sweep
from lightning_qdaq.backends.slurm.commands import NodeSize, count_gpus, job_id
from lightning_qdaq.backends.slurm.requests import Requests, cluster_slots, refuse_sexagesimal
from tests.backends.programs import HELD, becomes, finish, qdaq, shell, started
from tests.backends.slurm.jobs import job_of, status, submit
from tests.processes import PATIENCE, wait_until


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"slurm": "--time=5"}, "must be a dict"),
        ({"slurm": {"p": "gpu"}}, "long options"),
        ({"slurm": {"time=5 --wrap": "x"}}, "long options"),
        ({"slurm": {"array": "1-3"}}, "cannot set 'array'"),
        ({"slurm": {"arr": "1-3"}}, "in full, as in 'array'"),
        ({"slurm": {"nodes": 2}}, "one task on one node"),
        ({"slurm": {"job_name": "a\nb"}}, "one line"),
        ({"slurm": {"mem": 1.5}}, "must be text"),
        ({"slurm": {"mem-per-cpu": 1, "mem_per_cpu": 2}}, "twice"),
        ({"slurm": {"cpus-per-task": "many"}}, "whole number"),
        ({"slurm": {"gres": "gpu:a100:2"}, "devices": [0]}, "2 GPUs in each job"),
        ({"slurm": {"signal": "KILL@60"}}, "a signal that can be caught"),
        ({"devices": [1, 3]}, "SLURM picks them"),
        ({"trials_per_device": 2}, "must be 1"),
        ({"backend": "local", "slurm": {"time": 5}}, "needs backend='slurm'"),
        ({}, "needs sbatch, which is not on PATH"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(options, words):
    os.environ["PATH"] = ""
    with pytest.raises(ArgumentError, match=words):
        run_sweep(print, out="out", **{"backend": "slurm", **options})
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("options", "slot", "expected"),
    [
        ({}, [2, 3], "--cpus-per-task=6 --gres=gpu:2"),
        ({"nodes": 1, "exclusive": True, "hold": False}, ["cpu"], "--exclusive --cpus-per-task=3"),
        ({"gres": "tmp:9", "cpus_per_task": 8}, [0], "--gres=tmp:9,gpu:1 --cpus-per-task=8"),
        ({"--gpus": "a100:1", "cpus-per-gpu": 4}, [0], "--gpus=a100:1 --cpus-per-gpu=4"),
        ({"exclude": ["a", "b"]}, ["cpu"], "--exclude=a,b --cpus-per-task=3"),
        ({"signal": "SIGUSR1@120"}, ["cpu"], "--signal=B:10@120 --cpus-per-task=3"),
        ({"signal": "R:12"}, ["cpu"], "--signal=RB:12 --cpus-per-task=3"),
    ],
)
def test_a_slot_and_the_options_become_arguments(options, slot, expected):
    arguments = Requests(options).arguments(slot, threads=3, avoid=())
    assert arguments == ["--nodes=1", "--ntasks=1", "--export=ALL", *expected.split()]


def test_a_number_that_yaml_may_have_made_of_a_time_is_refused():
    refuse_sexagesimal({"time": "4:00:00", "time_min": 240, "mem": 14400})
    with pytest.raises(ArgumentError, match=r'14400.*"4:00:00", or "240:00:00"'):
        refuse_sexagesimal({"time": 14400})


def test_auto_fills_a_small_partition_and_is_modest_on_a_large_one():
    def slots(*arguments):
        return [slot.devices for slot in cluster_slots(*arguments)]

    assert slots("auto", [NodeSize(8, 3), NodeSize(8, 2)], 1, 2) == [[0, 1], [2, 3]]
    assert slots("auto", [NodeSize(8, 0)], 4, None) == [["cpu"], ["cpu"]]
    assert len(slots("auto", [NodeSize(64, 8)] * 100, 1, None)) == 16


def test_slurms_own_notations_are_read():
    assert count_gpus("gpu:a100:2(S:0,1),gpu:v100,gpumem:40G,tmp:100") == 3
    assert count_gpus("(null)") == 0
    assert job_id("You have 120 hours left.\n4711;alpha\n") == "4711"


def test_a_job_gets_its_slots_gpus_and_nothing_of_a_job_around_the_launcher(slurm):
    os.environ.update(SLURM_MEM_PER_NODE="7", SQUEUE_PARTITION="urgent", CUDA_VISIBLE_DEVICES="9")
    os.environ.update(SBATCH_EXPORT="NONE", MINE="kept")
    script = (
        '[ "$MINE" = kept ] || exit 1; '
        'echo "$WORLD_SIZE $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS $SLURM_MEM_PER_NODE" >{n}-$RANK; '
        "echo loss=1; echo 1 >runs-{n}; until [ -e go ]; do sleep 0.1; done"
    )
    call = submit(shell(script), [0, 1], devices=[[0, 1], [2, 3]], slurm={"cpus-per-task": 4})
    started(0, 1)
    assert finish(call) == [("completed", 1)] * 2
    seen = [Path(f"{n}-{rank}").read_text().strip() for n in (0, 1) for rank in (0, 1)]
    assert sorted(seen) == ["2 0,1 2", "2 0,1 2", "2 2,3 2", "2 2,3 2"]


def test_users_text_stays_text(slurm):
    text = "x'\"; touch made; $(touch made) `touch made` %j"
    lines = f"{text}\n#SBATCH --hold\ntouch made"
    script = 'printf %s "$1" >got; scontrol write batch_script $SLURM_JOB_ID script; echo loss=1'
    fn = shell(script, "{n}")
    options = {"slurm": {"job-name": text, "comment": lines}}
    calls = [submit(fn, [lines], out=out, **options) for out in (text, "back\\slash %j")]
    for (trial,) in (call.result() for call in calls):
        assert "has started" in (trial.dir / "slurm-1.log").read_text()
    assert Path("got").read_text() == lines
    assert "made" not in Path("script").read_text()
    assert not Path("made").exists()


def test_use_changes_the_number_of_jobs_and_stop_empties_the_queue(slurm):
    call = submit(HELD, range(4), devices=[0], slurm={"cpus-per-task": 4})
    started(0)
    assert "Say how many jobs" in qdaq("use", "out", "auto", status=2)
    qdaq("use", "out", "0,1,2,3")
    started(1)
    wait_until(lambda: status()[3]["job"])
    qdaq("cancel", "out", "n=3")
    becomes("running", "running", "running", "cancelled")
    first = job_of(0)
    qdaq("use", "out", "0", "--now")
    wait_until(lambda: list(slurm.queue()) == [first])
    qdaq("stop", "out", "--now")
    assert [trial.status for trial in call.result()] == ["interrupted"] * 3 + ["cancelled"]
    assert not slurm.queue()


def test_a_sweep_file_runs_with_no_torch_in_the_launcher_and_times_out_as_at_home(slurm):
    Path("sweep.yaml").write_text(
        "command: sleep {n}\ngrid: {n: [0, 1000]}\nout: out\ntimeout: 3\nbackend: slurm\n"
        "slurm: {partition: main, time: 4:00:00}\n"
    )
    program = (
        "import sys; from lightning_qdaq.cli.main import main; "
        "print(main(['run', 'sweep.yaml']), 'torch' in sys.modules)"
    )
    shown = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=PATIENCE)
    assert shown.endswith("1 False\n")
    assert [trial["slot"] for trial in status()] == [[0], [1]]
    assert status()[1]["status"] == "timeout"
