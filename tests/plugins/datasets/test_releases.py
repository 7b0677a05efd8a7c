import hashlib
import pickle
import tarfile
import zipfile
from dataclasses import replace

import h5py
import numpy as np
import pytest

from amcbench import Frames, InputError, cache_dir
from amcbench.data.sources import DataSource
from amcbench_arrays import layout
from amcbench_radioml.locate import locate_release
from amcbench_radioml.reader import load_release, read
from amcbench_radioml.releases import RELEASES, RML04C, RML10A, RML10B, RML22, RML2018
from amcbench_radioml.verification import get_standing


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_file(path, content=b"\x80\x04}."):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("release", "name"),
    [
        (RML10A, "RML2016.10a_dict.pkl"),
        (RML10A, "RML2016.10a/RML2016.10a_dict_optimized.pkl"),
        (RML10B, "RML2016.10b.dat/RML2016.10b.dat"),
        (RML04C, "2016.04C.multisnr.pkl"),
        (RML10A, "RML2016.10a_dict.dat"),
        (RML22, "RML22.01A"),
        (RML22, "RML22.01A.pkl"),
        (RML22, "rml22/RML22.pickle.01A"),
        (RML2018, "radioml2018/GOLD_XYZ_OSC.0001_1024.hdf5"),
    ],
)
def test_locate_finds_published_names_with_or_without_hint(directory, release, name):
    for other in RELEASES:
        if other is not release:
            write_file(directory / other.files[0])
    path = write_file(directory / name)
    assert (
        locate_release(release, None)
        == locate_release(release, directory)
        == locate_release(release, path.parent)
        == path
    )


@pytest.mark.parametrize("parent", ["datasets/owner/slug", "datasets/owner/slug/versions/1"])
@pytest.mark.parametrize("name", ["RML2016.10a_dict.pkl", "my_rml10a.pkl"])
def test_locate_searches_kaggle_layouts(directory, parent, name):
    path = write_file(directory / parent / name)
    assert locate_release(RML10A, directory) == path


def test_locate_prefers_working_directory_to_downloads(directory):
    downloaded = write_file(cache_dir() / "downloads" / "RML2016.10a.tar.bz2")
    assert locate_release(RML10A, None) == downloaded
    local_path = write_file(directory / "RML2016.10a_dict.pkl")
    assert locate_release(RML10A, None) == local_path


def test_locate_requires_hint_for_renamed_file(directory):
    path = write_file(directory / "sets" / "my_rml10a.pkl")
    write_file(directory / "rml10a_notes.txt", b"notes")
    with pytest.raises(InputError, match="No copy of rml10a"):
        locate_release(RML10A, None)
    assert locate_release(RML10A, directory) == path
    assert locate_release(RML10B, path) == path


def test_locate_prefers_extracted_file_to_archive(directory):
    with zipfile.ZipFile(directory / "archive.zip", "w") as archive:
        archive.writestr("RML2016.10b.dat", b"")
    assert locate_release(RML10B, directory) == directory / "archive.zip"
    write_file(directory / "RML2016.10b.tar.bz2", b"BZh9")
    unpacked = write_file(directory / "RML2016.10b.dat")
    assert locate_release(RML10B, directory) == unpacked


def test_locate_error_lists_files_at_hint(directory):
    write_file(cache_dir() / "downloads" / "RML2016.10a_dict.pkl")  # not a fallback for the hint
    write_file(directory / "RML2016.10b.dat")
    with pytest.raises(InputError, match=r"no file or directory .*absent"):
        locate_release(RML10A, directory / "absent")
    with pytest.raises(InputError, match=r"Found 'RML2016\.10b\.dat'"):
        locate_release(RML10A, directory)
    write_file(directory / "new" / "RML2016.10a_dict.pkl")
    write_file(directory / "old" / "RML2016.10a_dict.pkl")
    with pytest.raises(InputError, match=r"several.*new.*old"):
        locate_release(RML10A, directory)


def make_frames_like(release, classes):
    cells = [(name, snr) for name in classes for snr in release.snrs] * release.per_cell
    labels, snr = map(np.array, zip(*cells, strict=True))
    return Frames(np.zeros((len(cells), 2, release.length), np.float32), labels, snr)


@pytest.fixture
def small_10a():
    """RML10A with 2 frames per cell, and frames that match its fingerprint."""
    release = replace(RML10A, per_cell=2)
    frames = make_frames_like(release, sorted(release.classes[0]))
    frames.iq[:] = (7.31717e-5 / 2 - (0.15494554**2 + 0.16422912**2) / frames.iq.size) ** 0.5
    frames.iq[0, 0, :2] = -0.15494554, 0.16422912
    row = np.flatnonzero((frames.labels == "QPSK") & (frames.snr == 2))[-1]
    frames.iq[row, :, :2] = [-0.00590147, -0.00234582], [-0.00779554, -0.00781637]
    return release, frames, row


