"""Properties of every registered model, with its preprocessors."""

import pytest
import safetensors.torch
import torch
from torch import nn

from amcbench import InputError
from amcbench.models.resolve import resolve_model
from amcbench.plugin.registry import get_registry
from amcbench.training.objective import Objective

pytestmark = pytest.mark.parametrize("name", get_registry().models.list_names())
RADIOML_RMS = 0.006


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def generate_noise(num_frames, length=128):
    return RADIOML_RMS * torch.randn(num_frames, 2, length)


def run_backward(model, pipeline, frames, labels):
    objective = Objective(nn.Identity(), pipeline.network, model).train()
    loss, _ = objective(pipeline.preprocess_frames(frames), labels)
    loss.backward()
    return loss


def build_at_min_length(name, lengths, num_classes):
    for length in lengths:
        try:
            return resolve_model(name).build(length, num_classes), length
        except InputError:
            continue
    raise AssertionError(f"{name} accepts none of the lengths {lengths}")


@pytest.mark.parametrize(("length", "num_classes"), [(131, 2), (1024, 24)])
def test_model_supports_other_lengths_and_class_counts(name, length, num_classes):
    with torch.no_grad():
        logits = resolve_model(name).build(length, num_classes)(generate_noise(1, length))
    assert logits.shape == (1, num_classes)
    assert logits.isfinite().all()


def test_model_trains_at_its_min_length(name):
    pipeline, length = build_at_min_length(name, range(1, 129), 3)
    assert run_backward(
        resolve_model(name).model, pipeline, generate_noise(2, length), torch.arange(2)
    ).isfinite()


def test_model_accepts_or_rejects_four_row_view(name):
    try:
        pipeline = resolve_model(f"{name}:view=iq_ap").build(128, 3)
    except InputError as error:
        assert "rows" in str(error)
    else:
        assert pipeline(generate_noise(1)).shape == (1, 3)


@pytest.mark.parametrize("frames", [torch.zeros(1, 2, 128), torch.ones(2, 2, 128)], ids=["0", "1"])
def test_model_outputs_and_gradients_are_finite_on_constant_frames(name, frames):
    candidate = resolve_model(name)
    pipeline = candidate.build(128, 3)
    assert pipeline(frames).isfinite().all()
    assert run_backward(candidate.model, pipeline, frames, torch.arange(len(frames))).isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in pipeline.parameters())


def test_model_is_batch_independent_and_weights_round_trip(name):
    candidate = resolve_model(name)
    pipeline = candidate.build(128, 3)
    # One step moves running statistics and zero weights, so that the round trip must restore them.
    run_backward(candidate.model, pipeline, generate_noise(3), torch.arange(3))
    torch.optim.SGD(pipeline.parameters(), lr=1e-3).step()
    loaded = candidate.build(128, 3)
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(pipeline.state_dict())))
    frames = generate_noise(3) * torch.tensor([1, 100, 0]).view(3, 1, 1)
    with torch.no_grad():
        batched_logits = pipeline.eval()(frames)
        unbatched_logits = torch.cat([pipeline(frame) for frame in frames.split(1)])
        assert torch.equal(loaded(frames), batched_logits)
    torch.testing.assert_close(unbatched_logits, batched_logits, rtol=1e-3, atol=1e-5)


def generate_carriers_and_tones(num_frames, length):
    """Return frames and labels: 0 for an unmodulated carrier, 1 for an amplitude-modulated tone."""
    labels, time = torch.arange(num_frames) % 2, torch.arange(length)
    phase = 0.8 + 0.3 * torch.randn(num_frames, 1) + 0.9 * labels[:, None] * time
    amplitude = 1 + 0.8 * labels[:, None] * torch.sin(0.7 * time + 6 * torch.rand(num_frames, 1))
    frames = amplitude[:, None] * torch.stack([phase.cos(), phase.sin()], 1)
    frames += 0.1 * torch.randn_like(frames)
    return RADIOML_RMS * frames / frames.square().mean((1, 2), keepdim=True).sqrt(), labels


def test_model_learns_from_raw_frames_at_radioml_scale(name):
    model = resolve_model(name).model
    pipeline, length = build_at_min_length(name, (32, 64, 128), 2)
    optimizer = torch.optim.Adam(pipeline.parameters(), lr=1e-3, eps=1e-7)
    test_frames, test_labels = generate_carriers_and_tones(32, length)
    for _ in range(100):
        for _ in range(5):
            optimizer.zero_grad()
            run_backward(model, pipeline, *generate_carriers_and_tones(8, length))
            optimizer.step()
        with torch.no_grad():
            accuracy = (pipeline.eval()(test_frames).argmax(1) == test_labels).float().mean()
        if accuracy >= 0.9:
            break
    assert accuracy >= 0.9
