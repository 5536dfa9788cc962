"""torch's optimisers, less the wrappers that hide their methods from Dynamo, which takes a second or two to import.

They are for code that is never traced.
"""

from inspect import unwrap

import torch


class _Unwrapped(torch.optim.Optimizer):
    add_param_group = unwrap(torch.optim.Optimizer.add_param_group)
    zero_grad = unwrap(torch.optim.Optimizer.zero_grad)


class EagerAdam(_Unwrapped, torch.optim.Adam):
    step = torch.no_grad()(unwrap(torch.optim.Adam.step))


class EagerLBFGS(_Unwrapped, torch.optim.LBFGS):
    pass
