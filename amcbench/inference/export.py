"""Export a trained model as one ONNX file that maps raw frames to probabilities."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import msgspec
from torch import Tensor, nn

from amcbench.data.dataset import LoadedDataset
from amcbench.inference.load import LoadedRun
from amcbench.inference.scoring import load_split_frames, to_class_indices
from amcbench.models.pipeline import Pipeline
from amcbench.models.weights import ModelMetadata
from amcbench.records.record import Record
from amcbench.utils.errors import InputError
from amcbench.utils.files import atomic_create_path, slugify

NUM_CALIBRATION_FRAMES = NUM_VALIDATION_FRAMES = 1024
MAX_INT8_ACCURACY_DROP = 0.05


@dataclass(frozen=True)
class ExportResult:
    path: Path
    model_metadata: ModelMetadata
    max_difference: float
    """The maximum absolute difference from PyTorch's probabilities, before any quantization."""
    validation_accuracies: tuple[float, float] | None = None
    """Before and after quantization."""


class ExportWrapper(nn.Module):
    def __init__(self, pipeline: Pipeline, metadata: ModelMetadata) -> None:
        super().__init__()
        self.pipeline, self.metadata = pipeline, metadata

    def forward(self, frames: Tensor) -> Tensor:
        logits = self.pipeline(self.metadata.scaling.apply(frames))
        return (logits / self.metadata.temperature).softmax(dim=1)


def require_onnx() -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("Exporting needs the onnx extra: pip install 'amcbench[onnx]'.")


def export_model(
    loaded_run: LoadedRun, output_path: Path | None, calibration_data: LoadedDataset | None = None
) -> ExportResult:
    """Write the file. It is quantized if `calibration_data`, the run's training data, is given."""
    suffix = "-int8.onnx" if calibration_data else ".onnx"
    path = output_path or Path(slugify(loaded_run.record.model.label) + suffix)
    accuracies = None
    with atomic_create_path(path) as temporary_path:
        content, max_difference = convert_model(loaded_run)
        if calibration_data:
            quantized = quantize_model(content, loaded_run.record, calibration_data)
            accuracies = _validate_accuracy(content, quantized, loaded_run.record, calibration_data)
            content = quantized
        temporary_path.write_bytes(content)
    return ExportResult(path, loaded_run.metadata.model_metadata, max_difference, accuracies)


def _validate_accuracy(
    content: bytes, quantized: bytes, record: Record, training_data: LoadedDataset
) -> tuple[float, float]:
    """Return both files' validation accuracies. Raise `InputError` if `quantized` is far worse."""
    from amcbench.inference.onnx import predict_probabilities

    frames, labels, _ = load_split_frames(
        training_data, record, "validation", NUM_VALIDATION_FRAMES
    )
    float_correct, int8_correct = (
        to_class_indices(predict_probabilities(model, frames)).numpy() == labels
        for model in (content, quantized)
    )
    float_accuracy, int8_accuracy = float(float_correct.mean()), float(int8_correct.mean())
    # On a small split, the drop must also exceed two standard errors of the paired difference.
    standard_error = math.sqrt((float_correct != int8_correct).sum()) / len(labels)
    if float_accuracy - int8_accuracy > max(MAX_INT8_ACCURACY_DROP, 2 * standard_error):
        raise InputError(
            f"Quantization lowers the validation accuracy of {record.model.label} from "
            f"{float_accuracy:.1%} to {int8_accuracy:.1%}. Export it without --int8."
        )
    return float_accuracy, int8_accuracy


def quantize_model(content: bytes, record: Record, training_data: LoadedDataset) -> bytes:
    """Quantize the exported `content`, calibrating on the training split of `record`'s run."""
    from amcbench.inference.onnx import ConversionError, quantize_to_int8

    frames, _, _ = load_split_frames(training_data, record, "training", NUM_CALIBRATION_FRAMES)
    try:
        return quantize_to_int8(content, frames)
    except ConversionError as error:
        raise InputError(f"{record.model.label} {error}. Use the float32 export.") from error


def convert_model(loaded_run: LoadedRun) -> tuple[bytes, float]:
    from amcbench.inference.onnx import ConversionError, to_onnx

    record, model_metadata, frames = (
        loaded_run.record,
        loaded_run.metadata.model_metadata,
        loaded_run.metadata.probe_frames,
    )
    onnx_metadata = {"model": record.model.label, "run": record.key, "dataset": record.data_label}
    for name, value in msgspec.structs.asdict(model_metadata).items():
        onnx_metadata[name] = msgspec.json.encode(value).decode()
    try:
        return to_onnx(ExportWrapper(loaded_run.pipeline, model_metadata), frames, onnx_metadata)
    except ConversionError as error:
        reason = f"its network {error}"
    for spec, preprocessor in zip(
        record.spec.preprocessors, loaded_run.pipeline.preprocessors, strict=True
    ):
        try:
            to_onnx(preprocessor, frames, {})
        except ConversionError as error:
            reason = f"its preprocessor {spec.name} {error}"
            break
        frames = preprocessor(frames.clone())
    raise InputError(
        f"{record.model.label} cannot be exported: {reason}. "
        "Choose another model, or run this one with `amcbench predict`."
    )
