"""What a measurement was made on."""

import platform
import shutil
import subprocess
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from fastmcl import __version__
from fastmcl.data.report import counted
from fastmcl.device import hardware_name, is_cpu, is_cuda
from fastmcl.engine.nvml import Nvml


def _commit() -> str | None:
    """None for an installed wheel, which has no checkout."""
    root = Path(__file__).parents[2]
    if not ((root / ".git").exists() and shutil.which("git")):
        return None
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True, text=True)
    return described.stdout.strip() or None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def describe_machine(device: torch.device) -> dict[str, Any]:
    installed = {found.name: found.version for found in distributions()}
    return {
        "gpu": None if is_cpu(device) else hardware_name(device),
        "driver": Nvml(device).driver(),
        "cuda": torch.version.cuda if is_cuda(device) else None,
        "cudnn": torch.backends.cudnn.version() if is_cuda(device) else None,
        "cpu": _processor(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{name: installed.get(name) for name in ("torch", "triton")},
        "fastmcl": __version__,
        "commit": _commit(),
    }


def machine_line(machine: dict[str, Any]) -> str:
    threads = counted(machine["threads"], "thread")
    hardware = f"{machine['gpu']}, driver {machine['driver']}" if machine["gpu"] else f"{machine['cpu']}, {threads}"
    return f"{hardware}, torch {machine['torch']}"
