"""In-memory snapshots of everything that a training step can mutate, for trial steps."""

import pickle
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from amcbench.training.generators import find_generators
from amcbench.utils.random_state import get_random_state, preserve_random_state

_CONTAINER_TYPES = dict, OrderedDict, defaultdict, list, set, deque
_Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


class ModuleSnapshot:
    """A module's tensors, Python attributes and generators, and the contents of `extra_state`."""

    def __init__(self, model: nn.Module, extra_state: Iterable[Any] = ()) -> None:
        self._visited_ids = set[int]()
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._values: list[tuple[Callable[[], Any], Callable[[Any], object], Any]] = []
        self._containers: list[tuple[nn.Module, Any, list[Any]]] = []
        self._layer_counts = {module: _count_layers(module) for module in model.modules()}
        self._host_random_state = _serialize_host_random_state()
        for module in self._layer_counts:
            self._add(module, [vars(module), *module.parameters(False), *module.buffers(False)])
        self._add(model, [*extra_state, *find_generators(model).values()])

    def _add(self, owner: nn.Module, values: Iterable[Any]) -> None:
        for value in values:
            if id(value) in self._visited_ids or isinstance(value, nn.Module):
                continue
            self._visited_ids.add(id(value))
            if isinstance(value, Tensor):
                if not is_lazy(value) and value.layout == torch.strided:
                    self._tensors.append((value, value.detach().clone()))
            elif type(value) in _CONTAINER_TYPES:
                self._containers.append((owner, value, items := _list_items(value)))
                self._add(owner, items)
            elif isinstance(value, tuple):
                self._add(owner, value)
            elif accessors := _get_accessors(value):
                self._values.append((*accessors, accessors[0]()))
            elif type(value).__module__ == type(owner).__module__ and hasattr(value, "__dict__"):
                self._add(owner, [vars(value)])  # An object of a class from the model's own file.

    def has_host_changes(self, device: torch.device) -> bool:
        """Check whether anything has changed other than the values of tensors on `device`."""
        return (
            self._host_random_state != _serialize_host_random_state()
            or any(not _has_items(container, saved) for _, container, saved in self._containers)
            or any(pickle.dumps(get()) != pickle.dumps(saved) for get, _, saved in self._values)
            or any(
                tensor.device != device and not torch.equal(tensor, saved)
                for tensor, saved in self._tensors
            )
        )

    def restore(self) -> None:
        """Undo all changes, except to the attributes of modules that have built a lazy layer."""
        materialized = {m for m, count in self._layer_counts.items() if _count_layers(m) != count}
        for module in materialized:
            if isinstance(module, nn.modules.batchnorm._NormBase):
                module.reset_running_stats()
        for owner, container, saved_items in self._containers:
            if owner not in materialized and not _has_items(container, saved_items):
                _set_items(container, saved_items)
        for tensor, saved in self._tensors:
            if not torch.equal(tensor, saved):
                tensor.data = tensor.data.copy_(saved) if tensor.shape == saved.shape else saved
        for get_value, set_value, saved_value in self._values:
            if pickle.dumps(get_value()) != pickle.dumps(saved_value):
                set_value(saved_value)


@contextmanager
def preserve_state(
    model: nn.Module, device: torch.device, extra_state: Iterable[Any] = (), training: bool = True
) -> Iterator[None]:
    """Set the mode of `model`. On exit, restore its tensors, attributes and all RNG states."""
    snapshot = ModuleSnapshot(model, extra_state)
    modes = {module: module.training for module in model.modules()}
    with preserve_random_state(device):
        model.train(training)
        try:
            yield
        finally:
            model.zero_grad()
            snapshot.restore()
            for module, mode in modes.items():
                module.training = mode


def _serialize_host_random_state() -> bytes:
    state = get_random_state()
    return pickle.dumps((state.python, state.numpy, state.cpu.numpy()))


def _count_layers(module: nn.Module) -> tuple[int, int]:
    return sum(not is_lazy(weight) for weight in module.parameters(False)), len(module._modules)


def _get_accessors(value: Any) -> _Accessors | None:
    """Return the getter and the setter of an array's values or a generator's state."""
    match value:
        case np.ndarray():
            return value.copy, partial(np.copyto, value)
        case np.random.Generator(bit_generator=bits):
            return lambda: bits.state, partial(setattr, bits, "state")
        case np.random.RandomState():
            return value.get_state, value.set_state
        case random.Random():
            return value.getstate, value.setstate
        case torch.Generator():
            return lambda: value.get_state().numpy(), lambda s: value.set_state(torch.from_numpy(s))
    return None


def _list_items(container: Any) -> list[Any]:
    """List the elements of `container`. For a dict, keys and values alternate."""
    if isinstance(container, dict):
        return [item for pair in container.items() for item in pair]
    return list(container)


def _set_items(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(zip(items[::2], items[1::2], strict=True))
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _has_items(container: Any, expected: list[Any]) -> bool:
    actual = _list_items(container)
    return len(actual) == len(expected) and all(
        a is b or (type(a) is type(b) and isinstance(a, int | float | str | torch.Size) and a == b)
        for a, b in zip(actual, expected, strict=True)
    )
