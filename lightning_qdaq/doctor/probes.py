"""The trials of the checks. Each returns a ``detail``, or a ``problem``, or raises."""

from __future__ import annotations

import hashlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_qdaq.callbacks.timer import Timer
from lightning_qdaq.devices import driver
from lightning_qdaq.metrics import MeanAccumulator
from lightning_qdaq.private.compatibility import SUPPORTED, Feature, moved_parts
from lightning_qdaq.runtime.mask import held_gpus
from lightning_qdaq.trial import Trial

Answer = dict[str, object]

# With rich installed, Lightning prints the model's summary to standard output.
_SILENT: dict[str, Any] = {"logger": False, "enable_model_summary": False}
_STEPS, _EPOCHS, _FATAL_EPOCH = 4, 4, 2
_WORK_SECONDS = 0.05
_CLOCK_MARGIN = 0.7  # A GPU's speed varies with its load and temperature.
_HELD_BYTES, _HELD_SECONDS = 2**29, 2.0


def pinning(trial: Trial) -> Answer:
    if torch.version.cuda is None:
        return {"problem": f"PyTorch {torch.__version__} was built without CUDA."}
    try:  # Not raised, or the sweep would try another GPU.
        total = torch.ones(4, device=trial.device).sum().item()
    except RuntimeError as error:
        return {"problem": f"{str(error).strip().splitlines()[0].rstrip('.')}."}
    (held,), seen = held_gpus(), _uuids()
    is_by_place = "/" in held  # The older name of a MIG instance holds no UUID of its own.
    if len(seen) != 1 or not (is_by_place or held.endswith(seen[0])):
        return {"problem": f"The trial locked {held}, but CUDA showed it {', '.join(seen)}."}
    return {"detail": held} if total == 4 else {"problem": f"Four ones add up to {total}."}


def timer(trial: Trial) -> Answer:
    work = _work(trial.device)
    expected = _STEPS * min(_seconds(trial.device, work) for _ in range(3))
    watch = Timer(print_summary=False, log_fn=lambda *_: None)
    trainer = trial.trainer(max_epochs=1, callbacks=[watch], **_SILENT)

    def blocks() -> None:
        for _ in range(_STEPS):
            with watch("work"):
                work()

    most = {
        "forward": _seconds(trial.device, lambda: trainer.fit(_Net(lambda epoch: work()))),
        "block": _seconds(trial.device, blocks),
    }
    timed = {"forward": watch.phases()["forward"], "block": watch.transcript()[0]["total"]}
    text = (
        f"{expected:.2f} s of work by a synchronised clock were timed as {timed['forward']:.2f} s "
        f"in a fit and {timed['block']:.2f} s in blocks."
    )
    agree = all(_CLOCK_MARGIN * expected <= timed[key] <= 1.01 * most[key] for key in most)
    return {"detail" if agree else "problem": text}


def metric(trial: Trial) -> Answer:
    values, weights = torch.rand(100).bfloat16(), torch.rand(100)
    expected = ((values.double() * weights).sum() / weights.double().sum()).item()
    mean = MeanAccumulator().to(trial.device)
    pairs = list(zip(values.to(trial.device), weights.to(trial.device), strict=True))
    with _refusing_to_wait(trial.device):
        for value, weight in pairs:
            mean.update(value, weight)
    got = mean.compute().item()
    if not math.isclose(got, expected, rel_tol=1e-9):
        return {"problem": f"A weighted mean is {got!r} instead of {expected!r}."}
    return {"detail": "A weighted mean of 100 values is right to nine digits."}


def loader(trial: Trial) -> Answer:
    from lightning_qdaq.datamodules.cifar import CIFARDataModule  # It alone needs torchvision.

    ours, reference = (
        CIFARDataModule(
            name="synthetic", train_size=200, val_size=10, batch_size=50, seed=0
        ).train_dataloader()
        for _ in range(2)
    )
    # "cpu:0" is not "cpu", and so takes the route for devices.
    stream = iter(ours.to(torch.device(trial.device.type, trial.device.index or 0)))
    batches = [next(stream)]
    with _refusing_to_wait(trial.device):
        batches += stream
    for (images, labels), (plain_images, plain_labels) in zip(batches, reference, strict=True):
        if images.device.type != trial.device.type:
            return {"problem": f"A batch is on {images.device}."}
        is_close = torch.allclose(images.cpu(), plain_images, rtol=0, atol=1e-3)
        if not is_close or not torch.equal(labels.cpu(), plain_labels):
            return {"problem": "A batch differs from the one that the CPU makes."}
    return {"detail": f"{len(batches)} augmented batches equal those of the plain CPU route."}


