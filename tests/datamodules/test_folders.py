import shutil

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets

from lightning_qdaq import DataError, load_dataset
from tests.datamodules.files import opened


def test_stray_files_and_folders_are_passed_over(sample, tmp_path):
    train = sample.folders(tmp_path) / "train"
    for stray in ["README.md", "cat/Thumbs.db", "cat/._0030.png", "notes/todo.txt", "grid.png"]:
        (train / stray).parent.mkdir(exist_ok=True)
        (train / stray).write_text("stray")
    shutil.copytree(train / "cat", train / "dog" / ".ipynb_checkpoints")
    shutil.copytree(train / "cat", train / "__MACOSX")
    sample.assert_read_from(tmp_path)


@pytest.mark.parametrize("extension", [".PNG", ".jpg", ".JPEG", ".bmp"])
def test_images_are_those_of_torchvisions_image_folder(extension, sample, tmp_path):
    sample.folders(tmp_path, extension)
    Image.new("L", (32, 32), 7).save(tmp_path / "train" / "cat" / "gris é.png")
    (tmp_path / "train" / "cat" / "more").mkdir()
    Image.new("RGBA", (32, 32), (1, 2, 3, 4)).save(tmp_path / "train" / "cat" / "more" / "a.png")
    ours = load_dataset("cifar-10", True, tmp_path, np.array, download=False)
    theirs = datasets.ImageFolder(tmp_path / "train", np.array)
    assert ours.targets == theirs.targets
    assert np.array_equal([image for image, _ in ours], [image for image, _ in theirs])


def test_numbered_folders_are_ordered_by_number(sample, tmp_path):
    sample.folders(tmp_path)
    for split in ("train", "test"):
        for number, name in enumerate(sample.spec.classes, 1):
            (tmp_path / split / name).rename(tmp_path / split / str(number))
    data = opened(tmp_path)
    assert data.classes == [str(number) for number in range(1, 11)]
    assert np.array_equal(data.test_dataloader().dataset.pixels(np.arange(20)), sample.test[0])


def test_numbered_files_are_ordered_by_number(sample, tmp_path):
    for path in list(sample.folders(tmp_path).rglob("*.png")):
        path.rename(path.with_stem(f"image{int(path.stem) + 5}"))
    sample.assert_read_from(tmp_path)


def test_a_class_without_test_images_shifts_no_label(sample, tmp_path):
    shutil.rmtree(sample.folders(tmp_path) / "test" / "airplane")
    assert opened(tmp_path).test_dataloader().dataset.targets == sample.test[1][2:].tolist()


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "is no readable image"),
        (lambda path: path.write_bytes(b""), "is no readable image"),
        (lambda path: Image.new("RGB", (64, 32)).save(path), "has 64×32 pixels"),
        (lambda path: Image.new("I;16", (32, 32)).save(path), "has more than 8 bits"),
    ],
)
def test_a_bad_image_is_named(damage, problem, sample, tmp_path):
    damage(sample.folders(tmp_path) / "train" / "cat" / "0031.png")
    with pytest.raises(DataError, match=rf"0031\.png {problem}"):
        opened(tmp_path)


def test_classes_that_do_not_fit_are_named(sample, tmp_path):
    sample.folders(tmp_path)
    with pytest.raises(DataError, match=r"10 class folders .* cifar-100 has 100"):
        opened(tmp_path, "cifar-100")
    (tmp_path / "test" / "cat").rename(tmp_path / "test" / "cats")
    with pytest.raises(DataError, match="cats is no class of"):
        opened(tmp_path)
    shutil.rmtree(tmp_path / "test")
    (tmp_path / "test").mkdir()
    with pytest.raises(DataError, match="test holds no images"):
        opened(tmp_path)
