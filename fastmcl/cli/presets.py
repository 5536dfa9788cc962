"""`fastmcl presets`."""

from typing import Annotated

from typer import Argument

from fastmcl.cli.options import Plugins

BY_JOB = {
    "New images like your own": ["quick", "photos", "celeba"],
    "From one image, or a caption, to another image": ["paired", "upscale", "translation", "text-to-image"],
    "A first try, with no data of your own": ["mnist-quick", "ring"],
    "Public datasets": [
        "mnist", "mnist-conditional", "fashion-mnist", "cifar10", "svhn", "stacked-mnist", "stylegan2-cifar10",
        "stylegan2-celeba",
    ],
    "The papers' own settings": [
        "paper-mnist", "paper-fashion-mnist", "paper-cifar10", "paper-celeba", "paper-ring", "paper-stylegan2",
        "paper-translation", "paper-text-to-image", "paper-lcnn", "benchmark",
    ],
}  # fmt: skip
"""The usual choice comes first."""


def presets(
    name: Annotated[str | None, Argument(help="Print this preset's TOML.")] = None, plugin: Plugins = None
) -> None:
    """List the presets, or print one to start your own from."""
    from fastmcl.config import load
    from fastmcl.display import terminal

    if name is not None:
        print(load.preset_text(name), end="")
        return
    purposes = {preset: text.splitlines()[0].removeprefix("# ") for preset, text in load.presets().items()}
    for job, names in BY_JOB.items():
        terminal.print_table(job, ["name", "what it trains"], ([each, purposes[each]] for each in names), 2)
