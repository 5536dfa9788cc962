"""The engine's settings: the device, the precision and the fast paths."""

from typing import Literal

from fastmcl.config.values import Section, Switch


class EngineSettings(Section):
    device: str = "auto"
    """`--device`: `auto`, `cpu`, `cuda` or `cuda:N`."""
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
    triton_adam: Switch = "auto"
    """Adam, the moving average and the 16-bit copy of the weights as one Triton launch."""
    joint_batch: Switch = "auto"
    """Real and fake images through DCGAN's or StyleGAN2's discriminator as one batch, each with its own statistics."""
    pad_channels: Switch = "auto"
    """Give DCGAN's outermost convolutions zero channels, so that tensor cores can take them."""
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
