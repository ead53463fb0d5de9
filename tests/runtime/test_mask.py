"""Code that sets ``CUDA_VISIBLE_DEVICES`` itself."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from lightning_qdaq import Command, start
from lightning_qdaq.command.mask_watch import watching_program
from lightning_qdaq.devices.masks import MASK
from lightning_qdaq.errors import TrialFailure
from lightning_qdaq.runtime import mask
from tests.fake_nvml import uuid
from tests.processes import Call, in_process
from tests.sweeping import TERMINAL, sweep


def inherited():
    """What CUDA would read, which ``os.environ`` alone does not tell."""
    return subprocess.check_output(["sh", "-c", f'echo "${{{MASK}-unset}}"'], text=True).strip()


def patched():
    kept = {name: os.environ[name] for name in ("PATH", "FAKE_NVML")}
    with mock.patch.dict(os.environ, kept | {MASK: "3"}, clear=True):
        assert os.environ[MASK] == uuid(1)


@pytest.mark.parametrize(
    "change",
    [
        lambda: os.environ.update({MASK: "3"}),
        lambda: os.environ.pop(MASK),
        lambda: os.putenv(MASK, "0,1"),
        lambda: os.environb.update({MASK.encode(): b"3"}),
        patched,
    ],
)
def test_a_mask_that_leaves_the_lease_is_ignored_and_named_once(fake_gpus, change):
    fake_gpus(4)
    os.environ[MASK], said = uuid(1), []
    with mask.guarding_mask(said.append, [uuid(1)]):
        change()
        change()
        assert inherited() == uuid(1)
    assert [MASK in notice.text for notice in said] == [True]
    os.environ[MASK] = "3"
    assert inherited() == "3"


@pytest.mark.parametrize("own", ["", "1"])
def test_a_mask_within_the_lease_is_obeyed(fake_gpus, own):
    fake_gpus(4)
    with mask.guarding_mask(pytest.fail, [uuid(1)]):
        os.environ[MASK] = own
        assert inherited() == own


@pytest.mark.parametrize("backend", ["local", "inline"])
def test_a_trial_stays_on_its_gpu_and_the_terminal_says_so(fake_gpus, backend):
    def fn(trial):
        before = inherited()
        os.environ[MASK] = "3"
        return {"masks": [before, inherited()]}

    fake_gpus(4)
    os.environ["QDAQ_MASK"] = "indices"
    (trial,) = sweep(fn, devices=[1], backend=backend, progress=False)
    assert trial.metrics["masks"] == ["1" if backend == "local" else "unset"] * 2
    assert f"set {MASK}=3" in TERMINAL.read_text()


def test_a_job_that_masks_itself_by_its_index_gets_its_own_gpu(fake_gpus):
    def job(device):
        os.environ[MASK] = str(device)
        own = inherited()
        os.environ[MASK] = "1"
        return {"masks": [own, inherited()]}

    fake_gpus(4)
    os.environ[MASK] = "2,3"
    (result,) = Call(start, [job], [0], output=TERMINAL).result()
    assert result.metrics["masks"] == [uuid(2), "1"]
    assert f"set {MASK}=1, which names a GPU that it does not hold" in TERMINAL.read_text()


def test_a_program_that_knows_nothing_of_the_sweep_stays_on_its_gpu(fake_gpus):
    fake_gpus(4)
    program = f"import os; os.environ['{MASK}'] = '3'; os.system('echo has ${MASK}')"
    log = sweep(Command([sys.executable, "-c", program]), devices=[1])[0].log.read_text()
    assert f"set {MASK}=3. That is ignored" in log
    assert f"has {uuid(1)}" in log


def test_a_program_is_put_back_on_its_gpu_when_it_joins_the_trial(fake_gpus):
    fake_gpus(4)
    program = (
        f"import os; os.environ['{MASK}'] = '3'; import lightning_qdaq as q; "
        f"trial = q.current_trial(); trial.report(mask=os.environ['{MASK}'])"
    )
    (trial,) = sweep(Command([sys.executable, "-I", "-c", program]), devices=[1])
    assert trial.metrics["mask"] == uuid(1)


def test_a_program_that_has_started_cuda_elsewhere_fails(fake_gpus):
    def program():
        mask.cuda_has_started = lambda: True
        mask.guard_program(None)

    fake_gpus(4)
    os.environ.update({mask.GIVEN_VARIABLE: uuid(1), "QDAQ_HELD_GPUS": uuid(1), MASK: "3"})
    with pytest.raises(TrialFailure, match=f"set {MASK}=3 and started CUDA"):
        in_process(program)


def test_a_shell_script_that_exports_another_gpu_is_ended_and_not_retried(fake_gpus):
    fake_gpus(4)
    command = Command(["sh", "-c", f"export {MASK}=3; sleep 600; true"])
    (trial,) = sweep(command, devices=[1], retries=2, on_failure="continue")
    assert (trial.status, trial.attempts) == ("failed", 1)
    assert f"set {MASK}=3 for sleep" in trial.error


def test_a_program_that_computes_on_another_gpu_is_ended(fake_gpus):
    fake_gpus(2)
    os.environ["QDAQ_HELD_GPUS"] = uuid(0)
    process = subprocess.Popen(["sleep", "600"])
    listed = [SimpleNamespace(pid=process.pid, usedGpuMemory=1)]
    sys.modules["pynvml"].nvmlDeviceGetComputeRunningProcesses = lambda handle: listed
    with (
        closing(SimpleNamespace(close=process.kill)),
        pytest.raises(TrialFailure, match=f"opened {uuid(1)}"),
        watching_program(lambda cause: None, process),
    ):
        process.wait()


@pytest.mark.parametrize(("start", "count"), [("", 1), ("# ", 0)])
def test_a_script_that_assigns_the_mask_is_named_beforehand(fake_gpus, start, count):
    fake_gpus(2)
    Path("train.py").write_text(f"import os\n{start}os.environ['{MASK}'] = '1'\n")
    said = []
    with subprocess.Popen(["true", "train.py"]) as process, watching_program(said.append, process):
        process.wait()
    assert [f"train.py sets {MASK}" in notice.text for notice in said] == [True] * count