def unbroken(trial: Trial) -> Answer:
    return {"detail": "", "weights": _fit(trial, lambda epoch: None)}


def resume(trial: Trial) -> Answer:
    epochs = []

    def step(epoch: int) -> None:
        epochs.append(epoch)
        if trial.attempt == 1 and epochs.count(_FATAL_EPOCH) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    weights = _fit(trial, step)
    if epochs[:1] != [_FATAL_EPOCH]:
        return {"problem": "A trial that was killed did not go on from its last epoch."}
    detail = "A trial that was killed in an epoch ended with the weights of an unbroken one."
    if moved_parts(trial.trainer(logger=False), Feature.RESUMING_WITHIN_EPOCH):
        detail += (
            f" With Lightning {lightning.__version__}, a fit resumes only from an epoch's end. "
            f"To resume within one, install '{SUPPORTED}'."
        )
    return {"detail": detail, "weights": weights}


def peak_memory(trial: Trial) -> Answer:
    block = torch.ones(_HELD_BYTES, dtype=torch.uint8, device=trial.device)
    time.sleep(_HELD_SECONDS)
    return {"detail": f"A trial held {len(block) >> 20} MiB.", "bytes": len(block)}


def ranks(trial: Trial) -> Answer:
    on_gpu = trial.device.type == "cuda"
    place = _uuids()[torch.cuda.current_device()] if on_gpu else trial.rank
    mean = MeanAccumulator().to(trial.device)
    mean.update(torch.tensor(4.0 * trial.rank, device=trial.device), weight=1 + 2 * trial.rank)
    both: list[tuple[object, str]] = [("", "")] * 2
    torch.distributed.all_gather_object(both, (place, _fit(trial, lambda epoch: None)))
    got = mean.compute().item()
    if got != 3:
        return {"problem": f"A mean over both ranks is {got} instead of 3."}
    if both[0][0] == both[1][0]:
        return {"problem": f"Both ranks began on {place}."}
    if both[0][1] != both[1][1]:
        return {"problem": "The ranks ended a DDP fit with different weights."}
    return {"detail": "Two ranks trained one model, and agree on a mean."}


class _Net(lightning.LightningModule):
    """Its weights depend on the CPU's generator by shuffling, and on the device's by dropout."""

    def __init__(self, on_step: Callable[[int], object]) -> None:
        super().__init__()
        self.on_step = on_step
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Linear(16, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[0].sum(1, keepdim=True))
        self.on_step(self.current_epoch)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        points = torch.linspace(-1, 1, 16 * _STEPS).reshape(-1, 4)
        return DataLoader(TensorDataset(points), batch_size=4, shuffle=True)


def _fit(trial: Trial, on_step: Callable[[int], object]) -> str:
    model = _Net(on_step)
    trial.trainer(max_epochs=_EPOCHS, **_SILENT).fit(model, ckpt_path=trial.checkpoint)
    weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
    return hashlib.sha256(weights).hexdigest()


def _uuids() -> list[str]:
    devices = range(torch.cuda.device_count())
    return driver.device_uuids() or [str(torch.cuda.get_device_properties(i).uuid) for i in devices]


def _work(device: torch.device) -> Callable[[], object]:
    """On a GPU, kernels that take far longer to run than to launch."""
    if device.type != "cuda":
        return lambda: time.sleep(_WORK_SECONDS)
    matrix = torch.ones(4096, 4096, device=device)
    product = torch.mm(matrix, matrix)
    each = _seconds(device, lambda: torch.mm(matrix, matrix, out=product))
    count = math.ceil(_WORK_SECONDS / each)
    return lambda: [torch.mm(matrix, matrix, out=product) for _ in range(count)]


def _seconds(device: torch.device, call: Callable[[], object]) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    call()
    return now() - start


@contextmanager
def _refusing_to_wait(device: torch.device) -> Iterator[None]:
    """Within the block, PyTorch raises where the host would wait for the GPU."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    yield
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("default")
