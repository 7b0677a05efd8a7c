"""Replays the whole training step, from gathering the batch to the metrics, as one CUDA graph."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

import torch
from torch import Tensor, nn

from amcbench.data.loader import Batches, BatchLoader
from amcbench.devices import allow_tf32
from amcbench.training.backends.cuda.graphs import (
    CudaGraph,
    GraphedFunction,
    get_addresses,
    get_capture_blocker,
)
from amcbench.training.backends.eager import EagerBackend
from amcbench.training.backends.parity import has_recurrent_dropout, is_close
from amcbench.training.objective import EVALUATION_BATCH_SIZE, ValidationResult, validate
from amcbench.training.snapshot import preserve_state
from amcbench.utils.errors import format_error
from amcbench.utils.logging import log

# One call of `train_steps` lasts about this long: the scheduler may be busy with other runs.
_SECONDS_PER_CALL, _MAX_STEPS_PER_CALL = 4, 2048
_REPLAY_TOLERANCE = 0.05


class CaptureError(Exception):
    """Raised when a graph would not compute what eager execution does."""


class CudaGraphBackend(EagerBackend):
    """The first step and partial batches run eagerly. A thread launches all other steps."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.graphs: dict[bool, CudaGraph | None] = {}
        """The whole step, by whether it augments. None if it cannot be captured."""
        self._launcher, self._cancelled = ThreadPoolExecutor(1), Event()
        self._addresses: list[int] = []
        self._cursor = torch.zeros(1, dtype=torch.int64, device=self.device)
        self._indices = self._cursor.new_zeros(_MAX_STEPS_PER_CALL, len(self.example[1]))
        self._learning_rates = torch.zeros(_MAX_STEPS_PER_CALL, device=self.device)
        self._source: Batches | None = None
        self._validation_graph: GraphedFunction | None = None
        self._can_graph_validation = True

    def train_steps(
        self, batches: Any, learning_rates: Iterable[Any], use_augmentations: bool = False
    ) -> None:
        self.wait()
        if self._addresses != (addresses := get_addresses(self.objective)):
            self._addresses, self.graphs, self._validation_graph = addresses, {}, None
            self.set_config(self.config)
        if self.optimizers.is_capturable:
            learning_rates = torch.tensor(learning_rates, device=self.device)
        graph = None
        # The first step allocates the optimizers' state, which a graph must not do again.
        if self.optimizers.has_state and batches.indices.shape[1] == self._indices.shape[1]:
            if use_augmentations not in self.graphs:
                self.graphs[use_augmentations] = self._capture(batches, use_augmentations)
            graph = self.graphs[use_augmentations]
        if not graph:
            super().train_steps(batches, learning_rates, use_augmentations)
            return
        self._load_inputs(batches, learning_rates)
        graph.reserve_random_numbers(len(batches))
        stream = torch.cuda.current_stream()
        self.launch = self._launcher.submit(self._replay, graph, len(batches), stream)

    def _replay(self, graph: CudaGraph, num_steps: int, stream: torch.cuda.Stream) -> None:
        start_time = time.perf_counter()
        graph.replay_many(num_steps, stream, self._cancelled)
        if num_steps == self.max_steps or time.perf_counter() - start_time > _SECONDS_PER_CALL:
            affordable = num_steps * _SECONDS_PER_CALL / (time.perf_counter() - start_time)
            self.max_steps = min(math.ceil(affordable), 24 * num_steps, _MAX_STEPS_PER_CALL)

    def cancel(self) -> None:
        self._cancelled.set()
        self._launcher.shutdown()

    def _load_inputs(self, batches: Batches, learning_rates: Any) -> None:
        """Copy the arguments of `train_steps` to the addresses that the graphs read."""
        assert self._source
        if batches.frames is not self._source.frames:
            self._source.frames[: len(batches.frames)] = batches.frames
            self._source.labels[: len(batches.labels)] = batches.labels
        self._indices[: len(batches)] = batches.indices
        self._learning_rates[: len(batches)] = learning_rates
        self._cursor.zero_()

    @property
    def _extra_state(self) -> list[Any]:
        augmentations = [vars(m) for m in self.augmentations if isinstance(m, nn.Module)]
        return [self.totals, *augmentations, *(m.state for m in self.optimizers.members)]

    def _preserve_state(self) -> AbstractContextManager[None]:
        return preserve_state(self.objective, self.device, self._extra_state)

    def _build_graph[Graph](self, step: Callable[[], Any], build: Callable[[], Graph]) -> Graph:
        """Return `build()`, unless `step` has effects that a graph would not repeat."""
        with self._preserve_state():
            if blocker := get_capture_blocker(step, self.objective, self.device, self._extra_state):
                raise CaptureError(blocker)
        with self._preserve_state():
            return build()

    def _capture(self, batches: Batches, use_augmentations: bool) -> CudaGraph | None:
        """Capture the whole step. Failing that, capture only the forward and backward pass."""
        self.set_config(self.config)
        self.max_steps = 1
        try:
            if self._uses_cudnn_dropout:
                raise CaptureError("cuDNN's dropout between recurrent layers cannot be replayed")
            try:
                return self._capture_step(batches, use_augmentations)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                step_error = format_error(error)
            # Outside the handler, whose traceback would keep the step's autograd graph alive.
            self._capture_forward_backward(batches)
            log.info("Only the model is in a CUDA graph. For the step: %s", step_error)
        except torch.OutOfMemoryError:
            log.warning("This model trains without a CUDA graph: the GPU's memory is too small.")
        except Exception as error:
            reason = error if isinstance(error, CaptureError) else format_error(error)
            log.warning("This model trains without a CUDA graph: %s", reason)
        return None

    @property
    def _uses_cudnn_dropout(self) -> bool:
        is_disabled = self.objective.no_dropout or "recurrence" in self.config.overrides
        return not is_disabled and has_recurrent_dropout(self.objective)

    def _capture_step(self, batches: Batches, use_augmentations: bool) -> CudaGraph:
        if not self.optimizers.is_capturable:
            raise CaptureError(
                f"the optimiser {self.recipe.format_value('optimiser')} is not capturable"
            )
        source = self._source = self._source or batches.allocate_static()
        run_eagerly = partial(super().train_steps, use_augmentations=use_augmentations)

        def run_step() -> None:
            batch = replace(source, indices=self._indices.index_select(0, self._cursor))
            run_eagerly(batch, self._learning_rates.index_select(0, self._cursor))
            self._cursor += 1

        def replay_steps(batches: Batches, learning_rates: Tensor) -> None:
            self._load_inputs(batches, learning_rates)
            for _ in learning_rates:
                graph.replay()

        self._load_inputs(batches, 0.0)
        graph = self._build_graph(run_step, partial(CudaGraph, run_step))
        require_same_updates(self, batches, self._extra_state, replay_steps, run_eagerly)
        return graph

    def _capture_forward_backward(self, batches: Batches) -> None:
        eager_function, parameters = self.forward_backward, list(self.objective.parameters())

        def build() -> tuple[GraphedFunction, list[Tensor | None]]:
            return GraphedFunction(eager_function, self.example), [p.grad for p in parameters]

        def replay(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            return graphed_function(inputs, labels)

        def run_steps(function: Any, batches: Batches, learning_rates: Tensor) -> None:
            self.forward_backward = function
            try:
                EagerBackend.train_steps(self, batches, learning_rates.tolist())
            finally:
                self.forward_backward = eager_function

        step = partial(eager_function, self.example[0].clone(), self.example[1])
        graphed_function, gradients = self._build_graph(step, build)
        runners = partial(run_steps, replay), partial(run_steps, eager_function)
        require_same_updates(self, batches, self._extra_state, *runners)
        self.forward_backward = replay

    @torch.no_grad()
    def validate(self, loader: BatchLoader) -> ValidationResult:
        """Validate the model as written, with TF32 products unless it trains in float32."""
        self.wait()
        evaluate: Callable[..., Any] = self.objective.eval().evaluate
        with allow_tf32(self.device, self.config.precision):
            if self._can_graph_validation and len(loader) > 4 * EVALUATION_BATCH_SIZE:
                try:
                    evaluate = self._get_validation_graph(loader)
                except Exception as error:
                    log.debug("This model validates without a CUDA graph: %s", format_error(error))
                    self._can_graph_validation = False
            return validate(self.objective, loader, evaluate)

    def _get_validation_graph(self, loader: BatchLoader) -> GraphedFunction:
        """Return the graph after comparing it with eager execution on this epoch's weights."""
        evaluate = self.objective.evaluate
        frames, labels = (
            next(loader.iter_batches(EVALUATION_BATCH_SIZE)),
            loader.labels[:EVALUATION_BATCH_SIZE],
        )
        if not self._validation_graph:
            step = partial(evaluate, frames.clone(), labels)
            with preserve_state(self.objective, self.device, training=False):
                if blocker := get_capture_blocker(step, self.objective, self.device, ()):
                    raise CaptureError(blocker)
                self._validation_graph = GraphedFunction(evaluate, [frames.flip(0), labels])
        actual, expected = self._validation_graph(frames, labels), evaluate(frames, labels)
        if not all(map(torch.equal, actual, expected)):
            raise CaptureError("the replayed logits differ from eager execution")
        return self._validation_graph


def require_same_updates(
    backend: EagerBackend, batches: Batches, extra_state: list[Any], *runners: Callable[..., None]
) -> None:
    """Raise unless both `runners` change the model alike, in two steps from one random state.

    The steps have different frames, learning rates and dropout masks, so a stale one is detected.
    """
    objective, device = backend.objective, backend.device
    shape, generator = (2, batches.indices.shape[1]), torch.Generator().manual_seed(0)
    indices = torch.randint(len(batches.frames), shape, generator=generator).to(device)
    learning_rates = backend.recipe.learning_rate * torch.tensor([0.1, 0.05], device=device)

    def flatten_state() -> list[Tensor]:
        groups = objective.parameters(), objective.buffers()
        return [torch.cat([backend.totals[:0], *(t.flatten() for t in group)]) for group in groups]

    def compute_updates(run_steps: Callable[..., None]) -> list[Tensor]:
        with preserve_state(objective, device, extra_state):
            backend.totals.zero_()
            with torch.no_grad():
                before = flatten_state()
            run_steps(replace(batches, indices=indices), learning_rates)
            with torch.no_grad():
                updates = [new - old for new, old in zip(flatten_state(), before, strict=True)]
            return [backend.totals[0].clone(), *(update.nan_to_num() for update in updates)]

    actual, expected = map(compute_updates, runners)
    if not all(is_close(a, b, _REPLAY_TOLERANCE) for a, b in zip(actual, expected, strict=True)):
        raise CaptureError("its replays differ from eager execution")
