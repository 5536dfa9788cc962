"""The names that a Dataset has for its numbered classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from fastmcl.errors import UserError


def _own_names(dataset: Any, label_key: str | None) -> Sequence[str] | None:
    """torchvision's `classes`, or a Hugging Face ClassLabel's `names`."""
    if getattr(dataset, "target_transform", None) is not None:  # Its labels may be any other numbers.
        return None
    features = getattr(dataset, "features", None)
    names = getattr(features.get(label_key), "names", None) if isinstance(features, Mapping) else None
    numbers = getattr(dataset, "class_to_idx", None)
    if names is None and isinstance(numbers, Mapping) and set(numbers.values()) == set(range(len(numbers))):
        names = sorted(numbers, key=numbers.__getitem__)
    names = getattr(dataset, "classes", None) if names is None else names
    names = names.tolist() if isinstance(names, np.ndarray) else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        return None
    if all(name.startswith(f"{number} - ") for number, name in enumerate(names)):  # MNIST's "7 - seven" is 7.
        return None
    return names if len(set(names)) == len(names) else None


def _names_by_item(dataset: Any, label_key: str | None) -> list[Sequence[str] | None]:
    if isinstance(dataset, ConcatDataset):
        return [names for part in dataset.datasets for names in _names_by_item(part, label_key)]
    if isinstance(dataset, Subset):
        whole = _names_by_item(dataset.dataset, label_key)
        return [whole[index] for index in dataset.indices]
    return [_own_names(dataset, label_key)] * len(dataset)


def has_class_names(dataset: Any) -> bool:
    return has_class_names(dataset.dataset) if isinstance(dataset, Subset) else _own_names(dataset, None) is not None


def named_labels(dataset: Any, labels: list[Any], label_key: str | None) -> list[Any]:
    """Each item's label as its own Dataset names it. If one of them has no name, all stay as they are."""
    by_item = _names_by_item(dataset, label_key)
    if len(by_item) != len(labels):
        return labels
    named = []
    for label, names in zip(labels, by_item, strict=True):
        if names is None or type(label) is not int or not -1 <= label < len(names):
            if len({tuple(own) for own in {id(own): own for own in by_item}.values() if own}) > 1:
                raise UserError(f"the parts of the Dataset number their classes differently, and {label!r} has no name")
            return labels
        named.append(None if label == -1 else names[label])
    return named
