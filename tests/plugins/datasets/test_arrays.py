import os
import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

from amcbench import InputError, cache_dir
from amcbench.data.sources import DataSource
from amcbench_arrays import accepts, layout, read
from amcbench_radioml.reader import accepts as radioml_accepts

IQ = np.random.default_rng(0).integers(-999, 999, (12, 2, 16)).astype(np.float32)
COMPLEX = IQ[:, 0] + 1j * IQ[:, 1]
CODES = np.array([2, 0, 1] * 4)
CLASSES = np.array(["QPSK", "AM-DSB", "π/4"])
NAMES = CLASSES[CODES]
ONE_HOT = np.eye(3)[CODES]
SNR = np.repeat([-4, 6], 6)


def save_npz(path, arrays):
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def save_hdf5(path, arrays, **storage):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            if array.dtype.kind in "UO":
                file.create_dataset(name, data=array.tolist(), dtype=h5py.string_dtype())
            else:
                file.create_dataset(name, data=array, **storage)


def save_v5(path, arrays):
    savemat(path, arrays, appendmat=False, oned_as="column")


def save_v73(path, arrays):
    """Save as MATLAB v7.3 does: axes reversed, text as UTF-16 codes, cells as references."""

    def write_variable(group, name, array):
        array, matlab_class = np.asarray(array), "double"
        if array.dtype.kind == "O":
            cells = [
                write_variable(references, str(len(references)), cell).ref for cell in array.flat
            ]
            array, matlab_class = np.array(cells, h5py.ref_dtype).reshape(array.shape), "cell"
        elif array.dtype.kind == "U":
            width = max(map(len, array.flat))
            array = np.array([list(map(ord, row.ljust(width))) for row in array.flat], np.uint16)
            matlab_class = "char"
        elif array.dtype.kind == "c":
            array = np.rec.fromarrays([array.real, array.imag], names="real,imag")
        group[name] = (array[:, None] if array.ndim == 1 else array).T
        group[name].attrs["MATLAB_class"] = np.bytes_(matlab_class)
        return group[name]

    with h5py.File(path, "w", userblock_size=512) as file:
        references = file.create_group("#refs#")
        for name, array in arrays.items():
            write_variable(file, name, array)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


FORMATS = [save_npz, save_hdf5, save_v5, save_v73]
CONVENTIONS = {
    "documented": {"iq": IQ, "labels": NAMES, "snr": SNR},
    "complex": {"signals": COMPLEX, "modulation": NAMES.astype(object), "SNR_dB": SNR * 1.0},
    "XYZ": {"X": IQ.swapaxes(1, 2), "Y": ONE_HOT, "Z": SNR[:, None], "classes": CLASSES},
    "keras": {"x": IQ[..., None].astype(float), "y": CODES, "snrs": SNR, "mods": CLASSES},
    "int16": {"data": IQ.astype(np.int16), "mods": NAMES, "snrs": SNR[None]},
    "float16": {"captures": IQ.astype(np.float16), "cls": NAMES, "snr": SNR},
    "I and Q": {"I": IQ[:, 0], "Q": IQ[:, 1], "label": NAMES, "snr": SNR},
    "frames last": {
        "frames": IQ.T[None],
        "labels": CODES + 1.0,
        "SNR": SNR,
        "class_names": CLASSES.astype(object),
    },
    "complex columns": {"rx": COMPLEX.T, "Y": ONE_HOT.T, "snr": SNR, "modTypes": CLASSES},
}


def assert_expected(frames):
    np.testing.assert_array_equal(frames.iq[:], IQ)
    assert frames.iq.shape == IQ.shape
    assert frames.labels.tolist() == NAMES.tolist()
    assert frames.snr.tolist() == SNR.tolist()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "renamed"


@pytest.mark.parametrize("save", FORMATS)
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_read_supports_every_convention_in_every_format(path, save, convention):
    save(path, CONVENTIONS[convention])
    assert accepts(path) and not radioml_accepts(path)
    assert_expected(read(path))


@given(st.permutations("ncl"), st.integers(0, 3), st.sampled_from(FORMATS), st.booleans())
def test_read_supports_any_axis_order(tmp_path_factory, order, singleton, save, lazy):
    path = tmp_path_factory.mktemp("order") / "file"
    stored = np.expand_dims(np.einsum(f"ncl->{''.join(order)}", IQ), singleton)
    save(path, {"X": stored, "Y": NAMES, "Z": SNR})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "LAZY_BYTES", 0 if lazy else IQ.nbytes)
        frames = read(path)
    assert_expected(frames)
    np.testing.assert_array_equal(frames.iq[3:4], IQ[3:4])


