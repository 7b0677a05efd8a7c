import json
import os
import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest

from amcbench import Dataset, Frames, InputError, Model, hookimpl
from amcbench.data.sources import DataSource
from amcbench.models.resolve import resolve_models
from amcbench.plugin import registry as plugins
from manual import extract_code_blocks
from toys import make_tones


def make_plugin(hook, components):
    return SimpleNamespace(**{hook: hookimpl(lambda: components)})


@pytest.fixture
def registry():
    plugins.get_registry.cache_clear()
    yield plugins.get_registry
    plugins.get_registry.cache_clear()


def test_broken_plugin_is_listed_and_other_plugins_load(amcbench, workspace, monkeypatch, registry):
    (workspace / "wrong.py").write_text(
        "import amcbench\n@amcbench.hookimpl\ndef amcbench_models(): return ['[red]']"
    )
    sys.path.append(str(workspace))
    entries = [EntryPoint(name, name, "amcbench") for name in ("absent", "wrong")]
    installed = plugins.entry_points(group="amcbench")
    monkeypatch.setattr(plugins, "entry_points", lambda group: [*entries, *installed])
    listing = amcbench("list").stdout
    assert "Broken plugin absent: ModuleNotFoundError" in listing
    assert (
        "Broken plugin wrong: TypeError: amcbench_models() must return a list of Model" in listing
    )
    assert any(line.split()[:2] == ["mcldnn", "amcbench:baselines"] for line in listing.split("\n"))


def test_duplicate_name_fails_only_when_requested(registry):
    registry().register_plugin(make_plugin("amcbench_models", [Model("mcldnn", print)]), "rival")
    assert resolve_models("cnn2")[0].label == "cnn2"
    with pytest.raises(InputError, match="claimed by amcbench:baselines and rival"):
        resolve_models("mcldnn")


@pytest.mark.parametrize(
    ("standing", "expected"),
    [("other", (False, False)), ("plausible", (True, False)), ("verified", (True, True))],
)
def test_data_label_omits_the_hash_only_for_official_data(workspace, registry, standing, expected):
    arrays = make_tones()
    dataset = Dataset(
        "famous",
        lambda path: Frames(arrays.iq, arrays.labels, arrays.snr),
        locate=lambda hint: hint,
        standing=lambda path, frames: standing,
    )
    registry().register_plugin(make_plugin("amcbench_datasets", [dataset]), "test")
    by_name, by_path = (
        DataSource("famous", Path("tones.npz")).open(),
        DataSource("tones.npz").open(),
    )
    assert by_name.identity == by_path.identity
    assert (by_name.label == "famous", by_path.label == "famous") == expected


def test_model_groups_contain_paper_models_and_sweeps():
    assert {"tcn_gru", "tcn4_wop", "mcldnn"} < {
        model.label for model in resolve_models("tcn_gru_paper")
    }
    assert {"tcgdnn_c", "dae"} < {model.label for model in resolve_models("tcgdnn_paper")}
    assert len(resolve_models("tcn_gru_search")) == 15 + 9 + 7 - 2
    assert len(resolve_models("all,baselines")) == len(plugins.get_registry().models.list_names())


@pytest.mark.parametrize("name", ["../up", "9lives", "a;b", "mcldnn", "taken"])
def test_new_plugin_rejects_invalid_names_and_existing_directories(amcbench, workspace, name):
    (workspace / "amcbench-plugin-taken").mkdir()
    before = set(workspace.rglob("*"))
    amcbench(f"new-plugin {name}", code=2)
    assert set(workspace.rglob("*")) == before


def test_new_plugin_and_documented_plugin_install_and_run(amcbench, workspace, start):
    amcbench("new-plugin my-net")
    documented_directory = workspace / "documented"
    documented_directory.mkdir()
    (documented_directory / "pyproject.toml").write_text(
        extract_code_blocks("plugins.md", "toml")[0]
    )
    (documented_directory / "amcbench_plugin_example.py").write_text(
        "\n".join(extract_code_blocks("plugins.md", "python"))
    )
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run(
        [*pip, "--target", "site", "./amcbench-plugin-my-net", documented_directory], check=True
    )
    search_path = filter(None, [str(workspace / "site"), os.environ.get("PYTHONPATH")])
    installed = {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}

    scaffold_test_command = [sys.executable, "-m", "pytest", "-q", "amcbench-plugin-my-net/tests"]
    subprocess.run(scaffold_test_command, env=installed, check=True)
    line = "run --models my_net,linear --dataset keying --preprocess clip:level=0.5 --recipe short"
    command = start(f"{line} --no-figures", env=installed)
    assert command.wait() == 0, command.stderr.read()
    rows = json.loads(amcbench("leaderboard --format json").stdout)
    assert {(row["model"], row["dataset"]) for row in rows} == {
        ("my_net+clip:level=0.5", "keying"),
        ("linear+clip:level=0.5", "keying"),
    }
    assert rows[0]["accuracy"] > 0.9
    script = (
        "from amcbench import api; from amcbench.cli import main\n"
        "quick = dict(recipe='sgd', method='negate', timing=False, figures=False)\n"
        "print(api.run('linear', 'keying', **quick).model[0], api.count('keying'))\n"
        "main(['--help'])"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script], env=installed, text=True)
    assert stdout.startswith("linear+negate 200")
    assert "number of test frames" in stdout
