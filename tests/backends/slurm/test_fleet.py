"""What the fleet makes of the controller's answers, on a clock that the test moves."""

import os
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from lightning_qdaq import ArgumentError
from lightning_qdaq.backends.slurm import commands, fleet, job, polling
from lightning_qdaq.backends.slurm.commands import Reply
from lightning_qdaq.store.events import Outcome, Running
from lightning_qdaq.store.exchange.jobs import JobFolder, Ticket


class Controller:
    """Answers each ``squeue`` with ``queue(arguments)``, and each ``sbatch`` with ``refusal``."""

    def __init__(self):
        self.now = 0
        self.polls = []
        self.queue = lambda arguments: listing()
        self.refusal = ""

    def client(self, arguments, output=None):
        if arguments[0] == "squeue":
            self.polls.append(self.now)
        reply = self.queue(arguments) if arguments[0] == "squeue" else Reply(1, "", self.refusal)
        return SimpleNamespace(reply=lambda: reply)

    def run(self, jobs, seconds):
        for _ in range(seconds):
            jobs.step()
            jobs.step()
            self.now += 1


@pytest.fixture
def controller(monkeypatch):
    controller = Controller()
    for module in (commands, fleet, job):
        monkeypatch.setattr(module, "Client", controller.client)
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: controller.now))
    return controller


def listing(*states, name="name-0"):
    return Reply(0, "\n".join(f"7\t{state}\tNone\tnode\t5:00\t{name}" for state in states), "")


def issue(n=0):
    folder = JobFolder.of(Path.cwd(), f"trial-{n}", 1)
    folder.path.mkdir(parents=True)
    ticket = Ticket(f"name-{n}", str(n), str(Path.cwd()), "log", 0, "host", "0")
    folder.issue(ticket)
    return folder, ticket


def running_job():
    folder, _ = issue()
    folder.tell(Running(job="7", pid=1))
    jobs = fleet.Fleet(Path.cwd())
    return jobs, jobs.jobs[0]


@pytest.mark.parametrize("status", [0, 1], ids=["answering", "silent"])
def test_one_squeue_serves_all_jobs_and_the_pause_grows(controller, status):
    for n in range(20):
        issue(n)
    table = "\n".join(f"{n}\tPENDING\tPriority\t\t5:00\tname-{n}" for n in range(20))
    controller.queue = lambda arguments: Reply(status, table, "no answer")
    jobs = fleet.Fleet(Path.cwd())
    controller.run(jobs, 400)
    assert controller.polls == [0, 1, 3, 7, 15, 31, 63, 127, 247, 367]
    assert not any(job.ending for job in jobs.jobs)
    assert {job.place.waits for job in jobs.jobs} == {"sbatch" if status else "Priority"}


def test_a_site_can_set_the_least_pause(controller):
    os.environ[polling.LEAST_PAUSE_VARIABLE] = "200"
    controller.run(running_job()[0], 500)
    assert [later - earlier for earlier, later in pairwise(controller.polls)] == [200, 200]
    os.environ[polling.LEAST_PAUSE_VARIABLE] = "1m"
    with pytest.raises(ArgumentError, match="number of seconds"):
        polling.least_pause()


@pytest.mark.parametrize("error", ["", "squeue: error: Invalid user: 1000"])
def test_a_job_goes_on_however_long_squeue_cannot_look_up_its_user(controller, error):
    def queue(arguments):
        return listing("RUNNING") if "--jobs=7" in arguments else Reply(0, "", error)

    controller.queue = queue
    jobs, running = running_job()
    controller.run(jobs, 600)
    assert running.ending is None
    assert len(controller.polls) < 25


def test_a_job_that_slurm_has_forgotten_is_interrupted(controller):
    forgotten = Reply(1, "", "slurm_load_jobs error: Invalid job id specified")
    controller.queue = lambda arguments: forgotten if "--jobs=7" in arguments else listing()
    jobs, running = running_job()
    controller.run(jobs, 2)
    assert running.ending is None
    controller.run(jobs, 1)
    assert "left the queue without a result" in running.ending.outcome.error


@pytest.mark.parametrize(
    ("states", "said", "error"),
    [
        (["SUSPENDED"], None, None),
        (["REVOKED"], None, None),
        (["REVOKED", "RUNNING"], None, None),
        (["REVOKED", "TIMEOUT"], None, "time limit"),
        (["REVOKED"], Outcome("failed", error="Broken."), "Broken."),
    ],
)
def test_a_job_that_is_suspended_or_on_a_sibling_cluster_is_followed(
    controller, states, said, error
):
    controller.queue = lambda arguments: listing(*states)
    jobs, running = running_job()
    if said:
        running.folder.tell(said)
    controller.run(jobs, 20)
    assert error in running.ending.outcome.error if error else running.ending is None
    assert running.is_gone == bool(error)


@pytest.mark.parametrize(
    ("limit", "own", "others", "seconds", "is_refused"),
    [
        ("AssocMaxSubmitJobLimit", [], ["RUNNING"], 30, True),
        ("AssocMaxSubmitJobLimit", ["COMPLETED"], [], 30, True),
        ("QOSMaxSubmitJobPerUserLimit", ["PENDING"], [], 4000, False),
        ("AssocGrpSubmitJobsLimit", [], [], 30, True),
        ("AssocGrpSubmitJobsLimit", [], ["RUNNING"], 3000, False),
        ("AssocGrpSubmitJobsLimit", [], ["RUNNING"], 4000, True),
    ],
)
def test_a_submit_limit_is_waited_for_only_while_it_can_lift(
    controller, limit, own, others, seconds, is_refused
):
    def queue(arguments):
        return listing(*own, *([] if "--user=0" in arguments else others), name="another")

    controller.queue, controller.refusal = queue, f"sbatch: error: {limit}"
    jobs = fleet.Fleet(Path.cwd())
    jobs.jobs.append(job.SlurmJob(*issue(), ["sbatch"]))
    controller.run(jobs, seconds)
    assert (limit in (jobs.refusal or "")) == is_refused
    assert jobs.jobs[0].is_gone == is_refused
