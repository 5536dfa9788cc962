"""Faults that only a GPU would show, to plant in the trainer. The computing stub must catch each."""

import torch
import triton
import triton.language as tl
from cuda_stub.computing import interpreter
from cuda_stub.computing.tape import STUB

from fastmcl.data.batches import ArrayBatches
from fastmcl.engine.engine import Engine
from fastmcl.engine.triton_adam import FlatWeights


def after(owner, name, action):
    method = getattr(owner, name)

    def patched(self, *arguments, **options):
        method(self, *arguments, **options)
        action(self, *arguments)

    setattr(owner, name, patched)


def stale_address():
    """Each batch is right, but in new memory."""
    after(ArrayBatches, "stage", lambda self, step: setattr(self, "_batch", [x.clone() for x in self._batch]))


def frozen_number():
    """The step that the schedules read is right, but comes from the host."""
    run = Engine._run

    def patched(self, *arguments):
        self._step.fill_(self.steps_done)
        run(self, *arguments)

    Engine._run = patched


def stale_copy():
    """Adam leaves the layers' 16-bit weights as they were."""

    def forget_copies(self, *_):
        self.slots = {weight: slot._replace(copied=False) for weight, slot in self.slots.items()}

    after(FlatWeights, "__init__", forget_copies)


@triton.jit
def _chained_kernel(x, passed, size, BLOCK: tl.constexpr):
    """Multiplies by 1, if each program runs after the one before it has passed that on."""
    program = tl.program_id(0)
    factor = tl.load(passed + program)
    tl.store(passed + program + 1, factor)
    cells = program * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + cells, tl.load(x + cells, mask=cells < size) * factor, mask=cells < size)


def ordered_programs():
    def chain(self, phase, *_):
        gradient, programs = next(iter(self.state.trained[phase.updates[0]].values())).grad, 8
        passed = (torch.arange(programs + 1, device=gradient.device) == 0).float()
        block = triton.next_power_of_2(triton.cdiv(gradient.numel(), programs))
        _chained_kernel[(programs,)](gradient, passed, gradient.numel(), BLOCK=block)

    after(Engine, "backpropagate", chain)


def ordered_programs_run_in_order():
    ordered_programs()
    interpreter.shuffle = lambda programs: None


def unknown_launch():
    """A kernel from outside ATen and Triton, as a CUDA extension's is."""
    after(Engine, "backpropagate", lambda *_: STUB.cudaMemsetAsync(0, 0, 0, 0))


FAULTS = {
    fault.__name__: fault
    for fault in (
        stale_address, frozen_number, stale_copy, ordered_programs, ordered_programs_run_in_order, unknown_launch,
    )
}  # fmt: skip
