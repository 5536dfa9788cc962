"""`MCLHead` in your own DistributedDataParallel loop, here on a ring of eight Gaussians.

The head stays outside DDP. It takes rank 0's weights at its first loss, averages its own gradients, and balances the
heads over the rows of every rank.

torchrun --standalone --nproc-per-node 2 examples/own_ddp_loop.py 2000
"""

import math
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, by the optimiser, it would hold on to the process group for ever.
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fastmcl import LossConfig, MCLHead

steps, batch = int(sys.argv[1]), 128
on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
torch.manual_seed(dist.get_rank())  # Each rank draws its own data and noise.


def layers(*last: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), *last).to(device)


# A network with BatchNorm that is called twice before one backward also needs broadcast_buffers=False.
generator, body = DistributedDataParallel(layers(nn.Linear(64, 2))), DistributedDataParallel(layers())
head = MCLHead(64, heads=8, config=LossConfig(tau=0.1)).to(device)
d_optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 1e-3, (0.5, 0.9))
g_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, (0.5, 0.9))

for _ in range(steps):
    angles = torch.randint(8, (batch, 1), device=device) * math.pi / 4
    real = math.sqrt(2) * torch.cat([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(batch, 2, device=device)
    fake = generator(torch.randn(batch, 2, device=device))

    d_optimizer.zero_grad()
    head.discriminator_loss(body(real), body(fake.detach())).loss.backward()
    d_optimizer.step()

    g_optimizer.zero_grad()
    head.generator_loss(body(fake)).loss.backward()
    g_optimizer.step()

weights = sum(weight.double().sum().item() for net in (generator, body, head) for weight in net.parameters())
shares = " ".join(f"{share:.3f}" for share in head.log_share.exp().tolist())
sys.stdout.write(f"rank {dist.get_rank()}: the weights sum to {weights!r}, and the heads' shares are {shares}\n")
del generator, body  # DDP would keep the group's threads alive, and Gloo's can abort the process as it exits.
dist.destroy_process_group()
