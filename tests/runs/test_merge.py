import shutil
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from amcbench import InputError, api
from amcbench.leaderboard.load import load_leaderboard
from amcbench.records.origin import get_workspace_id
from amcbench.records.store import Store
from report.factory import GPU, make_record, make_timing, save_results

RELEASED = Path(__file__).parents[1] / "released"
RUN = "run --models nets.py:Moody --dataset tones.npz --recipe short --epochs 1 --no-figures"


def read_files(directory):
    """Return the content of each file by its relative path, without locks."""
    paths = (path for path in Path(directory).rglob("*") if path.suffix != ".lock")
    return {path.relative_to(directory): path.read_bytes() for path in paths if path.is_file()}


def list_accuracies(directory):
    """Return the sorted test accuracies of each row, by table."""
    return sorted(
        sorted([run.test.accuracy for run in row.runs] for row in table.rows)
        for table in load_leaderboard(Path(directory)).tables
    )


def make_user_record(accuracy, code, workspace="", **keywords):
    record = make_record("Net", accuracy, code=code, **keywords)
    values = {"name": "model.py:Net", "origin": "0123abcd", "workspace": workspace}
    return replace(record, model=replace(record.model, **values))


@pytest.mark.parametrize("release", ["format1", "1692648/out", "f20e571/out"])
def test_merge_carries_every_stored_file_and_is_idempotent(release, tmp_path):
    source, out = shutil.copytree(RELEASED / release, tmp_path / "source"), tmp_path / "out"
    for name in "results/future/kind.json", "checkpoints/tensorboard/a-0123456789abcdef/events":
        (source / name).parent.mkdir(parents=True)
        (source / name).write_text("{}")
    source_files = read_files(source)
    assert set(api.merge(source, out)["status"]) == {"added"}
    merged_files = read_files(out)
    for path, content in source_files.items():
        is_record = path.parent == Path("results")
        assert path in merged_files if is_record else merged_files[path] == content
    assert list_accuracies(out) == list_accuracies(source)
    assert set(api.merge([source, source], out)["status"]) == {"duplicate"}
    assert (read_files(out), read_files(source)) == (merged_files, source_files)


def test_merge_keeps_both_results_of_one_run_with_their_weights(amcbench, monkeypatch):
    amcbench(f"{RUN} --out local --no-timing")
    monkeypatch.setenv("MOOD", "1")
    amcbench(f"{RUN} --out remote --no-timing")
    local_files = read_files("local")
    assert "has two results" in amcbench("merge remote --out local").stdout
    assert read_files("local").items() >= local_files.items()
    amcbench("merge local --out third")
    for out in "local", "third":
        [conflict] = Path(out, "conflicts").glob("*/")
        for directory, original in (out, "local"), (conflict, "remote"):
            assert list_accuracies(directory) == list_accuracies(original)
            checks = api.verify("nets.py:Moody", "tones.npz", out=directory)
            assert list(checks["status"]) == ["passed", "passed"]
    [page] = Path("local/pages").glob("*/models/*.md")
    assert f"conflicts/{conflict.name}" in page.read_text(encoding="utf-8")

    for path in Path("local/results").glob("*.json"):
        path.unlink()
    assert "had no record here" in amcbench("merge remote --out local").stdout
    amcbench("verify nets.py:Moody --dataset tones.npz --out local")
    assert (
        set(local_files.values())
        >= {
            path.read_bytes()
            for path in Path("local/conflicts").glob("????????/checkpoints/*.safe*")
        }
        != set()
    )


@pytest.mark.parametrize(
    "records",
    [
        [make_user_record(0.5, "a"), make_user_record(0.7, "b", day=1)],
        [make_user_record(0.5, "a", "copied"), make_user_record(0.7, "b", "copied", day=1)],
        [make_record("net", 0.5, code="version 1"), make_record("net", 0.7, code="2", day=1)],
        *(
            [
                make_user_record(0.5, "a", workspace, options={"width": 8}),
                make_user_record(0.7, "a", workspace, options={"width": 2}, day=1),
            ]
            for workspace in ("", "copied")
        ),
    ],
    ids=["released", "copied directory", "plugin versions", "defaults", "defaults in a copy"],
)
@pytest.mark.parametrize("order", [1, -1])
def test_merge_shows_two_models_with_one_name(records, order, tmp_path):
    first, second = records[::order]
    out, source = save_results(tmp_path / "a", [first]), save_results(tmp_path / "b", [second])
    api.merge(source, out)
    assert list_accuracies(out) == [[[0.5], [0.7]]]
    files = read_files(out)
    api.merge(source, out)
    assert read_files(out) == files


