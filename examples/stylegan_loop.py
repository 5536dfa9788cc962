"""`MCLHead` in a StyleGAN-style loop: scaled weights, real and fake backpropagated apart, and lazy R1.

fastmcl pack PICTURES --size 32 --out images.npy
python examples/stylegan_loop.py images.npy 2000
"""

import sys

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from fastmcl import MCLHead

device = "cuda" if torch.cuda.is_available() else "cpu"
images, steps = torch.from_numpy(np.load(sys.argv[1])).permute(0, 3, 1, 2).to(device), int(sys.argv[2])
channels, width, batch = images.shape[1], 32, 16
R1_GAMMA, R1_EVERY = 0.1, 16


class Scaled(nn.Module):
    """The equalised learning rate: weights are stored at unit scale, and shrunk at every use."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight / weight[0].numel() ** 0.5


def layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.LeakyReLU(0.2))


generator = nn.Sequential(
    *(nn.Linear(64, 16 * width), nn.Unflatten(1, (width, 4, 4))),
    *(nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), layer(width, width)) for _ in range(3)),
    nn.Conv2d(width, channels, 1),
).to(device)
body = nn.Sequential(layer(channels, width, 2), layer(width, width, 2), layer(width, width, 2), nn.Flatten()).to(device)
head = MCLHead(16 * width, heads=5).to(device)  # In place of the last nn.Linear, and scaled just as that was.
for module in [*generator.modules(), *body.modules(), head]:
    if isinstance(module, nn.Linear | nn.Conv2d | MCLHead):
        nn.init.normal_(module.weight)
        register_parametrization(module, "weight", Scaled())

lazy = R1_EVERY / (R1_EVERY + 1)
d_optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 0.0025 * lazy, (0.0, 0.99**lazy))
g_optimizer = torch.optim.Adam(generator.parameters(), 0.0025, (0.0, 0.99))

for step in range(steps):
    real = images[torch.randint(len(images), (batch,))] / 127.5 - 1

    # The generator may go first: the real samples' shares start uniform.
    g_optimizer.zero_grad()
    g_loss = head.generator_loss(body(generator(torch.randn(batch, 64, device=device)))).loss
    g_loss.backward()
    g_optimizer.step()

    # The two halves add up to the joint loss, and only one's activations are held at a time.
    d_optimizer.zero_grad()
    fake = generator(torch.randn(batch, 64, device=device)).detach()
    head.discriminator_loss(None, body(fake)).loss.backward()
    head.discriminator_loss(body(real), None).loss.backward()
    d_optimizer.step()

    if step % R1_EVERY == 0:
        d_optimizer.zero_grad()
        scores = head.score(body(real.requires_grad_()))  # The experts' logits take the place of D(x).
        (gradient,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        r1 = gradient.square().sum((1, 2, 3)).mean()
        (R1_GAMMA / 2 * R1_EVERY * r1).backward()
        d_optimizer.step()
        print(f"step {step}: generator {g_loss.item():.4f}, R1 {r1.item():.4f}")
