"""A trained run's networks, for sampling and scoring."""

import io
import math
import warnings
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmcl.data.arrays import release_pages
from fastmcl.errors import UserError
from fastmcl.files import write_atomically
from fastmcl.training.checkpoint import Checkpoint
from fastmcl.training.networks import best_heads, build_networks
from fastmcl.training.pixels import to_network, to_stored
from fastmcl.training.run_folder import open_checkpoint

DRAWS_PER_HEAD_SAMPLE = 100
"""How many times its even share of the draws a head gets before the search for its samples gives up."""

Pick = Callable[[np.ndarray], np.ndarray]
"""Samples' numbers to their conditions: classes, caption embeddings or stored images."""


def picker(pool: np.ndarray | None, repeat: int = 1, seed: int | None = None) -> Pick | None:
    """Each condition for `repeat` samples running, in the pool's order or, given a seed, in a random one."""
    if pool is None:
        return None
    order = np.arange(len(pool)) if seed is None else np.random.default_rng(seed).permutation(len(pool))

    def pick(numbers: np.ndarray) -> np.ndarray:
        conditions = pool[order[numbers // repeat % len(pool)]]
        release_pages(pool)
        return conditions

    return pick


class TrainedRun:
    def __init__(self, checkpoint: Checkpoint, device: str | torch.device = "cpu") -> None:
        self.config, self.shapes, self.device = checkpoint.config, checkpoint.shapes, torch.device(device)
        self._networks = build_networks(self.config, self.shapes)
        for network in self._networks.values():
            network.to(self.device).eval().requires_grad_(False)
        self.load(checkpoint)
        self.generator: Any = self._networks["generator"]
        self.heads = None if self.config.recipe == "gman" else self.config.model.heads
        self.batch = max(8, min(256, 2**20 // math.prod(self.shapes.sample[1:])))

    @staticmethod
    def open(
        path: str | PathLike[str], device: str | torch.device = "cpu", warn: Callable[[str], None] = warnings.warn
    ) -> "TrainedRun":
        return TrainedRun(open_checkpoint(Path(path), warn), device)

    def load(self, checkpoint: Checkpoint) -> None:
        """Take the weights of another step of the same run."""
        self.step = checkpoint.step
        for name, network in self._networks.items():
            network.load_state_dict(checkpoint.weights(f"average.{name}.") or checkpoint.weights(f"network.{name}."))

    def steer(self, truncation: float | None = None, reverse: bool = False) -> None:
        if truncation is not None:
            if self.config.model.kind != "stylegan2" or not 0 <= truncation <= 1:
                raise UserError("--truncation takes a value from 0 to 1, and needs a StyleGAN2 run")
            self.generator.truncate(truncation)
        if reverse:
            if self.config.recipe != "translation":
                raise UserError("--reverse needs a translation run")
            self.generator.reverse = True

    def _on_device(self, stored: np.ndarray) -> Tensor:
        return to_network(torch.tensor(stored, device=self.device))

    def _draw(self, count: int, seed: int, pick: Pick | None) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        rng = np.random.default_rng(seed)
        options = {"fresh_noise": True} if self.config.model.kind == "stylegan2" else {}
        for start in range(0, count, self.batch):
            noise = rng.standard_normal((self.batch, self.generator.latent), np.float32)
            conditions = None if pick is None else pick(start + np.arange(self.batch))
            with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
                torch.manual_seed(int(noise.view(np.uint32)[0, 0]))
                inputs = (self._on_device(x) for x in (noise, conditions) if x is not None)
                samples = to_stored(self.generator(*inputs, **options)[: count - start]).cpu().numpy()
            yield samples, None if conditions is None else conditions[: count - start]

    def generate(self, count: int, seed: int, pick: Pick | None = None) -> Iterator[np.ndarray]:
        """Batches of stored samples. A seed gives the same latents on any device, and a larger count only adds."""
        return (samples for samples, _ in self._draw(count, seed, pick))

    def generate_with_experts(
        self, count: int, seed: int, pick: Pick | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((samples, self.experts(samples, conditions)) for samples, conditions in self._draw(count, seed, pick))

    def experts(self, samples: np.ndarray, classes: np.ndarray | None = None) -> np.ndarray:
        """Each stored sample's best head. Only a class-conditional run reads `classes`."""
        experts = []
        for start in range(0, len(samples), self.batch):
            batch, labels = (
                x if x is None else self._on_device(x[start : start + self.batch]) for x in (samples, classes)
            )
            assert batch is not None
            experts.append(best_heads(self.config, self._networks, batch, labels).cpu().numpy())
        return np.concatenate(experts)

    def generate_for_head(self, head: int, count: int, seed: int, pick: Pick | None = None) -> Iterator[np.ndarray]:
        if self.heads is None:
            raise UserError("--head needs a run with heads, and this one has separate discriminators")
        if not 0 <= head < self.heads:
            raise UserError(f"--head must be from 0 to {self.heads - 1}; got {head}")
        found = drawn = 0
        for batch, experts in self.generate_with_experts(2**62, seed, pick):
            kept = batch[experts == head][: count - found]
            found, drawn = found + len(kept), drawn + len(batch)
            yield kept
            if found == count:
                return
            if drawn > DRAWS_PER_HEAD_SAMPLE * self.heads * (found + 5):
                raise UserError(f"head {head} is the expert of only {found} in {drawn} samples; it is not in use")

    def example_inputs(self) -> tuple[Tensor, ...]:
        """A batch of two for the generator."""
        inputs = [torch.zeros(2, self.generator.latent)]
        if self.shapes.classes:
            inputs.append(torch.zeros(2, dtype=torch.int64))
        elif self.config.is_conditional:
            inputs.append(torch.zeros(2, *((self.shapes.embedding,) if self.shapes.embedding else self.shapes.sample)))
        return tuple(x.to(self.device) for x in inputs)

    def export(self, path: Path) -> None:
        """A `torch.export` file with a dynamic batch, which needs only torch to run."""
        inputs = self.example_inputs()
        program = torch.export.export(
            self.generator, inputs, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * len(inputs)
        )
        content = io.BytesIO()
        torch.export.save(program, content)
        write_atomically(path, content.getvalue())
