import copy

import pytest
import torch
from torch import nn

from fastmcl.engine.triton_adam import FlatWeights, TritonAdam
from fastmcl.errors import UserError


def network():
    """Tensors of one value, of part of a block and of two blocks and a bit, one of them channels-last."""
    layers = nn.Sequential(nn.Conv2d(21, 23, 3), nn.BatchNorm2d(23), nn.Linear(5, 1))
    return layers.to(memory_format=torch.channels_last)


def triton_adam(live, average=None, copy_dtype=None, **settings):
    flat = FlatWeights({"net": live}, {} if average is None else {"net": average}, copy_dtype)
    parameters = list(live.parameters())
    return flat, TritonAdam([{"params": parameters, "networks": ["net"] * len(parameters), **settings}], flat)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("betas", "weight_decay"), [((0.5, 0.999), 0.0), ((0.0, 0.9), 0.1)])
def test_against_float64(betas, weight_decay, dtype, device):
    live = network().to(device)
    average, exact, exact_average = copy.deepcopy(live), copy.deepcopy(live).double(), copy.deepcopy(live).double()
    settings = {"lr": 0.01, "betas": betas, "weight_decay": weight_decay}
    flat, optimizer = triton_adam(live, average, dtype, average_decay=0.3, average_ramp=9, **settings)
    flat.keep_gradients_narrow()
    reference = torch.optim.Adam(exact.parameters(), **settings)
    for step in range(6):
        for (name, ours), theirs in zip(live.named_parameters(), exact.parameters(), strict=True):
            gradient = torch.randn_like(ours, dtype=dtype if name == "0.weight" else None)
            skipped = name == "2.bias" and step == 2  # Its own step count then lags.
            ours.grad, theirs.grad = (None, None) if skipped else (gradient, gradient.double())
        optimizer.step(torch.tensor(step, device=device), ["net"])
        reference.step()
        for mean, weight in zip(exact_average.parameters(), exact.parameters(), strict=True):
            mean.data.lerp_(weight.data, max(0.7, 9 / (step + 10)))

    for found, expected in ((live, exact), (average, exact_average)):
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=3e-7, check_dtype=False)
    for ours, theirs in zip(live.parameters(), exact.parameters(), strict=True):
        for name, value in flat.moments(ours).items():
            expected = reference.state[theirs][name].to(value).expand_as(value)
            torch.testing.assert_close(value, expected, rtol=1e-5, atol=1e-6)
    weights = [live[0].weight, live[2].weight]
    with flat.copies_in_use():
        assert all(map(torch.equal, [live[0].weight, live[2].weight], [weight.to(dtype) for weight in weights]))
        assert live[0].weight.dtype == dtype and live[1].weight.dtype == torch.float32
    assert live[0].weight is weights[0]


def test_loss_scaling_is_undone_and_an_overflow_skips_the_step(device):
    live = nn.Linear(3, 2, device=device)
    flat, optimizer = triton_adam(live, lr=0.1, betas=(0.5, 0.9))
    scaler, before = torch.amp.GradScaler(device, init_scale=1024), live.weight.clone()
    for slope, steps in ((torch.inf, 0), (3.0, 1)):
        optimizer.zero_grad()
        scaler.scale(live.weight.sum() + slope * live.bias.sum()).backward()
        scaler.step(optimizer, torch.tensor(0, device=device), [])
        scaler.update()
        torch.testing.assert_close(live.weight, before - 0.1 * steps)
        moments = flat.moments(live.bias)
        assert moments["step"].tolist() == [steps] and moments["exp_avg"].tolist() == [1.5 * steps] * 2


def test_a_parameter_that_has_left_the_buffer_is_refused(device):
    live = nn.Linear(3, 2, device=device)
    _, optimizer = triton_adam(live, lr=0.1, betas=(0.5, 0.9))
    live.weight.data = live.weight.data.clone()
    with pytest.raises(UserError, match="triton_adam = false"):
        optimizer.step(torch.tensor(0, device=device), [])
