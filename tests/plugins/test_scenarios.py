import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch import nn

from amcbench_scenarios.attacks import attack_frames
from amcbench_scenarios.channels import apply_multipath, sample_taps
from amcbench_scenarios.common import compute_radii, sample_noise
from amcbench_scenarios.open_set import compute_scores

FRAMES = torch.randn(300, 2, 32, generator=torch.Generator().manual_seed(0))
FRAMES *= torch.logspace(-3, 1, len(FRAMES))[:, None, None]


def create_linear_model(num_classes, scale):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes, bias=False))
    model.requires_grad_(False)[1].weight.mul_(scale)
    return model


def compute_boundary_distances(model, labels):
    logits, weight = model(FRAMES).double(), model[1].weight.double()
    margins = logits.gather(1, labels[:, None]) - logits
    return (margins / (weight[labels, None] - weight).norm(dim=2)).nan_to_num(np.inf).amin(dim=1)


# At the scale 1e4, cross-entropy's gradient underflows to 0.
@pytest.mark.parametrize(("num_steps", "scale"), [(1, 1), (10, 1), (10, 1e4)])
@pytest.mark.parametrize("psr", [-25, -15])
def test_attack_on_a_linear_model_matches_the_closed_form(num_steps, scale, psr):
    model = create_linear_model(2, scale)
    labels, radii = model(FRAMES).argmax(dim=1), compute_radii(FRAMES, psr)
    adversarial = attack_frames(model, FRAMES, labels, radii, num_steps, FRAMES)
    expected_radii = FRAMES.flatten(1).norm(dim=1) * 10 ** (psr / 20)
    expected = compute_boundary_distances(model, labels) > expected_radii
    assert 0.1 < expected.float().mean() < 0.9
    assert torch.equal(model(adversarial).argmax(dim=1) == labels, expected)
    torch.testing.assert_close((adversarial - FRAMES).flatten(1).norm(dim=1), expected_radii)


@pytest.mark.parametrize("scale", [1, 1e4])
def test_pgd_on_a_multiclass_linear_model_matches_the_closed_form(scale):
    model = create_linear_model(5, scale)
    labels, radii = model(FRAMES).argmax(dim=1), compute_radii(FRAMES, -25)
    adversarial = attack_frames(model, FRAMES, labels, radii, 10, FRAMES)
    expected = compute_boundary_distances(model, labels) > radii.flatten()
    actual = model(adversarial).argmax(dim=1) == labels
    assert actual[expected].all()
    assert (actual & ~expected).float().mean() < 0.01


def test_noise_has_the_requested_power_in_every_frame():
    ratios = sample_noise(FRAMES, -7, 0).square().sum((1, 2)) / FRAMES.square().sum((1, 2))
    np.testing.assert_allclose(10 * ratios.log10(), -7, atol=1e-4)


@pytest.mark.parametrize("delay", [1, 8])
def test_multipath_matches_numpy_and_keeps_the_power(delay):
    taps = sample_taps(FRAMES, delay, 0)
    signal, response, actual = (
        (values[7, 0] + 1j * values[7, 1]).numpy()
        for values in (FRAMES, taps, apply_multipath(FRAMES, taps))
    )
    expected = np.convolve(np.pad(signal, (len(response) - 1, 0), "reflect"), response, "valid")
    expected *= np.linalg.norm(signal) / np.linalg.norm(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.parametrize("delay", [0.5, 4, 8])
def test_fading_taps_have_the_requested_delay_spread(delay):
    powers = sample_taps(torch.zeros(4000, 2, 16), delay, 0).square().mean((0, 1)).numpy()
    spread = np.sqrt(np.cov(np.arange(len(powers)), aweights=powers, bias=True))
    assert spread == pytest.approx(delay, rel=0.04)


@given(
    st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1),
    st.lists(st.integers(0, 6), min_size=1),
)
def test_open_set_scores_match_scikit_learn_and_the_oscr_curve(known_frames, unknown):
    (known, is_correct), unknown = map(np.array, zip(*known_frames, strict=True)), np.array(unknown)
    scores = compute_scores(known, is_correct, unknown, 3)
    is_known = [1] * len(known) + [0] * len(unknown)
    assert scores["auroc"] == pytest.approx(roc_auc_score(is_known, np.r_[known, unknown]))
    thresholds = np.arange(7, -1, -1)[:, None]
    curve = ((known >= thresholds) & is_correct).mean(1), (unknown >= thresholds).mean(1)
    assert scores["oscr"] == pytest.approx(np.trapezoid(*curve))
