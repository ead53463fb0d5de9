"""Checks of arguments, made at construction so that a mistake does not wait for the first batch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from lightning_qdaq.checks import whole_number
from lightning_qdaq.errors import ArgumentError

T = TypeVar("T")


def optional_whole_number(name: str, value: object, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least)


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise ArgumentError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def transform(name: str, value: T) -> T:
    if value is not None and (not callable(value) or isinstance(value, type)):
        raise ArgumentError(
            f"{name} must be a callable from a PIL image to a tensor, such as ToTensor() or "
            f"Compose([...]), not {value!r}."
        )
    return value


def folder(root: object) -> Path:
    """Return an absolute path, which a later change of the working directory does not move."""
    if not isinstance(root, str | os.PathLike) or "\0" in str(root):
        raise ArgumentError(f"root must be a path, not {root!r}.")
    return Path(os.path.expanduser(root)).absolute()


def base_urls(mirrors: object) -> tuple[str, ...]:
    urls = [mirrors] if isinstance(mirrors, str) else mirrors
    if not (isinstance(urls, Sequence) and urls and all(map(_is_url, urls))):
        raise ArgumentError(
            "mirrors must be None or a list of URLs that start with https://, http:// or file://, "
            f"not {mirrors!r}."
        )
    return tuple(urls)


def _is_url(url: object) -> bool:
    return isinstance(url, str) and url.lower().startswith(("https://", "http://", "file://"))
