"""The state from which a training resumes, and the check that it is complete."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from amcbench.devices import get_hardware
from amcbench.models.state import ModuleState, pack_value, unpack_value
from amcbench.models.weights import read_sections, write_sections
from amcbench.records.record import Epoch
from amcbench.training.backends.eager import EagerBackend
from amcbench.training.generators import find_generators, restore_generators, serialize_generators
from amcbench.training.recipes import get_best_epoch, get_last_epoch
from amcbench.training.snapshot import preserve_state
from amcbench.utils.errors import InputError
from amcbench.utils.logging import log
from amcbench.utils.random_state import RandomState, get_random_state, set_random_state, set_seed

_READ_ERRORS = SafetensorError, KeyError, ValueError, msgspec.DecodeError
_NUM_PROBE_FRAMES = 16
_MIN_GPU_SAVE_INTERVAL_SECONDS = 10
_UNSAVED_STATE_MESSAGE = (
    "its code keeps state that cannot be saved, such as a global counter. Keep such state in a "
    "buffer or a plain attribute of the module."
)


@dataclass
class EpochMetrics:
    totals: Tensor
    """The summed loss and the number of correct predictions."""
    start_time: float
    num_steps: int = 0
    num_frames: int = 0

    @property
    def means(self) -> list[float]:
        return (self.totals / self.num_frames).tolist()


class Checkpoint:
    def __init__(self, path: Path, backend: EagerBackend, num_restarts: int) -> None:
        """Load the state in `path`, if it exists, into `backend` and its objective."""
        self.history: list[Epoch] = []
        self._path, self._backend, self._device = path, backend, backend.device
        self._state = ModuleState(backend.objective)
        self._best_state = self._state.capture()
        self._generators = find_generators(backend.objective)
        self._has_unsaved_state = False
        self._partial_epoch: Any = None
        self._save_time = -math.inf
        self._num_restarts = num_restarts
        if path.exists() and read_num_restarts(path) == num_restarts:
            self._load()

    def _load(self) -> None:
        try:
            sections, metadata = read_sections(self._path)
            history = msgspec.json.decode(metadata["history"], type=list[Epoch])
        except _READ_ERRORS as error:
            log.warning("%s is damaged (%s), so its run starts again.", self._path, error)
            return
        initial_generators = serialize_generators(self._generators)
        restore_generators(self._generators, metadata.get("generators", "{}"))
        self._state.restore(sections["latest"])
        expected_loss = float(metadata.get(self._probe_key, "nan"))
        if math.isfinite(expected_loss) and not math.isclose(
            self._compute_probe_loss(), expected_loss, rel_tol=1e-4, abs_tol=1e-6
        ):
            log.warning("The run starts again: %s", _UNSAVED_STATE_MESSAGE)
            self._has_unsaved_state = True
            restore_generators(self._generators, initial_generators)
            self._state.restore(self._best_state)
            return
        self.history, self._best_state = history, sections["best"]
        self._backend.load_state_dict(sections["optimiser"])
        self._partial_epoch = (
            unpack_value(sections["epoch"]["state"]) if "epoch" in sections else None
        )

    def begin_epoch(self) -> EpochMetrics:
        """Reset the metrics, or restore them and the RNG state of a partly trained epoch."""
        saved, self._partial_epoch, now = self._partial_epoch, None, time.perf_counter()
        if not saved:
            return EpochMetrics(self._backend.totals.zero_(), now)
        totals, seconds, num_steps, num_frames, *random_state = saved
        set_random_state(RandomState(*random_state), self._device)
        return EpochMetrics(
            self._backend.totals.copy_(totals), now - seconds, num_steps, num_frames
        )

    def add_epoch(self, epoch: Epoch) -> None:
        """Append `epoch` to the history and save, unless a GPU run has saved just before."""
        self.history.append(epoch)
        if get_best_epoch(self.history) == len(self.history):
            self._best_state = self._state.capture()
        is_recent = time.monotonic() - self._save_time < _MIN_GPU_SAVE_INTERVAL_SECONDS
        is_last = len(self.history) >= get_last_epoch(self._backend.recipe, self.history)
        if self._device.type == "cpu" or is_last or not is_recent:
            self.save()

    def save(self, metrics: EpochMetrics | None = None) -> None:
        """Write the file. `metrics` are those of an epoch that the time limit interrupted."""
        if metrics and self._has_unsaved_state:
            raise InputError(f"The run cannot resume after --time-limit: {_UNSAVED_STATE_MESSAGE}")
        sections = {"latest": self._state.capture(), "optimiser": self._backend.state_dict()}
        if metrics:
            random_state = get_random_state(self._device)
            algorithm, keys, *position = random_state.numpy
            random_state = random_state._replace(numpy=(algorithm, keys.tolist(), *position))
            seconds = time.perf_counter() - metrics.start_time
            counters = metrics.totals, seconds, metrics.num_steps, metrics.num_frames
            sections["epoch"] = {"state": pack_value((*counters, *random_state))}
        history = msgspec.json.encode(self.history).decode()
        metadata = {"history": history, self._probe_key: str(self._compute_probe_loss())}
        metadata["generators"] = serialize_generators(self._generators)
        metadata["restarts"] = str(self._num_restarts)
        write_sections(self._path, sections | {"best": self._best_state}, metadata)
        self._save_time = time.monotonic()

    def restore_best(self) -> None:
        self._state.restore(self._best_state)

    @property
    def _probe_key(self) -> str:
        """Names the device, since other devices draw other dropout masks."""
        return f"loss on {get_hardware(self._device).name}, torch {torch.__version__}"

    def _compute_probe_loss(self) -> float:
        """Return the training loss of a few frames under a fixed seed. Lost state changes it."""
        inputs, labels = (tensor[:_NUM_PROBE_FRAMES].clone() for tensor in self._backend.example)
        with preserve_state(self._backend.objective, self._device):
            set_seed(0)
            return self._backend.objective(inputs, labels)[0].item()


def _read_metadata[Value](path: Path, key: str, value_type: type[Value]) -> Value | None:
    with suppress(OSError, *_READ_ERRORS), safe_open(path, framework="pt") as file:
        return msgspec.json.decode(file.metadata()[key], type=value_type)
    return None


def read_history(path: Path) -> list[Epoch]:
    return _read_metadata(path, "history", list[Epoch]) or []


def read_num_restarts(path: Path) -> int:
    return _read_metadata(path, "restarts", int) or 0
