"""The named sets, fetched through torchvision."""

from pathlib import Path

from fastmcl.errors import UserError
from fastmcl.files import locked

# torchvision's own CIFAR10 class fetches pickles.
CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR10_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
BY_HAND = {
    "mnist": "MNIST's train-images-idx3-ubyte.gz",
    "fashion-mnist": "Fashion-MNIST's train-images-idx3-ubyte.gz",
    "cifar10": "the unpacked binary version of CIFAR-10 (data_batch_*.bin)",
    "svhn": "SVHN's train_32x32.mat",
}


def _fetch(name: str, folder: Path) -> None:
    from torchvision import datasets

    if name == "cifar10":
        datasets.utils.download_and_extract_archive(CIFAR10_URL, str(folder), md5=CIFAR10_MD5)
    else:
        sets = {"mnist": datasets.MNIST, "fashion-mnist": datasets.FashionMNIST, "svhn": datasets.SVHN}
        sets[name](str(folder), download=True)


def downloaded(name: str, cache: Path) -> Path:
    """The folder that holds the set, fetched now if it is not yet whole."""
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
