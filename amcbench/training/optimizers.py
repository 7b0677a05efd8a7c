"""The optimizers of torch, and Muon: momentum whose update to a matrix is orthogonalized."""

import inspect
import math
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amcbench.devices import is_before_ampere
from amcbench.models.state import pack_value, unpack_value
from amcbench.plugin.recipe import Recipe
from amcbench.utils.errors import InputError, format_error, suggest_name
from amcbench.utils.signatures import get_named_parameters


class _MuonVariant(NamedTuple):
    momentum: float
    min_side: int
    """Matrices with a shorter side are left to AdamW."""
    get_scale: Callable[[int, int], float]
    """The factor on the orthogonal update, from the numbers of rows and columns."""


_MUON_VARIANTS = {
    # Every entry moves by about 0.2 times the learning rate, as under AdamW.
    "muon": _MuonVariant(0.95, 16, lambda rows, columns: 0.2 * math.sqrt(max(rows, columns))),
    # Entries move in proportion to their usual initial size, so input layers learn as fast.
    "muon_fan_in": _MuonVariant(
        0.9, 1, lambda rows, columns: 1.6 * math.sqrt(max(1, rows / columns))
    ),
}
_TORCH_OPTIMIZERS = "Adadelta Adagrad Adam Adamax AdamW NAdam RAdam RMSprop SGD"
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NUM_ITERATIONS = 5


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values of `matrices`, of shape [n, rows, columns], close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    dtype = torch.float32 if is_before_ampere(matrices.device) else dtype
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    # A wide matrix is multiplied once, by the product of all factors. bfloat16 is too coarse.
    fuses_factors = dtype == torch.float32 and x.is_cpu and x.shape[2] > 2 * x.shape[1]
    num_rounds, num_factors = (1, _NUM_ITERATIONS) if fuses_factors else (_NUM_ITERATIONS, 1)
    for _ in range(num_rounds):
        gram, product = x @ x.mT, None
        for num_remaining in reversed(range(num_factors)):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = factor if product is None else factor @ product
            gram = factor @ gram @ factor if num_remaining else gram
        x = product @ x
    return x


def _uses_muon(parameter: Tensor, recipe: Recipe) -> bool:
    variant = _MUON_VARIANTS.get(recipe.format_value("optimiser"))
    if not variant or parameter.dim() < 2 or parameter.is_complex():
        return False
    return min(parameter.flatten(1).shape) >= variant.min_side


class Muon(torch.optim.Optimizer):
    """As `torch.optim.Muon`, but for convolutions too, and batched over matrices of one shape."""

    def __init__(self, matrices: list[nn.Parameter], recipe: Recipe) -> None:
        super().__init__(matrices, {"lr": recipe.learning_rate})
        self.recipe, self.variant = recipe, _MUON_VARIANTS[recipe.format_value("optimiser")]
        self.dtype = torch.bfloat16 if recipe.precision == "bfloat16" else torch.float32

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        if not (matrices := [matrix for matrix in group["params"] if matrix.grad is not None]):
            return
        for matrix in matrices:
            self.state[matrix] = self.state[matrix] or {"momentum": 0 * matrix.grad}
        gradients = [matrix.grad for matrix in matrices]
        momenta = [self.state[matrix]["momentum"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - self.variant.momentum)
        nesterov_updates = torch._foreach_lerp(gradients, momenta, self.variant.momentum)
        by_shape = defaultdict[torch.Size, dict[Tensor, Tensor]](dict)
        for matrix, update in zip(matrices, nesterov_updates, strict=True):
            by_shape[update.flatten(1).shape][matrix] = update.flatten(1)
        torch._foreach_mul_(matrices, 1 - group["lr"] * self.recipe.weight_decay)
        for shape, updates in by_shape.items():
            stack = torch.stack([*updates.values()])
            stack = orthogonalize(stack, self.dtype).to(stack.dtype).contiguous()
            step_size = group["lr"] * self.variant.get_scale(*shape)
            if isinstance(step_size, Tensor):
                stack, step_size = stack.mul_(step_size), 1
            steps = [step.view_as(matrix) for matrix, step in zip(updates, stack, strict=True)]
            torch._foreach_sub_([*updates], steps, alpha=step_size)


def get_optimizer_class(recipe: Recipe) -> type[torch.optim.Optimizer]:
    """Return the optimizer of the parameters that Muon does not update."""
    name = recipe.format_value("optimiser")
    if "." in name:
        try:
            imported = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"The optimiser {name} cannot be imported: {format_error(error)}"
            ) from error
        if not (inspect.isclass(imported) and issubclass(imported, torch.optim.Optimizer)):
            raise InputError(f"{name} is no optimiser. Name a subclass of torch.optim.Optimizer.")
        return imported
    classes = {key.lower(): getattr(torch.optim, key) for key in _TORCH_OPTIMIZERS.split()}
    classes |= dict.fromkeys(_MUON_VARIANTS, torch.optim.AdamW)
    if name not in classes:
        raise InputError(f"No optimiser is named '{name}'. {suggest_name(name, classes)}")
    return classes[name]


