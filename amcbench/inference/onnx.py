"""Convert a module to ONNX with a dynamic batch size, and verify and quantize it."""

import io
import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxruntime import quantization
from onnxscript import opset18 as op
from torch import Tensor, nn

from amcbench.utils.errors import format_error

TOLERANCE = 1e-3
_BATCH_SIZE = 32


class ConversionError(Exception):
    """The message is a predicate, to which the caller prepends the module's name."""


def to_onnx(module: nn.Module, frames: Tensor, metadata: dict[str, str]) -> tuple[bytes, float]:
    """Return the serialized model, and the maximum difference from `module`'s outputs."""
    try:
        with _suppress_output():
            program = torch.onnx.export(
                module.eval(),
                (torch.cat([frames[:1]] * 3),),
                input_names=["frames"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "batch"},),
                opset_version=op.version,
                custom_translation_table={torch.ops.aten.atan2.default: _atan2},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ConversionError(_describe_export_error(error)) from error
    assert program is not None
    # The exporter stores each node's stack trace, which contains local paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props.update(metadata)
    content = program.model_proto.SerializeToString()
    return content, _verify_outputs(content, module, frames)


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, frames: Tensor) -> None:
        self._batches = ({"frames": batch.numpy()} for batch in frames.split(_BATCH_SIZE))

    def get_next(self) -> dict[str, Any] | None:
        return next(self._batches, None)


def quantize_to_int8(content: bytes, frames: Tensor) -> bytes:
    """Quantize convolutions and matrix products, with activation ranges from `frames`."""
    model = onnx.load_from_string(content)
    _duplicate_shared_biases(model.graph)
    with TemporaryDirectory() as directory, _suppress_output():
        path = Path(directory, "int8.onnx")
        try:
            quantization.quantize_static(
                model,
                path,
                _CalibrationReader(frames),
                op_types_to_quantize=["Conv", "Gemm", "MatMul"],
                quant_format=quantization.QuantFormat.QOperator,
                activation_type=quantization.QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # products of full-range weights saturate on some x86 CPUs
            )
            quantized = path.read_bytes()
            _create_session(quantized).run(None, {"frames": frames[:1].numpy()})
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise ConversionError(f"cannot be quantized ({format_error(error)[:200]})") from error
    return quantized


def _duplicate_shared_biases(graph: onnx.GraphProto) -> None:
    """Give each Conv and Gemm node its own bias initializer.

    An int32 bias has the scale of its node's input times that of the weights. ONNX Runtime
    quantizes an initializer only once, so a layer's second call would get the first one's scale.
    """
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    used_names = set()
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm") and len(node.input) == 3:
            name = node.input[2]
            if name in used_names and name in initializers:
                bias = graph.initializer.add()
                bias.CopyFrom(initializers[name])
                bias.name = node.input[2] = f"{node.output[0]}.bias"
            used_names.add(name)


def predict_probabilities(content: bytes, frames: Tensor) -> Tensor:
    session = _create_session(content)
    batches = ({"frames": batch.numpy()} for batch in frames.split(_BATCH_SIZE))
    return torch.cat([torch.from_numpy(session.run(None, batch)[0]) for batch in batches])


def _create_session(content: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def _atan2(y: Any, x: Any) -> Any:
    """Translate atan2. The exporter's gives -π on the negative real axis, where torch gives π."""
    constants: list[Any] = [op.Constant(value_float=value) for value in (0.0, 1.0, math.pi)]
    zero, one, pi = (op.CastLike(constant, y) for constant in constants)
    # The reciprocal distinguishes -0.0 from 0.0.
    y_negative, x_negative = (op.Less(op.Div(one, operand), zero) for operand in (y, x))
    angle = op.Where(op.Equal(y, zero), zero, op.Atan(op.Div(y, x)))
    return op.Where(x_negative, op.Add(angle, op.Where(y_negative, op.Neg(pi), pi)), angle)


@torch.no_grad()
def _verify_outputs(content: bytes, module: nn.Module, frames: Tensor) -> float:
    # Receivers produce quantized samples and dropouts, so test exact zeros too.
    step = frames.abs().amax() / 16
    rounded = (frames / step).round() * step + 0.0
    batches = [frames, frames[:1], rounded, torch.zeros_like(frames[:2])]
    try:
        session = _create_session(content)
        actual = np.concatenate(
            [session.run(None, {"frames": batch.numpy()})[0] for batch in batches]
        )
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise ConversionError(f"fails in ONNX Runtime ({format_error(error)[:200]})") from error
    expected = torch.cat([module(batch.clone()) for batch in batches]).numpy()
    if actual.shape != expected.shape:
        raise ConversionError("works for one batch size only")
    actual, expected = np.nan_to_num(actual, nan=-1), np.nan_to_num(expected, nan=-1)
    difference = float(np.abs(actual - expected).max())
    if difference > TOLERANCE * max(1, np.abs(expected).max()):
        raise ConversionError(f"gives other outputs in ONNX Runtime, by up to {difference:.2g}")
    return difference


def _describe_export_error(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if match := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", str(error)):
        return f"uses {match[1]}, which ONNX lacks"
    if "data-dependent" in str(error):
        return "branches on its input's values"
    return f"cannot be traced with a dynamic batch size ({format_error(error)[:200]})"


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Suppress the exporter's logs, warnings and printed diagnostics."""
    previous_level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(previous_level)
