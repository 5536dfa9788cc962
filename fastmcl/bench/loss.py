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
from fastmcl.bench.rates import device_rates
from fastmcl.bench.timing import Measurement, in_fresh_process, ms_per_call, summarise, timed
from fastmcl.errors import UserError
from fastmcl.loss.config import MAX_HEADS
from fastmcl.loss.functional import DEFAULT_CONFIG, discriminator_loss
from fastmcl.training.graphs import Capturer
from fastmcl.training.tuning import DTYPES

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
    return plain_discriminator_loss(plain_logits(real, weight, bias), plain_logits(fake, weight, bias), DEFAULT_CONFIG)[
        0
    ]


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


def _on_a_card(call: Callable[[], object], seconds: float, device: torch.device) -> Measurement:
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        timed(call, 1, device)
    launches = sum(event.device_type == DeviceType.CUDA for event in profiler.events())
    extra_mib = (torch.cuda.max_memory_allocated() - resting) / 2**20

    def several() -> None:
        for _ in range(CALLS_PER_GRAPH):
            call()

    capturer = Capturer(device)
    with capturer.side_stream():
        several()
    graph_ms = ms_per_call(capturer.capture(several), seconds, device) / CALLS_PER_GRAPH
    return {"graph_ms": graph_ms, "launches": launches or None, "extra_mib": extra_mib}


def measure_loss(variant: str, shapes: list[Shape], device: torch.device, seconds: float) -> list[Measurement]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    measurements = []
    for shape in shapes:
        torch.compiler.reset()
        call = forward_and_backward(variant, shape, device)
        found: Measurement = {"start_seconds": timed(call, 1, device), "ms": ms_per_call(call, seconds, device)}
        unmeasured: Measurement = dict.fromkeys(("graph_ms", "launches", "extra_mib"))
        measurements.append(found | (_on_a_card(call, seconds, device) if device.type == "cuda" else unmeasured))
    return measurements


def _cell(rounds: list[Measurement], shape: Shape, copy_rate: float) -> dict[str, Any]:
    cell: dict[str, Any] = summarise(rounds) | {"start_seconds": rounds[0]["start_seconds"]}
    cell["bytes_per_second"] = 1000 * shape.bytes_moved / (cell["graph_ms"] or cell["ms"])
    return cell | {"copy_share": cell["bytes_per_second"] / copy_rate}


def bench_loss(
    shapes: list[Shape], device: torch.device, rounds: int, seconds: float, note: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    """Yields the results so far after each round."""
    rates = in_fresh_process(device_rates, device, seconds)
    measured: dict[str, list[list[Measurement]]] = {variant: [] for variant in VARIANTS}
    with tempfile.TemporaryDirectory() as cache:
        for number in range(1, rounds + 1):
            for variant, found in measured.items():
                note(f"round {number} of {rounds}: {variant}")
                found.append(in_fresh_process(measure_loss, variant, shapes, device, seconds, cache=Path(cache)))
            results = []
            for index, shape in enumerate(shapes):
                rounds_by_variant = {variant: [r[index] for r in found] for variant, found in measured.items()}
                cells = {v: _cell(r, shape, rates["copy_bytes_per_second"]) for v, r in rounds_by_variant.items()}
                results.append({**shape._asdict(), "variants": cells})
            yield {"machine": describe_machine(device), **rates, "shapes": results}
