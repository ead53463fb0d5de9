"""``Command``: check its template against a sweep's parameters, and fill it in for a trial."""

from __future__ import annotations

import glob
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from lightning_qdaq.command import command_line, overrides
from lightning_qdaq.command.checkpoints import checkpoint_to_resume, note_checkpoints
from lightning_qdaq.command.command_line import BUILT_IN, as_text, fields, fill, list_fields
from lightning_qdaq.command.invocation import Invocation, Resuming, found_from
from lightning_qdaq.command.metrics import event_files
from lightning_qdaq.command.metrics.scraping import compile_patterns
from lightning_qdaq.command.program_run import run_program
from lightning_qdaq.errors import ArgumentError, TrialFailure, warn
from lightning_qdaq.redaction import find_secrets, redact_arguments, redact_value
from lightning_qdaq.runtime.session import Session, current_session
from lightning_qdaq.system.channel import private_folder
from lightning_qdaq.trial import Trial

_EXPANDING = ("params", "overrides")
_CHECKPOINTS = ("last_checkpoint", "best_checkpoint")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_LAUNCHER_MODULES = re.compile(r"torch\.distributed\.(run|launch)|(accelerate|deepspeed)(\..*)?")
# Programs that run the rest of their arguments.
_WRAPPERS = re.compile(
    r"env|nice|nohup|time|uv|poetry|pdm|pixi|pipenv|conda|(micro)?mamba|python.*"
)
# By these a program would take itself for one of several ranks that are started already.
_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
)


