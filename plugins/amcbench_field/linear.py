"""Transmitters that shape a sequence of constellation points: PSK, QAM and PAM."""

import numpy as np
from numpy.random import RandomState
from scipy import fft

from amcbench_field.band import ComplexArray, RealArray, compute_lowpass_gain, make_phasor
from amcbench_field.sampling import (
    FREQUENCIES,
    TRANSMISSION_LENGTH,
    apply_gaussian_filter,
    draw_bernoulli,
    draw_gain,
    draw_log_uniform,
    draw_symbols,
    hold_levels,
)

NUM_SYMBOLS = 512
_SAMPLES_PER_SYMBOL = TRANSMISSION_LENGTH // NUM_SYMBOLS


def generate_bpsk(rng: RandomState) -> ComplexArray:
    points = 2.0 * draw_symbols(rng, NUM_SYMBOLS, 2) - 1
    if draw_bernoulli(rng, 0.08):  # direct-sequence spreading
        points = np.kron(points, rng.choice([-1, 1], rng.randint(11, 32)))[:NUM_SYMBOLS]
    if draw_bernoulli(rng, 0.1):  # a shift of under 180° leaves a carrier, as in space telemetry
        phases = hold_levels(points, 12) * rng.uniform(0.1, 0.2)
        return make_phasor(apply_gaussian_filter(phases, draw_log_uniform(rng, 0.1, 0.4)))
    waveform = modulate_linear(rng, points)
    leakage = draw_gain(rng, -30, -12) * draw_bernoulli(rng, 0.2)
    return waveform + leakage * waveform.std()


def generate_qpsk(rng: RandomState) -> ComplexArray:
    """Generate plain or π/4-shifted QPSK."""
    points = _draw_qpsk_symbols(rng)
    return modulate_linear(rng, np.cumprod(points) if draw_bernoulli(rng, 0.35) else points)


def generate_oqpsk(rng: RandomState) -> ComplexArray:
    return modulate_linear(rng, _draw_qpsk_symbols(rng), staggered=True)


def _draw_qpsk_symbols(rng: RandomState) -> ComplexArray:
    return make_phasor(draw_symbols(rng, NUM_SYMBOLS, 4) / 4 + 1 / 8)


def generate_psk8(rng: RandomState) -> ComplexArray:
    return modulate_linear(rng, make_phasor(draw_symbols(rng, NUM_SYMBOLS, 8) / 8))


def generate_qam(rng: RandomState) -> ComplexArray:
    points = draw_qam_symbols(rng, rng.choice([4, 4, 4, 8, 16]), NUM_SYMBOLS)
    if draw_bernoulli(rng, 0.2):
        points = _draw_apsk_symbols(rng)
    elif draw_bernoulli(rng, 0.25):  # data that is not whitened uses some points more than others
        points = rng.choice(points[: rng.randint(32, 100)], NUM_SYMBOLS)
    return modulate_linear(rng, points, packet_probability=0.55)


def _draw_apsk_symbols(rng: RandomState) -> ComplexArray:
    """Draw from rings of 4, 12 and possibly 16 points, with the radii of DVB-S2."""
    rings = [(4, 1), (12, rng.uniform(2.5, 3.2)), (16, rng.uniform(4.3, 5.3))][: rng.randint(2, 4)]
    points = [radius * make_phasor((np.arange(size) + 0.5) / size) for size, radius in rings]
    return rng.choice(np.concatenate(points), NUM_SYMBOLS)


def generate_pam(rng: RandomState) -> ComplexArray:
    order = rng.choice([3, 4, 4, 4, 8])
    return modulate_linear(rng, rng.randint(order, size=NUM_SYMBOLS) - (order - 1) / 2)


def draw_qam_symbols(rng: RandomState, side: int, num_symbols: int) -> ComplexArray:
    return (rng.randint(side, size=2 * num_symbols) - (side - 1) / 2).view(complex)


def modulate_linear(
    rng: RandomState,
    points: RealArray | ComplexArray,
    staggered: bool = False,
    packet_probability: float = 0.3,
) -> ComplexArray:
    is_square = draw_bernoulli(rng, 0.15)
    period = 12 if is_square else _SAMPLES_PER_SYMBOL
    if draw_bernoulli(rng, packet_probability):
        points = _split_into_packets(rng, points, TRANSMISSION_LENGTH // period // 2)
    if is_square:
        cutoff = draw_log_uniform(rng, 0.5, 2) / period
        i, q = (
            apply_gaussian_filter(hold_levels(component, period), cutoff)
            for component in (points.real, points.imag)
        )
        waveform = i + 1j * q
    else:
        waveform = apply_raised_cosine(
            points, period, draw_log_uniform(rng, 0.1, 1), 0.5 if draw_bernoulli(rng, 0.75) else 1
        )
    if staggered:
        waveform = waveform.real + 1j * np.roll(waveform.imag, period // 2)
    return apply_amplifier(rng, waveform)


def _split_into_packets(
    rng: RandomState, points: RealArray | ComplexArray, centre: int
) -> RealArray | ComplexArray:
    """Insert pauses and preambles on the outermost points. Index `centre` holds payload."""
    payload_length = int(draw_log_uniform(rng, 70, 400))
    preamble_length = int(draw_log_uniform(rng, 8, min(payload_length / 2, 64)))
    pause_length = int(draw_log_uniform(rng, 4, 300)) * draw_bernoulli(rng, 0.85)
    outermost = points[np.abs(points) > 0.999 * np.abs(points).max()]
    signs = (-1) ** np.arange(preamble_length)
    preambles = (
        outermost[0] * signs,
        outermost[0] * signs,
        outermost[0] * np.abs(signs),
        outermost[0] * rng.choice([-1, 1], preamble_length),
        rng.choice(outermost, preamble_length),
    )
    header = np.r_[np.zeros(pause_length), preambles[rng.randint(len(preambles))]]
    offset = len(header) + rng.randint(payload_length) - centre
    indices = (np.arange(len(points)) + offset) % (len(header) + payload_length)
    return np.where(indices < len(header), header[np.minimum(indices, len(header) - 1)], points)


def apply_raised_cosine(
    points: RealArray | ComplexArray, period: float, rolloff: float, exponent: float
) -> ComplexArray:
    """Shape `points` with raised-cosine pulses, or root-raised-cosine if `exponent` is 0.5."""
    num_symbols = round(TRANSMISSION_LENGTH / period)
    repeated = fft.fft(points[:num_symbols].astype(np.complex64))[
        np.rint(FREQUENCIES * TRANSMISSION_LENGTH).astype(int) % num_symbols
    ]
    return fft.ifft(
        repeated
        * compute_lowpass_gain(
            FREQUENCIES * TRANSMISSION_LENGTH / num_symbols, (1 - rolloff) / 2, rolloff
        )
        ** np.float32(exponent)
    )


def apply_amplifier(rng: RandomState, waveform: ComplexArray) -> ComplexArray:
    """Apply amplifier compression (Rapp model) with probability 0.25."""
    if draw_bernoulli(rng, 0.75):
        return waveform
    power = np.abs(waveform) ** 2
    return waveform / (1 + (power / (power.mean() * rng.uniform(1.5, 5))) ** 2) ** 0.25
