"""What runs once, while a caller is traced. Import this module only while compiling, since it loads Dynamo."""

import warnings

import torch

from fastmcl.loss.backend import has_toolchain


@torch.compiler.assume_constant_result
def warn_while_tracing(message: str) -> None:
    """Warn when the caller is traced. A plain `warnings.warn` there would break the graph."""
    warnings.warn(message, stacklevel=1)


@torch.compiler.assume_constant_result
def has_toolchain_while_tracing() -> bool:
    return has_toolchain()
