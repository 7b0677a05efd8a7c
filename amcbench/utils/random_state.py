"""The global random number generators of Python, NumPy and torch, as one value."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from amcbench.utils.files import hash_json

_CPU = torch.device("cpu")


class RandomState(NamedTuple):
    python: tuple[Any, ...]
    numpy: tuple[Any, ...]
    cpu: Tensor
    accelerator: dict[str, Tensor]
    """By device type. Empty for a CPU."""


def get_random_state(device: torch.device = _CPU) -> RandomState:
    module, accelerator = torch.get_device_module(device), {}
    if device.type != "cpu":
        accelerator[device.type] = module.get_rng_state(device)
    numpy_state = tuple(np.random.get_state())
    return RandomState(random.getstate(), numpy_state, torch.get_rng_state(), accelerator)


def set_random_state(state: RandomState, device: torch.device = _CPU) -> None:
    random.setstate(state.python)
    np.random.set_state(state.numpy)
    torch.set_rng_state(state.cpu)
    if device.type in state.accelerator:
        torch.get_device_module(device).set_rng_state(state.accelerator[device.type], device)


@contextmanager
def preserve_random_state(device: torch.device = _CPU) -> Iterator[None]:
    state = get_random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)


def set_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seed_everything(seed: int, epoch: int) -> int:
    """Seed all generators for `epoch`, so that a run can resume there on any device."""
    epoch_seed = int(hash_json([seed, epoch])[:8], 16)
    set_seed(epoch_seed)
    return epoch_seed