def _create_optimizer(parameters: list[nn.Parameter], recipe: Recipe) -> torch.optim.Optimizer:
    optimizer_class, is_cuda = get_optimizer_class(recipe), parameters[0].is_cuda
    accepted = {parameter.name for parameter in get_named_parameters(optimizer_class)}
    options: dict[str, Any] = {"lr": recipe.learning_rate}
    can_fuse = all(p.dtype == torch.float32 and p.is_contiguous() for p in parameters)
    if optimizer_class is torch.optim.SGD:
        options |= {
            "momentum": float(recipe.format_value("momentum")),
            "fused": can_fuse and is_cuda,
        }
    if optimizer_class in (torch.optim.Adam, torch.optim.AdamW):
        options["fused"] = can_fuse
    if "capturable" in accepted and optimizer_class.__module__.startswith("torch."):
        options["capturable"] = is_cuda
    if "eps" in accepted:
        options["eps"] = recipe.adam_epsilon
    if "weight_decay" in accepted or recipe.weight_decay:
        options["weight_decay"] = recipe.weight_decay
    optimizer = optimizer_class(parameters, **options)
    # The first step and partial batches run outside the graph on purpose.
    optimizer._warned_capturable_if_run_uncaptured = True
    return optimizer


class Optimizers:
    """A recipe's optimizers and gradient clipping. Muon leaves vectors to AdamW."""

    def __init__(self, parameters: list[nn.Parameter], recipe: Recipe) -> None:
        matrices = [parameter for parameter in parameters if _uses_muon(parameter, recipe)]
        others = [parameter for parameter in parameters if not _uses_muon(parameter, recipe)]
        self.parameters, self.clip_norm = others + matrices, recipe.clip_norm
        self.members = [_create_optimizer(others, recipe)] if others else []
        self.is_capturable = all(
            member.defaults.get("capturable")
            or (type(member) is torch.optim.SGD and member.defaults["fused"])
            for member in self.members
        )
        """Whether `step` takes a learning rate on the GPU, and never waits for the GPU."""
        self.members += [Muon(matrices, recipe)] if matrices else []
        self.has_state = False

    def step(self, learning_rate: float | Tensor) -> None:
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.clip_norm)
        for optimizer in self.members:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
        self.has_state = True

    def state_dict(self) -> dict[str, Tensor]:
        return {"members": pack_value([optimizer.state_dict() for optimizer in self.members])}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for index, optimizer in enumerate(self.members):
            if "members" in tensors:
                saved = unpack_value(tensors["members"])[index]
                # These depend on the device, which may differ from the one that saved the state.
                for name in optimizer.defaults.keys() & {"lr", "capturable", "fused"}:
                    saved["param_groups"][0][name] = optimizer.defaults[name]
            else:
                saved = optimizer.state_dict() | {"state": _migrate_state(tensors, optimizer)}
            optimizer.load_state_dict(saved)
        self.has_state = True


def _migrate_state(tensors: dict[str, Tensor], optimizer: torch.optim.Optimizer) -> dict[int, Any]:
    """Read release 0.1.0's tensors, named `INDEX.SLOT`. No two optimizers share a slot."""
    state = defaultdict[int, dict[str, Tensor]](dict)
    for name, value in tensors.items():
        index, _, slot = name.partition(".")
        if slot and (slot == "momentum") == isinstance(optimizer, Muon):
            state[int(index)][slot] = value.clone()
    return state
