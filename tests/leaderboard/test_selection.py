"""Tests of row selections and ablations."""

import csv
import io
import json
import shutil
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from amcbench import InputError, api
from amcbench.cli import main
from report.factory import make_record, make_seed_records, make_timing, save_results

FULL = make_record("net", 0.7, options={"se": True})
ABLATED = make_record("net:se=False", 0.6, changed={"se": False})
ABLATION = {"models": "rival,net,net:se=false", "names": "Theirs,Ours,No SE", "baseline": "net"}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    hidden = make_record("net:k=3", 0.9, options={"se": True}, changed={"k": 3})
    records = [FULL, ABLATED, hidden, *make_seed_records("rival", [0.5, 0.52, 0.54])]
    records += [make_record("best", 0.8), make_record("best", 0.85, recipe="paper")]
    return save_results(tmp_path_factory.mktemp("chosen"), records, [make_timing(FULL)])


def invoke_leaderboard(output_directory, *options):
    return CliRunner().invoke(
        main, ["leaderboard", "--out", str(output_directory), *map(str, options)]
    )


def test_selection_keeps_the_requested_order_and_names(output_directory):
    rows = api.leaderboard(output_directory, models=["rival", "best"], names=["A, B", "C"])
    assert rows[["name", "model", "rank"]].to_numpy().tolist() == [
        ["A, B", "rival", 3],
        ["C", "best", 1],
    ]
    assert rows.tied_with_leader.isna().all()
    assert not (output_directory / "README.md").exists()


def test_ablation_shows_named_variants_with_mcnemar_interval(output_directory):
    rows = api.leaderboard(output_directory, **ABLATION).set_index("name")
    assert list(rows.index) == ["Theirs", "Ours", "No SE"]
    labels, _ = FULL.get_test_cells()
    disagreements = np.sum(
        (FULL.unpack_predictions() == labels) != (ABLATED.unpack_predictions() == labels)
    )
    margin = (1.959964 * np.sqrt(disagreements) + 1) / len(labels)
    actual = rows.loc["No SE", ["accuracy", "difference", "difference_low", "difference_high"]]
    assert list(actual) == pytest.approx([0.6, -0.1, -0.1 - margin, -0.1 + margin])
    overall = api.compare("rival", "net", output_directory).bands[0]
    assert (rows.difference_low["Theirs"], rows.p_value["Theirs"]) == (overall.low, overall.p_value)


def test_baseline_accepts_an_alias_or_an_unlisted_model(output_directory):
    renamed = api.leaderboard(output_directory, **ABLATION | {"baseline": "Ours"})
    assert renamed.equals(api.leaderboard(output_directory, **ABLATION))
    added = api.leaderboard(output_directory, models="rival", names="Theirs", baseline="net")
    assert list(added.name) == ["net", "Theirs"]
    assert list(api.leaderboard(output_directory, baseline="net").model) == ["best", "net", "rival"]


@pytest.mark.parametrize("format", ["markdown", "latex", "csv", "json"])
def test_cli_output_matches_the_api_and_writes_no_page(output_directory, format):
    options = [text for name, value in ABLATION.items() for text in (f"--{name}", value)]
    stdout = invoke_leaderboard(output_directory, *options, "--format", format).stdout
    assert stdout == api.leaderboard(output_directory, format=format, **ABLATION)
    assert stdout.rindex("Theirs") < stdout.rindex("No SE")
    assert "k=3" not in stdout
    assert {path.name for path in output_directory.iterdir()} == {"checkpoints", "results"}
    if format == "markdown":
        assert stdout == invoke_leaderboard(output_directory, *options).stdout


def test_names_are_escaped(output_directory):
    def render_table(format):
        return api.leaderboard(output_directory, models="net", names=["=a|*b*<i>"], format=format)

    assert ">=a|*b*&lt;i&gt;</td>" in MarkdownIt().enable("table").render(render_table("markdown"))
    assert next(csv.DictReader(io.StringIO(render_table("csv"))))["name"] == "'=a|*b*<i>"
    assert json.loads(render_table("json"))[0]["name"] == "=a|*b*<i>"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_tables_compile_with_unique_labels(output_directory, tmp_path):
    api.leaderboard(
        output_directory, to=tmp_path / "ablation.tex", **ABLATION | {"names": "a_b,50% & $,{"}
    )
    others = [
        api.leaderboard(output_directory, models=models, format="latex")
        for models in ("net", "net,rival")
    ]
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{ablation}"
        + "\n".join(["", *others, r"\end{document}"])
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Overfull" not in result.stdout
    assert "multiply" not in result.stdout
    assert r"\newlabel{tab:ablation}{{1}" in (tmp_path / "paper.aux").read_text()


def test_destination_needs_force_and_is_never_a_generated_file(output_directory, tmp_path):
    (user_file := tmp_path / "table.md").write_text("mine")
    assert invoke_leaderboard(output_directory, "--models", "net", "--to", user_file).exit_code == 2
    assert user_file.read_text() == "mine"
    assert (
        invoke_leaderboard(
            output_directory, "--models", "net", "--to", user_file, "--force"
        ).exit_code
        == 0
    )
    assert "70.00" in user_file.read_text()
    for name in "README.md", "pages/x.md", "results/x.json":
        assert (
            "own files"
            in invoke_leaderboard(
                output_directory, "--to", output_directory / name, "--force"
            ).stderr
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": "net,net:se=false"}, "variant.*--baseline"),
        ({"models": "net,rival", "names": "a"}, "1 name for 2 models"),
        ({"names": "a"}, "1 name for 0 models"),
        ({"models": "net,rival", "names": "a,a"}, "must be unique and non-empty"),
        ({"models": "net,net:se=true"}, "twice"),
        ({"models": "rivel"}, "Did you mean 'rival'"),
        ({"models": "best"}, "--recipe paper"),
        ({"models": "net", "format": "tex"}, "Did you mean 'latex'"),
        ({"to": "table.docx"}, r"\.tex"),
        ({"modles": "net"}, "no argument 'modles'"),
    ],
)
def test_invalid_selection_is_rejected(output_directory, arguments, message):
    with pytest.raises(InputError, match=message):
        api.leaderboard(output_directory, **arguments)
