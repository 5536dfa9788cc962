"""The settings that say where the dataset is, and how it is read."""

from numbers import Integral
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from fastmcl.config.values import Probability, Section

Dataset = Literal["", "ring", "mnist", "fashion-mnist", "cifar10", "svhn"]
Fit = Literal["crop", "pad", "stretch"]
Resample = Literal["lanczos", "nearest"]

READING_KEYS = (
    "data.format", "data.split", "data.key", "data.target_key", "data.label_key", "data.caption_key", "data.range",
    "data.max_skipped", "data.legacy",
)  # fmt: skip
"""The settings that say how files become a dataset. A resume may change them, because it checks the dataset itself."""


def _black_and_white(value: Any) -> Any:
    if value == "auto":
        return value
    is_pair = isinstance(value, list | tuple) and [type(level) in (int, float) for level in value] == [True, True]
    if not is_pair or not value[0] < value[1]:
        raise ValueError('"auto" or [black, white] with black below white, such as [0, 4095]')
    return tuple(value)


def _side_or_sides(value: Any) -> Any:
    """A square is always one number, so that it has one spelling in configs and cache keys."""
    sides = list(value) if isinstance(value, list | tuple) else [value, value]
    if len(sides) != 2 or not all(isinstance(side, Integral) and not isinstance(side, bool) for side in sides):
        raise ValueError("a whole number of pixels, or [height, width] such as [40, 56]")
    height, width = map(int, sides)
    if not (0 < height < 2**31 and 0 < width < 2**31):
        raise ValueError("from 1 to 2147483647 pixels a side")
    return height if height == width else (height, width)


def height_and_width(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def size_text(height: int, width: int) -> str:
    """As `data.size` is written."""
    return str(height) if height == width else f"[{height}, {width}]"


Size = Annotated[int | tuple[int, int], BeforeValidator(_side_or_sides)]
PixelRange = Annotated[tuple[float, float] | Literal["auto"], BeforeValidator(_black_and_white)]


class DataSettings(Section):
    path: str = ""
    """`--data`: [a folder, an archive, or a file of arrays, parquet rows or CSV points](data.md)."""
    target: str = ""
    """`--target`: the images to translate to, or each input's [partner](paired.md#pairs)."""
    dataset: Dataset = ""
    """What to make or download when there is no path."""
    size: Size = 32
    """Of the training images, in pixels: a square's side, or `[height, width]`. Each model takes [certain
    sizes](data.md#size-and-shape)."""
    channels: int = 3
    """1 for grey, 3 for colour, 4 for colour with [transparency](data.md#transparency)."""
    fit: Fit = "crop"
    """How an image of other proportions takes that shape: `crop` keeps its middle, `pad` adds bars, `stretch`
    distorts it."""
    resample: Resample = "lanczos"
    """The filter that resizes images. `nearest` keeps pixel art sharp."""
    mirror: bool = False
    """Add each image's [left-right mirror image](data.md#mirroring) to the data, so that the generator draws both."""
    stack_channels: bool = False
    """Read a labelled dataset as grey, and make each sample of three random images, one in each colour channel, as in
    Stacked MNIST. `eval` then counts the modes."""
    cache: str = ""
    """Folder for decoded and downloaded sets; by default `$FASTMCL_CACHE`, or else `~/.cache/fastmcl`."""
    placement: Literal["auto", "device", "stream"] = "auto"
    """Hold the dataset on the device, or stream it from a memory map. "auto" holds it [if room
    remains](runs.md#before-step-one)."""
    format: str = "auto"
    """Which files are the dataset, in a folder that [holds several kinds](data.md#what-was-taken). All of that kind are
    joined. Takes `pictures`, `npy-pictures`, `arrays`, `parquet`, `tar`, `zip`, `csv` or a format of your own."""
    split: Literal["train", "validation", "test", "all"] = "train"
    """Which part to take of a dataset that is divided."""
    key: str = ""
    """The array, column or WebDataset field with the samples. For CSV points, the columns, with commas between."""
    target_key: str = ""
    """The array or column with each input's partner."""
    label_key: str = ""
    """The array, column or field with [the labels](data.md#labels), or `folders`."""
    caption_key: str = ""
    """The array, column or field with the captions."""
    range: PixelRange = "auto"
    """[`[black, white]`](data.md#pixel-range), for arrays and for images of more than 8 bits."""
    max_skipped: Probability = 0.5
    """The fraction of a dataset that may be left out as unreadable, unlabelled or uncaptioned."""
    legacy: bool = False
    """Read files [as versions 0.1 and 0.2 did](../CHANGELOG.md#030). Their runs have it on, so that they
    resume on the same data."""

    @field_validator("channels")
    @classmethod
    def _known_channels(cls, channels: int) -> int:
        if channels not in (1, 3, 4):
            raise ValueError("1, 3 or 4")
        return channels

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        return self.channels, *height_and_width(self.size)

    def for_other_files(self) -> "DataSettings":
        """For samples or inputs: they are fitted and cached as this dataset is, but may be stored otherwise."""
        return DataSettings(**self.model_dump(include={"size", "channels", "fit", "resample", "range", "cache"}))
