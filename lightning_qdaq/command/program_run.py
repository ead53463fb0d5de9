"""Run a ``Command``'s program once, and say what came of it."""

from __future__ import annotations

import json
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_qdaq.command.command_line import as_text
from lightning_qdaq.command.mask_watch import watching_program
from lightning_qdaq.command.program_results import PrintedResults, SavedResults
from lightning_qdaq.errors import Pruned, TrialFailure
from lightning_qdaq.runtime import diagnosis
from lightning_qdaq.runtime.program import Relay
from lightning_qdaq.runtime.session import Session
from lightning_qdaq.runtime.watching import ProgramWatch
from lightning_qdaq.store import paths
from lightning_qdaq.store.events import Cause, Doubt
from lightning_qdaq.system.signals import STACK_SIGNAL, STOP_SIGNALS, describe_death
from lightning_qdaq.trial import SOCKET_VARIABLE

_POLL_SECONDS = 0.02
_PRUNED_SECONDS = 3.0  # From SIGTERM to SIGKILL.
_SEARCHED_BYTES = 256_000  # Of the output's end, for the cause of a failure.


@dataclass(frozen=True)
class Invocation:
    """A ``Command`` that is filled in for one attempt.

    Attributes:
        owns_file: Whether no other trial has the same ``metrics_file``.
        resumes: Whether the program goes on from an earlier attempt; ``None`` if it may.
        starts_ranks: Whether the program starts the ranks itself.
    """

    arguments: list[str]
    env: dict[str, str]
    params: dict[str, Any]
    scrape: Mapping[str, re.Pattern[str]]
    metrics_file: Path | None
    owns_file: bool
    resumes: bool | None
    starts_ranks: bool


def run_program(session: Session, invocation: Invocation, scratch: Path) -> None:
    """``scratch`` is a private folder that lasts as long as the call."""
    with ExitStack() as cleanup:
        _Run(session, invocation, scratch, cleanup).run()


class _Run:
    def __init__(
        self, session: Session, invocation: Invocation, scratch: Path, cleanup: ExitStack
    ) -> None:
        self._session, self._invocation, self._scratch = session, invocation, scratch
        context = session.context
        self._log = context.log or context.dir / paths.LOG
        if invocation.scrape and context.rank:  # Or each rank's numbers would be scraped.
            self._log = self._log.with_stem(f"{self._log.stem}-rank{context.rank}")
        self._output = cleanup.enter_context(self._log.open("ab"))
        self._reader = cleanup.enter_context(self._log.open("rb"))
        self._start = self._reader.seek(0, os.SEEK_END)
        self._printed = self._saved = None
        if invocation.scrape and not context.rank:
            self._printed = PrintedResults(
                session, invocation.scrape, self._reader, resumes=invocation.resumes
            )
        if invocation.metrics_file and not context.rank:
            self._saved = SavedResults(
                session, invocation.metrics_file, cleanup, is_own=invocation.owns_file
            )
        # The program need not be able to import the classes of the caller.
        plain = json.loads(json.dumps(invocation.params, default=as_text))
        self._relay = Relay(
            session,
            plain,
            scratch / "socket",
            starts_ranks=invocation.starts_ranks,
            catch_up=self._printed.catch_up if self._printed else None,
        )
        cleanup.callback(self._relay.close)
        watch = ProgramWatch(session, scratch, invocation.arguments)
        self._watch = cleanup.enter_context(closing(watch))

    def run(self) -> None:
        process, rules = self._spawn(), self._session.context.rules
        if rules.timeout or rules.stall:
            signal.signal(STACK_SIGNAL, lambda *_: self._relay.show_stacks(process))
        with watching_program(self._session.send, process):
            try:
                self._serve(process)
            except BaseException:
                process.terminate()
                self._serve(process)
                raise
        if self._session.pruned:
            raise Pruned
        self._check_exit(process.returncode)
        self._collect()

    def _spawn(self) -> subprocess.Popen[bytes]:
        arguments, env = self._invocation.arguments, self._invocation.env
        path = os.pathsep.join(filter(None, [str(self._scratch), env.get("PYTHONPATH")]))
        env = env | {SOCKET_VARIABLE: str(self._scratch / "socket"), "PYTHONPATH": path}
        try:
            return subprocess.Popen(arguments, env=env, stdout=self._output, stderr=self._output)
        except (OSError, ValueError) as error:
            raise TrialFailure(f"Cannot run {shlex.join(arguments)}: {error}") from error

    def _serve(self, process: subprocess.Popen[bytes]) -> None:
        """Until ``process`` has exited, and all that it has said is passed on."""
        deadline = None
        while process.poll() is None:
            self._watch.pass_on_notes()
            is_behind = self._printed is not None and self._printed.step()
            self._relay.step(0 if is_behind else _POLL_SECONDS)
            if self._session.pruned and not self._relay.has_told_to_prune:
                if deadline is None:
                    process.terminate()
                    deadline = time.monotonic() + _PRUNED_SECONDS
                elif time.monotonic() > deadline:
                    process.kill()
        while self._relay.step(0):
            pass
        if self._printed and not self._session.pruned:
            self._printed.catch_up()

    def _check_exit(self, code: int) -> None:
        if number := self._relay.signal or max(-code, 0):
            error = describe_death("The program", number)
            # Such as CUDA's complaint before an abort.
            error += self._ending() if number not in (*STOP_SIGNALS, signal.SIGKILL) else ""
            raise TrialFailure(error, signalled=number in STOP_SIGNALS)
        if code:
            command = shlex.join(self._invocation.arguments)
            raise TrialFailure(
                f"{command} exited with status {code}.{self._ending()}",
                signalled=code - 128 in STOP_SIGNALS,
            )

    def _collect(self) -> None:
        session, monitor = self._session, self._session.context.rules.monitor
        lacks = self._printed.finish() if self._printed else {}
        if session.pruned:
            raise Pruned
        if self._saved:
            self._saved.report()
        if monitor in lacks or (lacks and not monitor):
            session.send(Cause("hopeless", text := " ".join(lacks.values())))
            raise TrialFailure(text + self._ending())
        for text in lacks.values():
            session.send(Doubt(f"{text} Correct it in scrape, or leave it out."))

    def _ending(self) -> str:
        """Of this attempt's output."""
        end = self._reader.seek(0, os.SEEK_END)
        self._reader.seek(start := max(self._start, end - _SEARCHED_BYTES))
        text = self._reader.read(max(end - start, 0)).decode(errors="replace")
        excerpt = diagnosis.excerpt(text)
        return excerpt and f"{diagnosis.OUTPUT_FOLLOWS}\n{excerpt}"
