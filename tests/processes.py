"""Real processes for tests, forked from a server that has imported Lightning once."""

import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
import warnings
from contextlib import suppress

import cloudpickle
import psutil

from tests import fake_nvml

PATIENCE = 240  # Seconds. It only ends a test that hangs, so no machine is too slow for it.

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("lightning", "torchvision", "torch._dynamo", "torch.utils.tensorboard"),
        *("pytest", "hypothesis", "hydra", "tests.processes"),
        *("lightning_qdaq.sweep.api", "lightning_qdaq.runtime.lightning.trainer"),
    ]
)


class Call:
    """``fn(*args, **kwargs)`` in a clean process with this one's environment and folder."""

    def __init__(self, fn, *args, output=None, **kwargs):
        self._results, sender = _context.Pipe(duplex=False)
        payload = cloudpickle.dumps((fn, args, kwargs))
        self.process = _context.Process(
            target=_serve, args=(payload, dict(os.environ), os.getcwd(), output, sender)
        )
        self.process.start()
        sender.close()

    def result(self, timeout=PATIENCE):
        """Return what ``fn`` returned, or raise what it raised."""
        try:
            if not self._results.poll(timeout):
                raise TimeoutError(f"no result after {timeout} s")
            value, error, trace = cloudpickle.loads(self._results.recv_bytes())
            self.process.join(timeout)
        finally:
            self.process.kill()
        if error is not None:
            raise error from RuntimeError(trace)
        return value


def _serve(payload, environment, folder, output, sender):
    gc.freeze()  # Or each collection would copy all the memory that is shared with the server.
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    # A shell ignores these for a job in the background, and nohup does too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for category in (DeprecationWarning, FutureWarning):  # As pyproject.toml has it for pytest.
        warnings.filterwarnings("error", category=category, module=r"lightning_qdaq\.")
    if "FAKE_NVML" in environment:
        sys.modules["pynvml"] = fake_nvml.Nvml()
    if output is not None:
        descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    try:
        fn, args, kwargs = cloudpickle.loads(payload)
        outcome = fn(*args, **kwargs), None, None
    except BaseException as error:
        outcome = None, error, traceback.format_exc()
    sys.stdout.flush()
    sender.send_bytes(cloudpickle.dumps(outcome))


def in_process(fn, *args, **kwargs):
    """Call ``fn`` in a clean process and return its value."""
    return Call(fn, *args, **kwargs).result()


def on_ranks(world_size, fn, store):
    """Call ``fn(rank)`` on real Gloo ranks that meet in the file ``store``; list their values.

    A ``Trainer(accelerator="cpu", devices=world_size, strategy="ddp")`` joins their group.
    """
    calls = [Call(_rank, fn, rank, world_size, str(store)) for rank in range(world_size)]
    try:
        return [call.result() for call in calls]
    finally:
        for call in calls:
            call.process.kill()


def _rank(fn, rank, world_size, store):
    import torch
    from lightning.pytorch.utilities import rank_zero_only

    os.environ.update(
        TORCHELASTIC_RUN_ID="test",
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
    )
    rank_zero_only.rank = rank
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=world_size
    )
    torch.distributed.barrier()  # A rank that left now would break the others' handshake.
    return fn(rank)


def is_alive(pid):
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def strays():
    """What the test has started and is still running, found by the folder that it works in."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.cwd() == os.getcwd():
                is_server = "multiprocessing" in " ".join(process.cmdline())
                if not (is_server and process.ppid() == os.getpid()):
                    found.append(process)
    return found


def wait_until(condition, timeout=PATIENCE):
    """Poll until ``condition()`` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.01)
    return value
