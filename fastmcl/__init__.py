"""MCL-GAN and LCNN-GAN as one fused loss, with a trainer. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastmcl.api import load_generator as load_generator
    from fastmcl.api import open_run as open_run
    from fastmcl.api import train as train
    from fastmcl.config.schema import register_settings as register_settings
    from fastmcl.config.values import Section as Section
    from fastmcl.errors import FastmclError as FastmclError
    from fastmcl.errors import UserError as UserError
    from fastmcl.loss.config import LossConfig as LossConfig
    from fastmcl.loss.functional import LossOutput as LossOutput
    from fastmcl.loss.functional import discriminator_loss as discriminator_loss
    from fastmcl.loss.functional import generator_loss as generator_loss
    from fastmcl.loss.head_list import MCLHeadList as MCLHeadList
    from fastmcl.loss.head_list import discriminator_losses as discriminator_losses
    from fastmcl.loss.head_list import generator_losses as generator_losses
    from fastmcl.loss.maps import SummedLoss as SummedLoss
    from fastmcl.loss.modules import MCLHead as MCLHead
    from fastmcl.loss.modules import MCLLoss as MCLLoss
    from fastmcl.models.registry import ModelSpec as ModelSpec
    from fastmcl.models.registry import register_model as register_model
    from fastmcl.run import Run as Run
    from fastmcl.tasks.conditions import Condition as Condition
    from fastmcl.tasks.own_terms import TermInputs as TermInputs
    from fastmcl.tasks.own_terms import register_term as register_term
    from fastmcl.tasks.task import Task as Task
    from fastmcl.tasks.task import register_task as register_task
    from fastmcl.training.callbacks import Callback as Callback
    from fastmcl.training.callbacks import StopTraining as StopTraining

__version__ = "0.3.0"

_MODULES = {
    "Callback": "training.callbacks",
    "Condition": "tasks.conditions",
    "FastmclError": "errors",
    "LossConfig": "loss.config",
    "LossOutput": "loss.functional",
    "MCLHead": "loss.modules",
    "MCLHeadList": "loss.head_list",
    "MCLLoss": "loss.modules",
    "ModelSpec": "models.registry",
    "Run": "run",
    "Section": "config.values",
    "StopTraining": "training.callbacks",
    "SummedLoss": "loss.maps",
    "Task": "tasks.task",
    "TermInputs": "tasks.own_terms",
    "UserError": "errors",
    "discriminator_loss": "loss.functional",
    "discriminator_losses": "loss.head_list",
    "generator_loss": "loss.functional",
    "generator_losses": "loss.head_list",
    "load_generator": "api",
    "open_run": "api",
    "register_model": "models.registry",
    "register_settings": "config.schema",
    "register_task": "tasks.task",
    "register_term": "tasks.own_terms",
    "train": "api",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fastmcl' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"fastmcl.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
