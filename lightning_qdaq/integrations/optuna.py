"""Let Optuna propose and prune a sweep's trials."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

from lightning_qdaq import checks
from lightning_qdaq.errors import ArgumentError, FolderError
from lightning_qdaq.outcomes import Mode, TrialResult
from lightning_qdaq.store.history import monitored
from lightning_qdaq.store.identity import decode, encode, encode_params
from lightning_qdaq.text import show_params, show_value

try:
    import optuna
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "OptunaSearch needs Optuna. Install it with: pip install optuna", name=error.name
    ) from error
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState

__all__ = ["OptunaSearch"]

_KEY = "lightning_qdaq.proposal"
_DIRECTIONS: dict[Mode, Literal["minimize", "maximize"]] = {"min": "minimize", "max": "maximize"}
# Optuna goes through all of a trial's values for each new one. So past this many it is shown every
# second value, past twice as many every fourth, and so on.
_DENSE_STEPS = 1024

_Space = Mapping[str, BaseDistribution]
_SpaceFunction = Callable[[optuna.Trial], Mapping[str, Any]]


class OptunaSearch:
    """A ``search`` for ``run_sweep`` in which an Optuna study's sampler proposes.

    A proposal runs once per seed, and the study is told the mean score; in a race or under a
    limit, the first seed's. With one seed or with ``prune``, the study's pruner sees the first
    seed's values of ``monitor``, as steps 0, 1, 2 and so on, and may end the trial there.
    The sweep's folder records the proposals, so a search resumes without a storage of Optuna's.

    Under ``by`` each group has a study of its own and ``n_trials`` proposals. A space's function
    finds the group's values in ``trial.user_attrs``. A given ``study`` is then only their model:
    they get copies of its sampler and pruner, and are kept in its storage.

    Args:
        space: Parameter names to Optuna distributions, or a function that takes an Optuna trial,
            draws from it with its ``suggest_`` methods, and returns the parameters.
        n_trials: How many proposals the folder should hold, those of earlier calls included.
        study: By default one in memory, with Optuna's default sampler and pruner.

    Attributes:
        study: The study; without one given, ``None`` until a sweep has begun.
        groups: Under ``by``, each group's search, by a name such as ``"dataset=cifar-10"``.

    Example:
        >>> from optuna.distributions import FloatDistribution
        >>> search = OptunaSearch({"lr": FloatDistribution(1e-4, 1e-1, log=True)}, n_trials=20)
    """

    def __init__(
        self,
        space: _Space | _SpaceFunction,
        n_trials: int,
        study: optuna.Study | None = None,
    ) -> None:
        if callable(space):
            checks.function_of("space", space, "an Optuna trial")
        else:
            _check_distributions(space)
        if not isinstance(study, optuna.Study | None):
            raise ArgumentError(f"study must be an optuna.Study, not a {type(study).__name__}.")
        self.space = space if callable(space) else dict(space)
        self.n_trials = checks.whole_number("n_trials", n_trials, 1)
        self.study = self._given = study
        self.groups: dict[str, OptunaSearch] = {}
        self._group_params: dict[str, Any] = {}
        self._model: optuna.Study | None = None

    @property
    def names(self) -> Collection[str] | None:
        return None if callable(self.space) else self.space.keys()

    @property
    def mode(self) -> Mode | None:
        """The direction of the study that it was given."""
        if self._given is None:
            return None
        return "max" if self._given.directions[0].name == "MAXIMIZE" else "min"

    def check(self, mode: Mode) -> None:
        directions = [d.name.lower() for d in self._given.directions] if self._given else None
        if directions not in (None, [_DIRECTIONS[mode]]):
            raise ArgumentError(
                f"The study's direction is {' and '.join(directions or ())}, but the sweep's mode "
                f"is {mode!r}. Create it with direction={_DIRECTIONS[mode]!r}, or change mode."
            )

    def for_group(self, params: Mapping[str, Any]) -> OptunaSearch:
        search = OptunaSearch(self.space, self.n_trials)
        search._group_params = dict(params)
        search._model = self._given
        self.groups[show_params(params)] = search
        return search

    def begin(self, mode: Mode, monitor: str | None, *, default_pruner: bool) -> None:
        if self._model is not None:
            self._given = _study_like(self._model, show_params(self._group_params))
        pruner = None if default_pruner else optuna.pruners.NopPruner()
        self.study = self._study = self._given or optuna.create_study(
            direction=_DIRECTIONS[mode], pruner=pruner
        )
        self._monitor = monitor
        self._stored = {t.user_attrs[_KEY]: t for t in self._study.trials if _KEY in t.user_attrs}
        self._live: dict[str, optuna.Trial] = {}
        self._steps: dict[str, int] = {}

    def restore(self, key: str, drawn: Mapping[str, Any]) -> dict[str, Any]:
        try:
            if callable(self.space):
                replay = _Replay(drawn, len(self._study.get_trials(deepcopy=False)))
                self._name_group(replay)
                params = _checked(self.space(replay))  # type: ignore[arg-type]
                own, distributions = replay.drawn()
            else:
                own = {name: _original(self.space[name], value) for name, value in drawn.items()}
                params, distributions = own, self.space
            if own.keys() != drawn.keys():
                raise LookupError("The space no longer draws all of it.")
            fresh = optuna.trial.create_trial(
                state=TrialState.RUNNING,
                params=own,
                distributions=distributions,
                user_attrs={_KEY: key},
            )
        except (LookupError, ValueError, TypeError) as error:
            raise FolderError(
                f"The folder holds the proposal {dict(drawn)}, which is not in this search's "
                "space. A space can widen, but for any other change pass a new out."
            ) from error
        stored = self._stored.get(key)
        if stored is None or stored.state == TrialState.FAIL:
            self._study.add_trial(fresh)
            stored = self._study.get_trials(deepcopy=False)[-1]
        if stored.state == TrialState.RUNNING:
            self._live[key] = optuna.Trial(self._study, stored._trial_id)  # noqa: SLF001
            self._steps[key] = max(stored.intermediate_values, default=-1) + 1
        # A seeded sampler would start over, and propose what the folder already holds.
        self._study.sampler.reseed_rng()
        return params

    def ask(self, key: str) -> tuple[dict[str, Any], dict[str, Any]]:
        trial = self._live[key] = self._study.ask(None if callable(self.space) else self.space)
        trial.set_user_attr(_KEY, key)
        self._name_group(trial)
        if callable(self.space):
            params = _checked(self.space(trial))
            return trial.params, params
        params = {name: trial.params[name] for name in self.space}
        return params, params

    def discard(self, key: str) -> None:
        if key in self._live:
            self._end(key, None, TrialState.FAIL)

    def should_prune(self, key: str, values: Sequence[float]) -> bool:
        if key not in self._live:  # The study has its result from before the code changed.
            return False
        self._report(key, values)
        return _is_shown(len(values) - 1) and self._live[key].should_prune()

    def tell(self, key: str, trials: Sequence[TrialResult]) -> None:
        if key not in self._live:
            return
        monitor = self._monitor
        if monitor:
            self._report(key, [entry[monitor] for entry in monitored(trials[0].history, monitor)])
        scores = [t.score for t in trials if t.status == "completed" and t.score is not None]
        if trials[0].status == "pruned":
            self._end(key, None, TrialState.PRUNED)
        elif len(scores) == len(trials) and not math.isnan(sum(scores)):
            self._end(key, statistics.fmean(scores), TrialState.COMPLETE)
        else:
            self._end(key, None, TrialState.FAIL)

    def _name_group(self, trial: optuna.trial.BaseTrial) -> None:
        for name, value in self._group_params.items():
            # A storage holds only JSON.
            is_plain = value is None or isinstance(value, bool | int | float | str)
            trial.set_user_attr(name, value if is_plain else show_value(value))

    def _end(self, key: str, value: float | None, state: TrialState) -> None:
        try:
            self._study.tell(self._live.pop(key), value, state)
        except RuntimeError as error:
            # A sampler that has tried everything stops the study, which only `optimize` allows.
            if "Study.stop" not in str(error):
                raise

    def _report(self, key: str, values: Sequence[float]) -> None:
        for step in range(self._steps.get(key, 0), len(values)):
            if _is_shown(step):
                self._live[key].report(values[step], step)
            self._steps[key] = step + 1


class _Replay(optuna.trial.FixedTrial):
    """Answers a space's function with what the journal says it drew."""

    def __init__(self, drawn: Mapping[str, Any], number: int) -> None:
        super().__init__(dict(drawn), number)
        self._shown = drawn
        self._choices: dict[str, BaseDistribution] = {}

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        self._choices[name] = CategoricalDistribution(choices)
        return _original(self._choices[name], self._shown[name])

    def drawn(self) -> tuple[dict[str, Any], dict[str, BaseDistribution]]:
        chosen = {name: _original(d, self._shown[name]) for name, d in self._choices.items()}
        return self.params | chosen, self.distributions | self._choices


