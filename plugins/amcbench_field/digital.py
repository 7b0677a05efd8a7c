"""Transmitters that key a carrier's amplitude or frequency: OOK, ASK, FSK and chirps."""

import numpy as np
import scipy  # loads scipy.signal, which is slow to import, on first use
from numpy.random import RandomState

from amcbench_field.band import ComplexArray, RealArray, make_phasor
from amcbench_field.linear import apply_raised_cosine
from amcbench_field.sampling import (
    SAMPLE_INDICES,
    TRANSMISSION_LENGTH,
    apply_gaussian_filter,
    draw_bernoulli,
    draw_gain,
    draw_log_uniform,
    draw_symbols,
    hold_levels,
)

CHIRP_BANDWIDTH = 0.15
_NUM_CHIPS = 1024


def generate_ook(rng: RandomState) -> ComplexArray:
    chip_length = rng.uniform(5, 9)
    pulse_lengths, gap_lengths = _draw_pulse_lengths(rng)
    if draw_bernoulli(rng, 0.6):  # packets, with a pause or a long sync pulse between them
        packet_bits = rng.randint(12, 80)
        first_gap = rng.randint(packet_bits)
        gap_lengths[first_gap::packet_bits] += draw_log_uniform(rng, 4, 100)
        pulse_lengths[first_gap + 1 :: packet_bits] += rng.uniform(0, 12) * draw_bernoulli(rng, 0.3)
    bias = rng.uniform(-0.25, 0.25)
    durations = chip_length * np.stack([pulse_lengths + bias, gap_lengths - bias], axis=1).ravel()
    levels = np.tile([1.0, 0.0], len(pulse_lengths))
    if draw_bernoulli(rng, 0.15):  # time-multiplexed transmitters
        levels *= np.exp(0.5 * rng.standard_normal(len(levels))).repeat(100)[: len(levels)]
    keyed = hold_levels(levels, durations)
    envelope = apply_gaussian_filter(keyed, draw_log_uniform(rng, 0.4, 4) / chip_length)
    # A cheap oscillator settles in amplitude and frequency after each edge.
    pole = np.exp(-1 / (chip_length * draw_log_uniform(rng, 0.1, 3)))
    settling = scipy.signal.lfilter([pole, -pole], [1, -pole], keyed)
    if draw_bernoulli(rng, 0.5):
        envelope = envelope * (1 + rng.uniform(-0.6, 0.8) * settling)
    cycles = np.zeros(TRANSMISSION_LENGTH)
    if draw_bernoulli(rng, 0.5):
        frequency_pull = rng.choice([-1, 1]) * draw_log_uniform(rng, 0.05, 2) / chip_length
        cycles += frequency_pull * np.cumsum(settling * keyed)
    if draw_bernoulli(rng, 0.5):  # the oscillator restarts at a random phase for each pulse
        pauses = np.cumsum(durations)[1::2] - durations[1::2] / 2 - durations[0]
        cycles += rng.random_sample(len(pauses) + 1)[np.searchsorted(pauses, SAMPLE_INDICES)]
    elif draw_bernoulli(rng, 0.5):  # carrier leakage
        envelope = envelope + draw_gain(rng, -26, -11)
    return envelope * make_phasor(cycles)


def generate_ask(rng: RandomState) -> ComplexArray:
    """Generate two levels at a depth below 80%, as in RFID, or four or eight levels."""
    period, selector = rng.uniform(8, 12), rng.random_sample()
    depth = rng.uniform(0.15, 0.8)
    if selector < 0.3:  # line codes, in which the pulses may be the dips
        durations = period * np.stack(_draw_pulse_lengths(rng), axis=1).ravel()
        dips = hold_levels(np.resize(rng.permutation([0.0, 1]), len(durations)), durations)
    else:
        order = 2 if selector < 0.6 else rng.choice([4, 4, 8])
        depth = depth if order == 2 else rng.uniform(0.6, 1)
        levels = draw_symbols(rng, _NUM_CHIPS, order) / (order - 1)
        if draw_bernoulli(rng, 0.3):
            return apply_raised_cosine(1 - depth * levels, 8, rng.uniform(0.2, 1), 0.5)
        dips = hold_levels(levels, period)
    dips = apply_gaussian_filter(dips, draw_log_uniform(rng, 0.5, 4) / period)
    return (1 - depth * dips).astype(np.complex64)


def _draw_pulse_lengths(rng: RandomState) -> tuple[RealArray, RealArray]:
    """Draw the lengths of pulses and of the gaps after them, in chips."""
    bits, coding = draw_symbols(rng, _NUM_CHIPS, 2), rng.randint(5)
    if coding == 4:  # Morse
        return np.where(bits, 3.0, 1), rng.choice([1.0, 3, 7], _NUM_CHIPS, p=[0.7, 0.22, 0.08])
    if coding == 0:  # pulse width, with a fixed period or a fixed gap
        long_pulse = rng.uniform(1.8, 4)
        pulse_lengths = np.where(bits, long_pulse, 1.0)
        return pulse_lengths, 1 + long_pulse - pulse_lengths if draw_bernoulli(
            rng, 0.7
        ) else np.full(_NUM_CHIPS, rng.uniform(1, 3))
    if coding == 1:  # pulse position
        short_gap = draw_log_uniform(rng, 1, 8)
        return np.ones(_NUM_CHIPS), np.where(bits, short_gap * rng.uniform(1.5, 4), short_gap)
    chips = np.stack([bits, 1 - bits], axis=1).ravel() if coding == 2 else bits  # Manchester, NRZ
    runs = np.diff(np.flatnonzero(np.diff(chips, prepend=2, append=2))).clip(max=16).astype(float)
    runs = np.resize(runs, 2 * _NUM_CHIPS)
    return runs[::2].copy(), runs[1::2].copy()


