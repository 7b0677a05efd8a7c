"""Selects the overrides and the precision whose results match eager float32 PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from amcbench.devices import get_supported_precision
from amcbench.plugin.recipe import Precision
from amcbench.training.backends.cpu.conv import SMALL_WEIGHT_SIZE
from amcbench.training.backends.cpu.linear import is_onednn_faster
from amcbench.training.backends.eager import PLAIN_FLOAT32, BackendConfig, forward_backward
from amcbench.training.backends.overrides import get_overrides
from amcbench.training.objective import Objective
from amcbench.training.snapshot import preserve_state
from amcbench.utils.errors import InputError, format_error
from amcbench.utils.logging import log

_NUM_CHECKED_FRAMES = 32
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
# Relative errors. They are wide because rounding flips ReLUs, which changes the gradient.
_TOLERANCES = {
    "float32": {"loss": 0.002, "logit": 0.05, "gradient": 0.05},
    "tf32": {"loss": 0.005, "logit": 0.2, "gradient": 0.15},
    "bfloat16": {"loss": 0.02, "logit": 0.5, "gradient": 0.3},
}


def flatten_gradients(model: nn.Module) -> Tensor:
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return torch.cat([gradient.flatten() for gradient in gradients])


def center_logits(logits: Tensor) -> Tensor:
    """Subtract the batch mean, which leaves the component that depends on the frame."""
    return logits.float() - logits.float().mean(0)


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compare by relative L2 distance. A tensor that is not finite is never close."""
    return bool((actual - expected).norm() <= tolerance * expected.norm() + 1e-6)


@dataclass
class _ParityCheck:
    """Two configs draw different random numbers, so they are compared with all noise disabled."""

    objective: Objective
    inputs: Tensor
    labels: Tensor

    def __post_init__(self) -> None:
        self.eval_modules: list[nn.Module] = []
        self.expected = self.run_step(PLAIN_FLOAT32)
        with preserve_state(self.objective, self.inputs.device):
            torch.rand(1), torch.rand(1, device=self.inputs.device)  # Advances the generators.
            is_stochastic = not all(
                map(torch.equal, self.run_step(PLAIN_FLOAT32)[:2], self.expected[:2])
            )
        if is_stochastic:
            # cuDNN's recurrent layers need training mode for gradients, and the objective needs it
            # to apply a training method.
            exempt = (*_BATCH_NORMS, nn.RNNBase, Objective)
            self.eval_modules = [m for m in self.objective.modules() if not isinstance(m, exempt)]
            self.expected = self.run_step(PLAIN_FLOAT32)

    def run_step(self, config: BackendConfig) -> list[Tensor]:
        """Return the loss, the centered logits and the gradient, on the CPU."""
        with preserve_state(self.objective, self.inputs.device):
            for module in self.eval_modules:
                module.training = False
            # Zero the rates, because a training method may switch the model back to training mode.
            for module in self.objective.modules():
                if isinstance(module, nn.modules.dropout._DropoutNd):
                    module.p = 0.0
                elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
                    module.dropout = 0.0
            loss, logits = forward_backward(
                self.objective, config, self.inputs.clone(), self.labels
            )
            results = loss, center_logits(logits), flatten_gradients(self.objective)
            return [result.cpu() for result in results]

    def get_parity_error(self, config: BackendConfig) -> str | None:
        try:
            results = self.run_step(config)
            with preserve_state(self.objective, self.inputs.device):
                forward_backward(self.objective, config, self.inputs.clone(), self.labels)
                if not flatten_gradients(self.objective).isfinite().all():
                    return "the gradients are not finite"
        except torch.OutOfMemoryError:
            raise  # Other runs' memory use must not change this run's arithmetic.
        except Exception as error:
            return format_error(error)
        tolerances = _TOLERANCES[config.precision].items()
        for (name, limit), actual, expected in zip(tolerances, results, self.expected, strict=True):
            if not is_close(actual, expected, limit):
                return (
                    f"the relative {name} error against eager float32 is "
                    f"{(actual - expected).norm() / expected.norm():.3g}, above the tolerance of "
                    f"{limit}"
                )
        return None


