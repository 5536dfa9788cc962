"""The datasets that fastmcl makes or downloads itself."""

from pathlib import Path

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.arrays import read_npy, release_pages, write_npy_header
from fastmcl.data.cache import array_digest, cache_key, made_once
from fastmcl.data.dataset import Dataset
from fastmcl.errors import UserError
from fastmcl.files import atomic_file, locked, require_disk_space

RING_SIGMA = 0.05
_ANGLES = np.arange(8) * np.pi / 4
RING_CENTRES = np.sqrt(2) * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)

STACKED_USES = 6
"""How often each grey image appears: twice in each channel, so that MNIST gives 120,000 samples."""
STACKED_CHANNELS = 3

# torchvision's own CIFAR10 class fetches pickles.
CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR10_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
BY_HAND = {
    "mnist": "MNIST's train-images-idx3-ubyte.gz",
    "fashion-mnist": "Fashion-MNIST's train-images-idx3-ubyte.gz",
    "cifar10": "the unpacked binary version of CIFAR-10 (data_batch_*.bin)",
    "svhn": "SVHN's train_32x32.mat",
}


def is_ring(settings: DataSettings) -> bool:
    return settings.dataset == "ring" and not settings.path


def ring_points(per_mode: int = 2**14) -> np.ndarray:
    """Eight Gaussians on a circle: the MCL-GAN paper's test of mode coverage."""
    centres = np.tile(RING_CENTRES, (per_mode, 1))
    return (centres + RING_SIGMA * np.random.default_rng(0).standard_normal(centres.shape)).astype(np.float32)


def stacked(grey: Dataset, cache: Path) -> Dataset:
    """Stacked MNIST (Metz et al., 2017), from any labelled dataset: three random grey images as one image's channels.

    A sample's class is its mode: its channels' labels as the digits of one number, red's first.
    """
    labels, (count, height, width, _) = grey.required_labels("data.stack_channels"), grey.array.shape
    # RandomState's stream is frozen, so a run finds the same dataset under any later NumPy.
    chosen = np.random.RandomState(0).permutation(STACKED_USES * count).reshape(-1, STACKED_CHANNELS) % count
    file = cache / "decoded" / f"{cache_key(['stacked', grey.digest()])}.npy"

    def write() -> str:
        needed = STACKED_USES * grey.array.nbytes
        require_disk_space(file, needed, "the stacked images", "use another disk for data.cache")
        rows = max(1, 2**22 // (height * width))
        with atomic_file(file) as out:
            write_npy_header(out, (len(chosen), height, width, STACKED_CHANNELS))
            for start in range(0, len(chosen), rows):
                out.write(grey.array[chosen[start : start + rows], :, :, 0].transpose(0, 2, 3, 1).tobytes())
                release_pages(grey.array)
        return array_digest(read_npy(file))

    digest, classes = made_once(file, write), len(grey.classes)
    grey.report.add("stacked", f"three images to a sample, for {classes**STACKED_CHANNELS:,} modes")
    dataset = Dataset({"images": read_npy(file)}, report=grey.report, digests={"images": lambda: digest})
    return dataset.with_classes(np.ravel_multi_index(tuple(labels[chosen].T), (classes,) * STACKED_CHANNELS))


def _fetch(name: str, folder: Path) -> None:
    from torchvision import datasets

    if name == "cifar10":
        datasets.utils.download_and_extract_archive(CIFAR10_URL, str(folder), md5=CIFAR10_MD5)
    else:
        sets = {"mnist": datasets.MNIST, "fashion-mnist": datasets.FashionMNIST, "svhn": datasets.SVHN}
        sets[name](str(folder), download=True)


def downloaded(name: str, cache: Path) -> Path:
    """The folder that holds the dataset, fetched through torchvision if it is not yet whole."""
    folder = cache / "downloads" / name
    with locked(folder / ".lock"):
        if not (folder / ".complete").exists():
            instead = f"fetch {BY_HAND[name]} on a machine with a network, and pass its folder as --data"
            try:
                _fetch(name, folder)
            except ImportError as error:
                raise UserError(
                    f"downloading {name} needs torchvision: `pip install torchvision`, or {instead}"
                ) from error
            except Exception as error:  # torchvision passes on whatever the network or the archive raises.
                raise UserError(
                    f"could not download {name} ({' '.join(str(error).split())}). Try again, or {instead}"
                ) from error
            (folder / ".complete").touch()
    return folder
