"""Search the kernels' launch settings on this GPU, and keep the best table so far in a file.

    python bench/tune_kernels.py TABLE.json [--seconds 480] [--only norm_forward ...]

Copy the result over kernels/fastmcl_kernels/launch_settings.json. Each entry in turn tries its neighbours, which differ
in one setting. They are compiled and compared with float64 side by side, each in its own process, and those that pass
are then timed one at a time inside a CUDA graph.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from torch import nn

from fastmcl.bench.check import kernels
from fastmcl.bench.loss import Shape, forward_and_backward, graph_ms
from fastmcl.bench.machine import describe_machine, machine_line
from fastmcl.bench.timing import in_fresh_process
from fastmcl.device import check_triton, choose_device, usable_cores
from fastmcl.engine.config import DTYPES
from fastmcl.engine.triton_adam import FlatWeights, TritonAdam
from fastmcl.files import write_atomically
from fastmcl.layers.batch_norm import batch_norm_backward_op, batch_norm_op
from fastmcl.layers.low_pass import LowPass
from fastmcl.layers.strided import double_op, halve_image_op, image_gradient_op
from fastmcl.loss.functional import DEFAULT_CONFIG
from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS

Settings = dict[str, int]
Call = Callable[[], object]

LEAST_GAIN = 0.02
"""A smaller one may be noise."""
SHARED_BYTES = 99 * 1024
"""What a block gets on sm_86 and sm_89, which share the table."""
PROCESS_BYTES = 5 * 2**30
"""Of the GPU's memory, for each candidate that is being checked."""
TIMING_SECONDS = 0.03
BF16 = torch.bfloat16


@dataclass(frozen=True)
class Entry:
    choices: dict[str, tuple[int, ...]]
    """Settings that would add a launch are left out."""
    calls: Callable[[torch.device], list[Call]]
    """What is timed."""
    pairs: Callable[[torch.device], Iterator[kernels.Pair]]
    """What is checked: the timed shapes, and those that use the most shared memory."""


def loss_entry(*timed: Shape, **choices: tuple[int, ...]) -> Entry:
    def pairs(device: torch.device) -> Iterator[kernels.Pair]:
        fewer = timed[0]._replace(real=min(timed[0].real, 2**14), fake=min(timed[0].fake, 2**14))
        others = fewer._replace(heads=64, dtype="fp16"), fewer._replace(heads=256), fewer._replace(dtype="fp32")
        for shape in (*timed, *others):
            yield kernels.loss_pair(shape[:4], DEFAULT_CONFIG, device, DTYPES[shape.dtype], device)

    return Entry(choices, lambda device: [forward_and_backward("fastmcl", shape, device) for shape in timed], pairs)


def activation(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=BF16).contiguous(memory_format=torch.channels_last)


def norm_entry(shapes: list[tuple[tuple[int, int, int, int], int]], backward: bool) -> Entry:
    def call(shape: tuple[int, ...], first: int, device: torch.device) -> Call:
        x, norm = activation(shape, device), nn.BatchNorm2d(shape[1], device=device).requires_grad_(False)
        forward = partial(batch_norm_op, x, norm.weight, norm.bias, *norm.buffers(), first, 0.1, 1e-5, 0.2)
        y, saved = forward()
        return partial(batch_norm_backward_op, x, y, norm.weight, norm.bias, saved, first, 0.2) if backward else forward

    choices: dict[str, tuple[int, ...]] = {
        "tile_cells": (2048, 4096, 8192),
        "tile_channels": (16, 32, 64),
        "reducing_programs": (264, 396, 528),
        "rewriting_programs": (264, 528, 1056),
        "partial_cells": (2048, 4096, 8192),
        "warps": (4, 8, 16),
    }
    return Entry(
        choices,
        lambda device: [call(*shape, device) for shape in shapes],
        lambda device: (kernels.norm_pair(*shape, device, BF16, device) for shape in shapes),
    )


def adam_calls(device: torch.device) -> list[Call]:
    """As many weights as Table 13's generator has."""
    live, average = (nn.Linear(2048, 1792, device=device) for _ in range(2))
    flat = FlatWeights({"layer": live}, {"layer": average}, BF16)
    flat.keep_gradients_narrow()
    live.weight.grad, live.bias.grad = torch.randn_like(live.weight, dtype=BF16), torch.randn_like(live.bias)
    group = {"params": list(live.parameters()), "networks": ["layer"] * 2, "lr": 2e-4, "betas": (0.5, 0.999)}
    return [partial(TritonAdam([group], flat).step, torch.tensor(0, device=device), ["layer"])]


