"""A fixture for tests that set up logging in pytest's own process."""

import logging
import sys
import threading

import pytest


@pytest.fixture
def restored_logging(monkeypatch):
    for module in (sys, threading):
        monkeypatch.setattr(module, "excepthook", module.excepthook)
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", list(root.handlers))
    level = root.level
    for name in list(logging.root.manager.loggerDict):
        if "lightning" in name or name == "torchmetrics":
            logger = logging.getLogger(name)
            monkeypatch.setattr(logger, "handlers", list(logger.handlers))
            monkeypatch.setattr(logger, "propagate", logger.propagate)
    yield
    root.setLevel(level)
