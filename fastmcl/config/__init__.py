"""A run's settings: their types, defaults and limits. `make settings` writes the docstrings to docs/settings.md."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from fastmcl.config.augment import AugmentSettings
from fastmcl.config.conditional import TextSettings, TranslationSettings
from fastmcl.config.data import DataSettings
from fastmcl.config.engine import EngineSettings
from fastmcl.config.evaluation import EvalSettings
from fastmcl.config.model import ModelSettings
from fastmcl.config.stylegan2 import StyleGan2Settings
from fastmcl.config.values import Count, Decay, Period, Positive, Section, Switch, Weight
from fastmcl.loss.config import Backend, Kind, LossConfig, Reduction


class LossSettings(Section):
    """`backend`, and the fields of `LossConfig`."""

    backend: Backend = "auto"
    """The Triton kernels, or the PyTorch reference. "auto" takes the kernels on a card that can run them."""
    kind: Kind = LossConfig.kind
    """The adversarial loss. [loss.md](loss.md#definition) defines it and the terms below."""
    experts: Count = LossConfig.experts
    """k: how many heads each sample trains as its experts. It can be [derived](training.md#quick-presets)."""
    alpha: Weight = LossConfig.alpha
    """Weight of the non-experts' soft labels."""
    tau: Positive = LossConfig.tau
    """Temperature of the softmax that gives each head's share. It can be [derived](training.md#quick-presets)."""
    beta_d: Weight = LossConfig.beta_d
    """Weight of the real samples' balance."""
    beta_g: Weight = LossConfig.beta_g
    """Weight of the generated samples' balance."""
    beta_load: Weight = LossConfig.beta_load
    """Weight of the load term, which keeps every head in use; 0 gives the paper's loss."""
    gamma: Weight = LossConfig.gamma
    """Weight of the L1 term on the real samples' outputs."""
    lcnn_real: Weight = LossConfig.lcnn_real
    """Weight of the real samples' squared logits."""
    lcnn_fake: Weight = LossConfig.lcnn_fake
    """Weight of the generated samples' squared logits."""
    reduction: Reduction = LossConfig.reduction
    """Average the terms over the samples, or add them up."""

    def to_config(self) -> LossConfig:
        return LossConfig(**{field.name: getattr(self, field.name) for field in dataclasses.fields(LossConfig)})


class PenaltySettings(Section):
    generator_lcnn: Weight = 0.0
    """Weight of the mean square of the generator's last pre-activation. It follows the LCNN schedule."""
    r1: Weight = 0.0
    """γ of [R1](stylegan2.md#lazy-regularisers): the penalty is γ/2 times the squared input gradient of a real sample's
    expert logits."""
    r1_every: Period = 16
    """Steps between R1 penalties."""
    path_length: Weight = 0.0
    """Weight of StyleGAN2's path-length penalty."""
    path_length_every: Period = 4
    """Steps between path-length penalties."""
    mode_seeking: Weight = 0.0
    """Weight of [MSGAN's term](conditional.md), in a conditional run."""


class ScheduleSettings(Section):
    steps: Count = 50_000
    """Steps over which the balance weights, the LCNN weights and the learning rates move. It is apart from
    `train.steps`, so that a run can be extended exactly."""
    balance_final: Positive = 0.1
    """The balance weights decay exponentially to this multiple of themselves."""
    lcnn_final: Weight = 1.0
    """The LCNN weights move linearly to this multiple of themselves."""


class GmanSettings(Section):
    softness: Weight | Literal["learned"] = 1.0
    """λ of the softmax over the discriminators' losses: 0 averages them, and more leans to the harshest."""
    dropout_min: Decay = 0.4
    """The first discriminator's dropout rate."""
    dropout_max: Decay = 0.6
    """The last discriminator's dropout rate. The others' are spread evenly between the two."""
    split_batch: bool = True
    """Train each discriminator on its own part of the batch."""


class OptimizerSettings(Section):
    lr: Positive = 2e-4
    """Adam's learning rate, unless `generator.lr` or `discriminator.lr` gives another. It can be
    [derived](training.md#quick-presets)."""
    beta1: Decay = 0.5
    """Decay of Adam's mean of the gradient. It can be [derived](training.md#quick-presets)."""
    beta2: Decay = 0.999
    """Decay of Adam's mean of the squared gradient."""
    orthogonalise: Literal["none", "hidden", "all"] = "none"
    """The layers whose gradients are [orthogonalised](training.md#orthogonalised-gradients) before Adam. `hidden`
    leaves out those with at most four inputs or outputs, such as the image's channels. It can be derived."""
    orthogonal_decay: Weight = 0.0
    """Weight decay for those layers, as a multiple of the rate."""


class NetworkSettings(Section):
    """How one side's networks are optimised."""

    lr: Positive | Literal["auto"] = "auto"
    """Adam's learning rate for this side; by default `optimizer.lr` times `lr_ratio`."""
    lr_ratio: Positive = 1.0
    """For a side without a rate of its own, its multiple of `optimizer.lr`."""
    weight_decay: Weight = 0.0
    """An L2 term in Adam's gradient."""
    clip_norm: Weight = 0.0
    """Gradient clipping: the largest norm of this side's whole gradient; 0 never clips."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate moves to its final value, which it reaches at `schedule.steps`."""
    lr_final: Weight = 0.0
    """The final rate, as a multiple of the first."""
    lr_hold: Decay = 0.0
    """The fraction of `schedule.steps` before the rate starts to move."""
    lr_warmup: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Steps over which the rate first rises from zero."""


class TrainSettings(Section):
    recipe: str = "mcl"
    """`mcl`, one discriminator with M heads; `gman`, M separate ones; or [a task that you have
    registered](api.md#your-own-task)."""
    steps: Count = 50_000
    """`--steps`: the step to stop at."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """`--seed`: of the first weights, the data's order and the noise."""
    batch: Count = 64
    """Real samples a step, over all ranks. It can be [derived](stylegan2.md#derived-settings)."""
    latent_batch: Count = 128
    """Generated samples a phase, over all ranks."""
    reuse_fakes: Switch = False
    """Train the generator on the fakes that the discriminator has just seen, which saves a forward pass. "auto" does so
    [where it can](training.md#quick-presets)."""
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
    ema_ramp: Annotated[int, Field(ge=0, lt=2**31)] = 9
    """Until it reaches that of `train.ema`, the average's window is the steps so far divided by this. 0, the default
    with `--init-from`, gives it the whole window at once."""
    init_from: str = ""
    """`--init-from`: a run, a checkpoint or [an NVIDIA snapshot](stylegan2.md#nvidias-snapshots) to start from."""
    log_every: Count = 100
    """Steps between lines of `metrics.jsonl`."""
    sample_every: Count = 2000
    """Steps between sample sheets."""
    checkpoint_every: Count = 5000
    """Steps between checkpoints."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints to keep."""
    keep_snapshots: Annotated[int, Field(ge=0)] = 20
    """At most this many [snapshots](runs.md#earlier-steps) of the averaged generator are kept, spread over the whole
    run."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""


class Config(Section):
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    stylegan2: StyleGan2Settings = StyleGan2Settings()
    translation: TranslationSettings = TranslationSettings()
    text: TextSettings = TextSettings()
    loss: LossSettings = LossSettings()
    penalty: PenaltySettings = PenaltySettings()
    augment: AugmentSettings = AugmentSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    gman: GmanSettings = GmanSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    generator: NetworkSettings = NetworkSettings()
    discriminator: NetworkSettings = NetworkSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    engine: EngineSettings = EngineSettings()

    def flat(self) -> dict[str, Any]:
        """Every setting by its dotted name."""
        return flatten(self.model_dump())


def flatten(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Nested tables to dotted names."""
    settings: dict[str, Any] = {}
    for name, value in tables.items():
        inner = flatten(value).items() if isinstance(value, Mapping) else None
        settings |= {name: value} if inner is None else {f"{name}.{key}": item for key, item in inner}
    return settings
