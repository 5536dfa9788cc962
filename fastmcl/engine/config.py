"""How the engine runs: its device, its precision, and which fast paths are on."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fastmcl.device import is_cuda, make_current

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _keep_freed_memory() -> None:
    """glibc hands each freed activation back to the system, and the next step pays a page fault for every 4 KiB."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def _set_deterministic(on: bool) -> None:
    if on or torch.are_deterministic_algorithms_enabled():  # The call imports all of Inductor.
        torch.use_deterministic_algorithms(on)


@dataclass(frozen=True)
class EngineConfig:
    device: torch.device
    triton: bool
    """Whether the loss runs as the Triton kernels. The rest are the `engine` settings."""
    precision: str
    compile: bool
    cuda_graph: bool
    channels_last: bool
    fused_adam: bool
    triton_norm: bool
    triton_convolution: bool
    triton_adam: bool
    weight_copies: bool
    """Whether the Triton Adam may keep 16-bit copies of the layers' weights."""
    joint_batch: bool
    pad_channels: bool
    sub_pixel: bool
    batch_orthogonal: bool
    triton_filter: bool
    batch_styles: bool
    deterministic: bool
    notes: tuple[str, ...] = ()
    """Why a fast path that the device could take is off."""

    def describe(self) -> str:
        switches = {
            "torch.compile": self.compile,
            "CUDA graph": self.cuda_graph,
            "channels-last": self.channels_last,
            "fused Adam": self.fused_adam,
            "deterministic": self.deterministic,
        }
        fast_paths = {
            "Triton BatchNorm": self.triton_norm,
            "Triton convolutions": self.triton_convolution,
            "Triton Adam": self.triton_adam,
            "joint batch": self.joint_batch,
            "padded channels": self.pad_channels,
            "sub-pixel convolutions": self.sub_pixel,
            "batched orthogonalising": self.batch_orthogonal,
            "Triton filters": self.triton_filter,
            "batched styles": self.batch_styles,
        }
        precision = "fp16 with loss scaling" if self.precision == "fp16" else self.precision
        states = [f"{name} {'on' if on else 'off'}" for name, on in switches.items()]
        states += [f"{name} on" for name, on in fast_paths.items() if on]
        return f"{'Triton' if self.triton else 'PyTorch reference'} loss, {precision}, {', '.join(states)}"

    @contextmanager
    def applied(self) -> Iterator[None]:
        """PyTorch's process-wide switches, for the length of a run."""
        make_current(self.device)
        if not is_cuda(self.device):
            _keep_freed_memory()
        before = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
        if self.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        _set_deterministic(self.deterministic)
        torch.backends.cudnn.benchmark = not self.deterministic
        try:
            yield
        finally:
            _set_deterministic(before[0])
            torch.backends.cudnn.benchmark = before[1]
