"""What the page says of the code and the machines behind the results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.analysis.labels import some
from lightning_qdaq.outcomes import Origin, TrialResult
from lightning_qdaq.text import counted

_MAIN_PACKAGES = ("python", "torch", "lightning")


def origin_table(trials: Sequence[TrialResult]) -> Table:
    """Return the commits, machines and main packages, and any package whose versions differ."""
    origins = [trial.origin for trial in trials if trial.attempts]
    facts = {
        "commit": [origin.commit for origin in origins],
        "host": [origin.host for origin in origins],
        "GPU": [origin.gpu for origin in origins],
    }
    for name, versions in _versions(origins).items():
        if name.lower() in _MAIN_PACKAGES or len(versions) > 1:
            facts[name] = [(origin.packages or {}).get(name) for origin in origins]
    rows = [[name, _tally(values)] for name, values in facts.items() if any(values)]
    notes = []
    if any(facts["commit"]):
        notes.append("Uncommitted changes are in the sweep's copy of the code: see qdaq diff.")
    return Table(["what", "the trials ran with"], rows, notes=notes)


def package_list(trials: Sequence[TrialResult]) -> list[str]:
    """Return each package with its versions."""
    versions = _versions(trial.origin for trial in trials)
    return [f"{name} {', '.join(own)}" for name, own in sorted(versions.items())]


def _versions(origins: Iterable[Origin]) -> dict[str, list[str]]:
    environments = {id(origin.packages): origin.packages or {} for origin in origins}
    versions: dict[str, list[str]] = {}
    for packages in environments.values():
        for name, version in packages.items():
            if version not in versions.setdefault(name, []):
                versions[name].append(version)
    return versions


def _tally(values: Sequence[str | None]) -> str:
    """Return the one value, or else each with the number of trials that had it."""
    counts = Counter(value or "none" for value in values)
    if len(counts) == 1:
        return next(iter(counts))
    listed = [f"{value} ({counted(count, 'trial')})" for value, count in counts.most_common()]
    return some(listed, most=6)
