"""A metrics file is read while its program runs."""

import json
from pathlib import Path

import pytest

from lightning_qdaq import Command
from lightning_qdaq.command.metrics.event_files import EventFile
from tests.processes import strays
from tests.sweeping import sweep

MONITOR = {"monitor": "acc", "mode": "max", "devices": ["cpu"]}
WAIT = 'until grep -q "$1" "$journal"; do sleep 0.01; done'


def waiting_script(text):
    """``wait_for TEXT`` returns once the journal has it."""
    Path("job.sh").write_text(
        f"journal={Path.cwd()}/out/journal.jsonl\nwait_for() {{ {WAIT}; }}\n{text}"
    )


def test_whole_rows_are_reported_at_once_and_a_rewritten_file_takes_its_rows_back():
    waiting_script(
        "printf 'acc\\n9.125\\n8.125\\n7.12' > m.csv; wait_for 8.125\n"
        "printf 'acc\\n1.125\\n' > m.csv; wait_for 1.125; echo 2 >> m.csv"
    )
    (result,) = sweep(Command("sh job.sh", cwd="{dir}", metrics_file="m.csv"), **MONITOR)
    assert result.history == [{"acc": 1.125}, {"acc": 2}]
    assert '"acc":7.12' not in Path("out/journal.jsonl").read_text().replace(" ", "")


def test_the_programs_own_reports_stay_among_the_files():
    waiting_script(
        """echo '{"acc": 9.125}' > m.json; wait_for 9.125
        python -c 'import lightning_qdaq as q; q.current_trial().report(test=1)'
        echo '{"acc": 2}' > m.json"""
    )
    (result,) = sweep(Command("sh job.sh", cwd="{dir}", metrics_file="m.json"), **MONITOR)
    assert result.history == [{"test": 1}, {"acc": 2}]


def test_a_row_prunes_the_program_while_it_runs():
    optuna = pytest.importorskip("optuna")
    from lightning_qdaq.integrations.optuna import OptunaSearch

    Path("job.sh").write_text("printf 'acc\\n3\\n1\\n2\\n' > m.csv; exec sleep 600")
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.ThresholdPruner(1.5))
    search = OptunaSearch({"x": optuna.distributions.FloatDistribution(0, 1)}, 1, study)
    command = Command("sh job.sh {x}", cwd="{dir}", metrics_file="m.csv")
    (result,) = sweep(command, search=search, **MONITOR)
    assert (result.status, result.history) == ("pruned", [{"acc": 3}, {"acc": 1}])
    assert not strays()


def test_a_growing_file_is_a_sign_of_life():
    Path("job.sh").write_text(
        "until [ output.log -nt born ]; do [ -e born ] || touch born; echo -n x >> m.csv; done\n"
        "printf 'acc\\n1\\n' > m.csv"
    )
    assert sweep(Command("sh job.sh", cwd="{dir}", metrics_file="m.csv"), **MONITOR)[0].score == 1


def test_of_the_histories_that_are_saved_with_each_checkpoint_the_longest_counts():
    log = [{"step": 1, "acc": 9}, {"step": 2, "acc": 5}]
    for step in (1, 2):
        Path(f"given/checkpoint-{step}").mkdir(parents=True)
        state = {"global_step": step, "log_history": log[:step]}
        Path(f"given/checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))
    command = Command("cp -r given/. {dir}", metrics_file="{dir}/*/trainer_state.json")
    assert sweep(command, **MONITOR)[0].history == [*log, {"global_step": 2}]


@pytest.fixture
def writer():
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter


def test_event_files_give_their_scalars_as_they_grow(writer):
    with writer("run") as log:
        log.add_scalar("hp_metric", -1, 0)
        log.add_scalar("loss", 3, 1)
        log.add_scalar("lr", 0.5, 1, new_style=True, double_precision=True)
        log.add_text("note", "text", 1)
        log.add_scalar("loss", 2, 2)
        log.add_scalar("acc", 9, 1)  # By epoch.
    (path,) = Path("run").iterdir()
    whole, reader = path.read_bytes(), EventFile(path)
    expected = [{"step": 1, "loss": 3, "lr": 0.5}, {"step": 2, "loss": 2}, {"step": 1, "acc": 9}]
    path.write_bytes(whole[:-5])
    assert [row.numbers for row in reader.rows()] == expected[:2]
    path.write_bytes(whole)
    assert [row.numbers for row in reader.rows()] == expected


def test_a_loss_by_iteration_is_not_shown_beside_the_epoch_of_its_number():
    by_iteration = "".join(f"{step},{step},,\n" for step in range(20))
    Path("given.csv").write_text(f"step,loss,acc,f1\n{by_iteration}0,,9,\n1,,5,\n0,,,3\n1,,,4\n")
    results = sweep(Command("cp given.csv {dir}", metrics_file="{dir}/given.csv"), **MONITOR)
    assert results.summary("f1", at="best")[0].mean == 3
    with pytest.raises(ValueError, match="No trial reported 'loss' together"):
        results.summary("loss", at="best")


def test_each_attempt_and_each_split_may_have_event_files_of_its_own(writer):
    for attempt, epochs in ((1, {0: 9, 1: 8}), (2, {1: 5, 2: 6})):
        for split, offset in (("train", 90), ("validation", 0)):
            with writer(f"given-{attempt}/{split}", filename_suffix=f".{attempt}") as log:
                for epoch, value in epochs.items():
                    log.add_scalar("acc", value + offset, epoch)
    Path("job.sh").write_text('cp -r given-$2/. "$1/logs"; [ $2 = 2 ]')
    command = Command("sh job.sh {dir} {attempt}", metrics_file="{dir}/logs")
    (result,) = sweep(command, retries=1, **MONITOR | {"monitor": "validation/acc"})
    assert [e["validation/acc"] for e in result.history if "validation/acc" in e] == [9, 5, 6]
