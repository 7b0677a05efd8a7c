"""Finds and serializes the random generators that a user's code creates for itself."""

import inspect
import json
import random
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from amcbench.utils.code_hash import is_library_module

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator


def find_generators(model: nn.Module) -> dict[str, Generator]:
    """Return the generators among the attributes, closures and globals of `model`, by path."""
    generators: dict[str, Generator] = {}
    visited_ids = set[int]()
    queue = deque[tuple[str, Mapping[str, Any]]](
        (path, vars(module) | {"__class__": type(module)}) for path, module in model.named_modules()
    )
    while queue:
        prefix, variables = queue.popleft()
        for name, value in variables.items():
            if id(value) in visited_ids:
                continue
            visited_ids.add(id(value))
            if isinstance(value, Generator) and not isinstance(value, random.SystemRandom):
                generators[f"{prefix}.{name}"] = value
            elif children := _get_children(value):
                queue.append((f"{prefix}.{name}", children))
    return generators


def _get_children(value: Any) -> Mapping[str, Any]:
    """Return the variables that user code can reach through `value`."""
    if isinstance(value, partial):
        return {"func": value.func, **value.keywords}
    if inspect.isfunction(value) and not is_library_module(value.__module__ or "builtins"):
        variables = dict(value.__globals__)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                variables[name] = cell.cell_contents
        return variables
    if inspect.isclass(value) and not is_library_module(value.__module__):
        return {**vars(value), **{base.__name__: base for base in value.__bases__}}
    return vars(value) if inspect.ismodule(value) and not is_library_module(value.__name__) else {}


def serialize_generators(generators: Mapping[str, Generator]) -> str:
    def get_state(generator: Generator) -> object:
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        return (
            generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
        )

    states = {path: get_state(generator) for path, generator in generators.items()}
    return json.dumps(states, default=lambda array: array.tolist())


def restore_generators(generators: Mapping[str, Generator], serialized: str) -> None:
    for path, state in json.loads(serialized).items():
        match generator := generators.get(path):
            case np.random.Generator():
                generator.bit_generator.state = state
            case np.random.RandomState():
                generator.set_state(tuple(state) if isinstance(state, list) else state)
            case random.Random():
                generator.setstate((state[0], tuple(state[1]), state[2]))
            case torch.Generator():
                with suppress(RuntimeError):  # the state of another device's generator
                    generator.set_state(torch.tensor(state, dtype=torch.uint8))
