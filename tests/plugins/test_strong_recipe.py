import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from torch import nn

from amcbench import Model, api
from amcbench.data.loader import BatchLoader
from amcbench.records.store import Store
from amcbench.training.backends.eager import EagerBackend
from amcbench.training.methods import filter_augmentations
from amcbench.training.objective import Objective, apply_augmentations
from amcbench.training.optimizers import Optimizers, orthogonalize
from amcbench.training.recipes import count_leading_steps, get_learning_rates
from amcbench.training.trainer import Trainer
from amcbench_recipes import RECIPES
from amcbench_recipes.augmentations import add_noise, roll_frames, rotate_phase
from amcbench_synthetic import CLASSES
from toys import make_tones

AUGMENTATIONS = {"rotate": rotate_phase, "roll": roll_frames, "noise": add_noise}
STRONG = RECIPES["strong"]
AUGMENTED = replace(STRONG, augmentations=("rotate", "roll", "noise"), plain_share=0.25)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def augment_frames(frames, names):
    return apply_augmentations([AUGMENTATIONS[name] for name in names], frames)


def to_complex(frames):
    return torch.complex(*frames.unbind(1)).numpy()


@settings(max_examples=20, deadline=None)
@given(st.sampled_from(["rotate", "roll"]), st.integers(1, 140))
def test_rotate_and_roll_preserve_magnitude_spectrum(name, length):
    frames = torch.randn(8, 2, length)
    augmented = augment_frames(frames, [name])
    assert np.allclose(*(abs(np.fft.fft(to_complex(x))) for x in (frames, augmented)), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "min_unique", "max_unique"), [("rotate", 80, 120), ("roll", 16, 16)]
)
def test_augmentations_are_sampled_per_frame(name, min_unique, max_unique):
    augmented = augment_frames(torch.randn(1, 2, 128).repeat(200, 1, 1), [name])
    assert min_unique <= len(augmented.unique(dim=0)) <= max_unique


def test_noise_applies_to_half_of_frames_and_preserves_mean_magnitude():
    noisy = to_complex(add_noise(torch.full((400, 2, 512), 0.006)))
    assert np.allclose(abs(noisy).mean(1), 0.006 * 2**0.5)
    noise_ratio = noisy.var(1) / abs(noisy.mean(1)) ** 2
    decibels = 10 * np.log10(noise_ratio[noise_ratio > 1e-6])
    assert 170 < len(decibels) < 230
    assert np.allclose(np.percentile(decibels, [10, 50, 90]), [-12.5, -2.5, 7.5], atol=2)


def test_augmentations_map_zero_frames_to_zero():
    assert not augment_frames(torch.zeros(8, 2, 16), AUGMENTED.augmentations).any()


def test_augmentations_do_not_synchronize_with_device():
    frames = torch.empty(4, 2, 128, device="meta")
    assert augment_frames(frames, AUGMENTED.augmentations).shape == frames.shape


@pytest.mark.parametrize(
    "classes",
    [CLASSES, ["OOK", "4ASK", "128APSK", "256QAM", "AM-SSB-WC", "FM", "GMSK", "oqpsk", "AM_LSB"]],
)
def test_augmentation_filter_keeps_all_for_stationary_classes(classes):
    assert filter_augmentations(AUGMENTED, classes) == AUGMENTED


@pytest.mark.parametrize("unknown_class", ["LFM", "FM-up", "chirp", "3", ""])
def test_augmentation_filter_drops_roll_for_unknown_class(unknown_class):
    assert filter_augmentations(AUGMENTED, ["BPSK", unknown_class]).augmentations == (
        "rotate",
        "noise",
    )


def test_schedule_is_triangular_and_ends_without_augmentation():
    recipe = replace(AUGMENTED, epochs=2)
    actual = [*get_learning_rates(recipe, [], 100), *get_learning_rates(recipe, [None], 100)]
    expected = np.interp(np.arange(200) + 0.5, [0, 10, 200], [0, recipe.learning_rate, 0])
    assert np.allclose(actual, expected)
    assert [
        count_leading_steps(0.75, recipe, [None] * num_epochs, 100) for num_epochs in (0, 1)
    ] == [
        100,
        50,
    ]


@pytest.mark.parametrize("shape", [(16, 40), (40, 16), (16, 30)])
def test_orthogonalization_approximates_svd(shape):
    matrices = torch.randn(2, *shape) * torch.tensor([1e-4, 100]).view(2, 1, 1)
    u, _, vt = torch.linalg.svd(matrices, full_matrices=False)
    error = orthogonalize(matrices, torch.float32) - u @ vt
    assert torch.linalg.matrix_norm(error, 2).max() < 0.35


