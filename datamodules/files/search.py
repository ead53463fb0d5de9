"""Finds the copy of a data set under ``root``, which may hold other data as well."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from lightning_qdaq.datamodules.catalog import (
    OFFICIAL_TEST,
    OFFICIAL_TRAIN,
    PublishedSpec,
    match,
    mentioned_in,
)
from lightning_qdaq.datamodules.files import archive, folders, forms, parquet
from lightning_qdaq.datamodules.files.forms import Form
from lightning_qdaq.errors import DataError

_HUGGING_FACE_FOLDER = "plain_text"


class DataSearch:
    """Looks for official names first, then for other copies, and last one folder further down.

    Among official names the first counts, since an archive often lies beside what it unpacked to.
    Among the others there must be only one.

    Attributes:
        has_guessed: Whether what was found lies in a folder whose name says nothing of it.
    """

    def __init__(self, root: Path, spec: PublishedSpec, *, verify: bool) -> None:
        self._root, self._spec, self._verify = root, spec, verify
        self._passed_over: list[str] = []
        self.has_guessed = False

    def find(self) -> Form | None:
        root = self._root
        if root.is_file() and root.suffix.lower() == parquet.SUFFIX:
            return self._only(list(self._parquet(root.parent, _entries(root.parent), sure=True)))
        if root.is_file():
            return forms.archived(root, self._spec, self._verify)
        homes = self._homes()
        form = self._official(homes, sure=True) or self._image_folders_as_named(homes)
        if form:
            return form
        form = self._only([form for home in homes for form in self._others(home)])
        if form:
            return form
        below = [entry for home in homes for entry in _entries(home) if entry not in homes]
        form = self._only([form for folder in below for form in self._one_down(folder)])
        if form is not None:
            self.has_guessed = mentioned_in(form.location.relative_to(root).parts[0]) != self._spec
        return form

    def pass_over(self, reason: str) -> None:
        self._passed_over.append(reason)

    def explain_absence(self) -> str:
        """Say why ``find`` found nothing."""
        root, spec = self._root, self._spec
        if not root.exists():
            return f"{root} does not exist."
        for folder, layout in forms.unpacked_places(self._homes(), spec):
            missing = forms.missing(folder, layout)
            if len(missing) < len(layout.batches):
                return f"{folder} lacks {', '.join(missing)}."
        return (
            f"{root} holds no {spec.name}: neither {spec.python.folder}/ nor "
            f"{spec.binary.folder}/, an archive of them, Parquet files, or both train/ and test/."
        ) + "".join(f" {reason}" for reason in self._passed_over)

    def _homes(self) -> list[Path]:
        """Return ``root``, and its folders that are named after the data set."""
        children = sorted(self._root.iterdir()) if self._root.is_dir() else []
        homes = [self._root, *(c for c in children if self._is_named(c) and c.is_dir())]
        # Hugging Face's cache keeps the files in datasets--OWNER--NAME/snapshots/COMMIT.
        places = []
        for home in homes:
            places.append(home)
            if "--" in home.name:
                places += _entries(home / "snapshots")
        return places

    def _is_named(self, folder: Path) -> bool:
        repository = folder.parents[1] if folder.parent.name == "snapshots" else folder
        return match(repository.name.rpartition("--")[2]) == self._spec

    def _only(self, candidates: Sequence[Form]) -> Form | None:
        if len(candidates) > 1:
            listed = "".join(f"\n  {form.title}" for form in candidates)
            raise DataError(
                f"{self._root} holds several copies of {self._spec.name}:{listed}\n"
                "Pass the one that you mean as root, or move the others away."
            )
        return candidates[0] if candidates else None

    def _official(self, homes: Sequence[Path], *, sure: bool) -> Form | None:
        spec = self._spec
        for folder, layout in forms.unpacked_places(homes, spec):
            if not forms.missing(folder, layout):
                form = forms.unpacked(folder, spec, layout, self._verify)
                names = {Path(file).name for file in form.files}
                if sure or mentioned_in(folder.name) == spec or layout.is_told_by(names):
                    return form
        for home, layout in itertools.product(homes, (spec.python, spec.binary)):
            if (home / layout.archive).is_file():
                return forms.archived(home / layout.archive, spec, self._verify)
        return None

    def _image_folders_as_named(self, homes: Sequence[Path]) -> Form | None:
        for home in homes:
            if (home / "train").is_dir() and (home / "test").is_dir():
                if any((home / "train").glob(f"*{parquet.SUFFIX}")):
                    continue
                return forms.image_folders(home / "train", home / "test", self._spec)
        return None

    def _one_down(self, folder: Path) -> list[Form]:
        with suppress(PermissionError):  # Such as lost+found, or another user's data.
            if folder.is_dir():
                official = self._official([folder], sure=False)
                return [official] if official else list(self._others(folder))
        return []

    def _others(self, folder: Path) -> Iterator[Form]:
        entries = _entries(folder)
        yield from self._archives(entries)
        sure = self._is_named(folder) or (folder != self._root and self._is_named(folder.parent))
        for form in itertools.chain(
            self._parquet(folder, entries, sure=sure),
            self._image_folders(folder, entries, sure=sure),
        ):
            if not sure and folder != self._root and folder.name != _HUGGING_FACE_FOLDER:
                warnings.warn(
                    f"{folder} is taken for {self._spec.name}, and has no checksums to prove it. "
                    "If that is right, pass it as root.",
                    stacklevel=2,
                )
            yield form

    def _archives(self, entries: Sequence[Path]) -> Iterator[Form]:
        for path in entries:
            if path.name.lower().endswith(archive.SUFFIXES) and path.is_file():
                if archive.seems_to_hold(path, self._spec):
                    yield forms.archived(path, self._spec, self._verify)
                elif mentioned_in(path.name) == self._spec:
                    self.pass_over(
                        f"{path} is damaged or holds neither version; pass it as root to learn "
                        "more, or unpack it."
                    )

    def _parquet(self, folder: Path, entries: Sequence[Path], *, sure: bool) -> Iterator[Form]:
        train, test = (parquet.split_files(entries, name, self._spec) for name in ("train", "test"))
        if bool(train) != bool(test):
            lacking = "test" if train else "train"
            self.pass_over(f"{(train or test)[0]} has no {lacking} file beside it.")
        elif train and not sure and parquet.holds_other_data(train[0], self._spec):
            self.pass_over(f"{train[0]} has other columns or classes.")
        elif train:
            yield forms.parquet_files(folder, train, test, self._spec)

    def _image_folders(
        self, folder: Path, entries: Sequence[Path], *, sure: bool
    ) -> Iterator[Form]:
        spec = self._spec
        # A folder beside ours may be another data set of ten classes, or even of the same ones.
        is_guess = not sure and folder != self._root
        for train, test in folders.split_pairs(entries):
            names = folders.class_names(train)
            if not names:
                continue
            is_ours = names == set(spec.classes) if is_guess else len(names) == len(spec.classes)
            if not sure and not is_ours:
                self.pass_over(f"The {len(names)} classes in {train} are other ones.")
                continue
            form = forms.image_folders(train, test, spec)
            if is_guess and len(form.files) > OFFICIAL_TRAIN + OFFICIAL_TEST:
                self.pass_over(f"{folder} has more images than {spec.name}.")
            else:
                yield form


def _entries(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in folders.visible(folder)] if folder.is_dir() else []