def filter_entry(shapes: list[tuple[int, int, int, int]]) -> Entry:
    def calls(device: torch.device) -> list[Call]:
        found: list[Call] = []
        for x in (activation(shape, device) for shape in shapes):
            for options in kernels.FILTERS.values():
                layer = LowPass(x.shape[1], **options)
                layer.triton_filter = True
                found.append(partial(layer, x))
        return found

    def pairs(device: torch.device) -> Iterator[kernels.Pair]:
        return (kernels.filter_pair((2, *shape[1:]), device, BF16, device) for shape in shapes)

    return Entry({"block": (512, 1024, 2048, 4096), "tile_rows": (4, 8, 16), "warps": (2, 4, 8)}, calls, pairs)


def convolution_entry(name: str, layers: slice, **choices: tuple[int, ...]) -> Entry:
    shapes = kernels.TABLE_13_CONVOLUTIONS[layers]

    def call(shape: tuple[int, ...], channels: int, device: torch.device) -> Call:
        small, weight = activation(shape, device), activation((shape[1], channels, 4, 4), device)
        large = activation((shape[0], channels, 2 * shape[2], 2 * shape[3]), device)
        return {
            "double": partial(double_op, small, weight),
            "halve": partial(halve_image_op, large, weight, None, 0.2),
            "gradient": partial(image_gradient_op, large, small),
        }[name]

    return Entry(
        {"tile_rows": (64, 128, 256), "tile_features": (32, 64, 128), "warps": WARPS, "stages": STAGES} | choices,
        lambda device: [call(*shape, device) for shape in shapes],
        lambda device: (kernels.convolution_pair(*shape, device, BF16, device) for shape in shapes),
    )


FEW = Shape(64, 128, 8192, 10, "bf16")
MANY = Shape(65536, 65536, 512, 3, "bf16"), Shape(65536, 65536, 64, 128, "bf16")
"""A patch discriminator's rows, and those of `quick`'s largest map."""
WARPS, STAGES, CELLS, FEATURES = (2, 4, 8), (1, 2, 3, 4), (512, 1024, 2048, 4096, 8192), (32, 64, 128, 256)
GRIDS = (264, 512, 1056)
ENTRIES = {
    "norm_backward": norm_entry(kernels.TABLE_13_NORMS, backward=True),
    "norm_forward": norm_entry(kernels.TABLE_13_NORMS, backward=False),
    "double_wide": convolution_entry("double", slice(2, 4), tile_channels=(128, 256)),
    "double_narrow": convolution_entry("double", slice(1, 2)),
    "double_image": convolution_entry("double", slice(1)),
    "halve_image": convolution_entry("halve", slice(1), stages=(1,)),
    "image_gradient": convolution_entry("gradient", slice(1), programs=(132, 264, 528)),
    "low_pass": filter_entry([(32, 64, 256, 256), (32, 256, 64, 64), (32, 3, 128, 128)]),
    "adam": Entry(
        {"block": (1024, 2048, 4096, 8192), "warps": (4, 8, 16)},
        adam_calls,
        lambda device: iter([kernels.adam_pair((0.5, 0.999), device, BF16)]),
    ),
    "gradients_few_rows": loss_entry(FEW, tile_cells=CELLS, tile_features=FEATURES, warps=WARPS, stages=STAGES),
    "project_few_rows": loss_entry(
        FEW, tile_features=(128, 256, 512), programs=(128, 264), most_splits=(4, 8, 16), warps=WARPS, stages=STAGES
    ),
    "terms_few_rows": loss_entry(FEW, tile_cells=CELLS, warps=(4, 8, 16)),
    "gradients_many_rows": loss_entry(
        *MANY,
        tile_rows=(32, 64, 128),
        tile_cells=CELLS,
        tile_features=FEATURES,
        programs=GRIDS,
        warps=WARPS,
        stages=STAGES,
    ),
    "project_many_rows": loss_entry(*MANY, tile_rows=(32, 64, 128), tile_features=FEATURES, warps=WARPS, stages=STAGES),
    "terms_many_rows": loss_entry(*MANY, tile_cells=CELLS, programs=GRIDS, warps=WARPS),
    "finish": loss_entry(*MANY, tile_cells=CELLS, warps=WARPS),
}
"""Those that take the most of a step come first."""


@contextmanager
def shared_memory_used() -> Iterator[list[int]]:
    used, run = [0], triton.JITFunction.run

    def recording(*arguments: Any, **options: Any) -> Any:
        kernel = run(*arguments, **options)
        used.append(kernel.metadata.shared)
        return kernel

    with mock.patch.object(triton.JITFunction, "run", recording):
        yield used


def fault(name: str, settings: Settings, device: torch.device) -> str | None:
    """Why these settings cannot be used. It leaves their builds in Triton's cache, for the timing."""
    torch.manual_seed(0)
    with mock.patch.dict(LAUNCH_SETTINGS, {name: settings}), shared_memory_used() as used:
        finding = kernels.compared(name, ENTRIES[name].pairs(device))
        for call in ENTRIES[name].calls(device):
            call()
    if finding.failed:
        return f"its {finding.remark} is off by {finding.error:.2g}"
    return f"it needs {max(used):,} bytes of shared memory" if max(used) > SHARED_BYTES else None


