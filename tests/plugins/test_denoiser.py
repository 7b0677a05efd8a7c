import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amcbench import InputError
from amcbench_tcgdnn.denoiser import SvdEntropy

BENCHMARK = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "denoiser.py")
denoise_reference = BENCHMARK["denoise_reference"]


def denoise_frames(frames, window=32, threshold=0.9, device="cpu"):
    frames = torch.tensor(frames, dtype=torch.float32, device=device)
    return SvdEntropy(window, threshold)(frames).cpu().numpy()


def generate_frames(noise_std, frames_per_class=2):
    rng = np.random.RandomState(0)
    clean = BENCHMARK["generate_clean_frames"](rng, frames_per_class)
    return clean, clean + rng.normal(0, noise_std, clean.shape)


@pytest.mark.parametrize("noise_std", [0, 0.1, 2])
def test_denoiser_matches_reference(noise_std):
    _, frames = generate_frames(noise_std, frames_per_class=20)  # More than one chunk.
    np.testing.assert_allclose(denoise_frames(frames), denoise_reference(frames), atol=2e-3)


@given(
    seed=st.integers(0, 1000),
    window=st.integers(2, 48),
    num_rows=st.integers(1, 100),
    threshold=st.sampled_from([0.3, 0.6, 0.9, 0.99, 1.0]),
)
def test_denoiser_matches_reference_for_any_options(seed, window, num_rows, threshold):
    frames = np.random.RandomState(seed).normal(size=(1, 2, window + num_rows - 1))
    expected = denoise_reference(frames, window, threshold)
    np.testing.assert_allclose(denoise_frames(frames, window, threshold), expected, atol=2e-3)


def test_denoiser_references_agree():
    _, frames = generate_frames(0.1)
    vectorized = denoise_reference(frames, average=BENCHMARK["average_antidiagonals_vectorized"])
    np.testing.assert_allclose(vectorized, denoise_reference(frames), atol=1e-12)


def test_denoiser_halves_noise_power_at_high_snr():
    clean, frames = generate_frames(0.1, frames_per_class=10)
    assert np.mean((denoise_frames(frames) - clean) ** 2) < 0.5 * np.mean((frames - clean) ** 2)


@pytest.mark.parametrize("scale", [1e-30, 0.006, 1e30])
def test_denoiser_is_scale_equivariant(scale):
    _, frames = generate_frames(0.1)
    np.testing.assert_allclose(
        denoise_frames(frames * scale) / scale, denoise_frames(frames), atol=1e-3
    )


@pytest.mark.parametrize("value", [0, 0.1, -3e30])
def test_denoiser_preserves_constant_frames(value):
    frames = np.full((1, 2, 128), value, np.float32)
    np.testing.assert_array_equal(denoise_frames(frames), frames)


def test_denoiser_matches_reference_on_constant_segments_and_dc_offsets():
    _, frames = generate_frames(0.1)
    frames[0, :, :60] = 0
    frames[1, :, 50:] = 0.3
    frames[2] += 100
    np.testing.assert_allclose(denoise_frames(frames), denoise_reference(frames), atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 1}, "window must be at least 2"),
        ({"window": 129}, "longer than these frames"),
        ({"threshold": 0}, "threshold must be above 0"),
        ({"threshold": 90}, "at most 1"),
    ],
)
def test_denoiser_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        denoise_frames(np.ones((1, 2, 128)), **options)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_denoiser_matches_reference_on_cuda():
    _, frames = generate_frames(0.1)
    frames[0] = 0
    np.testing.assert_allclose(
        denoise_frames(frames, device="cuda"), denoise_reference(frames), atol=2e-3
    )
