"""Learned complex filters, and the products of their outputs that a receiver would form.

Tensors are [batch, symbols, timings, channels]: a frame is divided into symbol periods, and a
timing is a sampling offset within a period. The true symbol timing is unknown.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from amcbench.nn import Complex

SAMPLES_PER_SYMBOL = 8
NUM_TIMINGS = 4
NUM_FILTERS = 6
NUM_TAPS = 32
_TAP_SCALE = 0.3  # taps are stored divided by this, which lowers their effective learning rate
_MIN_POWER = 2e-4


def _delay_signal(z: Complex, num_timings: int) -> Complex:
    return Complex(*(x.flatten(1, 2).roll(num_timings, 1).view_as(x) for x in z))


def mean_over_symbols(x: Tensor) -> Tensor:
    # Faster than `mean`, whose backward pass divides a tensor of the input's size.
    return x.sum(1, keepdim=True) / x.shape[1]


def compute_coherence(z: Complex, period: int = 1) -> Tensor:
    """Correlate each value with the mean of those a multiple of `period` symbols away."""
    folded = Complex(*(component.unflatten(1, (-1, period)) for component in z))
    return folded.dot(Complex(*map(mean_over_symbols, folded))).flatten(1, 2)


def compute_products(z: Complex) -> dict[str, Tensor]:
    """Return the features by name. All but `i` and `q` are invariant to the carrier phase."""
    power = z.dot(z) + _MIN_POWER
    inverse_magnitude = power.rsqrt()
    magnitude, phase = power * inverse_magnitude, z.mul(inverse_magnitude)
    # Multiplying the phase by M removes the modulation of M-PSK and leaves the carrier.
    phase2 = phase.square()
    phase4 = phase2.square()
    previous, doubled = _delay_signal(phase, 1), phase2.mul(magnitude)
    return {
        "i": z.real,
        "q": z.imag,
        "magnitude": magnitude,
        "log_power": power.log(),
        "phase_diff_cos": phase.dot(previous),
        "phase_diff_sin": phase.cross(previous),
        "phase_diff4": phase4.dot(_delay_signal(phase4, NUM_TIMINGS)),  # tolerates carrier offset
        "coherence1": compute_coherence(z),
        "coherence2": compute_coherence(doubled),
        # The square of MSK changes sign every symbol.
        "coherence2_alternate": compute_coherence(doubled, period=2),
        "coherence4": compute_coherence(phase4.mul(magnitude)),
        "coherence8": compute_coherence(phase4.square().mul(magnitude)),
    }


class FilterBank(nn.Module):
    """Complex FIR filters: initially low-passes near the matched filter, and a noise high-pass."""

    def __init__(self) -> None:
        super().__init__()
        time = torch.arange(NUM_TAPS) - (NUM_TAPS - 1) / 2
        bandwidths = torch.logspace(math.log10(1 / 14), math.log10(1 / 3.5), NUM_FILTERS - 1)
        taps = (
            torch.sinc(bandwidths[:, None] * time) * torch.cos(math.pi * time / (NUM_TAPS + 1)) ** 2
        )
        taps = taps / taps.sum(1, keepdim=True)
        taps = torch.cat([taps, taps[-1:] * (-1) ** torch.arange(NUM_TAPS)])
        self.taps = nn.Parameter(torch.stack([taps, torch.zeros_like(taps)]) / _TAP_SCALE)
        # Can cancel the offset that standardizing I and Q adds to every frame.
        self.bias = nn.Parameter(torch.zeros(2, NUM_FILTERS))

    def forward(self, frames: Tensor) -> Complex:
        extra_padding = -frames.shape[2] % (2 * SAMPLES_PER_SYMBOL)  # to an even symbol count
        padded = functional.pad(frames, (NUM_TAPS // 2, NUM_TAPS // 2 - 1 + extra_padding))
        windows = padded.unfold(2, NUM_TAPS, SAMPLES_PER_SYMBOL // NUM_TIMINGS).transpose(1, 2)
        windows = windows.flatten(2).unflatten(1, (-1, NUM_TIMINGS))  # I's taps, then Q's
        real, imag = _TAP_SCALE * self.taps
        # Eighth powers and the noise floor are lost in bfloat16.
        with torch.autocast(frames.device.type, enabled=False):
            return Complex(
                functional.linear(windows, torch.cat([real, -imag], 1), self.bias[0]),
                functional.linear(windows, torch.cat([imag, real], 1), self.bias[1]),
            )
