import os
from types import SimpleNamespace

from lightning_qdaq.process import deadlines as deadlines_module
from lightning_qdaq.process.deadlines import Deadlines, SuspensionMeter
from lightning_qdaq.runtime.messages import Rules


def started(log=None, **limits):
    deadlines = Deadlines(Rules(role=None, **limits), log, now=0)
    assert deadlines.missed(100) is None  # Imports are not the function's time.
    deadlines.start(100)
    return deadlines


def test_output_a_touch_and_a_message_are_each_a_sign_of_life(tmp_path):
    (log := tmp_path / "log").touch()
    deadlines = started(log, stall=10)
    log.write_text("output")
    assert deadlines.missed(109) is None
    os.utime(log, (1, 1))  # Whatever the wall clock says.
    assert deadlines.missed(118) is None
    deadlines.note_life(127)
    assert deadlines.missed(136) is None
    assert "silent for 10 s" in deadlines.missed(137)


def test_signs_of_life_do_not_put_off_the_timeout():
    deadlines = started(timeout=10, stall=8)
    deadlines.note_life(107)
    assert "timeout of 10 s" in deadlines.missed(110)


def test_waiting_for_the_launcher_counts_towards_neither():
    deadlines = started(timeout=10, stall=10)
    deadlines.excuse(5)
    assert (deadlines.missed(114), deadlines.next) == (None, 115)


def test_a_turn_that_is_seconds_late_was_suspended(monkeypatch):
    turns = iter([0, 1.5, 62.5, 63])
    monkeypatch.setattr(deadlines_module, "time", SimpleNamespace(monotonic=lambda: next(turns)))
    meter = SuspensionMeter()
    assert [meter.seconds_lost(planned_wait=1) for _ in range(3)] == [0, 60, 0]
