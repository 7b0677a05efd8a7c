"""Different components never share a row or a key, and `remove` touches only its row."""

import random
import runpy
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from amcbench import InputError, api
from amcbench.leaderboard.labels import RowReference
from amcbench.leaderboard.query import Query
from amcbench.leaderboard.tables import build_tables
from amcbench.records.origin import save_workspace_id
from amcbench.records.store import Store
from amcbench.runs.config import RunConfig
from amcbench.runs.plan import plan_jobs
from amcbench.training.trainer import TrainerOptions
from report.factory import make_record, save_results
from toys import NETS_SOURCE

SOURCE = """
from torch import nn
def aug(frames): return frames * {gain}
def Net(num_classes, width=4):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(width), nn.Softplus({gain}), nn.Linear(width, num_classes))
"""  # noqa: E501
OPTIONS = {"dataset": "tones.npz", "recipe": "short", "epochs": 1, "device": "cpu"}
RUN_OPTIONS = OPTIONS | {"timing": False, "figures": False, "fast_step": False}
DIRECTORIES = "a", "b", "x/c/d", "y/c/d"


def write_component(path, gain):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(SOURCE.format(gain=gain))
    torch.save({"bias": torch.tensor(gain)}, Path(path).with_name("best.pt"))


def save_untrained_record(models, out="leaderboard", **options):
    """Store a synthetic record under the spec and names of a planned job, and return its key."""
    store, config = Store(Path(out)), RunConfig(models=models, **OPTIONS, **options)
    save_workspace_id(store.root)
    (job,) = plan_jobs(config, store, [torch.device("cpu")], TrainerOptions())
    finished = store.read_results().get_next_timestamp()
    fields = {"key": job.spec.key, "spec": job.spec, "model": job.get_model_info()}
    store.save_record(replace(make_record(frames_per_cell=1), finished=finished, **fields))
    return job.spec.key


def get_keys_by_label(out="leaderboard"):
    tables = build_tables(Store(Path(out)).read_results())
    rows = [row for table in tables for row in table.rows + table.variants]
    return {row.label: [run.key for run in row.runs] for row in rows}


def find_key(text, out="leaderboard"):
    query = Query(Path(out), build_tables(Store(Path(out)).read_results()))
    return query.select_table([RowReference.parse(text)], {}, "")[1][0].runs[0].key


def save_random_rows(rng):
    """Return the key of each of several rows with namesakes, by the reference that selects it."""
    for gain, directory in enumerate(DIRECTORIES, 1):
        write_component(f"{directory}/m.py", gain)
    keys = {}
    while len(keys) < 7:
        model = f"{rng.choice(DIRECTORIES[:2])}/m.py:Net{rng.choice(['', '', ':width=2'])}"
        options = {
            "preprocess": f"{rng.choice(DIRECTORIES)}/m.py:aug",
            "method": f"{rng.choice(DIRECTORIES)}/m.py:aug",
            "init": f"{rng.choice(DIRECTORIES)}/best.pt",
        }
        names = [name for name in options if rng.random() < 0.5]
        options = {name: options[name] for name in names}
        segments = [f"init:from={v}" if k == "init" else v for k, v in options.items()]
        if (text := "+".join([model, *segments])) not in keys:
            keys[text] = save_untrained_record(model, **options)
    return keys


@pytest.mark.parametrize("seed", range(2))
def test_different_components_never_share_a_row_or_a_key(workspace, seed):
    keys = save_random_rows(random.Random(seed))
    keys_by_label = get_keys_by_label()
    assert sorted(keys_by_label.values()) == sorted([key] for key in set(keys.values()))
    assert len(keys_by_label) == len(keys)
    assert {text: find_key(text) for text in keys} == keys
    assert {label: [find_key(label)] for label in keys_by_label} == keys_by_label


@pytest.mark.parametrize("seed", [3])
def test_remove_touches_only_its_row(workspace, monkeypatch, seed):
    monkeypatch.setattr("amcbench.runs.remove.publish_leaderboard", lambda *_, **__: None)
    keys = save_random_rows(rng := random.Random(seed))
    user_files = [
        Path("leaderboard", name.format(key))
        for key in keys.values()
        for name in ("results/Net-{}.txt", "results/old/Net-{}.json", "checkpoints/Net-{}.onnx")
    ]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    for text in rng.sample(list(keys), len(keys)):
        assert [path.name for path in api.remove(text)] == [f"Net-{keys.pop(text)}.json"]
        assert {text: find_key(text) for text in keys} == keys
        with pytest.raises(InputError, match="No results"):
            api.remove(text)
    assert all(path.exists() for path in user_files)


@pytest.mark.parametrize("is_requested", [False, True])
def test_remove_keeps_the_variant_that_was_the_default(workspace, is_requested):
    write_component("m.py", 1)
    variant_key = save_untrained_record("m.py:Net")
    Path("m.py").write_text(Path("m.py").read_text().replace("width=4", "width=6"))
    save_untrained_record("m.py:Net")
    if is_requested:
        api.run("m.py:Net:width=4", **RUN_OPTIONS)
    api.remove("m.py:Net")
    assert get_keys_by_label() == {"m.py:Net:width=4": [variant_key]}


