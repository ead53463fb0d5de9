"""Run the checks in order, each of the later ones as a trial through the queue."""

from __future__ import annotations

import io
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from lightning_qdaq.analysis.failures import headline
from lightning_qdaq.analysis.loading import load_results
from lightning_qdaq.devices.discovery import Gpu
from lightning_qdaq.devices.slots import Devices
from lightning_qdaq.doctor import machine
from lightning_qdaq.doctor.findings import Finding, failed, passed, skipped
from lightning_qdaq.errors import FolderError, QdaqError
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.sweep.api import run_sweep
from lightning_qdaq.text import show_slot
from lightning_qdaq.trial import Trial

SECONDS = 105.0  # Ending a trial that hangs takes up to ten more.
_QUEUE_SHARE, _TRIAL_SHARE = 0.1, 0.4  # Of those, for waiting for a GPU and for one trial.
_MIB = 2**20


def examine(folder: Path, seconds: float = SECONDS) -> Iterator[Finding]:
    """One finding per check, in the order of ``findings.NAMES``. The trials go to ``folder``."""
    trials = _Trials(folder, seconds)
    driver, gpus = machine.check_driver()
    yield driver
    yield machine.check_lock_folder()

    free, obstacles = machine.free_gpus(gpus, _QUEUE_SHARE * seconds) if gpus else ([], "")
    if free:
        pinning, usable = _check_pinning(trials, free, obstacles)
        lack = "No GPU passed the check of pinning."
    else:
        lack = f"No GPU became free. {obstacles}" if gpus else "It needs an NVIDIA GPU."
        pinning, usable = skipped("pinning", lack), []
    yield pinning

    probes = ["timer", "metric", "loader", "unbroken", "resume", *["peak_memory"] * bool(usable)]
    slot = usable[0].index if usable else "cpu"
    results = dict(zip(probes, trials.run(probes, [slot], retries=1), strict=True))
    for name in ("timer", "metric", "loader"):
        yield _judge(name, results[name])
    yield _judge_resume(results["unbroken"], results["resume"])
    yield _judge_memory(results["peak_memory"]) if usable else skipped("peak memory", lack)

    pair = [gpu.index for gpu in usable if not gpu.uuid.startswith("MIG-")][:2]
    if len(pair) == 2:
        yield _judge("nccl", trials.run(["ranks"], [pair])[0])
        yield skipped("gloo", "Two ranks were tried on NCCL instead.")
    else:
        yield skipped("nccl", "It needs two whole GPUs that are free and work." if usable else lack)
        yield _judge("gloo", trials.run(["ranks"], [["cpu", "cpu"]])[0])


class _OutOfTime(BaseException):
    """No ``except Exception`` on the way may stop it."""


# What stands for a trial that did not run to its end: the error of its sweep, or lack of time.
_Result = TrialResult | QdaqError | None


class _Trials:
    """Sweeps that end together by one deadline, however long the queue or an import takes."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._count = folder, 0
        self._deadline, self._timeout = time.monotonic() + seconds, _TRIAL_SHARE * seconds

    def run(self, probes: Sequence[str], devices: Devices, retries: int = 0) -> list[_Result]:
        self._count += 1
        out = self._folder / str(self._count)
        try:
            with _quiet(), _limit(self._deadline - time.monotonic()):
                results = run_sweep(
                    _probe,
                    configs=[{"n": n, "probe": probe} for n, probe in enumerate(probes)],
                    devices=devices,
                    out=out,
                    timeout=self._timeout,
                    retries=retries,
                    threads=1,
                    on_failure="continue",
                    progress=False,
                )
        except QdaqError as error:
            return [error] * len(probes)
        except _OutOfTime:
            try:
                results = load_results(out)
            except FolderError:
                return [None] * len(probes)
        ended = {
            r.params["n"]: r for r in results if r.status in ("completed", "failed", "timeout")
        }
        return [ended.get(n) for n in range(len(probes))]


def _probe(trial: Trial) -> object:
    # Imported only here, so that a PyTorch that is broken fails a check and not the doctor.
    return getattr(import_module("lightning_qdaq.doctor.probes"), trial.params["probe"])(trial)


@contextmanager
def _quiet() -> Iterator[None]:
    """Pass on only a sweep's warnings. It would also tell of the crash that a check stages."""
    with warnings.catch_warnings(record=True) as caught, redirect_stderr(io.StringIO()):
        yield
    for warning in caught:
        print(warning.message, file=sys.stderr)


@contextmanager
def _limit(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> NoReturn:
        raise _OutOfTime

    if seconds <= 0:
        expire()
    if not hasattr(signal, "SIGALRM"):  # Windows, where the sweep is refused at once.
        yield
        return
    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _judge(name: str, result: _Result) -> Finding:
    if result is None:
        return skipped(name, "The time ran out first: the GPUs were taken, or the machine is slow.")
    if isinstance(result, QdaqError):
        return failed(name, str(result))
    where = "the CPU" if "cpu" in (result.slot or ()) else show_slot(result.slot or [])
    if result.status != "completed":
        return failed(name, f"On {where}: {headline(result).rstrip('.')}. Log: {result.log}.")
    problem = result.metrics.get("problem")
    if problem:
        return failed(name, f"On {where}: {problem}")
    return passed(name, f"On {where}: {result.metrics['detail']}")


def _check_pinning(
    trials: _Trials, free: Sequence[Gpu], obstacles: str
) -> tuple[Finding, list[Gpu]]:
    """Also returns the GPUs that passed. A sweep's first trials each get a slot of their own."""
    results = trials.run(["pinning"] * len(free), [gpu.index for gpu in free])
    findings = [_judge("pinning", result) for result in results]
    good: list[int | str] = []
    for result, finding in zip(results, findings.copy(), strict=True):
        if not isinstance(result, TrialResult):
            continue
        if finding.status == "passed":
            good += result.slot or []
        for span in result.spans[:-1]:  # The sweep has moved it to another GPU.
            cause = f"On {show_slot(span.slot)}: the trial did not survive. Log: {result.log}."
            findings.append(failed("pinning", cause))
    usable = [gpu for gpu in free if gpu.index in good]
    shown = show_slot([gpu.index for gpu in usable]) if usable else "none"
    first = next((finding for finding in findings if finding.status == "failed"), None)
    if first:
        return Finding("pinning", "failed", f"{first.detail} Passed: {shown}."), usable
    if not usable:
        return findings[0], usable
    detail = f"On {shown}: CUDA showed each trial one GPU, with the UUID that it had locked."
    return passed("pinning", f"{detail} {obstacles}".rstrip()), usable


def _judge_resume(unbroken: _Result, resumed: _Result) -> Finding:
    for result in (unbroken, resumed):
        finding = _judge("resume", result)
        if finding.status != "passed":
            return finding
    assert isinstance(unbroken, TrialResult)
    assert isinstance(resumed, TrialResult)
    if resumed.metrics["weights"] != unbroken.metrics["weights"]:
        return failed("resume", "A trial that was killed ended with other weights.")
    return finding


def _judge_memory(result: _Result) -> Finding:
    name = "peak memory"
    finding = _judge(name, result)
    if finding.status != "passed" or not isinstance(result, TrialResult):
        return finding
    if result.peak_memory is None:
        reason = "The driver does not tell a trial's memory, as in a container or on MIG."
        return skipped(name, f"{reason} trials_per_device='auto' runs one trial per GPU here.")
    detail = f"{finding.detail} {result.peak_memory // _MIB} MiB were recorded, with CUDA's own."
    return (passed if result.peak_memory >= result.metrics["bytes"] else failed)(name, detail)
