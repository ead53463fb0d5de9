"""What only a cluster does. Its GPUs are only declared to Ray."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from lightning_qdaq import Command, load_results, run_sweep
from tests.processes import Call, strays, wait_until
from tests.sweeping import TERMINAL, announce, announced, hold, launcher, statuses, sweep, train

pytestmark = pytest.mark.slow


def test_auto_is_every_gpu_and_the_callers_modules_reach_the_nodes(cluster):
    def main():
        import ray

        sys.path.insert(0, os.getcwd())

        def fn(trial):
            with suppress(FileNotFoundError):
                os.rename("my_module.py", "gone")  # As on a node with no checkout.
            import my_module

            announce(trial.params["n"])
            for other in range(3):
                announced(other)
            place = [os.environ["NODE"], os.environ["CUDA_VISIBLE_DEVICES"]]
            return {"place": place, "answer": my_module.answer(), "pid": os.getpid()}

        ray.init(os.environ.pop("RAY_ADDRESS"), _node_ip_address="127.0.0.1")
        results = run_sweep(fn, {"n": range(4)}, backend="ray")
        wait_until(lambda: ray.available_resources().get("GPU") == 3)
        return results

    Path("my_module.py").write_text("def answer():\n    return 42\n")
    seen = [result.metrics for result in Call(main, output=TERMINAL).result()]
    assert sorted(m["place"] for m in seen[:3]) == [["head", "0"], ["second", "0"], ["second", "1"]]
    assert {m["answer"] for m in seen} == {42}
    assert len({m["pid"] for m in seen}) == 4


def test_a_slot_of_several_stays_on_one_node_and_a_timeout_ends_it(cluster):
    def fn(trial):
        time.sleep(600 * trial.params["hangs"])
        nodes = [None, None]
        torch.distributed.all_gather_object(nodes, os.environ["NODE"])
        return {"nodes": nodes, "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, []))}

    options = {"devices": [["cpu", "cpu"]], "backend": "ray", "on_failure": "continue"}
    (good,) = sweep(fn, {"hangs": 0}, **options)
    (hung,) = sweep(fn, {"hangs": 1}, timeout=1, **options)
    assert hung.status == "timeout"
    assert "most recent call first" in hung.log.read_text()
    assert good.metrics == {"nodes": ["second", "second"], "blocked": []}


def test_a_killed_launcher_leaves_nothing_running_and_the_same_call_resumes(cluster):
    def fn(trial):
        if trial.params["n"] and trial.attempt == 1:
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            hold("running")

    options = {"devices": ["cpu"], "backend": "ray"}
    call = launcher(fn, {"n": [0, 1]}, **options)
    announced("running")
    call.process.kill()
    wait_until(lambda: not strays())
    assert statuses(load_results("out")) == ["completed", "interrupted"]
    assert [r.attempts for r in sweep(fn, {"n": [0, 1]}, **options)] == [1, 2]


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ([1, 3], "Ray picks them"),
        ([0, 1, 2, 3], "asks for 4 GPUs, but the cluster has 3"),
        ([[0, 1, 2]], "needs 3 GPUs on one node, but the largest node has 2"),
    ],
)
def test_devices_that_mean_nothing_on_the_cluster_are_refused(cluster, devices, message):
    with pytest.raises(ValueError, match=message):
        sweep(print, devices=devices, backend="ray")
    assert not Path("out").exists()


@pytest.mark.parametrize("address", ["", "127.0.0.1:{port}"], ids=["unset", "dead"])
def test_without_a_cluster_it_says_how_to_start_one(address):
    pytest.importorskip("ray")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        os.environ["RAY_ADDRESS"] = address.format(port=deaf.getsockname()[1])
        with pytest.raises(ValueError, match="ray start --head"):
            sweep(print, backend="ray")


def test_a_node_that_lacks_the_folder_is_named_before_any_trial(cluster):
    Path("own").mkdir()
    on_own_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none own && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.call([*on_own_disk, "true"]):
        pytest.skip("needs the right to mount")
    program = "import lightning_qdaq as q; q.run_sweep(print, backend='ray', out='own/out')"
    said = subprocess.run([*on_own_disk, sys.executable, "-c", program], capture_output=True).stderr
    assert re.search(rb"FolderError: The node .*127.0.0.1.* cannot see and write .*own/out", said)
    assert b"started" not in said


def test_reports_that_never_arrived_are_warned_of(cluster):
    code = (  # It goes on where its checkpoint would say.
        "from lightning_qdaq.runtime.session import Resumed, current_session; "
        "session = current_session(); session.report(dict(loss=1)); session.send(Resumed({n}))"
    )
    command = Command([sys.executable, "-c", code])
    whole, gapped = launcher(command, {"n": [1, 2]}, backend="ray", devices=["cpu"]).result()
    assert (list(whole.warnings), "were lost" in gapped.warnings[0]) == ([], True)


def test_a_lost_nodes_trials_go_on_elsewhere_from_their_checkpoints(cluster):
    """The last test: it leaves the cluster one node short."""

    def fn(trial):
        def pause(epoch):
            if epoch == 2 and trial.attempt == 1:
                hold(trial.seed)

        return train(trial, pause) | {"node": os.environ["NODE"]}

    options = {"seeds": [0, 1, 2], "devices": ["cpu"] * 3}
    call = launcher(fn, backend="ray", retries=1, **options)
    for seed in options["seeds"]:
        announced(seed)
    # What is still on its way would be lost with the node.
    wait_until(lambda: all(len(trial.history) == 2 for trial in load_results("out")))
    cluster.kill("second")
    Path("go").touch()
    results, unbroken = call.result(), sweep(train, out="unbroken", **options)
    assert [r.metrics["weights"] for r in results] == [r.metrics["weights"] for r in unbroken]
    assert [r.history[:3] for r in results] == [r.history[:3] for r in unbroken]
    assert sorted((r.attempts, r.metrics["node"]) for r in results) == [
        (1, "head"),
        (2, "head"),
        (2, "head"),
    ]
    assert sum("Restoring states" in r.log.read_text() for r in results) == 2
    assert "was lost" in TERMINAL.read_text()
