"""Find our state in a checkpoint, and bring that of an earlier release to the current format.

Format 1 had only the random state under ``KEY``. All else was a trial's, under ``TRIAL_KEY``, and
the first release had only ``id``, ``attempt``, ``reports``, ``stopped`` and ``metrics`` there.
"""

from __future__ import annotations

from typing import Any

import torch

from lightning_qdaq.errors import QdaqError

# Not among the callbacks' states, where it would belong to one class: a checkpoint that a sweep
# wrote resumes under ExperimentSetup, and a Trainer with neither does not ask for a callback.
KEY = "lightning_qdaq.random_state"
TRIAL_KEY = "lightning_qdaq.trial"
FORMAT = 2

_Plain = dict[str, Any]
_POINTS = {"step": "step", "validation": "step end", "epoch": "epoch", "end": "end"}


def resume_state(checkpoint: _Plain) -> _Plain | None:
    """Return the fields of a ``ResumeState``."""
    state: _Plain | None = checkpoint.get(KEY)
    if state is None or _format_of(state) == FORMAT:
        return state
    trial = checkpoint.get(TRIAL_KEY, {})
    stoppers = [key for key in checkpoint.get("callbacks", {}) if "EarlyStopping" in key]
    return {
        "seed": state["seed"],
        "stopped_by": stoppers if state["stopped_early"] else [],
        "ranks": {rank: _rank_of_format_1(state, trial, rank) for rank in state["ranks"]},
    }


def trial_state(checkpoint: _Plain) -> _Plain | None:
    """Return the fields of a ``TrialState``."""
    state = checkpoint.get(TRIAL_KEY)
    if not state:
        return None
    if _format_of(state) == FORMAT:
        return {name: value for name, value in state.items() if name != "format"}
    logged = state.get("ranks", {}).get(0, {}).get("logged", {})
    best = None
    if state.get("best"):
        best = dict(zip(("monitor", "metric", "mode", "loss"), state["best"], strict=True))
    return {
        **{name: state[name] for name in ("id", "attempt", "reports", "stopped")},
        **{name: state.get(name) for name in ("stage", "fit", "batch_sizes")},
        "unreported": [name for name, (_, is_reported) in logged.items() if not is_reported],
        "is_whole": state.get("point", "epoch") is not None,
        "fit_digests": {
            number: {"model": model, "data": data}
            for number, (model, data) in state.get("looks", {}).items()
        },
        "best": best,
        "savers": state.get("savers", {}),
    }


def _format_of(state: _Plain) -> int:
    number: int = state.get("format", 1)
    if number > FORMAT:
        raise QdaqError(
            f"This checkpoint's random state has format {number}, and this version reads up to "
            f"{FORMAT}. Upgrade lightning-qdaq to resume from it."
        )
    return number


def _rank_of_format_1(state: _Plain, trial: _Plain, rank: int) -> _Plain:
    own = trial.get("ranks", {}).get(rank, {})
    within = own.get("within")
    if within or trial.get("point") == "end":
        point = _POINTS[trial["point"]]
    else:
        point = "epoch" if state["between_epochs"] else "unknown"
    if "logged" in own:
        logged = {name: tensor for name, (tensor, _) in own["logged"].items()}
    else:
        logged = {name: torch.tensor(value) for name, value in trial.get("metrics", {}).items()}
    return {
        "point": point,
        "is_exact": point != "unknown" or trial.get("point") == "epoch",
        "generators": state["ranks"][rank],
        "last_reload": state["last_reload"],
        "has_validated": state.get("has_validated", False),
        "plateau_steps": {} if within else state["plateau_steps"],
        "metrics": own.get("metrics", {}),
        "logged": logged,
        "data": None,
        "epoch": within and _epoch_of_format_1(within),
        "last_step": None,
    }


def _epoch_of_format_1(within: _Plain) -> _Plain:
    return {
        "loop": None,
        "before_loaders": within["loaders"],
        "before_epoch": within["epoch"],
        **{name: within[name] for name in ("skips_plateau_step", "sums", "prefetched")},
    }
