"""A config's real samples, and what its networks must know of them."""

from fastmcl.config import Config
from fastmcl.config.local_paths import require_paths
from fastmcl.data.dataset import Dataset, Shapes
from fastmcl.data.load import Loader, check_paths
from fastmcl.data.normalise import point_units
from fastmcl.data.report import Progress, counted, no_progress
from fastmcl.errors import UserError
from fastmcl.tasks.conditions import Condition, as_condition
from fastmcl.tasks.task import task_for


def _condition(config: Config) -> Condition:
    return as_condition(task_for(config).condition)


def check_data_path(config: Config) -> None:
    require_paths(config, "data.path", "data.target", "text.encoder")
    if not config.data.path and not config.data.dataset:
        raise UserError("this preset has no data of its own; give --data PATH")
    if _condition(config).needs_target and not config.data.target:
        raise UserError("translation needs a second dataset of images; give --target PATH")
    check_paths(config.data)


def load_real_data(
    config: Config, progress: Progress = no_progress, reverse: bool = False, *, training: bool = True
) -> Dataset:
    """The real samples that the generator imitates, with its conditions.

    Without `training`, the batch's size does not matter, and only a class-conditional run needs labels.
    """
    check_data_path(config)
    task = task_for(config)
    labels_for = task.labels_needed_by if training or _condition(config).needs_labels else ""
    dataset = task.load(Loader(config, progress), reverse, labels_for)
    fewest = min(len(domain) for domain in (dataset, dataset.unpaired) if domain is not None)
    if training and fewest < config.train.batch:
        dataset.report.warnings.append(
            f"a dataset of {counted(fewest, 'sample')} is smaller than train.batch, {config.train.batch}, "
            "so every batch repeats some"
        )
    return dataset


def fingerprint(config: Config, dataset: Dataset) -> str:
    return dataset.fingerprint(task_for(config).labels_needed_by)


def shapes_of(config: Config, dataset: Dataset) -> Shapes:
    stored = dataset.array.shape
    if len(stored) == 2:
        shapes = Shapes(stored[1:], (), 0, *point_units(dataset.array), dataset.array.dtype == "float64")
    else:
        shapes = Shapes((stored[3], *stored[1:3]))
    return _condition(config).shapes(shapes, dataset)


def smallest_shapes(config: Config) -> Shapes:
    """The data's shapes as far as the settings fix them, and otherwise the least that they could be."""
    return _condition(config).shapes(Shapes((1,) if task_for(config).family.points else config.data.image_shape), None)


def shapes_need_data(config: Config) -> bool:
    """The points' dimensions, the classes and the captions' embedding come from the data."""
    return task_for(config).family.points or _condition(config).adds_shapes
