"""Transmitters of ten modulations that `field` does not contain, as an open-set test set."""

from collections.abc import Callable

import numpy as np
from numpy.random import RandomState
from scipy import fft, signal

from amcbench_field.band import ComplexArray, RealArray, make_phasor

_LENGTH = 24_000
_TIME = np.arange(_LENGTH)


def _generate_binary_offset_carrier(rng: RandomState) -> ComplexArray:
    """Generate sine-phased BOC, with 2 or 6 subcarrier cycles per chip as in GPS M and Galileo."""
    cycles, cycles_per_chip = _TIME * rng.uniform(0.04, 0.1), rng.choice([2, 6])
    chips = rng.choice([-1.0, 1], _LENGTH)[(cycles / cycles_per_chip).astype(int)]
    lowpass = signal.firwin(101, 1.6 * cycles[1], fs=1)
    return signal.convolve(chips * np.where(cycles % 1 < 0.5, 1, -1), lowpass, "same") + 0j


def _generate_nonlinear_fm(rng: RandomState) -> ComplexArray:
    """Generate radar pulses whose frequency follows a tangent law."""
    pulse_length, max_angle = rng.randint(300, 2000), rng.uniform(1.1, 1.4)
    sweep = np.tan(np.linspace(-max_angle, max_angle, pulse_length)) / np.tan(max_angle)
    pulse = make_phasor(sweep.cumsum() * rng.choice([-1, 1]) * rng.uniform(0.05, 0.15))
    return np.resize(np.pad(pulse, (0, int(pulse_length * rng.uniform(0.2, 1.5)))), _LENGTH)


def _generate_analog_television(rng: RandomState) -> ComplexArray:
    """Generate PAL-B: negative vestigial-sideband video, a colour subcarrier and FM sound."""
    megahertz = rng.uniform(0.02, 0.045)  # in cycles per sample
    line_phase = (_TIME * megahertz / 64 + rng.random_sample()) % 1
    luma = rng.uniform(0.2, 0.65, 256).repeat(rng.randint(2, 20))[(line_phase * 256).astype(int)]
    colour = make_phasor(4.43 * megahertz * _TIME + 2 * luma).real * rng.uniform(0.03, 0.1)
    video = np.select([line_phase < 0.073, line_phase < 0.19], [1, 0.75], luma + colour)
    frequencies = fft.fftfreq(_LENGTH, megahertz)
    vision = fft.ifft(fft.fft(video) * np.interp(frequencies, [-1.25, -0.75, 5, 5.4], [0, 1, 1, 0]))
    audio = make_phasor(_TIME * megahertz * rng.uniform(0.001, 0.01)).real
    sound = make_phasor(megahertz * np.cumsum(5.5 + 0.05 * audio)) * rng.uniform(0.2, 0.32)
    return (vision + sound) * make_phasor(-2.25 * megahertz * _TIME)


