"""The `field` dataset: a grid of classes and SNRs, with one seed per cell."""

import math
from itertools import product

import numpy as np
from numpy.random import RandomState

from amcbench import Frames, InputError
from amcbench_field import analog, digital, linear, ofdm, outliers
from amcbench_field.band import FRAME_LENGTH
from amcbench_field.receiver import Transmitter, digitize, simulate_reception

TRANSMITTERS = {
    "OOK": Transmitter(digital.generate_ook),
    "ASK": Transmitter(digital.generate_ask),
    "2FSK": Transmitter(digital.generate_fsk2),
    "4FSK": Transmitter(digital.generate_fsk4),
    "MFSK": Transmitter(digital.generate_mfsk),
    "GMSK": Transmitter(digital.generate_gmsk),
    "BPSK": Transmitter(linear.generate_bpsk),
    "QPSK": Transmitter(linear.generate_qpsk),
    "OQPSK": Transmitter(linear.generate_oqpsk),
    "8PSK": Transmitter(linear.generate_psk8),
    "QAM": Transmitter(linear.generate_qam),
    "PAM": Transmitter(linear.generate_pam),
    "AM": Transmitter(analog.generate_am, allow_gaps=False),
    "SSB": Transmitter(analog.generate_ssb),
    "FM": Transmitter(analog.generate_fm, max_truncation=2.4),
    "OFDM": Transmitter(ofdm.generate_ofdm),
    "chirp": Transmitter(digital.generate_chirp, width=0.9 * digital.CHIRP_BANDWIDTH),
    "carrier": Transmitter(analog.generate_carrier, allow_gaps=False),
    "noise": Transmitter(analog.generate_noise, width=0.125, min_filtered_snr=-math.inf),
    "other": Transmitter(outliers.generate_outlier),
    "hybrid": Transmitter(outliers.generate_hybrid),
    "irregular": Transmitter(outliers.generate_irregular),
}
SNRS = tuple(range(-4, 32, 2))
SEED = 433


def generate_field(frames_per_cell: int = 300, seed: int = SEED) -> Frames:
    """Generate frames ordered by class, then SNR, each from an independent transmission."""
    if frames_per_cell < 1 or not 0 <= seed < 2**32:
        raise InputError(
            f"frames_per_cell must be at least 1 and seed from 0 to {2**32 - 1}, "
            f"not {frames_per_cell} and {seed}."
        )
    names, snrs = zip(*product(TRANSMITTERS, SNRS), strict=True)
    iq = np.empty((len(names), frames_per_cell, 2, FRAME_LENGTH), np.float32)
    for cell_index, (name, snr) in enumerate(zip(names, snrs, strict=True)):
        # NumPy freezes RandomState's streams; Generator's may change between versions.
        rng = RandomState([seed, cell_index])
        for row in iq[cell_index]:
            waveform, noise, burst = simulate_reception(rng, TRANSMITTERS[name], snr)
            frame = digitize(rng, waveform + noise, burst)
            row[0], row[1] = frame.real, frame.imag
    return Frames(
        iq.reshape(-1, 2, FRAME_LENGTH),
        np.repeat(names, frames_per_cell),
        np.repeat(snrs, frames_per_cell),
    )
