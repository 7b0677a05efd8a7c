"""Finds the last layer of a pipeline, which `--init` may replace and `--freeze` trains."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from amcbench.models.pipeline import Pipeline, make_probe_frames
from amcbench.models.user.importing import use_fixed_seed
from amcbench.utils.errors import ContractError


def get_tensor_shapes(module: nn.Module) -> dict[str, torch.Size | None]:
    tensors = (
        (name, value) for name, value in module.state_dict().items() if isinstance(value, Tensor)
    )
    return {name: None if nn.parameter.is_lazy(value) else value.shape for name, value in tensors}


def find_class_axes(build_pipeline: Callable[[int], Pipeline], frame_length: int) -> dict[str, int]:
    """Return the class axis of each tensor in the last layer, by its `state_dict` key.

    `build_pipeline` takes a number of extra classes. The shapes that it changes are that layer's.
    """
    with use_fixed_seed():
        pipeline = build_pipeline(0)
        try:
            wider_shapes = get_tensor_shapes(build_pipeline(1))
        except ContractError:  # The model's code fixes the number of classes.
            if not (axes := _trace_class_axes(pipeline, frame_length)):
                raise
            return axes
    return {
        key: _find_changed_axis(shape, wider_shapes.get(key))
        for key, shape in get_tensor_shapes(pipeline).items()
        if shape != wider_shapes.get(key)
    }


def _find_changed_axis(shape: torch.Size | None, wider_shape: torch.Size | None) -> int:
    sizes = zip(shape or (), wider_shape or (), strict=False)
    return next((axis for axis, (size, wider_size) in enumerate(sizes) if size != wider_size), 0)


@torch.no_grad()
def _trace_class_axes(pipeline: Pipeline, frame_length: int) -> dict[str, int]:
    """Return the axes of the last module with parameters that runs, if it is a dense classifier."""
    names = {module: name for name, module in pipeline.named_modules()}
    called: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in (module for module in names if list(module.parameters(False))):
            hooks.enter_context(module.register_forward_hook(lambda m, *_: called.append(m)))
        num_classes = pipeline(make_probe_frames(2, frame_length)).shape[1]
    last = called[-1] if called else None
    if isinstance(last, nn.Linear | nn.Conv1d | nn.Conv2d) and len(last.weight) == num_classes:
        return dict.fromkeys(last.state_dict(prefix=f"{names[last]}."), 0)
    return {}
