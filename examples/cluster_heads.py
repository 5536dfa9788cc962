"""Cluster heads in a loop of your own: each head owns a cluster of the data, and the generator is told which to draw.

It needs scikit-learn. Pixels are clustered here; a pretrained network's features give more meaningful clusters.

fastmcl pack PICTURES --size 32 --out images.npy
python examples/cluster_heads.py images.npy 2000
"""

import sys

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import nn

from fastmcl import LossConfig, MCLHead

device = "cuda" if torch.cuda.is_available() else "cpu"
images, steps = torch.from_numpy(np.load(sys.argv[1])).permute(0, 3, 1, 2).to(device), int(sys.argv[2])
channels, width, heads = images.shape[1], 32, 8

thumbnails = nn.functional.adaptive_avg_pool2d(images.float(), 8).flatten(1).cpu().numpy()
clusters = torch.from_numpy(KMeans(heads, random_state=0).fit_predict(thumbnails)).long().to(device)

generator = nn.Sequential(
    *(nn.ConvTranspose2d(64 + heads, 2 * width, 8), nn.BatchNorm2d(2 * width), nn.ReLU()),
    *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.BatchNorm2d(width), nn.ReLU()),
    *(nn.ConvTranspose2d(width, channels, 4, 2, 1), nn.Tanh()),
).to(device)
body = nn.Sequential(
    *(nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)),
    *(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.LeakyReLU(0.2), nn.Flatten()),
).to(device)
# The clusters fix each head's share, so the terms that would balance the heads are off.
config = LossConfig(kind="hinge", own=0.8, alpha=0, beta_d=0, beta_g=0, beta_load=0)
head = MCLHead(2 * width * 8 * 8, heads, config).to(device)

d_optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 2e-4, (0.5, 0.999))
g_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, (0.5, 0.999))


def draw(labels):
    """An image for each of these heads."""
    noise = torch.randn(len(labels), 64, device=device)
    return generator(torch.cat([noise, 4 * nn.functional.one_hot(labels, heads)], dim=1)[:, :, None, None])


for step in range(1, steps + 1):
    chosen = torch.randint(len(images), (32,))
    real, labels = images[chosen] / 127.5 - 1, clusters[chosen]
    fake = draw(labels)

    d_loss = head.discriminator_loss(body(real), body(fake.detach()), labels=labels, fake_labels=labels).loss
    d_optimizer.zero_grad()
    d_loss.backward()
    d_optimizer.step()

    g_loss = head.generator_loss(body(fake), labels=labels).loss
    g_optimizer.zero_grad()
    g_loss.backward()
    g_optimizer.step()

    if step % 100 == 0 or step == steps:
        print(f"step {step}: discriminator {d_loss.item():.4f}, generator {g_loss.item():.4f}")
