"""The op under opcheck, torch.compile and CUDA graphs, and what it launches and reads."""

import collections

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from fastmcl import LossConfig, discriminator_loss
from fastmcl.loss import fused
from helpers.losses import EVERY_TERM, assert_close, evaluate, random_inputs

CONFIG = LossConfig(**EVERY_TERM)
SETTINGS = ("bce", False, 2, "mean", 0.8, 0.5, [0.3, 0.7, 0.05, 0.02, 0.04, 0.9])


@pytest.mark.parametrize("form", ["dense", "channels-last patches", "logits", "fake only", "two maps"])
def test_opcheck(form, device):
    real, fake, weight, bias = random_inputs(spatial=(3,) if "patches" in form else (), device=device).values()
    if "patches" in form:
        real = real.mT.contiguous().mT
    dense, logits = (real, fake, weight, bias), (real, fake, None, None)
    maps = {"logits": [logits], "fake only": [(None, *dense[1:])], "two maps": [logits, dense]}.get(form, [dense])
    tensors = [x for inputs in maps for x in inputs if x is not None]
    present = [x is not None for inputs in maps for x in (*inputs, None)]
    fake_labels = torch.arange(7, device=device) % 4 if form == "two maps" else None
    arguments = (present, None, fake_labels, torch.tensor(0.5, device=device), None, *SETTINGS)
    torch.library.opcheck(torch.ops.fastmcl.loss, ([x.clone().requires_grad_() for x in tensors], *arguments))

    outputs, backward_inputs = fused.loss_op(tensors, *arguments), []
    for index, inputs in enumerate(maps):
        loss, _, log_share, _, *saved = outputs[index * fused.OUTPUTS :][: fused.OUTPUTS]
        backward_inputs += [*inputs, loss, log_share, *saved]
    wanted = [x is not None for inputs in maps for x in inputs]
    torch.library.opcheck(torch.ops.fastmcl.loss_backward, (backward_inputs, wanted, 0.5))


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("side", "dtype"), [("discriminator", torch.float32), ("generator", torch.bfloat16)])
def test_compiles_as_one_graph_under_autocast(side, dtype, backend, device):
    inputs = random_inputs(spatial=(2, 3), dtype=dtype, device=device)
    options = {"balance_scale": 0.5, "wanted": ("weight", "bias") if dtype == torch.bfloat16 else tuple(inputs)}

    def compiled(function):
        return torch.autocast(device, dtype=torch.bfloat16)(torch.compile(function, fullgraph=True))

    expected = evaluate(side, inputs, CONFIG, backend, **options)
    assert_close(evaluate(side, inputs, CONFIG, backend, wrap=compiled, **options), expected)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("as_tensor", [True, False])
def test_changing_a_scale_does_not_recompile(as_tensor, backend, device):
    inputs = random_inputs(device=device)
    counter = CompileCounterWithBackend("aot_eager")

    def loss(scale):
        return discriminator_loss(*inputs.values(), CONFIG, balance_scale=scale, lcnn_scale=scale, backend=backend).loss

    compiled = torch.compile(loss, backend=counter, fullgraph=True)
    graphs = []
    for value in (0.9, 0.8, 0.7, 0.6, 0.5):
        scale = torch.tensor(value, device=device) if as_tensor else value
        torch.testing.assert_close(compiled(scale), loss(value))
        graphs.append(counter.frame_count)
    # Dynamo takes any float argument for a constant until it has seen it change once.
    assert graphs[-1] == (1 if as_tensor else graphs[1])


class TorchWork(TorchDispatchMode):
    """Records the torch ops that would launch a kernel, inside the custom ops too."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastmcl":
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **(kwargs or {}))
        if not op.is_view and "empty" not in op.name():
            self.ops.append(op.name())
        return op(*args, **(kwargs or {}))


def dcgan_step(device, scale):
    leaves = [
        x.requires_grad_() for x in random_inputs(64, 128, 8192, 10, dtype=torch.bfloat16, device=device).values()
    ]
    seed = torch.ones((), device=device)

    def step():
        loss = discriminator_loss(*leaves, CONFIG, balance_scale=scale, lcnn_scale=2.0, backend="triton").loss
        return loss.detach(), *torch.autograd.grad(loss, leaves, seed)

    return leaves, step


@pytest.mark.skipif(torch.cuda.is_available(), reason="watches the interpreter")
def test_three_launches_read_the_features_once_each_way(monkeypatch):
    from torch.utils._python_dispatch import _disable_current_modes
    from triton.runtime import interpreter

    (real, fake, *_), step = dcgan_step("cpu", torch.tensor(0.5))
    launches, reads = [], collections.Counter()
    run, load = interpreter.InterpretedFunction.run, interpreter.InterpreterBuilder.create_masked_load

    def counting_run(self, *args, **kwargs):
        launches.append(self.fn.__name__)
        with _disable_current_modes():
            return run(self, *args, **kwargs)

    def counting_load(self, pointers, mask, *args):
        read = pointers.data[mask.data]
        for x in (real, fake):
            reads[launches[-1]] += int(((read >= x.data_ptr()) & (read < x.data_ptr() + x.nbytes)).sum())
        return load(self, pointers, mask, *args)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", counting_run)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", counting_load)
    with TorchWork() as work:
        step()
    assert launches == ["project_kernel", "terms_kernel", "gradients_kernel"]
    assert work.ops == []
    assert reads == {"project_kernel": 192 * 8192, "terms_kernel": 0, "gradients_kernel": 192 * 8192}


@pytest.mark.gpu
def test_three_launches_and_no_synchronisation_on_a_card():
    _, step = dcgan_step("cuda", torch.tensor(0.5, device="cuda"))
    step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert kernels == ["project_kernel", "terms_kernel", "gradients_kernel"]


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_inputs_and_scales():
    scale = torch.tensor(0.5, device="cuda")
    leaves, step = dcgan_step("cuda", scale)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    leaves[0].detach().normal_()
    scale.fill_(3.0)
    graph.replay()
    assert all(torch.equal(a, b) for a, b in zip(captured, step(), strict=True))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_runs_on_the_tensors_own_card():
    inputs = random_inputs(device="cuda:1")
    assert_close(evaluate("discriminator", inputs, CONFIG, "auto"), evaluate("discriminator", inputs, CONFIG, "torch"))
