import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from scipy.special import logsumexp, softmax
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import roc_auc_score
from torch.overrides import TorchFunctionMode

from amcbench import InputError, Scenario, Score, api
from amcbench.inference.scenario_inputs import NativeRecurrence
from amcbench.leaderboard.evaluations import select_scenario_results
from amcbench.leaderboard.load import load_leaderboard
from amcbench.records.store import Store
from amcbench.report.pages.details import render_robustness_page
from manual import extract_code_blocks
from signals import MODEL, generate_frames

TRAINING_DATA = generate_frames(seed=0)
RUN_OPTIONS = {"recipe": "short", "timing": False, "figures": False, "precision": "float32"}


def evaluate_scenario(scenario, model=MODEL, **options):
    return api.evaluate(model, "train.npz", scenario=scenario, seed=0, **options)


def test_scenario_from_a_file_is_stored_tabulated_and_rerun_after_an_edit(amcbench, trained):
    (source,) = (
        code for code in extract_code_blocks("evaluate.md", "python") if "def mute" in code
    )
    Path("my.py").write_text(source)
    command = f"evaluate --models {MODEL} --dataset train.npz --seed 0 --scenario my.py:mute"
    rows = json.loads(amcbench(f"{command} --format json").stdout)
    test_indices = api.split("train.npz").test
    model, frames = api.load(MODEL, seed=0), torch.tensor(TRAINING_DATA.iq[test_indices])
    frames[..., :64] = 0
    predictions = np.array(model.classes)[model(frames).argmax(1)]
    assert [(row["scenario"], row["level"]) for row in rows] == [
        ("my.py:mute", 16),
        ("my.py:mute", 64),
    ]
    assert rows[1]["accuracy"] == pytest.approx(
        np.mean(predictions == TRAINING_DATA.labels[test_indices])
    )
    (table,) = load_leaderboard(Path("leaderboard")).tables
    assert f"| {100 * rows[1]['accuracy']:.1f} |" in render_robustness_page(table)
    assert table.impaired_accuracies == {}
    assert "running" not in amcbench(command).stderr
    Path("my.py").write_text(source.replace("] = 0", "] = 1"))
    assert "running my.py:mute" in amcbench(command).stderr


def test_scenario_gets_new_arguments_at_each_level_and_declares_its_scores(trained):
    def erase(model, frames, labels, gain=(1.0, 2.0)):
        total = frames.abs().sum() * sum(weight.abs().sum() for weight in model.parameters())
        for values in frames, *model.parameters():
            values.zero_()
        return {"loss": gain * total, "draw": torch.rand(1)}

    scenario = Scenario("erase", erase, scores=(Score("loss", "nats", higher_is_better=False),))
    rows = evaluate_scenario(scenario)
    assert rows.loss[1] == 2 * rows.loss[0] > 0
    assert rows.draw[0] == rows.draw[1]
    (table,) = load_leaderboard(Path("leaderboard")).tables
    (result,) = select_scenario_results(table.evaluation_groups)["erase"]
    headline, *_ = result.series.values()
    assert (headline.name, headline.higher_is_better) == ("loss", False)
    assert [score.mean for score in result.get_level_scores("loss")] == list(rows.loss)


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        ("pdg", "Did you mean 'pgd'"),
        ("pgd:psr=loud", "must be a number or a list"),
        ("pgd:steps=0", "must be 1 or more"),
        ("open_set", "Train it with --classes"),
        (lambda model: {}, r"must take \(model, frames, labels\)"),
        (lambda model, frames, labels: 0.5, "must return a dict"),
        (lambda model, frames, labels: {"score": float("nan")}, "one finite number, not nan"),
        (lambda model, frames, labels: {"accuracy": 61.7}, "fraction of at most 1, not 61.7"),
        (lambda model, frames, labels: {"level": 1}, "Rename that score"),
        (lambda model, frames, labels: 1 / 0, r"line \d+: ZeroDivisionError"),
    ],
)
def test_invalid_scenario_is_rejected_and_stores_nothing(trained, scenario, reason):
    with pytest.raises(InputError, match=reason):
        evaluate_scenario(scenario)
    assert Store(Path("leaderboard")).read_results().evaluations == []


def test_attacks_are_stronger_than_noise_of_equal_power(trained):
    rows = evaluate_scenario("fgsm:psr=[-10,-20],pgd:psr=-10,awgn:snr=10")
    assert rows.level.tolist() == [-20, -10, -10, 10]
    _, fgsm, pgd, awgn = rows.accuracy
    assert pgd <= fgsm < awgn == rows.noise_accuracy[2]


@pytest.mark.parametrize(
    "expression", ["x.detach()", "(x * 500).round() / 500", "torch.tensor(x.numpy())"]
)
def test_preprocessor_without_a_gradient_is_named_and_other_scenarios_run(trained, expression):
    Path("stage.py").write_text(
        f"import torch\nclass Mask(torch.nn.Module):\n    def forward(self, x): return {expression}"
    )
    api.run(MODEL, "train.npz", preprocess="stage.py:Mask", epochs=1, out="masked", **RUN_OPTIONS)
    with pytest.raises(
        api.RunError, match=r"preprocessor stage\.py:Mask has no gradient"
    ) as raised:
        evaluate_scenario("pgd,awgn", preprocess="stage.py:Mask", out="masked")
    assert set(raised.value.table.scenario) == {"awgn"}


