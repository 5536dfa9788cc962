"""torch's global state as a fresh process has it, whatever the caller's notebook has set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from fastmcl.device import DEVICE_TYPES, is_cpu


def _full_precision(stack: ExitStack) -> None:
    with suppress(RuntimeError):  # torch refuses this older switch once its newer ones are in use.
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    backends: Any = torch.backends
    for operation in (backends.mkldnn.matmul, backends.mkldnn.conv, backends.cuda.matmul):
        if operation.fp32_precision in ("tf32", "bf16"):
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            operation.fp32_precision = "ieee"


def _usual_algorithms(stack: ExitStack) -> None:
    if torch.are_deterministic_algorithms_enabled():
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
        torch.use_deterministic_algorithms(False)
    for backend in (torch.backends.cudnn, torch.backends.mkldnn):
        for switch, usual in (("enabled", True), ("deterministic", False)):
            if getattr(backend, switch) != usual:
                stack.callback(setattr, backend, switch, not usual)
                setattr(backend, switch, usual)
    if torch.is_anomaly_enabled():  # It would raise at each overflow that fp16's loss scaling expects.
        stack.enter_context(torch.autograd.set_detect_anomaly(False))


@contextmanager
def torch_defaults() -> Iterator[None]:
    """float32 on the CPU, with gradients and no autocast. The caller's state and random numbers come back."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if not is_cpu(torch.get_default_device()):  # This slows every call of torch, so only where it is needed.
            stack.enter_context(torch.device("cpu"))
        for device in filter(torch.is_autocast_enabled, DEVICE_TYPES):
            stack.enter_context(torch.autocast(device, enabled=False))
        _full_precision(stack)
        _usual_algorithms(stack)
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            yield
