"""Signals of no single class, which train a model to reject unknown ones (outlier exposure)."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import RandomState
from scipy import fft

from amcbench_field import analog, digital, linear
from amcbench_field.audio import generate_audio
from amcbench_field.band import ComplexArray, make_phasor
from amcbench_field.sampling import (
    FREQUENCIES,
    SAMPLE_INDICES,
    TRANSMISSION_LENGTH,
    draw_bernoulli,
    draw_complex_normal,
    draw_gain,
    draw_log_uniform,
    hold_levels,
)

_CONSTANT_ENVELOPE_COMPONENTS = (
    digital.generate_fsk2,
    digital.generate_fsk4,
    digital.generate_gmsk,
    digital.generate_chirp,
    analog.generate_fm,
)
_COMPONENTS = (
    *_CONSTANT_ENVELOPE_COMPONENTS,
    linear.generate_bpsk,
    linear.generate_qpsk,
    linear.generate_qam,
)


def generate_outlier(rng: RandomState) -> ComplexArray:
    generators = _generate_mixture, _generate_product, _generate_periodic, _generate_swept
    return generators[rng.randint(len(generators))](rng)


def generate_hybrid(rng: RandomState) -> ComplexArray:
    """Modulate the frequency, and independently the amplitude or the phase."""
    waveform = _generate_component(rng, rng.choice([1, 2]), _CONSTANT_ENVELOPE_COMPONENTS)
    period, selector = draw_log_uniform(rng, 10, 60), rng.random_sample()
    if selector < 0.25:
        audio = generate_audio(rng, 1 / period)
        return waveform * np.maximum(1 + rng.uniform(0.3, 0.6) * audio / audio.std(), 0)
    order = rng.choice([2, 2, 4])
    levels = rng.randint(order, size=linear.NUM_SYMBOLS)
    if selector < 0.6:
        amplitudes = 1 - rng.uniform(0.5, 0.85) * levels / (order - 1)
        return waveform * hold_levels(amplitudes, period)
    return waveform * make_phasor(hold_levels(levels / order, period))


def generate_irregular(rng: RandomState) -> ComplexArray:
    """Generate symbols from a random constellation, or from a continuous distribution."""
    selector = rng.random_sample()
    if selector < 0.6:
        alphabet = draw_complex_normal(rng, rng.randint(3, 9))
        if selector < 0.15:
            alphabet = make_phasor((np.arange(len(alphabet)) + rng.random_sample()) / len(alphabet))
            alphabet = alphabet[: max(len(alphabet) - rng.randint(1, 3), 3)] + rng.uniform(0, 0.8)
        symbols = rng.choice(alphabet, linear.NUM_SYMBOLS)
        return linear.modulate_linear(rng, symbols, packet_probability=0)
    points = draw_complex_normal(rng, linear.NUM_SYMBOLS)
    if selector < 0.8:  # a real-valued signal with part of one sideband removed
        levels = rng.randint(order := rng.choice([4, 8]), size=len(points)) - (order - 1) / 2
        spectrum = fft.fft(
            linear.apply_raised_cosine(levels + rng.uniform(0, 0.3) * order, 8, 0.2, 1)
        )
        return fft.ifft(spectrum * np.clip(FREQUENCIES / rng.uniform(0.004, 0.03) + 0.5, 0, 1))
    period = rng.uniform(10, 24)
    return hold_levels(points.real, period) + 1j * hold_levels(points.imag, period)


def _generate_component(
    rng: RandomState, slowdown: int, generators: Sequence[Callable[[RandomState], ComplexArray]]
) -> ComplexArray:
    """Generate a known class with unit power, at 1/`slowdown` of its usual bandwidth."""
    waveform = generators[rng.randint(len(generators))](rng)
    half = TRANSMISSION_LENGTH // slowdown // 2
    span = waveform[TRANSMISSION_LENGTH // 2 - half :][: 2 * half]
    spectrum = np.zeros(TRANSMISSION_LENGTH, np.complex64)
    spectrum[np.r_[:half, -half:0]] = fft.fft(span)
    return fft.ifft(spectrum) * (TRANSMISSION_LENGTH / (np.linalg.norm(spectrum) + 1e-9))


def _generate_mixture(rng: RandomState) -> ComplexArray:
    """Generate two or three narrow signals of similar power, side by side."""
    frequencies = np.linspace(-0.045, 0.045, rng.randint(2, 4))
    components = [
        _generate_component(rng, rng.choice([4, 8]), _COMPONENTS)
        * make_phasor(frequency * SAMPLE_INDICES)
        * draw_gain(rng, -4, 0)
        for frequency in frequencies
    ]
    return np.sum(components, axis=0)


def _generate_product(rng: RandomState) -> ComplexArray:
    """Generate a narrow signal that is spread by a much wider one."""
    spreader = digital.generate_chirp if draw_bernoulli(rng, 0.5) else digital.generate_mfsk
    points = make_phasor(rng.randint(4, size=TRANSMISSION_LENGTH) / rng.choice([2, 4]))
    return spreader(rng) * linear.apply_raised_cosine(points, rng.uniform(16, 40), 0.5, 0.5)


def _generate_periodic(rng: RandomState) -> ComplexArray:
    """Repeat a short random code, which gives a comb of steady lines."""
    length = int(draw_log_uniform(rng, 5, 40))
    code = draw_complex_normal(rng, length)
    if draw_bernoulli(rng, 0.7):  # equal chips, or equal lines
        code = code / np.abs(code) if draw_bernoulli(rng, 0.5) else fft.ifft(code / np.abs(code))
    return linear.apply_raised_cosine(
        np.resize(code, TRANSMISSION_LENGTH), 8, rng.uniform(0.05, 1), 1
    )


def _generate_swept(rng: RandomState) -> ComplexArray:
    """Generate narrowband noise whose frequency jumps or sweeps."""
    noise = linear.apply_raised_cosine(
        draw_complex_normal(rng, 256), draw_log_uniform(rng, 20, 100), 0.5, 1
    )
    return noise * (digital.generate_mfsk if draw_bernoulli(rng, 0.5) else digital.generate_chirp)(
        rng
    )
