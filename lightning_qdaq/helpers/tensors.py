"""Moving, copying and flattening tensors and nested batches."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lightning_qdaq.errors import ArgumentError

_Batch = TypeVar("_Batch")


def batch_to_cuda(batch: _Batch) -> _Batch:
    """Return a nested batch on the current GPU, with the same structure; without CUDA, as it is.

    Example:
        >>> batch_to_cuda({"images": torch.ones(2), "names": ["a", "b"]})["names"]
        ['a', 'b']
    """
    if not torch.cuda.is_available():
        return batch
    return cast(_Batch, _moved(batch, torch.device("cuda")))


def input_from_batch(batch: object) -> Tensor:
    """Return the first tensor of a nested batch.

    Example:
        >>> input_from_batch({"id": "a", "views": [torch.zeros(2), torch.ones(2)]})
        tensor([0., 0.])
    """
    for tensor in _tensors_in(batch):
        return tensor
    raise ArgumentError(
        f"This {type(batch).__name__} holds no tensor. Pass a tensor, or lists, tuples, dicts or "
        "dataclasses with one inside."
    )


def clone_cpu(tensor: Tensor) -> Tensor:
    """Return a detached copy on the CPU, copying the data once wherever it is.

    Example:
        >>> clone_cpu(torch.ones(2, requires_grad=True))
        tensor([1., 1.])
    """
    return tensor.detach().to("cpu", copy=True)


def pack(tensors: Iterable[Tensor]) -> tuple[Tensor, list[torch.Size]]:
    """Copy tensors of one dtype and device into a flat buffer; return it and their shapes.

    Example:
        >>> pack([torch.zeros(1, 2), torch.tensor(1.0)])
        (tensor([0., 0., 1.]), [torch.Size([1, 2]), torch.Size([])])
    """
    parts = list(tensors)
    for index, part in enumerate(parts):
        if not isinstance(part, Tensor):
            raise ArgumentError(f"pack takes tensors, but item {index} is {type(part).__name__}.")
        if (part.dtype, part.device) != (parts[0].dtype, parts[0].device):
            raise ArgumentError(
                f"Tensor {index} is {part.dtype} on {part.device}, but tensor 0 is "
                f"{parts[0].dtype} on {parts[0].device}. Pack each dtype and device by itself."
            )
    buffer = torch.cat([part.reshape(-1) for part in parts]) if parts else torch.empty(0)
    return buffer, [part.shape for part in parts]


def unpack(buffer: Tensor, shapes: Iterable[Sequence[int]]) -> list[Tensor]:
    """Return views into a flat buffer, one for each shape.

    Example:
        >>> unpack(torch.arange(3), [(1, 2), ()])
        [tensor([[0, 1]]), tensor(2)]
    """
    sizes = [(tuple(shape), math.prod(shape)) for shape in shapes]
    total = sum(size for _, size in sizes)
    if buffer.shape != (total,):
        raise ArgumentError(
            f"These shapes need a flat buffer of {total} values, not one of shape "
            f"{tuple(buffer.shape)}. Pass the buffer and the shapes that pack returned."
        )
    # Not Tensor.split, whose views autograd does not allow to be changed in place.
    views, start = [], 0
    for shape, size in sizes:
        views.append(buffer[start : start + size].view(shape))
        start += size
    return views


def num_bits(tensor: Tensor) -> int:
    """Return the size of a tensor's values in bits.

    Example:
        >>> num_bits(torch.zeros(3, dtype=torch.float16))
        48
    """
    return 8 * tensor.element_size() * tensor.numel()


def _fields(batch: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(batch) or isinstance(batch, type):
        return {}
    return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}


def _tensors_in(batch: object) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from _tensors_in(item)
    else:
        fields = batch if isinstance(batch, Mapping) else _fields(batch)
        for item in fields.values():
            yield from _tensors_in(item)


def _moved(batch: Any, device: torch.device) -> Any:
    # Lightning's move_data_to_device refuses frozen dataclasses and deep-copies the others.
    if isinstance(batch, Mapping):
        items = {key: _moved(item, device) for key, item in batch.items()}
        if not isinstance(batch, MutableMapping):
            return type(batch)(items)  # type: ignore[call-arg]
        result = copy.copy(batch)
        result.update(items)
        return result
    if callable(getattr(batch, "to", None)):  # Tensors, packed sequences and batches of graphs.
        return batch.to(device)
    if isinstance(batch, list | tuple):
        rebuild = getattr(batch, "_make", type(batch))
        return rebuild([_moved(item, device) for item in batch])
    fields = _fields(batch)
    if fields:
        batch = copy.copy(batch)
        for name, item in fields.items():
            object.__setattr__(batch, name, _moved(item, device))
    return batch
