"""``qdaq demo``: a race of learning rates, which runs until it has a verdict."""

from __future__ import annotations

import functools
from pathlib import Path

from lightning_qdaq.cli.launching import check_options, sweep_and_show
from lightning_qdaq.cli.placement import placement
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.text import counted, printable

LEARNING_RATES = [0.0001, 0.001, 0.01, 0.1, 1.0]
EPOCHS = 5
# The images to train and to validate on. They are few enough that on two cores the race takes about
# a minute on synthetic data, and a few on CIFAR-10.
SIZES = {"synthetic": (2560, 500), "cifar-10": (12_000, 2500)}
# Free slots start later seeds before the race can drop anything, so a slot for each of a
# workstation's cores would save no trial, and there would be no race to see.
CPU_SLOTS = 2


def execute(
    data: Path | None, download: bool, out: Path | None, devices: str | None, epochs: int | None
) -> int:
    if data is None and download:
        raise ArgumentError("--download needs --data DIR, the folder to put CIFAR-10 in.")
    if data is not None and not download and not data.exists():
        raise ArgumentError(
            f"--data {data} does not exist. Give the folder that holds CIFAR-10, add --download "
            "to fetch it, or leave --data out to train on synthetic images."
        )
    name, epochs = "synthetic" if data is None else "cifar-10", epochs or EPOCHS
    train_size, val_size = SIZES[name]
    options = {
        # As parameters, these keep a run with other data or epochs apart in the same folder.
        "grid": {"lr": LEARNING_RATES, "data": name, "images": train_size, "epochs": epochs},
        "seeds": "auto",
        "monitor": "val_acc",
        "mode": "max",
        **placement(out, devices),
    }
    slots = check_options(options).backend.slots
    source = (
        "synthetic images (--data DIR uses CIFAR-10)"
        if data is None
        else f"images of CIFAR-10 in {data}"
    )
    print(printable(f"Training for {counted(epochs, 'epoch')} on {train_size:,} {source}."))
    print(
        f"{len(LEARNING_RATES)} learning rates race, with as many seeds as it takes to know the "
        "winner. One that is clearly behind gets no more.",
        flush=True,
    )
    if devices is None and slots[0].entry == "cpu" and len(slots) > CPU_SLOTS:
        options |= {"devices": ["cpu"] * CPU_SLOTS, "threads": 1}
        print(
            f"No GPU is visible. The demo uses {CPU_SLOTS} cores, so that the race has trials to "
            "save; --devices cpu uses all.",
            flush=True,
        )

    from lightning_qdaq.cli import demo_training  # Only now, as it takes seconds.

    fn = functools.partial(demo_training.train, train_size=train_size, val_size=val_size)
    if data is not None:
        demo_training.prepare(data, download)
        fn = functools.partial(fn, root=data.absolute())
    return sweep_and_show(fn, options, Path.cwd())
