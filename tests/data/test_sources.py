import json
import os
import pickle
from itertools import chain

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amcbench import Frames, InputError, cache_dir
from amcbench.data import arrays, loader
from amcbench.data.index import build_index
from amcbench.data.sources import DataSource
from amcbench_arrays import layout
from toys import ToyDataset, make_tones


def build_toy_index(data):
    return build_index(Frames(data.iq, data.labels, data.snr), "toy")


@given(st.integers(0, 1000), st.sampled_from(["<f4", ">f4", "f8"]))
def test_identity_and_order_ignore_row_order_and_dtype(seed, dtype):
    data = make_tones(10)
    other = data.select_frames(np.random.RandomState(seed).permutation(60))
    other = ToyDataset(other.iq.astype(dtype), other.labels.astype("S"), other.snr.astype(dtype))
    first, second = build_toy_index(data), build_toy_index(other)
    assert first.hash_content() == second.hash_content()
    assert np.array_equal(data.iq[first.rows], other.iq[second.rows])


@pytest.mark.parametrize("field", ["iq", "labels", "snr"])
def test_identity_changes_with_content(field):
    data = make_tones(10)
    before = build_toy_index(data).hash_content()
    getattr(data, field).flat[0] = getattr(data, field).flat[-1]
    assert build_toy_index(data).hash_content() != before


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_non_finite_frame_error_names_frame(value):
    data = make_tones(10)
    data.iq = data.iq.astype(float)
    data.iq[17, 1, 3] = value
    with pytest.raises(InputError, match="Frame 17 of toy holds NaN or infinite"):
        build_toy_index(data)


def test_data_command_describes_split_and_suggests_captures(amcbench):
    summary = json.loads(amcbench("data tones.npz --json").stdout)
    assert summary["grouping"] is None and "array named capture" in summary["split_description"]
    np.savez("captures.npz", **vars(make_tones()), capture=np.arange(600) // 10)
    grouped = json.loads(amcbench("data captures.npz --json").stdout)
    assert grouped["split_description"].startswith("Split by capture: each of 60 ")
    assert (grouped["digest"], grouped["test"]) == (summary["digest"], 60)


@pytest.mark.parametrize("input_type", ["frames", "tuple", "tensors"])
def test_source_from_arrays_matches_saved_file(workspace, input_type):
    toy = make_tones()
    inputs = {
        "frames": Frames(toy.iq, toy.labels, toy.snr),
        "tuple": (toy.iq[:, 0] + 1j * toy.iq[:, 1], toy.labels.astype(object), toy.snr.tolist()),
        "tensors": (torch.tensor(toy.iq, requires_grad=True), toy.labels, torch.tensor(toy.snr)),
    }
    source = pickle.loads(pickle.dumps(DataSource.from_argument(inputs[input_type])))
    assert (
        source.open().identity == DataSource.from_argument(workspace / "tones.npz").open().identity
    )
    assert DataSource.from_argument((toy.iq, toy.labels)).open().index.snrs == ()
    with pytest.raises(InputError, match=r"\(iq, labels\)"):
        DataSource.from_argument(toy.iq)


def test_cache_with_zeroed_frames_is_rebuilt_on_read(workspace):
    DataSource("tones.npz").open()
    [path] = cache_dir().rglob("iq.f32")
    content = path.read_bytes()
    path.write_bytes(content[:1000].ljust(len(content), b"\0"))
    rows = np.array([599, 0, 17])
    assert np.array_equal(
        arrays.read_rows(DataSource("tones.npz").open().iq, rows), make_tones().iq[rows]
    )
    assert path.read_bytes() == content


def test_lazy_source_replacement_is_detected(workspace, monkeypatch):
    def save_hdf5(toy):
        with h5py.File("large.h5", "w") as file:
            file["iq"], file["labels"] = toy.iq, toy.labels.astype("S")

    monkeypatch.setattr(layout, "LAZY_BYTES", 0)
    save_hdf5(make_tones())
    data = DataSource("large.h5").open()
    save_hdf5(make_tones().select_frames(np.arange(600)[::-1]))
    with pytest.raises(InputError, match=r"large\.h5 changed during the command"):
        loader.create_loader(data, np.arange(10), torch.device("cpu"))


def test_cache_hit_writes_nothing(workspace):
    def get_mtimes():
        return {path: path.stat().st_mtime_ns for path in cache_dir().rglob("*")}

    DataSource("tones.npz").open()
    for lock in cache_dir().rglob("*.lock"):
        lock.unlink()
    before = get_mtimes()
    assert np.array_equal(DataSource("tones.npz").open().iq[:], make_tones().iq)
    assert get_mtimes() == before


def test_cache_is_reused_until_source_changes(amcbench):
    first, second = amcbench("data tones.npz"), amcbench("data tones.npz")
    assert "Preparing" in first.stderr
    assert (second.stdout, second.stderr) == (first.stdout, "")
    stat = os.stat("tones.npz")  # noqa: PTH116
    make_tones(seed=1).save("tones.npz")
    os.utime("tones.npz", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert amcbench("data tones.npz").stdout != first.stdout


@pytest.mark.parametrize("name", ["iq.f32", "index.npz", "entry.json"])
def test_cache_with_truncated_file_is_rebuilt(workspace, name):
    identity = DataSource("tones.npz").open().identity
    [path] = cache_dir().rglob(name)
    path.write_bytes(path.read_bytes()[:50])
    data = DataSource("tones.npz").open()
    assert data.identity == identity
    assert np.array_equal(data.iq[:], make_tones().iq)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("data synth1Oa", "Did you mean 'synth10a'?"),
        ("data missing.npz", "There is no file missing.npz"),
        ("data nets.py", "not in a format that amcbench reads"),
        ("data empty", "is empty"),
        ("data directory", "is a directory"),
        ("data captures", "CSV files (one frame per line)"),
        ("data --data tones.npz", "--data does not apply"),
    ],
)
def test_invalid_source_error_is_one_line(amcbench, workspace, line, message):
    (workspace / "empty").touch()
    (workspace / "directory").mkdir()
    (workspace / "captures").mkdir()
    (workspace / "captures" / "BPSK.csv").write_text("I,Q\n" + "0.5,-0.5\n" * 200)
    [error] = amcbench(line, code=2).stderr.splitlines()
    assert message in error


