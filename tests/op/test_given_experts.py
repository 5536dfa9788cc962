"""Experts that the caller gives for the fakes, on the discriminator's side and the generator's."""

import pytest
import torch

from fastmcl import LossConfig, MCLHead, MCLLoss, discriminator_loss, generator_loss
from fastmcl.loss.reference import fake_loss, fooling_loss, real_loss
from helpers.losses import EVERY_TERM, as_float64, assert_close, error, evaluate, random_inputs

ONLY_EXPERTS = {"alpha": 0, "beta_d": 0, "beta_g": 0, "beta_load": 0}
each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])
each_side = pytest.mark.parametrize("side", ["discriminator", "generator"])


def given(side, inputs):
    """Labels with a stride, as a column of a table has."""
    real, fake = (
        torch.randint(len(inputs["weight"]), (len(x), 2), device=x.device)[:, 0] for x in list(inputs.values())[:2]
    )
    return {"labels": real, "fake_labels": fake} if side == "discriminator" else {"labels": fake}


@pytest.mark.parametrize("own", [0.0, 0.8, 1.0])
@pytest.mark.parametrize("reduction", ["mean", "batchmean", "sum"])
@pytest.mark.parametrize("kind", ["bce", "lsgan", "hinge"])
def test_the_reference_is_the_formula(kind, reduction, own):
    r, f = (torch.randn(samples, 4, 2, 3, dtype=torch.float64, requires_grad=True) for samples in (5, 7))
    y, z = torch.randint(4, (5,)), torch.randint(4, (7,))
    reduce = {"mean": torch.mean, "batchmean": lambda x: x.sum() / (6 * len(x)), "sum": torch.sum}[reduction]
    config = LossConfig(kind=kind, reduction=reduction, own=own, **ONLY_EXPERTS)
    fake = own * reduce(fake_loss(f[range(7), z], kind)) + (1 - own) * reduce(fake_loss(f, kind))
    expected = reduce(real_loss(r[range(5), y], kind)) + fake, reduce(fooling_loss(f[range(7), z], kind))

    first = discriminator_loss(r, f, None, None, config, labels=y, fake_labels=z)
    second = generator_loss(f, None, None, config, labels=z)
    torch.testing.assert_close((first.loss, second.loss, first.terms["fake"]), (*expected, fake))
    torch.testing.assert_close(
        *(torch.autograd.grad(a + 3 * b, (r, f)) for a, b in ((first.loss, second.loss), expected))
    )
    assert torch.equal(second.counts, 6 * z.bincount(minlength=4))


@each_side
@pytest.mark.parametrize(
    ("kind", "reduction", "heads", "spatial", "dtype"),
    [
        ("bce", "mean", 1, (), torch.float32),
        ("bce", "sum", 10, (2, 3), torch.bfloat16),
        ("bce", "batchmean", 10, (2, 3), torch.float32),
        ("lsgan", "mean", 3, (5,), torch.float16),
        ("lsgan", "sum", 256, (), torch.float32),
        ("hinge", "mean", 40, (4, 4), torch.bfloat16),
        ("hinge", "sum", 17, (), torch.float16),
    ],
)
def test_both_backends_against_float64(kind, reduction, heads, spatial, dtype, side, device):
    inputs = random_inputs(5, 7, 24, heads, spatial, dtype, device)
    config, options = LossConfig(kind=kind, reduction=reduction, own=0.7, **EVERY_TERM), given(side, inputs)
    exact = evaluate(side, as_float64(inputs), config, "torch", upstream=-2.5, **options)
    for backend in ("torch", "triton"):
        results = evaluate(side, inputs, config, backend, upstream=-2.5, **options)
        assert torch.equal(results["counts"], exact["counts"])
        for name, value in results.items():
            rounding = torch.finfo(dtype).eps / 2 if name in ("grad real", "grad fake") else 0
            assert error(name, value, exact[name]) <= rounding + 3e-5, (backend, name)


@each_backend
def test_own_counts_only_with_fake_labels_and_the_halves_add_up(backend, device):
    inputs = random_inputs(device=device)
    real, fake, weight, bias = inputs.values()
    labels, fake_labels = given("discriminator", inputs).values()

    def loss(real, fake, own, **options):
        return discriminator_loss(real, fake, weight, bias, LossConfig(own=own), backend=backend, **options).loss

    assert torch.equal(loss(None, fake, 0.1), loss(None, fake, 0.9))
    apart = loss(real, None, 0.8, labels=labels) + loss(None, fake, 0.8, fake_labels=fake_labels)
    torch.testing.assert_close(apart, loss(real, fake, 0.8, labels=labels, fake_labels=fake_labels))


@each_backend
@pytest.mark.parametrize("label", [-1, 3, 2**40])
def test_a_label_out_of_range_gives_nan(label, backend, device):
    logits, labels = torch.randn(2, 3, device=device), torch.tensor([0, label], device=device)
    config = LossConfig(own=0)
    assert discriminator_loss(None, logits, None, None, config, fake_labels=labels, backend=backend).loss.isnan()
    assert generator_loss(logits, None, None, config, labels=labels, backend=backend).loss.isnan()


def test_the_generators_labels_are_checked():
    logits, labels = torch.randn(2, 3), torch.tensor([0, 1])
    with pytest.raises(ValueError, match=r"^labels .* per fake sample"):
        generator_loss(logits, None, None, labels=labels[:1])
    with pytest.raises(ValueError, match=r"^labels need experts=1"):
        generator_loss(logits, None, None, LossConfig(experts=2), labels=labels)


@each_backend
@each_side
def test_they_compile_as_one_graph(side, backend, device):
    inputs = random_inputs(spatial=(2,), device=device)
    config, options = LossConfig(**EVERY_TERM), given(side, inputs)

    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    expected = evaluate(side, as_float64(inputs), config, "torch", **options)
    assert_close(evaluate(side, inputs, config, backend, wrap=compiled, **options), expected)


def test_the_modules_pass_them_on():
    head, features, labels = MCLHead(6, 4, bias=False), torch.randn(5, 6), torch.tensor([3, 3, 0, 1, 3])
    logits = head(features)
    first = discriminator_loss(logits, -logits, None, None, labels=labels, fake_labels=labels.flip(0))
    second = generator_loss(logits, None, None, log_share=first.log_share, labels=labels)
    for module, real, fake in ((head, features, -features), (MCLLoss(4), logits, -logits)):
        found = module.discriminator_loss(real, fake, labels=labels, fake_labels=labels.flip(0))
        torch.testing.assert_close((found, module.generator_loss(real, labels=labels)), (first, second))


def test_terms_with_no_weight_are_reported_but_cost_no_backward_pass():
    inputs = random_inputs()
    options, config = given("discriminator", inputs), LossConfig(kind="hinge", **ONLY_EXPERTS)
    lean = discriminator_loss(*(x.requires_grad_() for x in inputs.values()), config, **options)
    full = discriminator_loss(*inputs.values(), LossConfig(kind="hinge", **EVERY_TERM), **options)
    torch.testing.assert_close(lean[1:], full[1:], rtol=0, atol=0)

    def names(node):
        return set() if node is None else {node.name()}.union(*(names(parent) for parent, _ in node.next_functions))

    assert "LogSoftmaxBackward0" in names(full.loss.grad_fn) - names(lean.loss.grad_fn)