@pytest.mark.parametrize("save", [save_npz, save_v5, save_v73])
def test_read_stacks_cell_array_of_frames(path, save):
    cells = np.fromiter(COMPLEX, object)
    save(path, {"frames": cells, "labels": NAMES, "snr": SNR})
    assert_expected(read(path))
    cells[3] = cells[3][:9]
    save(path, {"frames": cells, "labels": NAMES})
    with pytest.raises(InputError, match=r"mixed lengths, \[9\] to \[16\]"):
        read(path)


def test_read_supports_structs_records_groups_and_attributes(path):
    save_v5(path, {"set": {"iq": COMPLEX, "labels": NAMES, "snr": SNR}})
    assert_expected(read(path))
    save_npz(path, {"iq": IQ, "labels": NAMES, "meta": {"snr": SNR, "rate": 1e6}})
    assert_expected(read(path))
    table = np.rec.fromarrays([np.strings.encode(NAMES, "utf-8"), SNR], names="mod,snr")
    for save in save_npz, save_hdf5:
        save(path, {"iq": IQ, "meta": table})
        assert_expected(read(path))
    save_hdf5(path, {"all/X": IQ, "all/Y": CODES, "all/Z": SNR})
    with h5py.File(path, "a") as file:
        file["all/Y"].attrs["classes"] = CLASSES.tolist()
    assert_expected(read(path))


def test_read_supports_radioml_example_script_variables(path):
    pairs = np.array(list(zip(NAMES, SNR, strict=True)))
    save_npz(path, {"X": IQ, "lbl": pairs, "mods": CLASSES, "snrs": [-4, 6]})
    assert_expected(read(path))


def test_read_keeps_integer_labels_and_snr_is_optional(path):
    for labels, expected in (
        (CODES * 1.0, CODES),
        (ONE_HOT, CODES),
        (np.eye(2)[CODES % 2], CODES % 2),
    ):
        save_npz(path, {"iq": IQ, "labels": labels, "rate": 1e6})
        frames = read(path)
        assert frames.labels.dtype.kind == "i" and frames.labels.tolist() == expected.tolist()
        assert frames.snr is None
    save_npz(path, {"iq": IQ, "labels": CODES, "snr": 10})
    assert read(path).snr.tolist() == [10] * 12


VALID_ARRAYS = {"X": IQ, "Y": NAMES, "Z": SNR}
AMBIGUOUS_CASES = [
    (VALID_ARRAYS | {"data": IQ + 1}, {"iq": "X"}, "'X' or 'data' could be the frames.*:iq=NAME"),
    (VALID_ARRAYS | {"target": CODES}, {"labels": "Y"}, "could be the labels.*:labels=NAME"),
    (VALID_ARRAYS | {"snr_true": SNR + 3}, {"snr": "Z"}, "could be the SNR.*:snr=NAME"),
    ({"X": IQ, "Y": NAMES, "level": SNR}, {"snr": "level"}, "'level' could be the SNR"),
    ({"a": IQ[:, 0], "b": IQ[:, 1], "Y": NAMES, "Z": SNR}, {"iq": "a+b"}, "nothing is the frames"),
    ({"X": IQ, "kind": NAMES, "Z": SNR}, {"labels": "kind"}, ":labels=NAME"),
    (VALID_ARRAYS | {"X": IQ.reshape(12, 32)}, {"layout": "ncl"}, ":layout=ncl or :layout=nlc"),
    (VALID_ARRAYS | {"X": IQ.swapaxes(1, 2).reshape(12, 32)}, {"layout": "nlc"}, "several ways"),
    (
        VALID_ARRAYS | {"Y": CODES + 1, "classes": np.array([*CLASSES, "FM"])},
        {"first_label": "1"},
        "from 1 to 3.*4 class names.*first_label",
    ),
]


@pytest.mark.parametrize(("arrays", "options", "message"), AMBIGUOUS_CASES)
def test_ambiguous_arrays_raise_until_option_is_set(path, arrays, options, message):
    save_npz(path, arrays)
    with pytest.raises(InputError, match=f"renamed.*{message}"):
        read(path)
    assert_expected(read(path, **options))


