"""Prediction timing, measured the same way for every model."""

import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime

import torch
from torch import Tensor

from amcbench.data.loader import BatchLoader, split_into_batches
from amcbench.device_lock import lock_device_exclusive
from amcbench.devices import (
    get_hardware,
    get_library_versions,
    keep_freed_memory,
    synchronize,
    use_fastest_kernels,
)
from amcbench.records.record import Timing
from amcbench.training.objective import EVALUATION_BATCH_SIZE

TensorFunction = Callable[[Tensor], Tensor]
_NUM_TRIALS = 5
_NUM_WARMUP_BATCHES = 3
_NUM_LATENCY_TRIALS = 30


@torch.no_grad()
def time_predictions(
    preprocess: TensorFunction, network: TensorFunction, loader: BatchLoader, key: str
) -> Timing:
    """Time `network(preprocess(batch))` on `loader`. The model must be in eval mode."""

    def run_pipeline(frames: Tensor) -> Tensor:
        return network(preprocess(frames))

    keep_freed_memory()  # as in training, so that times do not depend on earlier allocations

    def time_batches_ms(function: TensorFunction, batches: Iterable[Tensor]) -> float:
        synchronize(loader.device)
        start_time = time.perf_counter()
        for batch in batches:
            function(batch)
        synchronize(loader.device)
        return 1000 * (time.perf_counter() - start_time)

    def time_split_ms() -> float:
        # Time each window separately, to exclude the disk reads of a large split.
        windows = loader.iter_windows(EVALUATION_BATCH_SIZE)
        return sum(
            time_batches_ms(run_pipeline, split_into_batches(window, EVALUATION_BATCH_SIZE))
            for window in windows
        )

    def time_single_frame_ms() -> float | None:
        with suppress(Exception):  # a bare squeeze() fails on one frame
            latencies_ms = [
                time_batches_ms(run_pipeline, [first_batch[:1]]) for _ in range(_NUM_LATENCY_TRIALS)
            ]
            return statistics.median(latencies_ms)
        return None

    first_batch = next(loader.iter_batches(EVALUATION_BATCH_SIZE))
    partial_batch = first_batch[: max(len(loader) % EVALUATION_BATCH_SIZE, 2)]
    with lock_device_exclusive(loader.device), use_fastest_kernels():
        time_batches_ms(run_pipeline, [first_batch] * _NUM_WARMUP_BATCHES + [partial_batch])
        trials_ms = tuple(time_split_ms() for _ in range(_NUM_TRIALS))
        preprocess_ms = time_batches_ms(preprocess, [first_batch] * _NUM_WARMUP_BATCHES)
        network_ms = time_batches_ms(network, [preprocess(first_batch)] * _NUM_WARMUP_BATCHES)
        latency_ms = time_single_frame_ms()
    return Timing(
        key=key,
        finished=datetime.now(UTC),
        hardware=get_hardware(loader.device),
        versions=get_library_versions(),
        precision="float32",
        batch_size=EVALUATION_BATCH_SIZE,
        frames=len(loader),
        trials_ms=trials_ms,
        preprocessing_ms=statistics.mean(trials_ms) * preprocess_ms / (preprocess_ms + network_ms),
        latency_ms=latency_ms,
    )
