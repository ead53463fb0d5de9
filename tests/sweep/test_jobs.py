import os
import random
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from lightning_qdaq import (
    Job,
    QdaqError,
    SweepError,
    current_trial,
    get_world_size,
    launch,
    load_results,
    start,
)
from tests.processes import Call, in_process, strays
from tests.sweeping import TERMINAL, announce, announced, die


class Meet(Job):
    """Two of these can only finish if they run at once."""

    def __init__(self, number):
        self.number = number

    def run(self, cuda_device_id):
        announce(self.number)
        announced(self.number ^ 1)
        print("job", self.number, "speaks")
        return {
            "number": self.number,
            "entry": cuda_device_id,
            "mask": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "draws": [random.random(), torch.rand(()).item()],
        }


@pytest.mark.parametrize("entries", [[1, 3], [[0, 1], [2, 3]], [[2], "cpu"]], ids=str)
def test_each_job_gets_an_entry_as_listed_with_the_callers_gpus_visible(entries, fake_gpus):
    fake_gpus(8)
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
    results = Call(start, [Meet(n) for n in range(4)], entries, output=TERMINAL).result()
    seen = [result.metrics for result in results]
    assert [job["number"] for job in seen] == [0, 1, 2, 3]
    assert [job["entry"] for job in seen[:2]] == entries
    assert {job["mask"] for job in seen} == {"4,5,6,7"}
    assert len({draw for job in seen for draw in job["draws"]}) == 8
    assert TERMINAL.read_text().count("speaks") == 4
    assert not Path("runs").exists()


def test_every_job_runs_again_into_the_same_folder():
    def job(entry):
        with open("runs.txt", "a") as file:
            file.write("x")

    for _ in range(2):
        in_process(start, [job, job], ["cpu"], out="out", progress=False)
    assert Path("runs.txt").read_text() == "xxxx"
    assert len(load_results("out")) == 4


def test_a_failed_job_is_raised_after_the_others():
    with pytest.raises(SweepError, match="ZeroDivisionError") as caught:
        in_process(start, [lambda entry: 1 / 0, lambda entry: 2], ["cpu"], progress=False)
    assert caught.value.results[1].score == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: start([Meet], ["cpu"]), "Pass an instance"),
        (lambda: start([Meet(0)], ["cpu"], seeds=[1]), "no option 'seeds'"),
        (lambda: start(Meet(0), ["cpu"]), "list of jobs"),
        (lambda: launch(print, 0), "num_gpus"),
        (lambda: launch(print, 99), "accelerator='cpu'"),
        (lambda: launch(print, 2, args="x"), "tuple"),
        (lambda: launch(print, 2, timeout=5), "timedelta"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def add_up(offset):
    total = torch.tensor(torch.distributed.get_rank() + offset)
    total = total.cuda() if torch.distributed.get_backend() == "nccl" else total
    torch.distributed.all_reduce(total)
    return total.cpu(), get_world_size(), current_trial()


def test_launch_returns_rank_zeros_value():
    result = in_process(launch, add_up, 3, (10,), timedelta(minutes=1), accelerator="cpu")
    assert result == (33, 3, None)


@pytest.mark.gpu(count=2)
def test_launch_on_gpus_uses_nccl():
    assert in_process(launch, add_up, 2, (10,)) == (21, 2, None)


def test_launch_calls_a_single_rank_directly():
    assert launch(os.getpid, 1) == os.getpid()


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [(lambda: {}["key"], KeyError, "key"), (die, QdaqError, "Rank 1 was killed by SIGKILL")],
    ids=["raises", "dies"],
)
def test_launch_raises_the_first_failure_and_ends_the_other_ranks(fault, error, message):
    def main():
        if torch.distributed.get_rank() == 1:
            fault()
        torch.distributed.barrier()

    with pytest.raises(error, match=message):
        Call(launch, main, 2, accelerator="cpu", output=TERMINAL).result()
    assert not strays()
