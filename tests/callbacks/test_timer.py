import copy
import csv
import doctest
import io
import json
import pickle
import re
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from lightning_qdaq import ArgumentError, Timer
from lightning_qdaq.callbacks import timer as timer_module
from tests.callbacks.sleepers import (
    BATCH_SIZE,
    NAPS,
    Ledger,
    Loader,
    Simulation,
    Sleeper,
    Sleeping,
    make_trainer,
)
from tests.processes import in_process, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def simulation(monkeypatch):
    return Simulation(monkeypatch)


def fit(ledger, *callbacks, model=Sleeper, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model(ledger), Loader(ledger))
    return trainer


class AtSecondEpoch(Callback):
    def __init__(self, action):
        self.action = action

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            self.action(trainer)


def test_the_docstring_example_runs():
    failed, attempted = doctest.testmod(timer_module)
    assert attempted > failed == 0


def test_fit_ends_with_one_short_table(simulation, capsys):
    timer = Timer()
    fit(simulation, timer)
    output = capsys.readouterr().out
    assert output == timer.summary() + "\n"
    assert len(output.splitlines()) == 8
    assert f"16 samples, {16 / simulation.now:.1f} samples/s" in output
    assert sum(map(float, re.findall(r"([\d.]+)%", output))) == pytest.approx(100)


def test_the_table_can_be_switched_off(simulation, capsys):
    fit(simulation, Timer(print_summary=False))
    assert capsys.readouterr().out == ""


def test_a_slow_loader_is_called_the_bottleneck(monkeypatch, capsys):
    fit(Simulation(monkeypatch, NAPS | {"data": 1}), Timer())
    assert "loader is the bottleneck" in capsys.readouterr().out


def test_slow_hooks_between_batches_are_not_blamed_on_the_loader(monkeypatch, capsys):
    fit(Simulation(monkeypatch, NAPS | {"other": 1}), Timer())
    assert "bottleneck" not in capsys.readouterr().out


def test_each_epoch_goes_to_the_loggers_but_not_to_the_callback_metrics(simulation):
    trainer = fit(simulation, Timer(), logger=CSVLogger("."), max_epochs=3)
    rows = list(csv.DictReader(Path(trainer.log_dir, "metrics.csv").read_text().splitlines()))
    assert [(row["epoch"], row["step"]) for row in rows] == [("0", "4"), ("1", "8"), ("2", "12")]
    last = {name: float(value) for name, value in rows[-1].items()}
    assert last["time/forward"] == pytest.approx(4 * NAPS["forward"])
    seconds = sum(last[f"time/{phase}"] for phase in NAPS)
    assert last["time/samples_per_second"] == pytest.approx(4 * BATCH_SIZE / seconds)
    assert not trainer.callback_metrics


@pytest.mark.parametrize("gpu", [False, True])
def test_one_long_epoch_logs_its_speed_and_the_time_left_without_waiting(monkeypatch, gpu):
    simulation = Simulation(monkeypatch, {"data": 1, "forward": 3}, gpu=gpu)  # Data sleeps twice.
    trainer = make_trainer(Timer(), logger=CSVLogger("."), log_every_n_steps=3, max_steps=9)
    trainer.fit(Sleeper(simulation), Loader(simulation, batches=10))
    rows = list(csv.DictReader(Path(trainer.log_dir, "metrics.csv").read_text().splitlines()))
    assert [row["step"] for row in rows] == ["3", "6", "9", "9"]
    if gpu:
        assert simulation.waits <= 2  # At the ends of the epoch and of the fit.
        return
    names = ("recent_samples_per_second", "recent_data_share", "remaining_seconds")
    figures = [[float(row[f"time/{name}"]) for name in names] for row in rows[:3]]
    assert figures == [[BATCH_SIZE / 5, 0.4, left] for left in (30, 15, 0)]


def test_the_saved_summary_has_the_phases_in_the_form_of_blocks(simulation):
    fit(simulation, timer := Timer())
    timer.save_summary("times.json")
    seconds = timer.phases()["data"]
    entry = {"event": "fit/data", "average_duration": seconds, "n_events": 1, "total_time": seconds}
    assert json.loads(Path("times.json").read_text())["fit/data"] == entry


