"""No test frame shares samples or a capture with a training frame."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import firwin, lfilter

from amcbench import Frames, InputError
from amcbench.data.index import build_index
from amcbench.data.sources import DataSource
from amcbench.data.split import restore_split, split_dataset
from toys import make_tones

LENGTH = 64
TIME = np.arange(LENGTH)


def split_frames(frames, ratio="8:1:1", per_cell=None):
    """Return the split, and the source rows of its training, validation and test frames."""
    index = build_index(frames, "toy").bin_snrs()
    splits = split_dataset(index, ratio, per_cell)
    return splits, [
        index.rows[positions] for positions in (splits.training, splits.validation, splits.test)
    ]


def make_windows(starts, seed=0):
    return (
        np.random.default_rng(seed)
        .normal(size=(2, starts.max() + LENGTH))[:, starts[:, None] + TIME]
        .swapaxes(0, 1)
    )


def get_min_distance(first, second):
    return np.abs(first[:, None] - second).min()


STORAGE = {
    "as cut": lambda x: x,
    "standardised": lambda x: (x - x.mean(2, keepdims=True)) / x.std(2, keepdims=True),
    "scaled float16": lambda x: (x / np.abs(x).sum((1, 2), keepdims=True)).astype(np.float16),
    "carrier in float16": lambda x: STORAGE["scaled float16"](x + 100),
    "coarse integers": lambda x: (3 * x).round(),
}


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("hop", [4, 32, 48])
def test_stream_is_split_into_blocks_with_gaps(hop, storage):
    order = np.random.default_rng(0).permutation(600)
    # Two streams, far apart on one time axis.
    starts = (hop * np.arange(600) + np.repeat([0, 1000], 300))[order]
    frames = Frames(STORAGE[storage](make_windows(starts)), order // 300)
    splits, (training, validation, test) = split_frames(frames)
    for a, b in (training, validation), (training, test), (validation, test):
        assert get_min_distance(starts[a], starts[b]) >= 2 * LENGTH
    num_usable = 300 - 2 * (-(-2 * LENGTH // hop) - 1)
    assert splits.sizes == (
        2 * (num_usable - num_usable // 10 * 2),
        num_usable // 10 * 2,
        num_usable // 10 * 2,
    )
    assert splits.description.startswith("Split in blocks")


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([1, 7, 40, 200]), st.sampled_from([None, 20]))
def test_overlapping_windows_never_cross_splits_in_any_order(seed, run_length, per_cell):
    rng = np.random.default_rng(seed)
    hops = rng.choice([0, 3, 20, 56, 500], 400, p=[0.05, 0.3, 0.3, 0.34, 0.01])
    starts, labels = hops.cumsum(), np.arange(400) // run_length % 2
    iq, order = make_windows(starts, seed), rng.permutation(400)
    splits, (training, validation, test) = split_frames(Frames(iq, labels), per_cell=per_cell)
    for a, b in (training, validation), (training, test), (validation, test):
        assert get_min_distance(starts[a], starts[b]) >= LENGTH
    shuffled_splits, (*_, shuffled_test) = split_frames(
        Frames(iq[order], labels[order]), per_cell=per_cell
    )
    assert shuffled_splits.grouping == splits.grouping
    assert np.array_equal(iq[order][shuffled_test], iq[test])


def test_stream_with_repeated_noise_stays_one_group():
    stream = np.random.default_rng(0).normal(size=(2, 32 * 201))
    stream[:, 3250:3264] = stream[:, 3200:3214]
    iq = stream[:, 32 * np.arange(200)[:, None] + TIME].swapaxes(0, 1)
    assert len(set(build_index(Frames(iq, np.arange(200) // 150), "toy").groups)) == 1


def make_similar_signals():
    rng, num_frames = np.random.default_rng(0), 600
    phase, gain = rng.uniform(0, 7, (num_frames, 1)), rng.uniform(1, 2, (num_frames, 1))
    delayed_time = TIME + rng.integers(30, 100, (num_frames, 1))
    qpsk = rng.choice([1, 1j, -1, -1j], (num_frames, 200))
    shaped = lfilter(firwin(25, 0.3), 1, qpsk * (np.arange(200) % 4 == 0))
    noise = rng.normal(size=(num_frames, LENGTH, 2)) @ [1, 1j]
    return {
        "constant": gain * np.exp(1j * phase) + 0 * TIME,
        "tone": gain * np.exp(1j * (0.3 * TIME + phase)),
        "quantised tone": (100 * np.exp(1j * (0.3 * TIME + phase))).round(),
        "periodic": gain * noise[0, delayed_time % 20],
        "noiseless BPSK": gain * np.sign(noise.real[:, :16]).repeat(4, axis=1),
        "noiseless shaped QPSK": np.take_along_axis(shaped, delayed_time, axis=1),
        "faint integers": (0.6 * noise).round(),
        "padded": noise * (abs(TIME - 32) < 16),
        "clean carrier": 1 + 1e-3 * noise,
    }


@pytest.mark.parametrize("kind", make_similar_signals())
def test_similar_signals_are_not_grouped(kind):
    signal = make_similar_signals()[kind]
    iq = np.unique(np.stack([signal.real, signal.imag], axis=1).astype("f4") + 0, axis=0)
    assert build_index(Frames(iq, np.arange(len(iq)) % 2), "toy").groups is None


def add_noise(iq, snr_db, rng):
    return iq + 10 ** (-snr_db / 20) * iq.std() * rng.normal(size=iq.shape)


def make_psk_frames(num_frames, order, num_symbols, rng):
    symbols = np.exp(2j * np.pi * rng.integers(order, size=(num_frames, num_symbols)) / order)
    return to_iq(symbols.repeat(4, axis=1))


def to_iq(signals):
    return np.stack([signals.real, signals.imag], axis=1)


def rotate_frames(iq, angles):
    return to_iq((iq[:, 0] + 1j * iq[:, 1]) * np.exp(1j * angles))


COPY_FUNCTIONS = {
    "high SNRs": lambda iq, index, rng: add_noise(iq, 12 + 2 * index, rng),
    "low SNRs": lambda iq, index, rng: add_noise(iq, 4 * index - 20, rng),
    "quarter turns": lambda iq, index, rng: rotate_frames(iq, index * np.pi / 2),
    "flips": lambda iq, index, rng: iq[..., :: (-1) ** index] * [[1], [(-1) ** (index // 2)]],
    "noisy rotations": lambda iq, index, rng: add_noise(
        rotate_frames(iq, rng.uniform(0, 7, (len(iq), 1))), 10, rng
    ),
}


@pytest.mark.parametrize("kind", COPY_FUNCTIONS)
def test_copies_are_rejected_until_captures_keep_them_in_one_split(kind):
    rng, num_copies = np.random.default_rng(0), 10 if "SNRs" in kind else 4
    originals = add_noise(make_psk_frames(100, 4, 16, rng), 30, rng)
    iq = np.concatenate([COPY_FUNCTIONS[kind](originals, i, rng) for i in range(num_copies)])
    order = rng.permutation(len(iq))
    iq, captures, snr = iq[order], order % 100, order // 100 if "SNRs" in kind else None
    with pytest.raises(InputError, match=r"copies .* array named capture") as exception_info:
        split_frames(Frames(iq, captures % 2, snr))
    first, second = re.search(r"frames (\d+) and (\d+)", str(exception_info.value)).groups()
    assert captures[int(first)] == captures[int(second)]
    _, splits = split_frames(Frames(iq, captures % 2, snr, captures))
    assert [len(set(captures[rows])) for rows in splits] == [80, 10, 10]
    with pytest.raises(InputError, match="copies"):  # captures that do not cover the copies
        split_frames(Frames(iq, captures % 2, snr, order // 5))
    assert sum(split_frames(Frames(iq, captures % 2, snr, order))[0].sizes) == len(iq)


def test_copies_in_an_official_split_are_reported_if_they_leak():
    rng = np.random.default_rng(0)
    originals, captures = rng.normal(size=(100, 2, 32)), np.arange(200) % 100
    iq = np.concatenate([originals, -originals])
    for is_test, leaks in (captures >= 80, False), (np.arange(200) >= 160, True):
        frames = Frames(iq, captures % 2, parts=np.where(is_test, "test", "training"))
        assert ("It leaks" in split_frames(frames, "official")[0].description) == leaks


@pytest.mark.parametrize("num_frames", [60, 200, 1200])
@pytest.mark.parametrize("kind", [4, 8, 12, "chirps", "tones"])
def test_independent_frames_that_match_by_chance_are_not_copies(kind, num_frames):
    rng = np.random.default_rng(0)
    if kind == "chirps":
        iq = to_iq(np.exp(1j * rng.uniform(0, 0.04, (num_frames, 1)) * TIME**2))
    elif kind == "tones":
        iq = to_iq(np.exp(0.2j * (1 + np.arange(num_frames)[:, None] // 2 % 15) * TIME))
    else:
        iq = make_psk_frames(num_frames, 2, kind, rng)
    index = build_index(Frames(add_noise(iq, 20, rng), np.arange(num_frames) % 2), "toy")
    assert index.copies.size == 0


def test_duplicates_share_a_split_and_legacy_split_is_reproduced():
    toy = make_tones().select_frames(np.r_[:600, :600:3])
    index = build_index(Frames(toy.iq, toy.labels, toy.snr), "toy")
    splits, legacy_splits = split_dataset(index, "8:1:1"), restore_split(index, "8:1:1", None, None)
    assert splits.count_duplicates(index) == 0 < legacy_splits.count_duplicates(index)
    assert sum(splits.sizes) == 800 and abs(splits.sizes[2] - 80) <= 3
    assert np.array_equal(restore_split(index, "8:1:1", None, splits.grouping).test, splits.test)
    with pytest.raises(InputError, match="not with the captures"):
        restore_split(index, "8:1:1", None, "captures-00000000")


@pytest.mark.parametrize(
    ("captures", "per_class"),
    [
        (np.arange(600) // 10, (160, 20, 20)),
        (np.arange(600) // 25, (100, 50, 50)),  # four at each SNR
        (np.arange(600) % 20, (160, 20, 20)),  # each holds every class and SNR
        (np.arange(600) // 200 * 10 + np.arange(600) % 10, (160, 20, 20)),  # and every SNR
        (np.maximum(np.arange(600) % 100, 79) + np.arange(600) // 100 * 100, (160, 20, 20)),
    ],
)
def test_captures_stay_in_one_split_and_approach_ratio(captures, per_class):
    toy = make_tones()
    _, splits = split_frames(Frames(toy.iq, toy.labels, toy.snr, captures.astype(str)))
    assert sum(len(set(captures[positions])) for positions in splits) == len(set(captures))
    for positions, size in zip(splits, per_class, strict=True):
        cells = Counter(zip(toy.labels[positions], toy.snr[positions], strict=True))
        assert list(cells.values()) == [size // 2] * 6


def test_captures_with_one_per_cell_are_balanced_by_class():
    toy, captures = make_tones(), np.arange(600) // 20
    splits, (*_, test) = split_frames(Frames(toy.iq, toy.labels, captures % 10, captures))
    assert splits.sizes == (480, 60, 60) and len(set(toy.labels[test])) == 3
    assert "no test frames for 27 of the 30 pairs" in splits.description


def test_grouping_hash_depends_on_captures_and_too_few_are_rejected():
    toy = make_tones()
    groupings = {
        split_frames(Frames(toy.iq, toy.labels, toy.snr, captures))[0].grouping
        for captures in (np.arange(600) // 10, np.arange(600) // 10 + 7, np.arange(600) // 5)
    }
    assert len(groupings) == 2
    with pytest.raises(InputError, match=r"captures form 6 groups.*groups=none"):
        split_frames(Frames(toy.iq, toy.labels, toy.snr, np.arange(600) // 100))


def test_official_split_is_kept_and_validation_holdout_does_not_leak():
    starts = 32 * np.arange(600) + 1000 * (np.arange(600) // 150)
    split_names = np.tile(np.repeat(["training", "test"], 150), 2)
    frames = Frames(make_windows(starts), np.arange(600) // 300, parts=split_names)
    splits, (training, validation, test) = split_frames(frames, "official")
    assert sorted(test) == np.flatnonzero(split_names == "test").tolist()
    assert splits.sizes == (236, 58, 300) and "leaks" not in splits.description
    assert get_min_distance(starts[training], starts[validation]) >= 2 * LENGTH
    assert split_frames(frames, "official", 30)[0].sizes == (26, 4, 30)
    split_names[0] = "test"
    assert "1 of its test frames share samples" in split_frames(frames, "official")[0].description


def test_measured_snrs_are_binned():
    toy, snr = make_tones(), np.random.default_rng(0).uniform(-1, 9, 600)
    index = build_index(Frames(toy.iq, toy.labels, snr), "toy").bin_snrs()
    assert index.snrs == (0, 2, 4, 6, 8)
    assert np.abs(np.array(index.snrs)[index.snr_index] - snr[index.rows]).max() <= 1
    splits = split_dataset(index, "8:1:1")
    assert splits.sizes == (480, 60, 60) and "nearest multiple of 2 dB" in splits.description
    by_capture = Frames(toy.iq, toy.labels, snr[::20].repeat(20), np.arange(600) // 20)
    assert build_index(by_capture, "toy").bin_snrs().snr_width == 2


def test_small_cells_go_to_training_and_are_reported():
    toy = make_tones()
    toy.snr[0], toy.labels[1:4] = 99, "odd"
    splits, (training, *_) = split_frames(Frames(toy.iq, toy.labels, toy.snr))
    assert {0, 1, 2, 3} <= set(training) and splits.sizes == (482, 59, 59)
    assert "no test frames for odd, 1 of the 8 pairs" in splits.description


def test_rml04c_splits_share_no_half_frame(reference_data, tmp_path):
    with np.load(reference_data / "real" / "real_2016_04c.npz") as real:
        snr_mask = np.isin(real["snr"], [-20, 18])
        np.savez(tmp_path / "04c.npz", **{name: real[name][snr_mask] for name in real})
    data = DataSource.from_argument(tmp_path / "04c.npz").open()
    halves = data.iq[:].reshape(-1, 2, 2, 64).swapaxes(1, 2)[data.index.rows]
    for per_cell in None, 100:
        splits = split_dataset(data.index, "8:1:1", per_cell)
        training, validation, test = (
            {half.tobytes() for frame in halves[positions] for half in frame}
            for positions in (splits.training, splits.validation, splits.test)
        )
        assert not (training & test or training & validation or validation & test)
    assert splits.sizes == (1280, 160, 160)
