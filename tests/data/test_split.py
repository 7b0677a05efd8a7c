from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amcbench import InputError
from amcbench.data.index import Index
from amcbench.data.split import split_dataset


def make_index(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    rows = np.arange(len(labels))
    names = tuple(f"c{label}" for label in range(len(sizes)))
    return Index(names, (), rows, labels, 0 * labels, rows.astype(np.uint64))


def splitmix64(state):
    while True:
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_split_matches_pure_python_reference():
    assert next(splitmix64(0)) == 0xE220A8397B1DCDAF
    stream, start, expected = splitmix64(114514), 0, ([], [], [])
    for size in 20, 35:
        cell = sorted(range(start, start + size), key=lambda _: next(stream))
        tenth, start = size // 10, start + size
        blocks = cell[: -2 * tenth], cell[-2 * tenth : -tenth], cell[-tenth:]
        for positions, block in zip(expected, blocks, strict=True):
            positions += sorted(block)
    splits = split_dataset(make_index([20, 35]), "8:1:1")
    assert (splits.training.tolist(), splits.validation.tolist(), splits.test.tolist()) == expected


cell_sizes = st.lists(st.integers(10, 200), min_size=2, max_size=8)


@given(cell_sizes, st.sampled_from([("8:1:1", 10), ("6:2:2", 5)]))
def test_split_partitions_every_cell_by_ratio(sizes, ratio):
    index = make_index(sizes)
    splits = split_dataset(index, ratio[0])
    assert sorted([*splits.training, *splits.validation, *splits.test]) == list(range(sum(sizes)))
    for positions in splits.validation, splits.test:
        assert Counter(index.labels[positions]) == {
            label: size // ratio[1] for label, size in enumerate(sizes)
        }


@given(cell_sizes, st.integers(10, 250))
def test_per_cell_splits_are_subsets_of_full_splits(sizes, per_cell):
    full, subsampled = (
        split_dataset(make_index(sizes), "8:1:1"),
        split_dataset(make_index(sizes), "8:1:1", per_cell=per_cell),
    )
    for name in "training", "validation", "test":
        assert set(getattr(subsampled, name)) <= set(getattr(full, name))
    assert len(subsampled.test) == sum(min(size, per_cell) // 10 for size in sizes)


def test_split_normalizes_equivalent_arguments():
    index = make_index([50, 50])
    assert split_dataset(index, "60:20:20").ratio == split_dataset(index, "3:1:1").ratio == "6:2:2"
    assert split_dataset(index, "8:1:1", per_cell=50).per_cell is None
    assert split_dataset(index, "8:1:1", per_cell=20).sizes == (32, 4, 4)


@pytest.mark.parametrize(
    ("sizes", "ratio", "per_cell", "message"),
    [
        ([50, 9], "8:1:1", None, "c1 has 9 of the 10 frames"),
        ([50, 50], "official", None, "official training and test splits, and this one has none"),
        ([50, 50], "8:1:1", 5, "Use 10 or more"),
        ([50, 50], "8:2:0", None, "three whole numbers"),
        ([50, 50], "0.8", None, "three whole numbers"),
    ],
)
def test_split_error_names_cause(sizes, ratio, per_cell, message):
    with pytest.raises(InputError, match=message):
        split_dataset(make_index(sizes), ratio, per_cell)
