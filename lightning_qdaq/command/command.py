"""An existing program as the trial."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from lightning_qdaq.command import command_line, overrides
from lightning_qdaq.command.command_line import BUILT_IN, as_text, fields, fill
from lightning_qdaq.command.program_run import Invocation, run_program
from lightning_qdaq.command.scraping import compile_patterns
from lightning_qdaq.errors import ArgumentError, TrialFailure, warn
from lightning_qdaq.runtime.session import current_session
from lightning_qdaq.system.channel import private_folder
from lightning_qdaq.trial import Trial

_EXPANDING = ("params", "overrides")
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
            parameter is true. The argument ``{params}`` becomes ``--name=value`` for each
            parameter, and ``{overrides}`` Hydra's ``name=value``. ``{{name}}`` is the text
            ``{name}``.
        env: Further environment variables, whose values are filled in too.
        scrape: A regular expression for each metric that the program prints, with the number in
            its first group. Each match is a report, while the program runs.
        metrics_file: A JSON, JSON Lines or CSV file whose numbers are reported when the program
            has ended. Its path is filled in too.
        labels: Parameters that only name a row. The program gets them only where the template
            names them.
        per_rank: Whether to run the program once for each device of the slot, or once in all. By
            default once in all for ``torchrun``, ``accelerate`` and ``deepspeed``.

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
        labels: str | Iterable[str] | None = None,
        per_rank: bool | None = None,
    ) -> None:
        self.template = command_line.split(template)
        if not isinstance(env, Mapping | None):
            raise ArgumentError(f"env must map variables to their values, not {env!r}.")
        self.env = {str(name): str(value) for name, value in (env or {}).items()}
        if "CUDA_VISIBLE_DEVICES" in self.env:
            raise ArgumentError(
                "env must not set CUDA_VISIBLE_DEVICES: pass devices to the sweep. For a program "
                "that needs indices, set QDAQ_MASK=indices for the sweep."
            )
        self.scrape = {} if scrape is None else compile_patterns(scrape)
        if not isinstance(metrics_file, str | os.PathLike | None) or metrics_file == "":
            raise ArgumentError(f"metrics_file must be a path, not {metrics_file!r}.")
        self.metrics_file = None if metrics_file is None else os.fspath(metrics_file)
        self.labels = _check_labels(labels)
        if not isinstance(per_rank, bool | None):
            raise ArgumentError(f"per_rank must be True, False or None, not {per_rank!r}.")
        self.per_rank = not _starts_ranks(self.template) if per_rank is None else per_rank
        self._parameters: list[str] = []  # Those of all the configurations that were checked.
        self._refuse_embedded("params")

    def __repr__(self) -> str:
        words = (w if command_line.is_field(w) else shlex.quote(w) for w in self.template)
        return f"Command({' '.join(words)!r})"

    def check_configs(self, configs: Sequence[Mapping[str, object]]) -> None:
        """Refuse configurations that do not fit. A parameter that one lacks is ``None`` in it."""
        distinct = list({id(config): config for config in configs}.values())
        self._check(list(dict.fromkeys(name for c in distinct for name in c)), distinct, True)

    def check(self, names: Collection[str], *, complete: bool = True) -> None:
        """The same for parameters whose values are not known; if not ``complete``, of one trial."""
        names = list(names) if complete else list(dict.fromkeys([*self._parameters, *names]))
        self._check(names, [], complete)

    def check_program(self) -> None:
        """Refuse a program that does not exist on this machine."""
        program = self.template[0]
        if not fields(program) and not shutil.which(program, path=self._search_path()):
            raise ArgumentError(
                f"The command's program {program!r} is not found or not executable."
            )

    def arguments(self, params: Mapping[str, object], **built_in: object) -> list[str]:
        """The command line for ``params`` and the values of ``seed``, ``id`` and so on."""
        return self._arguments(params, built_in, built_in)

    def __call__(self, trial: Trial) -> None:
        session = current_session()
        if session is None:
            raise ArgumentError("A Command runs only as a trial: pass it to run_sweep.")
        if self.per_rank or trial.rank == 0:
            with private_folder() as scratch:
                run_program(session, self._invocation(trial, Path(scratch)), Path(scratch))

    @property
    def _texts(self) -> list[str]:
        return [*self.template, *self.env.values(), self.metrics_file or ""]

    def _refuse_embedded(self, name: str) -> None:
        uses = sum(name in fields(text) for text in self._texts)
        if uses > self.template.count(f"{{{name}}}"):
            raise ArgumentError(f"{{{name}}} becomes several arguments, so it must stand alone.")

    def _check(
        self, names: list[str], configs: Sequence[Mapping[str, object]], complete: bool
    ) -> None:
        if clash := [name for name in names if name in (*BUILT_IN, "params")]:
            way = "use seeds=[...]" if clash[0] == "seed" else "rename it"
            raise ArgumentError(f"The parameter {clash[0]!r} hides {{{clash[0]}}}: {way}.")
        if "overrides" not in names:
            self._refuse_embedded("overrides")
        for text in self._texts:
            command_line.check_flags(text, names, configs)
        known = list(dict.fromkeys([*names, *BUILT_IN, *_EXPANDING]))
        used = {name for text in self._texts for name in fields(text, names)}
        if complete and (unknown := sorted(used.difference(known))):
            listed = ", ".join(known)
            raise ArgumentError(f"The command uses {{{unknown[0]}}}, which is none of: {listed}.")
        if complete and (stray := [label for label in self.labels if label not in names]):
            listed = ", ".join(names) or "there are none"
            raise ArgumentError(f"The label {stray[0]!r} is none of the parameters: {listed}.")
        passed = {n for text in (*self.template, *self.env.values()) for n in fields(text, names)}
        unused = [name for name in names if name not in (*passed, *self.labels)]
        if unused and not passed.intersection(_EXPANDING).difference(names):
            raise ArgumentError(
                f"The command never uses the parameter {unused[0]!r}. Add {{{unused[0]}}} or "
                "{params} to it, or list it in labels if it only names a row."
            )
        in_path = [name for name in fields(self.metrics_file or "") if name in names]
        if lacking := [name for name in in_path if any(c.get(name) is None for c in configs)]:
            raise ArgumentError(
                f"metrics_file uses {{{lacking[0]}}}, which is None in some trials. "
                "Use {dir} or {id}."
            )
        self._point_out_lone_options(configs, set() if complete else used.difference(known))
        self._parameters = names

    def _point_out_lone_options(
        self, configs: Sequence[Mapping[str, object]], lacking: set[str]
    ) -> None:
        """An option may be meant to stand alone, unless its parameter is not even given."""
        for option, word, name in command_line.separate_values(self.template):
            text = f"{option} would be left without its value where {name} is"
            way = f"Write {option}={word}, which is dropped as a whole."
            if name in (*BUILT_IN, *_EXPANDING):
                if name == "checkpoint":
                    warn(f"{text} None, as on a first attempt. {way}")
            elif name in lacking or any(name not in config for config in configs):
                raise ArgumentError(f"{text} not given. {way}")
            elif any(config[name] is None for config in configs):
                warn(f"{text} None. {way}")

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
            own = in_overrides if overrides.is_unquoted_override(word) else built_in
            if word == "{params}":
                arguments += [f"--{k}={as_text(v)}" for k, v in passed.items() if v is not None]
            elif word == "{overrides}" and "overrides" not in values:
                arguments += [overrides.override(name, value) for name, value in passed.items()]
            elif (filled := fill(word, {**own, **values})) is not None:
                arguments.append(filled)
        return arguments

    def _invocation(self, trial: Trial, scratch: Path) -> Invocation:
        built_in = {name: getattr(trial, name) for name in BUILT_IN}
        values = built_in | dict.fromkeys(self._parameters) | trial.params
        used = {name for text in (*self.template, *self.env.values()) for name in fields(text)}
        in_path = set(fields(self.metrics_file or ""))
        identity = {"seed", *trial.params}
        if (path := fill(self.metrics_file or "", values)) is None:
            raise TrialFailure(f"The path of the metrics_file, {self.metrics_file}, holds a None.")
        resumes = True if trial.checkpoint and "checkpoint" in used else None
        return Invocation(
            arguments=self._arguments(
                trial.params, built_in, built_in | self._plain(trial, scratch)
            ),
            env=self._environment(values, len(trial.slot)),
            params=trial.params,
            scrape=self.scrape,
            metrics_file=Path(path).expanduser().absolute() if path else None,
            owns_file=bool(in_path & {"dir", "id"}) or identity <= in_path,
            resumes=resumes if resumes or used & {"dir", "id"} else False,
            starts_ranks=not self.per_rank,
        )

    def _plain(self, trial: Trial, scratch: Path) -> dict[str, Path]:
        """``dir`` and ``checkpoint`` for an override, which cannot hold an ``=`` or a comma."""
        words = filter(overrides.is_unquoted_override, self.template)
        if not any({"dir", "checkpoint"}.intersection(fields(word)) for word in words):
            return {}
        plain = {"dir": overrides.plain_path_to(trial.dir, scratch)}
        if trial.checkpoint and trial.checkpoint.is_relative_to(trial.dir):
            plain["checkpoint"] = plain["dir"] / trial.checkpoint.relative_to(trial.dir)
        return plain

    def _environment(self, values: Mapping[str, object], devices: int) -> dict[str, str]:
        env = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **os.environ}
        if not self.per_rank:
            env = {name: value for name, value in env.items() if name not in _RANK_VARIABLES}
            # The defaults of torchrun's options. Its own port would be the same in every trial.
            env |= {"PET_NPROC_PER_NODE": str(devices), "PET_MASTER_PORT": env["MASTER_PORT"]}
        filled = {name: fill(text, values) for name, text in self.env.items()}
        own = {name: text for name, text in filled.items() if text is not None}
        return env | {"PATH": self._search_path()} | own

    def _search_path(self) -> str:
        """``python`` is the sweep's own, also when its environment has not been activated."""
        path, own = os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)
        return self.env.get(
            "PATH", path if own in path.split(os.pathsep) else own + os.pathsep + path
        )


def _check_labels(labels: object) -> list[str]:
    if labels is None or isinstance(labels, str):
        return [labels] if labels else []
    listed = list(labels) if isinstance(labels, Iterable) else [labels]
    if isinstance(labels, Mapping) or not all(isinstance(label, str) for label in listed):
        raise ArgumentError(f"labels must list names of parameters, not {labels!r}.")
    return list(map(str, listed))


def _starts_ranks(template: Sequence[str]) -> bool:
    """Not for ``--strategy deepspeed``, or for what follows the script."""
    for before, word in pairwise(["", *template]):
        name = os.path.basename(word)
        if before == "-m":
            return _LAUNCHER_MODULES.fullmatch(word) is not None
        if name in _LAUNCHERS:
            return True
        if word.endswith((".py", ".sh")) or not (before or _WRAPPERS.fullmatch(name)):
            break
    return False
