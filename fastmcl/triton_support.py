"""Where the Triton kernels can run. Triton itself is imported only when they are asked for."""

import functools
import os
import shutil
import subprocess
import sysconfig
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch

AMPERE = 8
"""Triton supports NVIDIA cards from this major compute capability on."""
COMPILER_ADVICE = "install one (`apt install build-essential`, or `conda install c-compiler`), or name it in CC"


def is_triton_card(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major >= AMPERE


@functools.cache
def missing_toolchain() -> str | None:
    """What this machine lacks for Triton to launch on a GPU, and how to get it. Triton builds C at run time."""
    if find_spec("triton") is None:
        return "Triton is not installed: `pip install triton`, which needs Linux"
    # Triton's own choice. Its cache may hold a build from another machine, so only a fresh trial tells.
    compiler = shutil.which(os.environ["CC"]) if "CC" in os.environ else shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        return f"Triton needs a C compiler: {COMPILER_ADVICE}"
    trial = [compiler, "-fsyntax-only", "-xc", f"-I{sysconfig.get_config_var('INCLUDEPY')}", "-"]
    for header, advice in (
        ("stdio.h", f"a working C compiler, and {compiler} is not: {COMPILER_ADVICE}"),
        ("Python.h", f"Python's headers: install them (`apt install python{sysconfig.get_python_version()}-dev`)"),
    ):
        if subprocess.run(trial, input=f"#include <{header}>".encode(), capture_output=True).returncode:
            return f"Triton needs {advice}"
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        return f"Triton cannot load the CUDA driver: name libcuda.so.1's folder in TRITON_LIBCUDA_PATH ({cause})"
    return None


def has_triton(device: torch.device) -> bool:
    """Whether Triton can launch on this GPU: our kernels, and those of `torch.compile`."""
    return is_triton_card(device) and missing_toolchain() is None


def check_runnable(device: torch.device) -> None:
    """Raise a RuntimeError unless the kernels can run on this device."""
    if device.type == "cuda":
        if not is_triton_card(device):
            major, minor = torch.cuda.get_device_capability(device)
            raise RuntimeError(f"Triton needs a card of sm_80 or later, and this one is sm_{major}{minor}")
        if missing := missing_toolchain():
            raise RuntimeError(missing)
        return
    try:
        import fastmcl_kernels
    except ModuleNotFoundError as error:
        raise RuntimeError(f"the Triton kernels need the {error.name} package") from error
    if not (device.type == "cpu" and fastmcl_kernels.INTERPRETED):
        raise RuntimeError(
            f"the Triton kernels cannot run on {device.type}: they need CUDA, or a CPU with TRITON_INTERPRET=1 "
            "set before Python starts"
        )


def launching_on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, which need not be the tensors'."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
