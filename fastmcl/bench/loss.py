"""`fastmcl bench loss`: the discriminator's loss, forward and backward, against plain PyTorch."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from fastmcl.bench.machine import describe_machine
from fastmcl.bench.plain_loss import plain_discriminator_loss, plain_logits
from fastmcl.bench.timing import (
    CannotRun,
    Measurement,
    in_fresh_process,
    ms_per_call,
    require_triton,
    summarise,
    timed,
    unless_impossible,
)
from fastmcl.device import fast_precision, has_triton, is_cuda, make_current
from fastmcl.engine.config import DTYPES
from fastmcl.engine.graphs import Capturer
from fastmcl.errors import UserError
from fastmcl.loss.config import MAX_HEADS
from fastmcl.loss.functional import DEFAULT_CONFIG, discriminator_loss

VARIANTS = ("fastmcl", "eager", "compiled", "one head")
CALLS_PER_GRAPH = 10
"""One replay costs the host about as long as the smallest op takes, so a graph holds several."""


class Shape(NamedTuple):
    real: int
    fake: int
    features: int
    heads: int
    dtype: str

    @staticmethod
    def parse(text: str) -> "Shape":
        *numbers, dtype = (part.strip() for part in text.split(","))
        if len(numbers) != 4 or not all(n.isdecimal() and int(n) > 0 for n in numbers) or dtype not in DTYPES:
            raise UserError(f"--shape takes REAL,FAKE,F,M,DTYPE, such as 64,128,8192,10,bf16; got {text!r}")
        real, fake, features, heads = map(int, numbers)
        if heads > MAX_HEADS:
            raise UserError(f"--shape: M must be at most {MAX_HEADS}; got {heads}")
        return Shape(real, fake, features, heads, dtype)

    @property
    def bytes_moved(self) -> int:
        """Two reads of the features, and one write of their gradient."""
        return 3 * (self.real + self.fake) * self.features * DTYPES[self.dtype].itemsize


GPU_SWEEP = [
    *(Shape(64, 128, 8192, 10, dtype) for dtype in ("bf16", "fp16", "fp32")),
    *(Shape(64, 128, 8192, heads, "bf16") for heads in (1, 40, 64, 256)),
    Shape(256, 256, 64, 8, "fp32"),
    Shape(64, 64, 512, 10, "bf16"),
    Shape(1024, 2048, 8192, 10, "bf16"),
    *(Shape(65536, 65536, 512, 3, dtype) for dtype in ("bf16", "fp32")),
    Shape(65536, 65536, 512, 64, "bf16"),
]
CPU_SWEEP = [Shape(64, 128, 8192, 10, "fp32"), Shape(256, 256, 64, 8, "fp32"), Shape(4096, 4096, 512, 3, "fp32")]


def _plain(real: Tensor, fake: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    real, fake = (plain_logits(features, weight, bias) for features in (real, fake))
    return plain_discriminator_loss(real, fake, DEFAULT_CONFIG)[0]


def _ours(real: Tensor, fake: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return discriminator_loss(real, fake, weight, bias).loss


def forward_and_backward(variant: str, shape: Shape, device: torch.device) -> Callable[[], tuple[Tensor, ...]]:
    torch.manual_seed(0)
    heads = 1 if variant == "one head" else shape.heads
    features = (torch.randn(rows, shape.features, dtype=DTYPES[shape.dtype], device=device) for rows in shape[:2])
    weight = torch.randn(heads, shape.features, device=device) / shape.features**0.5
    inputs = [x.requires_grad_() for x in (*features, weight, torch.randn(heads, device=device))]
    loss = _ours if variant == "fastmcl" else torch.compile(_plain, dynamic=False) if variant == "compiled" else _plain
    seed = torch.ones((), device=device)
    return lambda: torch.autograd.grad(loss(*inputs), inputs, seed)


def graph_ms(call: Callable[[], object], seconds: float, device: torch.device) -> float:
    def several() -> None:
        for _ in range(CALLS_PER_GRAPH):
            call()

    capturer = Capturer(device)
    with capturer.side_stream():
        several()
    return ms_per_call(capturer.capture(several), seconds, device) / CALLS_PER_GRAPH


def _time(variant: str, shape: Shape, device: torch.device, seconds: float) -> Measurement:
    if shape.dtype == "bf16" and is_cuda(device) and fast_precision(device) != "bf16":
        raise CannotRun("this GPU has no bf16 arithmetic")
    if variant == "compiled":
        require_triton(device)
    torch.compiler.reset()
    call = forward_and_backward(variant, shape, device)
    found: Measurement = {"start_seconds": timed(call, 1, device), "ms": ms_per_call(call, seconds, device)}
    found |= dict.fromkeys(("graph_ms", "launches", "extra_mib"))
    if is_cuda(device):
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        timed(call, 1, device)
        found["extra_mib"] = (torch.cuda.max_memory_allocated() - resting) / 2**20
        found["graph_ms"] = graph_ms(call, seconds, device)
    return found


def _launches(variant: str, shape: Shape, device: torch.device) -> int | None:
    torch.compiler.reset()
    call = forward_and_backward(variant, shape, device)
    timed(call, 1, device)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        timed(call, 1, device)
    return sum(event.device_type == DeviceType.CUDA for event in profiler.events()) or None


def measure_loss(variant: str, shapes: list[Shape], device: torch.device, seconds: float) -> list[Measurement | str]:
    """Each shape's measurement, or the reason for its absence."""
    make_current(device)
    measurements = [unless_impossible(_time, variant, shape, device, seconds) for shape in shapes]
    if is_cuda(device):  # Only after all the timing, since the profiler's overhead can outlast it.
        for shape, found in zip(shapes, measurements, strict=True):
            if not isinstance(found, str):
                found["launches"] = _launches(variant, shape, device)
    return measurements