def test_open_set_matches_scikit_learn_with_a_validation_threshold(trained):
    api.run(MODEL, "train.npz", classes="AM-DSB,BPSK,QAM16", epochs=3, out="open", **RUN_OPTIONS)
    model, split = api.load(MODEL, out="open"), api.split("train.npz")
    with torch.no_grad():
        outputs = model.logits_and_embeddings(torch.tensor(TRAINING_DATA.iq))
    logits, embeddings = (output.double().numpy() for output in outputs)
    labels, is_known = TRAINING_DATA.labels, np.isin(TRAINING_DATA.labels, model.classes)
    training = split.training[is_known[split.training]]
    means = {name: embeddings[training[labels[training] == name]].mean(0) for name in model.classes}
    residuals = embeddings[training] - [means[name] for name in labels[training]]
    covariance = EmpiricalCovariance(assume_centered=True).fit(residuals)
    for name, confidences in {
        "softmax": softmax(logits, axis=1).max(1),
        "energy": logsumexp(logits, axis=1),
        "mahalanobis": -np.min(
            [covariance.mahalanobis(embeddings - mean) for mean in means.values()], 0
        ),
    }.items():
        row = evaluate_scenario(f"open_set:score={name}", out="open").iloc[0]
        assert row.auroc == pytest.approx(
            roc_auc_score(is_known[split.test], confidences[split.test])
        )
        validation = np.sort(confidences[split.validation[is_known[split.validation]]])
        unknown = confidences[split.test[~is_known[split.test]]]
        assert row.fpr95 == np.mean(unknown >= validation[(len(validation) - 1) // 20])
        snr = TRAINING_DATA.snr.max()
        at_snr = split.test[TRAINING_DATA.snr[split.test] == snr]
        assert row.auroc_by_snr[f"{snr:g}"] == pytest.approx(
            roc_auc_score(is_known[at_snr], confidences[at_snr])
        )


def test_cudnn_is_disabled_for_recurrent_layers_only():
    is_enabled = {}

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            is_enabled[func.__name__] = torch.backends.cudnn.enabled
            return func(*args, **kwargs or {})

    layers = torch.nn.GRU(2, 2), torch.nn.LSTM(2, 2), torch.nn.Conv1d(2, 2, 1)
    with Recorder(), NativeRecurrence():
        for layer in layers:
            layer(torch.ones(2, 2, 2))
    assert [is_enabled[name] for name in ("gru", "lstm", "conv1d")] == [False, False, True]


def test_scenario_on_other_data_names_the_missing_training_file(trained):
    def count_validation_frames(model, frames, labels, context):
        return {"count": len(context.load_frames("validation").frames)}

    assert evaluate_scenario(count_validation_frames)["count"][0] == 100
    other_path = generate_frames(seed=1, per_class=10).save("other.npz")
    with pytest.raises(InputError, match=r"needs the training data, train\.npz"):
        api.evaluate(MODEL, other_path, scenario=count_validation_frames, seed=0)


def test_int8_scenario_scores_the_exported_file(amcbench, trained):
    amcbench(f"export --models {MODEL} --seed 0 --int8 --dataset train.npz -o small.onnx")
    float_row, int8_row = evaluate_scenario("onnx,int8").itertuples()
    test_indices = api.split("train.npz").test
    session = onnxruntime.InferenceSession("small.onnx")
    (probabilities,) = session.run(None, {"frames": TRAINING_DATA.iq[test_indices].astype("f4")})
    classes = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    assert int8_row.accuracy == np.mean(
        classes[probabilities.argmax(1)] == TRAINING_DATA.labels[test_indices]
    )
    assert int8_row.bytes == Path("small.onnx").stat().st_size
    assert float_row.accuracy == float_row.unimpaired == pytest.approx(int8_row.accuracy, abs=0.05)
    assert any(
        tensor.data_type == onnx.TensorProto.INT8 and sorted(tensor.dims) == [4, 5]
        for tensor in onnx.load("small.onnx").graph.initializer
    )


ERROR_RATE_SOURCE = """
from amcbench import Scenario, Score
def plain(model, frames, labels): return {"errors": 3}
declared = Scenario("declared", plain, scores=(Score("errors", "", higher_is_better=False),))
"""


def test_scenario_from_a_file_has_a_best_score_only_if_it_declares_the_direction(trained):
    Path("my.py").write_text(ERROR_RATE_SOURCE)
    evaluate_scenario("my.py:plain,my.py:declared")
    api.leaderboard(columns="my.py:plain,my.py:declared", to="table.tex")
    assert r"& 3 & \textbf{3} \\" in Path("table.tex").read_text()
    assert len(api.leaderboard(columns="accuracy", budget="my.py:declared=3")) == 1
    with pytest.raises(InputError, match=r"my\.py:plain has no best value"):
        api.plot("cost", score="my.py:plain")
    with pytest.raises(InputError, match=r"my\.py:plain has no best value"):
        api.leaderboard(columns="my.py:plain", budget="parameters=1M")
