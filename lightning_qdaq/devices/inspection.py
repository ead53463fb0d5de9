"""Look at a GPU before it is taken, without ever hanging on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lightning_qdaq.devices.discovery import Gpu
from lightning_qdaq.devices.memory import SILENT_SECONDS, Memory, ask_memory, occupant, silence_of
from lightning_qdaq.devices.nvml import Question
from lightning_qdaq.errors import DeviceError

_GLANCE_SECONDS = 0.02  # A healthy driver answers well within this.
_PROMPT_SECONDS = 0.5
_FRESH_SECONDS = 5.0


@dataclass(frozen=True)
class Condition:
    """What keeps a GPU from use, if anything.

    Attributes:
        is_fault: The obstacle is an error or the driver's silence, which may well never end.
        free: Its free bytes, if the driver tells.
    """

    obstacle: str | None = None
    is_fault: bool = False
    free: int | None = None


class Inspector:
    """Asks the driver whether a GPU can be used.

    For a sweep, which must not wait, its methods return ``None`` until the driver has answered.
    """

    def __init__(self, min_free_fraction: float, *, for_trials: bool) -> None:
        self._min_free_fraction = min_free_fraction
        self._for_trials = for_trials
        self._questions: dict[Gpu, Question[Memory | None]] = {}

    def for_use(self, gpu: Gpu) -> Condition | None:
        """Inspect a GPU that nobody has locked."""
        fraction, for_trials = self._min_free_fraction, self._for_trials
        return self._look(gpu, lambda now: occupant(gpu, now, fraction, for_trials=for_trials))

    def for_company(self, gpu: Gpu, demand: int) -> Condition | None:
        """Inspect a GPU that runs the sweep's trials, for another that needs ``demand`` bytes."""

        def obstacle(now: Memory) -> str | None:
            if now.is_exclusive:
                return f"GPU {gpu.index} is in exclusive mode, so it runs one trial at a time"
            if now.free < demand:
                return f"GPU {gpu.index} has too little free memory for a further trial"
            return None

        return self._look(gpu, obstacle)

    def forget(self, gpus: Iterable[Gpu]) -> None:
        """Ask anew next time. A group's answers are kept while one of them is still to come."""
        asked = [gpu for gpu in gpus if gpu in self._questions]
        if not any(self._questions[gpu].is_open for gpu in asked):
            for gpu in asked:
                del self._questions[gpu]

    def expects_answer(self, gpus: Iterable[Gpu]) -> bool:
        """Whether one of them was asked a moment ago, so that it pays to look again at once."""
        questions = filter(None, map(self._questions.get, gpus))
        return any(question.age < _PROMPT_SECONDS for question in questions)

    def _look(self, gpu: Gpu, obstacle: Callable[[Memory], str | None]) -> Condition | None:
        question = self._questions.get(gpu)
        if question is None or (not question.is_open and question.age > _FRESH_SECONDS):
            question = self._questions[gpu] = ask_memory(gpu)
        if not question.wait(_GLANCE_SECONDS if self._for_trials else SILENT_SECONDS):
            is_silent = not self._for_trials or question.age >= SILENT_SECONDS
            return Condition(silence_of(gpu), is_fault=True) if is_silent else None
        try:
            now = question.answer()
        except DeviceError as error:
            return Condition(str(error).removesuffix("."), is_fault=True)
        return Condition() if now is None else Condition(obstacle(now), free=now.free)
