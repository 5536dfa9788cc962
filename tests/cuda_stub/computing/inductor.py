"""What the interpreter lacks for the kernels that Inductor writes."""

import inspect

import numpy as np
import triton
import triton.language as tl
from scipy.special import erf
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime import interpreter

LIBDEVICE = {
    **{
        name: getattr(np, name)
        for name in ["ceil", "cos", "exp", "exp2", "expm1", "floor", "log", "log1p", "sin", "sqrt", "tanh", "trunc"]
    },
    "erf": erf,
    "nearbyint": np.rint,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
PREDICATES = {"isinf": np.isinf, "isnan": np.isnan, "signbit": np.signbit}
BLOCK_CELLS = 2**16


def _through_numpy(function, dtype=None):
    def call(*arguments):
        tensors = [interpreter.interpreter_semantic.to_tensor(argument) for argument in arguments]
        result, element = function(*(tensor.handle.data for tensor in tensors)), dtype or tensors[0].dtype
        handle = interpreter.TensorHandle(result.astype(interpreter._get_np_dtype(element)), element)
        is_block = any(tensor.shape for tensor in tensors)
        return tl.tensor(handle, tl.block_type(element, list(result.shape)) if is_block else element)

    return call


def _welford(means, squares, weights, axis):
    """The interpreter would combine the parts one pair at a time."""
    weight = tl.sum(weights, axis)
    mean = tl.sum(means * weights, axis) / tl.maximum(weight, 1e-30)
    gaps = means - tl.expand_dims(mean, axis)
    return mean, tl.sum(squares + weights * gaps * gaps, axis), weight


def _widen_blocks(kernel, arguments):
    """So that there are few programs. A block with no mask must still divide its axis, as Inductor assumed."""
    blocks = kernel.configs[0].kwargs
    given = dict(zip((name for name in kernel.triton_meta["signature"] if name not in blocks), arguments, strict=False))
    if "XBLOCK" not in blocks or (count := given.get("xnumel", 1)) == 1:
        return
    others = triton.next_power_of_2(max(given.get("r0_numel", 1), given.get("ynumel", 1)))
    widest = min(triton.next_power_of_2(count), max(1, BLOCK_CELLS // others))
    is_masked = "xmask = xindex < xnumel" in inspect.getsource(kernel.fn.fn)
    blocks["XBLOCK"] = widest if is_masked else min(widest, count & -count)
    for axis, block in (("r0_numel", "R0_BLOCK"), ("ynumel", "YBLOCK")):
        if block in blocks:
            blocks[block] = min(triton.next_power_of_2(given[axis]), 1024)


def install():
    for name, function in LIBDEVICE.items():
        setattr(triton_helpers.libdevice, name, _through_numpy(function))
    for name, function in PREDICATES.items():
        setattr(triton_helpers.libdevice, name, _through_numpy(function, tl.int1))
    triton_helpers.max2, triton_helpers.min2 = (lambda x, axis: tl.max(x, axis)), (lambda x, axis: tl.min(x, axis))
    triton_helpers.welford = _welford
    stock_run = CachingAutotuner.run

    def run(kernel, *arguments, **options):
        if not hasattr(kernel, "is_widened"):
            kernel.is_widened = True
            _widen_blocks(kernel, arguments)
        return stock_run(kernel, *arguments, **options)

    CachingAutotuner.precompile, CachingAutotuner.run = lambda *_, **__: None, run
