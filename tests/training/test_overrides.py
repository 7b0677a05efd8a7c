"""Each override against plain torch and its autograd."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from amcbench.training.backends.cpu import fft_conv, gru, linear
from amcbench.training.backends.cpu.dropout import sample_keep_mask
from amcbench.training.backends.cuda import deterministic
from amcbench.training.backends.overrides import apply_overrides

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
sizes = st.integers(1, 3)
libraries = st.sampled_from(["torch", "onednn"][: 1 + torch.backends.mkldnn.is_available()])


@pytest.fixture(autouse=True)
def set_torch_seed():
    torch.manual_seed(0)


def use_library(library):
    """Use `library` on any processor, and for products of any size."""
    onednn = library == "onednn"
    return mock.patch.multiple(linear, is_onednn_faster=lambda: onednn, _MIN_MULTIPLY_ADDS=1)


def make_leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def to_channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_same(compute_output, leaves, tolerance=1e-4, bfloat16=False, device_type="cpu"):
    """Outputs and gradients must be equal with and without the overrides."""
    expected = compute_output()
    with torch.autocast("cpu", enabled=bfloat16), apply_overrides(device_type):
        actual = compute_output()
    weights = torch.randn(expected.shape)
    actual, expected = (
        (output, *torch.autograd.grad((output * weights).sum(), leaves))
        for output in (actual, expected)
    )
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        assert (a - b).norm() <= tolerance * b.norm() + 1e-5


@given(
    dimensions=st.sampled_from([1, 2]),
    inputs=st.sampled_from([1, 2, 24]),
    kernel=st.tuples(sizes, st.integers(1, 6)),
    stride=st.tuples(sizes, sizes),
    dilation=st.tuples(sizes, sizes),
    padding=st.sampled_from(["same", "valid", 0, 1, 3]),
    grouped=st.booleans(),
    bias=st.booleans(),
    mode=st.sampled_from(["zeros", "zeros", "circular"]),
)
@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_convolution_matches_torch(
    device_type, dimensions, inputs, kernel, stride, dilation, padding, grouped, bias, mode
):
    """The CUDA overrides are plain torch code, so they run on CPU tensors too."""
    conv_class = nn.Conv1d if dimensions == 1 else nn.Conv2d
    stride = (1, 1) if padding == "same" else stride
    kernel, stride, dilation = (pair[-dimensions:] for pair in (kernel, stride, dilation))
    conv = conv_class(
        inputs, 48, kernel, stride, padding, dilation, inputs if grouped else 1, bias, mode
    )
    x = make_leaf(2, inputs, *(7, 17)[-dimensions:])
    assert_same(
        lambda: conv(x).tanh_().view(2, -1), [x, *conv.parameters()], device_type=device_type
    )


@given(
    rows=st.sampled_from([(1, 1), (3, 1), (2, 2), (3, 2), (5, 3)]),
    taps=st.integers(2, 8),
    outputs=st.integers(7, 12),
    length=st.integers(22, 50),
    dilation=sizes,
    padding=st.sampled_from([0, 1, 9]),
    block=st.sampled_from([1, 1_000_000]),
    trained=st.sets(st.integers(0, 2), min_size=1),
)
def test_tiled_convolutions_are_exact_to_rounding(
    rows, taps, outputs, length, dilation, padding, block, trained
):
    operands = torch.randn(3, 4, rows[0], length), torch.randn(5, 4, rows[1], taps), torch.randn(5)
    leaves = [operands[index].requires_grad_() for index in trained]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fft_conv, "_select_tile_size", lambda *_: outputs)
        patch.setattr(fft_conv, "_BLOCK_ELEMENTS", block)
        actual = fft_conv.conv2d(*operands, padding, dilation)
    exact = torch.conv2d(*(tensor.double() for tensor in operands), 1, (0, padding), (1, dilation))
    weights = torch.randn(exact.shape)
    results = ((y, *torch.autograd.grad((y * weights).sum(), leaves)) for y in (actual, exact))
    for a, b in zip(*results, strict=True):
        assert a.shape == b.shape
        assert (a - b).norm() < 2e-6 * b.norm()


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((1, 7), {"padding": "same", "dilation": 2}),
        ((1, 7), {"padding": "same", "dilation": (1, 2)}),
        ((1, 8), {"padding": "same"}),
        ((1, 7), {"padding": 3}),
        ((1, 7), {"stride": (1, 2)}),
        ((3, 7), {"padding": "valid", "bias": False}),
        ((2, 7), {}),
    ],
)
@pytest.mark.parametrize("library", ["torch", "onednn"])
def test_wide_convolution_matches_torch(kernel, options, library):
    conv, x = nn.Conv2d(64, 64, kernel, **options), make_leaf(2, 64, 3, 64)
    with use_library(library):
        assert_same(lambda: conv(x).tanh_(), [x, *conv.parameters()], 1e-5)


@given(
    leading=st.lists(sizes, max_size=3),
    shape=st.sampled_from([(1, 1), (3, 5), (5, 3), (70, 130), (130, 70)]),
    bias=st.booleans(),
    gaps=st.booleans(),
    trained=st.sets(st.integers(0, 1), min_size=1),
    library=libraries,
)
def test_linear_matches_torch(leading, shape, bias, gaps, trained, library):
    operands = [torch.randn(*size, 1 + gaps) for size in ((*leading, shape[1]), shape, shape[:1])]
    leaves = [operands[index].requires_grad_() for index in [*trained, 2][: len(trained) + bias]]

    def compute_output():
        return functional.linear(*(tensor[..., 0] for tensor in operands[: 2 + bias])).mul_(2)

    with use_library(library):
        assert_same(compute_output, leaves, 1e-5)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        pytest.param(["sse4a", "avx2"], False, id="Zen 3"),
        pytest.param(["sse4a", "avx512_f", "avx512_bf16"], False, id="Zen 4"),
        pytest.param(["sse4a", "avx512_f", "avx512_vp2intersect"], True, id="Zen 5"),
        pytest.param(["avx512_f", "avx512_vp2intersect"], False, id="Tiger Lake"),
        pytest.param(["neon"], False, id="Arm"),
    ],
)
def test_onednn_is_selected_only_on_zen_5(flags, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags, True))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert linear.is_onednn_faster.__wrapped__() == expected


def test_convolution_by_keywords_and_without_a_batch():
    x, weight = make_leaf(2, 2, 9), make_leaf(48, 2, 3)
    assert_same(lambda: functional.conv1d(input=x, weight=weight, padding=(1,)), [x, weight])
    assert_same(lambda: functional.conv1d(x[0], weight), [x, weight])


@given(
    pad=st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 3)), min_size=1, max_size=3),
    rows=st.sampled_from([(), (3,)]),
    value=st.sampled_from([None, 0.0, 2.0]),
)
def test_padding_matches_torch(pad, rows, value):
    x, flat = make_leaf(2, 4, *rows, 5), sum(pad, ())
    assert_same(lambda: functional.pad(to_channels_last(x), flat, value=value).tanh_(), [x])


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 5), (3, 4, 2, 5)])
def test_gelu_matches_torch(shape, approximate):
    layer, x = nn.GELU(approximate), make_leaf(*shape)
    assert_same(lambda: layer(to_channels_last(x)).mul_(2), [x], 1e-6)


def test_batch_norm_and_its_running_statistics():
    norm, x = nn.BatchNorm1d(4, momentum=1.0), make_leaf(3, 4, 5)
    assert_same(lambda: norm(to_channels_last(x)), [x, *norm.parameters()])
    torch.testing.assert_close(norm.running_var, x.var((0, 2)))


@given(
    layers=sizes,
    steps=st.integers(1, 7),
    bias=st.booleans(),
    batch_first=st.booleans(),
    bidirectional=st.booleans(),
    block=st.sampled_from([1, 100, 10_000]),
    library=libraries,
)
def test_gru_matches_torch(layers, steps, bias, batch_first, bidirectional, block, library):
    layer = nn.GRU(4, 5, layers, bias, batch_first, bidirectional=bidirectional)
    x = make_leaf(3, steps, 4) if batch_first else make_leaf(steps, 3, 4)
    initial_state = make_leaf(layers * (1 + bidirectional), 3, 5)

    def compute_output():
        output, last = layer(x, initial_state)
        return torch.cat([output.mul_(2).flatten(), last.flatten()])

    with pytest.MonkeyPatch.context() as patch, use_library(library):
        patch.setattr(gru, "_BLOCK_ELEMENTS", block)
        assert_same(compute_output, [x, initial_state, *layer.parameters()])


@pytest.mark.parametrize("layer_class", [nn.GRU, nn.LSTM, nn.RNN])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("dropout", [1e-9, 1.0])
def test_recurrent_dropout_on_cuda_matches_torch(layer_class, bidirectional, dropout):
    layer, x = (
        layer_class(4, 5, 3, dropout=dropout, bidirectional=bidirectional),
        make_leaf(6, 3, 4),
    )

    def compute_output():
        output, state = layer(x)
        return torch.cat([tensor.flatten() for tensor in (output, *state)])

    assert_same(compute_output, [x, *layer.parameters()], device_type="cuda")


def test_gru_in_bfloat16_keeps_a_faint_signal():
    layer, x = nn.GRU(2, 16, 2), (0.005 * torch.randn(64, 4, 2)).requires_grad_()
    for name, parameter in layer.named_parameters():
        if "bias" in name:
            nn.init.zeros_(parameter)
    assert_same(lambda: layer(x)[0], [x, *layer.parameters()], 0.02, bfloat16=True)


def test_gru_on_packed_and_unbatched_sequences():
    layer, x = nn.GRU(4, 5), make_leaf(6, 3, 4)
    assert_same(lambda: layer(pack_padded_sequence(x, [6, 4, 1]))[1], [x, *layer.parameters()])
    assert_same(lambda: layer(x[:, 0])[0], [x, *layer.parameters()])


def test_gru_drops_out_between_layers_only():
    layer, x = nn.GRU(4, 5, 2, dropout=1.0), make_leaf(6, 3, 4)
    assert_same(lambda: torch.cat(layer(x)), [x, *layer.parameters()])


@pytest.mark.parametrize("p", [0.002, 0.2, 0.5, 0.6, 0.998])
def test_dropout_masks_have_the_exact_rate_and_no_pattern(p):
    size = 4_000_001
    dropped = 1 - sample_keep_mask(size, p).float()
    for events, probability in (dropped, p), (dropped[1:] * dropped[:-1], p * p):
        assert (
            abs(events.double().mean() - probability)
            < 5 * (probability * (1 - probability) / size) ** 0.5
        )


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_scales_and_masks_values_and_gradients_alike(inplace):
    x = make_leaf(8, 50, 64)
    hidden = to_channels_last(x)
    with apply_overrides("cpu"):
        y = functional.dropout(hidden, 0.3, inplace=inplace)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert (y is hidden) == inplace
    assert gradient.unique().tolist() == pytest.approx([0, 1 / 0.7])
    torch.testing.assert_close(y, x * gradient)


def test_dropout_follows_the_global_generator_and_the_mode():
    x = torch.ones(10_000)
    with apply_overrides("cpu"):
        torch.manual_seed(1)
        first, second = functional.dropout(x), functional.dropout(x)
        torch.manual_seed(1)
        assert torch.equal(functional.dropout(x), first)
        assert not torch.equal(second, first)
        assert torch.equal(functional.dropout(x, training=False), x)


def test_noise_is_standard_normal():
    x = to_channels_last(torch.zeros(8, 50, 2, 64, dtype=torch.bfloat16))
    with apply_overrides("cpu"):
        noise = torch.randn_like(x)
    assert (noise.shape, noise.dtype) == (x.shape, x.dtype)
    assert [float(value) for value in torch.std_mean(noise.float())] == pytest.approx(
        [1, 0], abs=0.02
    )


@given(pad=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=2))
def test_reflection_from_slices(pad):
    x, flat = make_leaf(2, 3, *(4, 5)[-len(pad) :]), sum(pad, ())
    assert torch.equal(deterministic.pad(x, flat, "reflect"), functional.pad(x, flat, "reflect"))


def test_strict_mode_covers_the_gradient_of_attention_and_nothing_else():
    x, modes = make_leaf(2, 2, 4, 8), []
    inner = x * 2
    attended = functional.scaled_dot_product_attention(inner, inner, inner)
    loss = attended.sum()
    for node in loss.grad_fn, attended.grad_fn, inner.grad_fn:
        node.register_hook(lambda *_: modes.append(torch.get_deterministic_debug_mode()))
    torch.set_deterministic_debug_mode("warn")
    try:
        deterministic.make_attention_deterministic(loss)
        loss.backward()
    finally:
        torch.set_deterministic_debug_mode("default")
    assert modes == [1, 2, 1]
