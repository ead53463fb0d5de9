"""ExperimentSetup's log, and its record of where a run came from."""

import importlib
import json
import logging
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_qdaq import ArgumentError, ExperimentSetup, load_args, setup_logging
from tests.callbacks.noisy import loader, noisy_model, quiet_trainer
from tests.helpers.logging_state import restored_logging  # noqa: F401
from tests.processes import Call, on_ranks

pytestmark = pytest.mark.usefixtures("restored_logging")
STOPPED = "`Trainer.fit` stopped"


def fit(setup, *callbacks, package="lightning.pytorch", **options):
    options = {"max_epochs": 1, "enable_checkpointing": False, **options}
    trainer = quiet_trainer(package, callbacks=[setup, *callbacks], **options)
    trainer.fit(noisy_model(package), loader())
    return trainer


def saying(message, level=logging.INFO, package="lightning.pytorch"):
    callbacks = importlib.import_module(f"{package}.callbacks")
    return callbacks.LambdaCallback(on_train_start=lambda *_: logging.log(level, message))


def read(path):
    return Path(path).read_text(encoding="utf-8")


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_each_line_appears_once_however_often_fit_runs(package):
    def script():
        logging.basicConfig()
        setup = ExperimentSetup(0)
        logging.info("before the Trainer")
        for number in range(3):
            setup = ExperimentSetup(0) if number == 2 else setup
            fit(setup, saying(f"in fit {number}", package=package), package=package)

    Call(script, output="terminal").result()
    for text in (read("terminal"), read("log.txt")):
        for line in ("before the Trainer", "in fit 0", "in fit 1", "in fit 2"):
            assert text.count(line) == 1
        assert text.count(STOPPED) == text.count("GPU available") == 3


def test_the_log_follows_each_trainers_folder():
    setup = ExperimentSetup(0)
    for name in ("first", "second"):
        fit(setup, saying(f"the {name} fit"), logger=CSVLogger("logs"))
    first, second = (read(f"logs/lightning_logs/version_{n}/log.txt") for n in (0, 1))
    assert ("the first fit" in first, "the second fit" in first) == (True, False)
    assert ("the first fit" in second, "the second fit" in second) == (False, True)
    assert Path("logs/lightning_logs/version_1/run.json").exists()


def test_a_given_log_file_is_written_at_once_and_has_the_record_beside_it(capsys):
    setup = ExperimentSetup(0, log_file=Path("a b/é.log"), level="WARNING", args={"lr": 1})
    logging.warning("early")
    assert "early" in read("a b/é.log")
    fit(setup, saying("routine"))
    assert sorted(os.listdir("a b")) == ["args.txt", "run.json", "é.log"]
    for text in (read("a b/é.log"), capsys.readouterr().out):
        assert ("early" in text, "routine" in text, STOPPED in text) == (True, False, False)


@pytest.mark.parametrize("scripts_log", ["mine.txt", "log.txt"])
def test_the_scripts_own_log_goes_on_beside_it(scripts_log, capsys):
    setup_logging(scripts_log)
    setup = ExperimentSetup(0)
    logging.info("early")
    fit(setup, saying("late"))
    for text in (read(scripts_log), read("log.txt"), capsys.readouterr().out):
        assert text.count("early") == text.count("late") == 1


def failing_fit():
    def fail(*_):
        raise RuntimeError("the " + "failure")

    try:
        fit(ExperimentSetup(0), saying("a line"), LambdaCallback(on_train_batch_end=fail))
    except RuntimeError:
        sys.excepthook(*sys.exc_info())


@pytest.mark.parametrize("terminal", ["terminal", "log.txt"], ids=["apart", "the same file"])
def test_a_failure_in_fit_appears_once_even_if_output_already_goes_to_the_log(terminal):
    Call(failing_fit, output=terminal).result()
    for text in (read(terminal), read("log.txt")):
        assert text.count("RuntimeError: the failure") == 1
        assert text.count("INFO a line") == text.count("GPU available") == 1


