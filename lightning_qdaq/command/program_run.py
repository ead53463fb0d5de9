"""Run a ``Command``'s program once, and say what came of it."""

from __future__ import annotations

import json
import os
import shlex
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from lightning_qdaq.command.checkpoints import ScoredWeights, find_unused_checkpoint
from lightning_qdaq.command.command_line import as_text
from lightning_qdaq.command.invocation import Invocation, Resuming
from lightning_qdaq.command.mask_watch import watching_program
from lightning_qdaq.command.metrics.history import ProgramHistory, has_position
from lightning_qdaq.command.metrics.printed import PrintedResults
from lightning_qdaq.command.metrics.saved import SavedResults
from lightning_qdaq.errors import Pruned, TrialFailure
from lightning_qdaq.outcomes import Reason
from lightning_qdaq.redaction import find_secrets, redact_arguments, redact_text
from lightning_qdaq.runtime import diagnosis
from lightning_qdaq.runtime.program import Relay
from lightning_qdaq.runtime.session import Session
from lightning_qdaq.runtime.watching import watch_program
from lightning_qdaq.store import paths
from lightning_qdaq.store.events import Cause, Doubt, Notice
from lightning_qdaq.system.signals import STACK_SIGNAL, STOP_SIGNALS, Termination, describe_death
from lightning_qdaq.trial import SOCKET_VARIABLE

_POLL_SECONDS = 0.02
_SEARCHED_BYTES = 256_000  # Of the output's end, for the cause of a failure.


def run_program(session: Session, invocation: Invocation, scratch: Path) -> None:
    """Run the program and report its results. ``scratch`` is a private folder for this call."""
    with ExitStack() as cleanup:
        _ProgramRun(session, invocation, scratch, cleanup).run()