def test_edited_method_supersedes_only_its_own_row(workspace):
    keys = {}
    for gain, directory in enumerate(["mine", "rival", "mine"], 1):
        write_component(f"{directory}/m.py", gain)
        method = f"{directory}/m.py:aug"
        keys[f"nets.py:Small+{method}"] = [save_untrained_record("nets.py:Small", method=method)]
    assert get_keys_by_label() == keys


def test_function_as_method_and_as_preprocessor_has_two_rows(workspace):
    write_component("m.py", 1)
    for option in "method", "preprocess":
        save_untrained_record("nets.py:Small", **{option: "m.py:aug"})
    keys_by_label = get_keys_by_label()
    assert len(keys_by_label) == 2
    assert {label: [find_key(label)] for label in keys_by_label} == keys_by_label


def test_equal_paths_of_two_authors_have_two_rows(workspace):
    keys = []
    for gain, author in enumerate(["first", "second"], 1):
        write_component(f"{author}/model.py", gain)
        keys.append(save_untrained_record(f"{author}/model.py:Net", f"{author}/out"))
    shutil.copytree("second/out/results", "first/out/results", dirs_exist_ok=True)
    keys_by_label = get_keys_by_label("first/out")
    assert sorted(find_key(label, "first/out") for label in keys_by_label) == sorted(keys)
    assert find_key("first/model.py:Net", "first/out") == keys[0]


def test_moved_project_keeps_its_row(workspace):
    write_component("before/model.py", 1)
    save_untrained_record("before/model.py:Net", "before/out")
    Path("before").rename("after")
    write_component("after/model.py", 2)
    key = save_untrained_record("after/model.py:Net", "after/out")
    assert get_keys_by_label("after/out") == {"model.py:Net": [key]}


def test_objects_with_one_name_have_a_row_each(workspace):
    def make_method(gain):
        def aug(frames):
            return frames * gain

        return aug

    def scale(frames, gains=()):
        return frames * gains[0]

    methods = [lambda frames: frames * 1, lambda frames: frames * 0, *map(make_method, (1, 2))]
    methods += [partial(scale, gains=[1]), partial(scale, gains=[2])]
    for gain, directory in enumerate(["mine", "rival"], 1):
        write_component(f"{directory}/m.py", gain)
        methods.append(runpy.run_path(f"{directory}/m.py")["aug"])
    keys = [save_untrained_record("nets.py:Small", method=method) for method in methods]
    assert sorted(get_keys_by_label().values()) == sorted([key] for key in keys)


def test_time_limit_hides_the_score_of_edited_code(workspace):
    write_component("m.py", 1)
    key = save_untrained_record("m.py:Net")
    write_component("m.py", 2)
    api.run("m.py:Net", time_limit=1e-9, **RUN_OPTIONS)
    assert get_keys_by_label() == {}
    page = Path("leaderboard/README.md").read_text()
    assert ("m.py:Net" in page, "Earlier code is not shown" in page) == (False, True)
    write_component("m.py", 1)
    api.run("m.py:Net", **RUN_OPTIONS)
    assert get_keys_by_label() == {"m.py:Net": [key]}


def test_view_ranks_for_a_user_model_only(workspace):
    for model in "nets.py:Small", "nets.py:Small:view=ap", "cnn2:view=ap":
        key = save_untrained_record(model)
        assert find_key(model) == key
    (table,) = build_tables(Store(Path("leaderboard")).read_results())
    assert sorted(row.label for row in table.rows) == ["nets.py:Small", "nets.py:Small:view=ap"]
    assert [row.label for row in table.variants] == ["cnn2:view=ap"]


def test_file_read_during_training_is_part_of_the_key(workspace):
    Path("m.py").write_text(
        "def aug(frames):\n"
        "    with open('gain.txt') as gain, open('log.txt', 'a') as log:\n"
        "        log.write('step')\n"
        "        open('log.txt').close()\n"
        "        return frames * float(gain.read())\n"
    )
    keys = []
    for gain in "1", "0", "1":
        Path("gain.txt").write_text(gain)
        api.run("nets.py:Small", method="m.py:aug", **RUN_OPTIONS)
        keys += get_keys_by_label()["nets.py:Small+aug"]
    assert keys[0] == keys[2] != keys[1]


def test_leaderboard_refuses_to_filter_by_snr_and_names_the_column(workspace):
    save_results(Path("leaderboard"), [make_record("a", snrs=(0.0, 10.0))])
    with pytest.raises(InputError, match="--columns accuracy@0"):
        api.leaderboard(models="a", snr=0)
    assert "accuracy@0" in api.leaderboard(models="a", columns="accuracy@0")


def test_files_that_differ_only_in_a_default_have_a_row_each(workspace):
    keys = {}
    for width, directory in enumerate(["mine", "rival"], 2):
        (path := Path(directory, "m.py")).parent.mkdir()
        source = NETS_SOURCE.replace("width=8", f"width={width}")
        path.write_text(
            f"{source}\ndef aug(frames, gain={width}): return frames * gain"
            f"\ndef scale(frames, gain={width}): return gain * frames"
        )
        keys[f"{path}:Small"] = save_untrained_record(f"{path}:Small")
        keys[f"cnn2+{path}:aug"] = save_untrained_record("cnn2", method=f"{path}:aug")
        keys[f"cnn2+{path}:scale"] = save_untrained_record("cnn2", preprocess=f"{path}:scale")
    assert get_keys_by_label() == {label: [key] for label, key in keys.items()}
    assert {label: find_key(label) for label in keys} == keys
