import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lightning_qdaq import DeviceQueue, MeanAccumulator, TrialResult
from lightning_qdaq.cli.commands import doctor
from lightning_qdaq.doctor import examination, machine
from lightning_qdaq.doctor.findings import NAMES
from lightning_qdaq.process.group import RankGroup
from tests.fake_nvml import uuid
from tests.processes import Call, in_process, strays

TESTS = Path(__file__).parents[1]
PATIENT = 3000  # Seconds, so that no machine is too slow.

LEAN = f"""
import contextlib, functools, importlib.metadata, io, sys

ABSENT = ("ruamel", "ruamel.yaml", "scipy", "optuna", "ray")
sys.modules.update(dict.fromkeys(ABSENT))
find = importlib.metadata.Distribution.from_name
importlib.metadata.Distribution.from_name = lambda name: find(name + "-absent" * (name in ABSENT))

import lightning, torch._dynamo, torchvision  # Once, for the sweeps to fork and the tests to use.
from lightning_qdaq.cli import main
from lightning_qdaq.cli.commands import doctor

doctor.examine = functools.partial(doctor.examine, seconds={PATIENT})
with open("doctor.json", "w") as file, contextlib.redirect_stdout(file):
    assert main.main(["doctor", "--json"]) == 0

import pytest

sys.exit(pytest.main(["--collect-only", "-q", "-m", "gpu", "-pno:cacheprovider", sys.argv[1]]))
"""


def test_the_doctor_and_the_gpu_tests_need_no_yaml_scipy_optuna_or_ray():
    os.environ.update(CUDA_VISIBLE_DEVICES="", TMPDIR=os.getcwd())
    run = subprocess.run([sys.executable, "-c", LEAN, TESTS], capture_output=True, text=True)
    checks = json.loads(Path("doctor.json").read_text() or run.stderr)["checks"]
    assert [check["name"] for check in checks] == list(NAMES)
    assert {check["name"]: check["status"] for check in checks} == {
        **dict.fromkeys(("driver", "pinning", "peak memory", "nccl"), "skipped"),
        **dict.fromkeys(("lock folder", "timer", "metric", "loader", "resume", "gloo"), "passed"),
    }, checks
    assert all(check["detail"] for check in checks)
    assert "SIGKILL" not in run.stderr
    assert not list(Path().glob("qdaq-doctor-*"))
    assert run.returncode == 0, run.stdout + run.stderr
    assert test_the_doctor_passes_on_real_gpus.__name__ in run.stdout


@pytest.mark.gpu
def test_the_doctor_passes_on_real_gpus(tmp_path):
    findings = in_process(lambda: list(examination.examine(tmp_path, PATIENT)))
    assert [finding for finding in findings if finding.status == "failed"] == []
    assert findings[NAMES.index("pinning")].status == "passed"


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine where CUDA is unusable")
def test_gpus_that_pytorch_cannot_use_fail_with_the_remedy(fake_gpus, tmp_path):
    def first_three():
        return list(zip(range(3), examination.examine(tmp_path, PATIENT), strict=False))

    fake_gpus(2)
    (_, driver), _, (_, pinning) = in_process(first_three)
    assert (driver.status, driver.detail) == ("passed", "It shows 2 x Stand-in GPU.")
    assert pinning.status == "failed"
    assert "install the build of PyTorch that fits the driver" in pinning.detail


def test_a_gpu_that_is_not_the_locked_one_is_named_and_the_others_go_on(fake_gpus, tmp_path):
    def main():
        from lightning_qdaq.doctor import probes

        def stand_in(trial):
            return {"detail": "", "weights": "", "bytes": 0}

        for name in ("timer", "metric", "loader", "unbroken", "resume", "peak_memory", "ranks"):
            setattr(probes, name, stand_in)
        probes._uuids = lambda: [os.environ["CUDA_VISIBLE_DEVICES"].replace(uuid(0), uuid(2))]
        torch.version.cuda, torch.ones = "12", lambda size, device: torch.tensor([1] * size)
        RankGroup.join = RankGroup.leave = lambda *_: None
        torch.cuda.synchronize = lambda index: None
        return {finding.name: finding for finding in examination.examine(tmp_path, PATIENT)}

    fake_gpus(3)
    found = in_process(main)
    assert found["pinning"].status == "failed"
    assert f"On GPU 0: The trial locked {uuid(0)}, but CUDA" in found["pinning"].detail
    assert found["pinning"].detail.endswith("Passed: GPUs 1,2.")
    assert (found["timer"].status, found["timer"].detail) == ("passed", "On GPU 1: ")
    assert (found["nccl"].detail, found["gloo"].status) == ("On GPUs 1,2: ", "skipped")


def test_a_wrong_number_fails_its_check(tmp_path):
    def main():
        MeanAccumulator.compute = lambda self: torch.tensor(7.0)
        (result,) = examination._Trials(tmp_path, PATIENT).run(["metric"], ["cpu"])
        return examination._judge("metric", result)

    finding = in_process(main)
    assert finding.status == "failed"
    assert "is 7.0 instead of" in finding.detail


def test_a_broken_driver_or_lock_folder_fails_and_sets_the_exit_status(
    fake_gpus, monkeypatch, capsys
):
    fake_gpus(1).set(broken=True)
    Path("file").touch()
    os.environ["QDAQ_LOCK_DIR"] = "file/locks"
    monkeypatch.setattr(doctor, "examine", lambda folder: examination.examine(folder, 0))
    assert doctor.execute(as_json=False) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert "FAILED driver The NVIDIA driver does not work" in output
    assert "FAILED lock folder" in output
    assert "QDAQ_LOCK_DIR" in output
    assert output.endswith("0 passed, 2 failed, 8 skipped.")


def test_it_takes_no_gpu_that_is_held_and_says_by_whom(fake_gpus):
    fake_gpus(2)
    gpus = machine.check_driver()[1]
    with DeviceQueue([0]).acquire():
        free, why = machine.free_gpus(gpus, 0)
    assert free == gpus[1:]
    assert "GPU 0 is held by the script" in why


def test_it_ends_in_time_when_its_gpu_is_taken_meanwhile(fake_gpus, tmp_path):
    fake_gpus(1)
    with DeviceQueue([0]).acquire():
        call = Call(lambda: examination._Trials(tmp_path, 1).run(["pinning"], [0]), output="log")
        assert call.result() == [None]
    assert not strays()


@pytest.mark.parametrize(("peak", "status"), [(None, "skipped"), (99, "failed"), (100, "passed")])
def test_peak_memory_must_cover_what_the_trial_held(peak, status):
    result = TrialResult("id", "name", "config", {}, 0, "completed", slot=[0], peak_memory=peak)
    result = replace(result, metrics={"detail": "", "bytes": 100})
    assert examination._judge_memory(result).status == status
