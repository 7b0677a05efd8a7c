"""scout: two small convolutional networks, one over time and one over spectra.

No input depends on the carrier's phase, and a carrier offset only shifts the spectra.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from amcbench.nn import Complex, check_shape
from amcbench_field.band import OCCUPIED_FRACTION

_EPSILON = 1e-4
_LENGTH_MULTIPLE = 128
NUM_TRACES, NUM_SPECTRA = 10, 14


class Features(nn.Module):
    """Maps frames [batch, 2, L] to traces [batch, 10, L/2] and spectra [batch, 14, L/4]."""

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        # Fourth powers and noise floors are lost in bfloat16.
        with torch.autocast(frames.device.type, enabled=False):
            frames = functional.pad(frames.float(), (0, -frames.shape[2] % _LENGTH_MULTIPLE))
            frames = frames * frames.square().mean((1, 2), keepdim=True).mul(2).add(1e-20).rsqrt()
            wideband = Complex(frames[:, 0], frames[:, 1])
            spectrum = _apply_fft(wideband)
            bins = torch.arange(length := frames.shape[2], device=frames.device)
            widths = torch.minimum(bins, length - bins) / (length * OCCUPIED_FRACTION)
            narrowband = _apply_fft(spectrum.mul((2.5 - widths / 0.4).clamp(0, 1)), torch.fft.ifft)
            return _compute_traces(wideband, narrowband), _compute_spectra(spectrum, narrowband)


def _compute_traces(wideband: Complex, narrowband: Complex) -> Tensor:
    """Compute the envelope and phase differences, with and without the out-of-band noise."""
    power, magnitude, phase = _to_polar(Complex(*(component[:, ::2] for component in narrowband)))
    _, envelope, wide_phase = _to_polar(wideband)
    frequency = _compute_phase_difference(wide_phase, 1).imag
    narrowband_traces = [
        magnitude,
        (power + 0.01).log() / 2,
        *_compute_phase_difference(phase, 1),
        *_compute_phase_difference(phase, 2),
    ]
    wideband_traces = [trace[:, start::2] for trace in (envelope, frequency) for start in (0, 1)]
    return torch.stack(narrowband_traces + wideband_traces, 1)


def _compute_spectra(spectrum: Complex, narrowband: Complex) -> Tensor:
    """Compute spectra with lines for M-PSK (the Mth power) and the symbol rate (the envelope)."""
    power, magnitude, phase = _to_polar(narrowband)
    doubled, zero = phase.square(), torch.zeros_like(power)
    quadrupled, density = doubled.square(), spectrum.dot(spectrum)
    series = [
        doubled.mul(magnitude),
        quadrupled.mul(power.clamp(max=3)),
        quadrupled.square().mul(magnitude),
        Complex(_remove_mean(magnitude), zero),
        Complex(*map(_remove_mean, _compute_phase_difference(phase, 1))),
        Complex((density + _EPSILON).sqrt(), zero),  # gives the autocorrelation
    ]
    powers = torch.stack([density, *(z.dot(z) for z in map(_apply_fft, series))], 1)
    powers = powers.roll(powers.shape[2] // 2, 2)
    pooled = [functional.max_pool1d(powers, 4), functional.avg_pool1d(powers, 4)]
    return torch.cat(pooled, 1).add(1e-3).log() / 3


def _apply_fft(z: Complex, transform: Callable[..., Tensor] = torch.fft.fft) -> Complex:
    result = transform(torch.view_as_complex(torch.stack(z, -1)), norm="ortho")
    return Complex(*torch.view_as_real(result).unbind(-1))


def _to_polar(z: Complex) -> tuple[Tensor, Tensor, Complex]:
    """Return the power, the magnitude, and the phase as a point on the unit circle."""
    power = z.dot(z)
    magnitude = (power + _EPSILON).sqrt()
    return power, magnitude, z.mul(1 / magnitude)


def _compute_phase_difference(phase: Complex, lag: int) -> Complex:
    delayed = Complex(*(component.roll(lag, 1) for component in phase))
    return Complex(phase.dot(delayed), phase.cross(delayed))


def _remove_mean(values: Tensor) -> Tensor:
    return values - values.mean(1, keepdim=True)


class Branch(nn.Sequential):
    """Strided convolutions, then each channel's mean and maximum."""

    def __init__(self, *layers: tuple[int, int, int, int]) -> None:
        """Build from `layers`, each given as (in_channels, out_channels, kernel_size, stride)."""
        super().__init__()
        for in_channels, out_channels, kernel_size, stride in layers:
            padding = (kernel_size - stride) // 2
            self.append(
                nn.Conv1d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
            )
            self.extend([nn.BatchNorm1d(out_channels), nn.ReLU()])

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        return torch.cat([x.mean(2), x.amax(2)], 1)


class Scout(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2)
        self.features = Features()
        self.time = Branch(
            (NUM_TRACES, 32, 4, 2), (32, 48, 4, 2), (48, 48, 4, 2), (48, 64, 4, 4), (64, 96, 3, 1)
        )
        self.frequency = Branch(
            (NUM_SPECTRA, 32, 4, 2), (32, 32, 4, 4), (32, 48, 4, 2), (48, 64, 3, 1)
        )
        self.head = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(2 * (96 + 64), 128), nn.ReLU(), nn.Linear(128, classes)
        )

    def forward(self, frames: Tensor) -> Tensor:
        traces, spectra = self.features(frames)
        return self.head(torch.cat([self.time(traces), self.frequency(spectra)], 1))
