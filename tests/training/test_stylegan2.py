import copy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.ndimage import convolve
from torch.nn.functional import conv2d, conv_transpose2d

from fastmcl import LossConfig, MCLHead, load_generator
from fastmcl.config.load import read_settings
from fastmcl.config.resolve import build_config, load_config
from fastmcl.engine.second_order import TracedLoss
from fastmcl.layers.low_pass import LowPass
from fastmcl.layers.minibatch_stddev import MinibatchStdDev
from fastmcl.models import dcgan
from fastmcl.models.stylegan2 import Discriminator, Generator, channels_by_side
from fastmcl.models.stylegan2.equalised import equalise
from fastmcl.models.stylegan2.modulated import ModulatedConv
from fastmcl.tasks.adversarial import lazy_phase
from fastmcl.tasks.penalties import PathLength, path_lengths, r1_penalty
from helpers.commands import SMALL_MODELS, settings
from helpers.engines import tiny_engine

WIDTHS = {4: 4, 8: 3, 16: 2}
TAPS = np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 64


def assert_gradient_matches_finite_differences(penalty, network):
    """Along a random direction in each parameter. The penalty sees the same random numbers every time."""

    def value():
        torch.manual_seed(1)
        return penalty()

    parameters = list(network.parameters())
    gradients = torch.autograd.grad(value(), parameters)
    assert sum(gradient.abs().max() > 1e-6 for gradient in gradients) >= len(parameters) // 2
    for parameter, gradient in zip(parameters, gradients, strict=True):
        direction, original, sides = torch.randn_like(parameter), parameter.data, []
        for sign in (1, -1):
            parameter.data = original + sign * 1e-7 * direction
            sides.append(value().item())
        parameter.data = original
        assert (sides[0] - sides[1]) / 2e-7 == pytest.approx((gradient * direction).sum().item(), rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("experts", [1, 2])
def test_r1_against_finite_differences(experts):
    body, head = Discriminator(3, WIDTHS).double(), MCLHead(4, 5, LossConfig(experts=experts)).double()
    equalise(head)
    real = torch.randn(4, 3, 16, 16, dtype=torch.float64)

    def penalty():
        return r1_penalty(lambda images: [head.score(body(images))], real)

    images = real.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(head(body(images)).topk(experts).values.mean(1).sum(), images)
    torch.testing.assert_close(penalty(), gradient.square().sum((1, 2, 3)).mean())
    assert_gradient_matches_finite_differences(penalty, torch.nn.ModuleList([body, head]))


def test_path_length_against_finite_differences():
    generator, noise = Generator(6, 3, WIDTHS, 2, mixing=0.9).double(), torch.randn(3, 6, dtype=torch.float64)
    for name, parameter in generator.named_parameters():
        if "noise_strength" in name:
            parameter.data.fill_(0.3)
    assert_gradient_matches_finite_differences(
        lambda: (path_lengths(generator, noise) - 0.2).square().mean(), generator
    )


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("case", ["r1", "r1 through BatchNorm", "path length"])
def test_the_penalties_gradients_are_those_of_pytorchs_own_second_derivative(case, traced):
    if case == "path length":
        network, batch = Generator(6, 3, WIDTHS, 2, mixing=0.9), torch.randn(3, 6)
    else:
        body = Discriminator(3, WIDTHS) if case == "r1" else dcgan.Discriminator(16, 3, 2)
        network, batch = torch.nn.ModuleList([body, MCLHead(body.feature_count, 5)]), torch.randn(4, 3, 16, 16)
    parameters, batch, upstream = list(network.double().parameters()), batch.double(), torch.tensor(3.0).double()
    for parameter in parameters:
        parameter.data += 0.1 * torch.randn_like(parameter)  # Noise strengths and biases start at zero.

    def penalty(batch):
        if case == "path length":
            return (path_lengths(network, batch) - 0.2).square().mean()
        return r1_penalty(lambda images: [network[1].score(network[0](images))], batch)

    def outcome(backpropagate):
        network.load_state_dict(start)
        network.zero_grad()
        torch.manual_seed(1)
        backpropagate()
        return [parameter.grad for parameter in parameters], copy.deepcopy(network.state_dict())

    start, loss = copy.deepcopy(network.state_dict()), lazy_phase(case, (), None, penalty, 1.0, 1).loss
    expected = outcome(lambda: penalty(batch).backward(upstream))
    if traced:
        compiled = TracedLoss(loss, parameters, partial(torch.compile, backend="aot_eager", fullgraph=True))
        compiled(upstream, torch.tensor(0), torch.randn_like(batch))
        found = outcome(lambda: compiled(upstream, torch.tensor(0), batch)[0].backward())
    else:
        found = outcome(lambda: loss(torch.tensor(0), batch)[0].backward(upstream))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)


