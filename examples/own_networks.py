"""Your own generator and discriminator, trained by fastmcl.

python examples/own_networks.py DATA [STEPS]
fastmcl sample runs/own-networks --plugin examples/own_networks.py --out grid.png
"""

import sys

from torch import Tensor, nn

import fastmcl


class Generator(nn.Module):
    """`[N, latent]` noise to `[N, C, H, W]` images in [-1, 1]."""

    def __init__(self, latent: int, channels: int, side: int, width: int) -> None:
        super().__init__()
        self.start = (2 * width, side // 4, side // 4)
        self.project = nn.Linear(latent, 2 * width * (side // 4) ** 2)
        self.grow = nn.Sequential(
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, 2, 1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, channels, 4, 2, 1),
            nn.Tanh(),
        )

    def forward(self, noise: Tensor) -> Tensor:
        return self.grow(self.project(noise).view(-1, *self.start))


def discriminator_body(channels: int, width: int) -> nn.Module:
    """Images to `[N, F]` features. It has no last layer, since fastmcl adds the heads."""
    return nn.Sequential(
        nn.Conv2d(channels, width, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, 2 * width, 4, 2, 1),
        nn.BatchNorm2d(2 * width),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
    )


@fastmcl.register_model("two-layer")
def build(spec: fastmcl.ModelSpec) -> tuple[nn.Module, nn.Module]:
    channels, side, _ = spec.shape
    width = spec.options.get("width", 32)
    return Generator(spec.latent, channels, side, width), discriminator_body(channels, width)


if __name__ == "__main__":  # `--plugin` imports this file, which must not train then.
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 2000
    settings = {"model.kind": "two-layer", "model.options.width": 16, "data.size": 24, "train.steps": steps}
    run = fastmcl.train("cifar10", data=sys.argv[1], resume="runs/own-networks", settings=settings)
    run.save_samples("own-networks.png", 64)
