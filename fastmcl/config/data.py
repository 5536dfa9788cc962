"""The settings that say where the set is, and how it is read."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from fastmcl.config.values import Count, Probability, Section

Dataset = Literal["", "ring", "mnist", "fashion-mnist", "cifar10", "svhn"]
Format = Literal["auto", "pictures", "npy-pictures", "arrays", "parquet", "tar", "zip", "csv"]

READING_KEYS = (
    "data.format", "data.split", "data.key", "data.label_key", "data.caption_key", "data.range", "data.max_skipped",
)  # fmt: skip
"""The settings that say how files become a set. A resume may change them, because it checks the set itself."""


def _black_and_white(value: Any) -> Any:
    if value == "auto":
        return value
    is_pair = isinstance(value, list | tuple) and [type(level) in (int, float) for level in value] == [True, True]
    if not is_pair or not value[0] < value[1]:
        raise ValueError('"auto" or [black, white] with black below white, such as [0, 4095]')
    return tuple(value)


PixelRange = Annotated[tuple[float, float] | Literal["auto"], BeforeValidator(_black_and_white)]


class DataSettings(Section):
    path: str = ""
    """`--data`: [a folder, an archive, or a file of arrays, parquet rows or CSV points](data.md)."""
    target: str = ""
    """`--target`: for translation, the second domain's pictures."""
    dataset: Dataset = ""
    """What to make or download when there is no path."""
    size: Count = 32
    """Side of the training images, in pixels. The built-in convolutional models need a power of two: 16 to 256 for
    DCGAN."""
    channels: Annotated[int, Field(ge=1, le=3)] = 3
    """1 for grey, 3 for colour."""
    cache: str = ""
    """Folder for decoded and downloaded sets; by default `$FASTMCL_CACHE`, or else `~/.cache/fastmcl`."""
    placement: Literal["auto", "device", "stream"] = "auto"
    """Hold the set on the device, or stream it from a memory map. "auto" holds it [if room
    remains](runs.md#before-step-one)."""
    format: Format = "auto"
    """Which files are the set, in a folder that [holds several kinds](data.md#what-was-taken). All of that kind are
    joined."""
    split: Literal["train", "validation", "test", "all"] = "train"
    """Which part to take of a set that is divided."""
    key: str = ""
    """The array, column or WebDataset field with the samples. For CSV points, the columns, with commas between."""
    label_key: str = ""
    """The array, column or field with [the labels](data.md#labels), or `folders`."""
    caption_key: str = ""
    """The array, column or field with the captions."""
    range: PixelRange = "auto"
    """[`[black, white]`](data.md#pixel-range), for arrays and for pictures of more than 8 bits."""
    max_skipped: Probability = 0.5
    """The fraction of a set that may be left out as unreadable, unlabelled or uncaptioned."""

    @field_validator("channels")
    @classmethod
    def _grey_or_colour(cls, channels: int) -> int:
        if channels == 2:
            raise ValueError("1 or 3")
        return channels
