import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from amcbench.inference.cost import count_cost
from amcbench.models.pipeline import Pipeline
from amcbench.nn import Complex
from amcbench_sprint.features import FilterBank, compute_products
from amcbench_sprint.network import Sprint


def compute_numpy_products(z):
    """Apply `compute_products` to a complex array of shape [symbols, timings]."""
    z = torch.from_numpy(z)[None, :, :, None]
    return {
        name: x[0, :, :, 0].numpy() for name, x in compute_products(Complex(z.real, z.imag)).items()
    }


def test_sprint_has_expected_parameters_and_macs():
    cost = count_cost(Pipeline([], (2, 128), Sprint((2, 128), 11)))
    assert (cost.parameters, cost.macs, cost.uncounted) == (56_423, 971_808, ())


def test_filter_bank_computes_complex_correlations():
    torch.manual_seed(0)
    bank, frames = FilterBank(), torch.randn(1, 2, 128)
    torch.nn.init.normal_(bank.taps)
    with torch.no_grad():
        actual = torch.complex(*bank(frames)).flatten(0, 2).T
        taps = 0.3 * torch.complex(*bank.taps).numpy()
    signal = np.pad(torch.complex(*frames[0]).numpy(), (16, 15))
    expected = [np.convolve(signal, filter_taps[::-1], "valid")[::2] for filter_taps in taps]
    assert np.allclose(actual, expected, atol=1e-4)


@settings(max_examples=20)
@given(st.floats(0, 7))
def test_products_are_phase_invariant_except_i_and_q(angle):
    z = np.random.RandomState(0).randn(16, 8).view(complex)
    before, after = compute_numpy_products(z), compute_numpy_products(z * np.exp(1j * angle))
    assert {name for name in before if not np.allclose(before[name], after[name])} <= {"i", "q"}


@pytest.mark.parametrize("order", [1, 2, 4, 8])
def test_psk_is_coherent_from_its_order_up_at_its_timing(order):
    z = np.exp(2j * np.pi * np.random.RandomState(0).rand(1024, 4))
    z[:, 2] = np.exp(0.3j + 2j * np.pi * np.arange(1024) / order)
    products = compute_numpy_products(z)
    for power in 1, 2, 4, 8:
        expected = [0, 0, power >= order, 0]
        assert np.allclose(products[f"coherence{power}"].mean(0), expected, atol=0.01)


def test_msk_is_coherent_only_on_alternate_symbols():
    phase_steps = np.random.RandomState(0).choice([-1, 1], 16).repeat(4) * np.pi / 8
    products = compute_numpy_products(np.exp(1j * phase_steps.cumsum()).reshape(16, 4))
    assert np.allclose(products["coherence2_alternate"][:, 3], 1, atol=0.01)
    assert np.allclose(products["coherence2"][:, 3], 0, atol=0.01)
    assert np.allclose(products["phase_diff_sin"].ravel()[1:], np.sin(phase_steps[1:]), atol=0.01)
