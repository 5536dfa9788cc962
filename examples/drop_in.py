"""An ordinary DCGAN loop, turned into MCL-GAN by the four lines marked `+`. Those marked `-` are what they replace.

fastmcl pack IMAGES --size 32 --out images.npy
python examples/drop_in.py images.npy 2000
"""

import sys

import numpy as np
import torch
from torch import nn

from fastmcl import MCLHead  # +

device = "cuda" if torch.cuda.is_available() else "cpu"
images, steps = torch.from_numpy(np.load(sys.argv[1])).permute(0, 3, 1, 2).to(device), int(sys.argv[2])
channels, width = images.shape[1], 32

generator = nn.Sequential(
    *(nn.ConvTranspose2d(100, 4 * width, 4), nn.BatchNorm2d(4 * width), nn.ReLU()),
    *(nn.ConvTranspose2d(4 * width, 2 * width, 4, 2, 1), nn.BatchNorm2d(2 * width), nn.ReLU()),
    *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.BatchNorm2d(width), nn.ReLU()),
    *(nn.ConvTranspose2d(width, channels, 4, 2, 1), nn.Tanh()),
).to(device)
body = nn.Sequential(
    *(nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)),
    *(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2)),
    *(nn.Conv2d(2 * width, 4 * width, 4, 2, 1), nn.BatchNorm2d(4 * width), nn.LeakyReLU(0.2)),
    nn.Flatten(),
).to(device)
# - head = nn.Linear(64 * width, 1).to(device)
head = MCLHead(64 * width, heads=10).to(device)  # +

d_optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 2e-4, (0.5, 0.999))
g_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, (0.5, 0.999))

for step in range(1, steps + 1):
    real = images[torch.randint(len(images), (64,))] / 127.5 - 1
    fake = generator(torch.randn(64, 100, 1, 1, device=device))

    # - d_loss = (nn.functional.softplus(-head(body(real))) + nn.functional.softplus(head(body(fake.detach())))).mean()
    d_loss = head.discriminator_loss(body(real), body(fake.detach())).loss  # +
    d_optimizer.zero_grad()
    d_loss.backward()
    d_optimizer.step()

    # - g_loss = nn.functional.softplus(-head(body(fake))).mean()
    g_loss = head.generator_loss(body(fake)).loss  # +
    g_optimizer.zero_grad()
    g_loss.backward()
    g_optimizer.step()

    if step % 100 == 0 or step == steps:
        print(f"step {step}: discriminator {d_loss.item():.4f}, generator {g_loss.item():.4f}")
