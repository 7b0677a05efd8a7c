import json
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics

from amcbench import Impairment, InputError, Preprocessor, api
from amcbench.inference.export import ExportWrapper
from amcbench.inference.load import find_trained_rows
from amcbench.inference.scoring import match_classes
from amcbench.plugin.registry import get_registry
from amcbench.records.store import Store
from signals import MODEL, generate_frames
from toys import ToyDataset

UNSEEN = generate_frames(seed=1, per_class=40)


def evaluate_arrays(arrays, **options):
    arrays.save("other.npz")
    return api.evaluate(MODEL, "other.npz", seed=0, **options).iloc[0]


def predict_labels(iq):
    loaded_run = find_trained_rows(Path("leaderboard"), MODEL, seed=0).load_best_run()
    return np.array(loaded_run.record.data.classes)[loaded_run.pipeline(torch.tensor(iq)).argmax(1)]


def read_evaluation_files():
    return {path: path.read_bytes() for path in Path("leaderboard/results/evaluations").iterdir()}


def test_class_names_match_across_spellings():
    model_classes = ["QAM16", "AM-DSB", "8PSK", "PAM4", "A+", "A-"]
    data_classes = ["16QAM", "am_dsb", "PSK 8", "4-pam", "QAM61", "AM-DSB-SC", "A+", "a"]
    assert match_classes(data_classes, model_classes) == {
        "16QAM": "QAM16",
        "am_dsb": "AM-DSB",
        "PSK 8": "8PSK",
        "4-pam": "PAM4",
        "A+": "A+",
    }


def test_scores_on_other_classes_agree_with_scikit_learn(trained, amcbench):
    # Mislabel some frames as BPSK and QAM16, so that there are errors to count.
    labels = UNSEEN.labels.copy()
    labels[165:175], labels[40:50] = "BPSK", "QAM16"
    is_shared = np.isin(labels, ["BPSK", "QAM16", "AM-DSB"])
    renamed = {"BPSK": "bpsk", "QAM16": "16-QAM", "AM-DSB": "AM_DSB"}
    row = evaluate_arrays(
        ToyDataset(UNSEEN.iq, np.array([renamed.get(name, "OOK") for name in labels]), UNSEEN.snr)
    )
    labels, predictions = labels[is_shared], predict_labels(UNSEEN.iq[is_shared])
    expected = metrics.precision_recall_fscore_support(
        labels, predictions, labels=list(renamed), average="macro"
    )
    assert 0.5 < row.accuracy == metrics.accuracy_score(labels, predictions) < 0.9
    assert [row.precision, row.recall, row.f1] == pytest.approx(expected[:3])
    assert (row.frames, row.left_out, row.absent) == (is_shared.sum(), ["OOK"], ["AM-SSB", "CPFSK"])
    assert "lacks them: OOK" in amcbench(f"evaluate --models {MODEL} --dataset other.npz").stdout


def test_accuracy_on_training_dataset_matches_the_record(trained, amcbench):
    result = amcbench(f"evaluate --models {MODEL} --dataset train.npz --format json")
    (row,) = json.loads(result.stdout)
    recorded = [run.test.accuracy for run in Store(Path("leaderboard")).read_results().records]
    assert row["accuracy"] == pytest.approx(np.mean(recorded))
    assert (row["model"], row["seeds"], row["frames"], row["seen_frames"]) == (MODEL, 2, 100, 0)


def test_seen_frames_are_left_out_even_when_rescaled_and_rounded(trained):
    old = generate_frames(seed=0)
    iq = (1000 * np.concatenate([old.iq, UNSEEN.iq])).astype(np.float16)
    row = evaluate_arrays(
        ToyDataset(iq, np.r_[old.labels, UNSEEN.labels], np.r_[old.snr, UNSEEN.snr])
    )
    assert (row.frames, row.seen_frames) == (100 + 200, 900)


