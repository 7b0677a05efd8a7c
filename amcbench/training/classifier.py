"""The interface that methods and users get: raw frames to logits, and to embeddings."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from amcbench.models.user.adapter import apply_layout, get_layout
from amcbench.utils.errors import ContractError

_DENSE_FUNCTIONS = {"linear", "matmul", "__matmul__", "mm", "conv1d", "conv2d"}


class Classifier(nn.Module):
    network: nn.Module

    def embed(self, frames: Tensor) -> Tensor:
        """Return [batch, features]: the network's own `embed`, or its last dense layer's input."""
        return self.logits_and_embeddings(frames)[1]

    def logits_and_embeddings(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        with record_embedding(self.network) as recorder:
            logits = self(frames)
        return logits, recorder.get_embedding(logits)


class EmbeddingRecorder(TorchFunctionMode):
    """Records function calls, not modules, to include cosine classifiers and Keras's Dense."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        embed = getattr(network, "embed", None)  # a layer of that name is usually the first one
        self.embed = embed if inspect.ismethod(embed) else None
        self.network_inputs: list[Tensor] = []
        self.embed_outputs: list[Any] = []
        self._by_output_size: dict[int, tuple[Tensor, int]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if (
            (name := getattr(func, "__name__", "")) in _DENSE_FUNCTIONS
            and args
            and result.dim() > 1
        ):
            axis = 1 if name.startswith("conv") else -1
            self._by_output_size[result.shape[axis]] = args[0], axis
        return result

    def get_embedding(self, logits: Tensor) -> Tensor:
        if self.embed and not self.embed_outputs and self.network_inputs:
            network_input = apply_layout(self.network_inputs[-1], get_layout(self.network))
            self.embed_outputs.append(self.embed(network_input))
        for output in reversed(self.embed_outputs):
            if isinstance(output, Tensor) and output.shape[:-1] == logits.shape[:1]:
                return output.float()
        inputs, axis = self._by_output_size.get(logits.shape[1], (None, 0))
        if inputs is None or len(inputs) != len(logits):
            raise ContractError(
                "The model has no embedding, since no dense layer gives one output for each class. "
                "End it with nn.Linear(features, num_classes), or give it a method embed(x) that "
                "returns [batch, features]."
            )
        features = inputs.movedim(axis, -1)
        return features.reshape(len(inputs), -1, features.shape[-1]).mean(dim=1).float()


@contextmanager
def record_embedding(network: nn.Module) -> Iterator[EmbeddingRecorder]:
    """Record the forward pass of `network` in the block, including its calls of `embed`."""
    recorder = EmbeddingRecorder(network)
    with ExitStack() as stack:
        if embed := recorder.embed:

            def call_and_record(*args: Any, **kwargs: Any) -> Any:
                recorder.embed_outputs.append(embed(*args, **kwargs))
                return recorder.embed_outputs[-1]

            vars(network)["embed"] = call_and_record
            stack.callback(vars(network).pop, "embed")
            stack.enter_context(
                network.register_forward_pre_hook(
                    lambda _, args: recorder.network_inputs.extend(args)
                )
            )
        with recorder:
            yield recorder
