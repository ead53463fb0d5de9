import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_qdaq import Command, run_sweep
from lightning_qdaq.analysis.failures import log_tail
from tests.processes import strays
from tests.sweeping import TERMINAL, statuses, sweep, sweep_until_stuck, train

SCRIPT = """
import argparse, os, signal
import lightning, torch
from tests.sweeping import sweep_until_stuck, Net

parser = argparse.ArgumentParser()
for name in ("lr", "resume", "devices"):
    parser.add_argument(f"--{name}")
args = parser.parse_args()
lightning.seed_everything() if args.devices == "1" else torch.manual_seed(42)

def on_epoch(epoch):
    if epoch == 1 and args.devices == "1" and not args.resume:
        os.kill(os.getpid(), signal.SIGTERM)

trainer = lightning.Trainer(max_epochs=3, devices=int(args.devices))
trainer.fit(Net(float(args.lr), on_epoch), ckpt_path=args.resume)
"""


def script(devices):
    Path("train.py").write_text(SCRIPT)
    template = f"python train.py --lr {{lr}} --resume={{checkpoint}} --devices {devices}"
    return Command(template, env={"PYTHONPATH": Path(__file__).parents[2]})


def test_a_lightning_script_is_seeded_reports_and_resumes_after_sigterm():
    options = {"seeds": [4], "monitor": "val_loss", "mode": "min"}
    (result,) = sweep(script(1), {"lr": 0.1}, retries=1, **options)
    (unbroken,) = sweep(train, {"lr": 0.1}, out="function", **options)
    assert [span.status for span in result.spans] == ["failed", "completed"]
    assert "SIGTERM" in TERMINAL.read_text()
    assert result.history == unbroken.history[:3]
    assert "The program sets" not in TERMINAL.read_text()


def test_a_script_runs_once_per_rank_and_its_own_seed_is_warned_of():
    (result,) = sweep(script(2), {"lr": 0.1}, devices=[["cpu", "cpu"]])
    assert [entry["step"] for entry in result.history] == [2, 4, 6]
    assert TERMINAL.read_text().count("sets its own seed, 42") == 1


def test_a_parameter_stays_one_argument():
    texts = ["a b", "$(touch hit); 'x\"", "{seed}", "", "--help"]
    program = "import json, os, sys; print(json.dumps([*sys.argv[1:], os.environ['TEXT']]))"
    command = Command([sys.executable, "-c", program, "{a.b}", "{params}"], env={"TEXT": "{a.b}"})
    for result in sweep(command, {"a.b": texts, "none": None, "sizes": [[1, 2]]}):
        text = result.params["a.b"]
        assert json.loads(result.log.read_text()) == [text, f"--a.b={text}", "--sizes=[1, 2]", text]
    assert not Path("hit").exists()


def test_a_program_is_pinned_and_seeded(fake_gpus):
    fake_gpus(2)
    command = Command("printenv CUDA_VISIBLE_DEVICES PL_GLOBAL_SEED")
    (result,) = sweep(command, devices=[1], seeds=[9])
    assert result.log.read_text().split() == ["GPU-00000001-0000-4000-8000-000000000000", "9"]


def test_any_program_can_report():
    program = "from lightning_qdaq import current_trial; current_trial().report(loss=2)"
    assert sweep(Command(["python", "-c", program]), monitor="loss", mode="min")[0].score == 2


def test_a_programs_failure_has_its_cause():
    shells = ["echo sorry; exit 3", "kill -SEGV $$", "true", "touch stuck.pid; exec sleep 600"]
    command, options = Command("sh -c {code}"), {"timeout": 0.1, "on_failure": "continue"}
    results = sweep_until_stuck(command, {"code": shells}, **options)
    assert statuses(results) == ["failed", "failed", "completed", "timeout"]
    assert results[0].error.endswith("exited with status 3. Its output ends with:\nsorry")
    assert "SIGSEGV" in results[1].error
    assert not strays()