def test_merge_joins_seeds_and_devices_and_reports_a_second_timing(tmp_path):
    first, second = (make_user_record(0.5, "same", seed=seed) for seed in (0, 1))
    out = save_results(tmp_path / "a", [first], [make_timing(first, 100)])
    timings = [make_timing(first, 200), make_timing(first, 5, GPU)]
    report = api.merge(save_results(tmp_path / "b", [first, second], timings), out)
    assert sorted(report["status"]) == ["added", "conflict", "duplicate"]
    [row] = load_leaderboard(out).tables[0].rows
    assert len(row.runs) == 2
    assert sorted(round(row.get_time_ms(device, "prediction")) for device in row.timings) == [
        5,
        100,
    ]
    assert len(list(out.glob("conflicts/*/results/timings/*.json"))) == 1


@settings(max_examples=10)
@given(st.lists(st.tuples(*[st.integers(0, 1)] * 4), min_size=2, max_size=4))
def test_merge_loses_no_result_and_is_idempotent(tmp_path_factory, draws):
    root, expected = tmp_path_factory.mktemp("merge"), set()
    for index, (code, seed, frames, result) in enumerate(draws):
        accuracy = (10 + 8 * code + 4 * seed + 2 * frames + result) / 100
        record = make_user_record(accuracy, str(code), seed=seed, day=index)
        record = replace(record, data=replace(record.data, fingerprint=(1.0, float(frames))))
        save_results(root / str(index), [record], [make_timing(record)])
        expected.add(accuracy)
    sources, out = sorted(root.iterdir()), root / "out"
    api.merge(sources, out)
    tables, stored = list_accuracies(out), Store(out).read_results()
    shown = [accuracy for table in tables for row in table for accuracy in row]
    assert len(tables) == len({frames for _, _, frames, _ in draws})
    assert len(shown) == len({draw[:3] for draw in draws})
    assert {*shown, *(run.test.accuracy for _, run in stored.conflicts)} == expected
    assert {timing.key for timing in stored.timings} == {run.key for run in stored.records}
    files = read_files(out)
    api.merge(sources[::-1], out)
    assert read_files(out) == files


@pytest.mark.parametrize(("owner", "function"), [(shutil, "copyfile"), (Path, "rename")])
def test_interrupted_merge_changes_nothing(owner, function, tmp_path, monkeypatch):
    out = save_results(tmp_path / "out", [make_record()])
    before, original, calls = read_files(out), getattr(owner, function), []

    def interrupt_third_call(*arguments):
        calls.append(original(*arguments))
        if len(calls) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(owner, function, interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        api.merge(RELEASED / "format1", out)
    assert read_files(out) == before
    api.merge(RELEASED / "format1", out)
    assert len(list_accuracies(out)) == 2


def test_merge_reports_bad_input(amcbench, workspace):
    with pytest.raises(InputError, match="has no results/"):
        api.merge(workspace, "out")
    assert not Path("out").exists()
    source = save_results(workspace / "source", [make_record()])
    (source / "results" / "broken.json").write_text("{")
    output = amcbench("merge source --out out", code=1).stdout
    assert "broken.json" in output
    assert "1 run added" in output


@pytest.mark.parametrize("sources", [["copy"], ["original", "copy"]])
def test_merge_of_an_edited_copy_keeps_the_original_row(tmp_path, sources):
    workspace = get_workspace_id(tmp_path / "original")
    original = make_user_record(0.5, "a" * 16, workspace)
    edited = make_user_record(0.7, "b" * 16, workspace)
    edited = replace(edited, finished=original.finished + timedelta(hours=1))
    save_results(tmp_path / "original", [original])
    save_results(tmp_path / "copy", [original, edited])
    out = tmp_path / ("third" if "original" in sources else "original")
    for _ in range(2):
        api.merge([tmp_path / name for name in sources], out)
        assert list_accuracies(out) == [[[original.test.accuracy], [edited.test.accuracy]]]
