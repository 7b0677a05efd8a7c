"""Analog transmitters, and noise without a transmitter."""

import numpy as np
from numpy.random import RandomState

from amcbench_field.audio import generate_audio, generate_music, generate_speech
from amcbench_field.band import ComplexArray, RealArray, make_phasor
from amcbench_field.sampling import (
    SAMPLE_INDICES,
    TRANSMISSION_LENGTH,
    apply_gaussian_filter,
    draw_bernoulli,
    draw_complex_normal,
    draw_gain,
    draw_log_uniform,
    draw_slow_process,
    hold_levels,
)


def generate_am(rng: RandomState) -> ComplexArray:
    if draw_bernoulli(rng, 0.1):  # a suppressed carrier; a tone or data would be BPSK
        is_speech = draw_bernoulli(rng, 0.5)
        return (
            generate_speech(rng, 0.1, 0.5) if is_speech else generate_music(rng, 0.07)
        ).real + 0j
    return (1 + rng.uniform(0.2, 1) * generate_audio(rng, 0.08)).astype(np.complex64)


def generate_ssb(rng: RandomState) -> ComplexArray:
    """Modulate speech only: a tone would be a carrier, and data would belong to a digital class."""
    brightness = draw_gain(rng, -30, 3)
    # Without its upper formants, speech is about a quarter as wide.
    max_frequency = float(np.interp(brightness, [0.1, 0.5], [0.8, 0.22]))
    voice = generate_speech(rng, max_frequency, brightness)
    return voice if draw_bernoulli(rng, 0.5) else voice.conj()


def generate_fm(rng: RandomState) -> ComplexArray:
    selector = rng.random_sample()
    if selector < 0.1:
        message, deviation = _generate_video(rng), rng.uniform(0.02, 0.05)
    elif selector < 0.32:
        message, deviation = _generate_stereo_multiplex(rng), 0.04
    elif selector < 0.36:  # sub-audible signalling, without speech
        period = draw_log_uniform(rng, 40, 150)
        levels = rng.choice([-1.0, 1], int(TRANSMISSION_LENGTH / period) + 3)
        message = apply_gaussian_filter(hold_levels(levels, period), rng.uniform(0.3, 0.5) / period)
        deviation = 0.045
    else:
        modulation_index = draw_log_uniform(rng, 0.08, 4)  # RMS deviation / audio bandwidth
        max_frequency = 0.055 / (modulation_index + 0.6)
        message, deviation = generate_audio(rng, max_frequency), modulation_index * max_frequency
        if draw_bernoulli(rng, 0.3):  # a squelch tone
            tone = make_phasor(SAMPLE_INDICES * max_frequency * rng.uniform(0.03, 0.15)).real
            message = message + tone * message.std() * rng.uniform(0.1, 0.7)
    return make_phasor(np.cumsum(message - message.mean()) * (deviation / message.std()))


def _generate_stereo_multiplex(rng: RandomState) -> RealArray:
    """Generate broadcast audio up to 15 kHz, a 19 kHz pilot, and the difference at 38 kHz."""
    deviation_khz = draw_log_uniform(rng, 8, 50)
    pilot_frequency = 19 * 0.04 / deviation_khz
    total, difference = (generate_music(rng, pilot_frequency * 15 / 19).real for _ in range(2))
    bass = rng.uniform(0.5, 2.5) * draw_slow_process(rng, rng.randint(3, 20))
    pilot = make_phasor(SAMPLE_INDICES * pilot_frequency)
    return (
        total / total.std()
        + 6.75 / deviation_khz * pilot.real
        + draw_gain(rng, -30, -4) * difference / difference.std() * (pilot * pilot).real
        + bass * draw_bernoulli(rng, 0.5)
    )


def generate_carrier(rng: RandomState) -> ComplexArray:
    """Generate a carrier with mains hum. The receiver adds drift and phase noise."""
    hum = make_phasor(SAMPLE_INDICES * draw_log_uniform(rng, 0.001, 0.05)).real
    return make_phasor(hum * rng.uniform(0, 0.01)) * (1 + hum * rng.uniform(0, 0.03))


def generate_noise(rng: RandomState) -> ComplexArray:
    """Generate white noise whose level varies, as under gain control or in a static crash."""
    num_knots = int(draw_log_uniform(rng, 2, 60))
    gain = np.exp(draw_log_uniform(rng, 0.02, 1) * draw_slow_process(rng, num_knots))
    if draw_bernoulli(rng, 0.3):  # impulses with an exponential decay
        period = draw_log_uniform(rng, 300, 4000)
        elapsed = (SAMPLE_INDICES + rng.uniform(0, period)) % period
        gain *= 1 + draw_gain(rng, 3, 25) * np.exp(-elapsed / draw_log_uniform(rng, 2, 300))
    return draw_complex_normal(rng, TRANSMISSION_LENGTH) * gain


def _generate_video(rng: RandomState) -> RealArray:
    """Generate correlated scan lines with sync pulses and a colour subcarrier."""
    line_period = draw_log_uniform(rng, 500, 5000)
    line_phase = (SAMPLE_INDICES / line_period + rng.random_sample()) % 1
    scene = draw_slow_process(rng, rng.randint(3, 60), 256)[(line_phase * 256).astype(int)]
    picture = np.clip(0.45 + 0.25 * scene + 0.05 * draw_slow_process(rng, 300), 0.05, 1)
    colour = make_phasor(SAMPLE_INDICES * rng.uniform(0.03, 0.08)).real * rng.uniform(0, 0.25)
    blanking = np.where(line_phase < 0.075, -0.4, colour * (np.abs(line_phase - 0.105) < 0.02))
    return apply_gaussian_filter(
        np.where(line_phase < 0.17, blanking, picture + colour * scene.clip(-1, 1)), 0.08
    )
