import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amcbench import InputError, api
from amcbench.data.statistics import compute_fingerprints, find_scaling, match_fingerprints
from amcbench.inference.calibration import fit_temperature
from amcbench.inference.load import find_trained_rows
from signals import CLASSES, MODEL, generate_frames

NOISE = np.random.RandomState(0).randn(300, 2, 64) * np.geomspace(1, 9, 300)[:, None, None]
LEVELS_BY_MEASURE = {
    "mean_magnitude": np.hypot(*NOISE.swapaxes(0, 1)).mean(axis=1),
    "rms": np.linalg.norm(NOISE, axis=(1, 2)) / 8,
    "peak_magnitude": np.hypot(*NOISE.swapaxes(0, 1)).max(axis=1),
    "peak_component": abs(NOISE).max(axis=(1, 2)),
}
RUN_OPTIONS = "--dataset train.npz --recipe short --no-figures --no-timing --precision float32"


@given(st.sampled_from(sorted(LEVELS_BY_MEASURE)), st.floats(1e-20, 1e20))
def test_scaling_is_detected_and_reproduced(measure, level):
    scaled = torch.tensor(
        level * NOISE / LEVELS_BY_MEASURE[measure][:, None, None], dtype=torch.float32
    )
    scaling = find_scaling(scaled)
    assert (scaling.measure, scaling.per_frame) == (measure, True)
    np.testing.assert_allclose(scaling.normalize_frames(torch.tensor(NOISE)), scaled, rtol=1e-5)


def test_unscaled_frames_have_only_a_typical_level():
    scaling = find_scaling(torch.tensor(NOISE))
    assert not scaling.per_frame
    assert scaling.level == pytest.approx(np.median(LEVELS_BY_MEASURE["rms"]))


@given(st.floats(0.2, 5))
def test_temperature_corrects_overconfidence(factor):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 5, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    assert fit_temperature(factor * logits, labels) == pytest.approx(factor, rel=0.06)


def test_temperature_limits_confidence_on_ten_correct_predictions():
    logits = torch.tensor([[9.0, 0.0]] * 10)
    temperature = fit_temperature(logits, torch.zeros(10, dtype=torch.long))
    assert (logits / temperature).softmax(1)[0, 0] == pytest.approx(11 / 12, abs=1e-4)


def test_fingerprints_match_copies_but_not_other_frames_of_one_carrier():
    carriers = 1 + 0.01 * np.random.RandomState(0).randn(4000, 2, 128)
    references = compute_fingerprints(carriers[:2000])
    copies = compute_fingerprints((37 * carriers[:2000]).astype(np.float16))
    assert match_fingerprints(copies, references).all()
    assert not match_fingerprints(compute_fingerprints(carriers[2000:]), references).any()


def test_weights_describe_the_model_without_its_data(trained):
    (trained / "train.npz").unlink()
    metadata = (
        find_trained_rows(trained / "leaderboard", MODEL).load_best_run().metadata.model_metadata
    )
    assert (list(metadata.classes), metadata.frame_length) == (CLASSES, 128)
    assert metadata.scaling.measure == "mean_magnitude"
    assert metadata.scaling.level == pytest.approx(1 / 128)


def test_seed_defaults_to_the_best_on_validation(trained):
    paths = sorted((trained / "leaderboard/results").glob("*.json"))
    for path in paths:
        record = json.loads(path.read_text())
        record["validation"]["accuracy"] = 0.8 + 0.1 * record["spec"]["seed"]
        path.write_text(json.dumps(record))

    def get_selected_seed(**options):
        return (
            find_trained_rows(trained / "leaderboard", MODEL, **options)
            .load_best_run()
            .record.spec.seed
        )

    assert (get_selected_seed(), get_selected_seed(seed=0)) == (1, 0)
    with pytest.raises(InputError, match=r"no seed 7\. Choose --seed from: 0, 1"):
        get_selected_seed(seed=7)


def test_ambiguous_rows_and_tables_are_listed_and_can_be_selected(amcbench, trained):
    directory = trained / "c++code"
    directory.mkdir()
    (trained / "net.py").rename(directory / "net.py")
    model = f"c++code/{MODEL}"
    generate_frames(seed=1, per_class=20).save("other.npz")
    amcbench(f"run --models {model} {RUN_OPTIONS} --epochs 30 --preprocess gain:db=-1")
    assert f"{MODEL}+gain:db=-1.0" in amcbench("export", 2).stderr
    assert "give its file with --models" in amcbench("evaluate --dataset other.npz", 2).stderr
    for name in f"{model}+gain:db=-1", f"{model} --preprocess gain:db=-1":
        result = amcbench(f"evaluate --dataset other.npz --format json --models {name}")
        assert [row["model"] for row in json.loads(result.stdout)] == [f"{MODEL}+gain:db=-1.0"]

    amcbench(f"run --models {model} {RUN_OPTIONS} --epochs 1 --dataset other.npz")
    error_output = amcbench(f"evaluate --dataset other.npz --models {model}", 2).stderr
    assert "--trained-on train.npz@" in error_output
    assert list(api.evaluate(model, "other.npz", trained_on="train.npz").seeds) == [2]


def test_missing_or_corrupt_weights_error_explains_retraining(amcbench, trained):
    first, second = (trained / "leaderboard/checkpoints").glob("*.safetensors")
    first.unlink()
    result = amcbench(f"evaluate --models {MODEL} --dataset train.npz --format json", 2)
    assert json.loads(result.stdout)[0]["seeds"] == 1
    hint = "Name the --out that holds them, or repeat its `amcbench run` command with --force."
    assert hint in result.stderr
    second.write_bytes(second.read_bytes()[:500])
    assert "is damaged" in amcbench(f"export --models {MODEL}", 2).stderr
