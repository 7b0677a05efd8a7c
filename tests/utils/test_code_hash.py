"""A run's key changes if and only if its result can. Tables show the last requested code."""

import importlib
import json
import linecache
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from amcbench import Model, api, hookimpl
from amcbench.models.resolve import resolve_model
from amcbench.plugin.registry import get_registry
from amcbench.utils.code_hash import CodeHasher
from amcbench.utils.user_files import is_library_file
from toys import QUICK_ARGUMENTS

NET_SOURCE = """
from torch import nn
WIDTH = 4
def block(kernel=3): return nn.Conv1d(2, WIDTH, kernel)
class Net(nn.Module):
    def __init__(self, classes, bias=True):
        super().__init__()
        self.conv, self.head = block(), nn.Linear(WIDTH, classes, bias)
    def forward(self, x):
        return self.head(self.conv(x).relu().mean(2))
"""
DISTILLATION_SOURCE = """
from amcbench.api import load
def distill(model, frames, labels):
    return load("teacher")(frames) + sizes[0] + sizes_again[0]
sizes = sizes_again = [1]
"""
RUN_OPTIONS = {"recipe": "short", "epochs": 1, "figures": False, "timing": False}


def get_model_spec(request):
    return resolve_model(request).resolve_identity(32, 3)[0].spec


def get_specs_after_edits(path, sources, request="net.py:Net"):
    """Write each of `sources` to `path` in turn, and return the model's spec after each."""
    specs = []
    for source in sources:
        Path(path).write_text(source)
        specs.append(get_model_spec(request))
    return specs


def define_in_notebook(cell, with_source=True, name="Net"):
    """Execute `cell` as a notebook does, and return the object `name` that it defines."""
    file_name, namespace = f"<cell {len(linecache.cache)}>", {"__name__": "__main__"}
    if with_source:  # as IPython registers it
        linecache.cache[file_name] = len(cell), None, cell.splitlines(True), file_name
    exec(compile(cell, file_name if with_source else "<string>", "exec"), namespace)
    return namespace[name]


@pytest.fixture
def run(amcbench):
    """Return a function that runs models, and returns whether any run was trained."""
    return lambda arguments: (
        "Runs to train"
        in amcbench(f"run {QUICK_ARGUMENTS} --no-timing --epochs 1 --models {arguments}").stderr
    )


@pytest.fixture
def read_leaderboard(amcbench):
    """Return a function that reads each leaderboard row's numbers of seeds and parameters."""

    def read_rows():
        rows = json.loads(amcbench("leaderboard --format json").stdout)
        return {row["model"]: (row["seeds"], row["parameters"]) for row in rows}

    return read_rows


@pytest.mark.parametrize(
    "edit",
    [
        ("WIDTH = 4", "# a comment\n\n\nWIDTH = (\n    4\n)"),
        ("x):\n", "x: 'Tensor') -> 'Tensor':\n        'What it does.'\n"),
        ("(nn.Module):\n", "(nn.Module):\n    'A network.'\n"),
        ("class Net", "class Unused: width = 9\nclass Net"),
        ("\n", "\r\n"),
    ],
)
def test_key_ignores_comments_formatting_and_unused_code(workspace, edit):
    before, after = get_specs_after_edits("net.py", [NET_SOURCE, NET_SOURCE.replace(*edit)])
    assert before == after == get_model_spec(define_in_notebook(NET_SOURCE.replace(*edit)))


@pytest.mark.parametrize(
    "edit",
    [
        ("WIDTH = 4", "WIDTH = 5"),
        ("kernel=3", "kernel=5"),
        ("relu", "tanh"),
        ("mean(2)", "mean(2) * 0.0"),
        ("import nn", "import nn\nfrom types import SimpleNamespace as N\nnn = N(**vars(nn))"),
    ],
)
def test_key_changes_with_an_edit_that_can_affect_the_result(workspace, edit):
    sources = NET_SOURCE, NET_SOURCE.replace(*edit)
    assert len({spec.code for spec in get_specs_after_edits("net.py", sources)}) == 2
    for with_source in True, False:
        assert (
            len(
                {get_model_spec(define_in_notebook(source, with_source)).code for source in sources}
            )
            == 2
        )


def test_key_is_independent_of_machine_and_python_version():
    assert get_model_spec(define_in_notebook(NET_SOURCE)).code == "ebef01ad44a41e34"


def test_key_of_code_that_imports_an_api_function_is_that_of_f20e571():
    assert (
        CodeHasher(define_in_notebook(DISTILLATION_SOURCE, name="distill")).digest
        == "ddcd34a5f482212a"
    )


