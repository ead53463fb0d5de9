"""The data module."""

from __future__ import annotations

import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from lightning_qdaq.checks import whole_number
from lightning_qdaq.datamodules import arguments
from lightning_qdaq.datamodules.base import DataModule
from lightning_qdaq.datamodules.catalog import PerChannel
from lightning_qdaq.datamodules.dataset import ImageDataset, ImageFormat, pipeline_for
from lightning_qdaq.datamodules.images import Integers
from lightning_qdaq.datamodules.loader import BatchLoader, gpu_of
from lightning_qdaq.datamodules.passes import Passes
from lightning_qdaq.datamodules.randomness import global_seed, seeding_trial
from lightning_qdaq.datamodules.recipe import Recipe, checked_recipe
from lightning_qdaq.datamodules.sampling import RankBatches, Seed, Shard, sampler_class
from lightning_qdaq.datamodules.selection import SampleSelection, split
from lightning_qdaq.datamodules.source import Source
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.private.loaders import running_trainer
from lightning_qdaq.trial import current_trial

# LightningCLI parses by these annotations, and knows no arrays.
Numbers = list[int] | str | Any
_Self = TypeVar("_Self", bound="CIFARDataModule")

# The arguments that decide which images are trained on, and which are held out.
_SPLIT_ARGUMENTS = ("name", "val_size", "train_size", "split_seed")


