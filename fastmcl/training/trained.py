"""A trained run's networks, for sampling and scoring."""

import io
import warnings
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastmcl.errors import UserError
from fastmcl.files import write_atomically
from fastmcl.training.checkpoint import Checkpoint
from fastmcl.training.networks import build_networks
from fastmcl.training.pixels import to_network, to_stored
from fastmcl.training.run_folder import open_checkpoint

DRAWS_PER_HEAD_SAMPLE = 100
"""How many times its even share of the draws a head gets before the search for its samples gives up."""


class TrainedRun:
    def __init__(self, checkpoint: Checkpoint, device: str | torch.device = "cpu") -> None:
        self.config, self.step, self.sample_shape = checkpoint.config, checkpoint.step, checkpoint.sample_shape
        self.device = torch.device(device)
        self._networks = build_networks(self.config, self.sample_shape)
        for name, network in self._networks.items():
            network.load_state_dict(checkpoint.weights(f"average.{name}.") or checkpoint.weights(f"network.{name}."))
            network.to(self.device).eval().requires_grad_(False)
        self.generator: Any = self._networks["generator"]
        self.heads: int | None = self._networks["head"].heads if "head" in self._networks else None
        self.batch = max(8, min(256, 2**20 // int(np.prod(self.sample_shape[1:]))))

    @staticmethod
    def open(
        path: str | PathLike[str], device: str | torch.device = "cpu", warn: Callable[[str], None] = warnings.warn
    ) -> "TrainedRun":
        return TrainedRun(open_checkpoint(Path(path), warn), device)

    def generate(self, count: int, seed: int) -> Iterator[np.ndarray]:
        """Batches of stored samples. A seed gives the same noise on any device, and a larger count only adds."""
        rng = np.random.default_rng(seed)
        for start in range(0, count, self.batch):
            noise = torch.from_numpy(rng.standard_normal((self.batch, self.generator.latent), np.float32))
            yield to_stored(self.generator(noise.to(self.device))[: count - start]).cpu().numpy()

    def experts(self, samples: np.ndarray) -> np.ndarray:
        """Each stored sample's best head."""
        experts = []
        for start in range(0, len(samples), self.batch):
            batch = to_network(torch.tensor(samples[start : start + self.batch], device=self.device))
            experts.append(self._networks["head"].assign(self._networks["discriminator"](batch))[:, 0].cpu().numpy())
        return np.concatenate(experts)

    def generate_for_head(self, head: int, count: int, seed: int) -> Iterator[np.ndarray]:
        if self.heads is None:
            raise UserError("--head needs a run with heads, and this one has separate discriminators")
        if not 0 <= head < self.heads:
            raise UserError(f"--head must be from 0 to {self.heads - 1}; got {head}")
        found = drawn = 0
        for batch in self.generate(2**62, seed):
            kept = batch[self.experts(batch) == head][: count - found]
            found, drawn = found + len(kept), drawn + len(batch)
            yield kept
            if found == count:
                return
            if drawn > DRAWS_PER_HEAD_SAMPLE * self.heads * (found + 5):
                raise UserError(f"head {head} is the expert of only {found} in {drawn} samples; it is not in use")

    def export(self, path: Path) -> None:
        """A `torch.export` file with a dynamic batch, which needs only torch to run."""
        noise = torch.zeros(2, self.generator.latent, device=self.device)
        program = torch.export.export(self.generator, (noise,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        content = io.BytesIO()
        torch.export.save(program, content)
        write_atomically(path, content.getvalue())