@pytest.mark.parametrize(
    ("header", "expression"),
    [
        ("from lib.sizes import SCALE", "SCALE"),
        ("import lib.sizes", "lib.sizes.SCALE"),
        ("import sys; sys.path.append('lib'); import sizes", "sizes.SCALE"),
        ("import sys; sys.path.append('lib'); import sizes", "getattr(sizes, 'SC' + x_name)"),
        ("import importlib", "importlib.import_module(f'lib.{x_module}').SCALE"),
        ("def late():\n    from lib.sizes import SCALE\n    return SCALE", "late()"),
        ("from lib.sizes import *", "globals()['SC' + x_name]"),
        ("from lib.sizes import SCALE; nn.extra_scale = SCALE", "nn.extra_scale"),
    ],
)
def test_key_covers_a_helper_module_however_it_is_imported(
    workspace, monkeypatch, header, expression
):
    monkeypatch.setattr(torch.nn, "extra_scale", 0, raising=False)
    source = NET_SOURCE.replace(
        "WIDTH = 4", f"WIDTH, x_name, x_module = 4, 'ALE', 'sizes'\n{header}"
    )
    Path("net.py").write_text(
        source.replace("__init__()", f"__init__(); self.scale = {expression}")
    )
    Path("lib").mkdir()
    first, second, third = get_specs_after_edits(
        "lib/sizes.py", ["SCALE = 2", "SCALE = 3", "SCALE = 2  # back"]
    )
    assert first == third != second


@pytest.mark.parametrize(
    ("load", "save"),
    [
        ("open('w' + 'idth.txt').read()", lambda n: Path("width.txt").write_text(str(n))),
        ("torch.load('start.ckpt')", lambda n: torch.save(torch.tensor(n), "start.ckpt")),
        (
            "load_file('a.safetensors')",
            lambda n: save_file({"a": torch.tensor(n)}, "a.safetensors"),
        ),
    ],
)
@pytest.mark.parametrize("at_import", [False, True])
def test_key_covers_files_that_the_model_reads(workspace, load, save, at_import):
    source = NET_SOURCE.replace(
        "__init__()", f"__init__(); self.start = {'START' if at_import else load}"
    )
    header = f"import torch\nfrom safetensors.torch import load_file\nSTART = {at_import and load}"
    Path("net.py").write_text(header + source)
    specs = []
    for value in 1, 2, 1:
        save(value)
        specs.append(get_model_spec("net.py:Net"))
    assert specs[0] == specs[2] != specs[1]


def test_key_ignores_the_device_that_a_script_selects(workspace):
    source = NET_SOURCE.replace("self.conv(x)", "self.conv(x.to(DEVICE) if use_cuda else x)")
    headers = "DEVICE, use_cuda = 'cpu', False", "DEVICE, use_cuda = 'cuda:1', True"
    first, second = get_specs_after_edits("net.py", [header + source for header in headers])
    assert first == second


def test_config_file_edit_during_a_command_fails_later_runs(amcbench, records, monkeypatch):
    monkeypatch.setattr("amcbench.runs.execute.MAX_RESTARTS", 0)  # A restart builds it again too.
    Path("cfg.json").write_text("1")
    edit = "if len(x) > 9: open('cfg.json', 'w').write('2')\n        return self.head"
    source = NET_SOURCE.replace(
        "__init__()", "__init__(); self.scale = int(open('cfg.json').read())"
    )
    Path("net.py").write_text(source.replace("return self.head", edit))
    result = amcbench(
        f"run --models net.py:Net {QUICK_ARGUMENTS} --no-timing --epochs 1 --seeds 2", code=2
    )
    assert "cfg.json changed during the command" in result.stderr
    assert [record["spec"]["seed"] for record in records()] == [0]


def test_table_shows_the_last_requested_code_in_all_rows(amcbench, run, read_leaderboard):
    Path("net.py").write_text(NET_SOURCE)
    run("net.py:Net --seeds 2")
    run("net.py:Net --preprocess unit_rms")
    first = {"net.py:Net": (2, 43), "net.py:Net+unit_rms": (1, 43)}
    assert read_leaderboard() == first
    Path("net.py").write_text(NET_SOURCE.replace("WIDTH = 4", "WIDTH = 5"))
    assert run("net.py:Net")
    assert read_leaderboard() == {"net.py:Net": (1, 53)}
    assert "No results" in amcbench("compare net.py:Net net.py:Net+unit_rms", code=2).stderr
    Path("net.py").write_text("# as it was" + NET_SOURCE)
    assert not run("net.py:Net")
    assert read_leaderboard() == first
    amcbench("leaderboard --check")