def test_accuracy_is_invariant_to_scale_and_longer_frames(trained):
    baseline = evaluate_arrays(UNSEEN)
    gains = np.geomspace(1e-3, 1e6, len(UNSEEN.iq))[:, None, None]
    longer = np.concatenate([UNSEEN.iq * gains, np.ones_like(UNSEEN.iq)], axis=2)
    row = evaluate_arrays(ToyDataset(longer, UNSEEN.labels, UNSEEN.snr))
    assert row.accuracy == baseline.accuracy > 0.9
    assert (baseline.adaptations, len(row.adaptations)) == ([], 2)


def test_model_of_unscaled_frames_gets_one_global_gain(trained):
    def randomize_levels(arrays, gain):
        levels = np.random.RandomState(0).uniform(0.95, 1.05, (len(arrays.iq), 1, 1))
        return ToyDataset(arrays.iq * levels * gain, arrays.labels, arrays.snr)

    randomize_levels(generate_frames(seed=0, per_class=100), 1).save("loose.npz")
    api.run(MODEL, "loose.npz", recipe="short", epochs=20, out="loose", timing=False, figures=False)
    baseline, amplified = (
        evaluate_arrays(randomize_levels(UNSEEN, gain), out="loose") for gain in (1, 500)
    )
    assert baseline.adaptations == []
    assert "multiplied by 0.00" in amplified.adaptations[0]
    assert amplified.accuracy == pytest.approx(baseline.accuracy, abs=0.03)


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        (ToyDataset(UNSEEN.iq[..., :64], UNSEEN.labels, UNSEEN.snr), "128 samples.* have only 64"),
        (ToyDataset(UNSEEN.iq, np.arange(200) % 3, UNSEEN.snr), "shares no class name"),
    ],
)
def test_incompatible_dataset_is_rejected_and_results_are_kept(trained, arrays, reason):
    evaluate_arrays(UNSEEN)
    before = read_evaluation_files()
    with pytest.raises(InputError, match=reason):
        evaluate_arrays(arrays, force=True)
    assert read_evaluation_files() == before


def test_sweep_is_saved_once_and_stores_no_path(amcbench, trained):
    command = f"evaluate --models {MODEL} --dataset train.npz --impair"
    rows = json.loads(amcbench(f"{command} --format json").stdout)
    assert len({row["impairment"] for row in rows}) == 7
    by_point = {(row["impairment"], row["level"]): row["accuracy"] for row in rows}
    # The model's features ignore phase, and depend on level.
    assert by_point["phase_rotation", 90] == pytest.approx(rows[0]["unimpaired"], abs=0.011)
    assert by_point["gain", 10] < 0.5
    before = read_evaluation_files()
    assert len(before) == 14
    assert not any(trained.name.encode() in content for content in before.values())
    repeated = amcbench(command)
    mean = np.mean([accuracy for (name, _), accuracy in by_point.items() if name != "gain"])
    assert f"{100 * mean:.1f}" in repeated.stdout.split("Weakest")[1]
    assert read_evaluation_files() == before
    assert json.loads(amcbench(f"{command} --format json --force").stdout) == rows


@pytest.mark.parametrize("rescale", [True, False])
def test_plugin_can_add_an_impairment(trained, monkeypatch, rescale):
    class Clip(torch.nn.Module):
        def __init__(self, at):
            super().__init__()
            self.at = at

        def forward(self, frames):
            return frames.clamp(-self.at, self.at)

    impairment = Impairment("at", (0.003, 1.0), "volts", rescale)
    plugin = Preprocessor("clip", Clip, options={"at": 1.0}, impairment=impairment)
    monkeypatch.setattr(get_registry().preprocessors, "entries", [(plugin, "test")])
    clipped = UNSEEN.iq.clip(-0.003, 0.003)
    if rescale:
        clipped /= np.hypot(clipped[:, :1], clipped[:, 1:]).sum(axis=2, keepdims=True)
    row = evaluate_arrays(UNSEEN, impair="all")
    assert (row.impairment, row.level) == ("clip", 0.003)
    assert row.accuracy == np.mean(predict_labels(clipped) == UNSEEN.labels) < row.unimpaired