def _benefits_from_cpu_overrides(objective: Objective, precision: Precision) -> bool:
    """Check that some layer repays the microseconds that overriding adds to every call."""
    has_faster_matmul = precision == "bfloat16" or is_onednn_faster()
    for module in objective.modules():
        is_large = any(weight.numel() > SMALL_WEIGHT_SIZE for weight in module.parameters())
        if is_large and (has_faster_matmul or isinstance(module, nn.Conv1d | nn.Conv2d)):
            return True
        if isinstance(module, nn.GRU) or (isinstance(module, nn.Dropout) and module.p):
            return True
    return False


def select_config(
    objective: Objective, precision: Precision, inputs: Tensor, labels: Tensor
) -> BackendConfig:
    """Keep each override that passes, then the fastest passing precision up to `precision`."""
    precision = get_supported_precision(inputs.device, precision)
    if inputs.is_cpu and not _benefits_from_cpu_overrides(objective, precision):
        return PLAIN_FLOAT32
    check = _ParityCheck(objective, inputs[:_NUM_CHECKED_FRAMES], labels[:_NUM_CHECKED_FRAMES])
    # Overrides are checked in float32, because the rounding of bfloat16 could hide their errors.
    config, errors = BackendConfig("float32"), dict[str, list[str]]()
    if check.get_parity_error(config):
        config = PLAIN_FLOAT32
        for name in get_overrides(inputs.device.type):
            candidate = BackendConfig("float32", (*config.overrides, name))
            if error := check.get_parity_error(candidate):
                errors.setdefault(error, []).append(name)
            else:
                config = candidate
    while precision != "float32":
        # Autocast relies on the overrides to keep the layers that need it in float32.
        error = (
            "it needs the overrides" if precision == "bfloat16" and not config.overrides else None
        )
        if not (error := error or check.get_parity_error(config._replace(precision=precision))):
            break
        # The Triton kernels do not run in float32, so this was their first check.
        others = tuple(name for name in config.overrides if name != "triton")
        if (
            inputs.is_cuda
            and others
            and not check.get_parity_error(BackendConfig(precision, others))
        ):
            config, errors[error] = BackendConfig(precision, others), ["triton"]
            break
        fallback: Precision = "tf32" if precision == "bfloat16" and inputs.is_cuda else "float32"
        log.warning("This model trains in %s. In %s, %s", fallback, precision, error)
        precision = fallback
    for error, names in errors.items():
        log.warning("This model trains without the overrides of %s: %s", ", ".join(names), error)
    return config._replace(precision=precision)


def has_recurrent_dropout(model: nn.Module) -> bool:
    return any(
        isinstance(m, nn.RNNBase) and m.dropout and m.num_layers > 1 for m in model.modules()
    )


def require_cpu_parity(objective: Objective, inputs: Tensor, labels: Tensor) -> None:
    """Compare with the CPU: MPS kernels have given wrong gradients, and dropout in eval mode."""
    # Both bugs involve this dropout, and no comparison with the CPU can include its masks.
    if has_recurrent_dropout(objective):
        raise InputError(
            "On mps, torch computes dropout between recurrent layers incorrectly. Train this model "
            "with --device cpu."
        )

    def compute_results(device: torch.device) -> list[Tensor]:
        batch = inputs.to(device), labels.to(device)
        check = _ParityCheck(objective.to(device), *batch)
        with preserve_state(objective, device, training=False), torch.no_grad():
            loss, logits = objective(batch[0].clone(), batch[1])
        # Random numbers differ between devices, so a stochastic training method is disabled too.
        check.eval_modules += [objective] * bool(check.eval_modules)
        return [*check.run_step(PLAIN_FLOAT32), loss.cpu(), center_logits(logits).cpu()]

    expected, actual = compute_results(torch.device("cpu")), compute_results(inputs.device)
    if not all(map(is_close, actual, expected, [*_TOLERANCES["float32"].values()] * 2)):
        raise InputError(
            f"On {inputs.device.type}, torch gives this model other logits or gradients than on "
            "the CPU. Train it with --device cpu."
        )