@given(st.lists(st.integers(0, 599), min_size=1, max_size=50))
def test_read_rows_preserves_requested_order(rows):
    iq = make_tones().iq
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "BLOCK_BYTES", 1024)
        patch.setattr(arrays, "CHUNK_BYTES", 4096)
        assert np.array_equal(arrays.read_rows(iq, np.array(rows)), iq[rows])


@pytest.mark.parametrize("resident_bytes", [0, 1 << 30])
def test_loader_epoch_yields_each_frame_once_with_its_label(monkeypatch, resident_bytes):
    monkeypatch.setattr(loader, "RESIDENT_BYTES", resident_bytes)
    monkeypatch.setattr(loader, "WINDOW_BYTES", 100 * 256)
    monkeypatch.setattr(loader, "BLOCK_BYTES", 4 * 256)
    iq, rows = make_tones().iq, np.random.RandomState(0).permutation(600)[:500]
    batch_loader = loader.BatchLoader(iq, rows, rows, torch.device("cpu"))
    batches = list(chain.from_iterable(batch_loader.iter_shuffled(32, seed=1)))
    frames, labels = map(torch.cat, zip(*batches, strict=True))
    assert [len(batch) for batch, _ in batches] == [32] * 15 + [20]
    assert sorted(labels.tolist()) == sorted(rows)
    assert np.array_equal(frames, iq[labels])
    assert len(set(labels[:32].numpy() // 100)) > 3, "a batch mixes the cells"
    assert not torch.equal(next(iter(next(batch_loader.iter_shuffled(32, seed=2))))[1], labels[:32])
    assert np.array_equal(torch.cat(list(batch_loader.iter_batches(32))), iq[rows])
