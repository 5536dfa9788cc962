"""The device's own measured limits, and the arithmetic in a step."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fastmcl.bench.timing import ms_per_call


def device_rates(device: torch.device, seconds: float) -> dict[str, float]:
    """A large matmul (bf16 on a GPU, fp32 on a CPU), and a copy too large for any cache, counting read and write."""
    on_gpu = device.type == "cuda"
    side, dtype, length = (8192, torch.bfloat16, 2**28) if on_gpu else (1024, torch.float32, 2**25)
    a, b, product = torch.randn(3, side, side, dtype=dtype, device=device)
    source, target = torch.rand(2, length, device=device)
    return {
        "matmul_flops_per_second": 2000 * side**3 / ms_per_call(lambda: torch.mm(a, b, out=product), seconds, device),
        "copy_bytes_per_second": 2000 * source.nbytes / ms_per_call(lambda: target.copy_(source), seconds, device),
    }


class FlopCount(TorchDispatchMode):
    """Counts matmuls and convolutions. torch's own FlopCounterMode cannot follow a gradient penalty."""

    total = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if formula := flop_registry.get(operator.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result
