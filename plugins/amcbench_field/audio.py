"""The speech, music, tones and data that analog transmitters carry, as analytic signals."""

import numpy as np
from numpy.random import RandomState
from scipy import fft

from amcbench_field.band import ComplexArray, RealArray, compute_lowpass_gain, make_phasor
from amcbench_field.sampling import (
    SAMPLE_INDICES,
    TRANSMISSION_LENGTH,
    apply_gaussian_filter,
    draw_bernoulli,
    draw_complex_normal,
    draw_gain,
    draw_log_uniform,
    draw_slow_process,
    draw_symbols,
    hold_levels,
)

SPEECH_BANDWIDTH_HZ = 3000
_POSITIVE_FREQUENCIES = (SAMPLE_INDICES / TRANSMISSION_LENGTH).astype(np.float32)


def generate_audio(rng: RandomState, max_frequency: float) -> RealArray:
    """Generate speech, music, tones or data, with a peak of 1, up to about `max_frequency`."""
    selector = rng.random_sample()
    if selector < 0.42:
        brightness = draw_gain(rng, -24, 0)
        audio = generate_speech(rng, max_frequency * min(brightness**-0.4, 2.5), brightness).real
        if draw_bernoulli(rng, 0.4):  # a speech limiter
            audio = np.tanh(audio / (audio.std() * rng.uniform(0.7, 2)))
    elif selector < 0.5:
        audio = generate_music(rng, max_frequency).real
    else:
        generate = _generate_tones if selector < 0.8 else _generate_audio_data
        audio = generate(rng, max_frequency).real
        if draw_bernoulli(rng, 0.3):
            audio = audio * _draw_gate(rng, draw_log_uniform(rng, 300, 3000))
    return audio / np.abs(audio).max()


def generate_speech(rng: RandomState, max_frequency: float, brightness: float) -> ComplexArray:
    """Generate syllables and pauses. `max_frequency`, at most 0.85, corresponds to 3 kHz.

    `brightness` is the amplitude of the upper formants relative to the first.
    """
    sample_rate = SPEECH_BANDWIDTH_HZ / max_frequency
    syllable_length = sample_rate * rng.uniform(0.1, 0.4)
    num_syllables = 1 + int(TRANSMISSION_LENGTH / syllable_length)
    pitch = draw_log_uniform(rng, 80, 280)
    glide = np.exp(draw_log_uniform(rng, 0.02, 0.15) * draw_slow_process(rng, 2 * num_syllables))
    # The sum of `num_harmonics` equal harmonics, in closed form (the Dirichlet kernel).
    cycles, num_harmonics = np.cumsum(pitch / sample_rate * glide), int(SPEECH_BANDWIDTH_HZ / pitch)
    pulses = (make_phasor(num_harmonics * cycles) - 1) / (1 + 1e-5 - make_phasor(-cycles))
    breath = draw_complex_normal(rng, TRANSMISSION_LENGTH) * np.float32(pulses.std())
    source = fft.fft(pulses + breath * np.float32(draw_log_uniform(rng, 0.03, 0.8)))
    frequencies = _POSITIVE_FREQUENCIES * np.float32(sample_rate)
    passband = compute_lowpass_gain(frequencies - 1550, 1250, 200)
    first, second = (
        fft.ifft(source * passband * _draw_formants(rng, frequencies, brightness)) for _ in range(2)
    )
    crossfade = np.clip(0.5 + draw_slow_process(rng, 2 * num_syllables), 0, 1)
    speech = first * crossfade + second * (1 - crossfade)
    if draw_bernoulli(rng, 0.3):  # fricatives
        hiss = fft.ifft(fft.fft(breath) * passband * (frequencies / SPEECH_BANDWIDTH_HZ))
        hiss *= brightness * speech.std() / hiss.std()
        speech = np.where(draw_slow_process(rng, 3 * num_syllables) > 0.8, hiss, speech)
    envelope = np.exp(rng.uniform(0.1, 0.8) * draw_slow_process(rng, 3 * num_syllables))
    if draw_bernoulli(rng, 0.6):
        gate = apply_gaussian_filter(_draw_gate(rng, syllable_length), 20 / sample_rate)
        envelope *= gate + draw_gain(rng, -50, -18)
    return speech * envelope


