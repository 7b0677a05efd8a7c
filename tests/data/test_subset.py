import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amcbench import Frames, InputError, api
from amcbench.data.dataset import LoadedDataset, Origin
from amcbench.data.index import build_index
from amcbench.data.split import split_dataset
from amcbench.data.subset import Setting, apply_subset
from toys import QUICK_ARGUMENTS, make_tones

TOY = make_tones()
DATA = LoadedDataset(
    Origin("t", "user"), "0", TOY.iq, build_index(Frames(TOY.iq, TOY.labels, TOY.snr), "t")
)
FULL_SPLIT = split_dataset(DATA.index, "8:1:1")


@given(st.floats(0.001, 1), st.floats(0.001, 1))
def test_train_fraction_subsets_are_nested_balanced_and_keep_the_test_split(a, b):
    smaller, larger = (apply_subset(DATA, FULL_SPLIT, Setting(x))[1] for x in sorted([a, b]))
    assert set(smaller.training) <= set(larger.training) <= set(FULL_SPLIT.training)
    assert set(np.bincount(DATA.index.cells[smaller.training])) == {max(1, round(80 * min(a, b)))}
    assert np.array_equal(smaller.test, FULL_SPLIT.test)


def test_subset_values_create_tables_with_the_same_test_frames(amcbench, records):
    run = f"run --models nets.py:Small {QUICK_ARGUMENTS}"
    amcbench(f"{run} --train-fraction 0.25,1 --no-timing")
    assert "Skipping 1" in amcbench(f"{run} --train-snr -5:20 --length 32 --no-timing").stderr
    amcbench(f"{run} --train-snr 5:20 --classes top,low --length 16")
    sizes = sorted(run["data"]["sizes"] for run in records())
    assert sizes == [[120, 60, 60], [160, 20, 40], [480, 60, 60]]
    full_outputs = api.outputs("nets.py:Small", "tones.npz")
    assert np.array_equal(
        api.outputs("nets.py:Small", "tones.npz", train_fraction=0.25).index, full_outputs.index
    )
    subset_outputs = api.outputs("nets.py:Small", "tones.npz", length=16)
    assert np.array_equal(subset_outputs.index, full_outputs.index[full_outputs.labels != 1])
    record = api.load("nets.py:Small", classes="low,top").record
    assert (subset_outputs.classes, record.data.frame_length) == (("low", "top"), 16)
    assert np.mean(subset_outputs.logits.argmax(1) == subset_outputs.labels) == record.test.accuracy
    stderr = amcbench("retime --models nets.py:Small --dataset tones.npz --recipe short").stderr
    assert stderr.count("timing on") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_fraction": 10}, "at most 1"),
        ({"train_snr": "18:0"}, "LOW:HIGH"),
        ({"train_snr": (20, 30)}, "0 to 10 dB"),
        ({"classes": "LOW,mid"}, "Did you mean 'low'"),
        ({"classes": "low"}, "two classes"),
        ({"length": 64}, "32 samples"),
    ],
)
def test_invalid_subset_is_rejected(workspace, options, message):
    with pytest.raises(InputError, match=message):
        api.run("cumulants", "tones.npz", **options)
