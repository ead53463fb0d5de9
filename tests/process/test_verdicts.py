import os

import pytest

from lightning_qdaq.process.verdicts import VerdictTimer
from lightning_qdaq.runtime.messages import PruneVerdict


def test_a_trial_waits_for_a_launcher_that_answers():
    verdicts = VerdictTimer(launcher=None)
    verdicts.ask(0)
    assert verdicts.answer(1) is None
    verdicts.hear(PruneVerdict(True))
    assert (verdicts.answer(1), verdicts.answer(1)) == (PruneVerdict(True), None)


def test_a_launcher_that_lags_is_waited_for_once_and_its_late_verdict_still_prunes():
    verdicts = VerdictTimer(launcher=None)
    verdicts.ask(0)
    assert verdicts.answer(60) == PruneVerdict(False)
    verdicts.ask(61)
    assert verdicts.answer(61) == PruneVerdict(False)
    verdicts.hear(PruneVerdict(True))
    verdicts.hear(PruneVerdict(False))
    assert verdicts.answer(62) is None
    verdicts.ask(63)
    assert verdicts.answer(63) == PruneVerdict(True)


@pytest.mark.parametrize(("is_local", "seconds"), [(True, 5), (False, 20)])
def test_a_trial_on_a_cluster_waits_longer(is_local, seconds):
    verdicts = VerdictTimer(os.getpid() if is_local else None)
    verdicts.ask(0)
    assert verdicts.answer(seconds - 0.1) is None
    assert verdicts.answer(seconds) == PruneVerdict(False)