def test_ranks_have_their_own_files_and_only_rank_zero_prints_routine_lines(tmp_path):
    def run(rank):
        os.dup2(os.open("terminal", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        setup = ExperimentSetup(0, log_file="run.log")
        logging.info("early on %d", rank)
        callbacks = saying(f"routine on {rank}"), saying(f"trouble on {rank}", logging.WARNING)
        fit(setup, *callbacks, devices=2, strategy="ddp")

    on_ranks(2, run, tmp_path / "store")
    for rank, text in enumerate([read("run.log"), read("run.rank1.log")]):
        for word in ("early", "routine", "trouble"):
            assert text.count(f"{word} on") == text.count(f"{word} on {rank}") == 1
    terminal = read("terminal")
    assert terminal.count("routine on") == terminal.count("[rank 1] WARNING trouble on 1") == 1
    assert json.loads(read("run.json"))["world_size"] == 2


def test_the_record_holds_the_arguments_command_versions_and_device(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--name", "two words"])
    setup = ExperimentSetup(4, args=Namespace(lr=0.1, data=Path("images")))
    trainer = fit(setup)
    trainer.validate(noisy_model(), loader(shuffle=False), verbose=False)
    run = json.loads(read("run.json"))
    assert (run["seed"], run["device"], run["command"][1:]) == (4, "cpu", sys.argv)
    assert run["versions"]["torch"] == torch.__version__
    assert torch.__version__.startswith(run["packages"]["torch"])
    assert load_args(".") == Namespace(lr=0.1, data="images")
    assert read("log.txt").count("train.py --name 'two words'") == 1


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_the_record_holds_the_commit_and_whether_the_code_was_edited(monkeypatch, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", "-C", "code", *identity, *arguments], text=True)

    def recorded():
        fit(ExperimentSetup(0))
        newest = Path(read("log.txt").rpartition("Record: ")[2].splitlines()[0])
        return json.loads(read(newest))["git"]

    script = tmp_path / "code" / "train.py"
    script.parent.mkdir()
    script.write_text("")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    os.environ.update(GIT_CEILING_DIRECTORIES=str(tmp_path), GIT_CONFIG_GLOBAL=os.devnull)
    assert recorded() is None
    git("init", "-q", "-b", "main")
    assert recorded() is None
    git("add", ".")
    git("commit", "-qm", "Start")
    assert recorded() == {
        "commit": git("rev-parse", "HEAD").strip(),
        "branch": "main",
        "dirty": False,
    }
    script.write_text("edited = True")
    assert recorded()["dirty"]
    assert "+edited = True" in read(json.loads(read("run-4.json"))["diff"])
    os.environ["PATH"] = ""
    assert recorded() is None


def test_a_second_run_in_one_folder_leaves_the_first_ones_record():
    for seed in (1, 2):
        fit(ExperimentSetup(seed, args={"lr": seed, "api_key": "abc123"}))
    assert [json.loads(read(name))["seed"] for name in ("run.json", "run-2.json")] == [1, 2]
    assert [load_args(".", name).lr for name in ("args.txt", "args-2.txt")] == [1, 2]
    assert "abc123" not in read("args.txt") + read("log.txt")


@pytest.mark.parametrize("level", [logging.DEBUG, logging.WARNING, logging.ERROR])
def test_the_users_own_handlers_get_what_they_would_have_got(level, capsys):
    root, own = logging.getLogger(), logging.StreamHandler(sys.stderr)
    root.addHandler(own)
    root.setLevel(level)
    library = list(logging.getLogger("lightning.pytorch").handlers)
    levels = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
    fit(ExperimentSetup(0), *(saying(f"at {each}", each) for each in levels))
    printed = capsys.readouterr()
    assert own in root.handlers
    assert set(library) <= set(logging.getLogger("lightning.pytorch").handlers)
    assert level in (root.level, logging.WARNING)
    for each in levels:
        assert printed.err.count(f"at {each}") == (each >= level)
        assert (printed.out + printed.err).count(f"at {each}") <= 1
    assert "Seed 0" in read("log.txt")


def test_in_a_trial_the_record_names_it_and_its_parameters(enter_trial):
    enter_trial(seed=7, params={"net": torch.nn.ReLU}, id="abc")
    ExperimentSetup(7).setup(quiet_trainer(), None, "test")
    assert json.loads(read("run.json"))["trial"] == "abc"
    assert load_args(".").net == "torch.nn.modules.activation.ReLU"


def test_a_remote_log_folder_asks_for_a_local_file():
    with pytest.raises(ArgumentError, match="local log_file"):
        fit(ExperimentSetup(0), default_root_dir="memory://runs")
