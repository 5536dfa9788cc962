"""The device's own measured limit, and the arithmetic in a step."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fastmcl.bench.timing import ms_per_call
from fastmcl.device import fast_precision, is_cuda
from fastmcl.engine.config import DTYPES


def matmul_rate(device: torch.device, seconds: float) -> float:
    """FLOP/s of a large matmul, in the narrowest type that the device multiplies natively."""
    side = 8192 if is_cuda(device) else 1024
    a, b, product = torch.randn(3, side, side, dtype=DTYPES[fast_precision(device)], device=device)
    return 2000 * side**3 / ms_per_call(lambda: torch.mm(a, b, out=product), seconds, device)


class FlopCount(TorchDispatchMode):
    """Counts matmuls and convolutions. torch's own FlopCounterMode cannot follow a gradient penalty."""

    total = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if formula := flop_registry.get(operator.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result
