"""Several folders' results as one sweep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_qdaq.analysis.design import Config, Design
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.store.state import SweepState

# Which copy of a trial counts. Its score has no say, or merging would pick the lucky runs.
_PROGRESS = {"completed": 0, "pruned": 1, "running": 2, "pending": 4}


@dataclass(frozen=True)
class FolderPart:
    """One folder."""

    state: SweepState
    trials: Sequence[TrialResult]
    design: Design


def merge(parts: Sequence[FolderPart]) -> tuple[list[TrialResult], Design]:
    """Return the trials and the design of all folders together."""
    versions = _Versions(parts)
    chosen = _one_copy_of_each(parts, versions)
    confirming = {trial.id for part in parts for trial in part.design.confirming}
    ranked = {key: trial for key, trial in chosen.items() if trial.id not in confirming}
    seeds = Counter(
        (code, trial.config_id) for (code, _), trial in ranked.items() if trial.attempts
    )
    by = tuple(dict.fromkeys(name for part in parts for name in part.design.by))
    baselines = [
        {(versions.of_part(part), config) for _, config in part.design.baselines}
        for part in parts
        if part.design.baselines
    ]
    design = Design(
        # One contest has one baseline. In a study, each folder may hold other groups.
        baselines=frozenset().union(*(baselines if by else baselines[:1])),
        by=by,
        roots=tuple(root for part in parts for root in part.design.roots),
        over=tuple(dict.fromkeys(name for part in parts for name in part.design.over)),
        dropped={
            config: reason
            for part in parts
            for config, reason in _still_dropped(part, versions.of_part(part), seeds).items()
        },
        standard=replace(
            parts[0].design.standard, looks=max(part.design.standard.looks for part in parts)
        ),
        encoded={key: value for part in parts for key, value in part.design.encoded.items()},
        codes={trial.dir: code for (code, _), trial in chosen.items() if code},
        warnings=(*(text for part in parts for text in part.design.warnings), *versions.warnings()),
        confirming=tuple(trial for trial in chosen.values() if trial.id in confirming),
    )
    return list(ranked.values()), design


def _one_copy_of_each(
    parts: Sequence[FolderPart], versions: _Versions
) -> dict[tuple[str | None, str], TrialResult]:
    """Return the copy that counts of each trial, by the name of its code and by its id."""
    chosen: dict[tuple[str | None, str], TrialResult] = {}
    earlier_calls = 0
    for part in parts:
        for trial in (*part.trials, *part.design.confirming):
            code = versions.of_part(part)
            maker = versions.that_made(part, trial) if trial.stale else None
            if maker:
                code = versions.of_part(maker)
                trial = replace(trial, stale=False)
            if earlier_calls:  # The timeline shows the folders' calls one after another.
                spans = (replace(span, call=span.call + earlier_calls) for span in trial.spans)
                trial = replace(trial, spans=tuple(spans))
            rival = chosen.get((code, trial.id))
            if rival is None or _preference(trial) < _preference(rival):
                chosen[code, trial.id] = trial
        earlier_calls += len(part.state.calls)
    return chosen


def _preference(trial: TrialResult) -> tuple[int, bool]:
    return _PROGRESS.get(trial.status, 3), trial.stale


def _still_dropped(part: FolderPart, code: str | None, seeds: Counter[Config]) -> dict[Config, str]:
    """Return the folder's drops, but for those whose missing seeds other folders have."""
    own = Counter(trial.config_id for trial in part.trials)
    full = max(own.values(), default=0)
    return {
        (code, config): reason
        for (_, config), reason in part.design.dropped.items()
        if not own[config] < full <= seeds[code, config]
    }


class _Versions:
    """Folders grouped by their code. The first of a group stands for it."""

    def __init__(self, parts: Sequence[FolderPart]) -> None:
        self._groups: list[list[FolderPart]] = []
        for part in parts:
            group = next((g for g in self._groups if not any(_changes(p, part) for p in g)), None)
            if group is None:
                self._groups.append([part])
            else:
                group.append(part)
        roots = [group[0].state.root for group in self._groups]
        are_distinct = len({root.name for root in roots}) == len(roots)
        self._names = [root.name if are_distinct else str(root) for root in roots]
        self._name_of = {
            part.state.root: name if len(roots) > 1 else None
            for name, group in zip(self._names, self._groups, strict=True)
            for part in group
        }

    def of_part(self, part: FolderPart) -> str | None:
        return self._name_of[part.state.root]

    def that_made(self, part: FolderPart, trial: TrialResult) -> FolderPart | None:
        """Return a folder that still has the code of a trial that is stale in its own."""
        record, history = part.state.records[trial.id], part.state.code
        firsts = (group[0] for group in self._groups)
        return next((p for p in firsts if not history.changes(record, p.state.code.current)), None)

    def warnings(self) -> list[str]:
        first = self._groups[0]
        return [
            f"The trials in {name} ran other code than those in {self._names[0]} "
            f"({', '.join(sorted({f for a in first for b in group for f in _changes(a, b)}))}), so "
            "their rows stay apart. To pool seeds, run them with the same code."
            for name, group in zip(self._names[1:], self._groups[1:], strict=True)
        ]


def _changes(a: FolderPart, b: FolderPart) -> list[str]:
    files = a.state.code.differences(a.state.code.current, b.state.code.current)
    return [file for file in files if file not in b.state.code.written]