def test_model_files_with_the_same_name_get_separate_rows(
    amcbench, workspace, run, read_leaderboard, monkeypatch
):
    for directory, width in ("mine", 4), ("rival", 5), ("third", 6):
        Path(directory).mkdir()
        Path(directory, "model.py").write_text(NET_SOURCE.replace("WIDTH = 4", f"WIDTH = {width}"))
    run("mine/model.py:Net,cumulants")
    assert "No results" in amcbench("compare rival/model.py:Net cumulants", code=2).stderr
    run("rival/model.py:Net")
    assert not run("mine/model.py:Net,rival/model.py:Net")
    assert (
        read_leaderboard().items()
        > {"mine/model.py:Net": (1, 43), "rival/model.py:Net": (1, 53)}.items()
    )
    assert "fits several rows" in amcbench("compare model.py:Net cumulants", code=2).stderr
    monkeypatch.chdir("mine")
    comparison = api.compare("model.py:Net", "../rival/model.py:Net", "../leaderboard")
    assert (comparison.a.model, comparison.b.model) == ("mine/model.py:Net", "rival/model.py:Net")


def test_variant_that_becomes_the_default_is_relabeled_without_training(run, read_leaderboard):
    Path("net.py").write_text(NET_SOURCE)
    run("net.py:Net,net.py:Net:bias=false")
    Path("net.py").write_text(NET_SOURCE.replace("bias=True", "bias=False"))
    assert not run("net.py:Net")
    assert read_leaderboard() == {"net.py:Net": (1, 40)}
    old_default = api.evaluate("net.py:Net:bias=true", "tones.npz", impair="gain")
    assert set(old_default["model"]) == {"net.py:Net:bias=True"}


def test_declared_version_replaces_the_code_hash(workspace, run, read_leaderboard):
    def install_model(**changes):
        get_registry.cache_clear()
        modified_model = replace(model, **changes)
        get_registry().register_plugin(
            SimpleNamespace(amcbench_models=hookimpl(lambda: [modified_model])), "test"
        )

    def build(shape, classes, bias):
        return define_in_notebook(NET_SOURCE)(classes, bias)

    model = Model("mine", build, options={"bias": True}, version="1")
    try:
        install_model()
        run("mine,mine:bias=false")
        install_model(build=lambda *sizes, bias: build(*sizes, bias), options={"bias": False})
        assert (run("mine"), read_leaderboard()) == (False, {"mine": (1, 40)})
        install_model(version="2")
        assert (run("mine"), read_leaderboard()) == (True, {"mine": (1, 43)})
    finally:
        get_registry.cache_clear()


def test_key_is_equal_for_a_class_from_a_notebook_an_import_and_a_file(
    run, read_leaderboard, records
):
    Path("my_module.py").write_text(NET_SOURCE)
    table = api.run(define_in_notebook(NET_SOURCE), "tones.npz", jobs=1, **RUN_OPTIONS)
    assert table[["model", "parameters"]].to_numpy().tolist() == [["Net", 43]]
    assert not run("my_module.py:Net")
    assert read_leaderboard() == {"my_module.py:Net": (1, 43)}
    sys.path.insert(0, str(Path.cwd()))
    try:
        imported = importlib.import_module("my_module").Net
        api.run(imported, "tones.npz", **RUN_OPTIONS)
        assert len(records()) == 1
        Path("my_module.py").write_text(NET_SOURCE.replace("relu", "tanh"))
        assert get_model_spec(imported) != get_model_spec("my_module.py:Net")
    finally:
        del sys.modules["my_module"]


def test_compare_accepts_the_same_references_as_run(amcbench, run):
    run("cumulants")
    run("cumulants --preprocess gain:db=-1")
    for name in "cumulants+gain:db=-1", "cumulants:view=cumulant_features+gain:db=-1.0":
        assert api.compare(name, "cumulants").a.model == "cumulants+gain:db=-1.0"


def test_lambdas_on_one_line_have_the_hashes_of_lambdas_on_separate_lines(tmp_path):
    lambdas = ["lambda x: x * 1", "lambda x: x * 0", "lambda x: (lambda: x)()", "lambda x: 7"]
    digests = []
    for name, separator in ("joined", ", "), ("separate", ",\n"):
        (path := tmp_path / f"{name}.py").write_text(f"FUNCTIONS = [{separator.join(lambdas)}]")
        functions = runpy.run_path(str(path))["FUNCTIONS"]
        digests.append([CodeHasher(function).digest for function in functions])
    assert digests[0] == digests[1]
    assert len(set(digests[0])) == len(lambdas)


def test_package_installed_into_the_project_is_a_library(workspace):
    Path("helper-1.0.dist-info").mkdir()
    Path("helper-1.0.dist-info/RECORD").write_text("helper/__init__.py,sha256=x,1\n../bin/x,,\n")
    Path("helper").mkdir()
    Path("net.py").write_text("import helper\ndef Net(classes): return helper.build(classes)")
    digests = set()
    for version in 1, 2:
        Path("helper/__init__.py").write_text(f"def build(classes): return {version}")
        digests.add(resolve_model("net.py:Net").spec.code)
    sys.modules.pop("helper")
    assert len(digests) == 1
    assert not is_library_file(str(workspace / "net.py"))
