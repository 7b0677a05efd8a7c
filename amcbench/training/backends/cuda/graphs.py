"""CUDA graphs: kernels that are captured once and then launched together.

A graph replays kernels, not Python. Any other effect of the captured code would silently stop, so
callers check `get_capture_blocker` first, and compare replays with eager execution afterwards.
"""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from threading import Event
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from amcbench.training.snapshot import ModuleSnapshot

_MAX_QUEUED_REPLAYS = 6


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    # High-priority streams have a pool of their own, so this is never the stream of a run.
    return torch.cuda.Stream(device_index, priority=-1)


class CudaGraph:
    """Owns its generator state and cuBLAS workspaces, so that graphs can run concurrently."""

    def __init__(self, function: Callable[[], Any]) -> None:
        """Call `function` twice, then capture it. The caller must undo its side effects."""
        index = torch.cuda.current_device()
        self._default_generator = generator = torch.cuda.default_generators[index]
        stream, self._generator = _get_capture_stream(index), generator.clone_state()
        stream.wait_stream(torch.cuda.current_stream())
        with ExitStack() as cleanup:
            cleanup.callback(stream.synchronize)
            cleanup.enter_context(torch.cuda.stream(stream))
            # Before torch 2.13, a failed capture leaves the generator state unusable.
            cleanup.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(self._generator)
            function()
            _call_without_synchronization(function)
            self._capture(function, stream)
        offset = self._generator.get_offset()
        self._graph.replay()
        self._offset_increment = self._generator.get_offset() - offset

    def _capture(self, function: Callable[[], Any], stream: torch.cuda.Stream) -> None:
        self._graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        # Workspaces that are allocated during the capture belong to this graph's memory pool.
        torch._C._cuda_clearCublasWorkspaces()
        was_gc_enabled = gc.isenabled()
        gc.disable()  # Destroying another graph would invalidate the capture.
        try:
            with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
                self.outputs = function()
        except BaseException:
            with suppress(RuntimeError):
                self._graph.reset()
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(stream.device.index, pool)
            raise
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if was_gc_enabled:
                gc.enable()

    def reserve_random_numbers(self, num_replays: int) -> None:
        """Take the random numbers of `num_replays` from the default generator."""
        generator = self._default_generator
        self._generator.set_state(generator.get_state())
        generator.set_offset(generator.get_offset() + num_replays * self._offset_increment)

    def replay(self) -> None:
        self.reserve_random_numbers(1)
        self._graph.replay()

    def replay_many(self, num_replays: int, stream: torch.cuda.Stream, cancelled: Event) -> None:
        """Replay from any thread, after `reserve_random_numbers`."""
        # A short queue keeps device-wide synchronization short, as when torch loads a kernel.
        events = deque[torch.cuda.Event]()
        with torch.cuda.stream(stream):
            for _ in range(num_replays):
                if cancelled.is_set():
                    return
                self._graph.replay()
                events.append(stream.record_event(torch.cuda.Event(blocking=True)))
                if len(events) > _MAX_QUEUED_REPLAYS:
                    events.popleft().synchronize()


class GraphedFunction:
    """A function of tensors. Calls with the shapes of `inputs` replay a graph."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        self._function, self._inputs = function, [tensor.clone() for tensor in inputs]
        self._graph = CudaGraph(lambda: function(*self._inputs))

    def accepts(self, *inputs: Tensor) -> bool:
        return [tensor.shape for tensor in inputs] == [tensor.shape for tensor in self._inputs]

    def __call__(self, *inputs: Tensor) -> Any:
        if not self.accepts(*inputs):
            return self._function(*inputs)
        torch._foreach_copy_(self._inputs, inputs)
        self._graph.replay()
        return tuple(output.clone() for output in self._graph.outputs)


def _call_without_synchronization(function: Callable[[], Any]) -> None:
    """Raise if `function` waits for the device, which is cleaner than a failed capture."""
    level = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(level)


def get_addresses(model: nn.Module) -> list[int]:
    return [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]


def _retains_autograd_graph(model: nn.Module) -> bool:
    """Check for a live AccumulateGrad node, which stays bound to the stream that created it."""
    marker = object()

    def get_metadata(weight: Tensor) -> dict[str, object]:
        return get_gradient_edge(weight).node.metadata  # type: ignore[return-value]

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        get_metadata(weight)["amcbench"] = marker
    return any(get_metadata(weight).get("amcbench") is marker for weight in weights)


def get_capture_blocker(
    function: Callable[[], Any], model: nn.Module, device: torch.device, extra_state: Iterable[Any]
) -> str | None:
    """Call `function`, and return why replaying its kernels would differ from calling it."""
    snapshot, addresses = ModuleSnapshot(model, extra_state), get_addresses(model)
    function()
    if torch.is_grad_enabled() and _retains_autograd_graph(model):
        gc.collect()  # It is slow, so it runs only when the first check finds a node.
        if _retains_autograd_graph(model):
            return "the model keeps a tensor with its history, such as an undetached attention map"
    if snapshot.has_host_changes(device) or get_addresses(model) != addresses:
        return "the step changes Python state, replaces a tensor or draws random numbers on the CPU"
    return None
