"""The README of a shared model, as the Hugging Face Hub shows it."""

from typing import Any

from fastmcl import __version__
from fastmcl.config.load import toml_value
from fastmcl.config.local_paths import is_withheld, without_local_paths, without_path
from fastmcl.config.schema import defaults
from fastmcl.evaluation.names import describe_method, format_score, named_scores
from fastmcl.inference.generator import TrainedRun
from fastmcl.markdown import plain, table

BY_OPTION = {
    "texts": ("text-to-image", 'texts=["a caption"]'),
    "inputs": ("image-to-image", 'inputs="input.png"'),
}
"""The Hub's name for the task, and what the snippet gives."""
MOST_CLASSES = 100
LICENCE = """**To be filled in by the author:** what the training data is, who made it, and its licence.
State the licence of these weights as `license:` at the top of this file."""


def _summary(trained: TrainedRun) -> str:
    channels, *size = trained.shapes.sample
    made = f"{size[1]}×{size[0]} images" if size else f"points in {channels} dimensions"
    weights = sum(weight.numel() for weight in trained.generator.parameters())
    steps = f", after {trained.step:,} steps" if trained.step else ""
    text = f"The model is {trained.config.model.kind}, with {weights:,} weights, trained on {made}{steps}."
    if classes := trained.shapes.classes:
        more = ", and more that config.json lists" * (len(classes) > MOST_CLASSES)
        text += f" Its classes are {', '.join(classes[:MOST_CLASSES])}{more}."
    if not (trained.task.family.is_built_in and trained.task.is_built_in):
        text += " Its code is the author's own and is not here: import the module that registers it first."
    return plain(text)


def _scores(against: str, scores: dict[str, Any]) -> str:
    method = {key: without_path(value) for key, value in scores["method"].items()}
    rows = ([name, format_score(value)] for name, value in named_scores(scores).items())
    return f"{plain(f'Against {without_path(against)}; {describe_method(method)}.')}\n\n{table(['score', ''], rows)}"


def model_card(trained: TrainedRun, scores: list[tuple[str, dict[str, Any]]], grid: str | None) -> str:
    """`scores` holds each result, after what it was scored against. `grid` is the sample grid's file name."""
    kinds = (BY_OPTION[option] for option in trained.condition.options if option in BY_OPTION)
    task, given = next(kinds, ("other" if trained.shapes.are_points else "unconditional-image-generation", "16"))
    usual, settings = defaults(), without_local_paths(trained.config.flat())
    # Each is one line that starts with its key, so no value can end the block.
    changed = (f"{k} = {toml_value(v)}\n" for k, v in settings.items() if v != usual.get(k) and not is_withheld(v))
    blocks = [
        f"---\nlibrary_name: fastmcl\npipeline_tag: {task}\ntags:\n- gan\n---",
        "# A generator trained with fastmcl",
        _summary(trained),
        grid and f"![Generated samples, not picked]({grid})",
        "## Use",
        f"With fastmcl {__version__} or later:",
        "```python\nimport fastmcl\n\n"
        'model = fastmcl.open_run(".")  # This folder, or "hf://USER/NAME".\n'
        f"samples = model.sample({given})\n```",
        "## Scores",
        *([_scores(*each) for each in scores] or ["It has not been scored."]),
        "## Data and licence",
        LICENCE,
        "## Settings",
        "These differ from fastmcl's defaults. config.json has them all.",
        f"```toml\n{''.join(changed)}```",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"
