"""Options and checks that the tests of checkpoints and retries share."""

import pytest
import torch

from tests.sweeping import Net, die, points

RANKED = {"monitor": "val_loss", "mode": "min"}
QUIET = {"logger": False, "enable_model_summary": False, "enable_progress_bar": False}
BOTH = {"dies": [False, True]}


def dies_at(trial, epoch, when=True):
    return lambda now: (
        when and trial.params["dies"] and (now, trial.attempt) == (epoch, 1) and die()
    )


def doubts(result, words):
    return [text for text in result.warnings if words in text]


def assert_holds_its_score(result):
    model = Net().eval()
    model.load_state_dict(torch.load(result.checkpoint)["state_dict"])
    assert model._loss(points().tensors).item() == pytest.approx(result.score, rel=1e-5)