def _copy_rate(shape: Shape, device: torch.device, seconds: float) -> float:
    """Of a copy as large as the features, and timed as the op is, so that it sits in the same cache."""
    source, target = torch.randn(2, shape.real + shape.fake, shape.features, device=device).to(DTYPES[shape.dtype])
    timer = graph_ms if is_cuda(device) else ms_per_call
    return 2000 * source.nbytes / timer(lambda: target.copy_(source), seconds, device)


def copy_rates(shapes: list[Shape], device: torch.device, seconds: float) -> list[float | None]:
    make_current(device)
    rates = (unless_impossible(_copy_rate, shape, device, seconds) for shape in shapes)
    return [None if isinstance(rate, str) else rate for rate in rates]


def _cell(rounds: list[Any], shape: Shape, copy_rate: float | None) -> dict[str, Any]:
    if "not_run" in (cell := summarise(rounds)):
        return cell
    cell["start_seconds"] = rounds[0]["start_seconds"]
    cell["bytes_per_second"] = 1000 * shape.bytes_moved / (cell["graph_ms"] or cell["ms"])
    return cell | {"copy_share": copy_rate and cell["bytes_per_second"] / copy_rate}


def bench_loss(
    shapes: list[Shape], device: torch.device, rounds: int, seconds: float, note: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    """Yields the results so far after each variant. Without shapes, it takes the device's sweep."""
    shapes = shapes or (GPU_SWEEP if is_cuda(device) else CPU_SWEEP)
    setting = {"machine": describe_machine(device), "kernels": has_triton(device)}
    rates = in_fresh_process(copy_rates, shapes, device, seconds)
    measured: dict[str, list[list[Measurement | str]]] = {variant: [] for variant in VARIANTS}
    with tempfile.TemporaryDirectory() as cache:
        for number in range(1, rounds + 1):
            for variant, found in measured.items():
                note(f"round {number} of {rounds}: {variant}")
                found.append(in_fresh_process(measure_loss, variant, shapes, device, seconds, cache=Path(cache)))
                results = []
                for index, shape in enumerate(shapes):
                    so_far = {variant: [r[index] for r in found] for variant, found in measured.items() if found}
                    cells = {v: _cell(r, shape, rates[index]) for v, r in so_far.items()}
                    results.append({**shape._asdict(), "copy_bytes_per_second": rates[index], "variants": cells})
                yield setting | {"shapes": results}
