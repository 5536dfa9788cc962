"""`MCLHead` in a StyleGAN-style loop: equalised learning rate, real and fake backpropagated apart, lazy R1, snapshots.

fastmcl pack IMAGES --size 32 --out images.npy
python examples/stylegan_loop.py images.npy 2000
"""

import copy
import pickle
import sys

import numpy as np
import torch
from torch import Tensor, nn

from fastmcl import MCLHead

device = "cuda" if torch.cuda.is_available() else "cpu"
images, steps = torch.from_numpy(np.load(sys.argv[1])).permute(0, 3, 1, 2).to(device), int(sys.argv[2])
channels, width, batch = images.shape[1], 32, 16
R1_GAMMA, R1_EVERY = 0.1, 16


class Equalized(nn.Module):
    """The equalised learning rate: a layer's weights are stored at unit scale, and divided by √fan-in at every use."""

    def __init__(self, layer: nn.Linear | nn.Conv2d) -> None:
        super().__init__()
        nn.init.normal_(layer.weight)
        self.layer, self.weight_gain = layer, layer.weight[0].numel() ** -0.5

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x * self.weight_gain)  # The same as scaling the weight.


def layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(Equalized(nn.Conv2d(inputs, outputs, 3, stride, 1)), nn.LeakyReLU(0.2))


generator = nn.Sequential(
    *(Equalized(nn.Linear(64, 16 * width)), nn.Unflatten(1, (width, 4, 4))),
    *(nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), layer(width, width)) for _ in range(3)),
    Equalized(nn.Conv2d(width, channels, 1)),
).to(device)
body = nn.Sequential(layer(channels, width, 2), layer(width, width, 2), layer(width, width, 2), nn.Flatten()).to(device)
head = MCLHead(16 * width, heads=5, equalized_lr=True).to(device)  # In place of the last linear layer.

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
        signal = head.overfitting_signal(body(real), body(fake))  # ADA's r_t, in place of the mean of sign(D(real)).
        print(f"step {step}: generator {g_loss.item():.4f}, R1 {r1.item():.4f}, overfitting {signal.item():.2f}")

# The head has no parametrisation, so it can be copied and pickled whole, as StyleGAN2-ADA does for its snapshots.
snapshot = pickle.dumps(copy.deepcopy(head).eval().requires_grad_(False).cpu())
