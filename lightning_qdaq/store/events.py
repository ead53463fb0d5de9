"""What a journal can hold. A field's name is its key there, and its annotation is checked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypedDict

from lightning_qdaq.code.units import StoredFingerprint
from lightning_qdaq.objective import Objective, ScoreRule
from lightning_qdaq.outcomes import DoubtKind, Mode, Reason, Status

FORMAT = 3

_UNSTORED = {"unstored": True}  # Travels between the processes, but is not written.

# The sources of reports, beside "fit 2" and "STAGE/fit 1".
VALIDATE = "validate"
TEST = "test"
RETURNED = "returned"  # The dict that the function returned.
UNNUMBERED_FIT = "fit"  # Any fit of format 1, which does not say which weights gave a report.


def is_of_fit(source: str | None) -> bool:
    """Return whether a report with this source was made during a fit."""
    return source not in (None, VALIDATE, TEST, RETURNED)


@dataclass(frozen=True, slots=True)
class Call:
    """One call into the folder.

    Attributes:
        accepted: The units of code whose change it has accepted, by their labels.
        baselines: The id of the configuration to compare with; under ``by``, one for each group.
        by: The parameters whose values make the groups.
        over: The parameters that rows leave out.
        warnings: What casts doubt on the call as a whole.
        races: Whether ``race`` or ``prune`` decides which trials run.
        seeds: How many seeds a row can get; 0 in older formats.
        is_sequential: Whether the scores decide how many they get, or a limit may cut them short.
        margin: The difference that is too small to matter; ``"auto"`` for the leaders' deviation.
        assumes_min: Whether ``mode`` stays ``"min"`` in a later call that gives none.
        sweep: Calls that share it are one sweep: those of a search, or Hydra's batches.
        configs: The ids of the configurations that it has planned.
        format: The format of the release that made the call.
    """

    kind: ClassVar[str] = "call"
    uid: str
    time: float
    monitor: str | None
    mode: Mode | None
    threads: int
    code: StoredFingerprint
    baselines: list[str] = field(default_factory=list)
    by: list[str] = field(default_factory=list)
    over: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    races: bool = False
    score: ScoreRule | None = None
    seeds: int = 0
    is_sequential: bool = False
    margin: float | Literal["auto"] | None = None
    assumes_min: bool = False
    accepted: list[str] = field(default_factory=list)
    sweep: str = ""
    configs: list[str] = field(default_factory=list)
    format: int = FORMAT
    objective: Objective = field(init=False, repr=False, compare=False, metadata=_UNSTORED)

    def __post_init__(self) -> None:
        object.__setattr__(self, "objective", Objective(self.monitor, self.mode, self.score))


@dataclass(frozen=True, slots=True)
class Frozen:
    """Where the latest call's code comes from. Files are named within the folder of copies.

    Attributes:
        root: The call's working folder.
        out: Where the sweep's folder lay.
        copy: The frozen copy of the project.
        uncommitted: The patch from ``commit`` to the tracked files, if they differed.
        launched_by: The command line that made the call.
    """

    kind: ClassVar[str] = "frozen"
    root: str
    out: str
    copy: str
    host: str
    commit: str | None = None
    uncommitted: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    launched_by: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Runnable:
    """How to run the latest call's trials again.

    Attributes:
        command: The arguments of its ``Command``, without their secrets.
        target: Its function as ``module:name``, if an import gives that.
        snapshot: The file that holds its function with all that this needs, among the copies.
        problem: Why there is no such file.
        import_path: The project's folders that it imported from.
    """

    kind: ClassVar[str] = "runnable"
    command: dict[str, Any] | None = None
    target: str | None = None
    snapshot: str | None = None
    problem: str | None = None
    import_path: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Edited:
    """These units have changed during the latest call, and its later attempts get them so."""

    kind: ClassVar[str] = "edit"
    time: float
    code: StoredFingerprint


@dataclass(frozen=True, slots=True)
class Shelved:
    """The trial's record is of other code, and no longer counts.

    Its files are kept. Where the next record needs their folder, they are ``moved_to`` another.
    """

    kind: ClassVar[str] = "shelve"
    id: str
    moved_to: str | None = None


@dataclass(frozen=True, slots=True)
class Restored:
    """The record at ``index`` among the trial's shelved ones counts again, as its code is back."""

    kind: ClassVar[str] = "restore"
    id: str
    index: int


