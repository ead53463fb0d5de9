"""``hydra/launcher=qdaq`` under Hydra programs that know nothing of it."""

import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
from dataclasses import fields
from pathlib import Path

import pytest

from lightning_qdaq import load_results
from lightning_qdaq.cli.commands import steer
from lightning_qdaq.options import Options
from lightning_qdaq.store.folder import read_state
from lightning_qdaq.store.ownership import has_launcher
from lightning_qdaq.store.selection import select
from tests.integrations.multirun import multirun, run_script, start
from tests.pages import ROOT, blocks
from tests.processes import Call, wait_until
from tests.sweeping import TERMINAL, announced, statuses

pytestmark = pytest.mark.slow

pytest.importorskip("hydra")

# A folder with hydra-optuna-sweeper and its requirements. It needs an older Optuna than we do.
OPTUNA_SWEEPER = os.environ.get("QDAQ_TEST_OPTUNA_SWEEPER")
OUT = Path("out")
APP = """
import os
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from tests.sweeping import Net, die, hold, weights

{top}

@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    with open(hydra.utils.to_absolute_path("ran.txt"), "a") as file:
        print(cfg.x, file=file)
{body}

main()
"""


def write_app(body="return cfg.x", config="", top=""):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    Path("app.py").write_text(APP.format(top=textwrap.dedent(top), body=body))
    Path("config.yaml").write_text(f"x: 0\n{textwrap.dedent(config)}")


def ran():
    """The ``x`` of each job that has run since the last time that this was asked."""
    Path("ran.txt").touch()
    values = Path("ran.txt").read_text().split()
    Path("ran.txt").unlink()
    return values


def told():
    return json.loads(Path("told.json").read_text())


def folders():
    return {t.params["x"]: t.dir.relative_to(OUT.resolve()).as_posix() for t in load_results(OUT)}


def test_the_manuals_program_ranks_by_seeds_and_resumes_to_the_same_weights():
    page = ROOT / "docs/other-tools.md"
    program = blocks(page, "py")[0].replace("from model import Net", "from tests.sweeping import *")
    killed = "Net(cfg.lr, lambda epoch: epoch == 2 and not cfg.ckpt_path and KILL and die())"
    program = program.replace("Net(cfg.lr)", killed)
    Path("config.yaml").write_text(blocks(page, "yaml")[0])
    _, *words = shlex.split(blocks(page, "sh")[0].partition("\n")[2].replace("\\\n", ""))
    words = [word.replace("[0,1]", "[cpu,cpu]").replace("seed=1,2,3", "seed=1,2") for word in words]

    Path("train.py").write_text(program.replace("KILL", "False"))
    assert Call(run_script, *words, output=TERMINAL).result() == 0, TERMINAL.read_text()
    whole = load_results(shutil.move("runs/lr", "whole"))
    assert [(row.params, row.n) for row in whole.summary()] == [({"lr": 0.1}, 2), ({"lr": 0.01}, 2)]
    assert len({trial.score for trial in whole}) == 4
    assert not whole.warnings

    Path("train.py").write_text(program.replace("KILL", "True"))
    again = Call(run_script, *words, "lr=0.1", "seed=1", output=TERMINAL)
    assert again.result() == 0, TERMINAL.read_text()
    (resumed,) = load_results("runs/lr")
    assert (resumed.attempts, resumed.history) == (2, whole[0].history)
    assert resumed.checkpoint.is_relative_to(Path("runs/lr/0").resolve())


def test_a_second_command_runs_what_is_missing_and_every_job_keeps_its_folder():
    write_app(
        """
        Path("mine.txt").write_text(f"{cfg.x} {HydraConfig.get().job.num}")
        return cfg.x
        """,
        "hydra: {job: {chdir: true}}",
    )
    (OUT / "3").mkdir(parents=True)
    (OUT / "3/mine.txt").write_text("of another launcher")
    multirun("x=10,20")
    assert ran() == ["10", "20"]
    said = multirun("++x=30,20,20,10,40")
    assert ran() == ["30", "40"]
    assert "run once" in said
    assert "code has changed" not in said
    assert folders() == {10: "0", 20: "1", 30: "2", 40: "4"}
    texts = [(OUT / f"{n}/mine.txt").read_text() for n in range(5)]
    assert texts == ["10 0", "20 1", "30 2", "of another launcher", "40 4"]
    assert all((OUT / f"2/{name}").exists() for name in ("app.log", ".hydra/config.yaml"))

    Path("config.yaml").write_text("x: 0\nnew: 1\nhydra: {job: {chdir: true}}")
    assert "the composed config" in multirun("x=10", on_change="error", status=1)
    assert "code has changed" in multirun("x=10", on_change="warn")
    assert ran() == []
    multirun("x=20")
    assert (ran(), (OUT / "1/mine.txt").read_text()) == (["20"], "20 1")
    assert "new: 1" in (OUT / "1/.hydra/config.yaml").read_text()
    assert "new: 1" not in (OUT / "replaced/1-1/.hydra/config.yaml").read_text()


