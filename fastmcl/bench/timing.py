"""Timing a callable, in a process of its own."""

import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

import torch

from fastmcl import plugins
from fastmcl.device import is_cuda, is_triton_gpu, missing_toolchain, synchronize
from fastmcl.errors import FastmclError

T = TypeVar("T")
Measurement = dict[str, float | None]
"""None is a quantity that this device cannot measure."""


def timed(call: Callable[[], object], count: int, device: torch.device) -> float:
    """Seconds for `count` calls, queued back to back."""
    synchronize(device)
    began = time.perf_counter()
    for _ in range(count):
        call()
    synchronize(device)
    return time.perf_counter() - began


def calls_to_fill(call: Callable[[], object], seconds: float, device: torch.device, multiple: int = 1) -> int:
    """Warm up for at least a fifth of `seconds`, and return how many calls take about `seconds`."""
    count = multiple
    while (elapsed := timed(call, count, device)) < seconds / 5:
        count *= 2
    return multiple * math.ceil(count * seconds / elapsed / multiple)


def ms_per_call(call: Callable[[], object], seconds: float, device: torch.device) -> float:
    count = calls_to_fill(call, seconds, device)
    return 1000 * timed(call, count, device) / count


class CannotRun(Exception):
    """A variant that this device cannot run. The message is the reason that the table gives."""


def require_triton(device: torch.device) -> None:
    if is_cuda(device) and not is_triton_gpu(device):
        raise CannotRun("torch.compile needs Triton, and so a GPU of sm_80 or later")
    if is_cuda(device) and missing_toolchain():  # Its own words may hold a path, which the JSON must not.
        raise CannotRun("torch.compile needs Triton and a C compiler; `fastmcl check` says what is missing")


def unless_impossible(measure: Callable[..., T], *arguments: Any) -> T | str:
    """The measurement, or the reason why the device cannot make it."""
    try:
        return measure(*arguments)
    except CannotRun as error:
        return str(error)
    except torch.OutOfMemoryError:
        return "it does not fit in the GPU's memory"
    except Exception as error:
        if type(error).__name__ != "OutOfResources":  # Triton's, which is not installed everywhere.
            raise
        return f"the GPU is too small for a kernel: {error}"


def summarise(rounds: list[Any]) -> dict[str, Any]:
    """Each quantity's median, and the range of "ms" as a share of its median; or why a round could not be run."""
    if reasons := [found for found in rounds if isinstance(found, str)]:
        return {"not_run": reasons[0]}
    known = {key: [value for found in rounds if (value := found[key]) is not None] for key in rounds[0]}
    medians: Measurement = {key: statistics.median(values) if values else None for key, values in known.items()}
    times = known["ms"]
    return medians | {"spread": (max(times) - min(times)) / statistics.median(times) if len(times) > 1 else None}


def _with_cache(cache: Path | None, plugin_names: list[str], function: Callable[..., T], *arguments: Any) -> T:
    if cache is not None:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=str(cache / "triton"))
    for name in plugin_names:
        plugins.load_plugin(name)
    return function(*arguments)


def in_fresh_process(function: Callable[..., T], *arguments: Any, cache: Path | None = None) -> T:
    """No variant inherits another's memory pool, tuned kernels or compiled code. `cache` is for the compilers."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "fastmcl.bench.step"])  # Only imports are shared.
    try:
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(_with_cache, cache, plugins.loaded, function, *arguments).result()
    except BrokenProcessPool as error:
        raise FastmclError("a measuring process was killed; the usual cause is a lack of memory") from error
