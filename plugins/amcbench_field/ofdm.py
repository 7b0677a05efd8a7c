"""OFDM transmitters."""

import numpy as np
from numpy.random import RandomState
from scipy import fft

from amcbench_field.band import ComplexArray, RealArray
from amcbench_field.linear import apply_amplifier, draw_qam_symbols
from amcbench_field.sampling import (
    TRANSMISSION_LENGTH,
    draw_bernoulli,
    draw_gain,
    draw_log_uniform,
)

_WLAN_SHORT_SIGNS = "+-+--+--++++"
_WLAN_LONG_SIGNS = "++--++-+-++++++--++-+-+++++--++-+-+-----++--+-+-++++"
"""The training symbols of IEEE 802.11a, whose envelopes vary far less than those of data."""


def generate_ofdm(rng: RandomState) -> ComplexArray:
    waveform = (
        _generate_packet_ofdm(rng) if draw_bernoulli(rng, 0.5) else _generate_scheduled_ofdm(rng)
    )
    return apply_amplifier(
        rng, waveform[rng.randint(len(waveform) - TRANSMISSION_LENGTH + 1) :][:TRANSMISSION_LENGTH]
    )


def _generate_packet_ofdm(rng: RandomState) -> ComplexArray:
    """Generate WLAN-like OFDM: few subcarriers, in short packets with training symbols."""
    num_subcarriers = rng.choice([24, 52, 52, 52, 114])
    fft_size, packets, length = 8 * num_subcarriers // 32 * 32, [], 0
    short_symbol, long_symbol = _build_training_symbols(num_subcarriers)
    while length < 1.5 * TRANSMISSION_LENGTH:
        resource_grid = _draw_resource_grid(rng, int(draw_log_uniform(rng, 2, 30)), num_subcarriers)
        resource_grid /= resource_grid.std()
        resource_grid[0] = np.sign(resource_grid[0].real)  # the header is BPSK
        if len(resource_grid) > 5 and draw_bernoulli(rng, 0.4):  # a second preamble, as in 802.11n
            resource_grid[3:5] = short_symbol, long_symbol
        short_field, long_field = (
            np.resize(
                _modulate_ofdm(symbol[None], fft_size, fft_size // 2)[:fft_size], fft_size * 5 // 2
            )
            for symbol in (short_symbol, long_symbol)
        )
        payload = _modulate_ofdm(resource_grid, fft_size, fft_size // rng.choice([4, 4, 8]))
        packet = np.concatenate([short_field, long_field, payload])
        pause = np.zeros(int(draw_log_uniform(rng, 50, 1500)), np.complex64)
        packets += [packet * (draw_gain(rng, -12, 0) / packet.std()), pause]
        length += len(packet) + len(pause)
    return np.concatenate(packets)


def _build_training_symbols(num_subcarriers: int) -> tuple[RealArray, RealArray]:
    """Return the short symbol, which uses every fourth subcarrier, and the long one."""
    short_signs, long_signs = (
        np.where(np.array(list(signs)) == "+", 1.0, -1.0)
        for signs in (_WLAN_SHORT_SIGNS, _WLAN_LONG_SIGNS)
    )
    is_used = np.r_[-num_subcarriers // 2 : 0, 1 : num_subcarriers // 2 + 1] % 4 == 0
    short_symbol = np.zeros(num_subcarriers)
    short_symbol[is_used] = 2 * np.resize(short_signs, is_used.sum())
    return short_symbol, np.resize(long_signs, num_subcarriers)


def _generate_scheduled_ofdm(rng: RandomState) -> ComplexArray:
    """Generate broadcast or cellular OFDM: many subcarriers, some of which may be unallocated."""
    fft_size = 256 * int(draw_log_uniform(rng, 2, 40))
    num_subcarriers, prefix_length = fft_size // 8, fft_size // rng.choice([4, 8, 14, 32])
    resource_grid = _draw_resource_grid(
        rng, TRANSMISSION_LENGTH // (fft_size + prefix_length) + 2, num_subcarriers
    )
    if draw_bernoulli(rng, 0.6):  # resource blocks have per-user power, and pilots fill the rest
        num_blocks = rng.randint(3, 16)
        gains = 10 ** rng.uniform(-0.5, 0, num_blocks) * (rng.random_sample(num_blocks) < 0.6)
        gains[rng.randint(num_blocks)] = 1
        pilots = (np.arange(num_subcarriers) % rng.choice([3, 6]) == 0) * draw_gain(rng, -12, 0)
        with_pilots = rng.random_sample((len(resource_grid), 1)) < 0.5
        resource_grid *= np.maximum(
            gains[np.arange(num_subcarriers) * num_blocks // num_subcarriers], pilots * with_pilots
        )
    return _modulate_ofdm(resource_grid, fft_size, prefix_length)


def _draw_resource_grid(rng: RandomState, num_symbols: int, num_subcarriers: int) -> ComplexArray:
    resource_grid = draw_qam_symbols(
        rng, rng.choice([2, 2, 4, 8]), num_symbols * num_subcarriers
    ).reshape(num_symbols, num_subcarriers)
    return np.sign(resource_grid.real) + 0j if draw_bernoulli(rng, 0.2) else resource_grid


def _modulate_ofdm(
    resource_grid: RealArray | ComplexArray, fft_size: int, prefix_length: int
) -> ComplexArray:
    grid, half = np.zeros((len(resource_grid), fft_size), np.complex64), resource_grid.shape[1] // 2
    grid[:, np.r_[-half:0, 1 : half + 1]] = resource_grid
    ofdm_symbols = fft.ifft(grid)
    return np.concatenate([ofdm_symbols[:, -prefix_length:], ofdm_symbols], axis=1).ravel()
