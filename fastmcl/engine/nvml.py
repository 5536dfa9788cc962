"""What the driver knows about a GPU. A reading that it does not offer is None, never 0."""

import os
from collections.abc import Callable
from typing import TypeVar

import pynvml
import torch

from fastmcl.device import is_cuda

T = TypeVar("T")


class Nvml:
    def __init__(self, device: torch.device) -> None:
        self._handle = None
        if is_cuda(device):
            try:
                pynvml.nvmlInit()
                # By UUID, because NVML's numbering ignores CUDA_VISIBLE_DEVICES.
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
            except pynvml.NVMLError:
                pass

    def _read(self, query: Callable[[object], T]) -> T | None:
        try:
            return None if self._handle is None else query(self._handle)
        except pynvml.NVMLError:
            return None

    def driver(self) -> str | None:
        return self._read(lambda _: pynvml.nvmlSystemGetDriverVersion())

    def joules(self) -> float | None:
        return self._read(lambda handle: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000)

    def memory(self) -> dict[str, float | None]:
        """This process's memory, which a container can hide, and the whole GPU's."""
        processes = self._read(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
        own = next((process.usedGpuMemory for process in processes if process.pid == os.getpid()), None)
        return {
            "nvml_process_mib": own / 2**20 if own else None,
            "nvml_card_mib": self._read(lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used / 2**20),
        }