def faults_side_by_side(name: str, candidates: list[Settings], device: torch.device) -> list[str | None]:
    def isolated(settings: Settings) -> str | None:
        try:
            return in_fresh_process(fault, name, settings, device)
        except Exception as error:  # A candidate may fail to compile, or take its process down.
            return f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"

    torch.cuda.empty_cache()
    room = max(1, torch.cuda.mem_get_info(device)[0] // PROCESS_BYTES)
    with ThreadPoolExecutor(min(usable_cores(), room)) as pool:
        return list(pool.map(isolated, candidates))


def microseconds(name: str, settings: Settings, device: torch.device) -> float:
    with mock.patch.dict(LAUNCH_SETTINGS, {name: settings}):
        calls = ENTRIES[name].calls(device)
        times = (graph_ms(lambda: [call() for call in calls], TIMING_SECONDS, device) for _ in range(3))
        return 1000 * statistics.median(times)


class Search:
    def __init__(
        self,
        out: Path,
        faults: Callable[[str, list[Settings]], list[str | None]],
        cost: Callable[[str, Settings], float],
        has_time: Callable[[], bool],
    ) -> None:
        self._out, self._faults, self._cost, self._has_time = out, faults, cost, has_time
        self.table = dict(LAUNCH_SETTINGS)
        self._tried: dict[str, list[Settings]] = {name: [] for name in self.table}
        self._gainful: dict[str, Settings] = {name: {} for name in self.table}
        """Each setting's best value in the last pass. The next pass tries them together."""
        self.unsound: list[str] = []
        """The entries whose present settings fail their check."""

    def run(self, names: list[str]) -> list[str]:
        """Returns the entries that time left unsettled."""
        self._write()
        waiting = list(names)
        while waiting and self._has_time():
            name = waiting.pop(0)
            if self._improve(name) or not self._has_time():
                waiting.append(name)
        return waiting

    def _write(self) -> None:
        rows = ",\n".join(f" {json.dumps(name)}: {json.dumps(settings)}" for name, settings in self.table.items())
        write_atomically(self._out, f"{{\n{rows}\n}}\n".encode())

    def _sound_candidates(self, name: str) -> list[Settings]:
        start = self.table[name]
        neighbours = (start | {key: value} for key, values in ENTRIES[name].choices.items() for value in values)
        fresh = []
        for candidate in (start, start | self._gainful[name], *neighbours):
            if candidate not in self._tried[name]:
                self._tried[name].append(candidate)
                fresh.append(candidate)
        sound = []
        for candidate, reason in zip(fresh, self._faults(name, fresh), strict=True):
            if reason:
                print(f"{name}: {candidate} is refused: {reason}")
                self.unsound += [name] if candidate == start else []
            elif candidate != start:
                sound.append(candidate)
        return [] if name in self.unsound else sound

    def _improve(self, name: str) -> bool:
        start, gains = self.table[name], []
        if not (candidates := self._sound_candidates(name)):
            return False
        first = best = self._cost(name, start)
        for candidate in candidates:
            if not self._has_time():
                break
            cost = self._cost(name, candidate)
            if cost < (1 - LEAST_GAIN) * first:
                gains.append((cost, {key: value for key, value in candidate.items() if value != start[key]}))
            # A winner is timed again beside the holder, since the GPU's clock drifts.
            if cost < best and self._cost(name, candidate) < (1 - LEAST_GAIN) * self._cost(name, self.table[name]):
                self.table[name], best = candidate, cost
                self._write()
        slowest_first = sorted(gains, key=lambda gain: -gain[0])
        self._gainful[name] = {key: value for _, change in slowest_first for key, value in change.items()}
        print(f"{name}: {first:.1f} to {best:.1f} µs with {self.table[name]}")
        return self.table[name] != start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--seconds", type=float, default=480, help="start nothing new after this long")
    parser.add_argument("--only", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    options, began = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available():
        parser.error("launch settings can be timed only on a GPU")
    device = choose_device("cuda")
    check_triton(device)
    print(machine_line(describe_machine(device)))
    search = Search(
        options.table,
        partial(faults_side_by_side, device=device),
        partial(microseconds, device=device),
        lambda: time.monotonic() - began < options.seconds,
    )
    if unsettled := search.run(options.only):
        print(f"out of time; to go on, put this table in place and pass --only {' '.join(unsettled)}")
    print(f"copy {options.table.name} over kernels/fastmcl_kernels/launch_settings.json, and run `fastmcl check`")
    if search.unsound:
        raise SystemExit(f"the present settings fail their check: {', '.join(search.unsound)}")


if __name__ == "__main__":
    main()
