"""The classical baseline: higher-order cumulants and instantaneous features, classified linearly.

No feature depends on the frame's scale or carrier phase.
"""

import torch
from torch import Tensor, nn

from amcbench.nn import SafeBatchNorm1d, check_shape, normalize_rms, safe_divide

# Adam's step size is about the learning rate, and a single linear layer needs large weights.
_LOGIT_SCALE = 10.0


def _complex_multiply(x: Tensor, y: Tensor) -> Tensor:
    """Multiply complex tensors of shape [batch, 2, L], whose rows are real and imaginary."""
    (a, b), (c, d) = x.unbind(1), y.unbind(1)
    return torch.stack([a * c - b * d, a * d + b * c], 1)


def _conjugate(x: Tensor) -> Tensor:
    return torch.stack([x[:, 0], -x[:, 1]], 1)


def _abs_squared(x: Tensor) -> Tensor:
    return x.square().sum(1, keepdim=True)


def _mean_over_time(x: Tensor) -> Tensor:
    return x.mean(2, keepdim=True)


def _std_over_time(x: Tensor) -> Tensor:
    return _mean_over_time((x - _mean_over_time(x)).square()).sqrt()


def compute_cumulants(x: Tensor) -> list[Tensor]:
    """Return C20, C40, C41, C42, C60 and C63 of frames with zero mean and unit power."""
    power, square = _abs_squared(x), _complex_multiply(x, x)
    fourth = _complex_multiply(square, square)
    m20, m40, m60 = map(_mean_over_time, (square, fourth, _complex_multiply(fourth, square)))
    m41, m42, m63 = map(_mean_over_time, (square * power, power**2, power**3))
    cross_term = _complex_multiply(_conjugate(m20), m41)[:, :1]
    m20_squared = _complex_multiply(m20, m20)
    return [
        m20,
        m40 - 3 * m20_squared,
        m41 - 3 * m20,
        m42 - _abs_squared(m20) - 2,
        m60 - 15 * _complex_multiply(m20, m40) + 30 * _complex_multiply(m20_squared, m20),
        m63 - 9 * m42 + 12 - 6 * cross_term + 18 * _abs_squared(m20),
    ]


def compute_instantaneous_features(x: Tensor) -> list[Tensor]:
    """Return the DC term, the amplitude's std, and phase and amplitude differences at four lags."""
    amplitude = _abs_squared(x).sqrt()
    features = [_mean_over_time(x), _std_over_time(amplitude)]
    for lag in 1, 2, 4, 8:
        lag_product = _complex_multiply(x[:, :, lag:], _conjugate(x[:, :, :-lag]))
        # The cosine and sine of the phase difference.
        unit_phasor = safe_divide(lag_product, _abs_squared(lag_product).sqrt())
        features += [
            1 - _mean_over_time(lag_product[:, :1]),
            1 - _mean_over_time(unit_phasor[:, :1]),
            _std_over_time(unit_phasor[:, 1:]),
            _std_over_time(amplitude[:, :, lag:] - amplitude[:, :, :-lag]),
        ]
    return features


class CumulantFeatures(nn.Module):
    """[batch, 2, L] to [batch, 48, 1]: each feature's magnitude on two logarithmic scales."""

    def forward(self, frames: Tensor) -> Tensor:
        check_shape((frames.shape[1], frames.shape[2]), num_rows=2, min_length=9)
        x = normalize_rms(frames)
        centered = normalize_rms(x - _mean_over_time(x))
        features = compute_cumulants(centered) + compute_instantaneous_features(x)
        magnitudes = torch.cat([_abs_squared(feature) for feature in features], 1).sqrt()
        # `log` resolves values near 0. `log1p` is nearly linear there, and compresses outliers.
        return torch.cat([(magnitudes + 0.01).log(), magnitudes.log1p()], 1)


class LinearClassifier(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        self.standardise = SafeBatchNorm1d(shape[0] * shape[1], affine=False)
        self.classifier = nn.Linear(shape[0] * shape[1], classes)
        nn.init.zeros_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, features: Tensor) -> Tensor:
        return _LOGIT_SCALE * self.classifier(self.standardise(features.flatten(1)))
