"""What it costs to read a ``Command``'s metrics."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.measure import Figure, interleaved
from lightning_qdaq.command.metrics.metrics_file import parse_metrics
from lightning_qdaq.command.metrics.scraping import Scraper

VALUES = 100_000
ROUNDS = 3
PATTERN = re.compile(r"val_acc: ([\d.]+)")


def run() -> list[Figure]:
    losses = [1 / (step + 1) for step in range(VALUES)]
    files = {
        "rows": [{"loss": loss} for loss in losses],
        "list": {"loss": losses},
        "short list": {"loss": losses[: VALUES // 10]},
    }
    work: dict[str, Callable[[], object]] = {
        name: partial(parse_metrics, Path("a.json"), json.dumps(content).encode(), "loss", print)
        for name, content in files.items()
    }
    log = "".join(
        f"step {step}: loss {loss:.4f}, lr 1e-03\n" if step % 100 else f"val_acc: {loss}\n"
        for step, loss in enumerate(losses)
    )
    work["scrape"] = lambda: Scraper({"acc": PATTERN}).feed(log.encode(), is_last=True)
    work["print"] = lambda: [f"step {n}: loss {x:.4f}, lr {1e-3:.0e}" for n, x in enumerate(losses)]
    took = interleaved({name: partial(_seconds, each) for name, each in work.items()}, ROUNDS)
    reading = f"Read a list of {VALUES:,} values"
    return [
        Figure(reading, "s", took["list"], "as many rows", took["rows"], at_most=1.5),
        Figure(reading, "s", took["list"], "a tenth of them", took["short list"], at_most=15),
        Figure(f"Scrape {VALUES:,} lines", "s", took["scrape"], "formatting them", took["print"]),
    ]


def _seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started
