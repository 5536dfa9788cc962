"""The one place that asks what kind of device this is: a CPU, an NVIDIA GPU (cuda) or an Apple GPU (mps).

Triton is imported only when its kernels are asked for.
"""

import functools
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fastmcl.errors import UserError

DEVICE_TYPES = ("cpu", "cuda", "mps")
AMPERE = 8
"""The first major compute capability that has bf16, and that Triton supports."""
FAILED_ALLOCATIONS = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "bad_alloc")
COMPILER_ADVICE = "install one (`apt install build-essential`, or `conda install c-compiler`), or name it in CC"


def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def choose_device(name: str, local_rank: int | None = None) -> torch.device:
    """With `local_rank`, the process is one of several on its node and takes the GPU of that number."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in DEVICE_TYPES:
        raise UserError(f"the device must be auto, cpu, cuda, cuda:N or mps; got {name!r}")
    if is_cpu(device):
        return torch.device("cpu")
    if device.type == "mps" and local_rank is not None:
        raise UserError("the device mps trains in one process; leave out --nproc and torchrun")
    if local_rank and device.index is not None:
        raise UserError(f"several ranks cannot share the device {name}; choose their GPUs with CUDA_VISIBLE_DEVICES")
    index, found = device.index or local_rank or 0, device_count(device)
    if index >= found:
        kind = device.type
        raise UserError(f"the device {kind}:{index} does not exist: PyTorch sees {found} {kind.upper()} devices")
    return torch.device(device.type, index)


def device_count(device: torch.device) -> int:
    """How many devices of its kind there are."""
    return int(torch.get_device_module(device).device_count())


def hardware_name(device: torch.device) -> str:
    """The GPU's model, "cpu" or "mps"."""
    return torch.cuda.get_device_name(device) if is_cuda(device) else device.type


def device_name(device: torch.device) -> str:
    """For the lines that open a run."""
    if is_cuda(device):
        return f"{device} ({hardware_name(device)})"
    return "cpu (no GPU in use)" if is_cpu(device) else "mps (plain PyTorch; fastmcl is untried on this device)"


def fast_precision(device: torch.device) -> str:
    """The narrowest type in which this device is known to multiply natively."""
    if is_cuda(device):
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= AMPERE else "fp16"
    # oneDNN's own test for bf16 also passes where it would emulate it, several times slower than fp32.
    features = torch.cpu.get_capabilities() if is_cpu(device) else {}
    return "bf16" if any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")) else "fp32"


def float64_device(device: torch.device) -> torch.device:
    """Where to hold this device's tensors in float64, which mps lacks."""
    return device if is_cuda(device) else torch.device("cpu")


def collective_backend(device: torch.device) -> str:
    return "nccl" if is_cuda(device) else "gloo"


def synchronize(device: torch.device) -> None:
    if is_cuda(device):
        torch.cuda.synchronize(device)
    elif not is_cpu(device):
        torch.mps.synchronize()


def make_current(device: torch.device) -> None:
    if is_cuda(device):
        torch.cuda.set_device(device)


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current GPU, which need not be the tensors'."""
    return torch.cuda.device(device) if is_cuda(device) else nullcontext()


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor in the memory from which the device copies quickest."""
    with as_current(device):  # A new thread would otherwise open a context on GPU 0.
        return tensor.pin_memory() if is_cuda(device) else tensor


def seed_device(device: torch.device, seed: int) -> None:
    """This device's generator alone, where `torch.manual_seed` would reseed every GPU."""
    if is_cuda(device):
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif is_cpu(device):
        torch.default_generator.manual_seed(seed)
    else:
        torch.mps.manual_seed(seed)


@contextmanager
def keeping_device_state(device: torch.device) -> Iterator[None]:
    """Afterwards the current GPU, and the random numbers of the CPU and of this device, are as before."""
    with as_current(device), torch.random.fork_rng([] if is_cpu(device) else [device], device_type=device.type):
        yield


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Within the block, the random numbers of the CPU and of this device follow from `seed`."""
    with keeping_device_state(device):
        torch.default_generator.manual_seed(seed)
        seed_device(device, seed)
        yield


def gpu_capacity(device: torch.device) -> int | None:
    """The bytes that this process may use. None where the device's memory is the host's."""
    if not is_cuda(device):
        return None
    total = torch.cuda.get_device_properties(device).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(device))


def gpu_headroom(device: torch.device) -> int | None:
    """The bytes to be had beyond the most that this process has held since `reset_peak_memory`. None as above."""
    if (capacity := gpu_capacity(device)) is None:
        return None
    within_reach = min(capacity, torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    return within_reach - torch.cuda.max_memory_reserved(device)


def reset_peak_memory(device: torch.device) -> None:
    """Give back what the allocator has cached, and start its peaks afresh."""
    if is_cuda(device):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> dict[str, float | None]:
    """Since `reset_peak_memory`. None where the allocator keeps no count."""
    peaks = {"allocated_mib": torch.cuda.max_memory_allocated, "reserved_mib": torch.cuda.max_memory_reserved}
    return {name: peak(device) / 2**20 if is_cuda(device) else None for name, peak in peaks.items()}


def is_out_of_memory(error: BaseException | None) -> bool:
    """Allocators and libraries each report it their own way, and torch.compile wraps what they raise."""
    if error is None or isinstance(error, UserError):
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError) and any(words in str(error) for words in FAILED_ALLOCATIONS):
        return True
    return is_out_of_memory(error.__cause__ or error.__context__)


def allocation_failure(error: BaseException) -> str:
    """The first sentences of an allocator's complaint, which give the sizes."""
    return ". ".join(" ".join(str(error).split()).split(". ")[:3])[:300] or type(error).__name__


def usable_cores() -> int:
    """The cores that the job was given, which on a shared node is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_triton_gpu(device: torch.device) -> bool:
    return is_cuda(device) and torch.cuda.get_device_properties(device).major >= AMPERE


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
    return is_triton_gpu(device) and missing_toolchain() is None


def check_triton(device: torch.device) -> None:
    """Raise a RuntimeError unless the kernels can run on this device."""
    if is_cuda(device):
        if not is_triton_gpu(device):
            major, minor = torch.cuda.get_device_capability(device)
            raise RuntimeError(f"Triton needs a GPU of sm_80 or later, and this one is sm_{major}{minor}")
        if missing := missing_toolchain():
            raise RuntimeError(missing)
        return
    try:
        import fastmcl_kernels
    except ModuleNotFoundError as error:
        raise RuntimeError(f"the Triton kernels need the {error.name} package") from error
    if not (is_cpu(device) and fastmcl_kernels.INTERPRETED):
        raise RuntimeError(
            f"the Triton kernels cannot run on {device.type}: they need CUDA, or a CPU with TRITON_INTERPRET=1 "
            "set before Python starts"
        )
