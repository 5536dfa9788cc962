import copy
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    """A CUDA graph's rules on a CPU: the same operators are replayed on the same memory, and no Python runs again."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operator.tags, f"{operator} would wait for the device"
        assert torch.Tag.dynamic_output_shape not in operator.tags, f"{operator} would wait for the device"
        result = operator(*args, **kwargs or {})
        if operator.namespace != "profiler":
            self.calls.append((operator, copy.copy(args), kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        made = {}

        def current(tensor):
            return made.get(id(tensor), tensor)

        for operator, args, kwargs, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, current, (args, kwargs))
            results = tree_leaves(operator(*args, **kwargs))
            made |= {id(old): new for old, new in zip(tree_leaves(recorded), results, strict=True)}


class TapeCapturer:
    def __init__(self, device): ...

    side_stream = nullcontext

    def capture(self, step):
        with Tape() as tape:
            step()
        return tape.replay
