"""The settings' types, defaults and limits. `make settings` writes the docstrings to docs/settings.md."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field

from fastmcl.config.data import DataSettings
from fastmcl.config.values import (
    ADJUSTABLE,
    NAME_OR_PATH,
    Adjustable,
    Count,
    Decay,
    NameOrPath,
    Option,
    Period,
    Positive,
    Probability,
    Section,
    Switch,
    Weight,
    Whole,
)
from fastmcl.errors import UserError
from fastmcl.loss.config import MAX_HEADS, Backend, Kind, LossConfig, Reduction
from fastmcl.registry import Registry

TERM_TABLES = ("generator.terms.", "discriminator.terms.")


class ModelSettings(Section):
    kind: str = "dcgan"
    """`mlp` (points), `image-mlp`, `dcgan`, `light`, `stylegan2`, `drit`, `stackgan`, `unet`, `upscaler`,
    or [a name that you have registered](api.md#your-own-networks)."""
    heads: Annotated[int, Field(ge=1, le=MAX_HEADS)] = 10
    """M, up to 256: the discriminator's heads, or GMAN's separate discriminators."""
    width: Count = 64
    """The base channel count, StyleGAN2's greatest one, or the MLP's hidden size."""
    depth: Count = 3
    """The MLP's hidden layers, StyleGAN2's mapping layers, the U-Net's levels, or the others' residual blocks."""
    latent: Count = 100
    """Size of the generator's noise."""
    spectral_norm: bool | Literal["body"] = False
    """Normalise every discriminator layer: with the heads (`true`), or without (`"body"`). In DCGAN it takes the place
    of BatchNorm."""
    batch_norm: bool = True
    """Use BatchNorm in DCGAN's discriminator. `penalty.r1` works better without it."""
    first_bias: bool = True
    """Give the first convolution of DCGAN's discriminator a bias. Without one it is blind to a batch's contrast."""
    last_bias: bool = False
    """Give the last convolution of DCGAN's generator a bias, with which it draws an even background sooner."""
    conditional: bool = False
    """Give the generator and the discriminator each sample's class."""
    class_code: Literal["fixed", "learned"] = "fixed"
    """DCGAN's class embedding: fixed or learned. A learned one drowns the noise, so that each class collapses."""
    options: dict[str, Option] = Field(default={})
    """A table of numbers, text, booleans and lists of them, which your own model gets as `spec.options`."""


class CriticSettings(Section):
    backbone: Annotated[str | list[str], NAME_OR_PATH] = ""
    """The frozen, [pretrained network](quick.md#the-critic) that the critic looks through, or a list of them. Each is a
    timm model on the Hub, or its folder or `.safetensors` file, and may end in `@SIDE`."""

    @property
    def backbones(self) -> list[str]:
        return [name for name in ([self.backbone] if isinstance(self.backbone, str) else self.backbone) if name]


class LossSettings(Section):
    """`backend`, and the fields of `LossConfig`."""

    backend: Backend = "auto"
    """The Triton kernels, or the PyTorch reference. "auto" takes the kernels on a GPU that can run them."""
    kind: Kind = LossConfig.kind
    """The adversarial loss. [loss.md](loss.md#definition) defines it and the terms below."""
    experts: Count = LossConfig.experts
    """k: how many heads each sample trains as its experts. It can be [derived](training.md#derived-settings)."""
    alpha: Adjustable[Weight] = LossConfig.alpha
    """Weight of the non-experts' soft labels."""
    tau: Positive = LossConfig.tau
    """Temperature of the softmax that gives each head's share. It can be [derived](training.md#derived-settings)."""
    beta_d: Adjustable[Weight] = LossConfig.beta_d
    """Weight of the real samples' balance."""
    beta_g: Adjustable[Weight] = LossConfig.beta_g
    """Weight of the generated samples' balance."""
    beta_load: Adjustable[Weight] = LossConfig.beta_load
    """Weight of the load term, which keeps every head in use; 0 gives the paper's loss."""
    gamma: Adjustable[Weight] = LossConfig.gamma
    """Weight of the L1 term on the real samples' outputs."""
    lcnn_real: Adjustable[Weight] = LossConfig.lcnn_real
    """Weight of the real samples' squared logits."""
    lcnn_fake: Adjustable[Weight] = LossConfig.lcnn_fake
    """Weight of the generated samples' squared logits."""
    reduction: Reduction = LossConfig.reduction
    """Average over samples and heads, over samples alone, or add up."""
    own: Adjustable[Probability] = LossConfig.own
    """Where a generated sample is drawn for one head: the share of its weight that goes to that head."""

    def to_config(self) -> LossConfig:
        return LossConfig(**{field.name: getattr(self, field.name) for field in dataclasses.fields(LossConfig)})


class PenaltySettings(Section):
    generator_lcnn: Adjustable[Weight] = 0.0
    """Weight of the mean square of the generator's last pre-activation. It follows the LCNN schedule."""
    r1: Adjustable[Weight] = 0.0
    """γ of [R1](stylegan2.md#lazy-regularisers): the penalty is γ/2 times the squared input gradient of a real sample's
    expert logits."""
    r1_every: Period = 16
    """Steps between R1 penalties."""
    path_length: Adjustable[Weight] = 0.0
    """Weight of StyleGAN2's path-length penalty."""
    path_length_every: Period = 4
    """Steps between path-length penalties."""
    mode_seeking: Adjustable[Weight] = 0.0
    """Weight of [MSGAN's term](conditional.md), in a conditional run."""
    code: Weight = 0.0
    """With cluster heads, weight of the distance from a sample's features to [its code](quick.md#heads)."""


class AugmentSettings(Section):
    probability: Probability = 0.0
    """The chance of each [transform](stylegan2.md#augmentation) on each image that the discriminator sees, as in
    DiffAugment. With `augment.adaptive`, it starts here."""
    adaptive: bool = False
    """ADA: raise the probability while the discriminator overfits, and lower it otherwise."""
    target: Probability = 0.6
    """The mean sign of the real samples' expert scores above which it counts as overfitting."""
    ramp_images: Count = 500_000
    """Real images over which the probability could move by 1."""
    colour: bool = True
    """Change brightness, saturation and contrast."""
    translation: bool = True
    """Shift the image."""
    cutout: bool = True
    """Cover a square with grey."""
    flip: bool = False
    """Mirror left to right. At a high probability this [leaks](stylegan2.md#augmentation) into the samples."""

    @property
    def is_on(self) -> bool:
        return self.adaptive or self.probability > 0


class ScheduleSettings(Section):
    steps: Adjustable[Count] = 50_000
    """Steps over which the balance weights, the LCNN weights and the learning rates move. It is apart from
    `train.steps`, so that a run can be extended exactly."""
    balance_final: Adjustable[Positive] = 0.1
    """The balance weights decay exponentially to this multiple of themselves."""
    lcnn_final: Adjustable[Weight] = 1.0
    """The LCNN weights move linearly to this multiple of themselves."""


class OptimizerSettings(Section):
    lr: Adjustable[Positive] = 2e-4
    """Adam's learning rate, unless `generator.lr` or `discriminator.lr` gives another. It can be
    [derived](training.md#derived-settings)."""
    beta1: Decay = 0.5
    """Decay of Adam's mean of the gradient. It can be [derived](training.md#derived-settings)."""
    beta2: Decay = 0.999
    """Decay of Adam's mean of the squared gradient."""
    orthogonalise: Literal["none", "hidden", "all"] = "none"
    """The layers whose gradients are [orthogonalised](training.md#orthogonalised-gradients) before Adam. `hidden`
    leaves out those with at most four inputs or outputs, such as the image's channels. It can be derived."""
    orthogonal_decay: Weight = 0.0
    """Weight decay for those layers, as a multiple of the rate."""


class NetworkSettings(Section):
    """How one side's networks are optimised."""

    lr: Adjustable[Positive | Literal["auto"]] = "auto"
    """Adam's learning rate for this side; by default `optimizer.lr` times `lr_ratio`."""
    lr_ratio: Adjustable[Positive] = 1.0
    """For a side without a rate of its own, its multiple of `optimizer.lr`."""
    weight_decay: Weight = 0.0
    """An L2 term in Adam's gradient."""
    orthogonalise: bool = True
    """Whether `optimizer.orthogonalise` applies to this side."""
    clip_norm: Weight = 0.0
    """Gradient clipping: the largest norm of this side's whole gradient; 0 never clips."""
    lr_schedule: Adjustable[Literal["constant", "linear", "cosine"]] = "constant"
    """How the rate moves to its final value, which it reaches at `schedule.steps`."""
    lr_final: Adjustable[Weight] = 0.0
    """The final rate, as a multiple of the first."""
    lr_hold: Adjustable[Decay] = 0.0
    """The fraction of `schedule.steps` before the rate starts to move."""
    lr_warmup: Adjustable[Whole] = 0
    """Steps over which the rate first rises from zero."""
    terms: dict[str, Weight] = Field(default={})
    """Weights, by name, of [your own terms](api.md#your-own-loss-terms) or [`paired`'s](paired.md#the-loss)."""


class TrainSettings(Section):
    recipe: str = "mcl"
    """`mcl`, one discriminator with M heads; `gman`, M separate ones; [`clusters`](quick.md); or [a task that you have
    registered](api.md#your-own-task)."""
    steps: Count = 50_000
    """`--steps`: the step to stop at."""
    minutes: Weight = 0.0
    """`--minutes`: [take the steps that fit](training.md#a-time-limit) in this time."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """`--seed`: of the first weights, the data's order and the noise."""
    batch: Count = 64
    """Real samples a step, over all ranks. It can be [derived](training.md#derived-settings)."""
    latent_batch: Count = 128
    """Generated samples a phase, over all ranks."""
    discriminator_updates: Annotated[int, Field(ge=1, le=16)] = 1
    """For each of the generator's. Each has a batch of its own."""
    reuse_fakes: Switch = False
    """Train the generator on the fakes that the discriminator has just seen, which saves a forward pass. "auto" does so
    [where it can](training.md#derived-settings)."""
    accumulate: Count = 1
    """Gradient accumulation: split each rank's batch into this many [passes](training.md#the-engine), to save
    memory."""
    assign_by_label: bool = False
    """Make each real sample's class its expert."""
    wrong_labels: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """With `model.conditional`, the share of each real batch that gets [another sample's class](conditional.md#classes)
    and counts as fake."""
    ema: Decay = 0.999
    """Decay of the generator's moving average; 0 switches it off."""
    ema_ramp: Whole = 9
    """Until it reaches that of `train.ema`, the average's window is the steps so far divided by this. 0, the default
    with `--init-from`, gives it the whole window at once."""
    init_from: str = ""
    """`--init-from`: [what to start from](runs.md#starting-from-a-run)."""
    log_every: Count = 100
    """Steps between lines of `metrics.jsonl`."""
    sample_every: Count = 2000
    """Steps between sample grids."""
    checkpoint_every: Count = 5000
    """Steps between checkpoints."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints to keep."""
    keep_snapshots: Whole = 20
    """At most this many [snapshots](runs.md#earlier-steps) of the averaged generator are kept, spread over the whole
    run."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""


class EvalSettings(Section):
    every: Whole = 0
    """[Score](evaluation.md) the run every so many steps, and keep the best checkpoint; 0 never does."""
    count: Annotated[int, Field(ge=20)] = 50_000
    """Samples to generate, and at most as many real ones."""
    features: NameOrPath = "inception"
    """The [feature network](evaluation.md#features): `inception`, a timm or DINOv2 model on the hub, a local weights
    file, or `pixels`."""


class EngineSettings(Section):
    device: str = "auto"
    """`--device`: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type of the networks' arithmetic. The weights stay fp32."""
    compile: Switch = "auto"
    """Compile each phase's loss with `torch.compile`."""
    cuda_graph: Switch = "auto"
    """Replay the whole step as one CUDA graph."""
    channels_last: bool = True
    """Keep images and convolution weights in NHWC order, for the models that allow it."""
    fused_adam: bool = True
    """Update all of a phase's weights in a few launches."""
    triton_norm: Switch = "auto"
    """BatchNorm and its activation as one Triton op."""
    triton_convolution: Switch = "auto"
    """The 4×4 convolutions of stride 2 that cuDNN is slow at, as Triton kernels. `auto` needs 16 bits."""
    triton_adam: Switch = "auto"
    """Adam, the moving average and the 16-bit copy of the weights as one Triton launch."""
    joint_batch: Switch = "auto"
    """Real and fake images through DCGAN's or StyleGAN2's discriminator as one batch, each with its own statistics."""
    pad_channels: Switch = "auto"
    """Give DCGAN's outermost convolutions zero channels, for cuDNN, where Triton does not take them."""
    sub_pixel: Switch = "auto"
    """Write the image's channels in DCGAN's outermost convolutions four pixels at a time, which a CPU does sooner."""
    batch_orthogonal: Switch = "auto"
    """Orthogonalise several weights' gradients in each matrix product."""
    triton_filter: Switch = "auto"
    """StyleGAN2's resampling filters as a Triton kernel."""
    batch_styles: Switch = "auto"
    """StyleGAN2's affine layers, and its demodulation, as batched matrix products."""
    deterministic: bool = False
    """Use only algorithms that repeat bit for bit, so that a resume on a GPU is exact."""


class Config(Section):
    """The sections that every run has, and those that families and tasks have registered."""

    model_config = ConfigDict(extra="allow")

    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    critic: CriticSettings = CriticSettings()
    loss: LossSettings = LossSettings()
    penalty: PenaltySettings = PenaltySettings()
    augment: AugmentSettings = AugmentSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    generator: NetworkSettings = NetworkSettings()
    discriminator: NetworkSettings = NetworkSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    engine: EngineSettings = EngineSettings()

    if TYPE_CHECKING:

        def __getattr__(self, section: str) -> Any: ...

    def flat(self) -> dict[str, Any]:
        """Every setting by its dotted name."""
        return flatten(self.model_dump())


SECTIONS: Registry[type[Section]] = Registry("section", "fastmcl.models", "fastmcl.tasks")
SectionType = TypeVar("SectionType", bound=type[Section])


def register_settings(name: str) -> Callable[[SectionType], SectionType]:
    """Decorate the settings of the family or the task `name`. They become the table `[name]`, and `config.name`."""

    def register(section: SectionType) -> SectionType:
        if name in Config.model_fields or hasattr(Config, name) or not name.isidentifier():
            raise UserError(f"a section needs a name of its own, of letters, digits and underscores; got {name!r}")
        declared: type[Section] = section
        if required := [key for key, field in declared.model_fields.items() if field.is_required()]:
            raise UserError(f"{name}.{required[0]} needs a default")
        SECTIONS.add(name, section, section.__module__)
        return section

    return register


def sections() -> dict[str, Any]:
    """Each section's class, by its name."""
    return {name: field.annotation for name, field in Config.model_fields.items()} | dict(
        sorted(SECTIONS.entries().items())
    )


def defaults() -> dict[str, Any]:
    return flatten({name: section().model_dump() for name, section in sections().items()})


def keys_marked(mark: str) -> tuple[str, ...]:
    """The settings that are declared `ADJUSTABLE`, or `NAME_OR_PATH`."""
    return tuple(
        f"{name}.{key}"
        for name, section in sections().items()
        for key, field in section.model_fields.items()
        if mark in field.metadata
    )


def adjustable_keys(*settings: Mapping[str, Any]) -> list[str]:
    """What a resume may change: the settings that are declared so, and the weights of the terms in these settings."""
    return [
        *keys_marked(ADJUSTABLE),
        *sorted({key for each in settings for key in each if key.startswith(TERM_TABLES)}),
    ]


def flatten(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Nested tables to dotted names."""
    settings: dict[str, Any] = {}
    for name, value in tables.items():
        inner = flatten(value).items() if isinstance(value, Mapping) else None
        settings |= {name: value} if inner is None else {f"{name}.{key}": item for key, item in inner}
    return settings


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted names to nested tables."""
    tables: dict[str, Any] = {}
    for name, value in settings.items():
        *path, key = name.split(".")
        table = tables
        for part in path:
            table = table.setdefault(part, {})
        table[key] = value
    return tables