def test_jobs_without_a_seed_are_no_copies_but_a_retry_has_its_jobs_random_state():
    write_app(
        """
        with open("drawn.txt", "a") as file:
            print(cfg.x, random.random(), cfg.own, file=file)
        assert ExperimentSetup(seed=cfg.seed).seed == 42  # The drawn seed is no rival of its own.
        assert cfg.attempt == 2
        """,
        "seed: 42\nown: ${qdaq:seed}\nattempt: ${qdaq:attempt}",
        top="import random\nfrom lightning_qdaq import ExperimentSetup",
    )
    said = multirun("x=1,2", "hydra.sweeper.max_batch_size=1", retries=1, devices="[cpu,cpu]")
    first, again, second, _ = [line.split() for line in Path("drawn.txt").read_text().splitlines()]
    assert first == again
    assert all(ours != theirs for ours, theirs in zip(first, second, strict=True))
    assert said.count("leaves 1 slot idle. To use all, set hydra.sweeper.max_batch_size=2") == 1


def test_a_number_means_the_job_that_has_it_and_a_nested_job_keeps_its_files():
    write_app("Path(HydraConfig.get().runtime.output_dir, 'mine').touch()")
    multirun("x=a,a/b", "hydra.sweep.subdir=${x}")
    state = read_state(OUT.resolve())
    assert [[r.trial.dir for r in select(state, [text])] for text in ("0", "#1")] == [
        ["a"],
        ["a/b"],
    ]
    with pytest.raises(ValueError, match="No job has the number 2"):
        select(state, ["2"])

    Path("config.yaml").write_text("x: 0\nnew: 1")
    multirun("x=a", "hydra.sweep.subdir=${x}")
    assert sorted(str(path.parent) for path in OUT.rglob("mine")) == [
        *("out/a", "out/a/b", "out/replaced/a-1")
    ]


@pytest.mark.parametrize(
    ("sweeper", "mode", "failure"),
    [
        ({"_target_": "a.OptunaSweeper", "direction": "maximize"}, "max", -math.inf),
        ({"_target_": "a.OptunaSweeper", "direction": "minimize"}, "min", math.inf),
        ({"_target_": "a.OptunaSweeper", "direction": ["minimize"] * 2}, None, [math.inf] * 2),
        ({"optim": {"maximize": False}}, "min", math.nan),
        ({"ax_config": {"experiment": {"minimize": False}}}, "max", math.nan),
        ({}, None, math.nan),
    ],
)
def test_a_sweepers_direction_is_the_mode_and_decides_what_a_failure_is_worth(
    sweeper, mode, failure
):
    from omegaconf import OmegaConf

    from lightning_qdaq.integrations.hydra.sweepers import SweeperTraits

    traits = SweeperTraits.of(OmegaConf.create(sweeper))
    assert repr((traits.mode, traits.value_of_failure())) == repr((mode, failure))


