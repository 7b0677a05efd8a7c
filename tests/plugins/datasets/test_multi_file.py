"""Datasets in several files, with sidecar files, or with one record per frame."""

import base64
import io
import json
import os
import pickle
import shutil
import struct
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from scipy.io import savemat

from amcbench import InputError, cache_dir
from amcbench.data.sources import DataSource
from amcbench_arrays import accepts, layout, npy, read, source_files
from amcbench_published import cspb
from amcbench_published.hisarmod import CODES

IQ = np.random.default_rng(0).integers(-999, 999, (12, 2, 64)).astype(np.float32)
COMPLEX = IQ[:, 0] + 1j * IQ[:, 1]
NAMES = np.repeat(["8PSK", "NA", "PAM4"], 4)
SNR = np.tile([-4, 6.5], 6)
ROWS = list(zip(NAMES, SNR, strict=True))


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def save_npy_files(directory, **arrays):
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        np.save(directory / name, array)


def assert_opens(dataset, snr=SNR, labels=NAMES, data=None):
    """Assert that `dataset` loads as IQ, `labels` and `snr`. Return each row's official split."""
    loaded = DataSource.from_argument(dataset, data).open()
    index, inverse_order = loaded.index, np.argsort(loaded.index.rows)
    rows = [IQ[:, 0, :2].tolist().index(start) for start in loaded.iq[:][:, 0, :2].tolist()]
    np.testing.assert_array_equal(loaded.iq[:], IQ[rows])
    assert sorted(rows) == list(range(12))
    assert np.array(index.classes)[index.labels[inverse_order]].tolist() == labels[rows].tolist()
    if snr is None:
        assert index.snrs == ()
    else:
        assert np.array(index.snrs)[index.snr_index[inverse_order]].tolist() == snr[rows].tolist()
    return None if index.parts is None else index.parts[inverse_order][np.argsort(rows)].tolist()


@pytest.mark.parametrize("lazy", [False, True])
def test_official_splits_load_from_directories_or_zip(work_directory, monkeypatch, lazy):
    if lazy:
        monkeypatch.setattr(layout, "LAZY_BYTES", 0)
        monkeypatch.setattr(npy, "ZIPPED_BYTES", 0)
    for index, split_name in enumerate(["train", "validation", "test"]):
        rows = slice(index, None, 3)
        signals = np.asfortranarray(IQ[rows]) if index else IQ[rows].swapaxes(1, 2)
        save_npy_files(
            work_directory / "set" / split_name,
            signals=signals,
            labels=NAMES[rows],
            snrs=SNR[rows, None],
        )
    (work_directory / "set" / "README.txt").write_text("notes")
    for dataset in "set", shutil.make_archive("zipped", "zip", ".", "set"):
        assert assert_opens(dataset) == [0, 1, 2] * 4


@pytest.mark.parametrize("template", ["X_{} y_{} snr_{}", "{}Data {}Labels {}SNR", "X{} Y{} Z_{}"])
def test_official_splits_load_from_one_file(template):
    arrays = {"classes": NAMES[::4]}
    for split_name, rows in ("train", slice(8)), ("test", slice(8, 12)):
        values = IQ[rows], np.arange(12)[rows] // 4, SNR[rows]
        arrays |= dict(zip(template.replace("{}", split_name).split(), values, strict=True))
    np.savez("parts.npz", **arrays)
    assert assert_opens("parts.npz") == [0] * 8 + [2] * 4
    np.savez("column.npz", iq=IQ, labels=NAMES, snr=SNR, split=["train", "val", "Test"] * 4)
    assert assert_opens("column.npz") == [0, 1, 2] * 4


def test_shards_load_per_class_per_frame_or_per_block(work_directory):
    save_npy_files(work_directory / "classes", **{name: IQ[name == NAMES] for name in NAMES[::4]})
    for directory in "matlab", "shards":
        (work_directory / directory).mkdir()
    for index, name in enumerate(NAMES):
        save_npy_files(work_directory / "folders" / name, **{str(index): COMPLEX[index]})
        savemat(f"matlab/frame{name}{index % 4 + 1:03}.mat", {"frame": COMPLEX[index, :, None]})
    for dataset in "classes", "folders", "matlab":
        assert_opens(dataset, snr=None)
    for index in range(3):
        rows = slice(4 * index, 4 * index + 4)
        np.savez(f"shards/{index}.npz", iq=IQ[rows], label=NAMES[4 * index], snr=SNR[rows])
    assert_opens("shards")


