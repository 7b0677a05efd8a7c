import importlib
import json
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from amcbench import InputError, Model, Preprocessor, api
from amcbench.models.resolve import resolve_model, resolve_models
from toys import QUICK_ARGUMENTS

LINEAR_TEMPLATE = "nn.Sequential(nn.Flatten(), nn.Linear({}, {}))"


@pytest.mark.parametrize(
    ("arguments", "in_features", "out_features"),
    [
        ("", 64, 3),
        ("num_classes", 64, "num_classes"),
        ("shape, classes", "shape[0] * shape[1]", "classes"),
        ("in_channels=1, n_classes=11, seq_len=128", "in_channels * seq_len", "n_classes"),
        ("*, nb_classes, activation=nn.ReLU, **rest", 64, "nb_classes"),
    ],
)
def test_arguments_are_inferred_from_common_parameter_names(
    workspace, arguments, in_features, out_features
):
    body = LINEAR_TEMPLATE.format(in_features, out_features)
    (workspace / "net.py").write_text(f"from torch import nn\ndef make({arguments}): return {body}")
    assert resolve_model("net.py:make").build(32, 3)(torch.zeros(5, 2, 32)).shape == (5, 3)


@pytest.mark.parametrize(
    ("source", "request_text", "message"),
    [
        ("class MyNet: pass", "net.py:Mynet", "Did you mean 'MyNet'"),
        ("class MyNet: pass", "net.py", "Name what to use"),
        ("", "other.py:MyNet", "There is no file other.py"),
        ("\nimport absent", "net.py:MyNet", "line 2, fails to import: ModuleNotFoundError"),
        ("def broken(:", "net.py:MyNet", "SyntaxError"),
        ("def make(hidden): pass", "net.py:make", "needs the argument 'hidden'"),
        ("import torch; net = torch.nn.ReLU()", "net.py:net", "already built"),
    ],
)
def test_model_file_errors_name_their_cause(workspace, source, request_text, message):
    (workspace / "net.py").write_text(source)
    with pytest.raises(InputError, match=message):
        resolve_models(request_text)


def test_run_error_holds_the_successful_rows(workspace):
    with pytest.raises(api.RunError, match="a bug in the model") as exception_info:
        api.run("nets.py:Raises,nets.py:Small", "tones.npz", recipe="short", figures=False)
    assert exception_info.value.table["model"].tolist() == ["nets.py:Small"]


def test_label_includes_only_non_default_options():
    models = resolve_models("tcn_gru:kernel=3,tcn_gru:kernel=7,tcn_gru:view=ap,tcn_gru:view=iq")
    assert [model.label for model in models] == ["tcn_gru:kernel=3", "tcn_gru", "tcn_gru:view=iq"]
    assert [stage.label for stage in models[2].preprocessors] == ["iq"]


class CustomForward(nn.Module):
    def __init__(self, classes, forward_function):
        super().__init__()
        self.linear, self.forward_function = nn.Linear(64, classes), forward_function

    def forward(self, x):
        return self.forward_function(self.linear, x.flatten(1))


@pytest.mark.parametrize(
    ("forward_function", "check", "hint"),
    [
        (lambda linear, x: linear(x)[:, :2], "output", "output shape"),
        (lambda linear, x: linear(x[:, :9]), "output", "[3, 2, 32]"),
        (lambda linear, x: sys.exit(0), "output", "calls exit()"),
        (lambda linear, x: linear(x + torch.ones(64)), "one device", "device=x.device"),
        (lambda linear, x: linear(x).squeeze(), "batch size 1", "squeeze()"),
        (lambda linear, x: linear(x / x.norm(dim=1, keepdim=True)), "zero frame", "epsilon"),
        (lambda linear, x: linear(x - x.mean(0)), "independent frames", "affect one another"),
        (lambda linear, x: linear(nn.functional.dropout(x)), "independent frames", "training="),
        (lambda linear, x: x @ linear.weight.T, "parameters used", "linear.bias"),
        (lambda linear, x: linear(0 * x), "overfits one batch", "cannot overfit"),
    ],
)
def test_check_fails_only_the_check_for_the_defect(forward_function, check, hint):
    findings = api.check(
        lambda classes: CustomForward(classes, forward_function), classes=3, length=32
    )
    [(failed_check, problem)] = findings[~findings["passed"]][["check", "problem"]].to_numpy()
    assert failed_check == check
    assert hint in problem


def test_check_exit_code_reports_failure(amcbench):
    assert "FAIL" not in amcbench("check nets.py:Small").stdout
    assert "a bug in the model" in amcbench("check nets.py:Raises", code=1).stdout


def test_batch_dependent_model_is_rejected(workspace, records):
    def batch_dependent(classes):
        return CustomForward(classes, lambda linear, x: linear(x - x.mean(0)))

    with pytest.raises(api.RunError, match="affect one another"):
        api.run(batch_dependent, "tones.npz", recipe="short")
    assert records() == []


