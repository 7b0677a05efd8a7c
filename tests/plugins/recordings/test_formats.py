"""Recording formats, and directories of recordings as datasets."""

import hashlib
import json
import struct
import tarfile
import wave
import zlib
from pathlib import Path

import numpy as np
import pytest
import sigmf
import torch
from msgspec.structs import replace
from scipy.io import wavfile

from amcbench import InputError, api
from amcbench_recordings.classification import FrameClassifier
from amcbench_recordings.dataset import read_recordings
from amcbench_recordings.formats import open_recording
from signals import generate_scene, shift_frequency, write_raw, write_sigmf

SAMPLES = 0.3 * generate_scene([(None, 2000), ("QPSK", 4000), (None, 2000)])
INTERLEAVED = SAMPLES.view(float)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_integers(name, dtype, bits, header=b""):
    values = INTERLEAVED * 2 ** (bits - 1) + (128 if dtype == "u1" else 0)
    Path(name).write_bytes(header + values.round().astype(dtype).tobytes())
    return name


def write_wav(name, dtype, bits, channels=2):
    content = Path(write_integers(name, dtype, bits)).read_bytes()
    with wave.open(name, "wb") as file:
        file.setparams((channels, bits // 8, 250_000, 0, "NONE", ""))
        file.writeframes(content)
    return name


def write_wav_with_length(declared_bytes, trailer=b""):
    content = Path(write_wav("a_7100kHz.wav", "<i2", 16)).read_bytes()
    Path("a_7100kHz.wav").write_bytes(
        content[:40] + struct.pack("<I", declared_bytes) + content[44:] + trailer
    )
    return "a_7100kHz.wav"


def write_stereo_audio(right_gain):
    audio = 20_000 * SAMPLES.real
    wavfile.write("a.wav", 48_000, np.c_[audio, right_gain * audio].astype("<i2"))
    return "a.wav"


def write_npy(array):
    np.save("a.npy", array)
    return "a.npy"


def write_portapack():
    Path("BBD_0001.TXT").write_bytes(b"sample_rate=250000\r\ncenter_frequency=433920000\r\n")
    return write_integers("BBD_0001.C16", "<i2", 16)


def write_sdriq(dtype, bits, checksum=zlib.crc32):
    header = struct.pack("<IQQII", 250_000, 433_920_000, 0, bits, 0)
    return write_integers("a.sdriq", dtype, bits, header + struct.pack("<I", checksum(header)))


def write_archive(*stems):
    with tarfile.open("all.sigmf", "w") as archive:
        for index, stem in enumerate(stems):
            write_sigmf(SAMPLES[:: -1 if index else 1], stem=stem, sample_rate=250e3 * (index + 1))
            for suffix in "data", "meta":
                archive.add(f"{stem}.sigmf-{suffix}", f"{stem}/{stem}.sigmf-{suffix}")
    return "all.sigmf"


DIGEST = hashlib.sha512(SAMPLES.astype("<c8").tobytes()).hexdigest()


@pytest.mark.parametrize(
    ("write_file", "options", "sample_rate", "frequency"),
    [
        (lambda: write_integers("a.CS16", "<i2", 16), {}, None, None),
        (lambda: write_integers("a.bin", "i1", 8), {"datatype": "cs8"}, None, None),
        (lambda: write_integers("g001_433.92M_250k.cu8", "u1", 8), {}, 250e3, 433.92e6),
        (lambda: write_integers("g001_433.92M_250k.cu8", "u1", 8), {"sample_rate": 5}, 5, 433.92e6),
        (
            lambda: write_raw(SAMPLES, "gqrx_20250101_120000_433920000_250000_fc.raw"),
            {},
            250e3,
            433.92e6,
        ),
        (
            lambda: write_wav("SDRSharp_20250101_1200Z_433920000Hz_IQ.wav", "<i2", 16),
            {},
            250e3,
            433.92e6,
        ),
        (lambda: write_wav("HackRF_20250101_1200Z_433920kHz_IQ.wav", "u1", 8), {}, 250e3, 433.92e6),
        (lambda: write_wav_with_length(0), {}, 250e3, 7.1e6),
        (lambda: write_wav_with_length(4000), {}, 250e3, 7.1e6),
        (lambda: write_wav_with_length(2**32 - 1), {}, 250e3, 7.1e6),
        (lambda: write_wav_with_length(32_000, b"LIST\4\0\0\0INFO"), {}, 250e3, 7.1e6),
        (lambda: write_integers("x_433.92MHz_250ksps.cu8", "u1", 8), {}, 250e3, 433.92e6),
        (lambda: write_integers("HackRF-2,4GHz-2MSps-1MHz.cs8", "i1", 8), {}, 2e6, 2.4e9),
        (lambda: SAMPLES.tofile("a.cf64") or "a.cf64", {}, None, None),
        (lambda: write_npy(SAMPLES.astype(">c8")), {}, None, None),
        (lambda: write_npy((3e4 * INTERLEAVED).astype("i2").reshape(-1, 2)), {}, None, None),
        (write_portapack, {}, 250e3, 433.92e6),
        (lambda: write_sdriq("<i2", 16), {}, 250e3, 433.92e6),
        (lambda: write_sdriq("<i4", 24), {}, 250e3, 433.92e6),
        (lambda: write_sigmf(SAMPLES, sha512=DIGEST.upper(), num_channels=1.0), {}, 2e5, 433e6),
        (lambda: write_sigmf(SAMPLES).replace("meta", "data"), {}, 2e5, 433e6),
        (lambda: write_archive("one"), {}, 250e3, 433e6),
        (lambda: write_archive("one", "two"), {"member": "one"}, 250e3, 433e6),
    ],
)
def test_open_recording_reads_same_samples_from_every_format(
    write_file, options, sample_rate, frequency
):
    recording = open_recording(Path(write_file()), **options)
    (capture,) = recording.captures
    samples = capture.read(0, capture.num_samples)
    np.testing.assert_allclose(samples * (SAMPLES.std() / samples.std()), SAMPLES, atol=0.01)
    assert (recording.sample_rate, capture.frequency) == (sample_rate, frequency)


@pytest.mark.parametrize(
    ("write_file", "options", "message"),
    [
        (lambda: "absent.cf32", {}, "There is no file"),
        (lambda: write_raw(SAMPLES, "in.bin"), {}, "give --datatype"),
        (lambda: write_raw(SAMPLES), {"datatype": "cs9"}, "No datatype is named 'cs9'. If"),
        (lambda: write_raw(SAMPLES[:0]), {}, "holds no samples"),
        (lambda: write_wav("a.wav", "<i2", 16), {"datatype": "ci16"}, "Leave out --datatype"),
        (lambda: write_wav("a.wav", "<i2", 16, channels=1), {}, "may be audio"),
        (lambda: write_stereo_audio(1), {}, "audio and not I/Q"),
        (lambda: write_stereo_audio(0), {}, "audio and not I/Q"),
        (lambda: write_wav("a.wav", "i1", 8), {}, "may be signed"),
        (lambda: write_npy(SAMPLES.real), {}, "as complex samples"),
        (lambda: write_raw(SAMPLES, "a.npy"), {}, "not a complete NumPy"),
        (lambda: write_raw(SAMPLES, "a.wav"), {}, "not a complete WAV"),
        (lambda: write_sdriq("<i2", 16, checksum=len), {}, "header of a.sdriq is damaged"),
        (lambda: write_archive("one", "two"), {}, "--member: one/one, two/two"),
        (lambda: write_raw(SAMPLES, "in.sigmf-meta"), {}, "not a valid SigMF"),
        (lambda: write_raw(SAMPLES, "in.sigmf"), {}, "not a valid SigMF"),
        (lambda: write_sigmf(SAMPLES, datatype="ri16_le", num_channels=2), {}, "real samples"),
        (lambda: write_sigmf(SAMPLES, sha512="0" * 128), {}, "hash does not match"),
        (lambda: write_sigmf(SAMPLES, sample_rate="fast"), {}, "not a positive number"),
    ],
)
def test_open_recording_rejects_invalid_file_with_cause(write_file, options, message):
    with pytest.raises(InputError, match=message):
        open_recording(Path(write_file()), **options)


def test_annotate_skips_wav_header():
    api.predict(write_wav("a.wav", "<i2", 16), annotate="a.sigmf-meta")
    written = sigmf.fromfile("a.sigmf-meta")
    written.validate()
    np.testing.assert_allclose(written.read_samples(), SAMPLES, atol=1e-4)


def test_predict_accounts_for_dropped_samples_and_retuning():
    captures = [
        {"sample_start": 0, "global_index": 100, "frequency": 433e6},
        {"sample_start": 8000, "global_index": 200_100, "frequency": 433.04e6},
    ]
    name = write_sigmf(np.r_[SAMPLES, shift_frequency(SAMPLES, -0.2)], captures=captures)
    for options in {}, {"tune": 0}:
        segments = api.predict(name, **options).dropna(subset="family")
        np.testing.assert_allclose(segments.start_s, [0.01, 1.01], atol=0.001)
        np.testing.assert_allclose(segments.sample_start, [2000, 10_000], atol=200)
        np.testing.assert_allclose(segments.frequency, 433e6, atol=1000)


def test_capture_names_differ_for_other_recordings_with_one_file_name():
    names = []
    for directory, seed in ("monday", 0), ("copy", 0), ("tuesday", 1):
        Path(directory, "meter").mkdir(parents=True)
        sections = [(None, 3000), ("CPFSK", 5000), (None, 1000)]
        write_raw(generate_scene(sections, seed), f"{directory}/meter/0.cf32")
        names.append(read_recordings(Path(directory), "", False, 5, "recording").groups[0])
    assert names[0] == names[1] != names[2]


def test_run_fine_tunes_bundled_model_on_capture_directory():
    def write_capture(modulation, seed, name):
        sections = [(None, 3000), (modulation, 15_000), (None, 1000)]
        write_raw(
            shift_frequency(
                generate_scene(sections, seed, samples_per_symbol=10 + seed), 0.05 * seed - 0.2
            ),
            name,
        )

    devices = {"doorbell": "PWM", "meter": "CPFSK"}
    for device, modulation in devices.items():
        Path("captures", device).mkdir(parents=True)
        for seed in range(4):
            write_capture(modulation, seed, f"captures/{device}/{seed}.cf32")
    fast_options = {"timing": False, "figures": False, "precision": "float32", "device": "cpu"}
    api.run(dataset="captures", init="scout", recipe="short:batch=16", epochs=4, **fast_options)
    groups, splits = (
        read_recordings(Path("captures"), "", False, 500, "recording").groups,
        api.split("captures"),
    )
    assert len(set(groups)) == 8 == sum(len(set(groups[indices])) for indices in splits)
    for device, modulation in devices.items():
        write_capture(modulation, 9, "new.cf32")
        assert api.predict("new.cf32").label[1] == device
    model = api.load()
    record = model.record
    assert record.data.reader == "recordings"
    for changes, expected in (
        ({"description": ""}, True),
        ({"reader": ""}, True),
        ({"description": "", "reader": "arrays"}, False),
    ):
        model.record = replace(record, data=replace(record.data, **changes))
        assert FrameClassifier(model, torch.device("cpu")).matches_front_end == expected


def test_read_recordings_separates_simultaneous_signals_by_annotation():
    samples = shift_frequency(generate_scene([("PWM", 30_000)], samples_per_symbol=20), 0.2)
    samples += shift_frequency(generate_scene([("CPFSK", 30_000)], samples_per_symbol=20), -0.2)
    annotations = [
        {
            "core:sample_start": 0,
            "core:label": label,
            "core:freq_lower_edge": 433e6 + offset - 1e4,
            "core:freq_upper_edge": 433e6 + offset + 1e4,
        }
        for label, offset in [("keyed", 4e4), ("shifted", -4e4), ("unsure", 0)]
    ]
    frames = read_recordings(Path(write_sigmf(samples, annotations)), "", False, 3, "recording")
    assert list(frames.labels) == ["keyed"] * 3 + ["shifted"] * 3
    ripple = np.hypot(*frames.iq.swapaxes(0, 1)).std(axis=1)
    assert ripple[:3].min() > 0.5 > 0.2 > ripple[3:].max()


def test_read_recordings_rejects_unlabelled_recording():
    write_raw(SAMPLES)
    with pytest.raises(InputError, match=r"in\.cf32 has no class"):
        api.data(".")


def test_read_recordings_prefers_class_directories_to_predicted_annotations():
    def read_labels():
        return list(read_recordings(Path(), "", False, 1, "none").labels)

    paths = [Path("train/doorbell/0.sigmf-meta"), Path("test/remote/0.sigmf-meta")]
    for path in paths:
        path.parent.mkdir(parents=True)
        api.predict(write_raw(SAMPLES, path.with_suffix(".cf32")), annotate=path)
    assert read_labels() == ["remote", "doorbell"]
    for path in paths:
        metadata = json.loads(path.read_text())
        metadata["annotations"][0]["core:label"] = "corrected"
        path.write_text(json.dumps(metadata))
    assert read_labels() == ["corrected"] * 2


def test_read_recordings_names_npy_file_that_it_skips(capsys):
    Path("doorbell").mkdir()
    write_raw(SAMPLES, "doorbell/0.cf32")
    np.save("doorbell/1.npy", SAMPLES)
    assert len(read_recordings(Path(), "", False, 1, "none").labels) == 1
    assert "1.npy" in capsys.readouterr().err


def test_predict_handles_tiny_captures_and_large_values():
    captures = [{"sample_start": start, "frequency": start} for start in (0, 1, 50, 179)]
    segments = api.predict(write_sigmf(2e9 * SAMPLES, captures=captures))
    assert list(segments.label) == ["no signal"] * 4 + ["QPSK", "no signal"]


@pytest.mark.parametrize(
    ("dtype", "correct", "incorrect"), [("u1", "cu8", "ci8"), ("i1", "ci8", "cu8")]
)
def test_predict_warns_of_wrong_signedness(trained, amcbench, dtype, correct, incorrect):
    command = f"predict {write_integers('a.bin', dtype, 8)} --models scout --datatype"
    assert "full scale" not in amcbench(f"{command} {correct}").stderr
    assert f"its datatype is {correct}" in amcbench(f"{command} {incorrect}").stderr


def test_sample_file_rejects_truncation_after_opening():
    recording = open_recording(Path(write_raw(SAMPLES)))
    write_raw(SAMPLES[:100])
    with pytest.raises(InputError, match="shrank"):
        recording.samples.read(0, 1000)
