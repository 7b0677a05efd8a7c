import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amcbench.plugin.registry import get_registry


def apply_preprocessor(name, frames):
    preprocessor = get_registry().preprocessors.get(name)
    module = preprocessor.build(**preprocessor.options)
    return module(torch.as_tensor(frames, dtype=torch.float32)).numpy()


def generate_noise(seed, shape=(3, 2, 40)):
    return np.random.RandomState(seed).normal(size=shape)


def normalize_min_max(row):
    return (row - row.min()) / np.ptp(row)


def compute_amplitude_phase(x):
    return [abs(x) / np.linalg.norm(x), np.angle(x) / np.pi]


REFERENCES = {
    "iq": lambda x: [x.real, x.imag],
    "unit_rms": lambda x: np.array([x.real, x.imag]) / np.sqrt(np.mean(abs(x) ** 2)),
    "ap": compute_amplitude_phase,
    "ap_minmax": lambda x: [compute_amplitude_phase(x)[0], 2 * normalize_min_max(np.angle(x)) - 1],
    "ap_range": lambda x: [normalize_min_max(abs(x)), compute_amplitude_phase(x)[1]],
    "ap_fold": lambda x: [abs(x), 2 / np.pi * np.arctan(x.real / x.imag)],
    "iq_ap": lambda x: [x.real, x.imag, *compute_amplitude_phase(x)],
}


@pytest.mark.parametrize("name", REFERENCES)
@given(seed=st.integers(0, 1000), length=st.integers(8, 200), exponent=st.integers(-6, 6))
def test_views_match_numpy(name, seed, length, exponent):
    frames = generate_noise(seed, (3, 2, length)) * 10.0**exponent
    expected = np.array([REFERENCES[name](i + 1j * q) for i, q in frames])
    peaks = abs(expected).max(axis=2, keepdims=True)
    np.testing.assert_allclose(
        apply_preprocessor(name, frames) / peaks, expected / peaks, atol=1e-5
    )


@pytest.mark.parametrize("name", ["unit_rms", "ap", "ap_minmax", "ap_range", "cumulant_features"])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_normalizing_views_are_scale_invariant(name, scale):
    np.testing.assert_allclose(
        apply_preprocessor(name, generate_noise(0) * scale),
        apply_preprocessor(name, generate_noise(0)),
        atol=1e-4,
    )


@pytest.mark.parametrize("name", ["unit_rms", "ap", "ap_range", "ap_fold", "iq_ap"])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_views_map_zero_frames_to_zero(name, zero):
    assert not apply_preprocessor(name, np.full((1, 2, 8), zero)).any()


def test_ap_fold_is_sign_invariant_and_defined_on_axes():
    np.testing.assert_array_equal(
        apply_preprocessor("ap_fold", -generate_noise(0)),
        apply_preprocessor("ap_fold", generate_noise(0)),
    )
    np.testing.assert_allclose(
        apply_preprocessor("ap_fold", [[[2, -2, 0], [0, 0, 2]]])[0, 1], [1, -1, 0]
    )


@pytest.mark.parametrize("name", get_registry().preprocessors.list_names())
def test_preprocessors_are_finite_and_batch_independent(name):
    frames = np.concatenate([generate_noise(0), np.zeros((1, 2, 40)), np.full((1, 2, 40), 300.0)])
    batched = apply_preprocessor(name, frames)
    assert np.isfinite(batched).all()
    unbatched = np.concatenate([apply_preprocessor(name, frame[None]) for frame in frames])
    np.testing.assert_allclose(batched, unbatched, atol=1e-4)
