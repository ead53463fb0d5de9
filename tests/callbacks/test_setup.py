"""ExperimentSetup's seeding and resuming."""

import copy
import gc
import os
import pickle
import socket
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, random_split

from lightning_qdaq import ArgumentError, ExperimentSetup
from lightning_qdaq.callbacks import seed_choice
from lightning_qdaq.callbacks.resuming.callback import ExactResume
from tests.callbacks.noisy import loader, noise, noisy_model, quiet_trainer, weights
from tests.helpers.logging_state import restored_logging  # noqa: F401
from tests.processes import Call, in_process, on_ranks

pytestmark = pytest.mark.usefixtures("restored_logging")
DDP = {"devices": 2, "strategy": "ddp"}
TOO_LATE = "built before ExperimentSetup"


@pytest.fixture(autouse=True)
def _no_seed_in_force(monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    monkeypatch.delenv("PL_SEED_WORKERS", raising=False)
    monkeypatch.setattr(seed_choice, "_own_seed", None)
    torch.seed()  # As in a new process.


def fit(seed, folder="first", ckpt_path=None, *, train=loader, before=(), after=(), **options):
    setup = ExperimentSetup(seed)
    model = noisy_model()
    callbacks = [*before, setup, *after, ModelCheckpoint(folder, "{epoch}", save_top_k=-1)]
    trainer = quiet_trainer(max_epochs=3, callbacks=callbacks, **options)
    trainer.fit(model, train(), loader(shuffle=False), ckpt_path=ckpt_path)
    return setup.seed, weights(model)


def short_fit(setup, model, package="lightning.pytorch", **options):
    """Return the text of the refusal, if there is one."""
    try:
        quiet_trainer(package, max_steps=1, callbacks=[setup], **options).fit(model, loader())
    except ArgumentError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("workers", [0, 2])
def test_the_same_seed_gives_the_same_run_and_another_seed_another(workers):
    first, again, other = (fit(n, train=lambda: loader(num_workers=workers)) for n in (0, 0, 1))
    assert first == again
    assert first[1] != other[1]


def test_none_keeps_the_seed_in_force_without_reseeding():
    lightning.seed_everything(7)
    expected = [noise(), noise()]
    lightning.seed_everything(7)
    first = noise()
    assert ExperimentSetup().seed == 7
    assert [first, noise()] == expected
    assert os.environ["PL_SEED_WORKERS"] == "1"


def test_a_seed_that_is_only_in_the_environment_is_applied():
    lightning.seed_everything(7)
    expected = noise()
    torch.manual_seed(8)
    assert ExperimentSetup().seed == 7
    assert noise() == expected


def test_a_trials_generators_are_left_as_they_are(enter_trial):
    enter_trial(seed=7)
    lightning.seed_everything(7)
    torch.manual_seed(8)
    assert ExperimentSetup().seed == 7
    assert torch.initial_seed() == 8


def test_a_drawn_seed_is_new_and_repeats_the_run():
    seed, first = fit(None)
    del os.environ["PL_GLOBAL_SEED"]
    assert ExperimentSetup().seed != seed
    assert fit(seed) == (seed, first)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": -1}, "seed must be an integer"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"level": "LOUD"}, "level must be"),
        ({"args": ["--lr"]}, "args must be"),
        ({"log_file": True}, "log_file must be"),
        ({"log_file": "."}, "cannot be written"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_seeded(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        ExperimentSetup(**arguments)
    assert "PL_GLOBAL_SEED" not in os.environ


def test_a_bad_seed_in_the_environment_is_named():
    os.environ["PL_GLOBAL_SEED"] = "seven"
    with pytest.raises(ArgumentError, match="PL_GLOBAL_SEED is 'seven'"):
        ExperimentSetup()


def flags_after_a_deterministic_fit():
    torch.backends.cudnn.benchmark = True
    short_fit(ExperimentSetup(0, deterministic=True), noisy_model())
    return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark


def test_deterministic_outlasts_the_trainers_defaults():
    assert in_process(flags_after_a_deterministic_fit) == (True, False)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("seed", [0, None])
def test_it_refuses_a_model_that_was_built_first_and_names_the_line(package, seed):
    model = noisy_model(package)
    setup, line = ExperimentSetup(seed), sys._getframe().f_lineno
    random_split(range(4), [2, 2])
    refusal = short_fit(setup, model, package)
    assert TOO_LATE in refusal
    assert f"{__file__}, line {line}" in refusal
    assert not Path("run.json").exists()


def initialised(model):
    for layer in (model.net[0], model.net[2]):
        torch.nn.init.normal_(layer.weight)
        torch.nn.init.zeros_(layer.bias)


def loaded(model):
    model.load_state_dict(noisy_model().state_dict())


def read_whole(model):
    torch.save(noisy_model().net, "net.pt")
    model.net = torch.load("net.pt", weights_only=False)


def constant(model):
    for each in model.parameters():
        each.data.fill_(0.1)


@pytest.mark.parametrize(
    ("change", "is_refused"),
    [
        (initialised, True),
        (lambda model: model.net[0].load_state_dict(noisy_model().net[0].state_dict()), True),
        (loaded, False),
        (read_whole, False),
        (constant, False),
    ],
    ids=["initialised", "new head", "loaded", "read whole", "constant"],
)
def test_an_older_model_is_refused_only_if_it_has_random_weights(change, is_refused):
    model = noisy_model()
    change(model)
    gc.collect()
    spawned = pickle.loads(pickle.dumps(ExperimentSetup(0)))
    assert (TOO_LATE in short_fit(spawned, copy.deepcopy(model))) == is_refused


def test_a_new_head_on_a_loaded_backbone_is_fine():
    backbone = torch.nn.Linear(4, 8)
    backbone.load_state_dict(torch.nn.Linear(4, 8).state_dict())
    setup = ExperimentSetup(0)
    model = noisy_model()
    model.net[0] = backbone
    assert not short_fit(setup, model)


def test_an_older_model_is_fine_if_it_was_built_under_a_seed_or_is_resumed():
    torch.manual_seed(5)
    model = noisy_model()
    assert not short_fit(ExperimentSetup(0), model)
    torch.seed()
    model = noisy_model()
    trainer = quiet_trainer(max_steps=2, callbacks=[ExperimentSetup(0)])
    trainer.fit(model, loader(), ckpt_path="checkpoints/epoch=0-step=1.ckpt")
    assert trainer.global_step == 2


def test_two_explicit_seeds_that_differ_are_refused(enter_trial):
    assert [ExperimentSetup(seed).seed for seed in (1, 2)] == [1, 2]
    lightning.seed_everything(7)
    with pytest.raises(ArgumentError, match=r"seed 1, but seed_everything .* has seed 7"):
        ExperimentSetup(1)
    enter_trial(seed=7)
    assert ExperimentSetup(107).seed == 107


@pytest.mark.parametrize("way", ["Subset", "tensors", "attribute", "sampler"])
def test_a_resume_on_another_split_is_refused_and_names_the_seed(way):
    class Rows(Dataset):
        def __init__(self, rows):
            self.rows = rows

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index]

    def split():
        table, chosen = torch.arange(80.0).reshape(20, 4) / 80, torch.randperm(20)[:16].tolist()
        if way == "sampler":
            return DataLoader(table, 4, sampler=SubsetRandomSampler(chosen))
        parts = {"Subset": Subset(table, chosen), "tensors": table[chosen]}
        return DataLoader(parts.get(way, Rows(table[chosen])), 4)

    seed, unbroken = fit(None, train=split)
    del os.environ["PL_GLOBAL_SEED"]
    with pytest.raises(ArgumentError, match=rf"ExperimentSetup\(seed={seed}\)"):
        fit(None, "second", "first/epoch=0.ckpt", train=split)
    assert fit(seed, "second", "first/epoch=0.ckpt", train=split) == (seed, unbroken)


def test_it_does_not_warn_when_it_did_not_seed():
    lightning.seed_everything(1)
    model = noisy_model()
    assert TOO_LATE not in short_fit(ExperimentSetup(), model)


def test_it_survives_the_pickling_of_a_spawned_rank():
    setup = ExperimentSetup(5, args={"data": Path("x")})
    for twin in (pickle.loads(pickle.dumps(setup)), copy.deepcopy(setup)):
        assert twin.seed == 5
        assert TOO_LATE not in short_fit(twin, noisy_model())


def test_a_run_with_a_drawn_seed_resumes_exactly_in_a_new_process():
    unbroken = fit(None)
    del os.environ["PL_GLOBAL_SEED"]
    assert in_process(fit, None, "second", "first/epoch=0.ckpt") == unbroken
    assert torch.load("second/epoch=2.ckpt", weights_only=True)["global_step"] == 12


def test_a_resumed_run_says_that_it_ignores_another_seed():
    unbroken = fit(1)
    with pytest.warns(UserWarning, match="checkpoint's seed 1 .* not with seed 2"):
        assert fit(2, "second", "first/epoch=0.ckpt") == unbroken


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_sweeps_random_state_beside_it_changes_nothing(place):
    alone = fit(1)
    assert fit(1, "both", **{place: [ExactResume()]}) == alone
    assert fit(1, "second", "first/epoch=0.ckpt", **{place: [ExactResume()]}) == alone
    assert fit(1, "third", "both/epoch=0.ckpt") == alone


class Draws(Dataset):
    """Samples of index, Python's, NumPy's and torch's noise, which show who drew what."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([index / 16, noise(), noise(), noise()])


def seed_worker(worker_id):
    lightning.seed_everything(torch.initial_seed() % 2**32, verbose=False)


def ddp_loader(name):
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    options = {
        "plain": {"shuffle": True},
        "workers": {"shuffle": True, **workers},
        "own worker_init_fn": {"shuffle": True, "worker_init_fn": seed_worker, **workers},
        "own sampler": {"sampler": SubsetRandomSampler(range(16))},
    }
    return DataLoader(Draws(), batch_size=4, **options[name])


def watched_ddp_run(name):
    seen = {"train": [], "noise": []}

    def watch(trainer, model, batch, batch_idx):
        seen["train"] += batch.tolist()
        seen["noise"].append(noise())

    watcher = LambdaCallback(
        on_train_batch_start=watch,
        on_fit_start=lambda _, model: seen.update(start=weights(model), split=noise()),
    )
    options = {"train": lambda: ddp_loader(name), **DDP}
    seen["end"] = fit(0, name, after=[watcher], **options)
    first = copy.deepcopy(seen)
    resumed = fit(0, f"{name}-again", f"{name}/epoch=0.ckpt", after=[watcher], **options)
    return {**first, "resumed": resumed}


@pytest.mark.parametrize("name", ["plain", "workers", "own worker_init_fn", "own sampler"])
def test_ranks_start_equal_share_the_samples_draw_their_own_noise_and_resume(name, tmp_path):
    zero, one = on_ranks(2, lambda rank: watched_ddp_run(name), tmp_path / "store")
    assert (zero["start"], zero["split"]) == (one["start"], one["split"])
    assert zero["end"] == one["end"] == zero["resumed"] == one["resumed"]
    assert not set(zero["noise"]) & set(one["noise"])
    assert not {row[1] for row in zero["train"]} & {row[1] for row in one["train"]}
    orders = [
        tuple(round(row[0] * 16) for rank in (zero, one) for row in rank["train"][at : at + 8])
        for at in (0, 8, 16)
    ]
    assert all(sorted(order) == list(range(16)) for order in orders)
    assert len(set(orders)) == 3


def test_ranks_draw_one_seed_repeat_with_it_and_get_no_false_warning(tmp_path):
    def run(rank):
        setup = ExperimentSetup()
        drawn = setup.seed
        assert TOO_LATE not in short_fit(setup, noisy_model(), **DDP)
        return drawn, fit(drawn, **DDP), fit(drawn, **DDP)

    zero, one = on_ranks(2, run, tmp_path / "store")
    assert zero == one
    assert zero[1] == zero[2]


def test_ranks_draw_alike_after_fit_and_a_checkpoint_saved_then_still_resumes(tmp_path):
    def run(rank):
        trainer = quiet_trainer(max_epochs=1, callbacks=[ExactResume(), ExperimentSetup(0)], **DDP)
        trainer.fit(noisy_model(), loader(), loader(shuffle=False))
        trainer.save_checkpoint("saved.ckpt")
        return noise(), fit(0, **DDP), fit(0, "second", "saved.ckpt", **DDP)

    zero, one = on_ranks(2, run, tmp_path / "store")
    assert zero == one
    assert zero[1] == zero[2]


def test_ranks_that_could_not_meet_take_rank_zeros_seed_when_fit_starts(tmp_path):
    def run(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.distributed, "is_initialized", lambda: False)
            setup = ExperimentSetup()
        drawn = setup.seed
        short_fit(setup, noisy_model(), **DDP)
        return drawn, setup.seed, int(os.environ["PL_GLOBAL_SEED"])

    zero, one = on_ranks(2, run, tmp_path / "store")
    assert zero[0] != one[0]
    assert zero[1:] == one[1:] == (zero[0], zero[0])
    assert "pass a seed" in Path("log.rank1.txt").read_text()


def test_ranks_of_torchrun_draw_one_seed_before_they_have_a_group():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False
    )
    os.environ.update(
        TORCHELASTIC_USE_AGENT_STORE="True", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port)
    )
    calls = [Call(lambda: ExperimentSetup().seed) for _ in range(2)]
    assert calls[0].result() == calls[1].result()


def test_tasks_of_one_slurm_step_draw_one_seed():
    def drawn(step):
        os.environ.update(SLURM_JOB_ID="12", SLURM_STEP_ID=step, SLURM_NTASKS="2")
        os.environ.pop("PL_GLOBAL_SEED", None)
        return ExperimentSetup().seed

    assert drawn("0") == drawn("0") != drawn("1")


CONFIG = """
trainer:
  accelerator: cpu
  max_epochs: 1
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_qdaq.ExperimentSetup
      init_args: {%s, level: info, log_file: logs/run.log, args: {note: hello}}
"""


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_lightning_cli_config_seeds_the_model(package):
    def run(text):
        sys.argv = ["train.py"]
        Path("config.yaml").write_text(text)
        cli_class = __import__(f"{package}.cli", fromlist=["cli"]).LightningCLI
        model_class = type(noisy_model(package))
        model_class.train_dataloader = lambda self: loader()
        cli = cli_class(model_class, args=["fit", "--config", "config.yaml"])
        assert cli.config.fit.seed_everything == cli.trainer.callbacks[0].seed
        return cli.trainer.callbacks[0].seed, weights(cli.model)

    def runs():
        given = [run(line + CONFIG % "seed: 5") for line in ("", "seed_everything: 5")]
        for other in (0, 7):
            with pytest.raises(ValueError, match=f"seed_everything has seed {other}"):
                run(f"seed_everything: {other}" + CONFIG % "seed: 5")
        return given, run("seed_everything: 9" + CONFIG % "seed: null")

    (first, again), kept = in_process(runs)
    assert first == again
    assert (first[0], kept[0]) == (5, 9)
    assert "hello" in Path("logs/args.txt").read_text()
