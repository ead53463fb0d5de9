"""Decide what a call does about results that other code has made, by ``on_change``."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from lightning_qdaq.code import diffs, digests, units, variables
from lightning_qdaq.code.fingerprint import Code
from lightning_qdaq.code.frozen import FrozenCopy
from lightning_qdaq.code.history import Change
from lightning_qdaq.code.modules import Reader
from lightning_qdaq.code.units import Fingerprint, Unit
from lightning_qdaq.store.events import Event, Restored, Shelved
from lightning_qdaq.store.history import monitored
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.state import ShelvedRecord, SweepState
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.versions.older_digests import older_digests
from lightning_qdaq.text import counted, printable

_NAMES_SHOWN = 10
_DIFF_LINES_SHOWN = 40
_CHOICES = """\
Undo the change, pass another folder as out, or choose:
  on_change='accept'  if the change is harmless. The results count as those of the new code.
  on_change='rerun'   to run these trials again. Their old folders are kept.
  on_change='warn'    to mix old and new results, with the old ones marked."""


@dataclass
class Review:
    """What a call is to do about the folder's results, before any trial starts.

    Attributes:
        code: The call's fingerprint, with today's version of all that earlier trials have used.
        restoring: The events by which shelved results of this code take their places again.
        shelved: Results of other code that make way for new ones.
        origin: The events that describe the frozen copy, once there is one.
        accepted: The labels of the units whose change is accepted.
        notice: What to tell the user of that.
        warning: What to warn of.
        refusal: Why the call must not go on.
    """

    code: Fingerprint
    restoring: list[Shelved | Restored] = field(default_factory=list)
    shelved: list[Shelved] = field(default_factory=list)
    origin: list[Event] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    notice: str | None = None
    warning: str | None = None
    refusal: str | None = None

    @property
    def restarted(self) -> int:
        """How many results start afresh. Failed trials whose code was mended are none."""
        return len(self.shelved) if self.notice else 0

    @property
    def moves(self) -> list[Shelved | Restored]:
        return [*self.restoring, *self.shelved]


def review_folder(plan: Plan, state: SweepState, code: Code, read: Reader) -> Review:
    """Compare the folder's results with the call's ``code``. This changes nothing."""
    review = Review(_todays_code(plan, state, code, read))
    records = dict(state.records)
    for trial_id, shelf in state.shelved.items():
        index = _index_to_restore(state, records.get(trial_id), shelf, review.code)
        if index is not None:
            if trial_id in records:
                review.restoring.append(Shelved(trial_id))
            review.restoring.append(Restored(trial_id, index))
            records[trial_id] = shelf[index].record

    changes = {key: state.code.changed_units(rec, review.code) for key, rec in records.items()}
    stale = [record for key, record in records.items() if changes[key]]
    # A trial that has left neither a result nor a checkpoint has nothing to be mixed with.
    with_work = [r for r in records.values() if _has_result(r, plan) or state.last_checkpoint(r)]
    stale_work = [record for record in with_work if changes[record.trial.id]]
    found = [change for record in stale_work for change in changes[record.trial.id]]
    on_change = plan.options.on_change
    headline = _headline(state, stale_work, found, code.root)

    if all(record.status == "failed" and not _has_result(record, plan) for record in with_work):
        # Mending what made every trial fail is no change, so it is neither refused nor warned of.
        # The same holds while no trial has left any work.
        afresh = [r for r in stale if _starts_afresh(plan, state, r, changes[r.trial.id])]
        review.shelved = _shelve(plan, afresh)
        if on_change == "accept":
            _accept(review, found)
    elif on_change == "rerun":
        review.shelved = _shelve(plan, stale)
        if review.shelved and found:
            review.notice = headline
    elif on_change == "accept" and found:
        _accept(review, found)
        review.notice = f"{headline} They count as this code's from now on."
    elif on_change == "warn" and found:
        review.warning = (
            f"{headline} They are kept and marked; on_change='rerun' would run them afresh."
        )
    elif found:
        review.refusal = _refusal(plan, state, stale_work, changes, code.root)
    return review


def given_units(trial: TrialSpec) -> Fingerprint:
    """Return the units of the settings that the launcher gives one trial, as a Hydra job has."""
    return {
        f"{units.GIVEN}{trial.id}:{name}": Unit(name, digests.digest(text))
        for name, text in (trial.settings or {}).items()
    }


def listed(labels: Collection[str]) -> str:
    more = f" and {len(labels) - _NAMES_SHOWN:,} more" if len(labels) > _NAMES_SHOWN else ""
    return printable(", ".join(sorted(labels)[:_NAMES_SHOWN])) + more


# Today's code


def _todays_code(plan: Plan, state: SweepState, code: Code, read: Reader) -> Fingerprint:
    roots = [*state.code.older_roots, *(frozen.root for frozen in state.origins.values())]
    earlier_roots = list(dict.fromkeys(reversed(roots)))
    today, texts = dict(code.units), dict(code.texts)
    for key, unit in state.code.known().items():
        if key.startswith(units.USED):
            places = (os.path.join(root, unit.label) for root in (code.root, *earlier_roots))
            found = (read(os.path.normpath(place)) for place in places)
            text = next((text for text in found if text is not None), None)
            if text is None:
                today[key] = _missing(unit, code.root, earlier_roots)
            else:
                today[key] = digests.file_unit(unit.label, text)
                texts[unit.label] = text
        elif key.startswith(units.READ):
            name = key.removeprefix(units.READ)
            today |= variables.units_of([name], units.READ, code.root, os.environ)
        else:
            today[key] = unit
    for trial in plan.trials:
        if trial.id in state.records or trial.id in state.shelved:
            today |= given_units(trial)

    for key, unmatched in state.code.unmatched_older_digests().items():
        if key in today:
            text = None if key in code.definitions else texts.get(today[key].label)
            taken = older_digests(key, plan.options.fn, code, text)
            today[key] = today[key].with_aliases(unmatched & taken)
    return today


def _missing(unit: Unit, root: str, earlier_roots: Sequence[str]) -> Unit:
    """A file that is not found may have been deleted, or lie on another machine."""
    is_below_root = not unit.label.startswith(os.pardir)
    has_folder = os.path.isdir(os.path.join(root, os.path.dirname(unit.label)))
    is_deleted = list(earlier_roots) == [root] and is_below_root and has_folder
    return Unit(unit.label, units.DELETED) if is_deleted else unit


# What becomes of each record


def _has_result(record: Record, plan: Plan) -> bool:
    """Count also a trial that lacked only the right name of the monitor, which this call has."""
    monitor = plan.options.monitor
    if record.is_unscored:
        return not monitor or bool(monitored(record.history, monitor))
    return record.is_kept


def _index_to_restore(
    state: SweepState, current: Record | None, shelf: Sequence[ShelvedRecord], code: Fingerprint
) -> int | None:
    """Return the place on a trial's shelf of what this code has made, if that is needed."""
    is_absent_or_stale = current is None or bool(state.code.changed_units(current, code))
    if current and current.status in ("running", "cancelled"):
        return None
    if current and current.is_kept and not is_absent_or_stale:
        return None
    for index in reversed(range(len(shelf))):
        record, moved_to = shelf[index].record, shelf[index].moved_to
        if not (state.root / (moved_to or record.trial.dir)).is_dir():  # Someone has deleted it.
            continue
        has_checkpoint = not moved_to and state.last_checkpoint(record)
        can_go_on = is_absent_or_stale and has_checkpoint and not record.is_unscored
        if (record.is_kept or can_go_on) and not state.code.changed_units(record, code):
            return index
    return None


