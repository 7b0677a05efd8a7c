"""Files written by released versions. Never regenerate them: add a directory per new format."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest

from amcbench import api
from amcbench.models.resolve import resolve_model
from amcbench.records.record import Record
from amcbench.records.store import Store, read_file
from toys import make_tones


@pytest.fixture(params=["format1"])
def out(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / "out")


def test_records_timings_and_evaluations_are_readable(out):
    results = Store(out).read_results()
    assert (results.read_errors, len(results.timings), len(results.evaluations)) == ({}, 1, 2)
    [row] = api.leaderboard(out, figures=False).to_dict("records")
    assert (row["model"], row["parameters"], row["accuracy"]) == ("cumulants", 147, 29 / 30)


def test_weights_reproduce_their_accuracy(out, tmp_path):
    data = make_tones().save(tmp_path / "tones.npz")
    rows = api.evaluate("cumulants", data, out=out, force=True)
    assert (rows["frames"][0], rows["accuracy"][0]) == (30, pytest.approx(29 / 30))
    amplified = make_tones()
    amplified.iq *= 2
    rows = api.evaluate("cumulants", amplified.save(data), out=out)
    assert (rows["seen_frames"][0], rows["accuracy"][0]) == (270, pytest.approx(326 / 330))


@pytest.fixture
def project(workspace):
    """Copy the results that commit 1692648 wrote, with their models and data, to `workspace`."""
    return shutil.copytree(Path(__file__).parent / "1692648", workspace, dirs_exist_ok=True)


RUN = "run --dataset tones.npz --recipe short --epochs 3 --threads 1 --out out"
RUN += " --no-figures --no-timing"


def count_seeds_by_model():
    return api.leaderboard("out", figures=False).set_index("model")["seeds"].to_dict()


def test_finished_runs_are_skipped_and_accept_more_seeds(amcbench, project):
    stored = {path: path.read_bytes() for path in project.glob("out/**/*.*")}
    results = Store(Path("out")).read_results()
    assert (results.read_errors, len(results.timings), len(results.evaluations)) == ({}, 3, 2)
    models = "cumulants,nets.py:Small,nets.py:Small:width=6"
    assert "Skipping 3 of 3" in amcbench(f"{RUN} --models {models}").stderr
    Path("nets.py").write_text("# a comment\n" + Path("nets.py").read_text())
    assert "Skipping 3 of 6" in amcbench(f"{RUN} --models {models} --seeds 2").stderr
    assert count_seeds_by_model().items() > {"cumulants": 2, "nets.py:Small": 2}.items()
    assert all(path.read_bytes() == content for path, content in stored.items())
    options = {"dataset": "tones.npz", "out": "out", "impair": "gain", "seed": 0}
    reused, recomputed = (
        api.evaluate("cumulants,nets.py:Small", force=force, **options) for force in (False, True)
    )
    assert reused["accuracy"].tolist() == recomputed["accuracy"].tolist()

    Path("nets.py").write_text(Path("nets.py").read_text().replace("relu", "tanh"))
    assert "Runs to train: 1" in amcbench(f"{RUN} --models nets.py:Small").stderr
    assert count_seeds_by_model()["nets.py:Small"] == 1


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="the key hashes Python 3.14 bytecode")
def test_finished_run_of_a_python_class_is_skipped(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    try:
        small = importlib.import_module("nets").Small
        options = {"recipe": "short", "epochs": 3, "timing": False, "figures": False}
        table = api.run(small, "tones.npz", preprocess="unit_rms", out="python3.14", **options)
    finally:
        del sys.modules["nets"]
    assert table["model"].tolist() == ["Small+unit_rms"]
    assert len(Store(Path("python3.14")).read_results().records) == 1


def test_run_with_wrongly_inferred_arguments_is_retrained(amcbench, project):
    assert "Runs to train: 1" in amcbench(f"{RUN} --models nets.py:wide").stderr
    rows = api.leaderboard("out", figures=False).set_index("model")
    assert rows["parameters"]["nets.py:wide"] == 65 * 16 + 17 * 3


def test_interrupted_run_resumes_to_the_uninterrupted_result(amcbench, project, monkeypatch):
    monkeypatch.setattr("amcbench.runs.execute.MAX_RESTARTS", 0)  # This run does not converge.
    log = amcbench(f"{RUN} --models nets.py:Stopped").stderr
    assert ("epoch 1/" in log, "epoch 2/" in log) == (False, True)
    uninterrupted = read_file(Path("unbroken.json"), Record)
    record = read_file(Store(Path("out")).get_record_path(uninterrupted.spec), Record)
    assert record.validation_loss == pytest.approx(uninterrupted.validation_loss, rel=1e-5)


def test_committed_runs_match_the_current_model_specs():
    for run in Store(Path(__file__).parents[2] / "leaderboard").read_results().records:
        model = resolve_model(run.spec.model.name)
        if model.model.version == "1":
            assert (model.spec, tuple(stage.spec for stage in model.builtin_preprocessors)) == (
                run.spec.model,
                run.spec.preprocessors,
            )
