"""Where a step's time goes: by part, and by kernel."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from fastmcl.device import is_cuda, synchronize
from fastmcl.engine.engine import Engine
from fastmcl.files import write_atomically


@dataclass
class Profile:
    """Milliseconds a step."""

    parts: dict[str, float]
    """Timed one at a time, outside any CUDA graph, so on a GPU they add up to more than a real step."""
    communication: float
    """Time inside collectives, waiting included. It is counted within the parts too."""
    kernels: list[tuple[str, float, float]]
    """(name, calls a step, ms a step) of the real step, slowest first. On a CPU these are operators."""


def profile_engine(engine: Engine, steps: int, trace: Path | None = None) -> Profile:
    """Time some steps, then put the engine back as it was. Every rank must call it."""
    device = engine.config.device
    saved, start = engine.state.snapshot(), engine.steps_done
    parts: dict[str, float] = defaultdict(float)

    @contextmanager
    def section(name: str) -> Iterator[None]:
        synchronize(device)
        began = time.perf_counter()
        yield
        synchronize(device)
        parts[name] += (time.perf_counter() - began) * 1000 / steps

    engine.step(section)
    parts.clear()
    for _ in range(steps):
        engine.step(section)

    on_gpu = is_cuda(device)
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with profile(activities=activities) as profiler:
        for _ in range(steps):
            engine.step()
        synchronize(device)
    engine.restore(saved, start)
    if trace is not None:
        with tempfile.TemporaryDirectory() as folder:  # The profiler only logs a failure to write.
            profiler.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_bytes())
        shared = {key: value for key, value in events.items() if key not in ("traceName", "host_name")}
        write_atomically(trace, json.dumps(shared).encode())

    kernels, communication = [], 0.0
    for event in profiler.key_averages():
        if (event.device_type == DeviceType.CUDA) == on_gpu and not (on_gpu and event.is_user_annotation):
            is_collective = event.key.startswith(("gloo:", "nccl"))
            own_time = event.cpu_time_total if is_collective else event.self_cpu_time_total
            milliseconds = (event.self_device_time_total if on_gpu else own_time) / 1000 / steps
            kernels.append((event.key, event.count / steps, milliseconds))
            if is_collective:
                communication += milliseconds
    return Profile(dict(parts), communication, sorted(kernels, key=lambda kernel: -kernel[2]))
