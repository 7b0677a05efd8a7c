"""Disables a model's dropout without changing its rates, which are saved with the weights."""

import re
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LAYER_NAME = re.compile(r"Dropout([123][dD])?$")
_DROPOUTS = {
    *(torch.dropout, functional.dropout, functional.alpha_dropout),
    *(torch.feature_dropout, functional.feature_alpha_dropout),
    *(functional.dropout1d, functional.dropout2d, functional.dropout3d),
}
# In each of these, the dropout rate is the only positional float.
_FUNCTIONS_WITH_DROPOUT = {
    *(torch.lstm, torch.gru, torch.rnn_relu, torch.rnn_tanh),
    *(functional.multi_head_attention_forward, functional.scaled_dot_product_attention),
}


class NoDropout(TorchFunctionMode):
    has_intercepted = False
    """Whether any dropout was called. If not, the backward pass runs without this mode."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            self.has_intercepted |= kwargs.get("training", True)
            return args[0] if args else kwargs["input"]
        if func in _FUNCTIONS_WITH_DROPOUT:
            self.has_intercepted |= any(isinstance(arg, float) and arg for arg in args)
            args = tuple(0.0 if isinstance(arg, float) else arg for arg in args)
            if kwargs.get("dropout_p"):
                self.has_intercepted, kwargs["dropout_p"] = True, 0.0
        return func(*args, **kwargs)


def find_dropout_layers(model: nn.Module) -> list[nn.Module]:
    """Find the layers by class name, since some draw their own masks."""
    return [
        layer
        for layer in model.modules()
        if _LAYER_NAME.search(type(layer).__name__) and next(layer.parameters(), None) is None
    ]
