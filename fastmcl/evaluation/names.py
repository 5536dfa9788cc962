"""What each score is called. Only the standard Inception network's are FID, KID and Inception Score."""

import math
from typing import Any

NAMES = {
    "distance": "Fréchet distance",
    "kernel_distance": "kernel distance",
    "class_score": "classifier score",
    "class_score_std": "its spread over 10 splits",
    "recall": "PRD recall (F_8)",
    "precision": "PRD precision (F_1/8)",
    "knn_precision": "k-NN precision",
    "knn_recall": "k-NN recall",
    "ndb": "NDB",
    "jsd": "JSD",
    "diversity": "feature diversity",
    "lpips": "LPIPS diversity",
    "psnr": "PSNR",
    "input_psnr": "PSNR of the input",
    "ssim": "SSIM",
    "input_ssim": "SSIM of the input",
    "target_lpips": "LPIPS to the target",
    "input_target_lpips": "LPIPS of the input",
    "nearest_distance": "distance to the nearest real image",
    "real_nearest_distance": "that distance within the real data",
    "near_copies": "share of near copies",
    "real_near_copies": "that share within the real data",
    "components": "components for 83% of the energy",
    "real_components": "components in the real data",
    "modes_covered": "modes covered",
    "modes": "modes in the real data",
    "on_mode": "share on a mode",
    "mode_kl": "KL of the modes from uniform",
    "classifier_accuracy": "mode classifier's held-out accuracy",
    "heads_in_use": "heads in use",
    "purity": "head purity",
}
LOWER_IS_BETTER = ("distance", "kernel_distance", "ndb", "jsd", "mode_kl", "target_lpips")
HIGHER_IS_BETTER = (
    "class_score", "recall", "precision", "knn_precision", "knn_recall", "diversity", "lpips", "modes_covered",
    "on_mode", "heads_in_use", "purity", "psnr", "ssim",
)  # fmt: skip
BEST_AS_THE_REAL_SET = ("components", "nearest_distance", "near_copies")
STANDARD_NAMES = {"distance": "FID", "kernel_distance": "KID", "class_score": "Inception Score"}
CLASS_COLUMNS = {
    "distance": "Fréchet", "kernel_distance": "kernel", "knn_precision": "precision", "knn_recall": "recall",
    "generated_count": "drawn", "real_count": "real",
}  # fmt: skip
"""Short, so that a terminal has room for the classes' names."""
STANDARDISED = {"columns": "standardised"}
"""In the method of points' scores. Earlier versions scored them in their own units."""


def score_names(method: dict[str, Any]) -> dict[str, str]:
    return NAMES | STANDARD_NAMES if method.get("standard_inception") else NAMES


def named_scores(scores: dict[str, Any]) -> dict[str, float]:
    return {name: scores[key] for key, name in score_names(scores["method"]).items() if key in scores}


def format_score(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def describe_method(method: dict[str, Any]) -> str:
    return ", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in method.items())


def class_table(per_class: dict[str, dict[str, float]], method: dict[str, Any]) -> list[list[str]]:
    """A heading, then a row for each class from the worst to the best."""
    names = CLASS_COLUMNS | (STANDARD_NAMES if method.get("standard_inception") else {})
    keys = [key for key in names if any(key in scores for scores in per_class.values())]
    by = "kernel_distance" if "kernel_distance" in keys else "distance"
    worst_first = sorted(per_class.items(), key=lambda item: -item[1].get(by, -math.inf))
    rows = ([name, *(format_score(own[key]) if key in own else "–" for key in keys)] for name, own in worst_first)
    return [["class", *(names[key] for key in keys)], *rows]


def better_direction(key: str) -> str:
    if key in BEST_AS_THE_REAL_SET:
        return "as the real data"
    return "lower" if key in LOWER_IS_BETTER else "higher" if key in HIGHER_IS_BETTER else ""
