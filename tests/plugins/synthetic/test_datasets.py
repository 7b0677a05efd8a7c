"""Properties of both datasets: the layout of RadioML2016.10a, and determinism for a seed."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amcbench import InputError
from amcbench_synthetic import amcbench_datasets, generate_clean10a, generate_synth10a

parametrize_generators = pytest.mark.parametrize("generate", [generate_synth10a, generate_clean10a])
CLASS_NAMES = ["BPSK", "QPSK", "8PSK", "PAM4", "QAM16", "QAM64", "GFSK", "CPFSK"]
CLASS_NAMES += ["WBFM", "AM-DSB", "AM-SSB"]
# Each version's checksum at release. Frames with another checksum need a new version.
FINGERPRINTS = {
    ("synth10a", "generator 1, seed 2016"): -1.585874,
    ("clean10a", "generator 1, seed 2016"): 1.038854,
}


@parametrize_generators
@settings(max_examples=3)
@given(frames_per_cell=st.integers(1, 5), seed=st.integers(0, 2**32 - 1))
def test_generator_fills_cells_with_distinct_normalized_frames(generate, frames_per_cell, seed):
    frames = generate(frames_per_cell, seed)
    assert frames.iq.shape == (220 * frames_per_cell, 2, 128)
    assert frames.iq.dtype == np.float32
    assert Counter(zip(frames.labels.tolist(), frames.snr.tolist(), strict=True)) == {
        (name, label): frames_per_cell for name in CLASS_NAMES for label in range(-20, 20, 2)
    }
    assert np.hypot(frames.iq[:, 0], frames.iq[:, 1]).sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert len({frame.tobytes() for frame in frames.iq}) == len(frames.iq)


def test_generator_power_matches_radioml(synth, clean):
    for analyzer in synth, clean:
        assert np.mean(np.abs(analyzer.signal / 128) ** 2) == pytest.approx(7.31717e-5, rel=0.025)


@parametrize_generators
def test_generator_is_determined_by_seed(generate):
    iq = generate(2, seed=1).iq
    assert np.array_equal(iq, generate(2, seed=1).iq)
    assert (iq != generate(2, seed=2).iq).any(axis=(1, 2)).all()


@pytest.mark.parametrize("dataset", amcbench_datasets(), ids=lambda dataset: dataset.name)
def test_generator_version_has_fixed_checksum(dataset):
    samples = dataset.load(2).iq.ravel()
    fingerprint = samples @ np.cos(np.arange(len(samples)))
    assert fingerprint == pytest.approx(FINGERPRINTS[dataset.name, dataset.version], abs=1e-5)


@parametrize_generators
@pytest.mark.parametrize(("arguments", "message"), [((0,), "frames_per_cell"), ((1, -1), "seed")])
def test_generator_rejects_invalid_arguments(generate, arguments, message):
    with pytest.raises(InputError, match=message):
        generate(*arguments)
