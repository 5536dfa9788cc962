"""A small HiFi-GAN-style vocoder loop, given heads by the four lines marked `+`. They replace those marked `-`.

Five discriminators fold the waveform by a period and three read it at a scale, so there are eight feature maps, 2-D and
1-D, whose last layers are under weight norm. The clips are made-up tones.

python examples/multi_scale.py 2000
"""

import sys

import torch
from torch import nn
from torch.nn.functional import avg_pool1d, l1_loss, pad
from torch.nn.utils.parametrizations import weight_norm

from fastmcl import LossConfig, MCLHeadList  # +

device = "cuda" if torch.cuda.is_available() else "cpu"
steps, periods, scales, width = int(sys.argv[1]), (2, 3, 5, 7, 11), (1, 2, 4), 16


def spectrogram(audio):
    return torch.stft(audio[:, 0], 64, 16, window=torch.hann_window(64, device=device), return_complex=True).abs()


def body(convolution, kernel, stride):
    first, second = (weight_norm(convolution(inputs, width, kernel, stride)) for inputs in (1, width))
    return nn.Sequential(first, nn.LeakyReLU(0.1), second, nn.LeakyReLU(0.1))


generator = nn.Sequential(
    *(nn.ConvTranspose1d(33, 2 * width, 4, 4, 2), nn.LeakyReLU(0.1)),
    *(nn.ConvTranspose1d(2 * width, 1, 8, 4, 2), nn.Tanh()),
).to(device)
bodies = nn.ModuleList([body(nn.Conv2d, (5, 1), (3, 1)) for _ in periods] + [body(nn.Conv1d, 15, 2) for _ in scales])
last = nn.ModuleList([weight_norm(nn.Conv2d(width, 1, (3, 1), padding=(1, 0))) for _ in periods])
last.extend(weight_norm(nn.Conv1d(width, 1, 3, padding=1)) for _ in scales)
last = MCLHeadList.from_layers(last, heads=4, config=LossConfig(kind="lsgan", tau=0.1))  # +
discriminator = nn.ModuleList([bodies, last]).to(device)


def features(audio):
    folded = [pad(audio, (0, -audio.shape[2] % period)).unflatten(2, (-1, period)) for period in periods]
    pooled = [avg_pool1d(audio, scale) for scale in scales]
    return [network(x) for network, x in zip(bodies, folded + pooled, strict=True)]


def distance(maps, label):
    return sum((layer(x) - label).square().mean() for layer, x in zip(last, maps, strict=True))


d_optimizer = torch.optim.AdamW(discriminator.parameters(), 2e-4, (0.8, 0.99))
g_optimizer = torch.optim.AdamW(generator.parameters(), 2e-4, (0.8, 0.99))

for step in range(1, steps + 1):
    real = (torch.rand(8, 1, 1, device=device) * torch.arange(512, device=device)).sin() / 2
    fake = generator(spectrogram(real))

    # - d_loss = distance(features(real), 1) + distance(features(fake.detach()), 0)
    d_loss = last.discriminator_loss(features(real), features(fake.detach())).loss  # +
    d_optimizer.zero_grad()
    d_loss.backward()
    d_optimizer.step()

    real_maps, fake_maps = features(real), features(fake)
    # - g_loss = distance(fake_maps, 1)
    g_loss = last.generator_loss(fake_maps).loss  # +
    matching = sum(l1_loss(x, target.detach()) for x, target in zip(fake_maps, real_maps, strict=True))
    reconstruction = l1_loss(spectrogram(fake), spectrogram(real))
    g_optimizer.zero_grad()
    (g_loss + 2 * matching + 45 * reconstruction).backward()
    g_optimizer.step()

    if step % 100 == 0 or step == steps:
        print(f"step {step}: discriminator {d_loss.item():.4f}, spectrogram error {reconstruction.item():.4f}")
