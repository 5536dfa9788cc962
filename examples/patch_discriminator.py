"""A least-squares patch GAN, given three heads by the five lines marked `+`. Those marked `-` are what they replace.

The last layer is a 3×3 convolution, so it stays in the network and `MCLLoss` takes its logits. Each patch has its own
expert.

fastmcl pack IMAGES --size 32 --out images.npy
python examples/patch_discriminator.py images.npy 2000
"""

import sys

import numpy as np
import torch
from torch import nn

from fastmcl import LossConfig, MCLLoss  # +

device = "cuda" if torch.cuda.is_available() else "cpu"
images, steps = torch.from_numpy(np.load(sys.argv[1])).permute(0, 3, 1, 2).to(device), int(sys.argv[2])
channels, width = images.shape[1], 32

generator = nn.Sequential(
    *(nn.ConvTranspose2d(100, 2 * width, 8), nn.BatchNorm2d(2 * width), nn.ReLU()),
    *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.BatchNorm2d(width), nn.ReLU()),
    *(nn.ConvTranspose2d(width, channels, 4, 2, 1), nn.Tanh()),
).to(device)
discriminator = nn.Sequential(
    *(nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)),
    *(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.LeakyReLU(0.2)),
    # - nn.Conv2d(2 * width, 1, 3, padding=1),
    nn.Conv2d(2 * width, 3, 3, padding=1),  # +
).to(device)
criterion = MCLLoss(heads=3, config=LossConfig(kind="lsgan", tau=0.1)).to(device)  # +

d_optimizer = torch.optim.Adam(discriminator.parameters(), 1e-4, (0.5, 0.999))
g_optimizer = torch.optim.Adam(generator.parameters(), 1e-4, (0.5, 0.999))

for step in range(1, steps + 1):
    real = images[torch.randint(len(images), (32,))] / 127.5 - 1
    fake = generator(torch.randn(32, 100, 1, 1, device=device))

    # - d_loss = (discriminator(real) - 1).square().mean() + discriminator(fake.detach()).square().mean()
    d_loss = criterion.discriminator_loss(discriminator(real), discriminator(fake.detach())).loss  # +
    d_optimizer.zero_grad()
    d_loss.backward()
    d_optimizer.step()

    # - g_loss = (discriminator(fake) - 1).square().mean()
    g_loss = criterion.generator_loss(discriminator(fake)).loss  # +
    g_optimizer.zero_grad()
    g_loss.backward()
    g_optimizer.step()

    if step % 100 == 0 or step == steps:
        print(f"step {step}: discriminator {d_loss.item():.4f}, generator {g_loss.item():.4f}")
