"""Weights carry what they have seen into every run and evaluation, however they enter it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from amcbench import Frames, InputError, api
from amcbench.api import RunError
from amcbench.data.dataset import LoadedDataset, Origin
from amcbench.data.index import build_index
from amcbench.data.lineage import Lineage
from toys import make_tones

SMALL = "nets.py:Small"
OPTIONS = {"recipe": "short", "epochs": 1, "timing": False, "figures": False}
LOADERS_SOURCE = """
import json
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from amcbench import api
from nets import Small

class Probe(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.encoder = api.load("nets.py:Small").requires_grad_(False)
        self.head = nn.Linear(8, num_classes)
    def forward(self, x):
        return self.head(self.encoder.embed(x))

def copied(num_classes):
    network = Small(num_classes)
    network.load_state_dict(api.load("nets.py:Small").network.state_dict())
    return network

TEACHER = api.load("nets.py:Small")
def distil(model, frames, labels):
    return cross_entropy(model(frames), TEACHER(frames).softmax(1))

def distil_late(model, frames, labels):
    return cross_entropy(model(frames), api.load("nets.py:Small")(frames).softmax(1))

def checkpoint(num_classes):
    network = Small(num_classes)
    network.load_state_dict(torch.load("theirs" + str(".bin")))
    return network

STATE = torch.load("theirs.bin")
def preloaded(num_classes):
    network = Small(num_classes)
    network.load_state_dict(STATE)
    return network

def configured(num_classes):
    return Small(num_classes, len(np.load("taps.npy")) + json.load(open("config.json"))["width"])
"""


def index_frames(iq, captures=None, labels=None):
    labels = np.arange(len(iq)) % 2 if labels is None else labels
    iq = iq.astype(np.float32)
    index = build_index(Frames(iq, labels, groups=captures), "test")
    return LoadedDataset(Origin("test", "user"), "0" * 16, iq, index)


def make_noise(seed, num_frames=40, length=64):
    return np.random.RandomState(seed).randn(num_frames, 2, length)


def get_seen_rows(lineage, data):
    return sorted(data.index.rows[lineage.get_seen_mask(data, np.arange(len(data.index.rows)))])


def record_rows(data, rows):
    return Lineage.from_frames(data, np.flatnonzero(np.isin(data.index.rows, rows)))


@given(st.integers(16, 64), st.integers(16, 64), st.sets(st.integers(0, 39), min_size=1))
def test_seen_frames_are_found_at_any_two_lengths(seen_length, length, rows):
    lineage = record_rows(index_frames(make_noise(0)[..., :seen_length]), list(rows))
    assert get_seen_rows(lineage, index_frames(3 * make_noise(0)[..., :length])) == sorted(rows)


@pytest.mark.parametrize("axis", [2, (1, 2), (0, 2)], ids=["channel", "frame", "dataset"])
def test_seen_frames_are_found_at_any_offset_and_gain_of_each_channel(axis):
    frames = make_noise(0) + 30 * make_noise(1, length=1)
    standardized = (frames - frames.mean(axis, keepdims=True)) / frames.std(axis, keepdims=True)
    for seen, queried in (frames, standardized), (standardized, frames):
        lineage = record_rows(index_frames(seen), [3, 8])
        assert get_seen_rows(lineage, index_frames(queried)) == [3, 8]


def test_different_constant_frames_do_not_match():
    data = index_frames(make_noise(0, length=1).repeat(64, axis=2))
    assert get_seen_rows(record_rows(data, [3]), data) == [3]


def test_run_and_evaluate_recognize_frames_whose_mean_was_subtracted(trained):
    arrays = dict(np.load("train.npz"))
    np.savez("centered.npz", **arrays | {"iq": arrays["iq"] - arrays["iq"].mean(2, keepdims=True)})
    sizes = api.load("net.py:Moments").record.data.sizes
    assert api.evaluate("net.py:Moments", "centered.npz").seen_frames[0] == sum(sizes[:2])
    with pytest.raises(InputError, match="of the test frames"):
        api.run("net.py:Moments", "centered.npz", init="net.py:Moments", split="2:2:6", **OPTIONS)


@pytest.mark.parametrize("prefix", ["", "cap"])
def test_seen_captures_are_found_by_name_or_through_a_seen_frame(prefix):
    numbers, labels = np.arange(40) // 4, np.arange(40) // 4 % 2
    names = np.char.add(prefix, numbers.astype(str)) if prefix else numbers
    lineage = record_rows(index_frames(make_noise(0), names, labels), [0, 9])
    expected = [0, 1, 2, 3, 8, 9, 10, 11]
    assert get_seen_rows(lineage, index_frames(make_noise(1), names, labels)) == expected
    assert get_seen_rows(lineage, index_frames(make_noise(0), numbers + 50, labels)) == expected
    assert get_seen_rows(lineage, index_frames(make_noise(1), numbers + 50, labels)) == []


def test_capture_numbers_of_unrelated_data_do_not_match():
    numbers = np.arange(40) // 4
    lineage = record_rows(index_frames(make_noise(0), numbers, numbers % 2), range(40))
    assert get_seen_rows(lineage, index_frames(make_noise(1), numbers, numbers // 5)) == []


def test_frames_that_overlap_a_seen_frame_are_seen():
    windows = np.lib.stride_tricks.sliding_window_view(make_noise(0, 1, 1000)[0], 64, axis=1)
    data = index_frames(windows.swapaxes(0, 1)[::16])
    assert get_seen_rows(record_rows(data, [10]), data) == [7, 8, 9, 10, 11, 12, 13]


def test_run_and_evaluate_reject_other_frames_of_seen_captures(workspace):
    labels, captures = np.arange(200) % 2, np.char.add("cap", (np.arange(200) % 20).astype(str))
    for seed in 0, 1:
        np.savez(f"{seed}.npz", iq=make_noise(seed, 200), labels=labels, capture=captures)
    api.run(SMALL, "0.npz", length=32, **OPTIONS)
    row = api.evaluate(SMALL, "1.npz").iloc[0]
    assert (row.frames, row.seen_frames) == (20, 180)
    with pytest.raises(InputError, match="or on their captures"):
        api.run(SMALL, "1.npz", init=SMALL, split="2:2:6", **OPTIONS)


@pytest.fixture
def loaders(workspace):
    api.run(SMALL, "tones.npz", **OPTIONS)
    torch.save(api.load(SMALL).network.state_dict(), "theirs.bin")
    np.save("taps.npy", np.ones(5))
    Path("config.json").write_text('{"width": 3}')
    Path("my.py").write_text(LOADERS_SOURCE)


def test_weights_from_api_load_are_refused_if_they_saw_test_frames(loaders):
    for options in (
        {"models": "my.py:Probe"},
        {"models": "my.py:copied", "length": 16},
        {"models": SMALL, "method": "my.py:distil"},
    ):
        with pytest.raises(RunError, match=r"nets.py:Small#\w+, which .* of the test frames"):
            api.run(dataset="tones.npz", split="6:2:2", **OPTIONS | options)
    with pytest.raises(RunError, match="Call it in __init__"):
        api.run(SMALL, "tones.npz", method="my.py:distil_late", **OPTIONS)


def test_weights_from_api_load_pass_on_their_lineage(loaders, records):
    other = make_tones(seed=1).save("other.npz")
    api.run(SMALL, other, method="my.py:distil", **OPTIONS)
    assert api.evaluate(f"{SMALL}+my.py:distil", "tones.npz").seen_frames[0] == 540
    assert not any(record["outside_weights"] for record in records())


def test_weights_of_unknown_history_mark_the_row_but_constants_do_not(loaders):
    rows = api.run("my.py:checkpoint,my.py:preloaded,my.py:configured", "tones.npz", **OPTIONS)
    assert set(rows.model[rows.outside_weights]) == {"my.py:checkpoint", "my.py:preloaded"}
    result = api.evaluate("my.py:checkpoint", make_tones(seed=1).save("other.npz"))
    assert result.adaptations[0][0].startswith("‡")


def test_unmarked_record_of_an_earlier_release_is_trained_again(loaders):
    api.run("my.py:checkpoint", "tones.npz", **OPTIONS)
    [path] = Path("leaderboard/results").glob("checkpoint-*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"outside_weights": False}))
    assert api.run("my.py:checkpoint", "tones.npz", **OPTIONS).outside_weights[0]


def test_frozen_parameters_are_counted_with_the_trainable_ones_beside_them(loaders):
    [row] = api.run("my.py:Probe", "tones.npz", **OPTIONS).to_dict("records")
    assert (row["parameters"], row["trainable_parameters"]) == (128 + 27, 27)
    assert re.search(r"\| +155 \| +27 \|", Path("leaderboard/README.md").read_text())
    assert api.load("my.py:Probe").record.cost.parameters == 155


def test_weights_file_holds_no_frame_and_its_data_part_is_computed_once(workspace, monkeypatch):
    calls, from_frames = [], Lineage.from_frames
    monkeypatch.setattr(Lineage, "from_frames", lambda *a: calls.append(a) or from_frames(*a))
    arrays = make_tones(seed=77)
    for seed in 0, 1:
        api.run(SMALL, arrays.save("private.npz"), seeds=[seed], **OPTIONS)
    assert len(calls) == 1
    probe = load_file(next(Path("leaderboard/checkpoints").glob("*.safetensors")))["probe/frames"]
    assert np.corrcoef(probe.reshape(16, -1), arrays.iq.reshape(600, -1))[:16, 16:].max() < 0.99


def save_tone_weights(frequencies):
    """Save a network whose output i is the power at `frequencies[i]`."""
    Path("power.py").write_text(
        "import torch\n"
        "class Power(torch.nn.Linear):\n"
        "    def __init__(self, num_classes):\n"
        "        super().__init__(32, num_classes)\n"
        "    def forward(self, x):\n"
        "        return super().forward(torch.fft.fft(torch.complex(x[:, 0], x[:, 1])).abs())\n"
    )
    bins = np.round(np.array(frequencies) * 32 / (2 * np.pi)).astype(int)
    torch.save({"weight": torch.eye(32)[bins], "bias": torch.zeros(3)}, "w.pt")


def score_tone_weights(dataset, init="w.pt"):
    return api.run("power.py:Power", dataset, init=init, **OPTIONS | {"epochs": 0}).accuracy[0]


@pytest.mark.parametrize("frequencies", [(1.2, 2.2, 0.2), (0.2, 1.2, 2.2)], ids=["file", "names"])
def test_state_dict_follows_the_class_order_of_the_data(workspace, frequencies):
    save_tone_weights(frequencies)
    labels = (np.arange(600) // 200 + 2) % 3
    np.savez("own.npz", iq=make_tones().iq, labels=labels, classes=["mid", "top", "low"])
    assert score_tone_weights("own.npz") == 1


def test_state_dict_in_another_class_order_is_refused_with_the_option(workspace):
    save_tone_weights((2.2, 0.2, 1.2))
    with pytest.raises(RunError, match=r"Add ':classes=\[top,low,mid\]'"):
        score_tone_weights("tones.npz")
    assert score_tone_weights("tones.npz", "w.pt:classes=[top,low,mid]") == 1
    with pytest.raises(InputError, match="each output's class once"):
        score_tone_weights("tones.npz", "w.pt:classes=[top,top,mid]")
