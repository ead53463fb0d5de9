import multiprocessing
import random
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.transforms.functional import to_tensor

from lightning_qdaq import ArgumentError
from lightning_qdaq.datamodules import Recipe
from tests.datamodules.files import joined, noisy, same, synthetic
from tests.datamodules.models import Recorder, fitted, trainer
from tests.fake_cuda import GPU, Copies, fake_cuda
from tests.processes import in_process

FULL = Recipe(padding="reflect", flip="alternate", cutout=8)
RECIPES = ["standard", "none", "resnet50", pytest.param(FULL, id="full")]


@pytest.mark.parametrize(("recipe", "side"), [("standard", 32), ("none", 32), ("resnet50", 224)])
def test_loaders_yield_finished_batches_with_no_trainer(recipe, side):
    data = synthetic(recipe=recipe, eval_batch_size=7)
    loaders = [data.val_dataloader(), data.test_dataloader(), data.predict_dataloader()]
    for loader, size in [(data.train_dataloader(), 16), *((loader, 7) for loader in loaders)]:
        images, labels = next(iter(loader))
        assert (images.shape, images.dtype) == ((size, 3, side, side), torch.float32)
        assert (labels.shape, labels.dtype) == ((size,), torch.int64)
        assert images.is_contiguous()
    assert same(loaders[0], loaders[0])


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [16, 16, 8]), (True, [16, 16])])
def test_drop_last_concerns_training_only(drop_last, sizes):
    data = synthetic(drop_last=drop_last)
    assert [len(labels) for _, labels in data.train_dataloader()] == sizes
    assert len(data.train_dataloader()) == len(sizes)
    assert [len(labels) for _, labels in data.val_dataloader()] == [16, 4]


def test_an_epoch_is_each_image_once_with_its_label_in_the_samplers_order():
    loader = synthetic(recipe="none").train_dataloader()
    order = list(loader.sampler)
    assert order != sorted(order) == list(range(40))
    images, labels = joined(loader)
    assert torch.equal(images, torch.stack([loader.dataset[index][0] for index in order]))
    assert labels.tolist() == [loader.dataset[index][1] for index in order]


@pytest.mark.parametrize("options", [{}, {"recipe": "resnet50"}, {"train_transform": noisy}])
def test_passes_differ_in_augmentation_and_follow_from_the_seed(options):
    def passes(seed):
        data = synthetic(train_size=1, seed=seed, **options)
        loader = data.train_dataloader()
        return [*loader, *loader, *data.train_dataloader()]

    assert len({images.numpy().tobytes() for images, _ in passes(0) + passes(2)}) == 6
    assert same(passes(0), passes(0))


def test_without_a_seed_it_follows_the_global_one():
    torch.manual_seed(3)
    assert same(synthetic().train_dataloader(), synthetic(seed=3).train_dataloader())
    data = synthetic()
    seed_everything(4)
    assert same(data.train_dataloader(), synthetic(seed=4).train_dataloader())


@pytest.mark.parametrize("transform", [None, noisy])
def test_loading_leaves_the_global_random_state_alone(transform):
    def draws(load):
        seed_everything(0)
        load()
        return random.random(), np.random.rand(), torch.rand(()).item()

    data = synthetic(train_transform=transform)
    assert draws(lambda: list(data.train_dataloader())) == draws(lambda: None)


def test_a_batch_may_be_changed_in_place():
    loader = synthetic().val_dataloader()
    expected = joined(loader)
    for images, labels in loader:
        images.zero_()
        labels.zero_()
    assert same([joined(loader)], [expected])


def test_transforms_replace_the_recipe_and_workers_change_nothing():
    options = {"train_transform": noisy, "eval_transform": to_tensor, "seed": 0}
    alone, helped = synthetic(**options), synthetic(num_workers=2, **options)
    assert same(alone.train_dataloader(), helped.train_dataloader())
    plain, _ = joined(synthetic().val_dataloader())
    images, _ = joined(helped.val_dataloader())
    torch.testing.assert_close(images, plain * alone.std[0] + alone.mean[0])


def test_a_transform_that_returns_no_tensor_gets_advice():
    with pytest.raises(ArgumentError, match=r"returns Image.*ToTensor"):
        next(iter(synthetic(train_transform=lambda image: image).train_dataloader()))


@pytest.mark.parametrize(
    "options", [{}, {"train_transform": noisy}, {"train_transform": noisy, "num_workers": 2}]
)
def test_even_an_unseeded_fit_resumes_exactly_in_a_new_process(options, tmp_path):
    keep = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = fitted(synthetic(**options), max_epochs=3, enable_checkpointing=True, callbacks=keep)
    checkpoint = tmp_path / "epoch=0.ckpt"
    torch.load(checkpoint, weights_only=True)

    def resume():
        multiprocessing.set_start_method("fork", force=True)  # Or workers import everything anew.
        seed_everything(12345)
        return fitted(synthetic(**options), checkpoint, max_epochs=3)

    assert same(in_process(resume), unbroken[3:])


