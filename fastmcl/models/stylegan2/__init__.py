"""StyleGAN2 (Karras et al., 2020)."""

from torch import nn

from fastmcl.errors import UserError
from fastmcl.models.grid import GridSizes, base_grid
from fastmcl.models.registry import ModelSpec, register_model
from fastmcl.models.stylegan2.discriminator import Discriminator
from fastmcl.models.stylegan2.equalised import equalise
from fastmcl.models.stylegan2.generator import Generator
from fastmcl.models.stylegan2.settings import WIDTH_KEYS, channels_by_side, resolutions


@register_model(
    "stylegan2",
    sizes=GridSizes(32, 1024),
    settings=(
        "model.conditional",
        "penalty.generator_lcnn",
        "penalty.path_length",
        "engine.batch_styles",
        "engine.triton_filter",
    ),
    tuned=True,
    prepare_head=equalise,
    inherited=WIDTH_KEYS,
)
def build(spec: ModelSpec) -> tuple[nn.Module, nn.Module]:
    model, settings, (channels, height, width) = spec.config.model, spec.config.stylegan2, spec.shape
    if settings.freeze_d and not spec.config.train.init_from:
        raise UserError("stylegan2.freeze_d needs --init-from, or the frozen layers would stay random")
    sides, grid = resolutions(height, width), base_grid(height, width)[:2]
    every_width = channels_by_side(sides[-1], model.width, settings.wide_up_to)
    widths = {side: every_width[side] for side in sides}
    return (
        Generator(spec.latent, channels, widths, model.depth, settings.mixing, grid, spec.classes, settings),
        Discriminator(channels, widths, grid, spec.classes, settings),
    )
