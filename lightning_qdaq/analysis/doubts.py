"""All that casts doubt on a sweep's results. Each text names the trials and the remedy."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from lightning_qdaq.analysis.design import Config, Design
from lightning_qdaq.analysis.labels import count_statuses, row_names, some
from lightning_qdaq.analysis.ranking import Row
from lightning_qdaq.analysis.replicates import computed, same_runs
from lightning_qdaq.analysis.values import CLOCKS, numeric_metrics
from lightning_qdaq.errors import ArgumentError, QdaqError
from lightning_qdaq.objective import Objective
from lightning_qdaq.outcomes import DoubtKind, TrialResult
from lightning_qdaq.text import counted, printable


def require_winner(trials: Sequence[TrialResult], objective: Objective) -> None:
    """Raise an error that names the cause, if the completed trials cannot name a winner."""
    done = [trial for trial in trials if trial.status == "completed"]
    if not done:
        return
    for trial in done:
        if DoubtKind.UNCLEAR_SCORE in trial.doubts:
            question = trial.warnings[trial.doubts.index(DoubtKind.UNCLEAR_SCORE)]
            raise ArgumentError(printable(f"There is no winner yet. {question}"))
    objective.require_direction("Naming a winner")
    if not any(trial.score is not None and math.isfinite(trial.score) for trial in done):
        raise QdaqError(printable(f"There is no winner. {' '.join(_no_score(done))}".rstrip()))


def trial_doubts(trials: Sequence[TrialResult], design: Design) -> list[str]:
    """Return the warnings about the trials themselves, however they are grouped."""
    everyone = [*trials, *design.confirming]
    own = list(_of_trials(everyone))
    # A trial that saw its seed replaced has said so, and knows the cause.
    explained = {t.config_id for t in trials if DoubtKind.SAME_RANDOM_STATE in t.doubts}
    texts = [
        *design.warnings,
        *_no_score(trials),
        *own,
        *_stale(everyone),
        *_identical_seeds([t for t in trials if t.config_id not in explained], design),
    ]
    return [printable(text) for text in dict.fromkeys(texts)]


def ranking_doubts(rows: Sequence[Row], design: Design) -> list[str]:
    """Return the warnings about one group's ranking."""
    texts = [
        *_fewer_seeds(rows, design),
        *_dropped_but_ahead(rows),
        *_lacking_values(rows),
        *_unconfirmed(rows, design),
    ]
    return [printable(text) for text in dict.fromkeys(texts)]


def _named(trials: Sequence[TrialResult]) -> str:
    return f"{counted(len(trials), 'trial')} ({some([trial.name for trial in trials])})"


def _of_trials(trials: Iterable[TrialResult]) -> Iterator[str]:
    groups = defaultdict(list)
    for trial in trials:
        for text in trial.warnings:
            groups[text].append(trial)
    return (f"{_named(group)}: {text}" for text, group in groups.items())


def _stale(trials: Iterable[TrialResult]) -> Iterator[str]:
    stale = [trial for trial in trials if trial.stale]
    if stale:
        yield (
            f"{_named(stale)} ran with other code than that of the latest call. "
            "To run them afresh, set on_change to 'rerun'."
        )


def _no_score(trials: Sequence[TrialResult]) -> Iterator[str]:
    done = [trial for trial in trials if trial.status == "completed"]
    if any(DoubtKind.UNCLEAR_SCORE in trial.doubts for trial in done):
        return  # That trial's own warning says it.
    unscored = [trial for trial in done if trial.score is None]
    if unscored and len(unscored) == len(done):
        known = [name for name in numeric_metrics(done) if name not in CLOCKS]
        choice = f" They reported: {some(known, ', ')}." if known else ""
        yield (
            f"No trial has a score: {_named(done)} completed "
            f"without one. Set monitor and mode, or return a number.{choice}"
        )
    elif unscored:
        yield (
            f"{_named(unscored)} completed without a score, so their rows rank last. "
            "Let every trial report the monitor or return a number."
        )
    elif done and not any(math.isfinite(trial.score or 0) for trial in done):
        yield (
            f"No trial has a finite score: {_named(done)} gave "
            "NaN or infinity. Look in their logs for where they diverged."
        )


