"""Each ATen op on the GPU: CUDA's own code allocates its results, and the CPU's kernel fills them."""

import threading
import warnings

import torch
from cuda_stub.computing.tape import STUB, follow_seed, is_recording, on_host, submit
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
COMPOSITES = ("copy_", "convolution", "convolution_backward")
"""These have no CUDA kernel of their own, and what they call has no twin on the CPU."""
LAUNCH_NOTHING = (
    "empty", "as_strided", "view", "_reshape_alias", "resize", "_resize", "set_", "record_stream", "is_", "unfold",
    "_local_scalar", "_pin", "_nested", "_copy_from", "_efficientzero", "_assert", "_functional_assert",
)  # fmt: skip
NORMS = ("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm")
"""These move their running statistics, and return new tensors."""
ADD_IN_FP32 = (
    "convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm", "mv", "dot", "native_batch_norm_backward",
    "cudnn_batch_norm_backward", *NORMS,
)  # fmt: skip
READ_BY_THE_HOST = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


def _norm_backward(x, grad, weight, running_mean, running_var, mean, inverse_std, eps, reserve):
    buffers = running_mean, running_var, mean, inverse_std
    return aten.native_batch_norm_backward(grad, x, weight, *buffers, True, eps, [True] * 3)


TWINS = {
    aten.cudnn_batch_norm.default: aten.native_batch_norm.default,
    aten.cudnn_batch_norm_backward.default: _norm_backward,
    **{
        op: decomposition_table[op]
        for op in (
            aten._fused_rms_norm.default,
            aten._fused_rms_norm_backward.default,
            aten.log_sigmoid_backward.default,
        )
    },
}
"""For the ops that the CPU lacks, or calls differently."""
_library = torch.library.Library("aten", "IMPL")
_thread = threading.local()


def _widened(tensor):
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


class Redone:
    """One op's kernel for the CUDA dispatch key."""

    def __init__(self, op):
        self.op, self.name, self.stock = (
            op,
            op._schema.name.removeprefix("aten::"),
            torch.library.get_kernel(op, "CUDA"),
        )
        arguments = op._schema.arguments
        self.outs = [argument.name for argument in arguments if argument.is_out]
        self.tensors = [i for i, a in enumerate(arguments) if str(a.type) == "Tensor" and not a.kwarg_only]
        self.in_place = op._schema.is_mutable and self.name not in NORMS
        self.sized_by_values = any(tag in op.tags for tag in READ_BY_THE_HOST) and self.name != "index"

    def _numbers(self, args):
        """The places of the numbers that stood for tensors, which Python has unwrapped."""
        return [i for i in self.tensors if i < len(args) and isinstance(args[i], int | float)]

    def _on_the_gpu(self, keys, args, kwargs):
        if self.op is aten.pow.Scalar:
            return torch.empty_like(args[1], dtype=torch.result_type(*args))
        args = list(args)
        for i in self._numbers(args):
            args[i] = torch.tensor(args[i], dtype=torch.result_type(next(filter(torch.is_tensor, args)), args[i]))
        return self.stock.call_boxed(keys, *args, **kwargs)

    def _results(self, keys, args, kwargs):
        """With CUDA's own strides, and no values yet."""
        outs = [kwargs[name] for name in self.outs]
        if self.in_place and not any(torch.is_tensor(out) and out.numel() == 0 for out in outs):
            if not self.op._schema.returns:
                return None
            return args[0] if not outs else outs[0] if len(outs) == 1 else tuple(outs)
        _thread.allocating = True
        STUB.stub_redoing(1)
        try:
            return self._on_the_gpu(keys, args, kwargs)
        finally:
            STUB.stub_redoing(0)
            _thread.allocating = False

    def _on_the_cpu(self, args, kwargs, into):
        function = TWINS.get(self.op, self.op)
        if self._numbers(args) and self.name.startswith(("bitwise", "remainder", "fmod", "__")):
            function = self.op.overloadpacket
        if self.name in ADD_IN_FP32:
            args = tree_map_only(torch.Tensor, _widened, args)
            if self.in_place:
                kwargs = dict(kwargs)
                function, into = self.op.overloadpacket, [kwargs.pop("out")]
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            found = function(*args, **kwargs)
            for result, value in zip(into, tree_leaves(found), strict=False):
                if result is not None and value is not None and result.numel() and value.numel():
                    result.copy_(value.reshape(result.shape))
        return found

    def __call__(self, keys, *args, **kwargs):
        if getattr(_thread, "allocating", False):
            return self._on_the_gpu(keys, args, kwargs)
        if torch.Tag.nondeterministic_seeded in self.op.tags and not is_recording():
            follow_seed()
        if self.sized_by_values and not is_recording():
            found = self._on_the_cpu(*tree_map(on_host, (args, kwargs)), [])
            return tree_map_only(torch.Tensor, torch.Tensor.cuda, found)
        results = self._results(keys, args, kwargs)
        into = [] if self.in_place else [on_host(result) for result in tree_leaves(results)]
        args, kwargs = tree_map(on_host, (args, kwargs))
        submit("aten", self.op, lambda: self._on_the_cpu(args, kwargs, into))
        return results


def _is_redone(full_name):
    name = full_name.removeprefix("aten::")
    if name == full_name or (name.startswith(LAUNCH_NOTHING) and name != "unfold_backward"):
        return False
    return name in COMPOSITES or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")


def install():
    with warnings.catch_warnings(action="ignore"):  # Of replacing a kernel.
        for full_name in filter(_is_redone, torch._C._dispatch_get_all_op_names()):
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, name), overload or "default")
            _library.impl(op, Redone(op), "CUDA", with_keyset=True)
