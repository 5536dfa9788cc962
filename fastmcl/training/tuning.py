"""The engine's settings with every "auto" decided for one device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fastmcl.config import Config
from fastmcl.errors import UserError
from fastmcl.loss.functional import uses_triton
from fastmcl.loss.fused import check_runnable

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str, local_rank: int | None = None) -> torch.device:
    """With `local_rank`, the process is one of several on its node and takes the card of that number."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise UserError(f"the device must be auto, cpu, cuda or cuda:N; got {name!r}")
    if local_rank and device.index is not None:
        raise UserError(f"several ranks cannot share the device {name}; choose their cards with CUDA_VISIBLE_DEVICES")
    index, found = device.index or local_rank or 0, torch.cuda.device_count()
    if index >= found:
        raise UserError(f"the device cuda:{index} does not exist: PyTorch sees {found} CUDA devices")
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu (no GPU in use)"


@dataclass(frozen=True)
class Tuning:
    device: torch.device
    triton: bool
    precision: str
    compile: bool
    cuda_graph: bool
    channels_last: bool
    fused_adam: bool
    deterministic: bool

    @staticmethod
    def decide(config: Config, device: torch.device, distributed: bool = False) -> "Tuning":
        engine, on_gpu = config.engine, device.type == "cuda"
        precision: str = engine.precision
        if precision == "auto":
            precision = "fp32" if not on_gpu else "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
        triton = uses_triton(config.loss.backend, device.type)
        if triton:
            try:
                check_runnable(device)
            except RuntimeError as error:
                raise UserError(f"loss.backend: {error}") from error

        # Only fused Adam can skip an overflowed fp16 step without asking the host.
        capturable = on_gpu and (engine.fused_adam or precision != "fp16")
        if engine.cuda_graph is True and not capturable:
            raise UserError("engine.cuda_graph needs a CUDA device, and with fp16 it needs engine.fused_adam")
        # Captured collectives have not been run on a card, so with several ranks the graph must be asked for.
        cuda_graph = capturable and not distributed if engine.cuda_graph == "auto" else engine.cuda_graph
        compiled = on_gpu if engine.compile == "auto" else engine.compile
        return Tuning(
            device,
            triton,
            precision,
            compiled,
            cuda_graph,
            engine.channels_last,
            engine.fused_adam,
            engine.deterministic,
        )

    def describe(self) -> str:
        switches = {
            "torch.compile": self.compile,
            "CUDA graph": self.cuda_graph,
            "channels-last": self.channels_last,
            "fused Adam": self.fused_adam,
            "deterministic": self.deterministic,
        }
        precision = "fp16 with loss scaling" if self.precision == "fp16" else self.precision
        states = ", ".join(f"{name} {'on' if on else 'off'}" for name, on in switches.items())
        return f"{'Triton' if self.triton else 'PyTorch reference'} loss, {precision}, {states}"

    @contextmanager
    def applied(self) -> Iterator[None]:
        """PyTorch's process-wide switches, for the length of a run."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        before = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
        if self.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(self.deterministic)
        torch.backends.cudnn.benchmark = not self.deterministic
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(before[0])
            torch.backends.cudnn.benchmark = before[1]
