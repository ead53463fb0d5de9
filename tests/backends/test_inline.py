import os

import torch

from lightning_qdaq import current_trial, run_sweep


def test_trials_run_in_the_caller_and_leave_it_as_it_was():
    pids, lock = [], open(os.devnull)  # noqa: SIM115  No other backend could send an open file.

    def fn(trial):
        pids.append(os.getpid())
        os.environ["LEFT_BEHIND"] = lock.name
        return torch.rand(()) + torch.get_num_threads()

    def state():
        return dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist()

    before = state()
    with lock:
        (result,) = run_sweep(fn, devices=["cpu"], threads=3, backend="inline")
    assert pids == [os.getpid()]
    assert 3 < result.score < 4
    assert state() == before
    assert current_trial() is None