class Command:
    r"""A program to run as each trial.

    The template is split into arguments first and then filled in, with no shell, so a parameter
    stays one argument whatever it contains. An argument that holds a ``None`` is dropped.

    Args:
        template: A string or a list. ``{name}`` is a parameter, or one of ``seed``, ``id``,
            ``dir``, ``attempt`` and ``checkpoint``. ``{name:--flag}`` is ``--flag`` if the
            parameter is true, and ``{name...}`` one argument for each item of a list. The
            argument ``{params}`` becomes ``--name=value`` for each other parameter, and
            ``{overrides}`` Hydra's ``name=value``. ``{{name}}`` is the text ``{name}``.
        env: Further environment variables, whose values are filled in too.
        scrape: A regular expression for each metric that the program prints. Its first group
            points at the number. Each match is a report, while the program runs.
        metrics_file: A JSON, JSON Lines or CSV file, or TensorBoard's events, whose numbers are
            reported while the program runs. This path and the next two are filled in, and may be
            patterns with ``*``.
        last_checkpoint: Where the program saves the state to resume from. On a retry, the newest
            match is ``{checkpoint}``.
        best_checkpoint: Where it saves its best weights, which become the result's ``checkpoint``.
        cwd: Its working folder, such as ``"{dir}"``. A script that the template names is still
            found.
        labels: Parameters that only name a row. The program gets them only where the template
            names them.
        per_rank: Whether to run the program once for each device of the slot, with ``RANK`` and
            its kin, or once in all. By default it runs once in all on a slot of one device, and
            for ``torchrun``, ``accelerate`` and ``deepspeed``.

    Example:
        >>> Command("python train.py --lr {lr} --seed {seed}", scrape={"acc": r"acc: ([\d.]+)"})
        Command('python train.py --lr {lr} --seed {seed}')
    """

    def __init__(
        self,
        template: str | Sequence[str | os.PathLike[str]],
        env: Mapping[str, object] | None = None,
        *,
        scrape: Mapping[str, str | re.Pattern[str]] | None = None,
        metrics_file: str | os.PathLike[str] | None = None,
        last_checkpoint: str | os.PathLike[str] | None = None,
        best_checkpoint: str | os.PathLike[str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        labels: str | Iterable[str] | None = None,
        per_rank: bool | None = None,
    ) -> None:
        self.template = command_line.split(template)
        self.env = _check_env(env)
        self.scrape = {} if scrape is None else compile_patterns(scrape)
        self.metrics_file = _check_path("metrics_file", metrics_file)
        self.last_checkpoint = _check_path("last_checkpoint", last_checkpoint)
        self.best_checkpoint = _check_path("best_checkpoint", best_checkpoint)
        self.cwd = _check_path("cwd", cwd)
        self.labels = _check_labels(labels)
        if not isinstance(per_rank, bool | None):
            raise ArgumentError(f"per_rank must be True, False or None, not {per_rank!r}.")
        self.per_rank = per_rank
        self._parameters: list[str] = []  # Those of all the configurations that were checked.
        self._refuse_embedded("params")
        self._refuse_misplaced_lists()

    def __repr__(self) -> str:
        shown = redact_arguments(self.template)
        words = (w if command_line.is_field(w) else shlex.quote(w) for w in shown)
        return f"Command({' '.join(words)!r})"

    def __call__(self, trial: Trial) -> None:
        session = current_session()
        if session is None:
            raise ArgumentError("A Command runs only as a trial: pass it to run_sweep.")
        if trial.rank == 0 or self.runs_per_rank(len(trial.slot)):
            with private_folder() as scratch:
                invocation = self._invocation(session, trial, Path(scratch))
                run_program(session, invocation, Path(scratch))

    def runs_per_rank(self, devices: int) -> bool:
        """Return whether, on a slot of that size, each device gets a program that has its rank."""
        if self.per_rank is not None:
            return self.per_rank
        return devices > 1 and not _starts_ranks(self.template)

    def arguments(self, params: Mapping[str, object], **built_in: object) -> list[str]:
        """Return the command line for ``params`` and the values of ``seed``, ``id`` and so on."""
        return self._arguments(params, built_in, built_in)

    # Checks, before any trial starts.

    def check_configs(self, configs: Sequence[Mapping[str, object]]) -> None:
        """Refuse configurations that do not fit. A parameter that one lacks is ``None`` in it."""
        distinct = list({id(config): config for config in configs}.values())
        names = list(dict.fromkeys(name for config in distinct for name in config))
        self._check(names, distinct, complete=True)

    def check_evaluation(self, configs: Sequence[Mapping[str, object]]) -> None:
        """Refuse configurations that do not fit an evaluation, which need use no parameter."""
        names = list(dict.fromkeys(name for config in configs for name in config))
        self._check(names, configs, complete=True, evaluates=True)

    def check(self, names: Collection[str], *, complete: bool = True) -> None:
        """Refuse parameters that do not fit, where their values are not known yet.

        Args:
            complete: False if they are those of one trial, and other trials may have more.
        """
        names = list(names) if complete else list(dict.fromkeys([*self._parameters, *names]))
        self._check(names, [], complete=complete)

    def check_program(self) -> None:
        """Refuse a program that does not exist on this machine, or whose results it cannot read."""
        program = self.template[0]
        is_known = not fields(program) and not (os.sep in program and self.cwd)
        if is_known and not shutil.which(program, path=self._search_path()):
            raise ArgumentError(
                f"The command's program {program!r} is not found or not executable."
            )
        has_events = self.metrics_file and event_files.is_event_file(self.metrics_file)
        if has_events and not event_files.installed_library():
            raise ArgumentError(event_files.NEEDS_LIBRARY)

    @property
    def _paths(self) -> dict[str, str]:
        paths = {name: getattr(self, name) for name in ("metrics_file", *_CHECKPOINTS, "cwd")}
        return {name: path for name, path in paths.items() if path}

    @property
    def _passed_texts(self) -> list[str]:
        """Return the texts that reach the program."""
        return [*self.template, *self.env.values(), self.cwd or ""]

    @property
    def _texts(self) -> list[str]:
        return [*self.template, *self.env.values(), *self._paths.values()]

    def _refuse_embedded(self, name: str) -> None:
        uses = sum(name in fields(text) for text in self._texts)
        if uses > self.template.count(f"{{{name}}}"):
            raise ArgumentError(f"{{{name}}} becomes several arguments, so it must stand alone.")

    def _refuse_misplaced_lists(self) -> None:
        for word in self.template:
            if len(list_fields(word)) > 1:
                raise ArgumentError(f"{word} holds two lists. Give each an argument of its own.")
        for text in (*self.env.values(), *self._paths.values()):
            if list_fields(text):
                raise ArgumentError(
                    f"{text} would become several arguments, which only the template can take."
                )

    def _check(
        self,
        names: list[str],
        configs: Sequence[Mapping[str, object]],
        *,
        complete: bool,
        evaluates: bool = False,
    ) -> None:
        for name in names:
            if name in (*BUILT_IN, "params"):
                way = "use seeds=[...]" if name == "seed" else "rename it"
                raise ArgumentError(f"The parameter {name!r} hides {{{name}}}: {way}.")
        if "overrides" not in names:
            self._refuse_embedded("overrides")
        for text in self._texts:
            command_line.check_flags(text, names, configs)
        known = list(dict.fromkeys([*names, *BUILT_IN, *_EXPANDING]))
        unknown = sorted(_fields_of(self._texts, names).difference(known))
        if complete:
            self._refuse_unknown(unknown, known, names)
        if not evaluates:
            self._refuse_unused(names)
            self._point_out_lone_checkpoint()
        self._check_paths(names, configs)
        self._refuse_unmarked_secrets(names, configs)
        self._point_out_lone_options(configs, lacking=unknown)
        self._parameters = names

    def _refuse_unknown(self, unknown: list[str], known: list[str], names: list[str]) -> None:
        if unknown:
            listed = ", ".join(known)
            raise ArgumentError(f"The command uses {{{unknown[0]}}}, which is none of: {listed}.")
        for label in self.labels:
            if label not in names:
                listed = ", ".join(names) or "there are none"
                raise ArgumentError(f"The label {label!r} is none of the parameters: {listed}.")

    def _refuse_unused(self, names: list[str]) -> None:
        passed = _fields_of(self._passed_texts, names)
        if passed.intersection(_EXPANDING).difference(names):
            return
        for name in names:
            if name not in passed and name not in self.labels:
                raise ArgumentError(
                    f"The command never uses the parameter {name!r}. Add {{{name}}} or "
                    "{params} to it, or list it in labels if it only names a row."
                )

    def _refuse_unmarked_secrets(
        self, names: list[str], configs: Sequence[Mapping[str, object]]
    ) -> None:
        """Refuse a parameter that fills a secret option under a name by which it is recorded."""
        for name in names:
            if not self._passes_as_secret(name, "an-example"):
                continue
            values = {config[name] for config in configs if isinstance(config.get(name), str)}
            for value in map(str, values):
                if self._passes_as_secret(name, value) and redact_value(name, value) == value:
                    raise ArgumentError(
                        f"The command passes the parameter {name!r} as a secret, but under that "
                        "name its value would be recorded. Rename it, as in api_key or hub_token."
                    )

    def _passes_as_secret(self, name: str, value: str) -> bool:
        field = f"{{{name}}}"
        words = [word.replace(field, value) for word in self.template]
        env = {key: text.replace(field, value) for key, text in self.env.items()}
        return value in find_secrets(words, env)

    def _check_paths(self, names: list[str], configs: Sequence[Mapping[str, object]]) -> None:
        for option, path in self._paths.items():
            for name in fields(path):
                if name in names and any(config.get(name) is None for config in configs):
                    raise ArgumentError(
                        f"{option} uses {{{name}}}, which is None in some trials. "
                        "Use {dir} or {id}."
                    )
            if option not in _CHECKPOINTS:
                continue
            if not self._is_trials_own(path, names):
                raise ArgumentError(
                    f"{option}={path!r} would be the same file for several trials. Let the program "
                    "write into {dir} and begin the path with {dir}, or pass cwd='{dir}'."
                )
            if os.path.normpath(path) in ("{dir}", "{dir}/*", "{dir}/**", ".", "*", "**"):
                raise ArgumentError(
                    f"{option}={path!r} is all of the trial's folder, which keep would delete. "
                    "Name the checkpoint in it, as in '{dir}/last.pt' or '{dir}/checkpoint-*'."
                )

    def _is_trials_own(self, path: str, parameters: Iterable[str]) -> bool:
        """Return whether ``path`` differs from trial to trial."""
        is_absolute = path.startswith(("/", "~", "{dir}"))
        used = _fields_of([path] if is_absolute else [self.cwd or "", path])
        return not used.isdisjoint(["dir", "id"]) or used >= {"seed", *parameters}

    def _point_out_lone_checkpoint(self) -> None:
        for option, word, name in command_line.separate_values(self.template):
            if name == "checkpoint":
                warn(
                    f"{option} would be left without its value where checkpoint is None, as on a "
                    f"first attempt. Write {option}={word}, which is dropped as a whole."
                )

    def _point_out_lone_options(
        self, configs: Sequence[Mapping[str, object]], lacking: Collection[str]
    ) -> None:
        """Warn of an option whose value may be dropped, and refuse one whose value is not given."""
        for option, word, name in command_line.separate_values(self.template):
            text = f"{option} would be left without its value where {name} is"
            way = f"Write {option}={word}, which is dropped as a whole."
            if list_fields(word):
                way = "Give every configuration a list."
            if name in (*BUILT_IN, *_EXPANDING):
                continue
            if name in lacking or any(name not in config for config in configs):
                raise ArgumentError(f"{text} not given. {way}")
            if any(config[name] is None for config in configs):
                warn(f"{text} None. {way}")

    # Filling in.

    def _arguments(
        self,
        params: Mapping[str, object],
        built_in: Mapping[str, object],
        in_overrides: Mapping[str, object],
    ) -> list[str]:
        arguments: list[str] = []
        passed = {name: value for name, value in params.items() if name not in self.labels}
        values = {**dict.fromkeys(self._parameters), **params}
        for word in self.template:
            if word == "{params}":
                arguments += self._as_options(passed)
            elif word == "{overrides}" and "overrides" not in values:
                arguments += [overrides.override(name, value) for name, value in passed.items()]
            else:
                own = in_overrides if overrides.is_unquoted_override(word) else built_in
                arguments += command_line.fill_arguments(word, {**own, **values})
        return arguments

    def _as_options(self, params: Mapping[str, object]) -> list[str]:
        """Return ``--name=value`` for each parameter that no flag or list of the template gives."""
        given: set[str] = set()
        for word in self.template:
            given.update(list_fields(word), command_line.flag_fields(word, params))
        return [
            f"--{name}={as_text(value)}"
            for name, value in params.items()
            if value is not None and name not in given
        ]

    def _invocation(self, session: Session, trial: Trial, scratch: Path) -> Invocation:
        built_in = {name: getattr(trial, name) for name in BUILT_IN}
        parameters = dict.fromkeys(self._parameters) | trial.params
        cwd = self._working_folder(built_in | parameters, trial.dir)
        patterns = self._patterns(built_in | parameters, cwd)
        checkpoints = note_checkpoints(
            trial.dir, patterns.get("last_checkpoint"), patterns.get("best_checkpoint")
        )
        if not session.context.evaluated:
            built_in["checkpoint"] = checkpoint_to_resume(session, checkpoints) or trial.checkpoint
        in_overrides = built_in | self._plain_paths(trial.dir, built_in["checkpoint"], scratch)
        arguments = self._arguments(trial.params, built_in, in_overrides)
        used = _fields_of(self._passed_texts)
        resuming = Resuming.PERHAPS if used & {"dir", "id"} else Resuming.NO
        if built_in["checkpoint"] and "checkpoint" in used:
            resuming = Resuming.FROM_CHECKPOINT
        return Invocation(
            arguments=found_from(cwd, arguments) if cwd else arguments,
            env=self._environment(built_in | parameters, len(trial.slot), cwd),
            cwd=cwd,
            params=trial.params,
            scrape=self.scrape,
            metrics_file=patterns.get("metrics_file"),
            owns_metrics_file=self._is_trials_own(self.metrics_file or "", trial.params),
            checkpoints=checkpoints,
            takes_checkpoint="checkpoint" in used,
            resuming=resuming,
            starts_ranks=not self.runs_per_rank(len(trial.slot)),
        )

    def _working_folder(self, values: Mapping[str, object], trial_folder: Path) -> Path | None:
        """Return ``cwd`` filled in. One that is the trial's alone is created."""
        if self.cwd is None:
            return None
        filled = fill(self.cwd, values)
        if filled is None:
            raise TrialFailure(f"The path of cwd, {self.cwd}, holds a None.")
        folder = Path(os.path.abspath(os.path.expanduser(filled)))
        if folder.is_relative_to(trial_folder) or "id" in fields(self.cwd):
            folder.mkdir(parents=True, exist_ok=True)
        if not folder.is_dir():
            raise TrialFailure(f"The command's cwd, {folder}, is no folder.")
        return folder

    def _patterns(self, values: Mapping[str, object], cwd: Path | None) -> dict[str, str]:
        """Return an absolute pattern for each of the program's files, by the option's name."""
        patterns = {}
        for option, path in self._paths.items():
            pattern = command_line.fill_pattern(path, values)
            if pattern is None:
                raise TrialFailure(f"The path of the {option}, {path}, holds a None.")
            base = glob.escape(str(cwd or Path.cwd()))
            patterns[option] = os.path.normpath(os.path.join(base, os.path.expanduser(pattern)))
        return patterns

    def _plain_paths(self, folder: Path, checkpoint: Path | None, scratch: Path) -> dict[str, Path]:
        """Return ``dir`` and ``checkpoint`` for an override, which cannot hold ``=`` or a comma."""
        words = filter(overrides.is_unquoted_override, self.template)
        if _fields_of(words).isdisjoint(["dir", "checkpoint"]):
            return {}
        plain = {"dir": overrides.plain_path_to(folder, scratch)}
        if checkpoint and checkpoint.is_relative_to(folder):
            plain["checkpoint"] = plain["dir"] / checkpoint.relative_to(folder)
        return plain

    def _environment(
        self, values: Mapping[str, object], devices: int, cwd: Path | None
    ) -> dict[str, str]:
        env = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **os.environ}
        if not self.runs_per_rank(devices):
            env = {name: value for name, value in env.items() if name not in _RANK_VARIABLES}
            # The defaults of torchrun's options. Its own port would be the same in every trial.
            env |= {"PET_NPROC_PER_NODE": str(devices), "PET_MASTER_PORT": env["MASTER_PORT"]}
        env["PATH"] = self._search_path()
        for name, text in self.env.items():
            filled = fill(text, values)
            if filled is not None:
                env[name] = filled
        if cwd:
            env["PWD"] = str(cwd)
            # Modules are found as from the sweep's working folder, where `python -m` looks first.
            folders = [os.getcwd()] if "-m" in self.template else []
            folders += map(os.path.abspath, filter(None, env.get("PYTHONPATH", "").split(":")))
            env["PYTHONPATH"] = os.pathsep.join(folders)
        return env

    def _search_path(self) -> str:
        """Return a ``PATH`` with the sweep's own ``python``, also if that is not activated."""
        path, own = os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)
        if own not in path.split(os.pathsep):
            path = own + os.pathsep + path
        return self.env.get("PATH", path)