def test_sidecar_files_load_and_invalidate_cache_on_change(work_directory):
    save_npy_files(work_directory / "data", x=IQ, y=np.arange(12) // 4, levels=SNR)
    (work_directory / "names.txt").write_text("8PSK\nNA\nPAM4\n")
    dataset = "data/x.npy:labels=y.npy:snr=data/levels.npy:classes=names.txt"
    assert_opens(dataset)
    (work_directory / "names.txt").write_text("8PSK\nFM\nPAM4\n")
    save_npy_files(work_directory / "data", levels=-SNR)
    assert_opens(dataset, -SNR, np.strings.replace(NAMES, "NA", "FM"))
    with pytest.raises(InputError, match=":labels=FILE"):
        DataSource("data/x.npy").open()
    with pytest.raises(InputError, match=r"no array or file is named 'absent\.csv'"):
        DataSource("data/x.npy:labels=absent.csv").open()


TABLES = {
    "plain": "label,snr\n" + "".join(f"{name},{snr}\n" for name, snr in ROWS),
    "european": "\ufeffsep=;\r\nMy frames;\r\n;\r\nModulation;SNR (dB);\r\n"
    + "".join(f'"{name}"; {snr} ;\r\n'.replace(".", ",").replace("-", "−") for name, snr in ROWS),
    "pandas": ",mode,snr\n" + "".join(f"{n},{name},{snr}\n" for n, (name, snr) in enumerate(ROWS)),
    "sorted": "idx\tclass\tsnr\n"
    + "".join(f"{n}\t{NAMES[n]}\t{SNR[n]}\n" for n in range(12)[::-1]),
}


@pytest.mark.parametrize("table", TABLES)
def test_label_table_supports_csv_dialects(work_directory, table):
    np.save("x.npy", COMPLEX)
    for name in "tags.csv", "x_tags.csv":
        (work_directory / name).write_bytes(TABLES[table].encode())
        assert_opens("x.npy" + ":labels=tags.csv" * (name == "tags.csv"))
    (work_directory / "x_tags.csv").write_text(TABLES["plain"].replace("6.5", "7"))
    assert_opens("x.npy", np.ceil(SNR))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLES["plain"].replace("NA,6.5", "NA,").encode(), "line 7 has no value"),
        (TABLES["plain"].replace(".", ",").encode(), "decimals with a point"),
        (TABLES["plain"].encode("utf-16"), "CSV UTF-8"),
        (TABLES["plain"].encode() + b"Total,15\n", "one label for each frame"),
        (TABLES["plain"].replace("NA,6.5", "NA,n/a", 1).encode(), "line 7 has 'n/a' among"),
        (TABLES["plain"].replace("8PSK", "8psk", 1).encode(), "line 2 has '8psk'"),
        (b"snr\n" + b"0\n10\n" * 6, "nothing is the labels"),
        (b"", "no rows"),
    ],
)
def test_label_table_with_invalid_content_is_rejected(work_directory, content, message):
    np.save("x.npy", IQ)
    (work_directory / "tags.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        DataSource("x.npy:labels=tags.csv").open()


def test_torch_files_and_pickles_of_plain_arrays_load(work_directory):
    iq, codes, snr = torch.tensor(IQ), torch.arange(12) // 4, torch.tensor(SNR)
    torch.save({"X": iq, "y": codes, "snr": snr, "classes": NAMES[::4].tolist()}, "dict.pt")
    torch.save(torch.utils.data.TensorDataset(iq, codes, snr), "set.pt")
    torch.save(iq, "lone.pt")
    (work_directory / "names.json").write_text(json.dumps(NAMES[::4].tolist()))
    (work_directory / "dict.pkl").write_bytes(pickle.dumps({"X": IQ, "Y": NAMES, "snr": SNR}))
    (work_directory / "tuple.pkl").write_bytes(pickle.dumps((IQ, NAMES, SNR)))
    for dataset in "dict.pt", "set.pt:classes=names.json", "lone.pt:labels=dict.pt/y":
        assert_opens(dataset)
    for dataset in "dict.pkl", "tuple.pkl":
        assert_opens(dataset)


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_file_executes_no_code(work_directory, zipped):
    class ReducePayload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"X": ReducePayload()}, "bad.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match="could run code"):
        read(work_directory / "bad.pt")
    assert not (work_directory / "ran").exists()


