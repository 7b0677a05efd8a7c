"""The accuracy, size and latency of the exported file in ONNX Runtime."""

from typing import Any

import numpy as np
from torch import Tensor

from amcbench import ScenarioContext

_BATCH_SIZE = 64


def score_onnx(
    model: Any, frames: Tensor, labels: Tensor, context: ScenarioContext
) -> dict[str, float]:
    return _score_file(context.export_onnx(), frames, labels, context)


def score_int8(
    model: Any, frames: Tensor, labels: Tensor, context: ScenarioContext
) -> dict[str, float]:
    return _score_file(context.export_onnx(int8=True), frames, labels, context)


def _score_file(
    content: bytes, frames: Tensor, labels: Tensor, context: ScenarioContext
) -> dict[str, float]:
    import onnxruntime  # an optional dependency, which `export_onnx` has checked for

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    batches = [{"frames": batch.numpy()} for batch in frames.cpu().split(_BATCH_SIZE)]
    probabilities = np.concatenate([session.run(None, batch)[0] for batch in batches])
    is_correct = probabilities.argmax(axis=1) == labels.cpu().numpy()
    one_frame = {"frames": batches[0]["frames"][:1]}
    return {
        "accuracy": float((is_correct & np.isfinite(probabilities).all(axis=1)).mean()),
        "bytes": len(content),
        "latency_ms": context.measure_latency_ms(lambda: session.run(None, one_frame)),
    }