def _study_like(model: optuna.Study, group: str) -> optuna.Study:
    """Return a group's study, which has the storage and the settings of ``model``."""
    return optuna.create_study(
        storage=model._storage,  # noqa: SLF001
        sampler=copy.deepcopy(model.sampler),
        pruner=copy.deepcopy(model.pruner),
        study_name=f"{model.study_name} {group}",
        direction=model.direction,
        load_if_exists=True,
    )


def _is_shown(step: int) -> bool:
    """Return whether the study gets the value of this step."""
    stride = 1 << (step // _DENSE_STEPS).bit_length()
    return step % stride == 0


def _check_distributions(space: object) -> None:
    if not isinstance(space, Mapping) or not space:
        raise ArgumentError(
            "space must map names to Optuna distributions, or be a function of an Optuna trial, "
            f"not {space!r}."
        )
    for name, distribution in space.items():
        if not isinstance(name, str) or not isinstance(distribution, BaseDistribution):
            raise ArgumentError(
                f"space[{name!r}] must be an Optuna distribution under a string, such as "
                f"FloatDistribution(0, 1), not {distribution!r}."
            )
        encode_params({name: getattr(distribution, "choices", ())})


def _checked(params: object) -> dict[str, Any]:
    if not isinstance(params, Mapping) or not all(isinstance(k, str) and k for k in params):
        raise ArgumentError(
            "The space's function must return the parameters by name, such as "
            f"{{'lr': trial.suggest_float('lr', 0, 1)}}, not {params!r}."
        )
    return dict(params)


def _original(distribution: BaseDistribution, stored: Any) -> Any:
    """Return the choice that ``stored`` stands for: the journal shows a class as text."""
    if not isinstance(distribution, CategoricalDistribution):
        return stored
    return {repr(decode(encode(choice))): choice for choice in distribution.choices}[repr(stored)]
