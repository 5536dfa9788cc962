"""What a `--data` path holds, as numbered images that can be decoded in any order."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from fastmcl.data.array_files import is_array_file, is_idx, read_array
from fastmcl.data.arrays import as_nhwc, byte_conversion, release_pages
from fastmcl.data.containers import Entry, Folder, Zip
from fastmcl.data.labels import array_labels, picture_labels
from fastmcl.data.pictures import UnreadablePicture, decode_picture, fit_pixels, looks_like_picture, picture_shape
from fastmcl.errors import UserError

# HEIC and JPEG XL cannot be decoded; they are here so that they are reported instead of ignored.
PICTURE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .jxl .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split()  # noqa: SIM905
)
TEXT_SUFFIXES = frozenset({".csv", ".json", ".jsonl", ".md", ".txt", ".xml"})


@dataclass
class Images:
    count: int
    decode: Callable[[int, int, int], np.ndarray]
    """(index, size, channels) to uint8 HWC. Raises UnreadablePicture."""
    notes: list[str]
    end_of_chunk: Callable[[], None] = lambda: None


@dataclass
class PictureFiles:
    container: Folder | Zip
    entries: list[Entry]

    def open(self) -> Images:
        return Images(len(self.entries), self._decode, [])

    def labels(self, count: int) -> np.ndarray | None:
        return picture_labels(self.container, [entry.name for entry in self.entries])

    def sample_shape(self) -> tuple[int, ...]:
        """Height, width and channels of the first picture that can be read."""
        for entry in self.entries:
            with suppress(OSError, UnreadablePicture), self.container.open(entry.name) as file:
                return picture_shape(file)
        raise UserError(f"none of the images in {self.container.path} could be read")

    def _decode(self, index: int, size: int, channels: int) -> np.ndarray:
        name = self.entries[index].name
        try:
            with self.container.open(name) as file:
                return decode_picture(file, size, channels)
        except (OSError, UnreadablePicture) as error:
            raise UnreadablePicture(f"{name}: {getattr(error, 'strerror', None) or error}") from error


@dataclass
class ArrayFiles:
    paths: list[Path]

    @property
    def entries(self) -> list[Entry]:
        return [Entry(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in self.paths]

    def labels(self, count: int) -> np.ndarray | None:
        return array_labels(self.paths, count)

    def sample_shape(self) -> tuple[int, ...]:
        """`(D,)` for points, or height, width and channels."""
        array = read_array(self.paths[0])
        return (array if array.ndim == 2 else as_nhwc(array, self.paths[0])).shape[1:]

    def open(self) -> Images:
        parts = [as_nhwc(read_array(path), path) for path in self.paths]
        array = parts[0] if len(parts) == 1 else np.concatenate(parts)
        to_bytes, note = byte_conversion(array, self.paths[0])

        def decode(index: int, size: int, channels: int) -> np.ndarray:
            return fit_pixels(to_bytes(array[index]), size, channels)

        return Images(len(array), decode, [note] if note else [], lambda: release_pages(array))


def _is_picture(container: Folder | Zip, entry: Entry) -> bool:
    suffix = PurePosixPath(entry.name).suffix.lower()
    if suffix in PICTURE_SUFFIXES or suffix in TEXT_SUFFIXES or entry.size > 2**26:
        return suffix in PICTURE_SUFFIXES
    try:  # Scraped pictures often have no extension, or an odd one.
        with container.open(entry.name) as file:
            return looks_like_picture(file)
    except OSError:
        return False


def _only(names: list[str], folder: Path) -> list[str]:
    if len(names) > 1:
        raise UserError(f"{folder} holds several sets ({', '.join(names[:5])}); give the path of one")
    return names


def _published_set(names: list[str], folder: Path) -> list[str]:
    """The training files of a set that is laid out as MNIST, CIFAR-10 or SVHN are published."""
    if batches := [name for name in names if re.search(r"(^|/)data_batch_\d+\.bin$", name, re.IGNORECASE)]:
        _only(sorted({str(PurePosixPath(name).parent) for name in batches}), folder)
        return batches
    idx = [name for name in names if is_idx(name) and "label" not in PurePosixPath(name).name.lower()]
    found = [name for name in idx if f"{name}.gz" not in idx] or [n for n in names if n.endswith("_32x32.mat")]
    return _only([name for name in found if "train" in PurePosixPath(name).name.lower()] or found, folder)


def find_source(path: Path) -> PictureFiles | ArrayFiles:
    if not path.exists():
        raise UserError(f"the data path {path} does not exist")
    if path.is_file() and is_array_file(path.name):
        return ArrayFiles([path])
    if path.is_file() and path.suffix.lower() not in (".zip", *PICTURE_SUFFIXES):
        raise UserError(
            f"{path} is not a folder or a picture, nor a .zip, .npy, .npz, idx, CIFAR-10 .bin or SVHN .mat file"
        )

    container = Zip(path) if path.is_file() and path.suffix.lower() == ".zip" else Folder(path)
    names = [entry.name for entry in container.entries]
    if path.is_dir() and (published := _published_set(names, path)):
        return ArrayFiles([path / name for name in published])
    if pictures := [entry for entry in container.entries if _is_picture(container, entry)]:
        return PictureFiles(container, pictures)
    if path.is_dir() and (sets := _only([n for n in names if n.lower().endswith((".npy", ".npz", ".zip"))], path)):
        return find_source(path / sets[0])
    if any(name.endswith("data_batch_1") for name in names):
        raise UserError(f"{path} holds CIFAR-10's pickles, which fastmcl never loads; use the binary version")
    raise UserError(
        f"{path} holds no images" + ("; unzip it to use its arrays" if any(map(is_array_file, names)) else "")
    )
