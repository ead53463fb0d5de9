"""``qdaq cancel``, ``retry``, ``pause``, ``resume``, ``stop`` and ``use``: each makes a request."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from lightning_qdaq.cli.placement import parse_devices
from lightning_qdaq.errors import ArgumentError, FolderError
from lightning_qdaq.store.events import Steered
from lightning_qdaq.store.exchange import requests
from lightning_qdaq.store.exchange.jobs import job_folders
from lightning_qdaq.store.exchange.requests import Answer, Request
from lightning_qdaq.store.folder import SweepFolder, check_is_sweep
from lightning_qdaq.store.ownership import Claim, has_launcher, launcher_of
from lightning_qdaq.text import counted, printable

PATIENCE_SECONDS = 30.0


def execute(
    request: str,
    folder: Path,
    trials: Sequence[str] = (),
    now: bool = False,
    devices: str | None = None,
) -> int:
    root = folder.resolve()
    check_is_sweep(root)
    asked = Request(request, list(trials), now, None if devices is None else parse_devices(devices))
    answer = None
    while answer is None:
        launcher = launcher_of(root)
        answer = _ask(root, launcher, asked) if launcher else _without_launcher(root, asked)
    if answer.refused:
        raise ArgumentError(answer.text)
    print(printable(answer.text))
    return 0


def _ask(root: Path, launcher: Claim, request: Request) -> Answer | None:
    """``None`` if the launcher has ended without an answer."""
    name, deadline = (
        requests.post(root, launcher.token, request),
        time.monotonic() + PATIENCE_SECONDS,
    )
    try:
        while (answer := requests.collect(root, name)) is None:
            time.sleep(0.05)
            still = launcher_of(root)
            if still is None or still.token != launcher.token:
                return requests.collect(root, name)
            if time.monotonic() > deadline and requests.withdraw(root, name):
                raise FolderError(
                    f"The launcher, {launcher}, has not answered in {PATIENCE_SECONDS:g} s, "
                    "so nothing was done. If it is suspended, let it go on."
                )
    finally:
        requests.withdraw(root, name)
    return answer


def _without_launcher(root: Path, request: Request) -> Answer | None:
    if has_launcher(root):
        time.sleep(1)  # One that is starting locks the folder an instant before it claims it.
        if has_launcher(root) and not launcher_of(root):
            raise FolderError(f"The sweep in {root} runs under a release that cannot be steered.")
        return None
    if request.command == "stop" and not job_folders(root):
        return Answer(f"No sweep is running in {root}, so there is nothing to stop.")
    if request.command == "stop":
        return _stop_jobs(root, request)
    if not request.trials:
        return Answer(f"No sweep is running in {root}. To go on, start it again.", refused=True)
    from lightning_qdaq.backends.registry import end_jobs
    from lightning_qdaq.sweep.scheduling.steering import mark

    with closing(SweepFolder(root)) as folder:
        changed, text = mark(folder, request, time.time())
        folder.record([Steered(time.time(), str(request), text)])
        folder.sync()
        if request.command == "cancel" and end_jobs(root, [each.trial.id for each in changed]):
            folder.catch_up()
    return Answer(f"{text} No sweep is running: this holds for its next run.")


def _stop_jobs(root: Path, request: Request) -> Answer:
    """A launcher has died, and left jobs on a cluster."""
    if not request.now:
        return Answer(f"No sweep is running in {root}. Its jobs run on; --now would end them.")
    from lightning_qdaq.backends.registry import end_jobs

    with closing(SweepFolder(root)) as folder:
        text = f"No sweep is running in {root}. Ended {counted(end_jobs(root), 'job')}."
        folder.catch_up()
        folder.record([Steered(time.time(), str(request), text)])
        folder.sync()
    return Answer(text)