def test_partial_is_a_variant_with_validation_scores_only(workspace):
    def net(classes, dropout=0):
        return nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(64, classes))

    models = [partial(net, dropout=0.5), net]
    table = api.run(models, "tones.npz", recipe="short", figures=False, timing=False)
    assert table["model"].tolist() == ["net", "net:dropout=0.5"]
    assert table["accuracy"].notna().tolist() == [True, False]
    assert table["validation_accuracy"].notna().tolist() == [False, True]


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        {"dataset": ([], [])},
        {"split": (6, 2, 2)},
        {"seeds": 0},
        {"models": "a=1"},
        {"models": {"ours": "cnn2"}},
        {"preprocess": {"gain": 3}},
        {"epochs": 2.5},
        {"per_cell": "9"},
        {"models": Model("m", print, options={"a": {}})},
    ],
)
def test_run_rejects_invalid_python_arguments(workspace, invalid_arguments):
    with pytest.raises(InputError):
        api.run(**invalid_arguments)


HIDDEN_SIZE_SOURCE = """
from torch import nn
def stack(*sizes): return nn.Sequential(nn.Flatten(), *map(nn.Linear, sizes, sizes[1:]))
def dense(num_classes, output_dim=128): return stack(64, output_dim, num_classes)
def wide(num_classes, in_channels=64): return stack(64, in_channels, num_classes)
def weak(out_features=20, output_dim=11, cls=True): return stack(64, out_features, output_dim)
def mixed(num_classes, in_channels=16, seq_len=128):
    return stack(2 * seq_len, in_channels, num_classes)
"""


@pytest.mark.parametrize(
    ("name", "width", "call"),
    [
        ("dense", 128, "dense(num_classes=3)"),
        ("dense:output_dim=7", 7, "dense(num_classes=3, output_dim=7)"),
        ("wide", 64, "wide(num_classes=3)"),
        ("wide:in_channels=5", 5, "wide(num_classes=3, in_channels=5)"),
        ("weak", 20, "weak(output_dim=3)"),
        ("mixed", 16, "mixed(num_classes=3, seq_len=32)"),
    ],
)
def test_default_is_kept_unless_the_model_fails_with_it(workspace, name, width, call):
    (workspace / "net.py").write_text(HIDDEN_SIZE_SOURCE)
    pipeline = resolve_model(f"net.py:{name}").build(32, 3)
    assert (pipeline.network[1].out_features, pipeline.build_summary) == (width, call)


@pytest.mark.parametrize("package", [False, True])
@pytest.mark.parametrize("lazy", [False, True])
def test_model_file_imports_from_its_repository(workspace, monkeypatch, package, lazy):
    statement = "from models.parts import WIDTH"
    source = f"""
import torch
{"" if lazy else statement}
class Net(torch.nn.Linear):
    def __init__(self, classes):
        super().__init__(64, classes)
    def forward(self, x):
        {statement if lazy else ""}
        return super().forward(x.flatten(1)) * 0 + torch.arange(3) * WIDTH
"""
    for repository, width in ("mine", 4), ("theirs", 64):
        (directory := workspace / repository / "models").mkdir(parents=True)
        (directory / "net.py").write_text(source)
        (directory / "parts.py").write_text(f"WIDTH = {width}")
    if package:
        (workspace / "mine/models/__init__.py").touch()
    monkeypatch.chdir(workspace / "mine")
    monkeypatch.syspath_prepend(workspace / "mine")
    original_module = importlib.import_module("models.parts")
    try:
        models = resolve_models("../theirs/models/net.py:Net,models/net.py:Net")
        pipelines = [model.build(32, 3) for model in models]
        assert [pipeline(torch.zeros(1, 2, 32))[0, 1] for pipeline in pipelines] == [64, 4]
        assert models[0].spec.code != models[1].spec.code
        assert sys.modules["models.parts"] is original_module
    finally:
        del sys.modules["models.parts"], sys.modules["models"]


def test_run_accepts_numpy_scalars_and_component_objects(workspace):
    def net(classes, width=4):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Linear(width, classes))

    clip = Preprocessor("clip", lambda level: nn.Hardtanh(-level, level), options={"level": 0.01})
    run_options = {"recipe": "short", "epochs": np.int64(1), "figures": False, "timing": False}
    table = api.run(
        [net, partial(net, width=np.int64(5))], "tones.npz", preprocess=clip, **run_options
    )
    assert table["model"].tolist() == ["net+clip", "net:width=5+clip"]
    evaluation = api.evaluate(net, "tones.npz", preprocess=[clip], impair="gain")
    assert evaluation["unimpaired"][0] == table["accuracy"][0]


def test_model_object_in_file_runs_with_its_view_and_options(amcbench, workspace):
    (workspace / "net.py").write_text(
        "from torch import nn\nfrom amcbench import Model\n"
        "def build(shape, classes, bias):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0] * shape[1], classes, bias))\n"
        "ours = Model('linear', build, preprocessors=('iq_ap',), options={'bias': False})"
    )
    amcbench(f"run --models net.py:ours {QUICK_ARGUMENTS} --no-timing --epochs 1")
    [row] = json.loads(amcbench("leaderboard --format json").stdout)
    assert (row["model"], row["parameters"]) == ("net.py:ours", 4 * 32 * 3)
