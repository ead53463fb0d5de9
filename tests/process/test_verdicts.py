import os

import pytest

from lightning_qdaq.process.verdicts import VerdictTimer
from lightning_qdaq.runtime.messages import Verdict


def test_a_trial_waits_for_a_launcher_that_answers():
    verdicts = VerdictTimer(launcher=None)
    verdicts.ask(0)
    assert verdicts.answer(1) is None
    verdicts.hear(Verdict(True))
    assert (verdicts.answer(1), verdicts.answer(1)) == (Verdict(True), None)


def test_a_launcher_that_lags_is_waited_for_once_and_its_late_verdict_still_prunes():
    verdicts = VerdictTimer(launcher=None)
    verdicts.ask(0)
    assert verdicts.answer(60) == Verdict(False)
    verdicts.ask(61)
    assert verdicts.answer(61) == Verdict(False)
    verdicts.hear(Verdict(True))
    verdicts.hear(Verdict(False))
    assert verdicts.answer(62) is None
    verdicts.ask(63)
    assert verdicts.answer(63) == Verdict(True)


@pytest.mark.parametrize(("is_local", "seconds"), [(True, 5), (False, 20)])
def test_a_trial_on_a_cluster_waits_longer(is_local, seconds):
    verdicts = VerdictTimer(os.getpid() if is_local else None)
    verdicts.ask(0)
    assert verdicts.answer(seconds - 0.1) is None
    assert verdicts.answer(seconds) == Verdict(False)