def _starts_afresh(plan: Plan, state: SweepState, record: Record, changes: list[Change]) -> bool:
    """Return whether a failed trial leaves its folder behind, now that its code is mended.

    Under ``"warn"`` and ``"accept"`` a checkpoint is still worth its hours.
    """
    if record.status != "failed":
        return plan.options.on_change == "rerun"
    # A program that has run to its end would print nothing for a corrected pattern.
    has_new_pattern = any(change.key.startswith(units.SCRAPED) for change in changes)
    # Code may resume from any file in its folder.
    has_left_work = any(path != state.log(record) for path in state.folder(record).glob("*"))
    is_strict = plan.options.on_change == "error" or has_new_pattern
    return plan.options.on_change == "rerun" or (is_strict and has_left_work)


def _shelve(plan: Plan, records: Iterable[Record]) -> list[Shelved]:
    """Return the events that shelve what this call concerns, also seeds that it may not rerun."""
    concerned = _concerned(plan, records)
    return [Shelved(record.trial.id) for record in concerned if record.status != "cancelled"]


def _concerned(plan: Plan, records: Iterable[Record]) -> list[Record]:
    """Return those that could share a row with this call's trials, or be compared with one."""
    if plan.options.search or plan.over:
        return list(records)
    configs = {trial.config_id for trial in plan.trials}
    return [record for record in records if record.trial.confirms or record.trial.config in configs]


