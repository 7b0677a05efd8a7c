"""Times both generators and, given frames from elsewhere, compares synth10a with them per class.

python -m benchmarks.generator [REFERENCE.npz]

The file holds `iq` [n, 2, 128], `labels` and `snr`, with the classes and labels of synth10a.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.signal import periodogram
from scipy.stats import ks_2samp

from amcbench import Frames
from amcbench_synthetic import CLASSES, generate_clean10a, generate_synth10a

# From this label up, the frames show the transmitter and the channel rather than the noise.
MIN_SNR_LABEL = 6
# The exponent that removes the modulation from a frame's mean, leaving the carrier phase.
SYMMETRY_ORDERS = {"BPSK": 2, "PAM4": 2, "QPSK": 4, "QAM16": 4, "QAM64": 4, "8PSK": 8}
DISTRIBUTIONS = ("amplitude", "frequency", "phase", "timing")


def compute_class_statistics(frames: Frames, class_name: str) -> dict[str, NDArray[np.float64]]:
    assert frames.snr is not None
    mask = (frames.labels == class_name) & (frames.snr >= MIN_SNR_LABEL)
    iq, labels = frames.iq[:][mask].astype(float), frames.snr[mask]
    signal = iq[:, 0] + 1j * iq[:, 1]
    frequencies, spectra = periodogram(
        signal, window="blackman", detrend=False, return_onesided=False
    )
    snr = spectra.mean(axis=1) / spectra[:, np.abs(frequencies) > 0.3].mean(axis=1) - 1
    # Above these labels CPFSK's side lobes would be measured as noise at the band's edges.
    low_snr_mask = labels <= MIN_SNR_LABEL + 2
    lag_products = signal[:, 1:] * signal[:, :-1].conj()
    symbol_clock = np.exp(2j * np.pi * np.arange(lag_products.shape[1]) / 8)
    return {
        "offset": np.median(10 * np.log10(np.abs(snr[low_snr_mask])) - 2 * labels[low_snr_mask]),
        "spectrum": 10 * np.log10(spectra).mean(axis=0),
        "amplitude": np.abs(signal).ravel(),
        "frequency": np.angle(lag_products).ravel(),
        "phase": np.angle((signal ** SYMMETRY_ORDERS.get(class_name, 1)).mean(axis=1)),
        "timing": np.angle(np.abs(np.diff(signal)) ** 2 @ symbol_clock),
    }


def print_comparison(generated: Frames, reference: Frames) -> None:
    print("\n| class | SNR offset, dB | in the reference | spectrum, dB RMS |", end=" ")
    print(" | ".join(DISTRIBUTIONS), "|\n|---|" + "--:|" * 7)
    for name in CLASSES:
        actual, expected = (
            compute_class_statistics(generated, name),
            compute_class_statistics(reference, name),
        )
        offsets = [
            "–" if name == "AM-SSB" else f"{statistics['offset']:.1f}"
            for statistics in (actual, expected)
        ]
        spectrum = np.sqrt(np.mean((actual["spectrum"] - expected["spectrum"]) ** 2))
        distances = [
            f"{ks_2samp(actual[key], expected[key]).statistic:.3f}" for key in DISTRIBUTIONS
        ]
        print("|", " | ".join([name, *offsets, f"{spectrum:.2f}", *distances]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", nargs="?", type=Path)
    reference = parser.parse_args().reference
    for name, generate in ("clean10a", generate_clean10a), ("synth10a", generate_synth10a):
        start_time = time.process_time()
        frames = generate()
        print(
            f"{name}: {len(frames.labels):,} frames in {time.process_time() - start_time:.1f} CPU s"
        )
    if reference:
        with np.load(reference) as arrays:
            print_comparison(frames, Frames(arrays["iq"], arrays["labels"], arrays["snr"]))


if __name__ == "__main__":
    main()
