"""The stub's NCCL calls back here, and gloo exchanges the values at the same addresses."""

import ctypes
import functools

import torch
import torch.distributed as dist
from cuda_stub.computing.tape import STUB, submit

DTYPES = {0: torch.int8, 1: torch.uint8, 2: torch.int32, 4: torch.int64, 6: torch.float16, 7: torch.float32}
DTYPES |= {8: torch.float64, 9: torch.bfloat16}
REDUCTIONS = {0: dist.ReduceOp.SUM, 2: dist.ReduceOp.MAX, 3: dist.ReduceOp.MIN}


@functools.cache
def _group():
    store = dist.PrefixStore("stub", dist.distributed_c10d._get_default_store())
    return dist.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size())


def _exchange(name, source, target, count, dtype, argument):
    def at(address, count):
        return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)

    values = at(source, count).clone()
    if name == "all_gather":
        _group().allgather([list(at(target, count * _group().size()).split(count))], [values]).wait()
        return
    work = (
        _group().allreduce(values, REDUCTIONS[argument])
        if name == "all_reduce"
        else _group().broadcast(values, argument)
    )
    work.wait()
    at(target, count).copy_(values)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_size_t] * 3, ctypes.c_int, ctypes.c_int)
def _collective(name, source, target, count, dtype, argument):
    """`argument` is a reduction or a root. ctypes prints an exception and returns 0, which the stub logs."""
    submit("nccl", name, functools.partial(_exchange, name.decode(), source, target, count, DTYPES[dtype], argument))
    return 1


def install():
    STUB.stub_redo_collectives(_collective)
