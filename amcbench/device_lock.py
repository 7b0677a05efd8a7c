"""A reader-writer lock per device: runs share it, and timing holds it exclusively."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from amcbench.devices import synchronize
from amcbench.utils.files import LockTimeoutError, cache_dir, hash_json, locked
from amcbench.utils.logging import log

_WAIT_MESSAGE_SECONDS, _LOCK_TIMEOUT_SECONDS = 5, 10


@contextmanager
def lock_device_shared(
    device: torch.device, before_yield: Callable[[], None] = lambda: None
) -> Iterator[Callable[[], None]]:
    """Hold a shared lock on `device`.

    Yields a function to call between steps. If another process requests the exclusive lock, the
    function calls `before_yield`, releases the shared lock and blocks until it can acquire it
    again.
    """
    lock_directory = _get_lock_directory(device)
    busy_path, stack = lock_directory / f"{os.urandom(8).hex()}.busy", ExitStack()

    def acquire_busy_lock() -> None:
        with _acquire_gate(lock_directory, device):
            stack.enter_context(locked(busy_path))

    def yield_device() -> None:
        if any(map(_is_locked, lock_directory.glob("*.gate"))):
            before_yield()
            synchronize(device)
            stack.close()
            acquire_busy_lock()

    with stack:
        acquire_busy_lock()
        yield yield_device


@contextmanager
def lock_device_exclusive(device: torch.device) -> Iterator[None]:
    """Hold an exclusive lock on `device`, ignoring lock holders that are suspended."""
    lock_directory = _get_lock_directory(device)
    with _acquire_gate(lock_directory, device):
        # Workers lock their busy file only under the gate, so an unlocked one can be deleted.
        for path in list(lock_directory.glob("*.busy")):
            try:
                with _wait_for_lock(path, device):
                    pass
                path.unlink(missing_ok=True)
            except LockTimeoutError as error:
                log.info("Timing proceeds, because %s is suspended.", error.holder)
        yield


def _acquire_gate(lock_directory: Path, device: torch.device) -> ExitStack:
    """Lock the first gate file that is not held by a suspended (and therefore idle) process."""
    stack = ExitStack()
    for index in count():
        with suppress(LockTimeoutError):
            stack.enter_context(_wait_for_lock(lock_directory / f"{index}.gate", device))
            break
    return stack


def _is_locked(lock_path: Path) -> bool:
    with suppress(Timeout), FileLock(lock_path, blocking=False):
        return False
    return True


def _wait_for_lock(lock_path: Path, device: torch.device) -> AbstractContextManager[None]:
    wait_message = f"Timing needs exclusive use of {device}. Waiting for another amcbench command."
    return locked(lock_path, wait_message, _WAIT_MESSAGE_SECONDS, _LOCK_TIMEOUT_SECONDS)


def _get_lock_directory(device: torch.device) -> Path:
    # A cluster's nodes share one cache, and CUDA_VISIBLE_DEVICES renumbers GPUs.
    name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else device.type
    lock_directory = cache_dir() / "devices" / hash_json([platform.node(), str(name)])[:16]
    lock_directory.mkdir(parents=True, exist_ok=True)
    return lock_directory
