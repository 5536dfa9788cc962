"""Build the kernels for sm_80 and sm_90 with no GPU, and print what each build uses as JSON.

The real launchers run on tensors without storage, so the builds have exactly the settings and the specialisations
that a GPU would get.

    python bench/kernel_resources.py [--arch 80 90] [--dtype fp32 bf16 fp16] [--case dcgan ...]
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastmcl.loss import fused
from fastmcl_kernels import adam, launch_norm_backward, launch_norm_forward
from fastmcl_kernels.launch_settings import LAUNCH_SETTINGS
from fastmcl_kernels.low_pass import launch_low_pass
from fastmcl_kernels.strided import launch_double, launch_halve, launch_image_gradient

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Case:
    ranked: tuple[int, ...] | None
    plain: tuple[int, ...] | None
    heads: int | None
    """None: the inputs are the logits."""
    kind: str = "bce"
    experts: int = 1
    generator: bool = False
    labels: bool = False


CASES = {
    "smallest": Case((1, 1), (1, 1), 1),
    "dcgan": Case((64, 8192), (128, 8192), 10),
    "generator": Case((128, 8192), None, 10, "hinge", generator=True),
    "patches": Case((16, 512, 4096), (16, 512, 4096), 3, "lsgan", labels=True),
    "wide": Case((65536, 512), (65536, 512), 32),
    "fake-only": Case(None, (128, 8192), 64, "hinge"),
    "logits": Case((64, 10, 900), (64, 10, 900), None, experts=3),
    "largest": Case((2**20, 4096), (2**20, 4096), 256, experts=256),
}
MAPS = [
    Case(shape, shape, heads, "hinge", labels=True)
    for shape, heads in (((16, 32, 256), 64), ((16, 64, 9), 128), ((16, 256), 10))
]


class AbsentCard:
    """The three things that Triton asks its driver before it compiles."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps its compiled kernels by device.

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)


def describe(kernel: Any, grid: tuple[int, ...]) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "programs": torch.Size(grid).numel(),
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma", ptx)),
        "tf32": ".tf32" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def empty(shape: tuple[int, ...] | None, dtype: torch.dtype = torch.float32) -> Any:
    return None if shape is None else torch.empty(shape, dtype=dtype, device="meta")


def build(launch: Callable[[torch.dtype], None], dtype: torch.dtype) -> list[dict[str, Any]]:
    """Compile, in place of running, each kernel that `launch` starts."""
    builds = []
    run = triton.JITFunction.run

    def compile_only(self: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
        builds.append(describe(run(self, *args, grid=grid, warmup=True, **kwargs), grid))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(fused, "check_triton"),
    ):
        launch(dtype)
    return builds


def map_inputs(case: Case, dtype: torch.dtype) -> list[Any]:
    """Ranked rows, plain rows, weight, bias and target."""
    width = (case.ranked or case.plain or ())[1]
    per_head = None if case.heads is None else (case.heads,)
    heads = empty(per_head and (*per_head, width)), empty(per_head)
    return [empty(case.ranked, dtype), empty(case.plain, dtype), *heads, empty(per_head if case.generator else None)]


def launch_loss(cases: list[Case], dtype: torch.dtype) -> None:
    """A feature map for each case, with the settings of the first."""
    case, maps = cases[0], [map_inputs(each, dtype) for each in cases]
    labels = (empty(rows[:1] if rows and case.labels else None, torch.int64) for rows in (case.ranked, case.plain))
    present = [x is not None for inputs in maps for x in inputs]
    settings: Any = *labels, empty(()), None, case.kind, case.generator, case.experts, True, 0.8, 1.0, [0.5] * 6
    outputs = fused.run_forward([x for inputs in maps for x in inputs if x is not None], present, *settings)
    arguments, wanted = [], []
    for index, inputs in enumerate(maps):
        loss, _, log_share, _, *saved = outputs[index * fused.OUTPUTS :][: fused.OUTPUTS]
        arguments += [*inputs[:4], loss, log_share if case.labels else None, *saved]
        wanted += [x is not None and not (case.generator and place > 0) for place, x in enumerate(inputs[:4])]
    fused.run_backward(arguments, wanted, 1.0)


