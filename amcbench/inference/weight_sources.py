"""Finds the trained weights that a component's own code brings into a run."""

import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from amcbench.data.lineage import UNKNOWN_LINEAGE, Lineage
from amcbench.models.weights import read_weights
from amcbench.training import objective
from amcbench.utils.errors import ContractError, InputError
from amcbench.utils.user_files import track_file_reads

Sources = dict[str, Lineage]
"""The lineage of each set of weights, by its name in messages."""
_MAX_CONSTANT_BYTES = 1024
"""A binary file up to this size is taken for constants, such as filter taps."""
_sources_by_module: WeakKeyDictionary[nn.Module, Sources] = WeakKeyDictionary()
_tracker_stack: list[Sources] = []


def register_loaded_model(model: nn.Module, name: str, lineage: Lineage) -> None:
    """Record a model that `api.load` returns, for `track_sources` and `find_object_sources`."""
    if any(frame.f_globals is vars(objective) for frame, _ in traceback.walk_stack(None)):
        raise ContractError(
            "api.load was called during training, too late to check its weights for test frames. "
            "Call it in __init__ or at the top level of the file."
        )
    _sources_by_module.update((module, {name: lineage}) for module in model.modules())
    for sources in _tracker_stack:
        sources[name] = lineage


@contextmanager
def track_sources() -> Iterator[Sources]:
    """Yield a dictionary that, on exit, holds the weights that the block loaded or read."""
    sources: Sources = {}
    _tracker_stack.append(sources)
    try:
        with track_file_reads() as paths:
            yield sources
    finally:
        _tracker_stack.pop()
    sources |= find_file_sources(paths)


def find_file_sources(paths: Iterable[Path]) -> Sources:
    """Return the files among `paths` that may hold weights."""
    sources = {}
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            header = file.read(_MAX_CONSTANT_BYTES + 1)
        if path.suffix == ".safetensors" or (len(header) > _MAX_CONSTANT_BYTES and 0 in header):
            sources[str(path)] = UNKNOWN_LINEAGE
            with suppress(InputError):  # amcbench did not write it
                sources[str(path)] = read_weights(path)[1].lineage
    return sources


def find_object_sources(objects: Iterable[object]) -> Sources:
    """Return the weights among `objects`: modules from `api.load`, and any other `state_dict`."""
    sources: Sources = {}
    known_addresses, addresses = set[int](), set[int]()
    for value in objects:
        if isinstance(value, nn.Module):
            for module in filter(_sources_by_module.__contains__, value.modules()):
                sources |= _sources_by_module[module]
                known_addresses.update(_iter_weight_addresses(module.state_dict()))
        elif isinstance(value, Mapping):
            addresses.update(_iter_weight_addresses(value))
    return sources | ({"a state_dict": UNKNOWN_LINEAGE} if addresses - known_addresses else {})


def _iter_weight_addresses(state: Mapping[str, object]) -> Iterator[int]:
    for name, value in state.items():
        if isinstance(value, Tensor) and value.dim() > 1 and "weight" in str(name):
            yield value.data_ptr()
