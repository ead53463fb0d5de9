"""Fetches the Python version's archive, once, however many processes ask at the same time."""

from __future__ import annotations

import http.client
import os
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from filelock import FileLock
from tqdm.auto import tqdm

from lightning_qdaq.datamodules.catalog import PublishedSpec
from lightning_qdaq.datamodules.files import archive
from lightning_qdaq.errors import DataError
from lightning_qdaq.system.files import replacing

TIMEOUT = 30.0  # Seconds of silence from a server.
PAUSES = (0.0, 1.0, 3.0)  # Seconds before each round over the mirrors.
_TRANSIENT_STATUS = (408, 425, 429)


class _Interrupted(Exception):
    """A failure that another attempt may not meet."""


def download(root: Path, spec: PublishedSpec, mirrors: Sequence[str], *, verify: bool) -> None:
    """Put the archive into ``root``. It gets its name only when it is whole and checked."""
    target = root / spec.python.archive
    urls = [f"{mirror.rstrip('/')}/{target.name}" for mirror in mirrors]
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{target.name}.lock"):
            if target.is_file():
                return
            with replacing(target, writer="locked") as draft:
                _try_mirrors(urls, draft, spec, verify)
    except OSError as error:
        raise DataError(
            f"It cannot be downloaded to there: {error}. Pass a root that you can write to."
        ) from error


def _try_mirrors(urls: Sequence[str], draft: Path, spec: PublishedSpec, verify: bool) -> None:
    failures: dict[str, Exception] = {}
    for pause in PAUSES:
        pending = [u for u in urls if u not in failures or isinstance(failures[u], _Interrupted)]
        if pending:
            time.sleep(pause)
        for url in pending:
            try:
                with draft.open("wb") as file:
                    file.writelines(_chunks(url))
                    file.flush()
                    os.fsync(file.fileno())
                remedy = "Use another mirror."
                archive.read_archive(draft, spec, verify=verify, title="the file", remedy=remedy)
            except (_Interrupted, DataError) as error:
                failures[url] = error
            else:
                return
    reasons = "".join(f"\n  {url}: {error}" for url, error in failures.items())
    raise DataError(
        f"The download failed:{reasons}\nCheck the connection, pass mirrors=[...], or put "
        f"{spec.python.archive} into {draft.parent} yourself."
    )


def _chunks(url: str) -> Iterator[bytes]:
    """Yield the response's body. Errors of the disk arise in the caller, and so stay apart."""
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT) as response:
            length = response.headers.get("Content-Length", "")
            total = int(length) if length.isdecimal() else None
            received = 0
            with _progress_bar(url, total) as bar:
                while chunk := response.read(2**16):
                    received += len(chunk)
                    if max(received, total or 0) > archive.MAX_BYTES:
                        raise DataError(f"it is larger than {archive.MAX_BYTES / 2**20:g} MiB")
                    bar.update(len(chunk))
                    yield chunk
    except urllib.error.HTTPError as error:
        error.close()
        transient = error.code >= 500 or error.code in _TRANSIENT_STATUS
        raise (_Interrupted if transient else DataError)(str(error)) from error
    except (http.client.InvalidURL, ValueError) as error:
        raise DataError(str(error)) from error
    except (OSError, http.client.HTTPException) as error:
        raise _Interrupted(str(error) or type(error).__name__) from error
    if total is not None and received < total:
        raise _Interrupted(f"the connection closed after {received:,} of {total:,} bytes")


def _progress_bar(url: str, total: int | None) -> tqdm[NoReturn]:
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        desc=url.rpartition("/")[2],
        total=total,
        unit="B",
        unit_scale=True,
        mininterval=0.1 if on_terminal else 2,  # A log keeps every update.
    )