def _fields_of(texts: Iterable[str], known: Collection[str] = ()) -> set[str]:
    return {name for text in texts for name in fields(text, known)}


def _check_env(env: object) -> dict[str, str]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise ArgumentError(f"env must map variables to their values, not {env!r}.")
    if "CUDA_VISIBLE_DEVICES" in env:
        raise ArgumentError(
            "env must not set CUDA_VISIBLE_DEVICES: pass devices to the sweep. For a program "
            "that needs indices, set QDAQ_MASK=indices for the sweep."
        )
    return {str(name): str(value) for name, value in env.items()}


def _check_path(option: str, path: object) -> str | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or path == "":
        raise ArgumentError(f"{option} must be a path, not {path!r}.")
    return os.fsdecode(path)


def _check_labels(labels: object) -> list[str]:
    if labels is None or isinstance(labels, str):
        return [labels] if labels else []
    listed = list(labels) if isinstance(labels, Iterable) else [labels]
    if isinstance(labels, Mapping) or not all(isinstance(label, str) for label in listed):
        raise ArgumentError(f"labels must list names of parameters, not {labels!r}.")
    return list(map(str, listed))


def _starts_ranks(template: Sequence[str]) -> bool:
    """Return whether the program is a launcher of ranks. ``--strategy deepspeed`` is none."""
    for before, word in pairwise(["", *template]):
        name = os.path.basename(word)
        if before == "-m":
            return _LAUNCHER_MODULES.fullmatch(word) is not None
        if name in _LAUNCHERS:
            return True
        if word.endswith((".py", ".sh")) or not (before or _WRAPPERS.fullmatch(name)):
            break
    return False
