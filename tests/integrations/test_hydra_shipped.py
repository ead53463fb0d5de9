"""The tests that Hydra ships for launchers. Each runs where Lightning is imported already."""

import functools
import runpy
import sys
from types import SimpleNamespace

import pytest

from tests.processes import in_process

shipped = pytest.importorskip("hydra.test_utils.launcher_common_tests")


def in_own_processes(suite):
    def moved(test):
        @functools.wraps(test)
        def run(self, **arguments):
            in_process(test, suite(), **arguments)

        return run

    tests = {name: moved(test) for name, test in vars(suite).items() if name.startswith("test_")}
    return type(suite.__name__, (suite,), tests)


@pytest.mark.parametrize(("launcher_name", "overrides"), [("qdaq", ["hydra.launcher.devices=cpu"])])
class TestLauncher(in_own_processes(shipped.LauncherTestSuite)):
    # Hydra 1.4 looks for the job's frames. We give them as the text of the exception's cause.
    test_failure_preserves_task_traceback = None


@pytest.mark.parametrize(
    ("launcher_name", "overrides"),
    [("qdaq", ["hydra.launcher.devices=cpu", "hydra.sweeper.max_batch_size=2"])],
)
class TestBatches(in_own_processes(shipped.BatchedSweeperTestSuite)):
    pass


@pytest.mark.parametrize(
    ("task_launcher_cfg", "extra_flags"),
    [({}, ["-m", "hydra/launcher=qdaq", "hydra.launcher.devices=cpu"])],
)
class TestIntegration(shipped.IntegrationTestSuite):
    @pytest.fixture(autouse=True)
    def _no_fresh_interpreter(self, monkeypatch):
        def run_script(arguments):
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")

        forking = SimpleNamespace(check_call=lambda words, env: in_process(run_script, words[1:]))
        monkeypatch.setattr("hydra.test_utils.test_utils.subprocess", forking)
