import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import sigmf
from PIL import Image

from amcbench import InputError, api
from amcbench.records.store import Store
from amcbench_field import PRETRAINED
from amcbench_recordings.formats import open_recording
from amcbench_recordings.spectrogram import draw_spectrogram
from benchmarks import air
from report.factory import make_record
from signals import MODEL, generate_noise, generate_scene, shift_frequency, write_raw, write_sigmf

SECTIONS = [
    (None, 3000),
    ("BPSK", 4000),
    (None, 2000),
    ("AM-DSB", 4000),
    (None, 2000),
    ("QAM16", 8000),
    ("CPFSK", 8000),
    (None, 1000),
]
LABELS = [modulation or "no signal" for modulation, _ in SECTIONS]
STARTS = np.cumsum([0] + [num_samples for _, num_samples in SECTIONS[:-1]])
SCENE = 0.1 * (generate_scene(SECTIONS, snr=17) + 0.4 - 0.3j)


def assert_segments_match_scene(segments, time_scale=1):
    assert list(segments.label) == LABELS
    # Only the model can locate the boundary between two adjacent signals.
    errors = abs(segments.sample_start / time_scale - STARTS)
    assert errors.drop(6).max() < 200 and errors[6] < 1000
    ends = segments.sample_start + segments.sample_count
    assert list(ends) == [*segments.sample_start[1:], len(SCENE) * time_scale]


def test_predict_labels_known_bursts_in_json_and_table(amcbench, trained):
    (trained / "train.npz").unlink()
    command = f"predict {write_sigmf(SCENE)} --models {MODEL}"
    segments = pandas.DataFrame(json.loads(amcbench(f"{command} --format json").stdout))
    assert_segments_match_scene(segments)
    assert list(segments.family.dropna()) == ["psk", "am", "qam", "fsk"]
    np.testing.assert_allclose(segments.start_s, segments.sample_start / 2e5)
    lines = amcbench(command).stdout.splitlines()[1:]
    assert all(label in line for label, line in zip(LABELS, lines, strict=True))


@pytest.mark.parametrize(
    ("modulation", "period", "label", "family"),
    [
        ("PWM", 90, "OOK", "ook"),
        ("PPM", 40, "OOK", "ook"),
        ("wide FSK", 50, "2FSK", "fsk"),
        ("4FSK", 25, "4FSK", "fsk"),
        ("CPFSK", 12, "GMSK", "fsk"),
        ("BPSK", 3, "BPSK", "psk"),
        ("QPSK", 30, "QPSK", "psk"),
        ("QAM16", 5, "QAM", "qam"),
        ("AM-DSB", 4, "AM", "am"),
        ("FM", 9, "FM", "fm"),
        ("OFDM", 3, "OFDM", "ofdm"),
        ("chirp", 7, "chirp", "chirp"),
        ("carrier", 1, "carrier", "carrier"),
    ],
)
def test_bundled_model_classifies_without_options(tmp_path, modulation, period, label, family):
    sections = [(None, 5000), (modulation, 20_000), (None, 5000)]
    samples = shift_frequency(generate_scene(sections, samples_per_symbol=period), -0.21) + 0.1
    path = write_raw(samples, tmp_path / "in.cf32")
    _, segment, _ = api.predict(path, sample_rate=1e6, out=tmp_path).itertuples()
    assert (segment.label, segment.family) == (label, family)
    assert segment.centre == pytest.approx(-210e3, abs=0.1 * segment.bandwidth + 200)
    is_digital = family in ("ook", "fsk", "psk", "qam")
    assert (
        segment.symbol_rate == pytest.approx(1e6 / period, rel=0.01)
        if is_digital
        else not segment.symbol_rate
    )


def test_bundled_model_is_small():
    assert sum(path.stat().st_size for path in PRETRAINED.rglob("*")) < 1e6


def test_predict_announces_only_answering_model_and_never_defaults_to_other_data(amcbench, trained):
    name = write_raw(generate_scene([(None, 2000), ("CPFSK", 6000)]))
    for option, model, label in ("", "scout", "GMSK"), (f"--models {MODEL}", "Moments", "CPFSK"):
        result = amcbench(f"predict {name} {option}")
        (announcement,) = (line for line in result.stderr.splitlines() if "Using" in line)
        assert model in announcement and label in result.stdout


def test_predict_returns_family_if_modulation_order_is_uncertain(trained):
    name = write_raw(
        generate_scene([(None, 2000), *[("QPSK", 700), ("8PSK", 700), ("BPSK", 700)] * 2])
    )
    segment = api.predict(name, "scout").iloc[1]
    assert (segment.label, segment.family) == ("psk", "psk")
    assert api.predict(name, "scout", min_confidence=0).label[1] == segment.guess


