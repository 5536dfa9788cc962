"""Build the kernels for sm_80 and sm_90 with no GPU, and print what each build uses as JSON.

The real launchers run on tensors without storage, so the builds have exactly the settings and the specialisations
that a card would get.

    python bench/kernel_resources.py [--arch 80 90] [--dtype fp32 bf16 fp16] [--case dcgan ...]
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastmcl.loss import fused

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


def build(case: Case, dtype: torch.dtype) -> list[dict[str, Any]]:
    """Compile the forward and backward launches of one case."""
    builds = []
    run = triton.JITFunction.run

    def compile_only(self: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
        builds.append(describe(run(self, *args, grid=grid, warmup=True, **kwargs), grid))

    def empty(shape: tuple[int, ...] | None, dtype: torch.dtype = torch.float32) -> torch.Tensor | None:
        return None if shape is None else torch.empty(shape, dtype=dtype, device="meta")

    samples, width = (case.ranked or case.plain or ())[:2]
    per_head = None if case.heads is None else (case.heads,)
    inputs = (
        empty(case.ranked, dtype),
        empty(case.plain, dtype),
        empty(per_head and (*per_head, width)),
        empty(per_head),
    )
    labels, target = (
        empty((samples,) if case.labels else None, torch.int64),
        empty(per_head if case.generator else None),
    )
    wanted = [x is not None and not (case.generator and index > 0) for index, x in enumerate(inputs)]
    settings: Any = case.kind, case.generator, case.experts, True, 1.0, [0.5] * 5
    with mock.patch.object(triton.JITFunction, "run", compile_only), mock.patch.object(fused, "check_runnable"):
        outputs = fused.run_forward(*inputs, labels, target, empty(()), None, *settings)
        fused.run_backward(*inputs, wanted, outputs[0], outputs[2] if case.labels else None, *outputs[4:], 1.0)
    return builds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", type=int, default=[80, 90])
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    builds = []
    for arch in options.arch:
        triton.runtime.driver.set_active(AbsentCard(arch))
        for dtype in options.dtype:
            for name in options.case:
                builds += [{"arch": arch, "dtype": dtype, "case": name, **b} for b in build(CASES[name], DTYPES[dtype])]
    rows = ",\n".join(json.dumps(row) for row in builds)
    print(f'{{"triton": "{triton.__version__}", "builds": [\n{rows}\n]}}')


if __name__ == "__main__":
    main()