@pytest.mark.skipif(not OPTUNA_SWEEPER, reason="needs QDAQ_TEST_OPTUNA_SWEEPER")
def test_the_released_optuna_sweeper_goes_on_after_failed_jobs():
    Path("app.py").write_text(
        "import hydra\n"
        "@hydra.main(version_base='1.3')\n"
        "def main(cfg): return [1 / 0 if cfg.x == 0 else float('nan'), cfg.x][cfg.x > 1]\n"
        "main()"
    )
    words = "-m hydra/launcher=qdaq hydra/sweeper=optuna hydra/sweeper/sampler=grid +x=0,1,2,3"
    words += " hydra.sweeper.direction=maximize hydra.sweep.dir=out hydra.launcher.devices=[cpu]"
    command = [sys.executable, "app.py", *words.split(), "hydra.launcher.on_failure=continue"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": OPTUNA_SWEEPER})
    assert "best_value: 3.0" in (OUT / "optimization_results.yaml").read_text()
    assert load_results(OUT).best_params == {"x": 3}


def test_jobs_that_hydra_would_put_in_one_folder_get_one_each():
    write_app("return HydraConfig.get().runtime.output_dir")
    multirun("hydra.sweep.subdir=same", batches=[["x=1", "x=2"]])
    assert folders() == {1: "same", 2: "same-1"}
    assert told() == [repr(str(OUT.resolve() / name)) for name in ("same", "same-1")]


def test_a_sweeper_gets_each_value_and_exception_also_of_jobs_that_were_kept():
    write_app(
        """
        if cfg.x == "error":
            raise KeyError("mine")
        if cfg.x == "crash":
            die()
        return {
            "pair": (1.5, "text"),
            "dict": {"acc": 0.5, "point": Point(1)},
            "tensor": torch.ones((), requires_grad=True) * 2,
            "generator": (n for n in ()),
        }[cfg.x]
        """,
        top="""
        import dataclasses, torch

        @dataclasses.dataclass
        class Point:
            x: int
        """,
    )
    good = [["x=pair", "x=dict"], ["x=tensor", "x=pair", "x=generator"]]
    pair = "(1.5, 'text')"
    values = [pair, "{'acc': 0.5, 'point': Point(x=1)}", "tensor(2.)", pair, "None"]
    multirun("hydra.sweeper.direction=maximize", batches=good)
    assert (told(), ran()) == (values, ["pair", "dict", "tensor", "generator"])
    results = load_results(OUT)
    assert (results.mode, results[1].metrics, results[2].score) == ("max", {"acc": 0.5}, 2)
    assert "generator that cannot be pickled" in " ".join(results.warnings)

    multirun(batches=[*good, ["x=error", "x=crash"]])
    *kept, error, crash = told()
    assert (kept, ran(), error) == (values, ["error", "crash"], "raised KeyError: 'mine'")
    assert re.match(r"raised QdaqError: .*SIGKILL.*output\.log", crash, re.DOTALL)


def test_a_failure_is_raised_after_the_other_jobs_unless_told_otherwise():
    write_app("return 1 / cfg.x")
    said = multirun("x=0,1", status=1)
    assert "Error executing job with overrides: ['x=0']" in said
    assert "return 1 / cfg.x" in said
    assert said.rstrip().endswith("ZeroDivisionError: division by zero")
    assert statuses(load_results(OUT)) == ["failed", "completed"]
    assert ran() == ["0", "1"]
    assert "ZeroDivisionError" in multirun("x=0,2", on_failure="stop", status=1)
    assert ran() == ["0"]
    multirun("x=0,2", "hydra.sweeper.max_batch_size=1", on_failure="continue")
    assert ran() == ["0", "2"]


def test_steering_lasts_across_a_sweepers_batches():
    write_app("hold(cfg.x, until=f'go-{cfg.x}')\nreturn 1")
    call = start(batches=[["x=a"], ["x=b"], ["x=c"], ["x=d"]])
    announced("a")
    steer.execute("cancel", OUT, ["x=a"])
    announced("b")
    steer.execute("pause", OUT)
    steer.execute("use", OUT, devices="cpu,cpu")
    Path("go-b").touch()
    wait_until(lambda: len(read_state(OUT.resolve()).records) == 3)
    steer.execute("cancel", OUT, ["x=c"])  # Its answer shows that the batch's loop has turned.
    assert (ran(), has_launcher(OUT.resolve())) == (["a", "b"], True)
    Path("batches.json").unlink()
    wait_until(lambda: len(read_state(OUT.resolve()).records) == 4)
    steer.execute("stop", OUT)
    assert call.result() == 0
    assert "Running 1 trial on 2 x cpu" in TERMINAL.read_text()
    assert [text.partition(",")[0] for text in told()] == [
        "raised QdaqError: The job x=a seed=0 was cancelled",
        "1",
        "raised QdaqError: The job x=c seed=0 was cancelled",
    ]
    assert ran() == []


def test_a_stop_during_a_batchs_last_job_ends_the_sweeper_and_ctrl_c_can_be_resumed():
    write_app("hold(cfg.x, until=f'go-{cfg.x}')\nreturn 1")
    call = start(batches=[["x=a"], ["x=b"]])
    announced("a")
    steer.execute("stop", OUT)
    Path("go-a").touch()
    assert (call.result(), told(), ran()) == (0, ["1"], ["a"])

    call = start("x=a,b")
    announced("b")
    os.kill(call.process.pid, signal.SIGINT)
    assert call.result() == 130
    assert f"again with hydra.sweep.dir={OUT.resolve()}" in TERMINAL.read_text()
    assert "Traceback" not in TERMINAL.read_text()
    assert statuses(load_results(OUT)) == ["completed", "interrupted"]


def test_ddp_runs_no_multirun_again_and_calls_back_once():
    write_app(
        """
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1)
        trainer.fit(Net())
        return 7
        """,
        "hydra: {callbacks: {notes: {_target_: __main__.Notes}}}",
        top="""
        import lightning
        from hydra.experimental.callback import Callback

        def note(text):
            with open("notes.txt", "a") as file:
                print(text, file=file)

        class Notes(Callback):
            def on_job_end(self, config, job_return, **others):
                note(job_return.return_value)

            def on_multirun_end(self, config, **others):
                note("end")
        """,
    )
    multirun("x=1", devices="[[cpu,cpu]]", monitor="val_loss", mode="min", score="last")
    assert (ran(), Path("notes.txt").read_text().split()) == (["1", "1"], ["7", "end"])
    results = load_results(OUT)
    assert results[0].score == results[0].metrics["val_loss"]


def test_the_monitor_can_rank_instead_of_the_returned_number():
    write_app(
        "current_trial().report(acc=0.5)\nreturn 7", top="from lightning_qdaq import current_trial"
    )
    multirun(monitor="acc", mode="MAX", rank_by_return=False, backend="inline", batches=[["x=1"]])
    assert (load_results(OUT)[0].score, told()) == (0.5, ["7"])


def test_env_set_holds_but_cannot_move_a_job_off_its_gpu(fake_gpus):
    fake_gpus(2)
    write_app(
        "return [os.environ[name] for name in ('MINE', 'RANK', 'CUDA_VISIBLE_DEVICES')]",
        "hydra: {job: {env_set: {MINE: a, RANK: '3', CUDA_VISIBLE_DEVICES: '0'}}}",
    )
    said = multirun(devices="[1]", batches=[["x=a"]])
    assert re.fullmatch(r"\['a', '0', 'GPU-.*'\]", told()[0])
    assert "CUDA_VISIBLE_DEVICES in hydra.job.env_set is ignored" in said
    assert load_results(OUT)[0].slot == [1]


def test_a_fresh_template_has_the_programs_resolvers_and_version_base():
    os.environ["QDAQ_START_METHOD"] = "template"
    write_app(
        "return cfg.double, os.getcwd(), cfg.seed",
        "double: ${twice:${x}}\nseed: ${qdaq:seed}",
        top="OmegaConf.register_new_resolver('twice', lambda x: 2 * x)",
    )
    multirun(seed_key="run", batches=[["x=2 +run=5"]])
    assert told() == [repr((4, os.getcwd(), 5))]


def test_a_race_spares_seeds_but_not_the_baselines():
    write_app("return cfg.x + cfg.seed / 100", "seed: 0")
    multirun("x=0,50,90", "seed=0,1,2,3", race=True, mode="min", baseline="{x:90}")
    counts = {row.params["x"]: row.n for row in load_results(OUT).summary()}
    assert (counts[0], counts[90]) == (4, 4)
    assert counts[50] < 4


def test_automatic_seeds_race_each_group_until_its_winner_is_known():
    write_app("return cfg.x + cfg.seed / 100", "seed: 0")
    multirun("x=0,50", "+group=a", seeds="auto", by="group", mode="min", margin=1, max_time="1h")
    results = load_results(OUT)
    assert (results.best_params["x"], results.verdict.state) == (0, "decided")
    assert 2 < len(results) < 20


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ([], {"device": 0}, "no option 'device'"),
        (["hydra.sweeper.max_batch_size=1"], {"keep": 1}, "keep must know all jobs at once"),
        (["x=1,2"], {"baseline": "{x:3}"}, "is none of the jobs"),
        ([], {"seeds": 3}, "can only be auto"),
        (["+run=a,b"], {}, "swept"),  # From 1.4 on, Hydra itself refuses that.
    ],
)
def test_a_wrong_option_is_refused_in_a_line(overrides, options, message):
    write_app()
    Path("run").mkdir()
    for name in "ab":
        Path(f"run/{name}.yaml").write_text("# @package _global_\nhydra: {launcher: {mode: max}}")
    said = multirun(*overrides, status=1, **options)
    assert message in said
    assert "Traceback" not in said
    assert ran() == []


