"""MAC counts from fvcore's JIT trace, as an independent reference for `count_cost`."""

import math
import warnings
from unittest.mock import patch

import torch


def count_reference_macs(network, shape):
    """Return the MACs of `network` in eval mode for one input of `shape`."""
    recurrent = ("lstm", "gru", "rnn_tanh", "rnn_relu")
    # fvcore counts these by default, but the protocol leaves them out.
    excluded = """batch_norm group_norm instance_norm layer_norm adaptive_avg_pool2d
        upsample_bilinear2d upsample_nearest2d"""
    handlers = {
        **dict.fromkeys(excluded.split(), lambda inputs, outputs: 0),
        **dict.fromkeys(recurrent, count_recurrence),
        **dict.fromkeys((f"{name}_cell" for name in recurrent), count_cell),
        **dict.fromkeys(("matmul", "mm", "bmm", "mv"), count_product),
        "baddbmm": lambda inputs, outputs: count_product(inputs[1:], outputs),
        "einsum": count_einsum,
        "_convolution_mode": count_padded_convolution,
        "scaled_dot_product_attention": count_attention,
    }
    with (
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        patch("torch.backends.mha.get_fastpath_enabled", lambda: False),
        # fvcore scripts two losses on import, and torch 2.16 has no `jit.script`.
        patch("torch.jit.script", lambda function: function, create=True),
    ):
        from fvcore.nn import FlopCountAnalysis

        analysis = FlopCountAnalysis(network.eval(), torch.ones(2, *shape))
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        analysis.set_op_handle(**{f"aten::{name}": handler for name, handler in handlers.items()})
        return int(analysis.total()) // 2


def get_shape(value):
    return list(value.type().sizes())


def count_product(inputs, outputs):
    return math.prod(get_shape(outputs[0])) * get_shape(inputs[0])[-1]


def count_einsum(inputs, outputs):
    """Count an einsum of two operands exactly. fvcore's handler rounds to four digits."""
    terms = inputs[0].toIValue().replace(" ", "").partition("->")[0].split(",")
    sizes = {}
    for term, operand in zip(terms, inputs[1].node().inputs(), strict=True):
        leading, _, trailing = term.partition("...")
        ellipsis_axes = range(len(leading + trailing) - len(get_shape(operand)), 0)
        for axis, size in zip(
            [*leading, *ellipsis_axes, *trailing], get_shape(operand), strict=True
        ):
            sizes[axis] = max(size, sizes.get(axis, 1))
    return math.prod(sizes.values())


def count_padded_convolution(inputs, outputs):
    return math.prod(get_shape(outputs[0])) * math.prod(get_shape(inputs[1])[1:])


def count_recurrence(inputs, outputs):
    """Count one product per time step with each weight matrix of every layer and direction."""
    lists = [value for value in inputs if value.node().kind() == "prim::ListConstruct"]
    weights = [get_shape(weight) for weight in lists[-1].node().inputs()]
    num_steps = math.prod(get_shape(inputs[0])[:-1])
    return num_steps * sum(math.prod(shape) for shape in weights if len(shape) == 2)


def count_cell(inputs, outputs):
    return get_shape(inputs[0])[0] * sum(math.prod(get_shape(weight)) for weight in inputs[2:4])


def count_attention(inputs, outputs):
    query, key, value = (get_shape(operand) for operand in inputs[:3])
    return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
