"""A stub GPU, on which PyTorch's allocator, graph capture, Inductor and Triton's launchers run for real.

It never shows a time. count_graphs.py lists what a run launches, and compute.py also gives the launches their values:

    python tests/cuda_stub/stub_card.py tests/cuda_stub/count_graphs.py --list train benchmark --data x.npy --steps 1
    python tests/cuda_stub/stub_card.py tests/cuda_stub/compute.py train ring --steps 3

CUDA_STUB_ARCH (75, 80, 86 or 90) and CUDA_STUB_COUNT choose the GPUs. It needs g++ and a CUDA 13 build of torch.
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock

SOURCES = Path(__file__).parent / "stub"
SITE = Path(find_spec("torch").origin).parents[1]
STUBBED = re.compile(r"__cuda|cuda|cu[A-Z]|cublas|cudnn|nccl")
LEFT_REAL = re.compile(r"cuFile|cudnnGet(Version|Property|CudartVersion|ErrorString)|ncclGet(Version|ErrorString)")
needs_cuda_build = pytest.mark.skipif(not (SITE / "nvidia/cu13").exists(), reason="needs a CUDA 13 build of torch")


def imported_symbols():
    names = {"cuInit", *re.findall(r"\bcu[A-Z]\w+", (SITE / "triton/backends/nvidia/driver.c").read_text())}
    for library in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc", "torch_cpu"):
        listing = subprocess.check_output(["nm", "-Du", SITE / f"torch/lib/lib{library}.so"], text=True)
        names |= {line.split()[-1].partition("@")[0] for line in listing.splitlines()}
    return sorted(name for name in names if STUBBED.match(name) and not LEFT_REAL.match(name))


def build(folder):
    """Whatever torch or Triton imports, and the sources lack, does nothing and succeeds."""
    rest = "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in imported_symbols())
    subprocess.run(["gcc", "-c", "-fPIC", "-xc", "-", "-o", folder / "rest.o"], input=rest, text=True, check=True)
    includes = [f"-I{SITE / path}/include" for path in ("nvidia/cu13", "nvidia/cudnn", "triton/backends/nvidia")]
    objects = [*SOURCES.glob("*.cpp"), folder / "rest.o"]
    flags = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["g++", *flags, *includes, *objects, "-o", folder / "libcuda.so.1"], check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def environment(arch=90, count=1):
    """For a process that is to see the stub. Its caches are its own, so nothing "tuned" here reaches a real GPU."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    digest = hashlib.sha256(sources + f"{version('torch')} {version('triton')}".encode()).hexdigest()
    folder = Path(tempfile.gettempdir(), f"fastmcl-cuda-stub-{digest[:12]}")
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "libcuda.so").exists():
            build(folder)
    settings = {
        "CUDA_STUB_ARCH": arch,
        "CUDA_STUB_COUNT": count,
        "LD_PRELOAD": folder / "libcuda.so.1",
        "PYTORCH_KERNEL_CACHE_PATH": folder,
        "TORCHINDUCTOR_CACHE_DIR": folder / f"inductor-{arch}",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        "TRITON_CACHE_DIR": folder / "triton",
        "TRITON_INTERPRET": 0,
        "TRITON_LIBCUDA_PATH": folder,
    }
    return os.environ | {name: str(value) for name, value in settings.items()}


if __name__ == "__main__":
    stubbed = environment(os.environ.get("CUDA_STUB_ARCH", "90"), os.environ.get("CUDA_STUB_COUNT", "1"))
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], stubbed)