def _generate_single_carrier_fdma(rng: RandomState) -> ComplexArray:
    """Generate LTE's uplink: DFT-spread QPSK or 16-QAM, with a Zadoff-Chu pilot in each slot."""
    num_subcarriers, prime = [(36, 31), (48, 47), (72, 71), (120, 113)][rng.randint(4)]
    side, indices = rng.choice([2, 4]), np.arange(num_subcarriers)
    points = (rng.randint(side, size=(200, 2 * num_subcarriers)) - (side - 1) / 2).view(complex)
    grid = fft.fft(points / points.std(), norm="ortho")
    grid[3::7] = make_phasor(rng.randint(1, prime) * indices * (indices + 1) / (2 * prime))
    fft_size = int(num_subcarriers / rng.uniform(0.06, 0.3))
    symbols = fft.ifft(grid, fft_size) * make_phasor(
        -(num_subcarriers - 1) / 2 / fft_size * _TIME[:fft_size]
    )
    return np.hstack([symbols[:, -(fft_size // 14) :], symbols]).ravel()[:_LENGTH]


def _generate_filter_bank_multicarrier(rng: RandomState) -> ComplexArray:
    """Generate FBMC/OQAM with the PHYDYAS prototype filter, whose overlap factor is 4."""
    num_subcarriers = rng.choice([8, 16, 32, 64])
    hop = int(num_subcarriers / rng.uniform(0.06, 0.3) / 2)
    prototype = signal.windows.general_cosine(8 * hop + 1, [1, 1.94392, 1.41421, 0.47029])
    indices = np.arange(_LENGTH // hop + 1)
    subcarriers = [
        signal.upfirdn(prototype, rng.choice([-1, 1], len(indices)) * 1j ** (indices + k), hop)
        for k in range(num_subcarriers)
    ]
    frequencies = (np.arange(num_subcarriers) - num_subcarriers // 2) / (2 * hop)
    carriers = np.exp(2j * np.pi * np.outer(frequencies, _TIME))
    return np.sum(np.array(subcarriers)[:, 4 * hop : 4 * hop + _LENGTH] * carriers, axis=0)


def _generate_loran(rng: RandomState) -> ComplexArray:
    """Generate Loran-C: groups of eight phase-coded pulses, from three stations."""
    interval = rng.randint(60, 180)  # samples per millisecond
    elapsed = np.arange(interval) / (0.065 * interval)
    codes = np.array([[1, 1, 1, 1, 1, -1, -1, 1], [1, -1, 1, -1, 1, 1, -1, -1]]).repeat(3, axis=0)
    gains = np.tile(rng.uniform(0.4, 1, 3) * make_phasor(rng.random_sample(3)), 2)
    groups = np.pad(codes * gains[:, None], ((0, 0), (0, rng.randint(4, 12))))
    return np.resize(np.kron(groups.ravel(), elapsed**2 * np.exp(-2 * elapsed)), _LENGTH)


def _generate_multi_index_cpm(rng: RandomState) -> ComplexArray:
    """Generate ARTM CPM: quaternary, 3RC pulses, and modulation indices of 4/16 and 5/16."""
    period = rng.randint(3, 12)
    symbols = rng.choice([-3, -1, 1, 3], _LENGTH) * np.resize([4 / 16, 5 / 16], _LENGTH)
    pulse = signal.windows.hann(3 * period, sym=False) / (3 * period)
    return make_phasor(signal.upfirdn(pulse, symbols, period)[:_LENGTH].cumsum())


def _generate_chaos_shift_keying(rng: RandomState) -> ComplexArray:
    """Generate DCSK: a reference from the Chebyshev map, then a copy multiplied by the bit."""
    spreading_factor, period = rng.choice([16, 32, 64]), rng.randint(4, 16)
    chips: list[RealArray] = [np.cos(np.pi * rng.random_sample(_LENGTH // spreading_factor))]
    while len(chips) < spreading_factor:
        chips.append(1 - 2 * chips[-1] ** 2)
    reference = np.transpose(chips)
    frames = np.hstack([reference, reference * rng.choice([-1, 1], (len(reference), 1))])
    return signal.resample_poly(frames.ravel(), period, 1)[:_LENGTH] + 0j


def _generate_constant_envelope_ofdm(rng: RandomState) -> ComplexArray:
    """Modulate a carrier's phase with real-valued OFDM, by 0.6 to 1.5 radians RMS."""
    num_subcarriers = rng.choice([16, 32, 64])
    fft_size = int(num_subcarriers / rng.uniform(0.03, 0.08))
    grid = make_phasor(rng.randint(4, size=(_LENGTH // fft_size + 1, num_subcarriers)) / 4 + 1 / 8)
    symbols = fft.irfft(np.pad(grid, ((0, 0), (1, 0))), fft_size)
    message = np.hstack([symbols[:, -(fft_size // 8) :], symbols]).ravel()[:_LENGTH]
    return np.exp(1j * rng.uniform(0.6, 1.5) * message / message.std())


def _generate_dual_tones(rng: RandomState) -> ComplexArray:
    """Generate DTMF on one sideband: each digit is one of four low and one of four high tones."""
    sample_rate = rng.uniform(3500, 12_000)
    digit_indices, digit_phase = np.divmod(_TIME / (sample_rate * rng.uniform(0.08, 0.2)), 1)
    low, high = (
        make_phasor(
            (rng.choice(tones, 100)[digit_indices.astype(int)] - 1165) * _TIME / sample_rate
        )
        for tones in ([697, 770, 852, 941], [1209, 1336, 1477, 1633])
    )
    return (low + rng.uniform(0.8, 1.4) * high) * (digit_phase < rng.uniform(0.5, 0.9))


KINDS: dict[str, tuple[Callable[[RandomState], ComplexArray], tuple[str, ...]]] = {
    "Binary offset carrier": (_generate_binary_offset_carrier, ("psk",)),
    "Nonlinear FM pulses": (_generate_nonlinear_fm, ("chirp", "fm")),
    "Analog television": (_generate_analog_television, ("am",)),
    "SC-FDMA": (_generate_single_carrier_fdma, ("ofdm", "psk", "qam")),
    "FBMC/OQAM": (_generate_filter_bank_multicarrier, ("ofdm",)),
    "Loran-C": (_generate_loran, ("ook", "psk")),
    "Multi-h CPM": (_generate_multi_index_cpm, ("fsk",)),
    "Differential chaos shift keying": (_generate_chaos_shift_keying, ()),
    "Constant-envelope OFDM": (_generate_constant_envelope_ofdm, ("ofdm", "fm")),
    "DTMF": (_generate_dual_tones, ("fsk",)),
}
"""By name: the transmitter, and the families of which the kind is a variant."""
