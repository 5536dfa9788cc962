"""Makes the stub GPU compute. Its memory is host memory, so every launch can be done again there.

    aten       each ATen op, by the CPU's kernel at the same addresses
    triton     each Triton kernel, ours and those that Inductor wrote for CUDA, by the interpreter in a shuffled order
    nccl       each collective, by gloo
    tape       a CUDA graph is a list of those jobs, with raw addresses and frozen numbers

The stub logs any other launch as the fault UNREDONE. It cannot see races inside a program, PTX, cuDNN's or NCCL's own
code, Philox offsets or time. Random numbers come from the CPU's generator, so a run on the CPU draws the same ones.
"""

import torch
from cuda_stub.computing import aten, inductor, interpreter, nccl, tape


def install():
    """In a process that has the stub's environment, and TRITON_INTERPRET=1."""
    torch.cuda.init()
    for part in (tape, aten, interpreter, inductor, nccl):
        part.install()
