"""What to try when a run waits for its data, which depends on the loader."""

from __future__ import annotations

import os
from collections.abc import Sequence

from torch.utils.data import DataLoader, IterableDataset

from lightning_qdaq.private.loaders import NO_WORKERS_NEEDED


def loader_advice(loaders: Sequence[object], ranks_on_node: int) -> str:
    """Return one sentence for each different thing to try."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    sentences = [_advice_for(loader, max(cores // ranks_on_node, 1)) for loader in loaders]
    return " ".join(dict.fromkeys(sentences))


def _advice_for(loader: object, cores: int) -> str:
    if not isinstance(loader, DataLoader):
        return f"Let the {type(loader).__name__} prepare batches ahead, or wrap it in a DataLoader."
    if loader.num_workers is NO_WORKERS_NEEDED:
        return "This loader makes whole batches and uses no workers. Try a larger batch_size."
    if loader.num_workers >= cores:
        return "Its workers already have all cores. Try cheaper transforms, or cache their results."
    if isinstance(loader.dataset, IterableDataset):
        return "Try more num_workers, once the IterableDataset divides its samples among them."
    return "Try more num_workers or cheaper transforms."
