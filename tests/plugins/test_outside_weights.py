"""Weights trained by others on RadioML2016.10a validate the models and the generator."""

import numpy as np
import pytest
import torch

from amcbench_synthetic import generate_synth10a
from benchmarks.outside_weights import REPORTED_ACCURACIES, compute_accuracies


def test_outside_weights_reach_reported_accuracy_on_synth10a(reference_data):
    # A cell's first frames come from the start of one transmission, so sample with a stride.
    frames = generate_synth10a(frames_per_cell=80, seed=0)
    iq, labels = frames.iq[5::10], np.unique(frames.labels, return_inverse=True)[1][5::10]
    actual = dict(
        compute_accuracies(reference_data / "weights", torch.tensor(iq), torch.tensor(labels))
    )
    # Two standard errors on 1,760 frames are 2.4 points, and the generator is allowed one more.
    # The two networks without a reported accuracy are compared with theirs on the full test split.
    assert actual == pytest.approx(
        {name: reported or 62 for name, reported in REPORTED_ACCURACIES.items()}, abs=3.4
    )
    differences = [
        actual[name] - reported for name, reported in REPORTED_ACCURACIES.items() if reported
    ]
    assert abs(np.mean(differences)) < 2
