import pytest
from torchvision import datasets

from lightning_qdaq import ArgumentError, dataset_mean_std, dataset_num_classes
from lightning_qdaq.datamodules.catalog import CIFAR10, CIFAR100, OFFICIAL_HOST


@pytest.mark.parametrize("spelling", ["cifar-{}", "cifar{}", "CIFAR{}", "Cifar_{}", " CIFAR {}"])
@pytest.mark.parametrize("classes", [10, 100])
def test_every_usual_spelling_is_understood(spelling, classes):
    assert dataset_num_classes(spelling.format(classes)) == classes


def test_the_statistics_are_the_published_ones():
    assert dataset_mean_std("cifar10") == ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
    assert dataset_mean_std("cifar100") == ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))


@pytest.mark.parametrize("name", ["mnist", "cifar", "", None, 10])
def test_an_unknown_name_gets_the_known_ones(name):
    with pytest.raises(ArgumentError, match='"cifar-10", "cifar-100" or "synthetic"'):
        dataset_num_classes(name)


@pytest.mark.parametrize(
    ("spec", "peer"), [(CIFAR10, datasets.CIFAR10), (CIFAR100, datasets.CIFAR100)]
)
def test_the_official_files_are_those_that_torchvision_knows(spec, peer):
    meta = {peer.meta["filename"]: peer.meta["md5"]}
    assert spec.python.md5 == dict(peer.train_list + peer.test_list) | meta
    assert spec.python.folder == peer.base_folder
    assert spec.python.archive == peer.filename
    assert OFFICIAL_HOST.startswith("https://")
    assert list(spec.classes) == sorted(spec.classes)  # Folders of images rely on it.
