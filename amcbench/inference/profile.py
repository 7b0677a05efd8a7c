"""Measure a model's size, FLOPs and prediction time without training it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from amcbench.data.loader import BatchLoader
from amcbench.devices import configure_device
from amcbench.inference.cost import count_cost
from amcbench.inference.timing import time_predictions
from amcbench.models.device_check import require_single_device
from amcbench.models.pipeline import make_probe_frames
from amcbench.models.resolve import ConfiguredModel
from amcbench.models.user.errors import wrap_user_errors
from amcbench.utils.errors import InputError
from amcbench.utils.logging import log

MAX_SAMPLES = 2**27
"""The limit on `num_frames * frame_length`: 1 GiB of float32 I and Q."""


def profile_models(
    configured_models: Iterable[ConfiguredModel],
    num_classes: int,
    frame_length: int,
    num_frames: int,
    device: torch.device,
    num_threads: int | None,
) -> list[dict[str, Any]]:
    if num_frames * frame_length > MAX_SAMPLES:
        raise InputError(
            f"profile times at most {MAX_SAMPLES:,} samples, and {num_frames:,} frames of "
            f"{frame_length:,} exceed that. "
            f"Use --frames {max(MAX_SAMPLES // frame_length, 1)} or fewer."
        )
    with (
        configure_device(device, num_threads),
        wrap_user_errors("during timing", "If memory ran out, use fewer --frames."),
    ):
        return [
            _profile_model(configured, num_classes, frame_length, num_frames, device)
            for configured in configured_models
        ]


def _profile_model(
    configured: ConfiguredModel,
    num_classes: int,
    frame_length: int,
    num_frames: int,
    device: torch.device,
) -> dict[str, Any]:
    pipeline = configured.build(frame_length, num_classes)
    if pipeline.build_summary:
        log.info("%s is built as %s.", configured.label, pipeline.build_summary)
    cost = count_cost(pipeline)
    require_single_device(pipeline.to(device), frame_length, device)
    loader = BatchLoader(
        make_probe_frames(num_frames, frame_length).numpy(),
        np.arange(num_frames),
        np.zeros(num_frames, int),
        device,
    )
    timing = time_predictions(
        pipeline.to(device).preprocess_frames, pipeline.network, loader, configured.spec.code
    )
    return {
        "model": configured.label,
        "parameters": cost.parameters,
        "trainable_parameters": cost.num_trainable,
        "macs": cost.macs,
        "flops": cost.flops,
        "uncounted": list(cost.uncounted),
        "prediction_ms": timing.prediction_ms,
        "trials_ms": list(timing.trials_ms),
        "preprocessing_ms": timing.preprocessing_ms,
        "latency_ms": timing.latency_ms,
        "frames": timing.frames,
        "batch_size": timing.batch_size,
        "device": timing.hardware.label,
    }
