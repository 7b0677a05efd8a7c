from functools import partial

import pytest
import torch
from torch import nn

from amcbench import InputError, Preprocessor
from amcbench.inference.cost import count_cost
from amcbench.models.pipeline import make_probe_frames
from amcbench.models.resolve import (
    resolve_models,
    resolve_preprocessor,
    resolve_recorded_preprocessor,
)
from amcbench.utils.errors import ContractError

SOURCE = """
from torch import nn

class Denoiser(nn.Conv1d):
    def __init__(self, in_channels, kernel=3):
        super().__init__(in_channels, in_channels, kernel, padding="same")

def mixer(rank, seq_len=128):
    return nn.Sequential(nn.Linear(seq_len, rank, False), nn.Linear(rank, seq_len, False))

def halve(x, by=2.0):
    return x / by

def pair():
    return nn.GRU(32, 2, batch_first=True)
"""


@pytest.fixture
def source_path(tmp_path):
    (tmp_path / "my.py").write_text(SOURCE)
    return tmp_path / "my.py"


def linear(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0] * shape[1], classes, bias=False))


@pytest.mark.parametrize(
    ("chain", "label", "num_fixed", "num_parameters", "macs"),
    [
        ("{}:Denoiser", "Denoiser", 0, 14, 32 * 12),
        ("unit_rms,{}:Denoiser:kernel=5,ap", "unit_rms+Denoiser:kernel=5+ap", 1, 22, 32 * 20),
        ("{}:mixer:rank=4", "mixer:rank=4", 0, 256, 2 * 256),
        ("{}:halve:by=4,ap", "halve:by=4.0+ap", 2, 0, 0),
    ],
)
def test_preprocessor_parameters_and_macs_are_counted(
    source_path, chain, label, num_fixed, num_parameters, macs
):
    [model] = resolve_models(linear, chain.format(source_path))
    pipeline = model.build(32, 3)
    cost = count_cost(pipeline)
    assert (model.label, pipeline.num_fixed_preprocessors) == (f"linear+{label}", num_fixed)
    assert (cost.parameters, cost.macs) == (192 + num_parameters, 192 + macs)


def test_preprocessor_is_identified_by_code_hash(source_path):
    def get_spec():
        return (
            resolve_models("cnn2", f"{source_path}:Denoiser")[0]
            .resolve_identity(32, 3)[0]
            .preprocessors[0]
            .spec
        )

    original_spec = get_spec()
    assert original_spec.name == "my.py:Denoiser"
    source_path.write_text(f"# a comment{SOURCE}")
    assert get_spec() == original_spec
    source_path.write_text(SOURCE.replace('"same"', '"valid"'))
    assert get_spec().code != original_spec.code


def test_preprocessor_is_rebuilt_with_recorded_options(source_path):
    spec = resolve_preprocessor(f"{source_path}:mixer:rank=4").spec
    stage = resolve_recorded_preprocessor(spec, ["ap", f"{source_path}:mixer"])
    assert stage.build_and_probe(make_probe_frames(2, 32))[0][0].weight.shape == (4, 32)


def test_preprocessor_accepts_python_objects():
    def filters(taps=3):
        return nn.Conv1d(2, 2, taps, padding="same")

    [model] = resolve_models(linear, [partial(filters, taps=5), Preprocessor("declared", filters)])
    assert model.label == "linear+filters:taps=5+declared"
    assert count_cost(model.build(32, 3)).parameters == 192 + 22 + 14


def test_preprocessor_errors_name_the_cause(source_path):
    with pytest.raises(InputError, match="needs the argument 'rank'"):
        resolve_models(linear, f"{source_path}:mixer")
    with pytest.raises(InputError, match="--preprocess"):
        resolve_models(linear, "absent.py:Denoiser")
    with pytest.raises(ContractError, match="one tensor"):
        resolve_models(linear, f"{source_path}:pair")[0].build(32, 3)


VIEWS = ["iq", "unit_rms", "ap", "ap_minmax", "ap_range", "ap_fold", "iq_ap"]


@pytest.mark.parametrize("name", [*VIEWS, "svd_entropy"])
def test_view_gradients_are_finite_and_outputs_unchanged(name):
    frames = make_probe_frames(6, 32)
    frames[0], frames[1], frames[2, 1], frames[3, :, :9], frames[4, :, 3] = 0, 1, 0, 0, 1e-22
    view = resolve_preprocessor(name).build_and_probe(frames)[0]
    output = view(frames.requires_grad_())
    assert torch.equal(output, view(frames.detach()))
    (output * torch.randn_like(output)).sum().backward()
    assert frames.grad.isfinite().all()
    assert frames.grad[2:].flatten(1).any(dim=1).all()


@pytest.mark.parametrize("name", VIEWS)
def test_view_gradients_match_finite_differences(name):
    frames = (100 * make_probe_frames(1, 6)).double().requires_grad_()
    view = resolve_preprocessor(name).build_and_probe(frames)[0]
    assert torch.autograd.gradcheck(view, frames, check_undefined_grad=False)
