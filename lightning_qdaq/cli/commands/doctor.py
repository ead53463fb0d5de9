"""``qdaq doctor``."""

from __future__ import annotations

import json
import platform
import shutil
import tempfile
import textwrap
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from lightning_qdaq import __version__
from lightning_qdaq.doctor.examination import examine
from lightning_qdaq.doctor.findings import NAMES, Finding
from lightning_qdaq.errors import FolderError
from lightning_qdaq.text import printable


def execute(as_json: bool) -> int:
    versions, findings = _versions(), []
    try:
        folder = Path(tempfile.mkdtemp(prefix="qdaq-doctor-"))
    except OSError as error:
        raise FolderError(f"Cannot make a temporary folder: {error}. Set TMPDIR.") from error
    if not as_json:
        print(", ".join(f"{name} {number}" for name, number in versions.items()), flush=True)
    try:
        for finding in examine(folder):
            findings.append(finding)
            if not as_json:
                print(_lines(finding), flush=True)
    finally:
        if not any(str(folder) in finding.detail for finding in findings):  # No log is named.
            shutil.rmtree(folder, ignore_errors=True)
    counts = Counter(finding.status for finding in findings)
    if as_json:
        print(json.dumps({"versions": versions, "checks": list(map(asdict, findings))}, indent=2))
    else:
        print(", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "skipped")) + ".")
    return 1 if counts["failed"] else 0


def _versions() -> dict[str, str]:
    versions = {"lightning-qdaq": __version__, "python": platform.python_version()}
    for name in ("torch", "lightning"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _lines(finding: Finding) -> str:
    status = "FAILED" if finding.status == "failed" else finding.status
    head = f"{status:<8} {finding.name:<{max(map(len, NAMES))}}  "
    return textwrap.fill(
        printable(finding.detail),
        max(shutil.get_terminal_size((100, 24)).columns, 60),
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )
