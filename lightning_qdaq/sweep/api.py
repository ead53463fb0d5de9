"""``run_sweep``."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import ParamSpec

from lightning_qdaq.analysis.results import SweepResults
from lightning_qdaq.options import Options
from lightning_qdaq.sweep.execution import execute
from lightning_qdaq.sweep.planning.plan import make_plan

_P = ParamSpec("_P")
_Run = Callable[[Options], SweepResults]


def _with_arguments_of(
    declared: Callable[_P, Options],
) -> Callable[[_Run], Callable[_P, SweepResults]]:
    """Give a function of ``Options`` their signature, for people, editors and type checkers."""

    def decorate(run: _Run) -> Callable[_P, SweepResults]:
        signature = inspect.signature(declared).replace(return_annotation="SweepResults")

        @functools.wraps(run)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> SweepResults:
            signature.bind(*args, **kwargs)  # Or the TypeError would be in the name of Options.
            return run(declared(*args, **kwargs))

        lines = "\n    ".join(f"{f.name}: {f.metadata['doc']}" for f in fields(Options))
        call.__doc__ = (inspect.getdoc(run) or "").replace("{options}", lines)
        vars(call)["__signature__"] = signature
        return call

    return decorate


@_with_arguments_of(Options)
def run_sweep(options: Options) -> SweepResults:
    """Call ``fn(trial)`` for each configuration and seed, each on a slot from the device queue.

    Args:
        {options}

    Raises:
        ArgumentError: Before any trial starts.
        FolderError: ``out`` is in use, full, or of a newer format.
        ScoreError: It is unclear which value is the score, or two seeds are one run.
        SweepError: Trials failed. Its ``results`` has all of them.

    Example:
        >>> results = run_sweep(
        ...     lambda trial: abs(trial.params["x"]), {"x": [-2, 1]}, mode="min", progress=False
        ... )
        >>> results.best_params
        {'x': 1}
    """
    return execute(make_plan(options)).checked(options.on_failure)
