"""The callback that `train.tensorboard` adds."""

from pathlib import Path
from typing import Any

from fastmcl.config import Config
from fastmcl.errors import UserError
from fastmcl.training.callbacks import Callback, Outcome, Record


class TensorBoard(Callback):
    def __init__(self) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise UserError("train.tensorboard needs the tensorboard package: `pip install tensorboard`") from error
        self._new_writer = SummaryWriter
        self._writer: Any = None

    def on_start(self, config: Config, folder: Path, step: int) -> None:
        self.on_end(None)  # A run starts again at each change that it makes anew.
        self._writer = self._new_writer(folder / "tensorboard", purge_step=step + 1)

    def on_log(self, record: Record) -> None:
        scores = {f"scores.{name}": value for name, value in record.get("scores", {}).items()}
        for name, value in (record | scores).items():
            if isinstance(value, int | float) and name != "step":
                self._writer.add_scalar(name.replace(".", "/", 1), value, record["step"])

    def on_end(self, outcome: Outcome | None) -> None:
        if self._writer is not None:
            self._writer.close()