def _identical_seeds(trials: Iterable[TrialResult], design: Design) -> Iterator[str]:
    configs: dict[Config, list[TrialResult]] = defaultdict(list)
    for trial in trials:
        if trial.status == "completed" and trial.score is not None and math.isfinite(trial.score):
            configs[design.config(trial)].append(trial)
    repeated = [seeds for seeds in configs.values() if len(seeds) > 1]
    remedy = (
        "If the function is deterministic, one seed is enough. Otherwise remove what replaces the "
        "trial's seed, such as seed_everything(42) or a seed in a config file, and seed from "
        "trial.seed."
    )
    groups = (group for seeds in repeated for group in same_runs([[trial] for trial in seeds]))
    repeats = [seed[0] for group in groups if len(group) > 1 for seed in group]
    if repeats:
        yield (
            f"Different seeds gave identical runs in {_named(repeats)}, so those of a "
            f"configuration count as one seed. {remedy}"
        )
    elif repeated and all(map(_is_constant, repeated)):
        # A value or two can agree by chance, but hardly in all configurations and all their seeds.
        constant = [trial for seeds in repeated for trial in seeds]
        if not _may_be_a_tie(constant):
            yield f"Different seeds gave identical results in {_named(constant)}. {remedy}"


def _is_constant(seeds: Sequence[TrialResult]) -> bool:
    return len({trial.score for trial in seeds}) == 1 and len(set(map(computed, seeds))) == 1


def _may_be_a_tie(trials: Sequence[TrialResult]) -> bool:
    """Return whether they are just two seeds, with a score as round as an accuracy is."""
    score = trials[0].score or 0.0
    return len(trials) == 2 and math.isclose(score, round(score, 4), rel_tol=2e-7)


def _fewer_seeds(rows: Sequence[Row], design: Design) -> Iterator[str]:
    """Name the rows that were planned with fewer seeds than one that they beat."""
    if math.isinf(design.standard.looks):
        return  # In a race, that is by design.
    found, most = [], 0
    for index, row in reversed(list(enumerate(rows))):
        if not math.isfinite(row.mean):
            continue
        is_explained = row.is_unfinished or row.has_lost_seed or row.repeats or row.dropped
        if row.n < most and not is_explained:
            found.append((index, most))
        most = max(most, row.n)
    if found:
        names = row_names(rows)
        listed = [f"{names[i]}, with {rows[i].n} against {most}" for i, most in reversed(found)]
        subject = "A row has" if len(found) == 1 else f"{len(found):,} rows have"
        yield (
            f"{subject} fewer seeds than a row further down, and may lead by luck: {some(listed)}. "
            "Run the sweep again with the same seeds for every configuration."
        )


def _dropped_but_ahead(rows: Sequence[Row]) -> Iterator[str]:
    found = [
        index
        for index, row in enumerate(rows)
        if row.fell_behind and row.is_ahead_of(rows[0]) and not row.is_within_margin
    ]
    if found:
        names = row_names(rows)
        yield (
            f"Dropped, and yet with a better mean than the first row: "
            f"{some([names[index] for index in found])}. To settle it, run the sweep again "
            "without race, which adds only the missing seeds."
        )


def _lacking_values(rows: Sequence[Row]) -> Iterator[str]:
    found = [index for index, row in enumerate(rows) if row.lacking and row.dropped is None]
    if found:
        names = row_names(rows)
        over = ", ".join(rows[found[0]].lacking[0])
        yield (
            f"Seeds that lack a value of {over} do not count, in: "
            f"{some([names[index] for index in found])}. Run the sweep again with every value."
        )


def _unconfirmed(rows: Sequence[Row], design: Design) -> Iterator[str]:
    lost = [t for t in design.confirming if t.has_failed or t.status == "cancelled"]
    if lost:
        yield (
            f"The confirmation lacks {_named(lost)}: {count_statuses(lost)}. It describes only the "
            "seeds that completed. Remove the cause, and run those trials again."
        )
    confirmed = set(map(design.config, design.confirming))
    if confirmed and rows and design.config(rows[0].trials[0]) not in confirmed:
        yield (
            f"The first row, {row_names(rows)[0]}, is not the one that was confirmed. "
            "Run the sweep again with confirm to try it on new seeds."
        )
    elif confirmed and not design.baselines <= confirmed:
        yield (
            "The baseline did not run on the new seeds, so the confirmation does not compare with "
            "it. Run the sweep again with confirm and this baseline."
        )
