"""Measures the SNR gain of `svd_entropy`, and its speed against a NumPy reference implementation.

Run `python -m benchmarks.denoiser`. Times are CPU time on one thread.
"""

import os

# The numerical libraries read this when they load.
os.environ["OMP_NUM_THREADS"] = "1"

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from amcbench_tcgdnn.denoiser import SvdEntropy

Array = NDArray[Any]
ArrayFunction = Callable[[Array], Array]
SNRS = (-10, -4, 0, 4, 10, 14, 18)
SAMPLES_PER_SYMBOL = 8
ROLL_OFF = 0.35


def average_antidiagonals_looped(matrix: Array) -> Array:
    num_rows, num_columns = matrix.shape
    return np.array([matrix[::-1].diagonal(k).mean() for k in range(1 - num_rows, num_columns)])


def average_antidiagonals_vectorized(matrix: Array) -> Array:
    antidiagonal = np.add.outer(*map(np.arange, matrix.shape)).ravel()
    return np.bincount(antidiagonal, matrix.ravel()) / np.bincount(antidiagonal)


def denoise_reference(
    frames: Array,
    window: int = 32,
    threshold: float = 0.9,
    average: ArrayFunction = average_antidiagonals_looped,
) -> Array:
    """Denoise each signal with a float64 SVD. The tests also use this as their reference."""
    signals = frames.reshape(-1, frames.shape[-1]).astype(np.float64)
    denoised = np.empty_like(signals)
    index = np.arange(signals.shape[1] - window + 1)[:, None] + np.arange(window)
    for signal, output in zip(signals, denoised, strict=True):
        hankel = signal[index]
        mean = hankel.mean(axis=1, keepdims=True)
        scale = np.maximum(np.ptp(hankel, axis=1, keepdims=True) / 2, 1e-12)
        u, sigma, vt = np.linalg.svd((hankel - mean) / scale, full_matrices=False)
        energy_fractions = sigma[sigma > 0] ** 2 / np.sum(sigma**2)
        entropy = -energy_fractions * np.log(energy_fractions)
        above_threshold = np.flatnonzero(np.cumsum(entropy) > threshold * entropy.sum())
        rank = above_threshold[0] + 1 if len(above_threshold) else len(sigma)
        reconstruction = (u[:, :rank] * sigma[:rank]) @ vt[:rank] * scale + mean
        output[:] = average(reconstruction)
    return denoised.reshape(frames.shape)


def denoise_frames(frames: Array, window: int = 32) -> Array:
    return SvdEntropy(window, 0.9)(torch.from_numpy(frames).float()).numpy()


def generate_clean_frames(rng: np.random.RandomState, frames_per_class: int) -> Array:
    """Generate unit-power QPSK and QAM16 frames of 128 samples, with root-raised-cosine pulses."""
    num_symbols = 64
    frequency = np.abs(np.fft.fftfreq(num_symbols * SAMPLES_PER_SYMBOL)) * SAMPLES_PER_SYMBOL
    pulse = np.cos(np.pi / 2 * np.clip((frequency - (1 - ROLL_OFF) / 2) / ROLL_OFF, 0, 1))
    impulses = np.zeros((2 * frames_per_class, 2, len(pulse)))
    impulses[:frames_per_class, :, ::SAMPLES_PER_SYMBOL] = rng.choice(
        [-1, 1], (frames_per_class, 2, num_symbols)
    )
    impulses[frames_per_class:, :, ::SAMPLES_PER_SYMBOL] = rng.choice(
        [-3, -1, 1, 3], (frames_per_class, 2, num_symbols)
    )
    frames = np.fft.ifft(np.fft.fft(impulses) * pulse).real[:, :, :128]
    return frames / np.sqrt(2 * np.mean(frames**2, axis=(1, 2), keepdims=True))


def apply_low_pass(frames: Array) -> Array:
    """Remove frequencies above 0.11 cycles per sample, just outside the signals' band."""
    passband = np.fft.rfftfreq(256) <= 0.11
    return np.fft.irfft(np.fft.rfft(frames, 256) * passband)[:, :, :128]


def compute_snr_db(clean: Array, frames: Array) -> float:
    return float(10 * np.log10(np.sum(clean**2) / np.sum((frames - clean) ** 2)))


def measure_ms_per_frame(method: ArrayFunction, batches: list[Array]) -> float:
    start = time.process_time()
    for batch in batches:
        method(batch)
    return 1000 * (time.process_time() - start) / sum(map(len, batches))


def print_gains(clean: Array, noisy: list[Array]) -> None:
    print("| SNR gain (dB) at an input SNR of |", *(f"{snr} |" for snr in SNRS), "no noise* |")
    print("|---" * (len(SNRS) + 2) + "|")
    methods: dict[str, ArrayFunction] = {
        f"window {n}": partial(denoise_frames, window=n) for n in (16, 32, 64)
    }
    methods["fixed low-pass filter"] = apply_low_pass
    for name, method in methods.items():
        gains = [
            compute_snr_db(clean, method(frames)) - compute_snr_db(clean, frames)
            for frames in noisy
        ]
        cells = [f"{value:.1f} |" for value in (*gains, compute_snr_db(clean, method(clean)))]
        print(f"| {name} |", *cells)
    print("\n\\* The output's SNR.\n")


def print_speeds(frames: Array) -> None:
    cases: dict[str, tuple[ArrayFunction, list[Array]]] = {
        "plain NumPy": (denoise_reference, [frames]),
        "NumPy, vectorised averaging": (
            partial(denoise_reference, average=average_antidiagonals_vectorized),
            [frames],
        ),
        "svd_entropy, all frames at once": (denoise_frames, [frames]),
        "svd_entropy, one frame at a time": (denoise_frames, np.split(frames, len(frames))),
    }
    # Cases are interleaved, so that background load affects all equally. Round 0 is a warm-up.
    rounds = [[measure_ms_per_frame(*case) for case in cases.values()] for _ in range(6)][1:]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print("| method | ms a frame | speed |\n|---|---|---|")
    for name, median in zip(cases, medians, strict=True):
        print(f"| {name} | {median:.3f} | {medians[0] / median:.1f}× |")
    errors = np.abs(denoise_frames(frames) - denoise_reference(frames)).max(axis=(1, 2))
    num_matching = np.sum(errors < 1e-3 * np.abs(frames).max(axis=(1, 2)))
    print(f"\n{num_matching} of {len(frames)} frames agree within 0.1% of their peak.")


def main() -> None:
    rng = np.random.RandomState(0)
    clean = generate_clean_frames(rng, frames_per_class=100)
    noisy = [clean + rng.normal(0, np.sqrt(10 ** (-snr / 10) / 2), clean.shape) for snr in SNRS]
    print_gains(clean, noisy)
    print_speeds(np.concatenate(noisy).astype(np.float32))


if __name__ == "__main__":
    main()