def launch_norm(shape: tuple[int, ...], first_samples: int, dtype: torch.dtype) -> None:
    x, vector = empty(shape, dtype).contiguous(memory_format=torch.channels_last), empty(shape[1:2])
    buffers = vector, vector, empty((), torch.int64)
    y, statistics = launch_norm_forward(x, vector, vector, *buffers, first_samples, 0.1, 1e-5, 0.2)
    launch_norm_backward(x, y, vector, vector, statistics, first_samples, 0.2)


def launch_filters(shape: tuple[int, int, int, int], dtype: torch.dtype) -> None:
    """Blur, halve and double."""
    x, side = empty(shape, dtype), shape[2]
    for out, stride, padding in ((side + 1, 1, 2), (side // 2, 2, 1), (side * 2, 2, 1)):
        launch_low_pass(x, empty((*shape[:2], out, out), dtype), 1.0, stride, padding, doubles=out == side * 2)


def launch_convolutions(shape: tuple[int, int, int, int], channels: int, dtype: torch.dtype) -> None:
    small, large = empty(shape, dtype), empty((shape[0], channels, 2 * shape[2], 2 * shape[3]), dtype)
    weight = empty((shape[1], channels, 4, 4), dtype)
    launch_double(small, weight, large)
    if channels == 3:
        launch_halve(large, weight, empty(shape[1:2]), small, 0.2)
        launch_image_gradient(large, small)


def launch_optimizer(sizes: list[int], dtype: torch.dtype) -> None:
    """The first tensor has no gradient, and the second a 16-bit copy unless `dtype` is fp32."""
    flat, steps, scalar = empty((2**24,)), empty((2**24 // LAUNCH_SETTINGS["adam"]["block"],)), empty(())
    state = adam.FlatState(flat, flat, flat, steps, flat, None if dtype == torch.float32 else flat.to(dtype))
    slots = [adam.Slot(1024 * index, size, True, index == 1) for index, size in enumerate(sizes)]
    gradients = [None, empty((sizes[1],), dtype), *(empty((size,)) for size in sizes[2:])]
    scaling = {"grad_scale": scalar, "found_inf": scalar, "lr_scale": scalar} if dtype == torch.float16 else {}
    settings = adam.Hyperparameters.of(2e-4, (0.5, 0.999), 1e-8, 0.0)
    step = empty((), torch.int64)
    adam.launch_adam(state, slots, gradients, settings, train_step=step, average_decay=0.999, average_ramp=9, **scaling)


LAUNCHES: dict[str, Callable[[torch.dtype], None]] = {
    **{name: partial(launch_loss, [case]) for name, case in CASES.items()},
    "maps": partial(launch_loss, MAPS),
    "norm": partial(launch_norm, (192, 128, 16, 16), 64),
    "norm-narrow": partial(launch_norm, (128, 64, 32, 32), 128),
    "norm-smallest": partial(launch_norm, (2, 1, 1, 1), 2),
    "norm-largest": partial(launch_norm, (1024, 64, 256, 256), 1024),
    "filters": partial(launch_filters, (32, 64, 256, 256)),
    "filters-rgb": partial(launch_filters, (32, 3, 128, 128)),
    "convolutions-rgb": partial(launch_convolutions, (128, 64, 32, 32), 3),
    "convolutions-narrow": partial(launch_convolutions, (128, 128, 16, 16), 64),
    "convolutions-wide": partial(launch_convolutions, (128, 512, 4, 4), 256),
    "adam": partial(launch_optimizer, [512, 2**21, 2**19, 256, 10, 1]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", type=int, default=[80, 90])
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--case", nargs="+", choices=LAUNCHES, default=list(LAUNCHES))
    options = parser.parse_args()
    builds = []
    for arch in options.arch:
        triton.runtime.driver.set_active(AbsentCard(arch))
        for dtype in options.dtype:
            for name in options.case:
                builds += [
                    {"arch": arch, "dtype": dtype, "case": name, **b} for b in build(LAUNCHES[name], DTYPES[dtype])
                ]
    rows = ",\n".join(json.dumps(row) for row in builds)
    print(f'{{"triton": "{triton.__version__}", "builds": [\n{rows}\n]}}')


if __name__ == "__main__":
    main()
