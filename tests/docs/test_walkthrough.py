import shlex
from collections import defaultdict

from click.testing import CliRunner

from amcbench import api
from amcbench.cli import main
from manual import extract_code_blocks


def test_walkthrough_runs_as_documented(workspace, records):
    model, data, notebook = extract_code_blocks("walkthrough.md", "python")
    (workspace / "my_net.py").write_text(model)
    (workspace / "paper.toml").write_text(*extract_code_blocks("walkthrough.md", "toml"))
    exec(data, {})
    stdout_by_command = defaultdict(str)
    for line in (
        "".join(extract_code_blocks("walkthrough.md", "sh")).replace("\\\n", "").splitlines()
    ):
        program, *arguments = shlex.split(line)
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert (program, result.exit_code) == ("amcbench", 0), result.output
        stdout_by_command[arguments[0]] += result.stdout
    assert "FAIL" not in stdout_by_command["check"]
    assert "2 seeds" in stdout_by_command["compare"]
    assert "No batch norm" in stdout_by_command["leaderboard"].partition(r"\toprule")[2]
    assert "pgd accuracy\xa0% | int8 accuracy\xa0%" in stdout_by_command["leaderboard"]
    assert "auroc" in stdout_by_command["evaluate"]
    assert "MyNet+init" in stdout_by_command["run"]
    assert "4 checks passed, 0 failed" in stdout_by_command["verify"]
    assert {path.stem for path in workspace.glob("*.pdf")} == {"snr", "labels", "tsne"}
    assert (workspace / "amcbench-plugin-x/pyproject.toml").exists()

    (workspace / "notebook.py").write_text(model + notebook)
    namespace, num_records = {"__name__": "__main__"}, len(records())
    exec(compile(model + notebook, workspace / "notebook.py", "exec"), namespace)
    assert (namespace["table"]["seeds"].tolist(), len(records())) == ([3], num_records + 1)
    assert 0 < len(namespace["mistakes"]) < 45


def test_documented_methods_train(workspace):
    (workspace / "my.py").write_text(*extract_code_blocks("experiments.md", "python"))
    methods, options = (
        "my.py:flip+my.py:focal,my.py:CentreLoss",
        {"timing": False, "figures": False},
    )
    table = api.run("nets.py:Small", "tones.npz", method=methods, recipe="short", **options)
    assert set(table.model) == {"nets.py:Small+flip+focal", "nets.py:Small+CentreLoss"}
    assert table.accuracy.min() > 0.5
