"""What the backend "auto" means on a device."""

import functools
import warnings

import torch

from fastmcl.device import is_triton_gpu, missing_toolchain
from fastmcl.loss.checks import check_backend
from fastmcl.loss.config import Backend


@functools.cache
def has_toolchain() -> bool:
    """Cached, so that the warning comes once."""
    if missing := missing_toolchain():
        warnings.warn(f"fastmcl's loss runs as its slower PyTorch reference. {missing}", stacklevel=1)
    return missing is None


def uses_triton(backend: Backend, device: torch.device) -> bool:
    """Whether `backend` means the Triton kernels on this device."""
    check_backend(backend)
    if backend != "auto" or not is_triton_gpu(device):
        return backend == "triton"
    if torch.compiler.is_compiling():
        from fastmcl.loss.compile_time import has_toolchain_while_tracing

        return has_toolchain_while_tracing()
    return has_toolchain()
