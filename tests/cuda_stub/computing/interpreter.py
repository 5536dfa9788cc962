"""Triton's interpreter at the GPU's addresses, with true bf16 arithmetic and its programs in a shuffled order."""

import inspect
import itertools
import random

import numpy as np
import triton.language as tl
from cuda_stub.computing.tape import on_host, submit
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

shuffle = random.Random(0).shuffle
_stock_binary_op, _stock_atomic = InterpreterBuilder.binary_op, InterpreterBuilder.create_atomic_rmw


def _values(handle):
    """The interpreter holds a bf16 as its 16 bits."""
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _cast(builder, source, dtype, *_):
    values = _values(source)
    if dtype.scalar != tl.bfloat16:
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, nearest).astype(np.uint16), tl.bfloat16)


def _binary_op(builder, left, right, op):
    if left.dtype.scalar != tl.bfloat16:
        return _stock_binary_op(builder, left, right, op)
    result = op(_values(left), _values(right))
    if result.dtype == bool:
        return TensorHandle(result, tl.int1)
    return _cast(builder, TensorHandle(result, tl.float32), tl.bfloat16)


def _atomic(builder, op, pointer, value, mask, *rest):
    """The interpreter reads a broadcast operand as if it were dense."""
    dense = (TensorHandle(np.ascontiguousarray(handle.data), handle.dtype) for handle in (pointer, value, mask))
    return _stock_atomic(builder, op, *dense, *rest)


def _argument(value):
    return interpreter._tuple_create(value, map(_argument, value)) if isinstance(value, tuple) else on_host(value)


def _run_programs(executor, arguments):
    scopes = [interpreter._patch_lang(function) for function in (executor.fn, tl.standard.cdiv.fn)]
    try:
        constant = executor.constexprs
        named = {name: x if name in constant else interpreter._implicit_cvt(x) for name, x in arguments.items()}
        grid = (*executor.grid, 1, 1)[:3]
        interpreter.interpreter_builder.set_grid_dim(*grid)
        programs = list(itertools.product(*map(range, grid)))
        shuffle(programs)
        for program in programs:
            interpreter.interpreter_builder.set_grid_idx(*program)
            executor.fn(**named)
    finally:
        for scope in reversed(scopes):
            scope.restore()


def _launch(executor, *args, **options):
    kwargs = {name: value for name, value in options.items() if name in executor.arg_names}
    arguments = {name: _argument(x) for name, x in inspect.getcallargs(executor.fn, *args, **kwargs).items()}
    name = executor.fn.__name__
    submit("inductor" if name.startswith("triton_") else "kernels", name, lambda: _run_programs(executor, arguments))


def install():
    np.seterr(all="ignore")  # Masked lanes hold anything.
    # The checks assert nothing outside debug mode, and triple the cost of integer arithmetic.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.binary_op, InterpreterBuilder.create_atomic_rmw = _binary_op, _atomic
    interpreter.GridExecutor.__call__ = _launch
    # The launch has patched the language already, and doing so at every call takes most of the time.
    interpreter.InterpretedFunction.__call__ = lambda function, *args, **kwargs: function.rewrite()(*args, **kwargs)