def _draw_formants(rng: RandomState, frequencies: RealArray, brightness: float) -> ComplexArray:
    """Draw a vowel's frequency response at `frequencies`, which are in Hz."""
    centres = rng.uniform([300, 900, 2000], [850, 2000, 2900]).astype(np.float32)[:, None]
    gains = rng.uniform(0.3, 1, 3) * [1, brightness, brightness]
    offsets = (frequencies - centres) / np.float32(rng.uniform(50, 150))
    resonances = 1 / (1 + 1j * offsets)
    if draw_bernoulli(rng, 0.3):  # steeper skirts, with or without their phase shift
        resonances *= resonances if draw_bernoulli(rng, 0.5) else resonances.conj()
    return (gains.astype(np.float32)[:, None] * resonances).sum(0)


def _draw_gate(rng: RandomState, mean_length: float) -> RealArray:
    """Draw a gate whose spans last about `mean_length`. It is 1 near the middle."""
    durations = mean_length * rng.uniform(
        0.4, 1.6, int(TRANSMISSION_LENGTH / mean_length / 0.4) + 3
    )
    gate = hold_levels(np.arange(len(durations)) % 2 * 1.0, durations)
    centre = TRANSMISSION_LENGTH // 2 + rng.randint(-400, 400)
    gate[centre - 150 : centre + 150] = 1
    return gate


def generate_music(rng: RandomState, max_frequency: float) -> ComplexArray:
    """Generate low-pass noise, at times with the lines of a few notes."""
    corner = max_frequency * draw_log_uniform(rng, 0.015, 2)
    num_bins = int(1.1 * max_frequency * TRANSMISSION_LENGTH) + 3
    spectrum = np.zeros(TRANSMISSION_LENGTH, np.complex64)
    spectrum[1:num_bins] = draw_complex_normal(rng, num_bins - 1) / (
        1 + _POSITIVE_FREQUENCIES[1:num_bins] / corner
    )
    if draw_bernoulli(rng, 0.4):
        spectrum[rng.randint(1, num_bins // 3 + 2, 5)] *= rng.uniform(2, 10)
    return fft.ifft(spectrum) * np.exp(0.3 * draw_slow_process(rng, 4))


def _generate_tones(rng: RandomState, max_frequency: float) -> ComplexArray:
    """Generate a test tone, or the two or three tones of a signalling code."""
    num_tones = rng.choice([1, 1, 1, 1, 2, 3])
    pitches = max_frequency * rng.uniform(0.4, 1, (num_tones, 1))
    return make_phasor(pitches * SAMPLE_INDICES + rng.random_sample((num_tones, 1))).sum(0)


def _generate_audio_data(rng: RandomState, max_frequency: float) -> ComplexArray:
    """Generate a subcarrier with frequency, phase or amplitude keying."""
    subcarrier, keying = 0.7 * max_frequency, rng.random_sample()
    period = (
        rng.uniform(1.2, 1.6) if draw_bernoulli(rng, 0.6) else rng.uniform(1.6, 8)
    ) / subcarrier
    bits = draw_symbols(rng, int(TRANSMISSION_LENGTH / period) + 3, 2)
    levels = hold_levels(2.0 * bits - 1, period)
    if keying < 0.7:
        return make_phasor(np.cumsum(subcarrier * (1 + rng.uniform(0.15, 0.33) * levels)))
    levels = apply_gaussian_filter(levels, 0.5 / period)
    return make_phasor(subcarrier * SAMPLE_INDICES) * (levels + rng.choice([0, 1.3]))