def test_a_trained_generators_images_stay_in_range():
    generator, noise = Generator(6, 3, WIDTHS, 2, mixing=0.0), torch.randn(8, 6)
    unclamped = generator(noise)
    assert unclamped.abs().max() > 1 and torch.equal(generator.eval()(noise), unclamped.clamp(-1, 1))


def test_the_path_length_target_is_a_running_mean():
    penalty, lengths = PathLength(), torch.tensor([100.0, 300.0])
    assert penalty(lengths).item() == pytest.approx((98**2 + 298**2) / 2)
    penalty(lengths)
    assert penalty.mean.item() == pytest.approx(2 + 0.01 * 198)


@pytest.mark.parametrize(("kernel", "demodulate", "up"), [(3, True, False), (3, True, True), (1, False, False)])
def test_modulated_convolution_against_its_per_sample_definition(kernel, demodulate, up):
    layer = ModulatedConv(6, 4, 5, kernel, demodulate=demodulate, up=up).double()
    x, styles = torch.randn(3, 4, 8, 8, dtype=torch.float64), torch.randn(3, 6, dtype=torch.float64)
    expected = []
    for sample, scales in zip(x, layer.affine(styles), strict=True):
        weight = layer.weight / (4 * kernel**2) ** 0.5 * scales[:, None, None]
        if demodulate:
            weight = weight / (weight.square().sum((1, 2, 3), keepdim=True) + 1e-8).sqrt()
        if up:
            enlarged = conv_transpose2d(sample, weight.transpose(0, 1), stride=2)
            expected.append(conv2d(enlarged[:, None], torch.tensor(4 * TAPS)[None, None], padding=1)[:, 0])
        else:
            expected.append(conv2d(sample, weight, padding=kernel // 2))
    found, expected, parameters = layer(x, layer.modulation(styles)), torch.stack(expected), list(layer.parameters())
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, parameters, upstream) for y in (found, expected)), rtol=1e-5, atol=1e-5
    )


def test_batched_styles_give_the_same_images_and_gradients():
    generator = Generator(6, 3, {4: 8, 8: 5, 16: 3}, 1, 0.9).double()
    styles, results = torch.randn(2, 6, 6, dtype=torch.float64, requires_grad=True), []
    for generator.batch_styles in (False, True):
        images = generator.synthesise(styles, fresh_noise=False)
        (first,) = torch.autograd.grad(images.square().sum(), styles, create_graph=True)
        results.append([images, first, *torch.autograd.grad(first.square().sum(), [*generator.stages.parameters()])])
    torch.testing.assert_close(*results)


def test_a_joint_batch_keeps_the_minibatch_deviations_apart():
    body, (real, fake) = Discriminator(3, {4: 4, 8: 4}).double(), torch.randn(10, 3, 8, 8).double().split([4, 6])
    apart = torch.cat([body(real), body(fake)])
    torch.testing.assert_close(body(torch.cat([real, fake]), first_samples=4), apart)
    assert not torch.allclose(body(torch.cat([real, fake])), apart)


