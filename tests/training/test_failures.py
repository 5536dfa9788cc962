"""A failure in a compiled loss is blamed on the compiler only if the loss works without it."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fastmcl.engine.compiler import compiled
from fastmcl.engine.second_order import TracedLoss
from fastmcl.errors import UserError
from fastmcl.training.assemble import engine_config_for
from helpers.engines import tiny_config


def first_call(second_order, fault):
    weight = torch.nn.Parameter(torch.ones(3))
    config = engine_config_for(tiny_config({"engine.compile": True}), torch.device("cpu"))

    def loss(x):
        return fault(x * weight).sum(), {}

    if second_order:
        return TracedLoss(loss, [weight], lambda graph: compiled(graph, config))(torch.ones(()), torch.ones(3))
    return compiled(loss, config)(torch.ones(3))


@pytest.mark.parametrize("second_order", [False, True])
def test_a_mistake_in_the_loss_is_raised_as_it_is(second_order, traced_only):
    with pytest.raises(RuntimeError, match="must match the size"):
        first_call(second_order, lambda x: x + torch.ones(2))


@pytest.mark.parametrize("second_order", [False, True])
def test_a_loss_that_only_cannot_be_traced_is_told_the_switch(second_order, traced_only):
    with pytest.raises(UserError, match=r"engine\.compile = false"):
        first_call(second_order, lambda x: x if x.sum() > 0 else -x)


def test_the_compilers_own_error_is_named(monkeypatch):
    def backend(graph, inputs):
        raise OSError("no space left")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=backend))
    with pytest.raises(UserError, match="OSError: no space left"):
        first_call(False, lambda x: x)


def test_running_out_of_memory_while_tracing_stays_what_it_is(traced_only):
    def needs_more_when_traced(x):
        if get_proxy_mode() is not None:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    with pytest.raises(torch.OutOfMemoryError):
        first_call(True, needs_more_when_traced)
