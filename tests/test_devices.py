import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from threading import Event, Thread
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import Timeout
from torch import nn

from amcbench import InputError, device_lock, devices
from amcbench.data.loader import BatchLoader
from amcbench.devices import (
    configure_device,
    get_hardware,
    parse_cpu_name,
    select_device,
    use_fastest_kernels,
)
from amcbench.inference import timing
from amcbench.runs.slurm import _propagate_requeue_exit
from amcbench.utils import files
from amcbench.utils.files import lock_without_waiting, locked

CPU = torch.device("cpu")
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def make_cpuinfo(name, family, model):
    core = f"cpu family\t: {family}\nmodel\t\t: {model}\nmodel name\t: {name}  \nstepping\t: 1\n"
    return "\n".join(f"processor\t: {index}\n{core}" for index in range(2))


def test_fastest_kernels_restore_deterministic_settings(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    cudnn = torch.backends.cudnn
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with use_fastest_kernels():
            inside = cudnn.benchmark, cudnn.deterministic, torch.get_deterministic_debug_mode()
        after = cudnn.benchmark, cudnn.deterministic, torch.get_deterministic_debug_mode()
    finally:
        torch.use_deterministic_algorithms(False)
    assert (inside, after) == ((True, False, 0), (False, True, 1))


def test_parse_cpu_name_distinguishes_generations_with_one_model_name():
    assert parse_cpu_name(make_cpuinfo("AMD EPYC", 25, 1)) == "AMD EPYC family 25 model 1"
    assert parse_cpu_name(make_cpuinfo("AMD EPYC", 26, 2)) == "AMD EPYC family 26 model 2"
    xeon = "Intel(R) Xeon(R) CPU @ 2.20GHz"
    assert parse_cpu_name(make_cpuinfo(xeon, 6, 79)) != parse_cpu_name(make_cpuinfo(xeon, 6, 85))


@pytest.mark.parametrize(
    "name", ["AMD EPYC 7763 64-Core Processor", "Intel(R) Core(TM) i7-9700K CPU @ 3.60GHz"]
)
def test_parse_cpu_name_keeps_a_name_with_a_part_number(name):
    assert parse_cpu_name(make_cpuinfo(name, 25, 1)) == name


def test_parse_cpu_name_handles_arm_without_family_or_name():
    assert parse_cpu_name("model name\t: ARMv7 Processor rev 4\n") == "ARMv7 Processor rev 4"
    assert parse_cpu_name("processor\t: 0\nCPU part\t: 0xd0c\n") is None
    graviton = parse_cpu_name("CPU implementer\t: 0x41\nCPU part\t: 0xd0c\n")
    assert graviton == "Arm implementer 0x41 part 0xd0c"


def test_get_hardware_names_the_apple_chip(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("subprocess.run", lambda *_, **__: SimpleNamespace(stdout="Apple M2 Pro\n"))
    assert get_hardware(torch.device("mps")).label == "GPU: Apple M2 Pro"


@pytest.fixture
def log_lines(monkeypatch):
    lines, log = [], logging.Logger("test")
    log.handle = lambda record: lines.append(record.getMessage())
    for module in devices, files, device_lock:
        monkeypatch.setattr(module, "log", log)
    return lines


@pytest.fixture
def mock_gpus(monkeypatch):
    """Return a function that mocks a GPU per error. A kernel raises its GPU's error, if any."""

    def install_gpus(*errors, capability=(6, 1)):
        def ones(size, device):
            if error := errors[int(device[-1])]:
                raise RuntimeError(error)
            return torch.zeros(size)

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "gpu")

    return install_gpus


NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nSearch for it."
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update it."


@pytest.mark.parametrize(
    ("error", "capability", "hint"),
    [
        (NO_KERNEL, (7, 0), '"torch<2.15" --index-url https://download.pytorch.org/whl/cu126'),
        (NO_KERNEL, (12, 0), "install torch's CUDA 13 build"),
        (OLD_DRIVER, (8, 0), "12020). Update the driver"),
    ],
)
def test_select_device_skips_a_gpu_that_cannot_run_a_kernel(
    mock_gpus, log_lines, error, capability, hint
):
    mock_gpus(error, capability=capability)
    assert select_device() == CPU
    with pytest.raises(InputError) as exception_info:
        select_device("cuda")
    assert hint in log_lines[0]
    assert hint in str(exception_info.value)
    mock_gpus(error, None)
    assert select_device() == torch.device("cuda:1")


def test_select_device_reports_a_gpu_if_torch_lacks_cuda(mock_gpus, log_lines, monkeypatch):
    mock_gpus()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert select_device() == CPU
    assert "build of torch has no CUDA" in log_lines[0]


def test_select_device_uses_mps_only_on_request(mock_gpus, monkeypatch):
    mock_gpus()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_get_device_error", lambda _: None)
    assert (select_device(), select_device("mps").type) == (CPU, "mps")


def get_precisions():
    cudnn, onednn = torch.backends.cudnn, torch.backends.mkldnn
    operations = (
        torch.backends.cuda.matmul,
        cudnn.conv,
        cudnn.rnn,
        onednn.matmul,
        onednn.conv,
        onednn.rnn,
    )
    return [operation.fp32_precision for operation in operations]


@pytest.mark.parametrize(
    ("settings", "name", "value"),
    [
        (torch.backends, "fp32_precision", "tf32"),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        (torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
        (torch.backends.cudnn, "allow_tf32", False),
        (torch.backends.cuda.matmul, "allow_tf32", True),
    ],
)
def test_configure_device_overrides_and_restores_precision_settings(
    settings, name, value, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(os, "environ", {})
    original = getattr(settings, name)
    setattr(settings, name, value)
    torch.set_deterministic_debug_mode("warn")
    try:
        before = get_precisions()
        with configure_device(torch.device("cuda:0"), None):
            assert get_precisions() == ["ieee"] * 6
            assert not torch.backends.cuda.matmul.allow_tf32
            assert not torch.backends.cudnn.allow_tf32
        assert (get_precisions(), getattr(settings, name)) == (before, value)
        assert torch.get_deterministic_debug_mode() == 1
    finally:
        torch.set_deterministic_debug_mode("default")
        setattr(settings, name, original)
        torch.backends.cudnn.allow_tf32 = True


def test_time_predictions_omits_latency_if_a_single_frame_fails():
    layer, num_frames = nn.Linear(8, 3), timing.EVALUATION_BATCH_SIZE + 1
    loader = BatchLoader(
        np.ones((num_frames, 2, 8), np.float32), np.arange(num_frames), np.zeros(num_frames), CPU
    )
    result = timing.time_predictions(torch.squeeze, lambda x: layer(x[:, 0, :]), loader, "0")
    assert (result.latency_ms, result.frames, len(result.trials_ms)) == (None, num_frames, 5)


HOLDER_SCRIPT = """
import sys
from pathlib import Path
from amcbench.utils import files
files._HEARTBEAT_SECONDS = 0.02
with files.locked(Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def start_suspended_holder():
    children = []

    def start_holder(path):
        command = [sys.executable, "-c", HOLDER_SCRIPT, path]
        children.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        children[-1].stdout.readline()
        children[-1].send_signal(signal.SIGSTOP)
        return children[-1].pid

    yield start_holder
    for child in children:
        child.kill()
        child.communicate()


@requires_posix
def test_locked_times_out_and_names_a_suspended_holder(start_suspended_holder, log_lines, tmp_path):
    pid, lock = start_suspended_holder(tmp_path / "a.lock"), tmp_path / "a.lock"
    with pytest.raises(InputError, match=f"process {pid} on "), locked(lock, "Waiting.", 0, 0.2):
        pass
    assert f"process {pid} on " in log_lines[0]


def test_locked_waits_beyond_the_timeout_for_a_running_holder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_HEARTBEAT_SECONDS", 0.02)
    lock, acquired_event, order = tmp_path / "a.lock", Event(), []

    def hold_lock():
        with locked(lock):
            acquired_event.set()
            time.sleep(1)
            order.append("first")

    Thread(target=hold_lock).start()
    acquired_event.wait()
    with locked(lock, timeout_seconds=0.5):
        assert order == ["first"]


@requires_posix
def test_device_locks_ignore_suspended_holders(start_suspended_holder, log_lines, monkeypatch):
    monkeypatch.setattr(device_lock, "_LOCK_TIMEOUT_SECONDS", 0.2)
    start_suspended_holder(device_lock._get_lock_directory(CPU) / "0.gate")
    trainer = start_suspended_holder(device_lock._get_lock_directory(CPU) / "a.busy")
    with device_lock.lock_device_exclusive(CPU):
        assert f"process {trainer} on " in log_lines[0]
    with device_lock.lock_device_shared(CPU) as yield_device:
        yield_device()


def test_lock_without_waiting_excludes_and_is_excluded_by_locked(tmp_path):
    path = tmp_path / "locks" / "a.lock"
    raises_timeout = pytest.raises(InputError, match=f"process {os.getpid()} on ")
    with lock_without_waiting(path), raises_timeout, locked(path, timeout_seconds=0):
        pass
    with locked(path), pytest.raises(Timeout), lock_without_waiting(path):
        pass


def test_shared_device_lock_calls_before_yield_only_if_timing_waits():
    order = []

    def time_model():
        with device_lock.lock_device_exclusive(CPU):
            order.append("timing")

    with device_lock.lock_device_shared(CPU, lambda: order.append("callback")) as yield_device:
        yield_device()
        assert order == []
        (thread := Thread(target=time_model)).start()
        while not order and thread.is_alive():
            yield_device()
    thread.join()
    assert order == ["callback", "timing"]


@requires_posix
def test_slurm_requeue_exit_is_not_captured_as_a_model_failure():
    before = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(-1))
    try:
        capture_errors = suppress(Exception, SystemExit)  # as `execute_job` does
        with pytest.raises(SystemExit, match="-1"), _propagate_requeue_exit(), capture_errors:
            signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, before)