def generate_fsk2(rng: RandomState) -> ComplexArray:
    modulation_index = (
        draw_log_uniform(rng, 0.65, 3) if draw_bernoulli(rng, 0.6) else draw_log_uniform(rng, 3, 30)
    )
    min_smoothing = 0.4 if modulation_index < 3 else 0.7
    smoothing = min_smoothing * rng.uniform(1, 2.5) if draw_bernoulli(rng, 0.5) else 4
    return _modulate_fsk(rng, 2, modulation_index, smoothing)


def generate_fsk4(rng: RandomState) -> ComplexArray:
    modulation_index = (
        rng.uniform(0.22, 0.36) if draw_bernoulli(rng, 0.6) else draw_log_uniform(rng, 0.36, 6)
    )
    return _modulate_fsk(
        rng, 4, modulation_index, rng.uniform(0.4, 1) if draw_bernoulli(rng, 0.7) else 4
    )


def generate_mfsk(rng: RandomState) -> ComplexArray:
    """Generate 8 to 32 orthogonal tones, as on short wave."""
    smoothing = rng.uniform(1.5, 4)
    return _modulate_fsk(rng, rng.choice([8, 8, 16, 32]), rng.choice([1, 1, 2]), smoothing)


def generate_gmsk(rng: RandomState) -> ComplexArray:
    smoothing = rng.uniform(0.25, 0.6) if draw_bernoulli(rng, 0.65) else 4
    return _modulate_fsk(
        rng, 2, 0.5 if draw_bernoulli(rng, 0.7) else rng.uniform(0.3, 0.55), smoothing
    )


def _modulate_fsk(
    rng: RandomState, order: int, modulation_index: float, smoothing: float
) -> ComplexArray:
    """Modulate FSK. `modulation_index` and the cutoff `smoothing` are in symbol rates."""
    period = 7 * (0.4 + modulation_index * (order - 1))
    num_symbols = int(TRANSMISSION_LENGTH / period) + 3
    data = draw_symbols(rng, num_symbols, order)
    # A preamble long enough to wake a receiver. With smooth pulses it would be FM of a tone.
    if order == 2 and smoothing > 0.8 and draw_bernoulli(rng, 0.15):
        data = np.arange(num_symbols) % 2
    elif num_symbols < 60:  # a short sequence could otherwise be constant
        data[num_symbols // 2 : num_symbols // 2 + 2] = 0, order - 1
    levels = data - (order - 1) / 2
    if order == 2 and num_symbols > 60 and draw_bernoulli(rng, 0.15):  # an idle carrier comes first
        levels[: rng.randint(num_symbols // 4, num_symbols // 2)] = rng.choice([-0.5, 0, 0.5])
    if (
        order == 4 and modulation_index < 0.36 and draw_bernoulli(rng, 0.7)
    ):  # as in land mobile radio
        deviation = apply_raised_cosine(
            levels.astype(np.complex64), period, 0.2, rng.choice([0.5, 1])
        ).real
        deviation *= np.sqrt(np.mean(levels**2) / np.mean(deviation**2))
    else:
        deviation = apply_gaussian_filter(hold_levels(levels, period), smoothing / period)
    cycles = np.cumsum(deviation, dtype=float) * (modulation_index / period)
    if (
        smoothing > 1 and modulation_index > 2 and draw_bernoulli(rng, 0.25)
    ):  # an oscillator for each tone
        cycles = np.rint(deviation + (order - 1) / 2) * (
            SAMPLE_INDICES * modulation_index / period + rng.random_sample()
        )
        cycles -= SAMPLE_INDICES * modulation_index / period * (order - 1) / 2
    return make_phasor(cycles)


def generate_chirp(rng: RandomState) -> ComplexArray:
    """Generate chirps with data in their cyclic shift, as in LoRa, or without data, as in radar."""
    period = draw_log_uniform(rng, 200, 6000 if draw_bernoulli(rng, 0.6) else 30_000)
    sweeps = SAMPLE_INDICES / period + rng.random_sample()
    if draw_bernoulli(rng, 0.5):
        sweeps += rng.random_sample(int(sweeps[-1]) + 1)[sweeps.astype(int)]
        shift = sweeps % 1
    else:
        shift = sweeps % 1 if draw_bernoulli(rng, 0.7) else np.abs(2 * (sweeps % 1) - 1)
    return make_phasor(np.cumsum(shift - 0.5) * rng.choice([-1, 1]) * CHIRP_BANDWIDTH)
