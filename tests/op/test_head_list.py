"""Several feature maps at once, against each head on its own in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from fastmcl import LossConfig, MCLHead, MCLLoss
from fastmcl.loss import fused
from fastmcl.loss.head_list import MCLHeadList, discriminator_losses, generator_losses
from helpers.losses import EVERY_TERM, error, random_inputs

CONFIG = LossConfig(tau=0.5, **EVERY_TERM)
# Features, heads and positions. With no features the map holds the logits.
SMALL = [(6, 4, ()), (None, 3, (5,)), (20, 7, (2, 3))]
MIXED = [(70, 4, ()), (5, 1, (3,)), (None, 5, (2, 2)), (20, 10, (9, 9)), (20, 256, ()), (3, 17, (2, 1, 2))]
each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])


def build(shapes, backend, device, config=CONFIG, dtypes=(torch.float32,)):
    """Heads, with weights that their features' type can hold, and their real and fake maps."""
    heads, real, fake = MCLHeadList(), [], []
    for seed, (width, count, spatial) in enumerate(shapes):
        dtype = dtypes[seed % len(dtypes)]
        inputs = random_inputs(3, 4, width or count, count, spatial, dtype, device, seed)
        head = MCLLoss(count, config, backend=backend)
        if width:
            head = MCLHead(width, count, config, bias=seed != 1, backend=backend, patches=True)
            head.load_state_dict({"weight": inputs["weight"].to(dtype), "bias": inputs["bias"]}, strict=False)
        heads.append(head.to(device))
        real.append(inputs["real"].requires_grad_())
        fake.append(inputs["fake"].requires_grad_())
    return heads, real, fake


def in_float64(heads, real, fake):
    heads = copy.deepcopy(heads).double()
    for head in heads:
        head.backend = "torch"
    return heads, *([x.detach().double().requires_grad_() for x in maps] for maps in (real, fake))


def together(heads, real, fake, labels=None, fake_labels=None):
    first = heads.discriminator_loss(real, fake, labels=labels, fake_labels=fake_labels, balance_scale=0.5)
    return first, heads.generator_loss(fake, labels=fake_labels)


def one_by_one(heads, real, fake, labels=None, fake_labels=None):
    options = {"labels": labels, "fake_labels": fake_labels, "balance_scale": 0.5}
    first = [head.discriminator_loss(r, f, **options) for head, r, f in zip(heads, real, fake, strict=True)]
    second = [head.generator_loss(f, labels=fake_labels) for head, f in zip(heads, fake, strict=True)]
    return [(sum(output.loss for output in outputs), outputs) for outputs in (first, second)]


def results(losses, heads, real, fake, objective=lambda loss, maps: -2.5 * loss, **options):
    """Every output and gradient of both sides, and the remembered shares, by name."""
    found, leaves = {}, [x for x in (*real, *fake, *heads.parameters()) if x.requires_grad]
    for side, (loss, maps) in enumerate(losses(heads, real, fake, **options)):
        grads = torch.autograd.grad(objective(loss, maps), leaves, allow_unused=True, retain_graph=True)
        found |= {f"grad {side} {index}": grad for index, grad in enumerate(grads) if grad is not None}
        found[f"loss {side}"] = loss
        for index, output in enumerate(maps):
            named = {"loss": output.loss, "log_share": output.log_share, "counts": output.counts, **output.terms}
            found |= {f"{name} {side} {index}": value for name, value in named.items()}
    return found | {f"q {index}": head.log_share for index, head in enumerate(heads)}


def check(heads, real, fake, losses=together, **options):
    exact = results(one_by_one, *in_float64(heads, real, fake), **options)
    found = results(losses, heads, real, fake, **options)
    assert found.keys() == exact.keys()
    for name, value in found.items():
        rounding = torch.finfo(value.dtype).eps / 2 if value.is_floating_point() else 0
        assert error(name, value, exact[name]) <= rounding + 3e-5, name


def some_labels(device):
    return {"labels": torch.tensor([2, 0, 2], device=device), "fake_labels": torch.tensor([1, 1, 0, 2], device=device)}