@pytest.mark.parametrize("modulation", ["PWM", "wide FSK", "QPSK", "chirp"])
def test_predict_is_unsure_of_signal_unlike_training_data(trained, modulation):
    name = write_raw(generate_scene([(None, 3000), (modulation, 20_000)], samples_per_symbol=30))
    for options in {}, {"tune": 0, "samples_per_symbol": 30}:
        _, segment = api.predict(name, MODEL, **options).itertuples()
        assert (segment.label, segment.reason) == ("unsure", "unlike training")


def test_tune_selects_signal_beside_stronger_signal(trained):
    wide = generate_scene(
        [(modulation, 5 * num_samples) for modulation, num_samples in SECTIONS],
        snr=10,
        samples_per_symbol=40,
    )
    neighbour = 5 * generate_scene([("QPSK", len(wide))], 1, snr=99, samples_per_symbol=40)
    name = write_sigmf(
        shift_frequency(wide, 0.25) + shift_frequency(neighbour, -0.3) + 2, sample_rate=1e6
    )
    (strongest,) = api.predict(name, "scout").itertuples()
    assert (strongest.label, strongest.frequency) == ("QPSK", pytest.approx(432.7e6, abs=2e3))

    segments = api.predict(name, MODEL, tune=250e3, symbol_rate=25e3)
    assert_segments_match_scene(segments, time_scale=5)
    assert (segments.centre[1], segments.symbol_rate[1]) == (250e3, 25e3)
    assert segments.bandwidth[1] == pytest.approx(25e3, rel=0.15)
    for options in {}, {"bandwidth": 24e3}:
        segment = api.predict(name, "scout", tune=250e3, **options).iloc[1]
        assert (segment.label, segment.bandwidth) == ("BPSK", pytest.approx(24e3, rel=0.1))


def test_predict_labels_noise_as_no_signal_despite_noise_class(trained):
    name = write_raw(generate_noise(np.random.RandomState(0), 20_000, 0.8) + 4)
    assert list(api.predict(name, MODEL).label) == ["no signal"]
    assert list(api.predict(name, "scout", keep_dc=True).label) == ["carrier"]


def test_confidence_is_independent_of_signal_length(trained):
    samples = generate_scene([("QAM16", 1024 * 8)], snr=17)
    short_confidence, long_confidence = (
        api.predict(write_raw(np.tile(samples, repeats)), MODEL).confidence[0]
        for repeats in (1, 20)
    )
    assert long_confidence == pytest.approx(short_confidence, abs=0.01)
    (segment,) = api.predict(
        "in.cf32", MODEL, min_confidence=(1 + long_confidence) / 2
    ).itertuples()
    assert (segment.label, segment.guess, segment.reason) == ("unsure", "QAM16", "low confidence")


def test_predict_finds_offset_signal_unless_mistuned(trained):
    name = write_raw(shift_frequency(generate_scene([("BPSK", 9000)], snr=17), 0.1))
    (segment,) = api.predict(name, MODEL).itertuples()
    assert (segment.label, segment.centre) == ("BPSK", pytest.approx(0.1, abs=0.004))
    assert list(api.predict(name, MODEL, tune=-0.2, samples_per_symbol=8).label) == ["no signal"]


def test_tune_tolerates_small_error_for_narrowband_signal(amcbench, trained):
    name = write_raw(
        shift_frequency(generate_scene([(None, 5000), ("PWM", 20_000)], samples_per_symbol=90), 0.1)
    )
    command = f"predict {name} --models scout --sample-rate 0.25M --format json --tune"
    _, segment = json.loads(amcbench(f"{command} 29k").stdout)
    assert (segment["label"], segment["centre"]) == ("OOK", pytest.approx(25e3, abs=300))
    assert [row["label"] for row in json.loads(amcbench(f"{command} 75k").stdout)] == ["no signal"]


def test_predict_reports_transient_as_too_short(tmp_path):
    samples = generate_scene([(None, 20_000)])
    samples[:2000] += 0.8 * np.exp(-np.arange(2000) / 400)
    transient, _ = api.predict(write_raw(samples, tmp_path / "in.cf32"), out=tmp_path).itertuples()
    assert (transient.label, transient.reason) == ("unsure", "too short")


def test_predict_rejects_untrained_seed(tmp_path):
    with pytest.raises(InputError):
        api.predict(write_raw(SCENE, tmp_path / "in.cf32"), out=tmp_path, seed=3)


