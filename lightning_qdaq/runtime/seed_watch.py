"""Notice when a trial's code replaces the trial's seed, and describe the random state that follows.

One trial cannot tell a leftover ``seed_everything(42)`` from a seed that it derives from its own.
So it sends a digest, and the launcher compares the digests of a configuration's seeds.
"""

from __future__ import annotations

import functools
import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_qdaq.store.events import Reseeded

_LARGEST_CHOSEN_SEED = 2**32 - 1  # Left alone, PyTorch draws 64 bits, which nobody would type.


class SeedWatch:
    """Follows the global generators of Python, NumPy and PyTorch through one attempt.

    Args:
        seed: The trial's.
        send: Passes a finding on to the launcher.

    Attributes:
        has_other_way: Whether the trial's seed may shape the run although the generators have been
            seeded anew: the code has read it, or had drawn numbers by then.
        fit_count: How many fits have begun. With a fit, its first step describes the run.
        has_trained: Whether one of them has come to its first step.
    """

    def __init__(self, seed: int, send: Callable[[Reseeded], object]) -> None:
        self.has_other_way = False
        self.fit_count = 0
        self.has_trained = False
        self._seed = seed
        self._send = send
        self._initial: dict[str, int] = {}
        self._first_seed: int | None = None  # The first that the code gave to PyTorch.
        self._first_step: str | None = None
        self._is_first_step_telling = False
        self._fit_seeds: list[int] = []
        self._sent: Reseeded | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the function that is called within, and report once it has returned."""
        self._initial = _global_states()
        with _observing_manual_seed(self._before_manual_seed):
            yield
        if self.fit_count:
            self.report_fits()
        else:
            self._report_generators()

    @property
    def is_replaced(self) -> bool:
        """Whether PyTorch's generator is known to have been seeded by the trial's own code."""
        return self._first_seed is not None or _torch_seed() not in (None, self._seed)

    def note_first_step(self, digest: str, *, is_telling: bool) -> None:
        """Take note of the state from which the trial's first fit trains.

        Args:
            digest: Of the weights, the random state and the first batch.
            is_telling: Whether that batch holds data, so that another order would show in it.
        """
        self._first_step, self._is_first_step_telling = digest, is_telling

    def report_fits(self) -> None:
        """Report the first step, together with each seed that PyTorch has had since."""
        seed = _torch_seed()
        if self._first_step is None or seed is None:
            return
        # A fixed seed for the first fit is harmless if the trial's own takes over afterwards.
        if seed not in self._fit_seeds:
            self._fit_seeds.append(seed)
        is_sure = self._is_first_step_telling or not self.has_other_way
        self._report(self._fit_seeds[0], (self._first_step, self._fit_seeds), is_sure=is_sure)

    def report_program(self) -> None:
        """Report for a program with no Trainer, of which neither the start nor the end is seen."""
        seed = _torch_seed()
        if not self.fit_count and seed is not None and seed <= _LARGEST_CHOSEN_SEED:
            self._report(seed, seed, is_sure=False)

    def _before_manual_seed(self, seed: int) -> None:
        if self._first_seed is not None:
            return
        self._first_seed = seed
        if self._used_generators(seed):
            self.has_other_way = True

    def _report_generators(self) -> None:
        seed = _torch_seed() if self.is_replaced else None
        used: dict[str, object] = dict(self._used_generators(seed))
        if seed is not None:
            # How many numbers a run draws may depend on its rounding, as through an early stop.
            used["torch"] = (self._first_seed, seed)
        elif "torch" in used or not used:
            return  # The trial's seed has shaped the run, or nothing in it is random.
        is_sure = self._first_seed is not None and not self.has_other_way
        self._report(seed, used, is_sure=is_sure)

    def _used_generators(self, new_seed: int | None) -> dict[str, int]:
        """Return the states that are neither as at the start, nor freshly from ``new_seed``."""
        fresh = {} if new_seed is None else _fresh_states(new_seed)
        return {
            name: state
            for name, state in _global_states().items()
            if name in self._initial and state not in (self._initial[name], fresh.get(name))
        }

    def _report(self, seed: int | None, state: object, *, is_sure: bool) -> None:
        digest = hashlib.sha256(repr(state).encode()).hexdigest()[:16]
        finding = Reseeded(seed, digest, is_sure)
        if finding != self._sent:
            self._sent = finding
            self._send(finding)


@contextmanager
def _observing_manual_seed(before: Callable[[int], None]) -> Iterator[None]:
    """Have ``before`` called ahead of ``torch.manual_seed``, which erases what was drawn so far."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        yield
        return
    originals = {module: module.manual_seed for module in (torch, torch.random)}

    @functools.wraps(originals[torch])
    def manual_seed(seed: Any) -> Any:
        before(int(seed))
        return originals[torch](seed)

    for module in originals:
        module.manual_seed = manual_seed
    try:
        yield
    finally:
        for module, original in originals.items():
            if module.manual_seed is manual_seed:
                module.manual_seed = original


def _torch_seed() -> int | None:
    torch = sys.modules.get("torch")
    return None if torch is None else int(torch.initial_seed())


def _global_states() -> dict[str, int]:
    """Return a hash of each global generator that is loaded.

    Integers, and tuples of them, have the same hash in every process.
    """
    states = {"python": hash(random.getstate()[1])}
    if "numpy.random" in sys.modules:
        states["numpy"] = _hash_numpy(sys.modules["numpy.random"])
    if "torch" in sys.modules:
        states["torch"] = hash(tuple(sys.modules["torch"].get_rng_state().tolist()))
    return states


def _fresh_states(seed: int) -> dict[str, int]:
    """Return the hashes that ``seed_everything(seed)`` leaves for Python and NumPy."""
    states = {"python": hash(random.Random(seed).getstate()[1])}
    if "numpy.random" in sys.modules and 0 <= seed <= _LARGEST_CHOSEN_SEED:
        states["numpy"] = _hash_numpy(sys.modules["numpy.random"].RandomState(seed))
    return states


def _hash_numpy(generator: Any) -> int:
    parts = generator.get_state(legacy=False)["state"].values()
    return hash(tuple(part if isinstance(part, int) else tuple(part.tolist()) for part in parts))