@pytest.fixture
def launches(monkeypatch):
    """The number of maps in each call of the kernels."""
    counts, run_forward = [], fused.run_forward

    def counting(tensors, present, *settings):
        counts.append(len(present) // fused.INPUTS)
        return run_forward(tensors, present, *settings)

    monkeypatch.setattr(fused, "run_forward", counting)
    return counts


@each_backend
def test_maps_of_any_sizes_and_types(backend, device):
    check(*build(MIXED, backend, device, dtypes=(torch.float32, torch.bfloat16, torch.float32, torch.float16)))


@each_backend
@pytest.mark.parametrize(("kind", "reduction"), [("hinge", "mean"), ("lsgan", "sum")])
def test_given_experts_apply_to_every_map(kind, reduction, backend, device):
    config = LossConfig(kind=kind, reduction=reduction, **EVERY_TERM)
    check(*build(SMALL, backend, device, config), **some_labels(device))


@pytest.mark.parametrize("with_total", [False, True])
def test_each_maps_own_loss_has_its_gradient(with_total, device):
    def objective(loss, maps):
        return 3 * maps[2].loss - maps[1].loss + (loss if with_total else 0)

    check(*build(SMALL, "triton", device), objective=objective)


def test_parts_may_be_frozen(device):
    heads, real, fake = build(SMALL, "triton", device)
    for frozen in (*heads[0].parameters(), real[0], fake[0], real[1], heads[2].weight, fake[2]):
        frozen.requires_grad_(False)
    exact_heads, *exact_maps = in_float64(heads, real, fake)
    expected = exact_heads.discriminator_loss(*exact_maps).loss
    expected = torch.autograd.grad(expected, (exact_maps[1][1], exact_maps[0][2], exact_heads[2].bias))
    found = torch.autograd.grad(heads.discriminator_loss(real, fake).loss, (fake[1], real[2], heads[2].bias))
    torch.testing.assert_close(found, tuple(grad.float() for grad in expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_more_groups_of_rows_than_one_tile_adds_up(dtype, device):
    from fastmcl_kernels.add_groups import launch_add_groups

    partials = [torch.randn(shape, device=device) for shape in ((70, 3, 50), (2, 1), (33, 64))]
    totals = launch_add_groups(partials, [partial[0].to(dtype) for partial in partials])
    torch.testing.assert_close(totals, [partial.double().sum(0).to(dtype) for partial in partials])


def test_more_maps_than_one_launch_takes(launches, monkeypatch, device):
    monkeypatch.setattr(fused, "MOST_MAPS", 2)
    check(*build(SMALL, "triton", device))
    assert launches == [2, 1, 2, 1]


@each_backend
def test_the_halves_add_up_and_only_the_real_one_moves_q(backend, device):
    heads, real, fake = build(SMALL, backend, device)
    apart = heads.discriminator_loss(None, fake).loss
    assert all(len(head.log_share.unique()) == 1 for head in heads)
    apart = apart + heads.discriminator_loss(real, None).loss
    assert all(len(head.log_share.unique()) > 1 for head in heads)
    torch.testing.assert_close(apart, heads.discriminator_loss(real, fake).loss)


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_separate_heads_keep_their_spectral_norm_and_share_launches(normalise, launches, device):
    heads, real, fake = build(SMALL[::2], "triton", device)
    for head in heads:
        normalise(head)

    def losses(heads, real, fake):
        separate = tuple(heads)
        return discriminator_losses(separate, real, fake, balance_scale=0.5), generator_losses(separate, fake)

    check(heads, real, fake, losses)
    assert launches == [2, 2]


class Doubled(MCLHead):
    def generator_loss(self, fake, **options):
        output = super().generator_loss(fake, **options)
        return output._replace(loss=2 * output.loss)


@pytest.mark.parametrize("difference", ["config", "mode", "subclass", "repeated"])
def test_heads_that_cannot_share_launches_each_give_their_own_loss(difference):
    heads, real, fake = build([SMALL[0]] * 2, "torch", "cpu")
    others = {"config": MCLHead(6, 4), "mode": heads[1].eval(), "subclass": Doubled(6, 4, CONFIG), "repeated": heads[0]}
    heads[1] = others[difference]
    check(heads, real, fake)


@pytest.mark.parametrize(
    ("compiler", "backend"),
    [
        ("aot_eager", "triton"),
        *(pytest.param("inductor", name, marks=pytest.mark.slow) for name in ("torch", "triton")),
    ],
)
def test_both_sides_compile_as_one_graph(compiler, backend, device):
    def losses(heads, real, fake, **options):
        def discriminator():
            return heads.discriminator_loss(real, fake, balance_scale=0.5, **options)

        def generator():
            return heads.generator_loss(fake, labels=options["fake_labels"])

        return [torch.compile(side, fullgraph=True, backend=compiler)() for side in (discriminator, generator)]

    with torch._functorch.config.patch(donated_buffer=False):
        check(*build(SMALL, backend, device), losses, **some_labels(device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_generator_loss_keeps_the_q_that_it_first_used(reentrant):
    heads, real, fake = build(SMALL, "torch", "cpu")
    heads.discriminator_loss(real, None)
    expected = torch.autograd.grad(heads.generator_loss(fake).loss, fake)
    loss = checkpoint(lambda *maps: heads.generator_loss(maps).loss, *fake, use_reentrant=reentrant)
    heads.discriminator_loss([-x for x in real], None)
    loss.backward()
    torch.testing.assert_close(tuple(x.grad for x in fake), expected, rtol=0, atol=0)


def test_from_layers_starts_at_each_layer():
    layers = [nn.Linear(6, 1), nn.Conv1d(3, 1, 3), nn.Conv2d(3, 1, (3, 1))]
    maps = [torch.randn(shape) for shape in ((2, 6), (2, 3, 5), (2, 3, 4, 2))]
    logits = MCLHeadList.from_layers(layers, 4, noise=0.1)(maps)
    for layer, x, found in zip(layers, maps, logits, strict=True):
        torch.testing.assert_close(found.mean(1, keepdim=True), layer(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda maps: maps[0], "fake must be a list"),
        (lambda maps: maps[:2], "fake has 2 feature maps, but there are heads for 3"),
        (lambda maps: [*maps[:2], None], "map 2: fake must be a tensor"),
        (lambda maps: [*maps[:2], maps[0]], "map 2: weight must be"),
        (lambda maps: [maps[0], maps[1].to("meta"), maps[2]], "map 1"),
    ],
)
def test_bad_lists_are_named(change, message):
    heads, _, fake = build(SMALL, "torch", "cpu")
    with pytest.raises(ValueError, match=f"^{message}"):
        heads.generator_loss(change(fake))
