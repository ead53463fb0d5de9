"""The template and the supervisors on a machine that is short of something."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch

from lightning_qdaq import Command, QdaqError, run_sweep
from lightning_qdaq.process import pool, template
from lightning_qdaq.snapshot.process_state import ProcessState
from lightning_qdaq.system.channel import Channel, readable
from tests.processes import Call, in_process, strays, wait_until
from tests.sweeping import TERMINAL


def test_sending_never_waits_and_keeps_order_and_files():
    ours, theirs = Channel.pair()
    Path("file").write_text("content")
    ours.post(bytes(2**23))
    with open("file") as file:
        ours.post("with a file", [file.fileno()])
    ours.finish()
    assert ours.has_unsent

    heard = []
    reader = threading.Thread(target=lambda: heard.extend([theirs.receive(), theirs.receive()]))
    reader.start()
    while ours.has_unsent:
        readable([ours], 0.01)
    reader.join()
    assert heard == [bytes(2**23), "with a file"]
    with open(*theirs.take_descriptors()) as file:
        assert file.read() == "content"
    with pytest.raises(EOFError):
        theirs.receive()


def test_a_suspended_supervisor_holds_up_no_other_lane():
    def main():
        stopped = []

        def spawn(role, channel, spawn=pool.spawn):
            process = spawn(role, channel)
            if not stopped:
                stopped.append(process)
                process.send_signal(signal.SIGSTOP)
                Path("stopped.pid").write_text(str(process.pid))
            return process

        pool.spawn = spawn
        command = Command("touch ran-{n}")
        command.ballast = bytes(2**22)  # More than a socket holds.
        return run_sweep(command, {"n": [0, 1, 2]}, devices=["cpu", "cpu"], progress=False)

    os.environ["QDAQ_START_METHOD"] = "spawn"
    call = Call(main)
    wait_until(Path("ran-2").exists)
    assert not Path("ran-0").exists()
    os.kill(int(Path("stopped.pid").read_text()), signal.SIGCONT)
    assert [trial.status for trial in call.result()] == ["completed"] * 3


def test_too_few_file_descriptors_are_named():
    def main():
        spare = psutil.Process().num_fds() + 14
        resource.setrlimit(resource.RLIMIT_NOFILE, (spare, spare))
        run_sweep(Command("sleep 60{n}"), {"n": range(16)}, devices=["cpu"] * 16, progress=False)

    with pytest.raises(QdaqError, match="ulimit -n"):
        Call(main, output=TERMINAL).result()
    assert "Traceback" not in TERMINAL.read_text()
    wait_until(lambda: not strays())


def test_a_template_that_cannot_fork_names_the_limit_on_processes():
    def main():
        def fork(main):
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

        template.fork = fork
        run_sweep(Command("true"), devices=["cpu"], progress=False)

    with pytest.raises(QdaqError, match="ulimit -u"):
        in_process(main)


def test_imports_that_start_cuda_lead_to_fresh_interpreters():
    def main():
        def load_torch(self):
            assert os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"
            torch.cuda._is_in_bad_fork = lambda: True

        def fn(trial):
            return {"spoilt": torch.cuda._is_in_bad_fork()}

        ProcessState.load_torch = load_torch
        return run_sweep(fn, devices=["cpu"], progress=False)[0].metrics

    assert Call(main, output=TERMINAL).result() == {"spoilt": False}
    assert TERMINAL.read_text().count("Importing torch and Lightning started CUDA") == 1
    assert not strays()


@pytest.mark.gpu
def test_a_real_import_that_starts_cuda_leads_to_fresh_interpreters():
    def main():
        ProcessState.load_torch = lambda self: torch.ones(1, device="cuda")
        return run_sweep(lambda trial: torch.ones(3, device=trial.device).sum(), devices=[0])

    assert Call(main, output=TERMINAL).result()[0].score == 3
    assert "started CUDA" in TERMINAL.read_text()


FAMILY = """
import json, os, psutil
program = psutil.Process()
family = [program.parents()[n] for n in range(3)]
shown = [[p.name(), " ".join(p.cmdline()).strip(), p.environ().get("MARK")] for p in family]
json.dump([shown, "SPT_NOENV" in os.environ], open("family.json", "w"))
"""


@pytest.mark.parametrize("has_library", [True, False])
def test_ps_tells_the_processes_apart_and_their_environment_stays(has_library):

    if has_library:
        pytest.importorskip("setproctitle")
    Path("family.py").write_text(FAMILY)
    script = (
        f"import sys; {has_library} or sys.modules.update(setproctitle=None); "
        "from lightning_qdaq import Command, run_sweep; "
        "run_sweep(Command('python family.py {lr}'), {'lr': [0.5]}, devices=['cpu'])"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"MARK": "kept"}, check=True)
    shown, leaks = json.loads(Path("family.json").read_text())
    names, lines, marks = zip(*shown, strict=True)
    assert names == ("qdaq-trial", "qdaq-supervisor", "qdaq-template")
    assert (marks, leaks) == (("kept",) * 3, False)
    if has_library:
        assert lines == ("qdaq trial lr=0.5 seed=0", "qdaq supervisor", "qdaq template")