@dataclass(frozen=True, slots=True)
class Dropped:
    """This call runs no more seeds of these configurations, which make up one row.

    An empty ``reason`` takes that back.
    """

    kind: ClassVar[str] = "drop"
    configs: list[str]
    reason: str


@dataclass(frozen=True, slots=True)
class RanAhead:
    """These trials filled idle lanes, and this call's race has ended without their scores.

    Without ``in_vain``, that is taken back.
    """

    kind: ClassVar[str] = "ahead"
    trials: list[str]
    in_vain: bool


@dataclass(frozen=True, slots=True)
class Steered:
    """A request from ``qdaq pause`` or its kin, and what came of it."""

    kind: ClassVar[str] = "request"
    time: float
    request: str
    answer: str


@dataclass(frozen=True, slots=True)
class Finished:
    """The call has ended, with the exit status that ``qdaq run`` has for that.

    Attributes:
        left: The most trials that are still to come.
    """

    kind: ClassVar[str] = "finish"
    time: float
    exit_status: int
    left: int = 0


@dataclass(frozen=True, slots=True)
class Proposal:
    """What a search has drawn. Under ``by``, ``group`` has the encoded values of its group."""

    kind: ClassVar[str] = "proposal"
    params: dict[str, Any]
    group: str = ""


class Subject(TypedDict):
    """The weights that an evaluation is given. Paths are relative to the evaluated sweep's folder.

    Attributes:
        training: When the trial's last attempt began, which training again changes.
        score: The trial's score, as text so that NaN equals NaN.
        modified: The checkpoint's time of change, in nanoseconds.
    """

    training: float
    checkpoint: str
    score: str
    size: int
    modified: int


@dataclass(frozen=True, slots=True)
class Definition:
    """Defines a trial, or starts it afresh. ``params`` are encoded, and ``dir`` is relative.

    A trial that ``confirms`` the ranking has no part in it. In the folder of an evaluation, a
    trial ``evaluates`` the checkpoint of the one that has the same id.
    """

    kind: ClassVar[str] = "trial"
    id: str
    config: str
    name: str
    seed: int
    params: dict[str, Any]
    dir: str
    log: str | None
    confirms: bool = False
    evaluates: Subject | None = None


@dataclass(frozen=True, slots=True)
class Start:
    """``checkpoint`` says whether the attempt has one to go on from."""

    kind: ClassVar[str] = "start"
    slot: list[int | str]
    lane: int
    checkpoint: bool


@dataclass(frozen=True, slots=True)
class Report:
    """Entry ``index`` of the history, which now ends with it.

    Attributes:
        source: ``"fit 2"`` or ``"STAGE/fit 1"`` during a fit, or one of the sources above.
            ``None`` for a report of the user's own code.
        training: For a report outside a fit, the stage and the trained model that it is about.
    """

    kind: ClassVar[str] = "report"
    index: int
    metrics: dict[str, Any]
    awaits_verdict: bool = field(default=False, metadata=_UNSTORED)
    source: str | None = None
    training: str | None = None


@dataclass(frozen=True, slots=True)
class Resumed:
    """The trial goes on from a point at which its history had ``count`` entries."""

    kind: ClassVar[str] = "resume"
    count: int


@dataclass(frozen=True, slots=True)
class Phases:
    """This attempt's seconds per phase so far."""

    kind: ClassVar[str] = "phases"
    seconds: dict[str, float]


@dataclass(frozen=True, slots=True)
class BestSaved:
    """The best checkpoint by a saver's own monitor, for a trial whose score is no report's.

    The journal makes a path relative, if it lies in the folder.
    """

    kind: ClassVar[str] = "checkpoint"
    path: str


@dataclass(frozen=True, slots=True)
class Weights:
    """``path`` holds the weights that gave entry ``index`` of the history, or else no entry's.

    Attributes:
        twin: The user's own name for the same file. Their saver may replace or delete it.
    """

    kind: ClassVar[str] = "weights"
    path: str
    index: int | None
    twin: str | None = None


