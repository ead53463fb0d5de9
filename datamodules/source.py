"""Which data set to open and where: from the user's arguments to its images."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_qdaq.datamodules import arguments
from lightning_qdaq.datamodules.catalog import (
    CIFAR10,
    OFFICIAL_HOST,
    PublishedSpec,
    Spec,
    lookup,
    named_by,
)
from lightning_qdaq.datamodules.files import archive, parquet
from lightning_qdaq.datamodules.files.cache import open_cached
from lightning_qdaq.datamodules.files.download import download
from lightning_qdaq.datamodules.files.search import DataSearch
from lightning_qdaq.datamodules.images import Images
from lightning_qdaq.datamodules.synthetic import synthetic_images
from lightning_qdaq.errors import DataError


@dataclass(eq=False)
class Source:
    """Opens a data set on first use. It pickles without the images, and opens them again."""

    spec: Spec
    root: Path
    download: bool
    mirrors: tuple[str, ...]
    verify: bool
    _images: Images | None = field(default=None, init=False, repr=False)

    @classmethod
    def checked(
        cls,
        name: str,
        root: str | os.PathLike[str],
        *,
        download: bool,
        mirrors: Sequence[str] | str | None,
        verify: bool,
    ) -> Source:
        return cls(
            lookup(name),
            arguments.folder(root),
            arguments.flag("download", download),
            (OFFICIAL_HOST,) if mirrors is None else arguments.base_urls(mirrors),
            arguments.flag("verify", verify),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_images": None}

    def images(self) -> Images:
        if self._images is None:
            self._images = self._open()
        return self._images

    def classes(self) -> tuple[str, ...]:
        """Return the class names in the files, or the official ones if there are no files yet."""
        if self._images is None and isinstance(self.spec, PublishedSpec):
            self._images = self._open_local(self._search(self.spec))
            if self._images is None:
                return self.spec.classes
        return self.images().classes

    def _open(self) -> Images:
        spec = self.spec
        if not isinstance(spec, PublishedSpec):
            return synthetic_images()
        search = self._search(spec)
        images = self._open_local(search)
        if images:
            return images
        absence = search.explain_absence()
        if self.root.name.lower().endswith((*archive.SUFFIXES, parquet.SUFFIX)):
            raise DataError(f"{absence} Pass an existing archive, or a folder to download to.")
        # CIFARDataModule("cifar-100") sets root, and would quietly train on the default data set.
        meant = named_by(self.root.name)
        if spec is CIFAR10 and meant is not None and meant is not spec:
            raise DataError(
                f'{absence} For {meant.name} pass name="{meant.name}"; for {spec.name}, pass a '
                "root that is not named after another data set."
            )
        if self.download:
            try:
                download(self.root, spec, self.mirrors, verify=self.verify)
            except DataError as error:
                raise DataError(f"{absence} {error}") from error
        images = self._open_local(self._search(spec))
        if images:
            return images
        raise DataError(f"{absence} Pass the folder that holds {spec.name}, or download=True.")

    def _search(self, spec: PublishedSpec) -> DataSearch:
        return DataSearch(self.root, spec, verify=self.verify)

    def _open_local(self, search: DataSearch) -> Images | None:
        spec = self.spec
        try:
            form = search.find()
            return open_cached(form, spec.name, verify=self.verify) if form else None
        except DataError as error:
            # It may be a changed copy that the user keeps on purpose, and never meant.
            if not (search.has_guessed and self.download):
                raise
            warnings.warn(f"A copy of {spec.name} is passed over: {error}", stacklevel=2)
            search.pass_over(str(error))
            return None
        except OSError as error:
            raise DataError(
                f"{spec.name} cannot be read from {self.root}: {error}. "
                "Check that the file exists and that you may read it."
            ) from error