def test_impairment_level_and_frame_limit_can_be_set(trained):
    row = evaluate_arrays(UNSEEN, impair="gain:db=0", frames=10)
    assert (row.level, row.frames, row.accuracy, len(row.classes)) == (0, 10, row.unimpaired, 5)
    with pytest.raises(InputError, match="Did you mean 'gain'"):
        evaluate_arrays(UNSEEN, impair="gian")


def test_evaluation_of_replaced_weights_is_ignored(trained):
    evaluate_arrays(UNSEEN)
    ((path, content),) = read_evaluation_files().items()
    assert len(Store(Path("leaderboard")).read_results().evaluations) == 1
    path.write_text(json.dumps({**json.loads(content), "run": "0" * 16, "frames": 1}))
    assert Store(Path("leaderboard")).read_results().evaluations == []
    assert evaluate_arrays(UNSEEN).frames == 200


RUN_OPTIONS = {"recipe": "short", "timing": False, "figures": False, "precision": "float32"}


def test_subsample_scores_match_the_leaderboard(trained):
    leaderboard_row = api.run(
        MODEL, "train.npz", per_cell=50, epochs=1, out="small", **RUN_OPTIONS
    ).iloc[0]
    for data_options in {"dataset": "train.npz"}, {"data": "train.npz"}:
        row = api.evaluate(MODEL, out="small", **data_options).iloc[0]
        assert (row.frames, row.accuracy, row.f1) == (
            leaderboard_row.test_frames,
            leaderboard_row.accuracy,
            leaderboard_row.f1,
        )


def test_non_finite_logits_count_as_errors_and_are_reported(amcbench, trained):
    Path("nan.py").write_text(
        "from net import Moments\nclass Rms(Moments):\n    def forward(self, x):\n"
        "        return super().forward(x) * (x.std((1, 2)) / x.std((1, 2)))[:, None]"
    )
    api.run("nan.py:Rms", "train.npz", epochs=1, out="nan", **{**RUN_OPTIONS, "recipe": "paper"})
    zeroed_class = min(UNSEEN.labels)
    arrays = ToyDataset(
        UNSEEN.iq * (UNSEEN.labels != zeroed_class)[:, None, None], UNSEEN.labels, UNSEEN.snr
    )
    row = api.evaluate("nan.py:Rms", arrays.save("dropped.npz"), out="nan").iloc[0]
    assert (row.accuracy_by_class[zeroed_class], row.unanswered) == (0, 40)
    output = amcbench("evaluate --models nan.py:Rms --dataset dropped.npz --out nan").stdout
    assert "40 frames were not finite" in output


def test_evaluate_predict_and_export_scale_frames_alike(trained):
    def make_two_level_arrays(seed):
        noise = np.random.RandomState(seed).randn(400, 2, 128).astype("f4")
        loud = np.arange(400) % 2
        iq = (0.1 * noise + [[1], [0]]) * (1 + 3 * loud[:, None, None])
        return ToyDataset(iq.astype("f4"), np.array(["quiet", "loud"])[loud], np.zeros(400))

    api.run(
        MODEL, make_two_level_arrays(0).save("levels.npz"), epochs=100, out="levels", **RUN_OPTIONS
    )
    unseen = make_two_level_arrays(1)
    assert evaluate_arrays(unseen, out="levels").accuracy == 1
    exported = ExportWrapper(
        *attrgetter("pipeline", "metadata.model_metadata")(
            find_trained_rows(Path("levels"), MODEL).load_best_run()
        )
    )
    for name, class_index in ("loud", 0), ("quiet", 1):
        iq = unseen.iq[unseen.labels == name]
        assert (exported(torch.tensor(iq)).argmax(1) == class_index).all()
        (iq[:, 0] + 1j * iq[:, 1]).astype("c8").tofile("burst.cf32")
        assert set(api.predict("burst.cf32", MODEL, out="levels", keep_dc=True).guess) == {name}
