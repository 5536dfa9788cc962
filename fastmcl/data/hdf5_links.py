"""The other files that an HDF5 file points to: by external links, virtual datasets and external storage."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastmcl.data.extras import import_extra

MAX_DEPTH = 8


def linked_nodes(group: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Every dataset by name, through external links too. A link that leads nowhere comes as the file that it names."""
    nodes = [("", group)]
    group.visititems(lambda name, node: nodes.append((name, node)))
    for name, node in nodes:
        if hasattr(node, "shape"):
            yield prefix + name, node
            continue
        for key in node:
            if (file := getattr(node.get(key, getlink=True), "filename", None)) is None:
                continue
            place, target = f"{prefix}{name}/{key}" if name else prefix + key, node.get(key)
            if target is None or hasattr(target, "shape"):
                yield place, file if target is None else target
            elif depth < MAX_DEPTH:
                yield from linked_nodes(target, f"{place}/", depth + 1)


def _found(name: str, holder: Path) -> list[Path]:
    """Where the HDF5 library looks for a virtual dataset's source. %b stands for a number."""
    if name == ".":
        return [holder]
    places = (holder.parent / name, Path(name), holder.parent / Path(name).name)
    if "%b" in name:
        return sorted(file for place in places[:2] for file in place.parent.glob(place.name.replace("%b", "*")))
    return [place for place in places if place.is_file()][:1]


def files_behind(dataset: Any, depth: int = 0) -> Iterator[Path | str]:
    """The files that hold a dataset's values. A missing source, which HDF5 reads as blank rows, comes as a message.

    An exception would keep the dataset open in its traceback, and with it the old versions of its sources.
    """
    holder = Path(dataset.file.filename)
    yield holder
    yield from (Path(name) for name, _, _ in dataset.external or ())
    if not dataset.is_virtual or depth == MAX_DEPTH:
        return
    for name, inner in dict.fromkeys((source.file_name, source.dset_name) for source in dataset.virtual_sources()):
        missing = f"{dataset.name} in {holder} takes rows from {inner} in {name}, which is missing"
        if not (files := _found(name, holder)):
            yield missing
        for path in files:
            with import_extra("h5py", "hdf5", path).File(path, "r") as file:
                yield from (
                    files_behind(file[inner], depth + 1) if inner in file else [path if "%b" in inner else missing]
                )