def test_annotate_writes_new_valid_file_and_keeps_existing_annotations(trained):
    user_annotation = {"core:sample_start": 10_000, "core:sample_count": 5, "core:label": "mine"}
    name = write_sigmf(SCENE, [user_annotation], offset=500)
    before = Path(name).read_bytes()
    segments = api.predict(name, MODEL, annotate="new.sigmf-meta")
    written = sigmf.fromfile("new.sigmf-meta")
    written.validate()
    signal_segments = segments[segments.label != "no signal"]
    expected = [
        (10_000, "mine"),
        *zip(signal_segments.sample_start + 500, signal_segments.label, strict=True),
    ]
    actual = [
        (annotation["core:sample_start"], annotation["core:label"])
        for annotation in written.get_annotations()
    ]
    assert actual == sorted(expected)
    np.testing.assert_array_equal(written.read_samples(), SCENE.astype("c8"))
    with pytest.raises(InputError, match="never replaced"):
        api.predict(name, MODEL, annotate=name)
    assert Path(name).read_bytes() == before

    api.predict(write_raw(SCENE), MODEL, annotate="elsewhere/new.sigmf-meta")
    sigmf.fromfile("elsewhere/new.sigmf-meta").validate()


def test_spectrogram_draws_labels_at_segment_positions(trained):
    api.predict(write_raw(SCENE, "$\\bad{$.cf32"), MODEL, spectrogram="new.png")
    pixels = np.asarray(Image.open("new.png").convert("RGB")).astype(int)
    coloured = np.ptp(pixels[35], axis=1) > 20
    edges = np.flatnonzero(np.diff(coloured))
    fractions = (edges - edges[0]) / (edges[-1] - edges[0])
    np.testing.assert_allclose(fractions, np.array([0, 4, 6, 10, 12, 28]) / 28, atol=0.015)


def test_spectrogram_times_include_dropped_samples(tmp_path):
    captures = [{"sample_start": 0}, {"sample_start": 10_000, "global_index": 210_000}]
    name = write_sigmf(SCENE, captures=captures, stem=tmp_path / "gap")
    format_time = draw_spectrogram(open_recording(Path(name)), [], "").axes[1].xaxis.major.formatter
    assert [format_time(time) for time in (0, 0.04, 0.06)] == ["0", "0.04", "1.06"]


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (SCENE[:100], "", "one frame takes 128"),
        (np.r_[SCENE, np.nan, SCENE], "", "Sample 32,000 of in.cf32 is NaN"),
        (SCENE, "--tune 1000", "Give --sample-rate"),
        (SCENE, "--symbol-rate 1000", "Give --sample-rate"),
        (SCENE, "--bandwidth 1000", "Give --sample-rate"),
        (SCENE, "--sample-rate 2e5 --tune 433e6", "outside the recording"),
        (SCENE, "--sample-rate 2e5 --symbol-rate 1e6", "0.2 samples per symbol"),
        (SCENE, "--sample-rate 2e5 --bandwidth 1e6", "--bandwidth must be from"),
        (SCENE, "--samples-per-symbol nan", "must be above 0"),
    ],
)
def test_predict_rejects_invalid_input_without_writing_files(
    amcbench, trained, samples, options, message
):
    name = write_raw(samples)
    before = set(trained.iterdir())
    outputs = "--annotate new.sigmf-meta --spectrogram new.png --format json"
    result = amcbench(f"predict {name} --models {MODEL} {outputs} {options}", 2)
    assert message in result.stderr
    assert not result.stdout
    assert set(trained.iterdir()) == before


def test_bundled_model_classifies_real_captures(reference_data, capsys, monkeypatch):
    monkeypatch.setattr(air, "find_spec", lambda name: None)
    # air.main reconfigures the logger, which would hide warnings from later tests.
    monkeypatch.setattr(air.log, "handlers", [])
    monkeypatch.setattr(air.log, "propagate", air.log.propagate)
    air.main(str(reference_data))
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()]
    counts = {row[0].strip(): [int(cell) for cell in row[1:]] for row in rows[2:] if row}
    _, num_correct, num_incorrect, _ = counts["all signals"]
    assert num_correct >= 63 and num_incorrect <= 2
    assert counts["noise"] == [5, 5, 0, 0]


def test_load_suggests_bundled_model_for_misspelled_name(tmp_path):
    with pytest.raises(InputError, match="Without training, you can use scout"):
        api.load("scuot", out=tmp_path)
    Store(tmp_path).save_record(make_record("net"))
    with pytest.raises(InputError, match="Did you mean 'scout'"):
        api.load("scuot", out=tmp_path)