@pytest.mark.parametrize(
    ("template", "grid", "message"),
    [
        ("true", {"lr": [1]}, "never uses the parameter 'lr'"),
        ("true {lr} {lt}", {"lr": [1]}, "uses {lt}"),
        ("true {seed}", {"seed": [1]}, "use seeds="),
        ("true > log", {}, "no shell"),
        ("true 'open", {}, "Cannot split"),
        ("true x{params}", {}, "stand alone"),
        ("true x{overrides}", {"lr": [1]}, "stand alone"),
        ("no-such-program", {}, "not found"),
        ("true\u00a0--lr\u00a0{lr}", {"lr": [1]}, r"no-break space \(U\+00A0\)"),
        ("true a\u202f{lr}", {"lr": [1]}, "narrow no-break space"),
        (["true", "--lr\u00a0{lr}"], {"lr": [1]}, "no-break space"),
        ("true {amp} {amq:--amp}", {"amp": [True]}, "uses {amq}"),
        ("true {amp:--precision 16}", {"amp": [True]}, "cut off by a space"),
        ("true {amp:--amp}", {"amp": ["false"]}, "Use the Boolean"),
        ("true {lr:.3f}", {"lr": [1]}, "is no format"),
        ("true {a...},{b...}", {"a": [[1]], "b": [[2]]}, "holds two lists"),
    ],
)
def test_a_template_that_does_not_fit_is_refused(template, grid, message):
    with pytest.raises(ValueError, match=message):
        run_sweep(Command(template), grid, devices="cpu")
    assert not os.listdir()


def test_flags_labels_and_parameters_that_only_some_configurations_have():
    template = "echo {amp:--amp} {ema:+ema=on} --m={m} {{amp:--amp}} x={a:1} '\u00a0' {params}"
    configs = [{"method": "a", "amp": True, "ema": 1}, {"method": "b", "amp": False, "m": 0}]
    results = sweep(Command(template, labels=["method"]), configs=configs)
    assert [result.log.read_text("utf-8") for result in results] == [
        "--amp +ema=on {amp:--amp} x={a:1} \u00a0\n",
        "--m=0 {amp:--amp} x={a:1} \u00a0 --m=0\n",
    ]


def test_a_list_fills_an_option_that_takes_several_values():
    command = Command("net --layers {layers...} --tag={tags...} {{a...}} {params}")
    arguments = command.arguments({"layers": [64, 32], "tags": ("a b", "c"), "lr": 0.1})
    assert arguments == [
        "net",
        "--layers",
        "64",
        "32",
        "--tag=a b",
        "--tag=c",
        "{a...}",
        "--lr=0.1",
    ]
    assert command.arguments({"layers": 8, "tags": []}) == ["net", "--layers", "8", "{a...}"]


@pytest.mark.parametrize(("per_rank", "seen"), [(None, "//"), (True, "0/0/1")])
def test_a_program_on_one_device_gets_a_rank_only_on_request(per_rank, seen):
    command = Command(["sh", "-c", "echo $RANK/$LOCAL_RANK/$WORLD_SIZE"], per_rank=per_rank)
    assert sweep(command)[0].log.read_text() == f"{seen}\n"


@pytest.mark.parametrize("template", ["./job.sh", "sh job.sh --config=a.yaml", "python -m job"])
def test_a_program_works_in_its_trials_folder_and_its_script_is_still_found(template):
    Path("a.yaml").write_text("1")
    Path("job.sh").write_text('#!/bin/sh\n[ -z "$1" ] || cat "${1#*=}" && echo acc > m.csv')
    Path("job.sh").write_text(Path("job.sh").read_text() + " && echo 3 >> m.csv")
    Path("job.sh").chmod(0o755)
    Path("job.py").write_text("open('m.csv', 'w').write('acc\\n3')")
    command = Command(template, cwd="{dir}", metrics_file="m.csv")
    results = sweep(command, seeds=[0, 1], monitor="acc", mode="max", out="out[1]")
    assert [(r.score, (r.dir / "m.csv").exists()) for r in results] == [(3, True)] * 2