def test_layout_of_square_array_is_ambiguous_only_in_matlab_files(path):
    square = COMPLEX[:, :12]
    save_npz(path, {"iq": square, "labels": NAMES})
    np.testing.assert_array_equal(read(path).iq, IQ[..., :12])
    save_v5(path, {"iq": square.T, "labels": NAMES})
    with pytest.raises(InputError, match=":layout=nl or :layout=ln"):
        read(path)
    np.testing.assert_array_equal(DataSource(f"{path}:layout=ln").open().iq[:], IQ[..., :12])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"Y": NAMES[:11], "part": NAMES}, {}, "one label for each frame"),
        ({"Y": CODES + 0.5}, {}, "not all whole numbers"),
        ({"Y": ONE_HOT * 0.9}, {}, "not one-hot at frame 0"),
        ({"Y": np.array([*NAMES[:11].tolist(), np.nan], object)}, {}, "missing"),
        ({"Y": CODES + 5, "classes": CLASSES}, {}, "from 5 to 7"),
        ({"Y": ONE_HOT, "classes": CLASSES[:2]}, {}, "3 columns but there are 2"),
        ({"Z": SNR[:5]}, {}, "named like the SNR.*snr=none"),
        ({"Z": NAMES}, {}, "not all real numbers"),
        ({"X": np.ones((12, 3, 16)), "noise": IQ}, {}, "does not hold I/Q"),
        ({"X": IQ[:0], "Y": NAMES[:0]}, {}, "empty"),
        ({}, {"iq": "absent"}, r"no array or file is named 'absent'.*'X' float32 \[12, 2, 16\]"),
        ({}, {"classes": "nonsense"}, "names already"),
        ({"Y": CODES}, {"classes": "nonsense"}, "named 'nonsense'"),
        ({"take": SNR[:5]}, {"groups": "take"}, "one value for each frame"),
        ({}, {"layout": "nlc"}, "does not fit.*ncl"),
    ],
)
def test_invalid_arrays_error_names_cause(path, change, options, message):
    save_npz(path, VALID_ARRAYS | change)
    with pytest.raises(InputError, match=f"renamed.*{message}"):
        read(path, **options)


@pytest.mark.parametrize("save", FORMATS)
def test_truncated_array_file_error_names_file(path, save):
    save(path, VALID_ARRAYS)
    os.truncate(path, path.stat().st_size // 2)
    assert accepts(path) and not radioml_accepts(path)
    with pytest.raises(InputError, match="renamed is truncated"):
        read(path)


def test_npz_object_arrays_execute_no_code(path, tmp_path):
    class ReducePayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    payloads = np.array([ReducePayload()] * 12)
    save_npz(path, VALID_ARRAYS | {"notes": payloads})
    assert_expected(read(path))
    save_npz(path, VALID_ARRAYS | {"Y": payloads})
    with pytest.raises(InputError, match="could run code"):
        read(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", FORMATS)
@pytest.mark.parametrize("name", ["capture", "recording_id", "Groups"])
def test_captures_are_detected_by_name_and_not_read_as_snr(path, save, name):
    save(path, {"X": IQ, "Y": NAMES, name: np.arange(12) // 2})
    frames = read(path)
    assert (frames.groups.tolist(), frames.snr) == ((np.arange(12) // 2).tolist(), None)
    assert read(path, groups="none").groups is None


@pytest.mark.parametrize(
    ("num_frames", "cause"), [(2 * 10**9, "up to 20,000,000"), (10**7, "never")]
)
def test_hdf5_with_huge_unwritten_dataset_is_rejected(path, num_frames, cause):
    with h5py.File(path, "w") as file:
        file.create_dataset("iq", (num_frames, 2, 128), "f4", chunks=(64, 2, 128))
        file.create_dataset("labels", (num_frames,), "S4", chunks=(4096,))
    with pytest.raises(InputError, match=cause):
        read(path)


def test_matlab_categorical_error_suggests_cellstr(path):
    save_v73(path, VALID_ARRAYS | {"Y": np.arange(6, dtype=np.uint32)})
    with h5py.File(path, "a") as file:
        file["Y"].attrs["MATLAB_object_decode"] = 3
    with pytest.raises(InputError, match="cellstr"):
        read(path)


@pytest.mark.parametrize("chunks", [None, (2000, 1, 1)])
def test_hdf5_large_file_is_read_lazily(path, monkeypatch, chunks):
    for limit in "LAZY_BYTES", "GRAIN_BYTES", "_BLOCK_BYTES":
        monkeypatch.setattr(layout, limit, 1 << 17)
    stored = np.random.default_rng(0).random((2000, 256, 2), np.float32)
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=stored, chunks=chunks)
        file["Y"] = np.arange(2000) % 3
    read(path)
    tracemalloc.start()
    frames = read(path)
    rows = frames.iq[1990:2010]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(rows, stored[1990:].swapaxes(1, 2))
    assert peak < stored.nbytes / 10
    # A rearranged copy is made only if the chunks span many frames.
    assert len(list(cache_dir().rglob("*.copy"))) == (1 if chunks else 0)
