"""Selects a device, describes it, and configures it for deterministic results."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from amcbench.plugin.recipe import Precision
from amcbench.records.record import Hardware
from amcbench.utils.errors import InputError
from amcbench.utils.logging import log

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_BUILDS = "see pytorch.org/get-started/locally"
# torch 2.14 is the last release with a CUDA 12.6 build.
_INSTALL_CUDA_12 = (
    'pip install --force-reinstall "torch<2.15" --index-url https://download.pytorch.org/whl/cu126'
)


def select_device(name: str = "auto") -> torch.device:
    """Return a device on which a kernel has run. `auto` is the first such GPU, or the CPU."""
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    other_names = ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if name == "auto":
        if usable := next(
            (gpu_name for gpu_name in gpu_names if not _get_device_error(gpu_name)), None
        ):
            return torch.device(usable)
        if gpu_names or shutil.which("nvidia-smi"):
            log.warning(
                "Using the CPU, because the GPU cannot be used: %s", _get_device_error("cuda:0")
            )
        elif "mps" in other_names:
            log.info("Using the CPU. To try the Apple GPU, add --device mps.")
        return torch.device("cpu")
    selected = "cuda:0" if name == "cuda" else name
    if selected not in gpu_names + other_names:
        reason = f" {_get_device_error(selected)}" if selected == "cuda:0" else ""
        choices = ", ".join(gpu_names + other_names)
        raise InputError(f"The device '{name}' is not available. Choose from: {choices}.{reason}")
    if selected != "cpu" and (error := _get_device_error(selected)):
        raise InputError(f"The device '{name}' cannot be used: {error}")
    return torch.device(selected)


def _get_device_error(device: str) -> str | None:
    """Return why no kernel runs on `device`, with a hint. torch also counts unusable GPUs."""
    if device != "mps" and not torch.backends.cuda.is_built():
        return f"This build of torch has no CUDA. Install one that has ({_BUILDS})."
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        cause = re.split(r"\n|\. ", str(error).strip())[0].rstrip(".")
        return f"{cause}. {_get_hint(device, cause)}".strip()
    return None


def _get_hint(device: str, cause: str) -> str:
    if "driver" in cause and re.search("too old|insufficient", cause):
        return f"Update the driver, or run: {_INSTALL_CUDA_12}"
    if "kernel image" in cause:
        # CUDA 13 builds begin at Turing, and CUDA 12.6 builds end at Hopper.
        gpu_name = torch.cuda.get_device_name(device)
        if torch.cuda.get_device_capability(device) < (7, 5):
            return f"For the {gpu_name}, run: {_INSTALL_CUDA_12}"
        return f"For the {gpu_name}, install torch's CUDA 13 build ({_BUILDS})."
    return "Check nvidia-smi and CUDA_VISIBLE_DEVICES." * (device != "mps")


def get_default_precision(device: torch.device, preferred: Precision) -> Precision:
    """Return `preferred` if `device` multiplies it natively. Emulation is slower than float32."""
    if device.type == "cuda":
        is_native = not is_before_ampere(device) and not torch.version.hip
    else:
        is_native = (
            (device.type, preferred) == ("cpu", "bfloat16")
            and torch.cpu._is_avx512_bf16_supported()
            and torch.backends.mkldnn.is_available()
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    return preferred if is_native else "float32"


def get_supported_precision(device: torch.device, precision: Precision) -> Precision:
    """Return `precision`, or float32 with a warning if `device` cannot compute in it."""
    if precision != "float32" and (
        is_before_ampere(device) or (precision == "tf32" and device.type != "cuda")
    ):
        log.warning("This model trains in float32: the device %s has no %s.", device, precision)
        return "float32"
    return precision


def is_before_ampere(device: torch.device) -> bool:
    """Check for an NVIDIA GPU that has neither TF32 nor bfloat16."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) < (8, 0)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def get_hardware(device: torch.device) -> Hardware:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else _get_cpu_name()
    return Hardware(device.type, name, torch.get_num_threads())


def get_library_versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("amcbench", "torch", "numpy")}
    return {**packages, "python": platform.python_version()}


