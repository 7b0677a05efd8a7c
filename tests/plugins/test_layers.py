"""Layer behaviour that parameter counts do not cover, checked against independent references."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from amcbench import InputError
from amcbench.models.resolve import list_model_groups, resolve_model
from amcbench.nn import KerasConv2d
from amcbench_baselines.cumulants import CumulantFeatures, compute_cumulants
from amcbench_baselines.pooling import create_max_pool
from amcbench_modern.amc_net import SpectralCorrection
from amcbench_modern.iqformer import Spectrogram
from amcbench_modern.ulcnn import ComplexBatchNorm, ComplexConv, SeparableUnit


@pytest.fixture(autouse=True)
def seed_torch_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def build_network(name):
    return resolve_model(name).build(128, 11).network


def pad_like_keras(x, kernel_size, stride, value):
    pads = []
    for size, width, step in (x.shape[3], kernel_size[1], stride), (x.shape[2], kernel_size[0], 1):
        total = max((math.ceil(size / step) - 1) * step + width - size, 0)
        pads += [total // 2, total - total // 2]
    return functional.pad(x, pads, value=value)


@given(st.tuples(st.integers(1, 3), st.integers(1, 8)), st.integers(1, 12), st.integers(1, 2))
def test_same_padding_matches_keras(kernel_size, length, stride):
    x = torch.rand(1, 1, 2, length)
    downsample_from = length if stride == 2 else None
    layer = KerasConv2d(1, 1, kernel_size, linear=True, downsample_from=downsample_from)
    padded = pad_like_keras(x, kernel_size, stride, 0)
    expected = functional.conv2d(padded, layer.conv.weight, layer.conv.bias, (1, stride))
    torch.testing.assert_close(layer(x), expected)
    expected = functional.max_pool2d(
        pad_like_keras(x, kernel_size, stride, -math.inf), kernel_size, (1, stride)
    )
    torch.testing.assert_close(create_max_pool(kernel_size, downsample_from)(x), expected)


def test_keras_initializers_have_expected_statistics():
    mcldnn = build_network("mcldnn")
    lstm, merge = mcldnn.lstm, mcldnn.merge.conv
    torch.testing.assert_close(lstm.weight_hh_l1.T @ lstm.weight_hh_l1, torch.eye(128))
    assert (lstm.bias_ih_l0 + lstm.bias_hh_l0).tolist() == [0] * 128 + [1] * 128 + [0] * 256
    assert lstm.weight_ih_l0.max() == pytest.approx(math.sqrt(6 / (100 + 512)), rel=0.01)
    assert merge.weight.max() == pytest.approx(math.sqrt(6 / (1000 + 1000)), rel=0.01)
    assert not merge.bias.any()
    assert build_network("cnn2").dense.weight.std() == pytest.approx(math.sqrt(2 / 6050), rel=0.01)


RAW_BASELINES = [
    name
    for name in list_model_groups()["baselines"]
    if resolve_model(name).builtin_preprocessors[0].label == "iq"
]


@pytest.mark.parametrize("name", RAW_BASELINES)
def test_baseline_biases_do_not_dominate_at_radioml_scale(name):
    logits = build_network(name)(0.006 * torch.randn(6, 2, 128))
    assert logits.mean(0).norm() < 30 * logits.std(0).norm()


def test_tcn_is_causal_with_receptive_field_181():
    tcn, x = build_network("tcn_gru").tcn, torch.randn(1, 2, 256, requires_grad=True)
    with torch.enable_grad():
        tcn(x)[0, :, 200].sum().backward()
    assert x.grad[0, 0].nonzero().flatten().tolist() == list(range(20, 201))


@pytest.mark.parametrize("option", ["blocks=0", "kernel=-1", "gru_layers=0", "tcn_width=99999"])
def test_tcn_gru_rejects_invalid_sizes(option):
    with pytest.raises(InputError, match=f"option {option.partition('=')[0]} must be from 1 to"):
        build_network(f"tcn_gru:{option}")


def test_cldnn_first_lstm_step_spans_one_and_a_half_time_positions():
    cldnn, frames, lstm_inputs = build_network("cldnn"), torch.randn(1, 2, 128), []
    cldnn.lstm.register_forward_pre_hook(lambda _, inputs: lstm_inputs.append(inputs[0]))
    cldnn(frames)
    feature_maps = cldnn.stages(frames[:, None])[0, :, 0]
    assert torch.equal(lstm_inputs[0][0, 0], torch.cat([feature_maps[:, 0], feature_maps[:40, 1]]))


@pytest.mark.parametrize("name", ["dae", "dae_td"])
def test_dae_loss_with_zero_decoder_is_weighted_input_power(name):
    model, autoencoder, frames = (
        resolve_model(name).model,
        build_network(name),
        torch.randn(2, 2, 128),
    )
    for parameter in autoencoder.decoder.parameters():
        parameter.zero_()
    logits, loss = model.extra_loss(autoencoder, frames)
    assert torch.equal(logits, autoencoder(frames))
    assert (model.cross_entropy_weight, loss) == (0.1, pytest.approx(0.9 * frames.square().mean()))


def test_awn_loss_matches_formula_for_constant_lifting_filters():
    awn, frames = build_network("awn"), torch.randn(2, 2, 128)
    for parameter in awn.levels.parameters():
        parameter.zero_()
    awn.levels[0].update[3].bias.fill_(math.atanh(0.5))
    x = awn.stem(frames)
    expected = 0.01 * (x[..., 1::2].abs().mean() + (x[..., ::2].mean() + 0.5 - x.mean()).abs())
    logits, loss = resolve_model("awn").model.extra_loss(awn, frames)
    assert torch.equal(logits, awn(frames))
    torch.testing.assert_close(loss, expected)


def test_iqformer_spectrogram_matches_real_part_of_stft():
    row = torch.randn(1, 1, 128)
    _, _, stft = scipy.signal.stft(row[0, 0].numpy(), 1, "blackman", 31, 30, 128)
    np.testing.assert_allclose(Spectrogram()(row)[0, 0], stft[:32].real, atol=1e-5)


def test_amc_net_correction_matches_fft():
    layer, x = SpectralCorrection(50), torch.randn(3, 2, 50)
    real, imaginary = torch.view_as_real(torch.fft.fft(x)).unbind(3)
    gated = torch.complex(real * layer.real_gate(real), imaginary * layer.imaginary_gate(imaginary))
    torch.testing.assert_close(layer(x), x + torch.fft.ifft(gated).real, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["amc_net", "mcformer"])
def test_training_fast_path_matches_inference_logits_and_gradients(name):
    model, x = build_network(name).double().eval(), torch.randn(3, 2, 128).double()

    def compute_logits_and_gradients():
        with torch.enable_grad():
            logits = model(x)
            return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    expected = compute_logits_and_gradients()
    for module in model.modules():
        module.training = not isinstance(module, torch.nn.Dropout | torch.nn.BatchNorm1d)
    torch.testing.assert_close(compute_logits_and_gradients(), expected)


def test_ulcnn_convolution_matches_complex_convolution():
    layer, x = ComplexConv(1, 5), torch.randn(1, 2, 20)
    taps = torch.complex(layer.real.weight, layer.imaginary.weight).flatten().numpy()
    expected = np.convolve(torch.complex(*x[0]).numpy(), taps[::-1], "same")
    np.testing.assert_allclose(torch.complex(*layer(x)[0, :, 0]), expected, atol=1e-5)


def test_ulcnn_batch_norm_whitens_and_running_statistics_converge():
    rows = torch.tensor([[2.0, 0.0], [1.5, 0.5]]) @ torch.randn(2, 500) + 3
    covariance = np.cov(rows.numpy(), bias=True) + 1e-4 * np.eye(2)
    expected = np.linalg.solve(scipy.linalg.sqrtm(2 * covariance), rows - rows.mean(1)[:, None])
    layer, x = ComplexBatchNorm(1), rows.view(1, 2, 1, 500)
    for _ in range(150):
        training_output = layer(x)
    np.testing.assert_allclose(training_output[0, :, 0], expected, atol=1e-4)
    np.testing.assert_allclose(layer.eval()(x)[0, :, 0], expected, atol=1e-3)


def test_ulcnn_shuffle_interleaves_halves_of_time_axis():
    assert SeparableUnit(6).order.tolist() == [0, 3, 1, 4, 2, 5]
    assert SeparableUnit(5).order.tolist() == [0, 3, 1, 4, 2]


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([1, -1], [1, 2, 2, 2, 16, 16]),
        ([1, 1j, -1, -1j], [0, 1, 0, 1, 0, 4]),
        (np.exp(0.25j * np.pi * np.arange(8)), [0, 0, 0, 1, 0, 4]),
        (np.add.outer([-3, -1, 1, 3], [-3j, -1j, 1j, 3j]) / 10**0.5, [0, 0.68, 0, 0.68, 0, 2.08]),
    ],
    ids=["BPSK", "QPSK", "8PSK", "QAM16"],
)
def test_cumulants_match_textbook_values(points, expected):
    rotated = torch.from_numpy(np.ravel(points) * np.exp(0.4j))
    values = compute_cumulants(torch.view_as_real(rotated).T[None])
    assert [float(value.norm()) for value in values] == pytest.approx(expected, abs=1e-9)


@given(st.floats(0, 2 * math.pi))
def test_cumulant_features_are_phase_invariant(angle):
    frames = torch.randn(2, 2, 64) + 0.5
    rotation = torch.tensor(
        [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
    )
    features = CumulantFeatures()
    torch.testing.assert_close(features(rotation @ frames), features(frames), atol=2e-3, rtol=0)