@pytest.fixture
def job():
    """Composes a job, with no process."""
    import hydra

    from lightning_qdaq.integrations.hydra.jobs import read_job

    def make(config, *overrides, seed_key="seed"):
        Path("config.yaml").write_text(config)
        with hydra.initialize_config_dir(os.getcwd(), version_base="1.3"):
            composed = hydra.compose("config", list(overrides), return_hydra_config=True)
        return read_job(0, composed, seed_key)

    return make


def test_the_seed_is_the_overrides_or_else_the_configs(job):
    assert job("seed: 42").id == job("seed: 1", "seed=42").id
    assert job("a: {s: 1}", "a.s=7", seed_key="a.s").seed == 7
    assert job("seed: null").seed is None
    unusable = job("seed: 1", "seed=-1")
    assert (unusable.seed, unusable.params) == (None, {"seed": -1})


def test_parameters_are_typed_and_leave_out_the_trials_own_facts(job):
    overrides = ("+a=1e-3", "+b='x=y'", "+c=[1,{d:null}]", "~e", "+f=${qdaq:checkpoint}")
    made = job("e: 1", *overrides)
    assert made.params == {"a": 0.001, "b": "x=y", "c": [1, {"d": None}], "~e": True}


def test_the_resolver_gives_nothing_outside_a_trial_and_refuses_other_names():
    from lightning_qdaq.integrations.hydra.resolver import resolve

    assert resolve("checkpoint") is None
    with pytest.raises(ValueError, match="There are: checkpoint"):
        resolve("ckpt")


