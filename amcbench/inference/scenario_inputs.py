"""The model and the context that a scenario's function receives."""

import statistics
import timeit
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amcbench.data.dataset import LoadedDataset
from amcbench.data.loader import split_into_batches
from amcbench.device_lock import lock_device_exclusive
from amcbench.inference.export import convert_model, quantize_model, require_onnx
from amcbench.inference.load import LoadedRun
from amcbench.inference.scoring import EvaluationData, load_split_frames, to_class_indices
from amcbench.inference.trained_model import PipelineClassifier, TrainedModel
from amcbench.plugin.scenario import FrameSet, LabeledFrames
from amcbench.training.objective import EVALUATION_BATCH_SIZE
from amcbench.utils.array_types import IntArray
from amcbench.utils.errors import ContractError, suggest_name

_RECURRENT_FUNCTIONS = {torch.gru, torch.lstm, torch.rnn_relu, torch.rnn_tanh}
_NUM_WARMUP_CALLS, _NUM_TIMED_CALLS = 20, 200


class NativeRecurrence(TorchFunctionMode):
    """Runs recurrent layers without cuDNN, which has no backward pass for them in eval mode."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        was_enabled = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = was_enabled and func not in _RECURRENT_FUNCTIONS
        try:
            return func(*args, **kwargs or {})
        finally:
            torch.backends.cudnn.enabled = was_enabled


class ScenarioModel(TrainedModel):
    """A frozen `TrainedModel` that splits its input into batches, and has input gradients."""

    def __init__(self, loaded_run: LoadedRun) -> None:
        super().__init__(loaded_run)
        self.requires_grad_(False)
        self.num_non_finite = 0
        """The highest count of frames with non-finite logits in one `predict_classes` call."""

    def forward(self, frames: Tensor, rescale: bool = True) -> Tensor:
        classify = TrainedModel.forward if rescale else PipelineClassifier.forward
        # A bare squeeze() in a user's network fails on a batch of one frame.
        padded = torch.cat([frames, frames]) if len(frames) == 1 else frames
        with NativeRecurrence() if frames.requires_grad and frames.is_cuda else nullcontext():
            batches = split_into_batches(padded, EVALUATION_BATCH_SIZE)
            return torch.cat([classify(self, batch) for batch in batches])[: len(frames)]

    def logits_and_embeddings(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        batches = split_into_batches(frames, EVALUATION_BATCH_SIZE)
        logits, embeddings = zip(*map(super().logits_and_embeddings, batches), strict=True)
        return torch.cat(logits), torch.cat(embeddings)

    @torch.no_grad()
    def predict_classes(self, frames: Tensor, rescale: bool = True) -> Tensor:
        """Return class indices, with `len(classes)` for a frame whose logits are not finite."""
        indices = to_class_indices(self(frames, rescale))
        self.num_non_finite = max(self.num_non_finite, int((indices == len(self.classes)).sum()))
        return indices


class RunContext:
    """The `ScenarioContext` of one run on one dataset."""

    def __init__(
        self,
        evaluation_data: EvaluationData,
        open_training_data: Callable[[], LoadedDataset],
        load_run: Callable[[], LoadedRun],
        device: torch.device,
    ) -> None:
        self.evaluation_data, self._device = evaluation_data, device
        self._open_training_data, self._load_run = open_training_data, load_run

    @property
    def snr(self) -> Tensor | None:
        return self._get_snr(self.evaluation_data.data, self.evaluation_data.indices)

    def load_frames(self, frame_set: FrameSet, max_frames: int | None = None) -> LabeledFrames:
        if frame_set not in (names := get_args(FrameSet)):
            raise ContractError(
                f"load_frames has no '{frame_set}'. {suggest_name(frame_set, names)}"
            )
        if frame_set == "unknown":
            data, indices = (
                self.evaluation_data.data,
                self.evaluation_data.select_unknown_frames(
                    max_frames or self.evaluation_data.max_frames
                ),
            )
            frames, labels = self.evaluation_data.read_frames(indices), np.full(len(indices), -1)
        else:
            data, record = self._open_training_data(), self.evaluation_data.loaded_run.record
            frames, labels, indices = load_split_frames(data, record, frame_set, max_frames)
        return LabeledFrames(
            frames.to(self._device),
            torch.tensor(labels, dtype=torch.long, device=self._device),
            self._get_snr(data, indices),
        )

    def _get_snr(self, data: LoadedDataset, indices: IntArray) -> Tensor | None:
        if not data.index.snrs:
            return None
        snr = np.array(data.index.snrs)[data.index.snr_index[indices]]
        return torch.tensor(snr, dtype=torch.float32, device=self._device)

    def export_onnx(self, int8: bool = False) -> bytes:
        if not int8:
            return self._float_content
        data = self._open_training_data()
        return quantize_model(self._float_content, self.evaluation_data.loaded_run.record, data)

    @cached_property
    def _float_content(self) -> bytes:
        require_onnx()
        return convert_model(self._load_run())[0]

    def measure_latency_ms(self, function: Callable[[], object]) -> float:
        with lock_device_exclusive(torch.device("cpu")):
            seconds = timeit.repeat(function, number=1, repeat=_NUM_WARMUP_CALLS + _NUM_TIMED_CALLS)
        return 1000 * statistics.median(seconds[_NUM_WARMUP_CALLS:])
