"""Starting a new run from another's weights."""

from collections.abc import Callable, Mapping

from torch import Tensor

from fastmcl.errors import UserError
from fastmcl.training.checkpoint import Checkpoint
from fastmcl.training.state import TrainingState


def _misfit(trained: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> str | None:
    for key in sorted(trained.keys() | own.keys()):
        there, here = (list(weights[key].shape) if key in weights else "absent" for weights in (trained, own))
        if there != here:
            return f"{key} is {there} there and {here} here"
    return None


def take_weights(state: TrainingState, source: Checkpoint, note: Callable[[str], None]) -> None:
    """The generator must fit. Another network that does not, such as a head with another M, starts fresh."""
    for name, network in state.networks.items():
        if not list(network.parameters()):
            continue  # The augmentation's probability and the mean path length belong to the old data.
        trained = source.weights(f"network.{name}.")
        if misfit := _misfit(trained, network.state_dict()):
            if name == "generator":
                raise UserError(f"--init-from: the generator does not fit: {misfit}")
            note(f"the {name} starts fresh: {misfit}")
            continue
        network.load_state_dict(trained)
        if name in state.averages:
            state.averages[name].load_state_dict(source.weights(f"average.{name}.") or trained)
