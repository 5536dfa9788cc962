"""A task's losses stated again in plain float64 PyTorch, and the comparison with the task's own.

A statement calls only the networks. It and the task start each phase from one seed, so it must draw its random numbers
in the task's order.
"""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch.nn.functional import one_hot, relu, softplus

from helpers.engines import PLAIN, tiny_config, tiny_engine

# No two weights are alike and none is 0 or 1, so that one put in another's place shows.
EVERY_WEIGHT = {
    "model.heads": 3,
    "loss.alpha": 0.3,
    "loss.tau": 0.6,
    "loss.beta_d": 0.7,
    "loss.beta_g": 1.9,
    "loss.gamma": 0.05,
    "loss.lcnn_real": 0.02,
    "loss.lcnn_fake": 0.04,
    "schedule.steps": 20,
    "schedule.balance_final": 0.2,
    "schedule.lcnn_final": 5.0,
    "penalty.r1": 0.9,
    "penalty.r1_every": 3,
    "penalty.mode_seeking": 0.0,
}
AUGMENTED = {"augment.probability": 1.0}


def undecided(s):
    return (softplus(s) + softplus(-s)) / 2


KINDS = {  # real, fake, gen and soft, from the table in docs/loss.md.
    "bce": (lambda s: softplus(-s), softplus, lambda s: softplus(-s), undecided),
    "lsgan": (lambda s: (s - 1) ** 2, lambda s: s**2, lambda s: (s - 1) ** 2, lambda s: (s - 0.5) ** 2),
    "hinge": (lambda s: relu(1 - s), lambda s: relu(1 + s), lambda s: -s, undecided),
}


def pixels(stored):
    return 2 * stored.permute(0, 3, 1, 2).double() / 255 - 1


def logits(head, features):
    """`[rows, M]`. Each position of spatial features is a row."""
    return features.movedim(1, -1).flatten(0, -2) @ head.weight.T + head.bias


def kl(p, q):
    return (p * (p / q).log()).sum()


def kl_from_prior(mean, log_variance):
    """Each dimension's KL(N(mean, variance) ‖ N(0, 1))."""
    normal = torch.distributions.Normal
    return torch.distributions.kl_divergence(normal(mean, log_variance.exp().sqrt()), normal(0.0, 1.0))


def mode_seeking(first, second, first_noise, second_noise):
    return 1 / ((first - second).abs().mean() / (first_noise - second_noise).abs().mean() + 1e-5)


def augmented(images):
    """Stands in for the random transforms, to show which images they reach."""
    return 0.7 * images.flip(3) + 0.1


class Statement:
    """A subclass has a method for each phase, which takes what the phase draws and gives its loss."""

    def __init__(self, config, networks, step):
        self.config, self.networks = config, networks
        progress = min(step / config.schedule.steps, 1)
        self.balance_scale = config.schedule.balance_final**progress
        self.lcnn_scale = (1 - progress) + progress * config.schedule.lcnn_final
        self.r1_weight = config.penalty.r1 / 2 * config.penalty.r1_every
        self.q = {}

    def trains(self):
        """The networks that each phase trains."""
        raise NotImplementedError

    def seen(self, images):
        return augmented(images) if self.config.augment.probability else images

    def experts(self, s, labels=None):
        """v: 1 for each row's experts."""
        heads = s.shape[1]
        chosen = s.topk(min(self.config.loss.experts, heads)).indices if labels is None else labels[:, None]
        return one_hot(chosen, heads).sum(1).double()

    def judging_loss(self, head, real_features, fake_features, labels=None):
        """The discriminator's side of docs/loss.md."""
        loss, r, f = self.config.loss, logits(head, real_features), logits(head, fake_features)
        real, fake, _, soft = KINDS[loss.kind]
        v, q, (rows, heads) = self.experts(r, labels), (r / loss.tau).softmax(1).mean(0), r.shape
        self.q[head] = q.detach()
        value = (v * real(r)).sum() / v.sum() + fake(f).mean()
        value += loss.alpha * ((1 - v) * soft(r)).sum() / rows
        value += loss.beta_d * self.balance_scale * kl(torch.full_like(q, 1 / heads), q)
        value += loss.gamma * r.sigmoid().sum() / rows
        value += self.lcnn_scale * (loss.lcnn_real * (r**2).mean() + loss.lcnn_fake * (f**2).mean())
        if labels is None:
            value += getattr(loss, "beta_load", 0) * (heads * (v.sum(0) / v.sum() * q).sum() - 1)
        return value

    def fooling_loss(self, head, features):
        """The generator's side, with the q that this head had in the discriminator's phase."""
        loss, f = self.config.loss, logits(head, features)
        _, _, gen, soft = KINDS[loss.kind]
        v, o = self.experts(f), (f / loss.tau).softmax(1).mean(0)
        value = (v * gen(f)).sum() / v.sum() + loss.alpha * ((1 - v) * soft(f)).sum() / len(f)
        return value + loss.beta_g * self.balance_scale * kl(self.q[head], o)

    def r1_term(self, head, features, real, labels=None):
        """The weighted penalty on one output, whose score is the mean over a sample's experts and patches."""
        s = logits(head, features)
        v = self.experts(s, labels)
        scores = ((v * s).sum(1) / v.sum(1)).view(len(real), -1).mean(1)
        (gradient,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        return self.r1_weight * (gradient**2).flatten(1).sum(1).mean()

    def fakes_and_lcnn(self, *inputs):
        """The images of a generator that ends in tanh, and its weighted LCNN penalty."""
        before = self.networks["generator"].pre_activation(*inputs)
        return before.tanh(), self.config.penalty.generator_lcnn * self.lcnn_scale * (before**2).mean()


@contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def gradients(loss, networks, trained):
    parameters = {f"{name}.{key}": p for name in trained for key, p in networks[name].named_parameters()}
    parameters = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    found = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return dict(zip(parameters, found, strict=True))


def assert_task_follows(statement_type, preset, overrides, step=7):
    """Each phase's loss, and its gradient for every parameter that it trains."""
    overrides = PLAIN | EVERY_WEIGHT | overrides
    with (
        tiny_engine(overrides, preset, prepare=False) as engine,
        mock.patch.object(torch.Tensor, "float", torch.Tensor.double),  # It is there to widen 16 bits.
        mock.patch("torch.randn_like", lambda x, **layout: torch.randn(x.shape)),  # The same in any memory layout.
        mock.patch("fastmcl.tasks.augment.Augmenter.forward", staticmethod(augmented)),
        default_float64(),
    ):
        recipe, at = engine.recipe, torch.tensor(step)
        for network in recipe.networks.values():
            for parameter in network.double().parameters():
                parameter.data += 0.02 * torch.randn(parameter.shape)  # No bias stays zero.
        statement = statement_type(tiny_config(overrides, preset), copy.deepcopy(recipe.networks), step)
        assert {phase.name: set(phase.updates) for phase in recipe.phases} == statement.trains()

        recipe.batches.stage(step)
        for seed, phase in enumerate(recipe.phases):
            drawn = [x.double() if x.is_floating_point() else x for x in phase.draw(at)]
            torch.manual_seed(seed)
            found = phase.loss(at, *drawn)[0]
            torch.manual_seed(seed)
            expected = getattr(statement, phase.name)(*drawn)
            torch.testing.assert_close(
                {phase.name: {"loss": found} | gradients(found, recipe.networks, phase.updates)},
                {phase.name: {"loss": expected} | gradients(expected, statement.networks, phase.updates)},
                rtol=1e-8,
                atol=1e-9,
            )
