"""Stands in for ``pynvml``: the machine that the JSON file named by ``FAKE_NVML`` describes."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pynvml as real

GIB = 2**30


def uuid(index):
    return f"GPU-{index:08x}-0000-4000-8000-000000000000"


class Machine:
    """The test's handle on the file. Processes that are running see each change."""

    def __init__(self, path, count):
        self._path = path
        self._state = {"count": count, "busy": [], "mig": [], "lost": [], "broken": False}
        self.set()

    def set(self, **changes):
        self._state.update(changes)
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps(self._state))
        draft.replace(self._path)


def _state():
    return json.loads(Path(os.environ["FAKE_NVML"]).read_text())


def _handles():
    state = _state()
    instances = [(card, part) for card in state["mig"] for part in (0, 2)]
    return [*range(state["count"]), *instances]


class Nvml:
    def __getattr__(self, name):
        if name.startswith("NVML"):
            return getattr(real, name)
        raise AttributeError(name)

    def nvmlInit(self):
        if _state()["broken"]:
            raise real.NVMLError(real.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    def nvmlDeviceGetCount(self):
        return _state()["count"]

    def nvmlDeviceGetHandleByIndex(self, index):
        return index

    def nvmlDeviceGetUUID(self, handle):
        return uuid(handle) if isinstance(handle, int) else "MIG-{}-{}".format(*handle)

    def nvmlDeviceGetName(self, handle):
        return "Stand-in GPU"

    def nvmlDeviceGetHandleByUUID(self, wanted):
        for handle in _handles():
            if self.nvmlDeviceGetUUID(handle) == wanted:
                return handle
        raise real.NVMLError(real.NVML_ERROR_NOT_FOUND)

    def nvmlDeviceGetMigMode(self, handle):
        if handle not in _state()["mig"]:
            raise real.NVMLError(real.NVML_ERROR_NOT_SUPPORTED)
        return [real.NVML_DEVICE_MIG_ENABLE] * 2

    def nvmlDeviceGetMaxMigDeviceCount(self, handle):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index):
        if (handle, index) not in _handles():
            raise real.NVMLError(real.NVML_ERROR_NOT_FOUND)
        return handle, index

    def nvmlDeviceGetMemoryInfo(self, handle):
        if handle in _state()["lost"]:
            raise real.NVMLError(real.NVML_ERROR_GPU_IS_LOST)
        used = 60 * GIB if handle in _state()["busy"] else GIB
        return SimpleNamespace(total=80 * GIB, free=80 * GIB - used, used=used)

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        busy = handle in _state()["busy"]
        return [SimpleNamespace(pid=4242, usedGpuMemory=60 * GIB)] if busy else []