def test_standing_depends_on_checksum_shape_and_fingerprint(directory, small_10a):
    release, frames, row = small_10a
    path = write_file(directory / "file", b"content")
    assert get_standing(release, path, frames) == "plausible"
    for algorithm in "md5", "sha256":
        checksum = f"{algorithm}:{hashlib.new(algorithm, b'content').hexdigest()}"
        assert get_standing(replace(release, checksums=(checksum,)), path, frames) == "verified"
    regenerated, attenuated = frames.iq.copy(), frames.iq.copy()
    regenerated[row, 1, 0] *= -1
    attenuated[1:9] = 0
    for changed in (
        replace(frames, iq=regenerated),
        replace(frames, iq=attenuated),
        replace(frames, snr=None),
        replace(frames, snr=frames.snr + 1),
        replace(frames, labels=np.unique(frames.labels, return_inverse=True)[1]),
    ):
        assert get_standing(release, path, changed) == "other"


def test_fingerprint_matches_real_frame(reference_data):
    real = np.load(reference_data / "real" / "real_2016_10a_frames.npz")
    assert (real["mod"][0], real["snr"][0]) == RML10A.fingerprint.cell
    np.testing.assert_allclose(
        real["x"][0, :, :2], RML10A.fingerprint.first_samples, rtol=0, atol=1e-7
    )


def test_standing_rejects_wrong_shape_without_reading_file(directory, small_10a):
    assert {get_standing(release, directory / "absent", small_10a[1]) for release in RELEASES} == {
        "other"
    }


def test_rml22_editions_are_both_plausible(directory):
    release = replace(RML22, per_cell=1)
    assert [len(classes) for classes in release.classes] == [10, 11]
    for classes in release.classes:
        assert get_standing(release, directory, make_frames_like(release, classes)) == "plausible"


def test_rml04c_opens_by_name_and_unequal_classes_are_plausible(directory, cells):
    write_file(directory / "2016.04C.multisnr.pkl", pickle.dumps(cells))
    assert DataSource("rml04c").open().label.startswith("unofficial-rml04c@")
    names = [name for name, size in RML04C.per_cell.items() for _ in range(size)]
    frames = make_frames_like(replace(RML04C, per_cell=1, length=1), names)
    assert len(frames.labels) == 162_060
    assert get_standing(replace(RML04C, length=1), directory, frames) == "plausible"


@pytest.fixture
def rml2018_path(directory, benchmark_writers):
    benchmark_writers["write_2018_layout"](directory / RML2018.files[0], 1)
    return directory / RML2018.files[0]


def test_rml2018_uses_corrected_class_names_by_name_and_by_path(rml2018_path):
    frames = load_release(RML2018, rml2018_path)
    assert frames.labels[::26].tolist()[:6] == ["OOK", "4ASK", "8ASK", "BPSK", "QPSK", "8PSK"]
    assert frames.labels[::26].tolist()[-3:] == ["FM", "GMSK", "OQPSK"]
    assert frames.snr[:26].tolist() == list(range(-20, 32, 2))
    assert get_standing(replace(RML2018, per_cell=1), rml2018_path, frames) == "plausible"
    by_name, by_path = DataSource("rml2018").open(), DataSource(str(rml2018_path)).open()
    assert (by_name.identity, by_name.index.classes) == (by_path.identity, by_path.index.classes)
    assert by_name.origin.standing == "other"


def test_rml2018_checksum_is_computed_once_if_the_size_matches(rml2018_path, monkeypatch):
    frames, content = load_release(RML2018, rml2018_path), rml2018_path.read_bytes()
    checksums = (f"sha256:{hashlib.sha256(content).hexdigest()}",)
    release = replace(RML2018, per_cell=1, checksums=checksums)
    assert get_standing(release, rml2018_path, frames) == "plausible"
    release = replace(release, file_bytes=len(content))
    assert get_standing(release, rml2018_path, frames) == "verified"
    monkeypatch.setattr(hashlib, "file_digest", None)
    assert get_standing(release, rml2018_path, frames) == "verified"


def test_rml2018_misordered_class_names_require_option(rml2018_path):
    correct_labels = load_release(RML2018, rml2018_path).labels
    with h5py.File(rml2018_path, "a") as file:
        file["classes"] = sorted(set(correct_labels.tolist()))
    with pytest.raises(InputError, match="classes=rml2018"):
        load_release(RML2018, rml2018_path)
    assert DataSource(f"{rml2018_path}:classes=rml2018").open().index.classes[0] == "4ASK"


def test_rml2018_archive_is_extracted_once_to_cache(directory, rml2018_path, monkeypatch):
    monkeypatch.setattr(layout, "LAZY_BYTES", 0)
    with tarfile.open(directory / "gold.tar", "w") as archive:
        archive.add(rml2018_path, "../outside.hdf5")
    frames = read(directory / "gold.tar")
    (copy,) = cache_dir().rglob("*.copy")
    mtime_ns = copy.stat().st_mtime_ns
    assert not isinstance(frames.iq, np.ndarray)
    with h5py.File(rml2018_path) as file:
        np.testing.assert_array_equal(frames.iq[5:9], file["X"][5:9].swapaxes(1, 2))
    assert read(directory / "gold.tar").labels[0] == "OOK"
    assert copy.stat().st_mtime_ns == mtime_ns
    assert not (directory.parent / "outside.hdf5").exists()
