"""Backends run the training steps of an unedited model, as fast as the device allows."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from amcbench.devices import keep_freed_memory
from amcbench.plugin.recipe import Recipe
from amcbench.training.backends.cuda.backend import CudaGraphBackend
from amcbench.training.backends.eager import PLAIN_FLOAT32, EagerBackend
from amcbench.training.backends.parity import require_cpu_parity, select_config
from amcbench.training.objective import Objective
from amcbench.training.snapshot import preserve_state
from amcbench.utils.errors import ContractError


def select_backend(
    objective: Objective,
    recipe: Recipe,
    example: tuple[Tensor, Tensor],
    augmentations: Sequence[nn.Module] = (),
    fast_step: bool = True,
) -> EagerBackend:
    """Return the fastest backend that matches eager float32 on `example`, a full batch."""
    keep_freed_memory()
    frames, labels = example
    with preserve_state(objective, frames.device):
        inputs = objective.front(frames.clone())
    if any(map(is_lazy, objective.parameters())):
        with preserve_state(objective, frames.device):  # Builds those that only training reaches.
            objective(inputs.clone(), labels)
    for name, parameter in objective.named_parameters():
        if is_lazy(parameter):
            raise ContractError(f"The lazy layer of {name} is never called. Use or remove it.")
    if inputs.is_mps:
        require_cpu_parity(objective, inputs, labels)
    config = PLAIN_FLOAT32
    if fast_step:
        config = select_config(objective, recipe.precision, inputs, labels)
    backend_class = CudaGraphBackend if fast_step and inputs.is_cuda else EagerBackend
    return backend_class(objective, recipe, config, (inputs, labels), augmentations)