@pytest.mark.parametrize(("key", "snr"), [("{}dB", SNR), ("ota_{}m", None)])
def test_pickle_with_text_snr_key_loads(work_directory, key, snr):
    cells = {
        (str(name), key.format(snr_db)): IQ[(name == NAMES) & (snr_db == SNR)]
        for name, snr_db in ROWS
    }
    (work_directory / "cells.pkl").write_bytes(pickle.dumps(cells))
    assert_opens("cells.pkl", snr)


def test_accepts_rejects_directory_of_recordings(work_directory):
    for name in "a.cu8", "b.cu8", "notes.npy", "index.csv":
        (work_directory / name).write_bytes(b"1,2\n")
    assert not accepts(work_directory)


def save_hisarmod(directory, labels):
    for split_name, rows in ("train", slice(8)), ("test", slice(8, 12)):
        (directory / split_name.title()).mkdir(parents=True, exist_ok=True)
        stem = directory / split_name.title() / split_name
        lines = (",".join(f"{v.real:g}{v.imag:+g}i" for v in frame) for frame in COMPLEX[rows])
        stem.with_name(f"{split_name}_data.csv").write_text("\n".join(lines))
        np.savetxt(f"{stem}_labels.csv", labels[rows], "%d")
        np.savetxt(f"{stem}_snr.csv", SNR[rows])


def test_hisarmod_csv_is_parsed_once(work_directory, monkeypatch):
    monkeypatch.setattr(layout, "LAZY_BYTES", 0)
    names = np.repeat(["QPSK", "256QAM", "PM"], 4)
    save_hisarmod(work_directory / "HisarMod2019.1", np.repeat([10, 61, 54], 4))
    for data in None, shutil.make_archive("zipped", "zip", ".", "HisarMod2019.1"):
        assert assert_opens("hisarmod", SNR, names, data) == [0] * 8 + [2] * 4
    for copy in cache_dir().rglob("*.copy"):
        copy.write_bytes(bytes(copy.stat().st_size))
    assert_opens("hisarmod", SNR, names)
    monkeypatch.setattr(np, "loadtxt", None)
    assert_opens("hisarmod", SNR, names)


def test_hisarmod_matlab_files_load_or_report_ambiguous_numbering(work_directory):
    assert len(set(CODES.values())) == 26
    savemat("train.mat", {"data_save": IQ})
    np.savetxt("train_snr.csv", SNR)
    np.savetxt("train_labels1.csv", np.repeat([1, 6, 25], 4))
    assert_opens("hisarmod", SNR, np.repeat(["QPSK", "4QAM", "PM"], 4), work_directory)
    (work_directory / "train_labels1.csv").rename("train_labels.csv")
    with pytest.raises(InputError, match="Two numberings"):
        DataSource("hisarmod", work_directory).open()


def test_hisarmod_hdf5_copy_loads_from_nested_directory_with_other_data(work_directory):
    directory = work_directory / "slug" / "versions" / "1"
    save_npy_files(directory, unrelated=IQ)
    for split_name, rows in ("train", slice(8)), ("test", slice(8, 12)):
        with h5py.File(directory / f"HisarMod2019{split_name}.h5", "w") as file:
            file["samples"], file["snr"] = IQ[rows], SNR[rows]
            file["labels"] = np.repeat([1, 6, 25], 4)[rows]
    names = np.repeat(["QPSK", "4QAM", "PM"], 4)
    assert assert_opens("hisarmod", SNR, names, work_directory) == [0] * 8 + [2] * 4


def test_full_cache_error_gives_required_and_free_size(work_directory, monkeypatch):
    monkeypatch.setattr(source_files, "disk_usage", lambda _: SimpleNamespace(free=2000))
    with pytest.raises(InputError, match=r"needs 31\.5 MB .* has 2\.0 kB free"):
        source_files.ensure_cached_copy(work_directory, "member", 31_500_000, None)


def test_panoradio_requires_and_loads_tags_file(work_directory):
    np.save("dataset_panoradio_hf.npy", COMPLEX.astype(complex))
    with pytest.raises(InputError, match="labels are missing"):
        DataSource("panoradio").open()
    (work_directory / "dataset_panoradio_hf_tags.csv").write_text(
        TABLES["sorted"].replace("\t", ", ")
    )
    assert_opens("panoradio")


