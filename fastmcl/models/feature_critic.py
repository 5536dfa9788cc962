"""The small networks that judge a frozen backbone's feature maps, and the pixels that it may not see."""

import math

from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from fastmcl.layers.sequential import FusedSequential

WIDTH, LATER_WIDTH = 128, 64
WHOLE_MAPS, WHOLE_CHANNELS, WHOLE_SIDE = 2, 32, 8
PIXEL_WIDTHS, PIXEL_SIDE = (16, 32), 4


def _layer(layer: nn.Module) -> list[nn.Module]:
    return [spectral_norm(layer), nn.LeakyReLU(0.2)]


class _Pointwise(nn.Linear):
    """A 1×1 convolution, as the one matrix product that it is in channels-last."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class _Flatten(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)  # A free view in channels-last.


def _whole(channels: int, rows: int, columns: int) -> nn.Sequential:
    """One score for the whole image. Patches alone teach textures, and few whole shapes."""
    stride = max(1, min(rows, columns) // WHOLE_SIDE)
    positions = (rows // stride) * (columns // stride)
    first = _layer(
        _Pointwise(channels, WHOLE_CHANNELS) if stride == 1 else nn.Conv2d(channels, WHOLE_CHANNELS, stride, stride)
    )
    return nn.Sequential(*first, _Flatten(), *_layer(nn.Linear(WHOLE_CHANNELS * positions, WIDTH)))


def _pixels(channels: int, height: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for stage in range(max(2, int(math.log2(min(height, width) / PIXEL_SIDE)))):
        layers += _layer(nn.Conv2d(channels, channels := PIXEL_WIDTHS[min(stage, 1)], 4, 2, 1))
    return FusedSequential(*layers)


class FeatureCritic(nn.Module):
    """From the backbones' maps, to features of each map's patches, of whole images, and of pixels."""

    def __init__(self, image: tuple[int, ...] | None, backbones: list[list[tuple[int, ...]]]) -> None:
        """`backbones` holds the shapes of each one's maps. The first one's deepest also judge the whole image.

        `image` is the shape of the pixels, if they are to be judged too.
        """
        super().__init__()
        self.deepest = slice(max(0, len(backbones[0]) - WHOLE_MAPS), len(backbones[0]))
        maps = [shape for shapes in backbones for shape in shapes]
        widths = [WIDTH if index < len(backbones[0]) else LATER_WIDTH for index in range(len(maps))]
        pairs = zip(maps, widths, strict=True)
        self.patches = nn.ModuleList(nn.Sequential(*_layer(_Pointwise(shape[0], width))) for shape, width in pairs)
        self.wholes = nn.ModuleList(_whole(*shape) for shape in maps[self.deepest])
        self.pixels = nn.ModuleList([_pixels(*image)] if image else [])
        self.feature_counts = widths + [WIDTH] * len(self.wholes) + [PIXEL_WIDTHS[-1]] * len(self.pixels)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        """The backbones' maps, and then the images if their pixels are judged."""
        maps, images = inputs[: len(self.patches)], inputs[len(self.patches) :]
        judged = zip([*self.patches, *self.wholes, *self.pixels], [*maps, *maps[self.deepest], *images], strict=True)
        return [network(x) for network, x in judged]
