"""Speech-like audio for the analog classes, from formant synthesis."""

import numpy as np
from numpy.random import RandomState

from amcbench_synthetic.cells import Real, Signal
from amcbench_synthetic.channel import sample_complex_normal

# Each row: a formant's frequency and bandwidth in Hz, and its gain.
FORMANTS = np.array([[500, 400, 1.0], [1500, 400, 0.3], [2700, 500, 0.1]])

# The clip is 0.45 s of speech played at double speed, which fills one analog transmission.
# Formants, pitch and loudness are fitted to the spectrum and level of frames from GNU Radio.
CLIP_SECONDS = 0.227
CLIP_FORMANTS = np.array([[1200, 100, 1.0], [5400, 100, 0.12], [14000, 2700, 0.007]])
CLIP_PITCH = (460, 370)
CLIP_SILENT_FRACTION = 0.6
CLIP_LOUDNESS = (0.13, 1, 0.33, 0.04, 0.17, 0.23, 0.09)
CLIP_PEAK = 0.03
AUDIO_BANDWIDTH = 18_000


def _compute_formant_response(frequencies: Real, formants: Real) -> Signal:
    """Return the response, of shape [..., frequencies], of `formants` of shape [..., n, 3]."""
    center, bandwidth, gain = np.moveaxis(formants, -1, 0)[..., None]
    damping = 1j * frequencies * bandwidth
    return (gain * damping / (center**2 - frequencies**2 + damping)).sum(axis=-2)


def synthesize_quiet_clip(sample_rate: float) -> Real:
    """Return the clip that all analog frames of synth10a use: silence, then two quiet syllables."""
    num_samples = round(CLIP_SECONDS * sample_rate)
    num_silent_samples = round(CLIP_SILENT_FRACTION * num_samples)
    progress = np.linspace(0, 1, num_samples - num_silent_samples)
    pitch_phase = 2 * np.pi * np.linspace(*CLIP_PITCH, len(progress)).cumsum() / sample_rate
    harmonics = np.arange(1, AUDIO_BANDWIDTH // max(CLIP_PITCH) + 1)
    weights = _compute_formant_response(harmonics * np.mean(CLIP_PITCH), CLIP_FORMANTS)
    voice = np.polynomial.polynomial.polyval(np.exp(1j * pitch_phase), [0, *weights]).real
    voice *= np.interp(progress, np.linspace(0, 1, len(CLIP_LOUDNESS)), CLIP_LOUDNESS)
    return np.pad(CLIP_PEAK * voice / np.abs(voice).max(), (num_silent_samples, 0))


def sample_voice_rows(rng: RandomState, num_frames: int, length: int, sample_rate: float) -> Signal:
    """Sample independent rows of voice-band audio as analytic signals, with the audio as `real`."""
    frequencies = np.arange(300.0, 4001, 100)
    formants = FORMANTS * rng.uniform(0.6, 1.4, (num_frames, *FORMANTS.shape))
    spectra = _compute_formant_response(frequencies, formants) * sample_complex_normal(
        rng, num_frames, len(frequencies)
    )
    return spectra @ np.exp(2j * np.pi * np.outer(frequencies, np.arange(length)) / sample_rate)