def test_a_copy_in_a_spawned_rank_sends_its_figures_home(simulation):
    timer = Timer()
    trainer = make_trainer(pickle.loads(pickle.dumps(timer)))
    trainer.strategy._launcher = launcher = _MultiProcessingLauncher(trainer.strategy, "spawn")
    launcher.launch = lambda function, *args, trainer: function(*args)
    trainer.fit(Sleeper(simulation), Loader(simulation))
    assert timer.phases()["forward"] == 0
    pickle.loads(pickle.dumps(launcher.get_extra_results(trainer)))
    assert timer.phases()["forward"] == pytest.approx(4 * NAPS["forward"])


def test_importing_other_names_leaves_lightnings_timer_the_only_one():
    code = (
        "import sys; from lightning_qdaq.callbacks import ExactEvaluation, ExperimentSetup; "
        "import lightning_qdaq.runtime.lightning.trainer; "
        "assert 'lightning_qdaq.callbacks.timer' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("fails", [False, True])
def test_a_sweep_gets_each_epoch_and_the_remainder_of_fit(simulation, monkeypatch, fails):
    reports = []
    monkeypatch.setattr(timer_module, "report_phases", reports.append)
    timer = Timer()
    if fails:
        with pytest.raises(ZeroDivisionError):
            fit(simulation, timer, AtSecondEpoch(lambda trainer: 1 / 0), max_epochs=2)
    else:
        fit(simulation, timer, max_epochs=2).test(Sleeper(simulation), Loader(simulation))
    assert len(reports) == (2 if fails else 3)
    sums = {phase: sum(report[phase] for report in reports) for phase in NAPS}
    assert sums == pytest.approx(timer.phases())


def test_each_stage_keeps_its_latest_figures(simulation):
    timer = Timer()
    assert timer.phases() == dict.fromkeys(NAPS, 0)
    fit(simulation, timer, max_epochs=2)
    fit(simulation, timer)
    make_trainer(timer).test(Sleeper(simulation), Loader(simulation, batches=3))
    assert timer.phases()["forward"] == pytest.approx(4 * NAPS["forward"])
    assert timer.phases("test")["forward"] == pytest.approx(3 * NAPS["forward"])
    assert re.findall(r"^(\w+): .* (\d+) samples,", timer.summary(), re.M) == [
        ("fit", "16"),
        ("test", "12"),
    ]
    with pytest.raises(ArgumentError, match="fit, validate, test, predict, not 'train'"):
        timer.phases("train")


def test_it_can_be_read_and_reset_while_it_runs(simulation):
    timer, seen = Timer(), []

    def read_and_reset(trainer):
        seen.extend([timer.phases()["forward"], timer.summary()])
        timer.reset()

    fit(simulation, timer, AtSecondEpoch(read_and_reset), max_epochs=3)
    assert seen[0] == pytest.approx(4 * NAPS["forward"])
    assert seen[1].startswith("fit (so far)")
    assert timer.phases()["forward"] == pytest.approx(8 * NAPS["forward"])
    timer.reset()
    assert timer.summary() == "Nothing has been timed."


def test_blocks_are_told_the_trainers_epoch(simulation):
    epochs = []
    timer = Timer(log_fn=lambda name, values, tags: epochs.append(values["epoch"]))

    class Model(Sleeper):
        def on_train_epoch_start(self):
            with timer(f"label {self.current_epoch}"):
                pass

    fit(simulation, timer, model=Model, max_epochs=3)
    assert epochs == [0, 1, 2]


def test_it_leaves_no_trace_in_the_trainer_or_the_random_state(simulation):
    class Model(Sleeper):
        automatic_optimization = False

    torch.manual_seed(0)
    before = torch.get_rng_state()
    trainer = fit(simulation, Timer(), model=Model)
    assert torch.equal(torch.get_rng_state(), before)
    assert not {"start", "stop"} & vars(trainer.profiler).keys()
    assert "setup_data" not in vars(trainer.fit_loop)
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks
    assert not trainer.optimizers[0]._optimizer_step_post_hooks


def test_a_subclass_keeps_its_own_hooks(simulation):
    class Counting(Timer):
        calls = 0

        def on_after_backward(self, trainer, pl_module):
            super().on_after_backward(trainer, pl_module)
            self.calls += 1

    assert fit(simulation, Counting()).callbacks[0].calls == 4


def test_it_pickles_before_during_and_after_fit():
    timer = copy.deepcopy(Timer())

    def as_a_spawned_worker_would(trainer):
        probe.action = None
        pickle.loads(pickle.dumps(trainer))

    probe = AtSecondEpoch(as_a_spawned_worker_would)
    trainer = make_trainer(timer, probe, max_epochs=2)
    trainer.fit(Sleeper(Ledger({})), torch.utils.data.DataLoader(torch.ones(4, 1)))
    assert pickle.loads(pickle.dumps(timer)).summary() == timer.summary()


def test_blocks_survive_a_checkpoint_beside_lightnings_timer(simulation):
    timer = Timer()
    for label in ("earlier", "both"):
        with timer(label):
            simulation.advance(2)
    fit(simulation, timer, max_time="00:01:00:00").save_checkpoint("last.ckpt")
    assert len(torch.load("last.ckpt", weights_only=True)["callbacks"]) == 2

    resumed = Timer()
    with resumed("both"):
        simulation.advance(3)
    trainer = make_trainer(resumed, max_epochs=2, max_time="00:01:00:00")
    trainer.fit(Sleeper(simulation), Loader(simulation), ckpt_path="last.ckpt")
    totals = {entry["event"]: entry["total"] for entry in resumed.transcript()}
    assert totals == pytest.approx({"earlier": 2, "both": 3})


def test_the_first_releases_state_still_loads():
    timer = Timer()
    timer.load_state_dict({"blocks": {"a": {"count": 2, "total": 6.0, "squared_deviations": 4.0}}})
    assert timer.transcript() == [{"event": "a", "instances": 2, "mean": 3, "std": 2, "total": 6}]


def test_a_profiler_that_hides_the_steps_is_pointed_out(simulation):
    class Silent(PassThroughProfiler):
        @contextmanager
        def profile(self, action_name):
            yield

    with pytest.warns(UserWarning, match="could not tell the phases apart"):
        fit(simulation, Timer(), profiler=Silent())


@pytest.mark.parametrize("options", [{"verbosity_level": "high"}, {"log_fn": "print"}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        Timer(**options)


def test_rank_zero_alone_prints_and_names_the_rank_that_lags(tmp_path):
    def train(rank):
        ledger = Simulation(pytest.MonkeyPatch(), NAPS | ({"data": 1} if rank == 1 else {}))
        with redirect_stdout(io.StringIO()) as output:
            fit(ledger, Timer(), devices=2, strategy="ddp")
        return output.getvalue()

    first, second = on_ranks(2, train, tmp_path / "store")
    assert "32 samples on 2 ranks" in first
    assert re.search(r"Rank 1 lags.* data phase", first)
    assert second == ""


def _from_a_config(package):
    class Model(Sleeping, package.LightningModule):
        def __init__(self):
            super().__init__(Simulation(pytest.MonkeyPatch(), {"forward": 1}))

    Path("timed.yaml").write_text(
        "trainer:\n"
        "  {accelerator: cpu, max_epochs: 1, logger: false, callbacks: [\n"
        "    {class_path: lightning_qdaq.Timer,\n"
        "     init_args: {verbosity_level: 2, skip_first: true, log_fn: builtins.print}}]}\n"
    )
    cli = import_module(f"{package.__name__}.cli").LightningCLI(
        Model, args=["--config", "timed.yaml"], run=False, auto_configure_optimizers=False
    )
    cli.trainer.fit(cli.model, Loader(cli.model.ledger))
    timer = cli.trainer.callbacks[0]
    return timer.verbosity_level, timer.log_fn, timer.phases()["forward"]


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_it_works_from_a_lightning_cli_config(name):
    assert in_process(lambda: _from_a_config(import_module(name))) == (2, print, 4)
