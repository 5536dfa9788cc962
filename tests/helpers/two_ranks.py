"""Run by torchrun. Saves, for each case, what this rank computes from its half of a batch."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fastmcl import LossConfig, MCLHead
from fastmcl.tasks.penalties import mode_seeking_penalty
from helpers.engines import EVERY_KERNEL, EVERYTHING, OTHER_MODELS, losses, tiny_engine, trace_without_inductor

MLP = {"model.kind": "image-mlp", "model.width": 16, "model.depth": 1, "loss.beta_d": 5.0, "loss.tau": 0.1}
GRADIENT_CASES = {
    "reference": MLP,
    "triton": MLP | {"loss.backend": "triton"},
    "triton, summed, hinge": MLP | {"loss.backend": "triton", "loss.reduction": "sum", "loss.kind": "hinge"},
    "spectral DCGAN's discriminator": {"model.spectral_norm": True},
    "Triton Adam's flat weights": MLP | {"engine.triton_adam": True},
    "compiled": MLP | {"loss.backend": "triton", "engine.compile": True},
}


def gradients(overrides, group=None):
    """Each phase's gradients on the same inputs, of which a rank takes its part."""
    rank, ranks = (0, 1) if group is None else (dist.get_rank(), dist.get_world_size())
    random = torch.Generator().manual_seed(1)
    noise, real = torch.randn(12, 8, generator=random), torch.randint(256, (8, 16, 16, 1), generator=random).byte()
    found = {}
    # Left to itself, a CPU with bf16 instructions would round each rank's part.
    with tiny_engine(overrides | {"engine.precision": "fp32"}, group=group) as engine:
        engine.recipe.networks["generator"].eval()  # Its BatchNorm, if any, would see each rank's own batch.
        for phase, inputs in zip(engine.recipe.phases, ([noise, real], [noise]), strict=True):
            engine.backpropagate(phase, [x.chunk(ranks)[rank] for x in inputs])
            for name in phase.updates:
                found |= {f"{name}.{k}": p.grad.clone() for k, p in engine.recipe.networks[name].named_parameters()}
        return found | {"log_share": engine.recipe.networks["head"].log_share.clone()}


def head_gradients(inside_ddp=None):
    """A user's own module: the loss, and a penalty through `score`. Every rank starts from other weights."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    real, fake = torch.randn(2, 8, 6, generator=torch.Generator().manual_seed(1)).chunk(ranks, dim=1)[rank]
    torch.manual_seed(rank)
    head = MCLHead(6, 4, LossConfig(beta_d=5.0, tau=0.1))

    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = head

        def forward(self):
            return head.discriminator_loss(real, fake).loss + head.score(real).square().mean()

    critic = DistributedDataParallel(Critic()) if inside_ddp else Critic()
    critic().backward()
    return {"weight": head.weight.detach(), "weight.grad": head.weight.grad, "bias.grad": head.bias.grad}


def mode_seeking_gradient(group=None):
    rank, ranks = (0, 1) if group is None else (dist.get_rank(), dist.get_world_size())
    noise = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(1)).chunk(ranks, dim=1)[rank].flatten(0, 1)
    weight = torch.eye(3, requires_grad=True)
    mode_seeking_penalty((noise @ weight).tanh(), noise, group).backward()
    return weight.grad


def trained(overrides, preset="paper-mnist"):
    with tiny_engine(overrides, preset, group=dist.group.WORLD) as engine:
        engine.recipe.batches.stage(0)
        torch.manual_seed(0)
        losses(engine, 5)
        return engine.state.snapshot(), engine.recipe.phases[0].draw(torch.tensor(5))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {name: gradients(overrides, dist.group.WORLD) for name, overrides in GRADIENT_CASES.items()}
    results |= {"head inside DDP": head_gradients(True), "head outside DDP": head_gradients(False)}
    trace_without_inductor()
    results["bf16"] = trained({"engine.precision": "bf16", "engine.compile": True, "train.accumulate": 2})
    results["fp16"] = trained(MLP | {"engine.precision": "fp16"})
    results["gman"] = trained({"model.heads": 2, "gman.softness": "learned"}, "mnist-gman")
    results |= {preset: trained(EVERYTHING, preset) for preset in OTHER_MODELS}
    results["compiled with classes"] = trained(EVERYTHING | {"engine.compile": True}, "mnist-conditional")
    results["every kernel"] = trained(EVERY_KERNEL | {"engine.precision": "bf16", "engine.compile": True})
    results["traced penalties"] = trained(EVERYTHING | {"engine.compile": True, "train.accumulate": 2}, "photos")
    results["orthogonalised"] = trained(EVERY_KERNEL | {"engine.precision": "bf16", "engine.compile": True}, "cifar10")
    results["mode seeking"] = mode_seeking_gradient(dist.group.WORLD)
    torch.save(results, f"{sys.argv[1]}/{dist.get_rank()}.pt")
    dist.destroy_process_group()