@pytest.mark.parametrize("rank", [1, 3, 64])
def test_orthogonalization_of_wide_matrix_matches_singular_value_iteration(rank):
    matrix = torch.randn(64, rank) * torch.logspace(0, -4, rank) @ torch.randn(rank, 900)
    u, values, vt = torch.linalg.svd(matrix.double(), full_matrices=False)
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = u * values @ vt
    assert (
        orthogonalize(matrix[None], torch.float32)[0] - expected
    ).norm() < 0.01 * expected.norm()


def test_muon_matches_torch():
    initial_values = [torch.randn(16, 40), torch.randn(16, 40), torch.randn(3, 40)]
    parameters, reference_parameters = (
        [nn.Parameter(x.clone()) for x in initial_values] for _ in range(2)
    )
    muon = Optimizers(parameters, replace(STRONG, optimiser="muon"))
    options = {"lr": 0.1, "weight_decay": STRONG.weight_decay}
    references = (
        torch.optim.Muon(reference_parameters[:2], adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(reference_parameters[2:], **options),
    )
    for scale in 1, 100, 0.01:
        for actual, expected in zip(parameters, reference_parameters, strict=True):
            actual.grad = scale * torch.randn_like(actual)
            expected.grad = actual.grad.clone()
        muon.step(0.1)
        nn.utils.clip_grad_norm_(reference_parameters, STRONG.clip_norm)
        for reference in references:
            reference.step()
    for actual, expected, initial in zip(
        parameters, reference_parameters, initial_values, strict=True
    ):
        assert (actual - expected).norm() < 0.03 * (expected - initial).norm()


def small(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, classes))


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    dataset = make_tones(50)
    labels = np.unique(dataset.labels, return_inverse=True)[1]
    loader = BatchLoader(dataset.iq, np.arange(len(labels)), labels, torch.device("cpu"))

    def train_weights(name, report=lambda progress: None, **overrides):
        recipe = replace(AUGMENTED, epochs=3, **overrides)
        transforms = [AUGMENTATIONS[key] for key in recipe.augmentations]
        torch.manual_seed(0)
        objective = Objective(nn.Identity(), small((2, 32), 3), Model("small", small))
        Trainer(
            objective,
            recipe,
            0,
            loader,
            loader,
            tmp_path / name,
            report,
            transforms,
            high_snr_mask=dataset.snr > 0,
        ).fit()
        return nn.utils.parameters_to_vector(objective.parameters())

    def interrupt_after_epoch(progress):
        if progress.finished:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        train_weights("resumed", interrupt_after_epoch)
    assert torch.equal(train_weights("resumed"), train_weights("uninterrupted"))
    assert not torch.equal(train_weights("plain", augmentations=()), train_weights("uninterrupted"))
    assert not torch.equal(
        train_weights("unordered", curriculum=None), train_weights("uninterrupted")
    )


def test_record_lists_applied_augmentations(tmp_path):
    make_tones(20).save(tmp_path / "tones.npz")
    options = {"epochs": 1, "timing": False, "figures": False}
    recipe = "strong:augmentations=rotate+roll+noise"
    api.run([small], tmp_path / "tones.npz", recipe=recipe, out=tmp_path / "out", **options)
    [record] = Store(tmp_path / "out").read_results().records
    assert record.spec.recipe.augmentations == ("rotate", "noise")


@pytest.mark.parametrize("streamed", [False, True])
def test_curriculum_starts_with_high_snr_frames_of_each_class(tmp_path, monkeypatch, streamed):
    if streamed:
        monkeypatch.setattr("amcbench.data.loader.RESIDENT_BYTES", 0)
    labels, snr = np.repeat([0, 1], 200), np.repeat([-8, -6, -4, -2, 0, 2, 4, 6], 50)
    iq = np.random.RandomState(0).randn(400, 2, 32)
    iq[:, 0, 0] = snr
    batch_snrs, train_steps = [], EagerBackend.train_steps

    def record_batch_snrs(self, batches, *arguments):
        batch_snrs.extend(set(frames[:, 0, 0].tolist()) for frames, _ in batches)
        return train_steps(self, batches, *arguments)

    monkeypatch.setattr(EagerBackend, "train_steps", record_batch_snrs)
    options = {"timing": False, "figures": False, "out": tmp_path}
    api.run(small, (iq, labels, snr), recipe="strong:batch=32", device="cpu", **options)
    assert len(batch_snrs) == 4 * 10
    assert set.union(*batch_snrs[:16]) == {-4, -2, 4, 6}
    assert all(batch & {-8, -6, 0, 2} for batch in batch_snrs[16:])


def test_curriculum_is_skipped_without_snr_labels(tmp_path):
    dataset, options = make_tones(50), {"timing": False, "figures": False, "out": tmp_path}
    losses = [
        api.run(small, (dataset.iq, dataset.labels), recipe=recipe, **options).validation_loss[0]
        for recipe in ("strong", "strong:curriculum=0")
    ]
    assert losses[0] == losses[1]
