"""Read the scalars of TensorBoard's event files."""

from __future__ import annotations

import struct
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_qdaq.command.metrics.labels import LabelledRow

NEEDS_LIBRARY = (
    "Reading TensorBoard's events needs the package tensorboard or tensorboardX. Install one of "
    "them, or this package's extra 'tensorboard'."
)
# Only their message classes are used. TensorBoard's own loader imports TensorFlow where it can,
# and checks every byte in Python where it cannot.
_MESSAGES = {
    "tensorboard": "tensorboard.compat.proto.event_pb2",
    "tensorboardX": "tensorboardX.proto.event_pb2",
}
# A record is its length, a checksum, one event, and another checksum.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
_FLOAT_FORMATS = {1: "<f", 2: "<d"}  # By TensorFlow's numbers for its types.


def is_event_file(path: str | Path) -> bool:
    return "tfevents" in Path(path).name


def installed_library() -> str | None:
    return next(filter(find_spec, _MESSAGES), None)


class EventFile:
    """Reads one file, and on each later call only what has been added to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._rows: list[LabelledRow] = []

    def rows(self) -> list[LabelledRow]:
        """Return a row for each run of scalars with one step. Raises ``ValueError``."""
        size = self._path.stat().st_size
        if size < self._offset:
            self._offset, self._rows = 0, []
        with self._path.open("rb") as file:
            while self._offset + _HEADER.size <= size:
                file.seek(self._offset)
                length, _ = _HEADER.unpack(file.read(_HEADER.size))
                end = self._offset + _HEADER.size + length + _FOOTER_BYTES
                if end > size:  # It is still being written, or its writer was killed.
                    break
                self._add(self._decode(file.read(length)))
                self._offset = end
        return list(self._rows)

    def _decode(self, record: bytes) -> Any:
        event_class = _event_class()
        from google.protobuf.message import DecodeError  # Either library brings it.

        try:
            return event_class.FromString(record)
        except DecodeError:
            raise ValueError(f"the event at byte {self._offset:,} is damaged") from None

    def _add(self, event: Any) -> None:
        for value in event.summary.value:
            number = _scalar(value)
            # Lightning logs hp_metric at each start, with -1 for "none".
            if number is None or (value.tag, number) == ("hp_metric", -1):
                continue
            last = self._rows[-1].numbers if self._rows else {}
            if last.get("step") == event.step and value.tag not in last:
                self._rows[-1] = LabelledRow({**last, value.tag: number})
            else:
                self._rows.append(LabelledRow({"step": event.step, value.tag: number}))


@cache
def _event_class() -> Any:
    library = installed_library()
    if library is None:
        raise ValueError(NEEDS_LIBRARY.rstrip("."))
    return import_module(_MESSAGES[library]).Event


def _scalar(value: Any) -> float | None:
    """Return the number of a scalar, in PyTorch's form or in TensorFlow 2's."""
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    is_scalar = value.HasField("tensor") and not tensor.tensor_shape.dim
    if not is_scalar or tensor.dtype not in _FLOAT_FORMATS:
        return None
    if tensor.tensor_content:
        return float(struct.unpack(_FLOAT_FORMATS[tensor.dtype], tensor.tensor_content)[0])
    return float([*tensor.float_val, *tensor.double_val, 0.0][0])