class CIFARDataModule(DataModule):
    """CIFAR-10, CIFAR-100 or synthetic images, augmented a whole batch at a time.

    The loaders are ``DataLoader``s of ``[images [N, 3, H, W], int64 labels]``, also with no
    Trainer. Under a Trainer on a GPU the images stay on that GPU and are augmented there.

    >>> data = CIFARDataModule(name="synthetic", batch_size=64)
    >>> images, labels = next(iter(data.train_dataloader()))
    >>> images.shape
    torch.Size([64, 3, 32, 32])

    Args:
        root: A folder that holds, or is, the Python or binary version, an archive of either,
            Parquet files, or ``train/`` and ``test/`` with a folder of images per class.
        name: ``"cifar-10"``, ``"cifar-100"``, or ``"synthetic"``, which needs no files.
        batch_size: Images per batch on each rank.
        val_size: How many training images are held out for validation; 0 for no validation.
        train_size: How many of the others are trained on; by default all.
        recipe: ``"standard"`` (pad, crop, flip), ``"none"``, ``"resnet50"`` (blur, colour jitter,
            flips, 224 pixels), or a ``Recipe`` or a dict of its settings. All normalise, and
            evaluation is never random.
        train_transform: From a PIL image to a tensor, instead of the recipe in training.
        eval_transform: The same for validation, test and prediction.
        seed: For shuffling and augmentation; ``None`` follows the global seed.
        split_seed: Chooses the images for validation and training.
        download: Whether to fetch the data set when ``root`` lacks it.
        mirrors: Base URLs that serve the archive, tried instead of the official host.
        verify: Whether to check the Python version's files against the official MD5s.
        num_workers: Processes that run a custom transform. The recipes need none.
        eval_batch_size: Images per batch in evaluation; by default ``batch_size``.
        drop_last: Whether training skips a last batch that is not full.
        dtype: The images' floating-point type, or its name.
        channels_last: Whether the images have the memory format ``torch.channels_last``.
        train_labels: Other labels for all training images, in the official order, as a list, an
            array, a tensor or a ``.npy`` file. Validation images keep their true labels.
        train_indices: The training images to train on, given likewise. Those that are held out
            for validation are left out.
    """

    # For a module that the first release pickled, as among a checkpoint's hyperparameters.
    dtype = torch.float32
    channels_last = False
    _selection = SampleSelection(None, None)
    _fit_trial: str | None = None
    _loaded_state: dict[str, Any] | None = None

    def __init__(
        self,
        root: str | os.PathLike[str] = "data",
        name: str = "cifar-10",
        *,
        batch_size: int = 128,
        val_size: int = 5000,
        train_size: int | None = None,
        recipe: str | Recipe | dict[str, Any] = "standard",
        train_transform: Callable[..., Any] | None = None,
        eval_transform: Callable[..., Any] | None = None,
        seed: int | None = None,
        split_seed: int = 0,
        download: bool = True,
        mirrors: Sequence[str] | None = None,
        verify: bool = True,
        num_workers: int = 0,
        eval_batch_size: int | None = None,
        drop_last: bool = False,
        dtype: torch.dtype | str = torch.float32,
        channels_last: bool = False,
        train_labels: Numbers | None = None,
        train_indices: Numbers | None = None,
    ) -> None:
        super().__init__()
        self._source = Source.checked(name, root, download=download, mirrors=mirrors, verify=verify)
        self.name = self._source.spec.name
        self.batch_size = whole_number("batch_size", batch_size, least=1)
        self.val_size = whole_number("val_size", val_size, least=0)
        self.train_size = arguments.optional_whole_number("train_size", train_size, least=1)
        self.recipe = checked_recipe(recipe)
        self.train_transform = arguments.transform("train_transform", train_transform)
        self.eval_transform = arguments.transform("eval_transform", eval_transform)
        self.seed = arguments.optional_whole_number("seed", seed, least=0)
        self.split_seed = whole_number("split_seed", split_seed, least=0)
        self.num_workers = whole_number("num_workers", num_workers, least=0)
        self.eval_batch_size = arguments.optional_whole_number(
            "eval_batch_size", eval_batch_size, least=1
        )
        self.drop_last = arguments.flag("drop_last", drop_last)
        self.dtype = arguments.float_type(dtype)
        self.channels_last = arguments.flag("channels_last", channels_last)
        self._selection = SampleSelection.checked(self._source.spec, train_labels, train_indices)
        self._passes = Passes()
        self._fit_seed: int | None = None

    def __repr__(self) -> str:
        names = ("name", "batch_size", "val_size", "train_size", "recipe")
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({str(self.root)!r}, {settings})"

    def __str__(self) -> str:
        # Lightning's own would open every loader, which may download.
        return repr(self)

    @property
    def root(self) -> Path:
        """Where the data set is, or will be downloaded to."""
        return self._source.root

    @property
    def num_classes(self) -> int:
        """10 or 100."""
        return len(self._source.spec.classes)

    @property
    def classes(self) -> list[str]:
        """The class names, by label. Asking for them starts no download."""
        return list(self._source.classes())

    @property
    def mean(self) -> PerChannel:
        """What the recipes subtract from each channel, on a scale from 0 to 1."""
        return self._source.spec.mean

    @property
    def std(self) -> PerChannel:
        """What the recipes then divide each channel by."""
        return self._source.spec.std

    def prepare_data(self) -> None:
        """Download, check and cache the data set, as far as that has not been done."""
        self._source.images()

    def setup(self, stage: str | None = None) -> None:
        """Open the data set. The loaders do so too, so only a Trainer has to call this."""
        self._source.images()
        if stage in ("fit", None):
            self._split()  # Sizes that do not fit are refused before any training.
        if stage == "fit" and self.trainer is not None and self.trainer.state.fn == "fit":
            # Ranks divide one permutation among them, whatever each was seeded with.
            self._fit_seed = self.trainer.strategy.broadcast(global_seed())
            self._fit_trial = seeding_trial()

    def train_dataloader(self) -> BatchLoader:
        """Return shuffled, augmented batches, which differ from one pass to the next."""
        rows, held_out = self._split()
        lost = self._selection.count_among(held_out)
        if lost:
            warnings.warn(
                f"{lost:,} of the images in train_indices are held out for validation, so "
                f"{len(rows):,} are trained on. Pass val_size=0 to train on them too.",
                stacklevel=2,
            )
        return self._loader(rows, train=True)

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        """Return the held-out images; with ``val_size=0`` an empty list, which Lightning skips."""
        return self._loader(self._split()[1], train=False) if self.val_size else []

    def test_dataloader(self) -> BatchLoader:
        """Return the test images in the files' order. Ranks take consecutive parts of them."""
        return self._loader(self._source.images().rows(train=False), train=False)

    def predict_dataloader(self) -> BatchLoader:
        """Return the same batches as ``test_dataloader``."""
        return self.test_dataloader()

    def state_dict(self) -> dict[str, Any]:
        """Return the arguments, and the seed in use, so that even an unseeded run resumes."""
        transforms = [name for name in ("train_transform", "eval_transform") if getattr(self, name)]
        return {
            "seed": self._training_seed(),
            "arguments": self._plain_arguments(),
            "transforms": transforms,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on with a checkpoint's seed, unless ``seed`` was given or a trial has its own."""
        self._loaded_state = state_dict
        # Trials that branch from one shared checkpoint would otherwise all get the same batches.
        if current_trial() is None:
            self._fit_seed = state_dict["seed"]

    @classmethod
    def load_from_checkpoint(cls: type[_Self], *args: Any, **kwargs: Any) -> _Self:
        """Return the module that a checkpoint was trained with: its data set, split and recipe.

        It takes the arguments of Lightning's method. Those of the module itself, such as ``root``,
        replace the checkpoint's. A checkpoint holds no transform, so pass those again.
        """
        loaded: _Self = super().load_from_checkpoint(*args, **kwargs)
        state = loaded._loaded_state or {}
        if "arguments" not in state:
            if loaded.hparams or {"name", "val_size", "split_seed"} <= kwargs.keys():
                return loaded
            raise ArgumentError(
                f"The checkpoint does not say which data set and split its {cls.__name__} had. "
                "Pass name, val_size and split_seed, and any other argument that it was made with."
            )

        if cls.__init__ is not CIFARDataModule.__init__:  # Only the subclass knows its arguments.
            loaded._check_split(state["arguments"], except_for=kwargs)
            return loaded
        for name in state["transforms"]:
            if name not in kwargs:
                raise ArgumentError(
                    f"The checkpoint's data had a {name}, which it cannot hold. Pass {name}=... "
                    "again, or None for the recipe."
                )
        own_names = inspect.signature(CIFARDataModule.__init__).parameters
        given = {name: value for name, value in kwargs.items() if name in own_names}
        module = cls(**(state["arguments"] | given))
        module.load_state_dict(state)
        return module

    def _plain_arguments(self) -> dict[str, Any]:
        """Return the arguments as data that loads with ``weights_only=True``.

        ``mirrors`` is left out, since a URL can hold a password.
        """
        recipe = self.recipe
        labels, indices = self._selection.labels, self._selection.indices
        names = ("batch_size", "eval_batch_size", "drop_last", "seed", "num_workers")
        return {
            **{name: getattr(self, name) for name in (*_SPLIT_ARGUMENTS, *names, "channels_last")},
            "root": str(self.root),
            "download": self._source.download,
            "verify": self._source.verify,
            "recipe": dataclasses.asdict(recipe) if isinstance(recipe, Recipe) else recipe,
            "dtype": str(self.dtype),
            "train_labels": None if labels is None else torch.tensor(labels, dtype=torch.int32),
            "train_indices": None if indices is None else torch.tensor(indices, dtype=torch.int32),
        }

    def _check_split(self, saved: dict[str, Any], except_for: Collection[str]) -> None:
        for name in _SPLIT_ARGUMENTS:
            if name not in except_for and getattr(self, name) != saved[name]:
                raise ArgumentError(
                    f"The checkpoint's data had {name}={saved[name]!r}, but {type(self).__name__} "
                    f"was made with {getattr(self, name)!r}. Pass its arguments again, or call "
                    "save_hyperparameters() in its __init__."
                )

    def _training_seed(self) -> int:
        if self.seed is not None:
            return self.seed
        if self._fit_seed is not None and seeding_trial() in (None, self._fit_trial):
            return self._fit_seed
        return global_seed(shared=self._shard().world_size > 1)

    def _split(self) -> tuple[Integers, Integers]:
        images = self._source.images()
        labels = images.labels[: images.train_count]
        self._selection.check_against(labels, self._source)
        return split(
            labels,
            val_size=self.val_size,
            train_size=self.train_size,
            seed=self.split_seed,
            among=self._selection.indices,
        )

    def _shard(self) -> Shard:
        trainer = running_trainer()
        if trainer is not None:
            return Shard.of_trainer(trainer)
        # A rank that has just used a Trainer on its own, as for a final test, is on its own still.
        if self.trainer is not None and self.trainer.world_size == 1:
            return Shard()
        return Shard.of_process_group()

    def _loader(self, rows: Integers, *, train: bool) -> BatchLoader:
        dataset = ImageDataset(
            self._source,
            rows,
            pipeline_for(checked_recipe(self.recipe), train=train),
            self.train_transform if train else self.eval_transform,
            image_format=ImageFormat(self.dtype, self.channels_last),
            labels=self._selection.labels if train else None,
        )
        trainer, shard = running_trainer(), self._shard()
        kind = sampler_class(
            shuffled=train and not getattr(trainer, "overfit_batches", 0),
            divided=trainer is not None and shard.world_size > 1,
        )
        if train:
            seed = Seed(self._training_seed(), chosen=self.seed is not None)
            sampler = kind(len(rows), seed, self._passes, shard)
            batches = RankBatches(sampler, self.batch_size, self.drop_last)
        else:
            sampler = kind(len(rows), Seed(0, chosen=True), Passes(), shard)
            batches = RankBatches(sampler, self.eval_batch_size or self.batch_size, False)
        return BatchLoader(
            dataset,
            own_sampler=sampler,
            batch_sampler=batches,
            default_device=gpu_of(self.trainer),
            num_workers=self.num_workers,
        )