@pytest.mark.parametrize(
    ("when", "done"),
    [
        ({"save_on_train_epoch_end": False}, 3),
        ({"every_n_train_steps": 1}, 3),
        ({"every_n_train_steps": 1}, 4),
    ],
)
@pytest.mark.parametrize("reload", [0, 1])
def test_a_fit_resumes_exactly_after_validation_and_in_mid_epoch(when, done, reload, tmp_path):
    keep = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": reload}
    unbroken = fitted(synthetic(), enable_checkpointing=True, callbacks=keep, **options)
    assert same(fitted(synthetic(), tmp_path / f"step={done}.ckpt", **options), unbroken[done:])


def test_trials_that_branch_from_one_checkpoint_keep_their_own_seeds(tmp_path, enter_trial):
    def batches(seed, *args, **options):
        seed_everything(seed)
        enter_trial(seed)
        return fitted(synthetic(), *args, **options)

    keep = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = batches(3, enable_checkpointing=True, callbacks=keep)[3:]
    assert same(batches(3, tmp_path / "epoch=0.ckpt"), unbroken)
    assert not same(batches(4, tmp_path / "epoch=0.ckpt"), unbroken)


def test_what_was_made_before_a_sweep_follows_each_trials_seed(enter_trial):
    seed_everything(42)
    loader, chosen, data = synthetic().train_dataloader(), synthetic(seed=7), synthetic()
    fixed = chosen.train_dataloader()
    fitted(data)
    for seed in (0, 1):
        seed_everything(seed)
        enter_trial(seed, id=f"id{seed}")
        for each, expected in [(loader, seed), (data.train_dataloader(), seed), (fixed, 7)]:
            each.sampler.set_epoch(0)
            assert same(each, synthetic(seed=expected).train_dataloader())


class HostTraffic(TorchDispatchMode):
    """Lists the operations that touch a tensor on the CPU."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs, result))
        if any(isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in leaves):
            self.operations.append(operation)
        return result


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_on_a_device_a_step_involves_no_host_memory(device, recipe):
    # The meta device has no values, so a step that read one back would fail there.
    data = synthetic(recipe=recipe)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        batches = iter(loader.to(device))
        with HostTraffic() as first:
            next(batches)
        with HostTraffic() as later:
            images, labels = next(batches)
        assert first.operations
        assert not later.operations
        assert images.device.type == labels.device.type == device


@pytest.mark.parametrize("recipe", RECIPES)
def test_on_cuda_no_devices_mix_and_only_the_very_first_step_waits(recipe):
    data = synthetic(recipe=recipe, dtype=torch.half, channels_last=True)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        with fake_cuda():
            next(iter(loader.to(GPU)))
            batches = iter(loader)
            with Copies() as first:
                next(batches)
            with Copies() as later:
                images, labels = next(batches)
        assert (len(first.all), first.blocking, later.all) == (3, [], [])
        assert (images.device, labels.device, images.dtype) == (GPU, GPU, torch.half)
        assert images.is_contiguous(memory_format=torch.channels_last)


def test_the_device_follows_the_trainer_that_runs_the_loader(monkeypatch):
    data = synthetic()
    data.trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=GPU), world_size=1)
    left_by_a_gpu = data.train_dataloader()
    with fake_cuda():
        assert next(iter(left_by_a_gpu))[0].device == GPU
    assert fitted(left_by_a_gpu, max_epochs=1)[0][0].is_cpu

    direct = CombinedLoader(synthetic().train_dataloader())
    running = Mock(distributed_sampler_kwargs=None, strategy=data.trainer.strategy)
    monkeypatch.setattr("lightning_qdaq.private.loaders.running_trainer", lambda: running)
    with fake_cuda():
        (images, labels), *_ = next(iter(direct))
    assert images.device == labels.device == GPU


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_route_for_devices_gives_the_same_batches(device, recipe):
    # "cpu:0" differs from "cpu", and so takes that route with real values.
    loader = synthetic(recipe=recipe, seed=0).train_dataloader().to(device)
    expected = synthetic(recipe=recipe, seed=0).train_dataloader()
    for _ in range(2):
        torch.testing.assert_close(
            joined(loader), joined(expected), check_device=False, atol=1e-3, rtol=0
        )


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_on_a_gpu_does_not_wait_for_it(recipe):
    batches = iter(synthetic(recipe=recipe).train_dataloader().to("cuda"))
    next(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(batches)) == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("transform", [None, to_tensor])
def test_a_trainer_on_a_gpu_gets_its_batches_there(transform):
    class Watching(Recorder):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert batch[0].device == batch[1].device == self.device
            return batch

    model = Watching()
    trainer(accelerator="cuda", devices=1).fit(model, synthetic(train_transform=transform))
    assert len(model.seen["train"]) == 6
