"""Live input: pipes, arrays, drift, and bursts beyond the work budget."""

import json
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from amcbench import InputError, api
from amcbench.cli import main
from amcbench_recordings import budget, formats, segments, streams, tracking
from amcbench_recordings.recording import decode_samples
from signals import generate_burst, generate_noise, generate_scene, shift_frequency, write_raw

SECTIONS = [(None, 5000), ("BPSK", 8000), (None, 6000), ("wide FSK", 12_000), (None, 3000)]
SCENE = (0.2 * generate_scene(SECTIONS, samples_per_symbol=20)).astype("c8")
FAMILIES = ["psk", "fsk"]
pytestmark = pytest.mark.usefixtures("workspace")


def to_cu8(samples):
    return (128 + 128 * samples.astype("c8").view("f4")).round().astype("u1").tobytes()


def invoke_predict(line, content=None, code=0):
    result = CliRunner().invoke(main, ["predict", *line.split()], content, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def parse_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_rows_cover(rows, num_samples):
    ends = [row["sample_start"] + row["sample_count"] for row in rows]
    assert [0, *ends] == [*(row["sample_start"] for row in rows), num_samples]


@pytest.fixture
def small_blocks(monkeypatch):
    """Scale the blocks down by 16, so that a short signal takes many."""
    for name in "_BLOCK_SAMPLES", "_MAX_PENDING_SAMPLES", "_CONTEXT_SAMPLES", "_BUFFER_SAMPLES":
        monkeypatch.setattr(segments, name, getattr(segments, name) // 16)
    monkeypatch.setattr(tracking, "_WINDOW_SAMPLES", tracking._WINDOW_SAMPLES // 16)


def test_predict_gives_same_rows_for_file_pipes_and_arrays():
    expected = api.predict(write_raw(SCENE))
    assert list(expected.family.dropna()) == FAMILIES
    os.mkfifo("pipe.cf32")
    writer = threading.Thread(target=lambda: Path("pipe.cf32").write_bytes(SCENE.tobytes()))
    writer.start()
    chunks = iter(np.split(SCENE, [0, 1, 777, 20_000]))
    for recording in "pipe.cf32", SCENE, chunks, np.stack([SCENE.real, SCENE.imag]):
        assert api.predict(recording).equals(expected)
    writer.join()
    assert (
        invoke_predict("- --datatype cf32 --format json", SCENE.tobytes()).stdout
        == invoke_predict("in.cf32 --format json").stdout
    )


def test_standard_input_defaults_to_cu8_and_rejects_other_bytes():
    rows = parse_lines(invoke_predict("- --format jsonl", to_cu8(SCENE)).stdout)
    assert [row["family"] for row in rows if row["family"]] == FAMILIES
    for dtype, scale in ("i1", 128), ("<i2", 32768), ("<f4", 1):
        content = (scale * SCENE.view("f4")).astype(dtype).tobytes()
        assert "give --datatype" in invoke_predict("-", content, code=2).stderr
    assert "no samples in standard input" in invoke_predict("-", b"", code=2).stderr
    assert "one file" in invoke_predict("- --annotate a.sigmf-meta", b"", code=2).stderr


@pytest.mark.parametrize("amplitude", [0.05, 0.95])
@pytest.mark.parametrize("frequency", [0, 0.3])
def test_continuous_signal_is_accepted_as_cu8_only_if_it_is_cu8(amplitude, frequency):
    samples = shift_frequency(generate_scene([("CPFSK", 8192)], snr=40), frequency)
    samples = (amplitude * samples).astype("c8")

    def require_cu8(content):
        formats.require_cu8(decode_samples(np.frombuffer(content, "u1"), "pipe", 0), "pipe")

    require_cu8(to_cu8(samples))
    for dtype, scale in ("i1", 128), ("<i2", 32768), ("<f4", 1):
        with pytest.raises(InputError, match="give --datatype"):
            require_cu8((scale * samples.view("f4")).astype(dtype).tobytes())


def test_named_pipe_takes_sample_rate_and_frequency_from_its_name():
    name = "g001_433.92M_250k.cf32"
    expected = api.predict(write_raw(SCENE, name))
    Path(name).unlink()
    os.mkfifo(name)
    with pytest.raises(InputError, match="--member"):
        api.predict(name, member="a")
    threading.Thread(target=lambda: Path(name).write_bytes(SCENE.tobytes()), daemon=True).start()
    assert api.predict(name).equals(expected)
    assert expected.frequency[1] == pytest.approx(433.92e6, abs=1e3)


def test_predict_accepts_64_bit_integers_empty_chunks_and_iterator_of_paths():
    pairs = (1000 * SCENE.view("f4")).astype(np.int64).reshape(-1, 2)
    write_raw(SCENE)
    for recording in pairs, [np.array([]), SCENE[:9], [], SCENE[9:]], Path().glob("*.cf32"):
        assert list(api.predict(recording).family.dropna()) == FAMILIES
    with pytest.raises(InputError, match="mixes paths with ndarray"):
        api.predict(["in.cf32", SCENE])


def test_predict_reads_rounding_error_as_zeros():
    assert list(api.predict(1e-22 * SCENE).label) == ["no signal"]
    padded = np.r_[1e-17 * generate_noise(np.random.RandomState(0), 20_000), SCENE]
    assert api.predict(padded).equals(api.predict(np.pad(SCENE, (20_000, 0))))


def test_symbol_rate_without_sample_rate_is_in_cycles_per_sample():
    assert api.predict(SCENE, symbol_rate=1 / 16).symbol_rate[1] == 1 / 16


@pytest.mark.parametrize(
    ("recording", "message"),
    [
        (SCENE.real, "is not I/Q"),
        (SCENE[:0], "no samples"),
        ([], "is empty"),
        (3, "not int"),
        ([SCENE, SCENE * np.nan], "Sample 34,000 of the input is NaN"),
    ],
)
def test_predict_rejects_invalid_arrays(recording, message):
    with pytest.raises(InputError, match=message):
        api.predict(recording)


def test_predict_names_file_of_each_row_if_there_are_several():
    names = [write_raw(SCENE[:18_000], "a.cf32"), write_raw(SCENE[18_000:], "b.cf32")]
    rows = api.predict(names).dropna(subset="family")
    assert (list(rows.file), list(rows.family)) == (names, FAMILIES)
    text = invoke_predict("a.cf32 b.cf32").stdout
    assert text.index("a.cf32") < text.index("psk") < text.index("b.cf32") < text.index("fsk")
    assert not invoke_predict("a.cf32 absent.cf32", code=2).stdout
    Path("b.cf32").write_bytes(SCENE.tobytes() + b"0")
    assert "b.cf32 ends with an incomplete" in invoke_predict("a.cf32 b.cf32").stderr
    assert (
        "of c_0sps.cf32"
        in invoke_predict(f"a.cf32 {write_raw(SCENE, 'c_0sps.cf32')}", code=2).stderr
    )


@pytest.mark.usefixtures("small_blocks")
def test_jsonl_has_line_for_each_second_of_long_segment():
    write_raw(generate_scene([(None, 30_000), ("CPFSK", 100_000), (None, 30_000)]))
    rows = parse_lines(invoke_predict("in.cf32 --sample-rate 12k --format jsonl").stdout)
    assert_rows_cover(rows, 160_000)
    assert max(row["sample_count"] for row in rows) <= 12_000
    assert sum(row["sample_count"] for row in rows if row["family"] == "fsk") == pytest.approx(
        100_000, abs=300
    )
    assert list(api.predict("in.cf32", sample_rate=12e3).family.dropna()) == ["fsk"]


def test_live_pipe_reports_bursts_before_its_end_and_flushes_on_interrupt():
    command = [sys.executable, "-m", "amcbench", "predict", "-", "--format", "jsonl"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        process.stdin.write(to_cu8(SCENE[:30_000]))
        process.stdin.flush()
        rows = [json.loads(process.stdout.readline()) for _ in range(2)]
        assert rows[1]["family"] == "psk"
        process.send_signal(signal.SIGINT)
        rows += parse_lines(process.stdout.read())
        assert process.wait() == 130
        assert b"Traceback" not in process.stderr.read()
    assert rows[-1]["family"] == "fsk"
    assert_rows_cover(rows, 30_000)


def test_predict_ends_quietly_when_output_pipe_is_closed(monkeypatch, capsys):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "w") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        main(["predict", write_raw(SCENE), "--format", "jsonl"], standalone_mode=False)
    assert "pipe" not in capsys.readouterr().err


@pytest.mark.usefixtures("small_blocks")
def test_predict_warns_only_if_it_falls_behind_pipe(monkeypatch):
    monkeypatch.setattr(streams, "_MAX_LAG_SECONDS", 0)
    assert "behind" in invoke_predict("- --sample-rate 1e12", to_cu8(SCENE)).stderr
    assert "behind" not in invoke_predict("- --sample-rate 100", to_cu8(SCENE)).stderr


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("gain_db", "dc_offset"), [(35, 0), (-35, 0), (0, 3 + 3j)])
def test_background_follows_drift(gain_db, dc_offset):
    samples = generate_scene([(None, 70_000), ("CPFSK", 5000), (None, 5000)] * 4, snr=10)
    progress = np.linspace(0, 1, len(samples))
    samples = shift_frequency(samples, 0.2) * 10 ** (gain_db * progress / 20)
    rows = api.predict(samples + 0.3 * dc_offset * progress, sample_rate=16e3)
    starts = rows.sample_start[rows.label != "no signal"]
    np.testing.assert_allclose(starts, 70_000 + 80_000 * np.arange(4), atol=300)


@pytest.mark.usefixtures("small_blocks")
def test_background_follows_change_of_receiver_filter():
    rng = np.random.RandomState(0)
    samples = np.r_[generate_noise(rng, 40_000, band=0.6), generate_noise(rng, 160_000)]
    rows = api.predict(samples, sample_rate=16e3)
    assert rows.label.iloc[-1] == "no signal" and rows.sample_count.iloc[-1] > 50_000


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("num_before", [0, 30_000])
def test_background_excludes_signal_longer_than_its_window(num_before):
    samples = generate_scene([(None, num_before), ("QPSK", 120_000), (None, 50_000)], band=0.6)
    (row,) = api.predict(samples, sample_rate=16e3).query("label != 'no signal'").itertuples()
    assert (row.sample_start, row.sample_count) == pytest.approx((num_before, 120_000), abs=400)


@pytest.mark.usefixtures("small_blocks")
def test_tune_finds_signal_that_starts_late_beside_stronger_signal():
    samples = generate_scene([(None, 50_000), ("BPSK", 20_000)], samples_per_symbol=16)
    neighbour = 3 * generate_burst(np.random.RandomState(1), "QPSK", len(samples))
    rows = api.predict(shift_frequency(samples, 0.2) + shift_frequency(neighbour, -0.2), tune=0.2)
    assert list(rows.label) == ["no signal", "BPSK"]


@pytest.mark.usefixtures("small_blocks")
def test_predict_memory_is_independent_of_stream_length():
    chunk = generate_scene([("CPFSK", 1 << 16)], samples_per_symbol=64)

    def measure_peak_memory(num_chunks):
        tracemalloc.start()
        try:
            assert len(api.predict((chunk for _ in range(num_chunks)), sample_rate=1e5)) == 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_memory(1)
    assert measure_peak_memory(12) < measure_peak_memory(4) + 500_000


@pytest.mark.parametrize(
    ("offset", "expected"), [(0.3, {"inferred"}), (0, {"too many bursts"})], ids=["apart", "mixed"]
)
def test_bursts_beyond_budget_take_label_of_similar_bursts_only_if_those_agree(
    monkeypatch, offset, expected
):
    monkeypatch.setattr(budget, "_CAPACITY", 50)
    rng = np.random.RandomState(0)
    families = rng.choice(FAMILIES, 40)
    bursts = [
        shift_frequency(generate_burst(rng, "CPFSK", 2000, 7), offset)
        if family == "fsk"
        else generate_burst(rng, "BPSK", 2000, 9)
        for family in families
    ]
    samples = np.pad(bursts, ((0, 0), (2000, 0))).ravel()
    rows = api.predict(samples + 0.1 * generate_noise(rng, len(samples)))
    rows = rows[rows.label != "no signal"]
    assert set(rows.reason.dropna()) == expected
    assert all((rows.family == families) | (rows.reason == "too many bursts"))


@given(st.lists(st.integers(0, 16), min_size=1), st.integers(0, 16), st.integers(0, 20))
def test_sample_buffer_reads_latest_samples(lengths, age, count):
    samples, buffer = np.arange(sum(lengths)) + 1j, streams.SampleBuffer(16)
    for start, stop in pairwise(np.cumsum([0, *lengths])):
        buffer.append(samples[start:stop])
    start = len(samples) - age
    expected = np.pad(samples, 40)[40 + start :][:count]
    np.testing.assert_array_equal(buffer.read(start, start + count), expected)