def test_an_option_that_would_lose_its_value_is_pointed_out():
    command = Command("true --momentum {m}")
    with pytest.raises(ValueError, match=r"--momentum would be left .* Write --momentum={m}"):
        command.check_configs([{"m": 0.9}, {}])
    with pytest.warns(UserWarning, match="--momentum would be left without its value"):
        command.check_configs([{"m": 0.9}, {"m": None}])
    with pytest.warns(UserWarning, match="Write --resume={checkpoint}"):
        Command("true --resume {checkpoint}").check_configs([{}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scrape": "acc"}, "must map metrics"),
        ({"scrape": {"acc": "("}}, "no regular expression"),
        ({"scrape": {"acc": "acc"}}, "has no group"),
        ({"metrics_file": 1}, "must be a path"),
        ({"metrics_file": "{folder}/a.json"}, "uses {folder}"),
        ({"labels": ["name"]}, "label 'name' is none"),
        ({"per_rank": "no"}, "True, False or None"),
        ({"cwd": ""}, "must be a path"),
        ({"env": {"A": "{a...}"}}, "only the template can take"),
        ({"last_checkpoint": "out/last.pt"}, "the same file for several trials"),
        ({"best_checkpoint": "/best.pt", "cwd": "{dir}"}, "the same file for several trials"),
        ({"last_checkpoint": "{dir}/*"}, "all of the trial's folder"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        run_sweep(Command("true", **options), devices="cpu")


@pytest.mark.parametrize(
    ("template", "per_rank"),
    [
        ("torchrun a.py", False),
        ("uv run /bin/accelerate launch a.py", False),
        ("python -m torch.distributed.run a.py", False),
        ("python a.py --strategy deepspeed", True),
        ("python -m train --strategy deepspeed", True),
        ("train --strategy deepspeed", True),
    ],
)
def test_a_program_that_starts_ranks_is_known_by_its_name(template, per_rank):
    assert Command(template).runs_per_rank(devices=2) == per_rank


def test_torchrun_on_a_slot_of_two_starts_two_workers_of_which_one_reports():
    Path("work.py").write_text(
        "import os, lightning_qdaq\n"
        "trial = lightning_qdaq.current_trial()\n"
        "open('workers', 'a').write(f\"{trial.rank}/{os.environ['WORLD_SIZE']} \")\n"
        "trial.report(rank=trial.rank)\n"
    )
    (result,) = sweep(Command("torchrun work.py"), devices=[["cpu", "cpu"]])
    assert sorted(Path("workers").read_text().split()) == ["0/2", "1/2"]
    assert result.history == [{"rank": 0}]


def test_a_failure_shows_only_its_own_attempt():
    Path("job.sh").write_text("printf '\\033[31mtry %s\\033[0m\\n' $1; exit 1")
    (result,) = sweep(Command("sh job.sh {attempt}"), retries=1, on_failure="continue")
    assert result.error == "sh job.sh 2 exited with status 1. Its output ends with:\ntry 2"
    assert log_tail(replace(result, error=None)) == "try 2\nsh job.sh 2 exited with status 1."


def test_a_program_that_reports_is_pruned_at_that_report():
    optuna = pytest.importorskip("optuna")
    from lightning_qdaq.integrations.optuna import OptunaSearch

    program = (
        "from lightning_qdaq import current_trial\n"
        "for step in range(5): current_trial().report(loss=step)"
    )
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1.5))
    search = OptunaSearch({"x": optuna.distributions.FloatDistribution(0, 1)}, 1, study)
    command = Command([sys.executable, "-c", program, "{x}"])
    (result,) = sweep(command, search=search, monitor="loss", mode="min")
    assert (result.status, len(result.history)) == ("pruned", 3)
