import pytest
import torch
from torch.utils.data import DataLoader, Subset

from lightning_qdaq import ArgumentError, load_dataset
from tests.datamodules.files import same


def test_training_samples_follow_the_resnet50_recipe_and_pytorchs_seed():
    dataset = load_dataset("synthetic")
    torch.manual_seed(0)
    (image, label), (again, _) = dataset[3], dataset[3]
    assert (len(dataset), image.shape, image.dtype) == (50_000, (3, 224, 224), torch.float32)
    assert type(label) is int
    assert not torch.equal(image, again)
    torch.manual_seed(0)
    assert torch.equal(dataset[3][0], image)


def test_test_samples_draw_no_random_numbers():
    dataset, state = load_dataset("synthetic", train=False), torch.get_rng_state()
    assert torch.equal(dataset[-1][0], dataset[torch.tensor(9999)][0])
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(IndexError):
        dataset[10_000]


def test_a_transform_gets_an_rgb_image():
    dataset = load_dataset("synthetic", transform=lambda image: (image.mode, image.size))
    assert dataset[0][0] == ("RGB", (32, 32))


def test_a_data_loader_batches_it():
    dataset = load_dataset("synthetic", train=False)
    images, labels = next(iter(DataLoader(Subset(dataset, [7, 2]), batch_size=2)))
    torch.testing.assert_close(images, torch.stack([dataset[7][0], dataset[2][0]]))
    assert labels.tolist() == [dataset.targets[7], dataset.targets[2]]


def test_workers_augment_differently():
    first, second = DataLoader(Subset(load_dataset("synthetic"), [0, 0]), num_workers=2)
    assert not same([first], [second])


def test_a_path_in_the_place_of_train_is_refused():
    with pytest.raises(ArgumentError, match="train must be True or False, not 'data'"):
        load_dataset("synthetic", "data")