def _accept(review: Review, changes: Iterable[Change]) -> None:
    labels = set()
    for change in changes:
        review.code[change.key] = review.code[change.key].with_aliases(set(change.before.digests))
        labels.add(change.now.label)
    review.accepted = sorted(labels)


# What the user is told


def _headline(
    state: SweepState, records: Sequence[Record], changes: Collection[Change], root: str
) -> str:
    labels = {change.now.label for change in changes}
    labels.update(name for _, name in _edited_configs(state, changes, root))
    trials = counted(len(records), "trial")
    return f"The code has changed since {trials} in {state.root} ran: {listed(labels)}."


def _edited_configs(
    state: SweepState, changes: Iterable[Change], root: str
) -> list[tuple[FrozenCopy, str]]:
    """Return the files that may be why the settings given to a trial have changed."""
    calls = {change.call for change in changes if change.key.startswith(units.GIVEN)}
    copies = set(filter(None, map(state.frozen_copy, calls)))
    return [(copy, name) for copy in copies for name in diffs.edited_config_files(copy, root)]


def _refusal(
    plan: Plan,
    state: SweepState,
    stale: list[Record],
    changes: dict[str, list[Change]],
    root: str,
) -> str | None:
    # Rows that an earlier call has left to their old code stay so, until they are asked for.
    # Given no fingerprint, changed_units compares with the code of the last call.
    concerned = {record.trial.id for record in _concerned(plan, stale)}
    records = [r for r in stale if r.trial.id in concerned or not state.code.changed_units(r)]
    if not records:
        return None
    found = {change for record in records for change in changes[record.trial.id]}
    copies = ((state.frozen_copy(change.call), change.before.label) for change in found)
    files = [(copy, name) for copy, name in copies if copy] + _edited_configs(state, found, root)
    diff = diffs.diff_to_today(files, root).splitlines()
    if len(diff) > _DIFF_LINES_SHOWN:
        diff[_DIFF_LINES_SHOWN:] = ["... `qdaq diff` shows the rest."]
    details = sorted(filter(None, {_what_differs(change) for change in found}))[:_NAMES_SHOWN]
    shown = [printable(line, keep="\t") for line in (*details, *diff)]
    parts = [_headline(state, records, found, root), "\n".join(shown), _CHOICES]
    return "\n\n".join(filter(None, parts))


def _what_differs(change: Change) -> str | None:
    """Explain a change that a diff may not show, as that of an argument of the script."""
    if not change.key.startswith(units.VALUE):
        return None
    name = change.key.rpartition(":")[2]
    if name.endswith("/"):
        return f"In {change.now.label}, a path in {name[:-1]} leads to another place."
    return f"In {change.now.label}, {name} has another value."