@dataclass(frozen=True, slots=True)
class Reseeded:
    """The code has seeded a generator itself. Whether that is a fault shows among the seeds.

    Attributes:
        seed: The seed that PyTorch then had, or ``None`` if it was another library's generator.
        digest: Of the random state from which it trained.
        is_sure: Whether two seeds with this digest are one run. Otherwise the trial's seed may have
            had another way in, and they are one run only if their results agree too.
    """

    kind: ClassVar[str] = "seed"
    seed: int | None
    digest: str
    is_sure: bool = True


@dataclass(frozen=True, slots=True)
class Used:
    """Units of the user's code and settings that the attempt has imported or opened."""

    kind: ClassVar[str] = "used"
    code: StoredFingerprint


@dataclass(frozen=True, slots=True)
class Placed:
    """The attempt's machine, unless that is the launcher's, and the model of its GPUs."""

    kind: ClassVar[str] = "host"
    host: str | None
    gpu: str | None


@dataclass(frozen=True, slots=True)
class Invoked:
    """The command line that the attempt runs, without its secrets.

    Attributes:
        has_secrets: Whether the program was given any, there or in its variables.
    """

    kind: ClassVar[str] = "command"
    arguments: list[str]
    has_secrets: bool = False


@dataclass(frozen=True, slots=True)
class Running:
    """Where the attempt is: its process, or its job on a cluster and why that ``waits``."""

    kind: ClassVar[str] = "process"
    pid: int | None = None
    job: str | None = None
    waits: str | None = None


@dataclass(frozen=True, slots=True)
class PeakMemory:
    """The most that the attempt has held on one GPU so far."""

    kind: ClassVar[str] = "memory"
    bytes: int


@dataclass(frozen=True, slots=True)
class Doubt:
    """What casts doubt on the trial's result, and the remedy. Equal texts are shown together."""

    kind: ClassVar[str] = "warning"
    text: str
    about: DoubtKind = DoubtKind.NOTE

    def __post_init__(self) -> None:
        object.__setattr__(self, "about", DoubtKind(self.about))  # JSON has only its value.


@dataclass(frozen=True, slots=True)
class Notice:
    """Advice for the person who runs the sweep. It is shown once, and not kept."""

    kind: ClassVar[str] = "notice"
    text: str


@dataclass(frozen=True, slots=True)
class Cause:
    """Why the attempt is about to fail, where that changes what should follow. It is not kept.

    Attributes:
        text: It leads the attempt's error.
    """

    kind: ClassVar[str] = "cause"
    reason: Reason
    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", Reason(self.reason))  # JSON has only its value.


@dataclass(frozen=True, slots=True)
class Marked:
    """Someone has cancelled the trial, or let it run again."""

    kind: ClassVar[str] = "mark"
    status: Literal["cancelled", "pending"]


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a rank, or a whole attempt, ended. Nothing else counts as success.

    Attributes:
        score: The number that the function returned.
        reason: Why it failed, where that changes what follows.
        signalled: A signal that asks processes to stop, such as SIGTERM, was the cause.
        seconds: How long the attempt took, where it ran.
        value: For ``launch``, the pickled return value or exception.
    """

    kind: ClassVar[str] = "end"
    status: Status
    score: float | None = None
    error: str | None = None
    signalled: bool = field(default=False, metadata=_UNSTORED)
    value: bytes | None = field(default=None, repr=False, metadata=_UNSTORED)
    seconds: float | None = field(default=None, compare=False, metadata=_UNSTORED)
    reason: Reason | None = None

    def __post_init__(self) -> None:
        if self.reason is not None:
            object.__setattr__(self, "reason", Reason(self.reason))  # JSON has only its value.


# What a running trial tells. Each can be applied twice to no further effect.
Unrecorded = Notice | Cause
Training = Report | Resumed | Phases | BestSaved | Weights | Reseeded
Progress = Training | Used | Placed | Invoked | Running | PeakMemory | Doubt | Unrecorded
Fact = Start | Progress | Outcome | Marked


@dataclass(frozen=True, slots=True)
class TrialEvent:
    """A fact about the latest attempt at the trial ``id``."""

    id: str
    time: float
    fact: Fact


CodeEvent = Frozen | Runnable | Edited | Shelved | Restored
SweepEvent = Call | CodeEvent | Proposal | Definition | Dropped | RanAhead | Steered | Finished
Event = SweepEvent | TrialEvent