@pytest.mark.parametrize(
    ("padding", "stride", "transposed"), [(1, 1, False), (2, 1, False), (1, 2, False), (1, 2, True)]
)
def test_the_filter_has_true_first_and_second_derivatives(padding, stride, transposed):
    low_pass = LowPass(2, padding, stride=stride, transposed=transposed)
    x = torch.randn(1, 2, 6, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(low_pass, x) and torch.autograd.gradgradcheck(lambda x: low_pass(x) ** 3, x)


def test_filtered_resampling_matches_scipy():
    x = torch.randn(1, 1, 8, 8, dtype=torch.float64)
    assert np.allclose(LowPass(1, 1, stride=2)(x)[0, 0], convolve(x[0, 0], TAPS, mode="constant")[::2, ::2])
    spaced = np.zeros((16, 16))
    spaced[1::2, 1::2] = x[0, 0]
    assert np.allclose(LowPass(1, 1, 4.0, 2, transposed=True)(x)[0, 0], convolve(spaced, 4 * TAPS, mode="constant"))


@pytest.mark.parametrize("size", [32, 1024])
def test_sizes(size):
    widths = channels_by_side(size, 8, 8)
    images = Generator(4, 3, widths, 1, 0.9)(torch.randn(1, 4))
    assert images.shape == (1, 3, size, size) and Discriminator(3, widths)(images).shape == (1, 8)
    assert list(channels_by_side(1024, 512, 32).values()) == [512, 512, 512, 512, 256, 128, 64, 32, 16]


def test_minibatch_deviation():
    x = torch.randn(8, 3, 4, 4)
    extra = MinibatchStdDev()(x)[:, 3]
    for first in (0, 1):
        torch.testing.assert_close(extra[first::2], x[first::2].std(0, correction=0).mean().expand(4, 4, 4))


def test_style_mixing_switches_once_and_only_in_training():
    generator, noise = Generator(6, 3, WIDTHS, 2, mixing=0.7), torch.randn(4000, 6)
    switches = generator.styles(noise).diff(dim=1).any(2)
    assert (
        switches.sum(1).max() == 1 and switches.any(0).all() and switches.sum() / 4000 == pytest.approx(0.7, abs=0.03)
    )
    assert not generator.eval().styles(noise).diff(dim=1).any()


def test_lazy_phases_run_on_their_steps_with_the_optimiser_corrected():
    with tiny_engine({"penalty.r1": 3.0}, "photos") as engine:
        for name, share in (("r1", 16 / 17), ("discriminator", 16 / 17), ("generator", 4 / 5), ("path_length", 4 / 5)):
            (group,) = engine.state.optimizers[name].param_groups
            assert (group["lr"], *group["betas"]) == pytest.approx((0.0025 * share, 0, 0.99**share))
        for _ in range(17):
            engine.step()
        state, statistics = engine.state.snapshot(), engine.take_statistics()
    assert state["adam.head.bias.step"] == 17 + 2 and state["adam.generator.constant.step"] == 17 + 5
    assert statistics["r1.loss"] == pytest.approx(3 / 2 * 16 * statistics["r1.penalty"])
    assert statistics["path_length.loss"] == pytest.approx(2 * 4 * statistics["path_length.penalty"])


@pytest.mark.parametrize(
    ("size", "ranks", "batch", "r1"),
    [(256, 1, 16, 0.8192), (256, 8, 64, 0.2048), (1024, 8, 32, 6.554), (32, 3, 63, 0.003251)],
)
def test_photos_derives_its_settings(size, ranks, batch, r1):
    config = build_config(read_settings("photos") | {"data.size": size}, ranks)
    assert (config.train.batch, config.train.latent_batch, config.penalty.r1) == (batch, batch, r1)
    assert config.train.ema ** (10_000 / 32) == pytest.approx(0.5, abs=1e-3) and config.augment.adaptive


def test_derived_settings_survive_a_resume_and_truncation_narrows_the_samples(fastmcl, tiny):
    small = {k: v for k, v in SMALL_MODELS["stylegan2"].items() if "batch" not in k}
    train = ["train", "photos", *tiny[1:3], *settings(small), "--device", "cpu", "--resume", "run"]
    fastmcl(*train, "--steps", 1, "--set", "train.batch=4")
    fastmcl(*train, "--steps", 2)
    assert load_config(Path("run/config.toml")).train.latent_batch == 4
    spreads = []
    for psi in (1, 0.5, 0):
        fastmcl("sample", "run", "--truncation", psi, "--out", "a.npy")
        spreads.append(np.load("a.npy").std(axis=0).mean())
    assert spreads[0] > spreads[1] > 5 * spreads[2]
    generator, noise = load_generator("run"), torch.randn(2, 8)
    assert torch.equal(generator(noise), generator(noise))
    assert not torch.equal(generator(noise), generator(noise, fresh_noise=True))