def test_what_counts_as_a_change_of_a_jobs_config(job):
    text = "a: ${now:%f}\nb: ${oc.env:LR,1}"
    first = job(text, "+c=1", "+d=2").settings
    assert job(f"# Comment\n{text}", "+d=2", "+c=1").settings == first
    assert job("\n".join(reversed(text.splitlines())), "+c=1", "+d=2").settings != first
    os.environ["LR"] = str(math.pi)
    assert job(text, "+c=1", "+d=2").settings != first


def test_a_variable_that_would_not_reach_a_ray_node_is_named(job):
    from lightning_qdaq.integrations.hydra.planning import variables_left_behind

    os.environ.update(LR="1", DATA="here")
    text = "a: ${oc.env:LR,2}\nb: ${oc.env:DATA}\nc: ${oc.env:UNSET,3}"
    (remark,) = variables_left_behind({"": job(text, "hydra.job.env_copy=[DATA]")})
    assert "add LR to hydra.job.env_copy" in remark


def test_the_launchers_options_are_those_of_run_sweep_and_in_the_manual():
    from hydra_plugins.qdaq_launcher import DEFAULTS

    theirs = {option.name: option.default for option in fields(Options)}
    unfit = {"fn", "grid", "configs", "search", "out", "confirm"}
    own = {"seed_key": "seed", "rank_by_return": True, "on_change": "rerun", "seeds": None}
    assert {name: theirs[name] for name in theirs.keys() - unfit} | own == DEFAULTS
    assert all(f"`{name}`" in (ROOT / "docs/other-tools.md").read_text() for name in DEFAULTS)


def test_another_hydra_program_imports_nothing_of_ours_but_the_plugin():
    program = (
        "import sys; from hydra.core.plugins import Plugins; Plugins.instance(); "
        "print([m for m in sys.modules if 'qdaq' in m and 'editable' not in m or m == 'torch'])"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert output == "['hydra_plugins.qdaq_launcher']\n"
