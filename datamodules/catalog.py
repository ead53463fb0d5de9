"""The facts about each data set: its names, classes, statistics and official files."""

from __future__ import annotations

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass

from lightning_qdaq.errors import ArgumentError

SIDE = 32
SHAPE = (3, SIDE, SIDE)
IMAGE_BYTES = 3 * SIDE * SIDE
OFFICIAL_TRAIN, OFFICIAL_TEST = 50_000, 10_000
OFFICIAL_HOST = "https://www.cs.toronto.edu/~kriz/"

PerChannel = tuple[float, float, float]


@dataclass(frozen=True)
class Layout:
    """The files of the Python or the binary version of a data set."""

    folder: str
    archive: str
    train: tuple[str, ...]
    test: str
    meta: str

    @property
    def batches(self) -> tuple[str, ...]:
        return (*self.train, self.test)

    def is_told_by(self, names: Set[str]) -> bool:
        """Whether files of these names must be ours. Anyone may call theirs train and test."""
        return self.meta in names or (len(self.train) > 1 and not names.isdisjoint(self.train))


@dataclass(frozen=True)
class PythonLayout(Layout):
    labels_key: str
    names_key: str
    md5: Mapping[str, str]


@dataclass(frozen=True)
class BinaryLayout(Layout):
    label_bytes: int


@dataclass(frozen=True)
class Spec:
    name: str
    classes: tuple[str, ...]
    mean: PerChannel
    std: PerChannel


@dataclass(frozen=True)
class PublishedSpec(Spec):
    python: PythonLayout
    binary: BinaryLayout
    label_md5s: tuple[str, ...] = ()  # Of each official training batch's labels, a byte each.


_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR100_CLASSES = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly
camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup
dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower
leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid
otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray
road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle
wardrobe whale willow_tree wolf woman worm
"""

CIFAR10 = PublishedSpec(
    name="cifar-10",
    classes=tuple(_CIFAR10_CLASSES.split()),
    mean=(0.4914, 0.4822, 0.4465),
    std=(0.2470, 0.2435, 0.2616),
    python=PythonLayout(
        folder="cifar-10-batches-py",
        archive="cifar-10-python.tar.gz",
        train=tuple(f"data_batch_{number}" for number in range(1, 6)),
        test="test_batch",
        meta="batches.meta",
        labels_key="labels",
        names_key="label_names",
        md5={
            "data_batch_1": "c99cafc152244af753f735de768cd75f",
            "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
            "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
            "data_batch_4": "634d18415352ddfa80567beed471001a",
            "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
            "test_batch": "40351d587109b95175f43aff81a1287e",
            "batches.meta": "5ff9c542aee3614f3951f8cda6e48888",
        },
    ),
    binary=BinaryLayout(
        folder="cifar-10-batches-bin",
        archive="cifar-10-binary.tar.gz",
        train=tuple(f"data_batch_{number}.bin" for number in range(1, 6)),
        test="test_batch.bin",
        meta="batches.meta.txt",
        label_bytes=1,
    ),
    label_md5s=(
        "30f55b79f7954f592721267e37ffcbcf",
        "bdca50851f742064551c3fa947e975d6",
        "23228d18cd9f4c032bb8cfa72996e3ef",
        "61be7314d261d42101f429408af67a28",
        "8ca6bc10f4bd0e81fba552f724423842",
    ),
)

CIFAR100 = PublishedSpec(
    name="cifar-100",
    classes=tuple(_CIFAR100_CLASSES.split()),
    mean=(0.5071, 0.4865, 0.4409),
    std=(0.2673, 0.2564, 0.2762),
    python=PythonLayout(
        folder="cifar-100-python",
        archive="cifar-100-python.tar.gz",
        train=("train",),
        test="test",
        meta="meta",
        labels_key="fine_labels",
        names_key="fine_label_names",
        md5={
            "train": "16019d7e3df5f24257cddd939b257f8d",
            "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
            "meta": "7973b15100ade9c7d40fb424638fde48",
        },
    ),
    binary=BinaryLayout(
        folder="cifar-100-binary",
        archive="cifar-100-binary.tar.gz",
        train=("train.bin",),
        test="test.bin",
        meta="fine_label_names.txt",
        label_bytes=2,
    ),
)

SYNTHETIC = Spec(
    name="synthetic",
    classes=(
        "red disc",
        "orange rows",
        "lime ring",
        "green columns",
        "mint cross",
        "cyan disc",
        "azure rows",
        "blue ring",
        "violet columns",
        "pink cross",
    ),
    mean=(0.29, 0.29, 0.29),
    std=(0.12, 0.12, 0.12),
)

_SPECS = {"cifar10": CIFAR10, "cifar100": CIFAR100, "synthetic": SYNTHETIC}


def match(name: str) -> Spec | None:
    """Return the data set that ``name`` spells, whatever its case and separators."""
    return _SPECS.get(re.sub(r"[\W_]", "", name).lower())


def mentioned_in(name: str) -> Spec | None:
    """Return the data set whose name is part of ``name``."""
    found = re.search(r"cifar[\W_]?(100?)(?!\d)", name.lower())
    return _SPECS[f"cifar{found[1]}"] if found else None


def named_by(folder: str) -> Spec | None:
    """Return the data set whose name, or whose official folder's name, is ``folder``."""
    for spec in (CIFAR10, CIFAR100):
        if folder in (spec.python.folder, spec.binary.folder):
            return spec
    return match(folder)


def lookup(name: object) -> Spec:
    spec = match(name) if isinstance(name, str) else None
    if spec is not None:
        return spec
    raise ArgumentError(
        f'There is no data set named {name!r}: pass "cifar-10", "cifar-100" or "synthetic".'
    )


def dataset_num_classes(name: str) -> int:
    """Return the number of classes of a data set.

    >>> dataset_num_classes("CIFAR100")
    100
    """
    return len(lookup(name).classes)


def dataset_mean_std(name: str) -> tuple[PerChannel, PerChannel]:
    """Return the mean and standard deviation of the training images, per channel, from 0 to 1.

    >>> dataset_mean_std("cifar-10")
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616))
    """
    spec = lookup(name)
    return spec.mean, spec.std
