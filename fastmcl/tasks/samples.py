"""A config's real samples, and what its networks must know of them."""

from fastmcl.config import Config
from fastmcl.config.local_paths import require_paths
from fastmcl.data.account import counted
from fastmcl.data.decode import Progress
from fastmcl.data.load import Samples
from fastmcl.data.real_set import FileReader, check_paths, digest_of_set
from fastmcl.data.shapes import Shapes, point_units
from fastmcl.errors import UserError
from fastmcl.tasks.task import task_for


def check_data_path(config: Config) -> None:
    require_paths(config, "data.path", "data.target", "text.encoder")
    if not config.data.path and not config.data.dataset:
        raise UserError("this preset has no data of its own; give --data PATH")
    if task_for(config).condition == "image" and not config.data.target:
        raise UserError("translation needs a second set of pictures; give --target PATH")
    check_paths(config.data)


def load_samples(
    config: Config, progress: Progress = lambda done, total: None, reverse: bool = False, *, training: bool = True
) -> Samples:
    """The real samples that the generator imitates, with its conditions.

    Without `training`, the batch's size does not matter, and only a class-conditional run needs labels.
    """
    check_data_path(config)
    task = task_for(config)
    labels_for = task.labels_needed_by if training or task.condition == "class" else ""
    samples = task.load(FileReader(config, progress), reverse, labels_for)
    fewest = min(len(domain.array) for domain in (samples, samples.other_domain) if domain is not None)
    if training and fewest < config.train.batch:
        samples.notes.append(
            f"a set of {counted(fewest, 'sample')} is smaller than train.batch, {config.train.batch}, "
            "so every batch repeats some"
        )
    return samples


def fingerprint(config: Config, samples: Samples) -> str:
    return digest_of_set(samples, task_for(config).labels_needed_by)


def shapes_of(config: Config, samples: Samples) -> Shapes:
    condition, stored = task_for(config).condition, samples.array.shape
    classes = samples.class_names() if condition == "class" else ()
    embedding = samples.conditions.shape[1] if condition == "text" and samples.conditions is not None else 0
    if len(stored) == 2:
        return Shapes(stored[1:], classes, embedding, *point_units(samples.array), samples.array.dtype == "float64")
    return Shapes((stored[3], *stored[1:3]), classes, embedding)


def smallest_shapes(config: Config) -> Shapes:
    """The data's shapes as far as the settings fix them, and otherwise the least that they could be."""
    task, data = task_for(config), config.data
    sample = (1,) if task.family.points else data.image_shape
    return Shapes(sample, ("",) if task.condition == "class" else (), 1 if task.condition == "text" else 0)


def shapes_need_data(config: Config) -> bool:
    """The points' dimensions, the classes and the captions' embedding come from the data."""
    task = task_for(config)
    return task.family.points or task.condition in ("class", "text")
