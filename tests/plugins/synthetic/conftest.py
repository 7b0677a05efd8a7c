import numpy as np
import pytest
from scipy.signal import periodogram

from amcbench_synthetic import generate_clean10a, generate_synth10a


class FrameAnalyzer:
    """Measures a set of frames from its samples alone."""

    def __init__(self, iq, labels, snr):
        self.signal = 128 * (iq[:, 0].astype(float) + 1j * iq[:, 1].astype(float))
        self.labels, self.snr = labels, snr

    def select_frames(self, class_name, min_snr, max_snr=18):
        return self.signal[
            (self.labels == class_name) & (self.snr >= min_snr) & (self.snr <= max_snr)
        ]

    def compute_spectra(self, class_name, min_snr, max_snr=18):
        """Return frequencies in cycles per sample, and each frame's periodogram."""
        frames = self.select_frames(class_name, min_snr, max_snr)
        return periodogram(frames, window="blackman", detrend=False, return_onesided=False)

    def estimate_snr(self, class_name, snr_label):
        """Return the SNR in dB, taking the band edges as noise. Not valid for wideband FM."""
        frequencies, spectra = self.compute_spectra(class_name, snr_label, snr_label)
        noise = spectra[:, np.abs(frequencies) > 0.3].mean(axis=1)
        return 10 * np.log10(np.median(spectra.mean(axis=1) / noise) - 1)


def create_analyzer(generate):
    frames = generate(200)
    return FrameAnalyzer(frames.iq, frames.labels, frames.snr)


@pytest.fixture(scope="session")
def synth():
    return create_analyzer(generate_synth10a)


@pytest.fixture(scope="session")
def clean():
    return create_analyzer(generate_clean10a)


@pytest.fixture(scope="session")
def gnuradio(reference_data):
    with np.load(reference_data / "gnuradio10a.npz") as arrays:
        return FrameAnalyzer(**arrays)
