"""Whether a run makes what it is asked for, judged by what is learnt from the real data alone."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fastmcl.data.arrays import spread
from fastmcl.data.cache import cache_folder
from fastmcl.data.dataset import Dataset
from fastmcl.errors import UserError
from fastmcl.evaluation.classifier import train_classifier
from fastmcl.evaluation.pixels import pixel_rows
from fastmcl.evaluation.scorer import features_for
from fastmcl.inference.generator import TrainedRun
from fastmcl.tasks.conditions import picker

Judge = Callable[[TrainedRun, Dataset], dict[str, float]]
VERDICT_NAMES = {
    "digit": "digit matches",
    "worst_digit": "the worst digit's",
    "colour": "colour matches",
    "variety": "spread against the real one",
    "pixel_variety": "the same, in pixels",
    "in_target": "in the target domain",
    "in_source": "the same, in reverse",
    "layout": "layout, own input",
    "layout_by_chance": "layout, another input",
    "covered": "real images covered",
    "judge": "judge's held-out accuracy",
}
COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0), "white": (1, 1, 1)}
"""Those of the captioned digits, each of whose files is named COLOUR-NUMBER.png."""
JUDGED = 2000
TRANSLATED, TRANSLATIONS_EACH = 500, 8
NEAREST_DRAWS, MOST_COVERED = 1000, 10_000


def group_spread(rows: np.ndarray, groups: np.ndarray) -> float:
    """The mean over the groups of the root mean square distance from the group's own centre."""
    return float(np.mean([np.sqrt(rows[groups == group].var(0).sum()) for group in np.unique(groups)]))


def _drawn(trained: TrainedRun, conditions: np.ndarray, each: int = 1) -> np.ndarray:
    return np.concatenate([*trained.generate(each * len(conditions), 0, picker(conditions, each))])


def _grey(images: np.ndarray) -> np.ndarray:
    return images.max(axis=3, keepdims=True)


def _colour_matches(made: np.ndarray, names: list[str]) -> dict[str, float]:
    wanted = [Path(name).name.split("-")[0] for name in names]
    if made.shape[3] != 3 or not wanted or set(wanted) - COLOURS.keys():
        return {}
    palette = np.array(list(COLOURS.values()))
    nearest = (made.sum(axis=(1, 2)) @ palette.T / np.linalg.norm(palette, axis=1)).argmax(axis=1)
    return {"colour": float((np.array(list(COLOURS))[nearest] == wanted).mean())}


def digits(trained: TrainedRun, real: Dataset) -> dict[str, float]:
    """For classes or captions. A colour-blind classifier of the labels, and the spread within one condition."""
    if real.conditions is None or trained.condition.needs_target or real.array.ndim != 4:
        raise UserError("the judge digits needs a run on images with classes or captions")
    labels, images = real.required_labels("the judge digits"), _grey(np.asarray(real.array))
    classifier = train_classifier(images, labels, cache_folder(trained.config.data.cache))
    asked = np.random.default_rng(0).choice(len(labels), min(JUDGED, len(labels)), replace=False)
    conditions = real.conditions[real.columns["captions"][asked, 0] if "captions" in real.columns else asked]
    groups = np.unique(conditions.round(3), axis=0, return_inverse=True)[1].ravel()
    made = _drawn(trained, conditions)
    right = classifier(_grey(made)) == labels[asked]
    worst = min(right[labels[asked] == label].mean() for label in np.unique(labels[asked]))
    scores = {"digit": float(right.mean()), "worst_digit": float(worst), "judge": classifier.accuracy}
    # The last convolution's features, since in the dense layer after it a badly drawn digit would count as variety.
    convolutional = replace(classifier, network=classifier.network[:-2])
    for key, rows_of in (("variety", convolutional.features), ("pixel_variety", pixel_rows)):
        if real_spread := group_spread(rows_of(images[asked]), groups):
            scores[key] = group_spread(rows_of(_grey(made)), groups) / real_spread
    return scores | _colour_matches(made, [real.names[index] for index in asked] if real.names else [])


def _layout_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """The mean correlation of two datasets' edge maps, which does not care that a white petal has turned dark."""

    def edges(image: np.ndarray) -> np.ndarray:
        strength = np.hypot(*np.gradient(image.astype(float), axis=(0, 1))).mean(axis=2)
        return (strength - strength.mean()) / max(strength.std(), 1e-6)

    return float(np.mean([(edges(one) * edges(other)).mean() for one, other in zip(first, second, strict=True)]))


def domains(trained: TrainedRun, real: Dataset) -> dict[str, float]:
    """For translation: logistic regression on `eval.features`, and one input's spread against the whole target's."""
    if not trained.condition.needs_target or real.conditions is None:
        raise UserError("the judge domains needs a translation run")
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import train_test_split

    network = features_for(trained.config, trained.device)

    def features(images: np.ndarray) -> np.ndarray:
        return network(images)[0]

    sources, targets = spread(real.conditions, TRANSLATED), spread(real.array, TRANSLATED)
    rows = np.concatenate([features(sources), features(targets)])
    in_target = np.arange(len(rows)) >= len(sources)
    train, held_out, train_in_target, held_out_in_target = train_test_split(rows, in_target, random_state=0)
    model = LogisticRegression(C=0.1, class_weight="balanced", max_iter=1000).fit(train, train_in_target)

    repeated = _drawn(trained, spread(sources, TRANSLATED // TRANSLATIONS_EACH), TRANSLATIONS_EACH)
    by_input, by_chance = (np.arange(len(x)) // TRANSLATIONS_EACH for x in (repeated, targets))
    by_chance = np.random.default_rng(0).permutation(by_chance)  # Groups of one size, for a spread is biased in few.
    there = _drawn(trained, sources)
    trained.steer(reverse=True)
    back = _drawn(trained, targets)
    made, inputs = np.concatenate([there, back]), np.concatenate([sources, targets])
    return {
        "in_target": float(model.predict(features(there)).mean()),
        "in_source": float(1 - model.predict(features(back)).mean()),
        "variety": group_spread(features(repeated), by_input) / group_spread(rows[in_target], by_chance),
        "pixel_variety": group_spread(pixel_rows(repeated), by_input) / group_spread(pixel_rows(targets), by_chance),
        "layout": _layout_correlation(made, inputs),
        "layout_by_chance": _layout_correlation(made, np.roll(inputs, len(sources) // 2, axis=0)),
        "judge": float(model.score(held_out, held_out_in_target)),
    }


def nearest(trained: TrainedRun, real: Dataset) -> dict[str, float]:
    """For a small dataset: how many of its images are the nearest, in pixels, to one of 1,000 samples."""
    if len(real) > MOST_COVERED:
        raise UserError(f"the judge nearest takes a dataset of at most {MOST_COVERED:,} samples; got {len(real):,}")
    batches = trained.generate(NEAREST_DRAWS, 0, picker(real.conditions, seed=0))
    made = np.concatenate([pixel_rows(batch) for batch in batches])
    rows = np.concatenate([pixel_rows(real.array[start : start + 256]) for start in range(0, len(real), 256)])
    return {"covered": len(torch.cdist(torch.tensor(made), torch.tensor(rows)).argmin(1).unique())}


JUDGES: dict[str, Judge] = {"digits": digits, "domains": domains, "nearest": nearest}
