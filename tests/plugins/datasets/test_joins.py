"""Any saved form of a dataset gives the same frames and labels, or a refusal."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from amcbench import InputError
from amcbench.utils.options import split_options
from amcbench_arrays import read

RNG = np.random.default_rng(0)
NUMBERS = np.arange(24)
IQ = RNG.normal(size=(24, 2, 64)).astype(np.float32)
COMPLEX = IQ[:, 0] + 1j * IQ[:, 1]
LABELS = RNG.permutation(np.repeat(["BPSK", "FM", "QAM16"], 8))
SAVE_FUNCTIONS = {
    ".npy": np.save,
    ".npz": lambda path, iq: np.savez(path, iq=iq),
    ".mat": lambda path, iq: savemat(path, {"iq": iq}),
}


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_files(paths, arrays):
    shutil.rmtree("set", ignore_errors=True)
    for name, array in zip(paths, arrays, strict=True):
        path = Path("set", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        SAVE_FUNCTIONS[path.suffix](path, array)


def read_and_check(dataset):
    """Assert that `dataset` holds IQ with LABELS. Return its captures in the order of IQ."""
    path, options = split_options(dataset)
    frames = read(Path(path), **options)
    iq = frames.iq[:]
    assert iq.shape == IQ.shape
    order = np.argsort(iq[:, 0, 0])[np.argsort(np.argsort(IQ[:, 0, 0]))]
    np.testing.assert_array_equal(iq[order], IQ)
    assert frames.labels[order].tolist() == LABELS.tolist()
    return None if frames.groups is None else frames.groups[order]


@settings(max_examples=60)
@given(
    template=st.sampled_from(["{}", "{:03}", "sig{}", "batch{1}/{0}", "{2}{0:02}"]),
    suffix=st.sampled_from(list(SAVE_FUNCTIONS)),
    first_number=st.sampled_from([0, 1]),
    key=st.sampled_from([None, "index", "frame", "file", "name", "path"]),
    is_shuffled=st.booleans(),
    defect=st.sampled_from([None, None, None, "gap", "repeat"]),
)
def test_files_and_table_give_right_labels_or_refusal(
    template, suffix, first_number, key, is_shuffled, defect
):
    numbers = NUMBERS + first_number
    paths = [
        template.format(number, number % 2, "aB"[int(number >= 12)]) + suffix for number in numbers
    ]
    save_files(paths, IQ)
    keys = {
        "file": paths,
        "name": [Path(path).stem for path in paths],
        "path": ["C:\\data\\" + path.replace("/", "\\") for path in paths],
    }.get(key, numbers + (NUMBERS > 5) * (defect == "gap"))
    table = pd.DataFrame({"label": LABELS} | ({key: keys} if key else {}))
    if key and defect == "repeat":
        table.loc[5, key] = table.loc[6, key]
    table = table.sample(frac=1, random_state=0) if key and is_shuffled else table
    table.to_csv("set/labels.csv", index=False)
    try:
        read_and_check("set:groups=none")
    except InputError:
        assert defect or key in (None, "index"), "a complete key must be joined"
        assert defect or key or template != "{:03}", "the order is unambiguous"


@settings(max_examples=40)
@given(
    is_complex=st.booleans(),
    header=st.booleans(),
    heading_format=st.sampled_from(["{}", "{}.0", "V{}"]),
    title=st.sampled_from(["", "My frames\n"]),
    index=st.sampled_from([None, NUMBERS, NUMBERS + 1, NUMBERS[::-1], 7 * NUMBERS]),
    extra_column=st.sampled_from([None, None, 0, 64]),
    separators=st.sampled_from([",.", ";,", "\t.", ",,"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    quoting=st.sampled_from([0, 1]),
)
def test_sample_csv_gives_right_frames_or_refusal(
    is_complex, header, heading_format, title, index, extra_column, separators, line_end, quoting
):
    table = pd.DataFrame(COMPLEX if is_complex else IQ.reshape(24, -1), index)
    table = table.rename(columns=heading_format.format)
    if extra_column is not None:
        table.insert(extra_column, "label", NUMBERS % 3)
    shutil.rmtree("set", ignore_errors=True)
    Path("set").mkdir()
    Path("set/lab.csv").write_text(title)
    table.to_csv(
        "set/lab.csv",
        mode="a",
        sep=separators[0],
        decimal=separators[1],
        header=header,
        index=index is not None,
        lineterminator=line_end,
        quoting=quoting,
    )
    np.save("y.npy", LABELS)
    try:
        read_and_check("set/lab.csv:labels=y.npy:layout=" + ("nl" if is_complex else "ncl"))
    except InputError:
        assert extra_column is not None or (index is not None and np.diff(index)[0] != 1)


@pytest.mark.parametrize(
    ("heading", "keys", "message"),
    [
        ("frame", NUMBERS + (NUMBERS >= 9), "lacks 9"),
        ("frame", np.where(NUMBERS == 9, 8, NUMBERS), "repeats 8"),
        ("frame", np.where(NUMBERS == 9, "", NUMBERS.astype(str)), "no number"),
        ("example", NUMBERS, "'example' numbers the rows out of order"),
    ],
)
def test_table_with_invalid_frame_key_is_rejected(heading, keys, message):
    np.save("x.npy", IQ)
    pd.DataFrame({heading: keys, "label": LABELS})[::-1].to_csv("y.csv", index=False)
    with pytest.raises(InputError, match=message):
        read_and_check("x.npy:labels=y.csv")


def test_table_joins_files_of_several_frames_by_file_and_frame():
    paths = [f"block{number}.npy" for number in (8, 9, 10)]
    save_files(paths, np.split(IQ, 3))
    table = pd.DataFrame({"file": np.repeat(paths, 8), "frame": NUMBERS % 8, "label": LABELS})
    table[::-1].to_csv("set/tags.csv", index=False)
    read_and_check("set")
    save_files(paths, [IQ[name == LABELS] for name in ("FM", "QAM16", "BPSK")])
    table = pd.DataFrame({"file": paths, "kind": ["FM", "QAM16", "BPSK"]})
    table[::-1].to_csv("tags.csv", index=False)
    read_and_check("set:labels=tags.csv")
    table[["file"]].to_csv("tags.csv", index=False)
    with pytest.raises(InputError, match="nothing is the labels"):
        read_and_check("set:labels=tags.csv")


def test_table_without_key_is_rejected_if_rows_could_be_files_or_frames():
    save_files([f"{number}.npz" for number in range(4)], np.split(IQ[:16], 4))
    np.save("set/labels.npy", LABELS[:4])
    with pytest.raises(InputError, match="for each file or for each frame"):
        read_and_check("set")


def test_table_is_joined_within_each_official_split():
    paths = [f"{'train' if number < 12 else 'test'}/{number % 12}.npy" for number in NUMBERS]
    save_files(paths, IQ)
    pd.DataFrame({"file": paths, "label": LABELS}).to_csv("set/labels.csv", index=False)
    read_and_check("set")


@pytest.mark.parametrize(
    ("template", "labels_option", "groups_option"),
    [
        ("{label}/day{day}/{number}", "level1", "level2"),
        ("rx{day}/{label}/{number}", "level2", "level1"),
        ("rx{day}/{label}_{number}", "prefix", "level1"),
    ],
)
def test_paths_with_two_possible_classes_need_options(template, labels_option, groups_option):
    paths = [
        template.format(label=label, day=number % 2, number=number) + ".npy"
        for number, label in enumerate(LABELS)
    ]
    save_files(paths, IQ)
    with pytest.raises(InputError, match=rf":labels={labels_option} \('BPSK', 'FM', \.\.\.\)"):
        read_and_check("set")
    with pytest.raises(InputError, match=f":groups={groups_option} "):
        read_and_check(f"set:labels={labels_option}")
    captures = read_and_check(f"set:labels={labels_option}:groups={groups_option}")
    assert [int(capture[-1]) for capture in captures] == (NUMBERS % 2).tolist()


@pytest.mark.parametrize(
    ("template", "option"), [("{}/capture{}", ""), ("{}_{}", ":labels=prefix")]
)
def test_several_files_for_a_class_need_groups_option(template, option):
    captures = np.array([template.format(LABELS[number], number % 2) for number in NUMBERS])
    save_files(
        [f"{name}.npy" for name in set(captures)], (IQ[captures == n] for n in set(captures))
    )
    with pytest.raises(InputError, match=option or ":groups=file"):
        read_and_check("set")
    assert read_and_check(f"set{option}:groups=file").tolist() == captures.tolist()
    assert read_and_check(f"set{option}:groups=none") is None


def test_matlab_files_without_a_frame_count_need_layout():
    names = np.unique(LABELS)
    save_files([f"{name}.mat" for name in names], [COMPLEX[name == LABELS].T for name in names])
    with pytest.raises(InputError, match=":layout=nl or :layout=ln"):
        read_and_check("set")
    read_and_check("set:layout=ln")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("capture_file", np.strings.add("r", (NUMBERS // 2).astype(str))),
        ("session", NUMBERS % 3),
        ("rec_id", NUMBERS % 5),
        ("anything", NUMBERS // 2 + 1000.0),
        ("anything", np.strings.add(LABELS, (NUMBERS % 2).astype(str))),
    ],
)
def test_array_that_could_identify_captures_needs_groups_option(name, values):
    np.savez("x.npz", iq=IQ, labels=LABELS, snr=0 * NUMBERS, **{name: values})
    with pytest.raises(InputError, match=f":groups={name} .*:groups=none"):
        read_and_check("x.npz")
    assert read_and_check(f"x.npz:groups={name}").tolist() == values.tolist()


def test_arrays_that_cannot_identify_captures_are_ignored():
    arrays = {
        "filename": NUMBERS.astype(str),
        "family": np.strings.lower(LABELS),
        "sps": NUMBERS % 3,
    }
    np.savez("x.npz", iq=IQ, labels=LABELS, snr=0 * NUMBERS, cfo=NUMBERS / 7, **arrays)
    assert read_and_check("x.npz") is None


@pytest.mark.parametrize(
    ("heading", "template"), [("id", "{}05"), ("sample", "s{}"), ("name", "frame-{:04}")]
)
def test_shuffled_identifiers_are_not_joined_in_row_order(heading, template):
    np.save("iq.npy", IQ)
    table = pd.DataFrame({heading: map(template.format, NUMBERS), "label": LABELS})
    table.to_csv("tags.csv", index=False)
    read_and_check("iq.npy:labels=tags.csv")
    table = table.sample(frac=1, random_state=0)
    table.to_csv("tags.csv", index=False)
    with pytest.raises(InputError, match=f"'{heading}' numbers the rows out of order"):
        read_and_check("iq.npy:labels=tags.csv")
    if heading != "id":  # a `frame` column must be consecutive
        table.rename(columns={heading: "frame"}).to_csv("tags.csv", index=False)
        read_and_check("iq.npy:labels=tags.csv")


def test_csv_of_32_complex_samples_is_read_as_frames():
    np.savetxt("iq.csv", COMPLEX[:, :32], "%.9g%+.9gj" + ",%.9g%+.9gj" * 31)
    pd.DataFrame({"label": LABELS}).to_csv("tags.csv", index=False)
    frames = read(Path("iq.csv"), labels="tags.csv")
    assert np.array_equal(frames.iq[:], IQ[..., :32])
    assert list(frames.labels) == list(LABELS)


def test_csv_with_float_columns_after_integer_samples_is_refused():
    generator = np.random.default_rng(0)
    columns = generator.integers(-999, 999, (24, 128)), generator.normal(size=(24, 2))
    np.savetxt("iq.csv", np.hstack(columns), delimiter=",")
    np.save("y.npy", LABELS)
    with pytest.raises(InputError, match="column 129 does not hold samples"):
        read(Path("iq.csv"), labels="y.npy", layout="ncl")


def test_file_outside_the_class_directories_is_refused():
    paths = [f"{label}/{number}.npy" for number, label in enumerate(LABELS)]
    save_files([*paths, "mean.npy"], [*IQ, IQ.mean(axis=0)])
    with pytest.raises(InputError, match="'mean' is in no class directory"):
        read(Path("set"))
