import csv
import io
import json
import re
import shutil
import subprocess

import pytest
from click.testing import CliRunner
from rich.cells import cell_len

from amcbench.cli import main
from amcbench.records.record import Cost
from amcbench.report.formats import to_csv, to_dataframe, to_json
from amcbench.report.latex import to_latex
from amcbench.report.terminal import print_leaderboard
from report.factory import (
    GPU,
    make_leaderboard,
    make_record,
    make_seed_records,
    make_timing,
    save_results,
)

SPECIAL_NAMES = [
    "=cmd|' /C calc'!A0",
    "[red]a_b&c%d#e$f{g}~h^i\\j",
    '*网络😀 é ð--<>"`',
    "a\n\x1b[2Jb",
]


@pytest.mark.parametrize("output_format", ["json", "csv", "latex"])
def test_export_writes_no_page_and_omits_variants(tmp_path, output_format):
    save_results(tmp_path, [make_record("ranked"), make_record("tuned:k=3", changed={"k": 3})])
    arguments = ["leaderboard", "--out", str(tmp_path), "--format", output_format]
    result = CliRunner().invoke(main, arguments)
    assert "ranked" in result.stdout
    assert "k=3" not in result.stdout
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoints", "results"}


def test_json_csv_and_dataframe_have_the_same_rows():
    timed, unconverged = (
        make_record("a", 0.7),
        make_record("b", converged=False, cost=Cost(5, None, ())),
    )
    leaderboard = make_leaderboard([timed, unconverged], [make_timing(timed, 120, GPU)])
    first, second = json.loads(to_json(leaderboard), parse_constant=pytest.fail)
    expected = {
        "model": "a",
        "dataset": "synth10a",
        "recipe": "short",
        "seeds": 1,
        "accuracy": 0.7,
        "f1": timed.test.f1,
        "precision": timed.test.precision,
        "recall": timed.test.recall,
        "parameters": 1000,
        "macs": 500_000,
        "flops": 1_000_000,
        "prediction_ms": 120,
        "device": "GPU: Test GPU",
    }
    assert {name: first[name] for name in expected} == pytest.approx(expected)
    assert second["flops"] is second["device"] is second["validation_loss"] is None
    from_csv = next(csv.DictReader(io.StringIO(to_csv(leaderboard))))
    assert list(from_csv) == list(first) == list(to_dataframe(leaderboard).columns)
    assert float(from_csv["f1"]) == first["f1"] == to_dataframe(leaderboard).f1[0]
    assert list(to_dataframe(make_leaderboard([])).columns) == list(first)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1"])
def test_csv_escapes_formulas(name):
    (row,) = csv.DictReader(io.StringIO(to_csv(make_leaderboard([make_record(name)]))))
    assert row["model"].startswith("'")


def test_latex_bolds_the_best_of_each_column():
    accurate = make_record("accurate", 0.7, cost=Cost(2000, 1_000_000, ()))
    small = make_record("small", 0.6, cost=Cost(1000, 2_000_000, ()))
    unconverged = make_record("dead", 0.9, cost=Cost(1, 1, ()), converged=False)
    lines = to_latex(make_leaderboard([accurate, small, unconverged])).splitlines()
    bold = {line.split()[0]: [r"\textbf" in cell for cell in line.split("&")[2:]] for line in lines}
    assert bold["accurate"] == [True, True, False, True]
    assert bold["small"] == [False, False, True, False]
    assert not any(bold["dead"])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_with_special_characters(tmp_path):
    keywords = {"dataset": "my_data%.npz", "standing": "user", "cost": Cost(1, 1, ("a::b_c",))}
    names = [*SPECIAL_NAMES, "".join(map(chr, range(256)))]
    records = [run for name in names for run in make_seed_records(name, [0.6] * 3, **keywords)]
    tables = to_latex(make_leaderboard(records, [make_timing(records[0])]))
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "t.tex").write_text(f"{preamble}\n{tables}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "t.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert result.returncode == 0, result.stdout[-800:]


def test_terminal_truncates_nothing_at_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    cost = Cost(123_456_789, 4_000_000_000, ())
    names = [*SPECIAL_NAMES, "x" * 100]
    records = [run for name in names for run in make_seed_records(name, [0.5, 0.7], cost=cost)]
    print_leaderboard(make_leaderboard(records, [make_timing(records[0], 98_765)]))
    stdout = capsys.readouterr().out
    assert max(map(cell_len, stdout.splitlines())) <= 80
    assert len(re.findall(r"60.00 ± 14.14 +0.0–100.0", stdout)) == len(names)
    assert stdout.count("123,456,789") == len(names)
    assert "98,765" in stdout
    assert SPECIAL_NAMES[1] in stdout
    assert "\x1b" not in stdout
