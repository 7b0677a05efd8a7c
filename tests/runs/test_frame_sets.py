"""Datasets with one name and version, but different frames."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from amcbench import Dataset, Frames, api, hookimpl
from amcbench.data.dataset import LoadedDataset, Origin
from amcbench.data.fingerprint import are_frames_different, compute_data_fingerprint
from amcbench.data.index import build_index
from amcbench.plugin.registry import get_registry
from amcbench.records.frame_sets import identify_frame_sets
from amcbench.records.store import Store
from toys import make_tones

QUICK_OPTIONS = {"recipe": "short", "epochs": 1, "timing": False, "figures": False}


def compute_fingerprint(iq, labels):
    index = build_index(Frames(iq, labels), "test", generated=True)
    return compute_data_fingerprint(LoadedDataset(Origin("test", "generated"), "", iq, index))


@given(st.integers(0, 1000), st.sampled_from([1, 1e3]))
def test_fingerprint_tolerates_rounding_and_detects_other_frames(seed, gain):
    tones = make_tones(per_cell=10, seed=seed)
    iq = gain * tones.iq
    fingerprint = compute_fingerprint(iq, tones.labels)

    def is_different(other_iq):
        return are_frames_different(fingerprint, compute_fingerprint(other_iq, tones.labels))

    assert not is_different(iq.astype(np.float16).astype(np.float32))
    assert is_different(1.02 * iq)
    assert is_different(gain * make_tones(per_cell=10, seed=seed + 1).iq)
    assert is_different(np.concatenate([-iq[:1], iq[1:]]))


@pytest.fixture
def install_tones(workspace, monkeypatch):
    """Return a function that installs version 1 of a dataset, with the noise of `seed`."""

    def install_dataset(seed, gain=1.0, **fields):
        tones = make_tones(seed=seed)
        frames = Frames(np.float32(gain) * tones.iq, tones.labels, tones.snr)
        dataset = Dataset("tones", lambda: frames, version="1", **fields)
        monkeypatch.setenv("AMCBENCH_CACHE", str(workspace / f"cache-{seed}-{gain}"))
        get_registry.cache_clear()
        plugin = SimpleNamespace(amcbench_datasets=hookimpl(lambda: [dataset]))
        get_registry().register_plugin(plugin, "test")

    yield install_dataset
    get_registry.cache_clear()


def list_models_by_table(out="leaderboard"):
    rows = api.leaderboard(out, figures=False)
    return sorted(sorted(group["model"]) for _, group in rows.groupby("table"))


def test_other_frames_train_again_in_another_table(install_tones, records):
    install_tones(seed=0)
    api.run("cumulants", "tones", **QUICK_OPTIONS)
    install_tones(seed=0, gain=1 + 1e-6)
    api.run("cumulants,nets.py:Small", "tones", **QUICK_OPTIONS)
    assert list_models_by_table() == [["cumulants", "nets.py:Small"]]
    install_tones(seed=1)
    for _ in range(2):
        api.run("cumulants", "tones", **QUICK_OPTIONS)
    assert len(records()) == 3
    assert list_models_by_table() == [["cumulants"], ["cumulants", "nets.py:Small"]]


def test_record_without_a_fingerprint_stays_beside_new_runs(install_tones, workspace):
    install_tones(seed=0)
    [table] = api.run("cumulants", "tones", **QUICK_OPTIONS)["table"]
    store = Store(workspace / "leaderboard")
    [record] = store.read_results().records
    store.save_record(replace(record, data=replace(record.data, fingerprint=())))
    rows = api.run("cumulants,nets.py:Small", "tones", **QUICK_OPTIONS)
    assert list(rows["table"]) == [table, table]
    assert len(store.read_results().records) == 2


def test_committed_records_share_a_table_with_the_released_frames_only(request):
    records = Store(request.config.rootpath / "leaderboard").read_results().records
    old = next(record for record in records if record.data.name == "synth10a")
    same = (0.006558, 0.006336, -0.001927, -0.00482, 0.007545, -0.004894, -0.003371, 0.005762)
    new_runs = [
        replace(old, key=key, data=replace(old.data, fingerprint=fingerprint))
        for key, fingerprint in {"0": same[::-1], "1": same}.items()
    ]
    set_ids = identify_frame_sets([old, *new_runs])
    assert set_ids[old.key] == set_ids["1"] == "" != set_ids["0"]


def test_record_stores_the_imitated_dataset_despite_an_older_cache_entry(install_tones):
    install_tones(0)
    api.data("tones")
    install_tones(0, imitates="rml10b", imitation_note="Close.")
    api.run("cumulants", "tones", **QUICK_OPTIONS)
    (record,) = Store(Path("leaderboard")).read_results().records
    assert (record.data.imitates, record.data.imitation_note) == ("rml10b", "Close.")
