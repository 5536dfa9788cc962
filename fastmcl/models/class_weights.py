"""Moving what a network has learnt for each class to the class's new position.

Any network may be a user's, so its class weights are found by building it for another number of classes, and a
layout is accepted only if the network then gives the same output for the same class.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastmcl.layers.spectral_norm import normalised_weights
from fastmcl.models.registry import Weights

Moves = Mapping[int, int]
"""From the new position of each class that stays to its old one."""
Output = Callable[[nn.Module, Tensor], Tensor]
"""A network's output for these classes, on inputs that are the same at each call."""


class Axis(NamedTuple):
    """A dimension with `per_class` entries for each class, and `shared` others before or after them."""

    dim: int
    per_class: int
    shared: int
    classes_first: bool

    def entries(self, positions: list[int], classes: int) -> Tensor:
        """The shared ones, and those of the classes at these positions."""
        own = (
            torch.tensor(positions, dtype=torch.int64)[:, None] * self.per_class + torch.arange(self.per_class)
        ).ravel()
        shared = torch.arange(self.shared)
        return torch.cat(
            [shared + classes * self.per_class, own] if self.classes_first else [shared, own + self.shared]
        )


Layout = dict[str, list[Axis]]
"""By the keys of the weights that depend on the classes."""


@dataclass(frozen=True)
class ClassChange:
    """One network, newly built for the old classes, for the new ones, and for as many as both together."""

    old: nn.Module
    new: nn.Module
    spare: nn.Module
    old_count: int
    new_count: int

    def layouts(self) -> Iterator[Layout]:
        """Where the classes might be. A network that does not depend on them has only empty ones."""
        old, new, spare = (network.state_dict() for network in (self.old, self.new, self.spare))
        if not old.keys() == new.keys() == spare.keys():
            return
        tables = [layer.weight for layer in self.old.modules() if isinstance(layer, nn.Embedding)]
        if tables and all(old[key].shape == new[key].shape for key in old):
            # Its size may be fixed in the code, or its width may be the number of classes too.
            keys = (key for key, weight in self.old.named_parameters() if any(weight is table for table in tables))
            yield {key: [Axis(0, 1, 0, True)] for key in keys if len(old[key]) >= max(self.old_count, self.new_count)}
        for classes_first in (False, True):
            layout: Layout = {}
            for key in old:
                for dim, (size, larger) in enumerate(zip(old[key].shape, spare[key].shape, strict=True)):
                    if per_class := (larger - size) // self.new_count:
                        shared = size - per_class * self.old_count
                        layout.setdefault(key, []).append(Axis(dim, per_class, shared, classes_first))
            yield layout

    def fresh(self, trained: Weights, layout: Layout, moves: Moves) -> dict[str, Tensor]:
        """The new network's first weights. A table gives new classes the spare rows that are least like the trained."""
        own, spare = self.new.state_dict(), self.spare.state_dict()
        weights = {key: own[key].clone() for key in layout}
        added = [position for position in range(self.new_count) if position not in moves]
        for key, axes in layout.items():
            is_table = [axis[:3] for axis in axes] == [(0, 1, 0)] and own[key].ndim == 2
            if is_table and own[key].is_floating_point() and spare[key].shape[1] == own[key].shape[1]:
                distances = torch.cdist(spare[key], trained[key][: self.old_count]).amin(1)
                weights[key][added] = spare[key][distances.argsort(descending=True, stable=True)[: len(added)]]
        return weights

    def moved(self, trained: Weights, fresh: Weights, layout: Layout, moves: Moves) -> dict[str, Tensor]:
        weights = dict(trained)
        for key, axes in layout.items():
            old, new = ([torch.arange(size) for size in tensor.shape] for tensor in (trained[key], fresh[key]))
            for axis in axes:
                old[axis.dim] = axis.entries(list(moves.values()), self.old_count)
                new[axis.dim] = axis.entries(list(moves), self.new_count)
            # With classes on two axes, one that stays has nothing in the columns of those that are new.
            weights[key] = fresh[key].index_fill(axes[0].dim, new[axes[0].dim], 0)
            weights[key][torch.meshgrid(new, indexing="ij")] = trained[key][torch.meshgrid(old, indexing="ij")]
        return weights

    @torch.no_grad()
    def layout_that_keeps(self, trained: Weights, moves: Moves, output: Output) -> Layout | None:
        """The first under which these classes' outputs stay as they are."""
        self.old.eval().load_state_dict(trained)
        expected = output(self.old, torch.tensor(list(moves.values())))
        untrained = {key: tensor.clone() for key, tensor in self.new.state_dict().items()}
        for layout in self.layouts():
            try:
                self.new.eval().load_state_dict(self.moved(trained, untrained, layout, moves))
                # A table's spectral norm must change with its rows, and says nothing of where they are.
                for before, after in zip(normalised_weights(self.old), normalised_weights(self.new), strict=True):
                    after.u.mul_(before.divisor / after.divisor)
                found = output(self.new, torch.tensor(list(moves)))
                if (found - expected).abs().max() <= 1e-4 * expected.abs().max():
                    return layout
            except (IndexError, RuntimeError):  # Its sizes do not grow evenly with the classes.
                continue
            finally:
                self.new.load_state_dict(untrained)
        return None
