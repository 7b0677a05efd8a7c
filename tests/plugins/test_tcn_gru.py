"""The two variants of TCN-GRU's residual block."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from amcbench import InputError, api

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
PUBLISHED_PARAMETER_COUNTS = {
    "tcn_gru": 253_451,
    "tcn_gru_wop": 253_451,
    "tcn4": 203_531,
    "tcn4_wop": 203_660,
}


@pytest.mark.parametrize("norm", ["batch", "weight"])
@pytest.mark.parametrize("name", PUBLISHED_PARAMETER_COUNTS)
def test_tcn_gru_variants_have_published_parameter_count(name, norm):
    model = api.build(f"{name}:norm={norm}")
    assert (
        sum(parameter.numel() for parameter in model.parameters())
        == PUBLISHED_PARAMETER_COUNTS[name]
    )


def test_tcn_block_normalizes_sum_before_last_relu():
    torch.manual_seed(0)
    block, x = api.build("tcn4:tcn_width=4:kernel=3").network.tcn[1], torch.randn(5, 4, 20)
    y = x
    for conv in block.conv1[1], block.conv2[1]:
        y = functional.conv1d(functional.pad(y, (4, 0)), conv.weight, conv.bias, dilation=2).relu()
    variance, mean = torch.var_mean(x + y, (0, 2), correction=0, keepdim=True)
    torch.testing.assert_close(block(x), ((x + y - mean) / (variance + 1e-5).sqrt()).relu())


@pytest.mark.parametrize("option", ["norm=layer", "dropout=1", "dropout=-0.1"])
def test_tcn_gru_rejects_invalid_options(option):
    with pytest.raises(InputError, match=f"The option {option.partition('=')[0]} must be"):
        api.build(f"tcn_gru:{option}")


def test_tcn_gru_version_1_weights_reproduce_recorded_loss(tmp_path):
    output_directory, dataset_path = (
        shutil.copytree(RELEASED_DIRECTORY / "tcn_gru1", tmp_path / "out"),
        "1692648/tones.npz",
    )
    name = "tcn_gru:blocks=2:gru_layers=1:gru_width=8:kernel=3:tcn_width=8"
    frames, validation_indices = (
        np.load(RELEASED_DIRECTORY / dataset_path),
        api.split(RELEASED_DIRECTORY / dataset_path).validation,
    )
    logits = api.load(name, output_directory)(torch.from_numpy(frames["iq"][validation_indices]))
    labels = torch.from_numpy(
        np.unique(frames["labels"], return_inverse=True)[1][validation_indices]
    )
    assert functional.cross_entropy(logits, labels).item() == pytest.approx(0.732331, abs=1e-5)