def test_cspb_signals_are_segmented_and_grouped_by_capture(work_directory):
    (work_directory / "Batch_Dir_1").mkdir()
    for index, signal in enumerate(COMPLEX.astype("<c8").reshape(3, -1), 1):
        content = struct.pack("<ii", 2, len(signal)) + signal.tobytes()
        (work_directory / "Batch_Dir_1" / f"signal_{index}.tim").write_bytes(content)
    record = (f"{k}  {NAMES[4 * k - 1]} 8 0.0 0.35 1 1 {k}.5 0.0\n" for k in (3, 1, 2))
    (work_directory / "signal_record.txt").write_text("".join(record))
    assert_opens(f"{work_directory}:length=64", np.repeat([1.5, 2.5, 3.5], 4))
    frames = cspb.read(work_directory, 64)
    assert frames.groups.tolist() == [f"{k} at {k}.5 dB" for k in "111122223333"]
    np.testing.assert_array_equal(frames.iq[3:9], IQ[3:9])


def test_torchsig_labels_come_from_component_signal(work_directory):
    with h5py.File("data.h5", "w") as file:
        for index, (name, snr) in enumerate(ROWS):
            key, signal = str(2 * index), str(2 * index + 1)
            file[f"index/{index}"], file[f"component_signals/{key}"] = key, [signal]
            file[f"data/{key}"], file[f"data/{signal}"] = COMPLEX[index], COMPLEX[index, :9]
            file[f"metadata/{signal}/class_name"] = str(name)
            file[f"metadata/{signal}/snr_db"] = snr
    assert_opens(work_directory)
    (work_directory / "writer_info.yaml").write_text("complete: false\n")
    with pytest.raises(InputError, match="did not finish"):
        DataSource.from_argument(work_directory).open()


def test_torchsig_homogeneous_and_radcom_layouts_load():
    def encode_metadata(name, snr):
        np.save(buffer := io.BytesIO(), snr)
        scalar = {"data": base64.b64encode(buffer.getvalue()).decode()}
        return json.dumps({"items": {"class_name": name, "snr_db": scalar}})

    with h5py.File("data.h5", "w") as file, h5py.File("radcom.h5", "w") as radcom_file:
        file.attrs["format"] = "torchsig-homogeneous"
        file["data"], file["component_offsets"] = IQ, np.arange(13, dtype="u8")
        file["component_metadata"] = [encode_metadata(*row) for row in ROWS]
        for index, name in enumerate(NAMES.tolist()):
            radcom_file[str((name, "SATCOM", "-4", str(index)))] = IQ[index].ravel()
    assert_opens("data.h5")
    assert_opens("radcom.h5", np.full(12, -4), np.strings.add(NAMES, " SATCOM"))
    with h5py.File("data.h5", "a") as file:
        file["component_offsets"][3] = 4
    with pytest.raises(InputError, match="frame 2 holds 2 signals"):
        DataSource("data.h5").open()


@pytest.mark.parametrize(
    "template", ["{c}/snr_{s}", "{c}_{s}dB", "{s}dB/{c}", "{c}/{s}/a", "{c}/{s}"]
)
def test_shard_paths_provide_class_and_snr(work_directory, template):
    with h5py.File("all.h5", "w") as file:
        for name, snr in set(ROWS):
            path, frames = template.format(c=name, s=f"{snr:g}"), IQ[(name == NAMES) & (snr == SNR)]
            (work_directory / "set" / path).parent.mkdir(parents=True, exist_ok=True)
            np.save(work_directory / "set" / f"{path}.npy", frames)
            file[f"set/{path}"] = frames
    assert_opens("set:layout=ncl")
    assert_opens("all.h5:layout=ncl")


def test_pickle_with_snr_before_labels_loads(work_directory):
    cells = {(float(s), str(c)): IQ[(c == NAMES) & (s == SNR)] for c, s in ROWS}
    (work_directory / "cells.pkl").write_bytes(pickle.dumps(cells))
    assert_opens("cells.pkl")
    (work_directory / "tuple.pkl").write_bytes(pickle.dumps((IQ, SNR, NAMES)))
    assert_opens("tuple.pkl")


@pytest.mark.parametrize("header", ["", "index", "id"])
def test_label_table_with_shuffled_index_requires_frame_header(work_directory, header):
    np.save("frames.npy", IQ)
    rows = [f"{n},{c},{s}" for n, (c, s) in enumerate(ROWS)]
    (work_directory / "t.csv").write_text("\n".join([f"{header},label,snr", *rows]))
    assert_opens("frames.npy:labels=t.csv")
    (work_directory / "t.csv").write_text("\n".join([f"{header},label,snr", *rows[::-1]]))
    with pytest.raises(InputError, match="head it 'frame'"):
        assert_opens("frames.npy:labels=t.csv")
    (work_directory / "t.csv").write_text("\n".join(["frame,label,snr", *rows[::-1]]))
    assert_opens("frames.npy:labels=t.csv")