class _ProgramRun:
    """One rank's run of the program. Only the first rank reads results and checkpoints."""

    def __init__(
        self, session: Session, invocation: Invocation, scratch: Path, cleanup: ExitStack
    ) -> None:
        self._session = session
        self._invocation = invocation
        self._scratch = scratch
        context = session.context
        log = context.log or context.dir / paths.LOG
        if invocation.scrape and context.rank:  # Or each rank's numbers would be scraped.
            log = log.with_stem(f"{log.stem}-rank{context.rank}")
        self._output = cleanup.enter_context(log.open("ab"))
        self._reader = cleanup.enter_context(log.open("rb"))
        self._output_start = self._reader.seek(0, os.SEEK_END)
        self._history = ProgramHistory(session)
        self._printed: PrintedResults | None = None
        self._saved: SavedResults | None = None
        self._weights: ScoredWeights | None = None
        self._unused_checkpoint: Path | None = None
        if context.rank == 0:
            self._prepare_results(cleanup)
        self._relay = Relay(
            session,
            # The program need not be able to import the classes of the caller.
            json.loads(json.dumps(invocation.params, default=as_text)),
            scratch / "socket",
            starts_ranks=invocation.starts_ranks,
            forward=self._history.forward,
            catch_up=self._read_output if self._printed or self._saved else None,
        )
        cleanup.callback(self._relay.close)
        self._watch = watch_program(session, scratch, invocation.arguments, invocation.env)
        cleanup.callback(self._watch.pass_on_notes)

    def run(self) -> None:
        try:
            self._check_exit(self._run_process())
            self._watch.finish()
            self._collect()
        except BaseException:
            if self._saved and not self._session.pruned:
                self._saved.catch_up()
            if self._weights:
                self._weights.report_unfinished()
            raise
        finally:
            self._point_out_starting_over()

    def _prepare_results(self, cleanup: ExitStack) -> None:
        invocation, history, context = self._invocation, self._history, self._session.context
        if invocation.scrape:
            self._printed = PrintedResults(
                history, invocation.scrape, self._reader, invocation.resuming
            )
        if invocation.metrics_file:
            self._saved = SavedResults(history, invocation, cleanup)
        self._weights = ScoredWeights(history, invocation.checkpoints)
        if context.attempt > 1 and invocation.resuming is not Resuming.FROM_CHECKPOINT:
            self._unused_checkpoint = find_unused_checkpoint(context.dir)

    def _run_process(self) -> int:
        """Return the program's exit status, or raise ``Pruned``."""
        process, rules = self._spawn(), self._session.context.rules
        termination = Termination(process.send_signal)
        if rules.timeout or rules.stall:
            signal.signal(STACK_SIGNAL, lambda *_: self._relay.show_stacks(process))
        with watching_program(self._session.send, process):
            try:
                self._serve(process, termination)
            except TrialFailure:  # Its results cannot be read, so the rest would be wasted.
                self._printed = self._saved = None
                termination.begin(time.monotonic())
                self._serve(process, termination)
                raise
            except BaseException:  # The supervisor decides how long it may take to stop.
                process.terminate()
                self._serve(process, termination)
                raise
        if self._session.pruned:
            raise Pruned
        return process.returncode

    def _spawn(self) -> subprocess.Popen[bytes]:
        invocation = self._invocation
        env = invocation.env | self._watch.environment(invocation.env)
        env[SOCKET_VARIABLE] = str(self._scratch / "socket")
        try:
            return subprocess.Popen(
                invocation.arguments,
                cwd=invocation.cwd,
                env=env,
                stdout=self._output,
                stderr=self._output,
            )
        except (OSError, ValueError) as error:
            raise TrialFailure(f"Cannot run {self._shown_command()}: {error}") from error

    def _serve(self, process: subprocess.Popen[bytes], termination: Termination) -> None:
        """Pass on what the program says, until it has exited and nothing is left."""
        while process.poll() is None:
            self._watch.pass_on_notes()
            is_behind = self._printed is not None and self._printed.poll()
            self._relay.step(0 if is_behind else _POLL_SECONDS)
            if self._saved and not self._session.pruned:
                self._saved.poll()
            if self._session.pruned and not self._relay.has_told_to_prune:
                termination.begin(time.monotonic())
            termination.poll(time.monotonic())
        while self._relay.step(0):
            pass
        self._read_output()

    def _read_output(self) -> None:
        if self._printed and not self._session.pruned:
            self._printed.catch_up()

    def _check_exit(self, code: int) -> None:
        number = self._relay.signal or max(-code, 0)
        if number:
            error = describe_death("The program", number)
            if number not in (*STOP_SIGNALS, signal.SIGKILL):
                error += self._ending()  # Such as CUDA's complaint before an abort.
            is_kill = number == signal.SIGKILL
            raise TrialFailure(error, signalled=number in STOP_SIGNALS, killed=is_kill)
        if code:
            raise TrialFailure(
                f"{self._shown_command()} exited with status {code}.{self._ending()}",
                signalled=code - 128 in STOP_SIGNALS,
            )

    def _collect(self) -> None:
        """Report the last results of a program that has succeeded."""
        session, monitor = self._session, self._history.objective.monitor
        lacks = self._printed.finish() if self._printed else {}
        if session.pruned:
            raise Pruned
        if self._saved:
            self._saved.finish()
        if monitor in lacks or (lacks and not monitor):
            text = " ".join(lacks.values())
            session.send(Cause(Reason.HOPELESS, text))
            raise TrialFailure(text + self._ending())
        for text in lacks.values():
            session.send(Doubt(f"{text} Correct it in scrape, or leave it out."))
        if self._weights:
            self._weights.report()

    def _point_out_starting_over(self) -> None:
        """Name the remedy if a retry has not used a checkpoint that lay in its folder."""
        history, invocation = self._history, self._invocation
        has_only_grown = self._saved is not None and self._saved.has_only_grown
        if self._unused_checkpoint is None or (history.inherited and not has_only_grown):
            return
        name = self._unused_checkpoint.relative_to(self._session.context.dir).as_posix()
        steps = []
        if name != f"{paths.CHECKPOINTS}/{paths.LAST_CHECKPOINT}":
            steps.append(f"give the Command last_checkpoint='{{dir}}/{name}'")
        if not invocation.takes_checkpoint:
            steps.append("pass {checkpoint} to the program's option for that, such as ckpt_path")
        remedy = f"To resume, {', and '.join(steps) or 'pass {checkpoint} to the program'}."
        has_gone_back = not history.inherited and any(map(has_position, history.earlier))
        if has_gone_back or invocation.takes_checkpoint or invocation.resuming is Resuming.NO:
            self._session.send(Doubt(f"A retry started over, beside the file {name}. {remedy}"))
        else:
            text = f"A retry was not given the file {name}. Unless it found that by itself, it"
            self._session.send(Notice(f"{text} started over. {remedy}"))

    def _shown_command(self) -> str:
        return shlex.join(redact_arguments(self._invocation.arguments))

    def _ending(self) -> str:
        """Return the end of this attempt's output, as the last part of an error."""
        end = self._reader.seek(0, os.SEEK_END)
        start = self._reader.seek(max(self._output_start, end - _SEARCHED_BYTES))
        text = self._reader.read(max(end - start, 0)).decode(errors="replace")
        secrets = find_secrets(self._invocation.arguments, self._invocation.env)
        excerpt = diagnosis.excerpt(redact_text(text, secrets))
        return excerpt and f"{diagnosis.OUTPUT_FOLLOWS}\n{excerpt}"
