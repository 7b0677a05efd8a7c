import bz2
import collections
import gzip
import io
import lzma
import os
import pickle
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import amcbench_arrays
from amcbench import InputError, cache_dir
from amcbench.data.sources import DataSource
from amcbench_arrays import unpickle
from amcbench_radioml.reader import accepts, load_release, read
from amcbench_radioml.releases import RML10A, RML10B


def assert_frames_equal_cells(frames, cells):
    np.testing.assert_array_equal(frames.iq, np.concatenate(list(cells.values())))
    keys = [key for key, cell in cells.items() for _ in cell]
    assert list(zip(frames.labels.tolist(), frames.snr.tolist(), strict=True)) == keys


def make_tar(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


def make_zip(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


CONTAINERS = {
    "bare": lambda data: data,
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "tar": lambda data: make_tar({"a.pkl": data}),
    "tar.bz2": lambda data: bz2.compress(make_tar({"LICENSE.TXT": b"CC", "a.pkl": data})),
    "tar.gz": lambda data: gzip.compress(make_tar({"._a.pkl": b"\0\5\26\7", "./d/a.pkl": data})),
    "tar.xz": lambda data: lzma.compress(make_tar({"a": data})),
    "zip": lambda data: make_zip({"a.dat/": b"", "a.dat/a.dat": data, "classes.txt": b"classes"}),
    "tar.bz2 in zip": lambda data: make_zip({"a.tar.bz2": bz2.compress(make_tar({"a.pkl": data}))}),
}


@pytest.fixture
def save_bytes(tmp_path):
    def save(content, name="renamed"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


@pytest.mark.parametrize("container", CONTAINERS)
def test_read_supports_every_container(save_bytes, cells, container):
    path = save_bytes(CONTAINERS[container](pickle.dumps(cells)))
    assert accepts(path) and not amcbench_arrays.accepts(path)
    assert_frames_equal_cells(read(path), cells)


@pytest.mark.parametrize("protocol", range(6))
def test_read_supports_every_pickle_protocol_and_variant(save_bytes, cells, protocol):
    items = cells.items()
    for variant in (
        dict(reversed(items)),
        collections.OrderedDict(items),
        collections.defaultdict(list, {key: list(cell) for key, cell in items}),
        {(name.encode(), snr): cell.astype(">f8") for (name, snr), cell in items},
        {(np.str_(name), np.int64(snr)): np.asfortranarray(cell) for (name, snr), cell in items},
        {key: cell.swapaxes(1, 2) for key, cell in items},
        {key: cell[:, 0] + 1j * cell[:, 1] for key, cell in items},
        cells | {("FM", 0): np.empty((0, 2, 16))},
    ):
        assert_frames_equal_cells(read(save_bytes(pickle.dumps(variant, protocol))), cells)


def test_python2_pickle_loads_without_third_copy(tmp_path, benchmark_writers):
    rng = np.random.default_rng(0)
    cells = {("BPSK", snr): rng.random((50, 2, 128), np.float32) for snr in range(40)}
    path = tmp_path / "old"
    benchmark_writers["write_python2_pickle"](path, [(*key, cell) for key, cell in cells.items()])
    tracemalloc.start()
    frames = read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_frames_equal_cells(frames, cells)
    assert peak < 2.2 * frames.iq.nbytes  # counts the result's pages before they are touched


def test_python2_pickles_have_same_identity(reference_data):
    names = ["rml10a_py2_proto0.pkl", "rml10a_py2_proto2.pkl", "rml10a_sample.tar.bz2"]
    paths = [reference_data / "formats" / name for name in names]
    expected = dict(sorted(pickle.loads(paths[1].read_bytes(), encoding="latin1").items()))
    for path in paths:
        assert_frames_equal_cells(read(path), expected)
    datasets = [DataSource(str(paths[0])).open(), DataSource("rml10a", paths[1]).open()]
    assert datasets[0].identity == datasets[1].identity
    assert datasets[1].origin.standing == "other"
    assert load_release(RML10B, reference_data / "formats/rml10b_py2_proto0.dat").iq.shape == (
        400,
        2,
        128,
    )


@given(
    npst.arrays(npst.floating_dtypes() | npst.integer_dtypes(), npst.array_shapes(min_side=0)),
    st.integers(0, 5),
    st.randoms(),
)
def test_unpickle_round_trips_arrays(array, protocol, rng):
    array = array.transpose(rng.sample(range(array.ndim), array.ndim))
    actual = np.asarray(unpickle(io.BytesIO(pickle.dumps(array, protocol))))
    np.testing.assert_array_equal(actual, array)


class ReducePayload:
    def __init__(self, *reduce_value):
        self.reduce_value = reduce_value

    def __reduce__(self):
        return self.reduce_value


@pytest.mark.parametrize("protocol", [0, 4])
def test_unpickle_executes_no_code(save_bytes, tmp_path, protocol):
    payload = ReducePayload(os.mkdir, (str(tmp_path / "ran"),))
    for content in payload, {("BPSK", 0): np.array([payload], object)}:
        with pytest.raises(InputError, match=r"renamed.*mkdir.*could run code"):
            read(save_bytes(pickle.dumps(content, protocol)))
    assert not (tmp_path / "ran").exists()


RECONSTRUCT, EMPTY = np.empty(0).__reduce__()[:2]
OBJECT = np.dtype(object)


@pytest.mark.parametrize(
    "payload",
    [
        ReducePayload(np.ndarray, ((1,), OBJECT, b"\1" * 8)),
        ReducePayload(np.int64(0).__reduce__()[0], (OBJECT, b"\1" * 8)),
        ReducePayload(RECONSTRUCT, EMPTY, (1, (1,), OBJECT, False, b"\1" * 8)),
        ReducePayload(RECONSTRUCT, EMPTY, (1, (1000,), OBJECT, False, [1])),
        np.zeros(1, [("field", object)]),
    ],
)
def test_unpickle_rejects_object_arrays_from_bytes(payload):
    with pytest.raises((InputError, TypeError, ValueError)):
        unpickle(io.BytesIO(pickle.dumps(payload)))


def test_archive_read_writes_no_files(save_bytes, cells, tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    path = save_bytes(
        make_tar({"../escaped.pkl": pickle.dumps(cells), f"{tmp_path}/absolute": b"x"})
    )
    assert_frames_equal_cells(read(path), cells)
    assert {file.name for file in tmp_path.rglob("*")} == {"inner", "renamed"}
    assert not list(cache_dir().iterdir())


@pytest.mark.parametrize("container", CONTAINERS)
def test_truncated_container_error_names_file(save_bytes, cells, container):
    content = CONTAINERS[container](pickle.dumps(cells))
    with pytest.raises(InputError, match="renamed is truncated"):
        read(save_bytes(content[: len(content) // 3]))


def test_archive_bit_flip_is_detected(save_bytes, cells):
    content = bytearray(gzip.compress(make_tar({"a.pkl": pickle.dumps(cells)}), compresslevel=0))
    content[2000] ^= 1
    with pytest.raises(InputError, match="damaged"):
        read(save_bytes(content))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>", "not a pickle.*DOCTYPE"),
        (make_zip({"notes.txt": b"x"}), "no pickle.*notes.txt"),
        (pickle.dumps([1, 2]), "pickle is not a dict"),
        (pickle.dumps({}), "no frames"),
        (pickle.dumps({"X": np.ones(3)}), "nothing is the frames.*'X'"),
        (pickle.dumps({("A", 0): np.ones((4, 3, 8))}), r"\[4, 3, 8\], not frames"),
        (pickle.dumps({("A", 0): np.ones((4, 2, 8)), ("B", 0): np.ones((4, 2, 9))}), "mixed"),
        (pickle.dumps({("A", 0): [np.ones((2, 8)), np.ones((2, 9))]}), "mixed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_file_error_names_cause(save_bytes, content, cause):
    with pytest.raises(InputError, match=f"renamed.*{cause}"):
        load_release(RML10A, save_bytes(content))


def test_archive_with_several_datasets_requires_member(save_bytes, cells):
    other = pickle.dumps({("FM", 0): np.ones((3, 2, 8))})
    path = save_bytes(
        make_zip({"RML2016.10b.dat": other, "d/RML2016.10a_dict.pkl": pickle.dumps(cells)})
    )
    with pytest.raises(InputError, match=r"10b\.dat.*10a_dict\.pkl.*member=NAME"):
        read(path)
    with pytest.raises(InputError, match="no data file named 'absent'"):
        read(path, member="absent")
    assert_frames_equal_cells(read(path, member="RML2016.10a_dict.pkl"), cells)
    assert_frames_equal_cells(load_release(RML10A, path), cells)