@contextmanager
def configure_device(device: torch.device, threads: int | None) -> Iterator[None]:
    """Select deterministic kernels and IEEE float32. On exit, restore the caller's settings."""
    # A model that prints must not write into the results.
    with redirect_stdout(sys.stderr), ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads or torch.get_num_threads())
        backends: Any = torch.backends
        onednn = backends.mkldnn
        for operation in backends.cuda.matmul, onednn.matmul, onednn.conv, onednn.rnn:
            _set_precision(cleanup, operation, "ieee")
        # torch refuses to read its legacy setting while that disagrees with the ones above.
        cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            cleanup.enter_context(torch.cuda.device(device))
            cleanup.enter_context(_set_cudnn_precision("ieee"))
            _set_attributes(
                cleanup, backends.cudnn, enabled=True, benchmark=False, deterministic=True
            )
            cleanup.callback(backends.cuda.enable_cudnn_sdp, backends.cuda.cudnn_sdp_enabled())
            backends.cuda.enable_cudnn_sdp(False)  # its gradients are never repeatable
            cleanup.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True, warn_only=True)
            # That mode would also fill every new tensor, at a kernel launch each.
            _set_attributes(cleanup, torch.utils.deterministic, fill_uninitialized_memory=False)
        yield


@contextmanager
def use_fastest_kernels() -> Iterator[None]:
    """Let cuDNN choose by timing. Its deterministic choice can be slower than a CPU's kernel."""
    with ExitStack() as cleanup:
        _set_attributes(cleanup, torch.backends.cudnn, benchmark=True, deterministic=False)
        if torch.is_deterministic_algorithms_warn_only_enabled():
            cleanup.callback(torch.use_deterministic_algorithms, True, warn_only=True)
            torch.use_deterministic_algorithms(False)
        yield


@contextmanager
def allow_tf32(device: torch.device, precision: Precision) -> Iterator[None]:
    """On a GPU, multiply float32 tensors in TF32 unless `precision` is float32."""
    with ExitStack() as cleanup:
        if device.type == "cuda" and precision != "float32":
            cleanup.enter_context(_set_cudnn_precision("tf32"))
            _set_attributes(cleanup, torch.backends.cuda.matmul, allow_tf32=True)
        yield


@contextmanager
def _set_cudnn_precision(precision: str) -> Iterator[None]:
    """Set how cuDNN multiplies float32 numbers: `ieee` or `tf32`."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as cleanup:
        for operation in cudnn.conv, cudnn.rnn:
            _set_precision(cleanup, operation, precision)
        # A model's own `cudnn.flags()` reads the legacy flag, and fails unless that agrees.
        try:
            legacy_flag = cudnn.allow_tf32
        except RuntimeError:
            legacy_flag = precision != "tf32"
        cleanup.callback(setattr, cudnn, "allow_tf32", legacy_flag)
        cudnn.allow_tf32 = precision == "tf32"
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = precision
        yield


def _set_attributes(cleanup: ExitStack, settings: object, **values: object) -> None:
    for name, value in values.items():
        cleanup.callback(setattr, settings, name, getattr(settings, name))
        setattr(settings, name, value)


def _set_precision(cleanup: ExitStack, operation: Any, precision: str) -> None:
    def restore_precision(before: str) -> None:
        operation.fp32_precision = "none"  # so that an inherited value stays inherited
        if operation.fp32_precision != before:
            operation.fp32_precision = before

    cleanup.callback(restore_precision, operation.fp32_precision)
    operation.fp32_precision = precision


def _get_cpu_name() -> str:
    # platform.processor() gives only the architecture on Linux and macOS.
    cpuinfo_path, name = Path("/proc/cpuinfo"), None
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        name = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    elif cpuinfo_path.exists():
        name = parse_cpu_name(cpuinfo_path.read_text())
    return name or platform.processor() or platform.machine()


def parse_cpu_name(cpuinfo: str) -> str | None:
    fields = dict(re.findall(r"^(\w[\w ]*?)\s*: (.*\S)", cpuinfo, re.MULTILINE))
    name = fields.get("model name")
    # Virtual machines give one name, with no part number, to generations of very different speed.
    if name and not re.search(r"\d{3}", name) and {"cpu family", "model"} <= fields.keys():
        return f"{name} family {fields['cpu family']} model {fields['model']}"
    if not name and {"CPU implementer", "CPU part"} <= fields.keys():
        return f"Arm implementer {fields['CPU implementer']} part {fields['CPU part']}"
    return name


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks, for the rest of the process.

    By default it unmaps them, so every step pays a page error for each 4 kB of activations.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
