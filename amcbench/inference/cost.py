"""Parameter counts and multiply-accumulate (MAC) counts."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from amcbench.models.pipeline import Pipeline
from amcbench.models.user.keras_network import KerasNetwork
from amcbench.records.record import Cost
from amcbench.utils.errors import format_error
from amcbench.utils.logging import log

# Two frames, because a model that squeezes its batch axis fails on one.
_BATCH_SIZE = 2

# ATen operators without a matrix product that torch does not tag as pointwise or as views.
_ZERO_MAC_OPERATORS = """
abs adaptive_avg_pool2d adaptive_max_pool2d all amax amin any arange argmax argmin avg_pool2d
bernoulli cat channel_shuffle complex constant_pad_nd copy cumsum div embedding empty empty_like eq
fill flip floor_divide full full_like gather ge gelu glu gt hardsigmoid hardswish hardtanh im2col
index index_put index_select le leaky_relu linalg_vector_norm local_scalar_dense log_sigmoid_forward
log_softmax logsumexp lt masked_fill max max_pool2d_with_indices mean min mish native_batch_norm
native_batch_norm_legit native_batch_norm_legit_no_training native_group_norm native_layer_norm ne
new_empty new_empty_strided new_full new_ones new_zeros nonzero norm ones ones_like prelu_kernel
randn_like reflection_pad1d reflection_pad2d repeat repeat_interleave replication_pad1d
replication_pad2d roll rsub safe_softmax scalar_tensor softmax stack std std_mean sum to_copy tril
triu unsafe_split unsafe_view upsample_bilinear2d upsample_linear1d upsample_nearest1d
upsample_nearest2d var var_mean weight_norm_interface zero zeros zeros_like
""".split()  # noqa: SIM905

# FlopCounterMode has no formula for products with a vector. A formula receives operand shapes.
_VECTOR_FLOP_FORMULAS = {
    operator: lambda shape, *_, **__: 2 * math.prod(shape)
    for operator in (torch.ops.aten.mv, torch.ops.aten.dot)
}


class _FunctionTracker(TorchFunctionMode):
    """Tracks the public torch function that is running, such as `fft_fft` for `_fft_c2c`."""

    function_name: str | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.function_name = getattr(function, "__name__", None)
        try:
            return function(*args, **kwargs or {})
        finally:
            self.function_name = None


class _UncountedRecorder(TorchDispatchMode):
    """Records the functions that run an operator whose MAC count is unknown."""

    def __init__(self, tracker: _FunctionTracker) -> None:
        super().__init__()
        self.tracker = tracker
        self.names: set[str] = set()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        packet = operator.overloadpacket
        if not (
            packet in flop_registry
            or packet in _VECTOR_FLOP_FORMULAS
            or operator.is_view
            or operator.namespace == "profiler"
            or {torch.Tag.pointwise, torch.Tag.inplace_view}.intersection(operator.tags)
            or packet.__name__.strip("_") in _ZERO_MAC_OPERATORS
        ):
            self.names.add(self.tracker.function_name or packet.__name__)
        return operator(*args, **kwargs or {})


def list_parameter_sizes(pipeline: Pipeline) -> list[tuple[int, bool]]:
    """Return each learned tensor's count of real numbers, and whether it is trainable."""
    statistics = {
        id(variable)
        for module in pipeline.modules()
        if isinstance(module, KerasNetwork)
        for variable in module.get_statistics()
    }
    return [
        (parameter.numel() * (1 + parameter.is_complex()), parameter.requires_grad)
        for parameter in pipeline.parameters()
        if id(parameter) not in statistics
    ]


def count_parameters(pipeline: Pipeline) -> tuple[int, int]:
    """Return the count of learned real numbers, frozen or not, and that of the trainable ones."""
    sizes = list_parameter_sizes(pipeline)
    return sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)


def count_cost(pipeline: Pipeline) -> Cost:
    """Count the network and the learned preprocessors, on the CPU, for one frame in eval mode."""
    num_parameters, num_trainable = count_parameters(pipeline)
    create_cost = partial(
        Cost,
        num_parameters,
        trainable_parameters=None if num_trainable == num_parameters else num_trainable,
    )
    try:
        counts = [_count_macs(module, shape) for module, shape in pipeline.get_counted_modules()]
    except Exception as error:
        log.warning("The model's operations could not be counted: %s", format_error(error))
        return create_cost(None, ("the whole model, which cannot be traced",))
    macs, uncounted = zip(*counts, strict=True)
    return create_cost(sum(macs), tuple(sorted(set().union(*uncounted))))


def _count_macs(module: nn.Module, shape: tuple[int, ...]) -> tuple[int, set[str]]:
    """Return the MACs for one input of `shape`, and the names of the uncounted operators."""
    frames = torch.ones(_BATCH_SIZE, *shape)
    with ExitStack() as stack:
        # FlopCounterMode hooks every module input that requires a gradient, and fails on a view
        # of a parameter under no_grad.
        for parameter in module.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        # The counter cannot see inside oneDNN's LSTM or fused attention. An active
        # TorchFunctionMode also turns off the fast path of nn.MultiheadAttention.
        with (
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            sdpa_kernel(SDPBackend.MATH),
            _FunctionTracker() as tracker,
            FlopCounterMode(display=False, custom_mapping=_VECTOR_FLOP_FORMULAS) as counter,
            # Entered last, so that it sees each operator before the counter decomposes it.
            _UncountedRecorder(tracker) as recorder,
        ):
            module.eval()(frames)
    return counter.get_total_flops() // (2 * _BATCH_SIZE), recorder.names
