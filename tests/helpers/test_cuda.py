import os

import lightning
import numpy as np
import pytest
import torch

from lightning_qdaq import ArgumentError, DeviceConfigs, DeviceInfo, make_multi_gpu, set_cuda_device
from tests.processes import in_process


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"Card {index}")
        monkeypatch.setattr(torch.nn, "DataParallel", lambda model, device_ids: device_ids)

    return pretend


@pytest.fixture
def _untouched_cuda(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)


@pytest.mark.usefixtures("_untouched_cuda")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("given", "mask"),
    [
        ([0, 1, 2], "0,1,2"),
        (np.array([3, 1]), "3,1"),
        (2, "2"),
        ("10, 11", "10,11"),
        (["GPU-5a-b"], "GPU-5a-b"),
        ([], ""),
        ([-1], None),
    ],
)
def test_the_mask_is_set_from_what_people_pass(given, mask):
    set_cuda_device(given)
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == mask


@pytest.mark.usefixtures("_untouched_cuda")
def test_it_warns_when_the_mask_was_set_or_comes_too_late(monkeypatch):
    os.environ["CUDA_VISIBLE_DEVICES"] = "4"
    with pytest.warns(UserWarning, match="already set to '4'"):
        set_cuda_device([0])
    assert os.environ.pop("CUDA_VISIBLE_DEVICES") == "0"
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.warns(UserWarning, match="too late"):
        set_cuda_device([0])


@pytest.mark.parametrize("given", [[0, 0], [0, -1], [0.5], ["cuda:0"], None, [True]])
def test_a_list_that_cuda_would_misread_is_refused(given):
    with pytest.raises(ArgumentError, match="distinct GPU indices"):
        set_cuda_device(given)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("visible", "given", "used"),
    [(4, [5, 7], [0, 1]), (3, [-1], [0, 1, 2]), (4, [2], None), (1, [-1], None), (0, [0], None)],
)
def test_a_model_spreads_over_as_many_gpus_as_are_named(gpus, visible, given, used):
    gpus(visible)
    model = torch.nn.ReLU()
    assert make_multi_gpu(model, given) == (used or model)


def test_too_few_gpus_are_used_with_a_warning(gpus):
    gpus(2)
    with pytest.warns(UserWarning, match="3 GPUs were asked for, but 2"):
        assert make_multi_gpu(torch.nn.ReLU(), [0, 1, 2]) == [0, 1]


@pytest.mark.filterwarnings("error")
def test_device_info_describes_the_device(gpus):
    gpus(2)
    gpu, cpu = DeviceInfo(cuda_device=1), DeviceInfo(use_cuda=False)
    assert (gpu.device, gpu.is_cuda, gpu.cuda_count) == (torch.device("cuda:1"), True, 2)
    assert (cpu.device, cpu.is_cuda) == (torch.device("cpu"), False)
    assert (str(gpu), str(cpu)) == ("GPU:1 - Card 1", "CPU")


@pytest.mark.parametrize(("visible", "shown"), [(0, "CPU"), (2, "GPU:1 - Card 1")])
def test_device_info_falls_back_with_a_warning(gpus, visible, shown):
    gpus(visible)
    with pytest.warns(UserWarning, match="(?i)using"):
        assert str(DeviceInfo(cuda_device=5)) == shown


def test_a_negative_index_is_refused():
    with pytest.raises(ArgumentError, match="use_cuda=False"):
        DeviceInfo(cuda_device=-1)


def test_device_configs_follow_their_settings(gpus):
    gpus(2)
    configs = DeviceConfigs()
    assert configs.device == torch.device("cuda:0")
    configs.cuda_device = 1
    assert configs.trainer_kwargs() == {"accelerator": "cuda", "devices": [1]}
    configs.use_cuda = False
    assert str(configs.device_info) == "CPU"


def test_a_trainer_takes_the_settings():
    trainer = lightning.Trainer(**DeviceConfigs(use_cuda=False).trainer_kwargs())
    assert trainer.strategy.root_device == torch.device("cpu")


@pytest.mark.gpu(count=2)
def test_a_model_runs_on_two_real_gpus():
    def run():
        model = make_multi_gpu(torch.nn.Linear(2, 1), [0, 1]).to(DeviceInfo().device)
        return model.device_ids, tuple(model(torch.ones(4, 2)).shape)

    assert in_process(run) == ([0, 1], (4, 1))
