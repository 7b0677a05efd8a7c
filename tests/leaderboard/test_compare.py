import json
import re
import shlex

import pytest
from click.testing import CliRunner
from statsmodels.stats.contingency_tables import mcnemar

from amcbench import InputError
from amcbench.api import compare
from amcbench.cli import main
from report.factory import make_record, make_seed_records, save_results


def invoke_compare(output_directory, *arguments):
    return CliRunner().invoke(main, ["compare", "--out", str(output_directory), *arguments])


def test_snr_band_is_tested_on_its_own_frames(tmp_path):
    a, b = make_record("a", 0.7), make_record("b", 0.55)
    dataframe = compare("a", "b", save_results(tmp_path, [a, b])).frame
    assert dataframe.index.tolist() == ["all", "-12 dB", "-4 dB", "4 to 10 dB"]
    assert dataframe.difference["all"] == pytest.approx(0.15)
    labels, snr_index = a.get_test_cells()
    correct_a, correct_b = ((run.unpack_predictions() == labels)[snr_index >= 2] for run in (a, b))
    table = [[0, sum(correct_a & ~correct_b)], [sum(correct_b & ~correct_a), 0]]
    assert dataframe.p_value["4 to 10 dB"] == pytest.approx(mcnemar(table, exact=False).pvalue)
    assert dataframe.accuracy_b["4 to 10 dB"] == correct_b.mean()


ONE_SEED = "With one seed each, this compares two runs, not two architectures"


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ([0.5], [0.8], f"This run of b is more accurate than this run of a by 30.00.*{ONE_SEED}"),
        ([0.6], [0.6], f"This run of a cannot be told from.*{ONE_SEED}"),
        ([0.8, 0.81, 0.79], [0.5, 0.51, 0.49], "a is more accurate than b.* 3 seeds each"),
        ([0.9, 0.5, 0.8], [0.5, 0.7, 0.4], "a cannot be told from b.* 3 seeds each"),
        ([0.9], [0.5, 0.51, 0.49], "a is more.* 1 seed of a and 3 of b, assuming"),
    ],
)
def test_verdict_states_its_seeds(tmp_path, a, b, verdict):
    save_results(
        tmp_path,
        make_seed_records("a", a, snrs=(), frames_per_cell=100)
        + make_seed_records("b", b, snrs=(), frames_per_cell=100),
    )
    assert re.match(verdict, compare("a", "b", tmp_path).verdict)


def test_unconverged_runs_are_excluded_and_reported(tmp_path):
    unconverged = make_record("a", 0.3, seed=1, converged=False)
    result = compare(
        "a", "b", save_results(tmp_path, [make_record("a", 0.7), unconverged, make_record("b")])
    )
    assert result.a.accuracies == [0.7]
    assert "1 of 2 for a" in result.verdict


def test_ambiguous_table_error_lists_options_for_each(tmp_path):
    tables = [{}, {"per_cell": 50}, {"epochs": 2}, {"learning_rate": 0.5}, {"split": "6:2:2"}]
    tables.append({"dataset": "my data.npz", "standing": "user"})
    save_results(tmp_path, [make_record(name, **table) for table in tables for name in "ab"])
    result = invoke_compare(tmp_path, "a", "b")
    assert result.exit_code == 2
    selected_titles = {
        json.loads(
            invoke_compare(tmp_path, "a", "b", "--format", "json", *shlex.split(options)).stdout
        )["table"]
        for options in re.findall(r"^  (--.*?)  \(", result.stderr, re.MULTILINE)
    }
    assert len(selected_titles) == len(tables)
    assert "my data.npz" in compare("a", "b", tmp_path, dataset="my data.npz").table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mcldn", "gru"], "Did you mean 'mcldnn'"),
        (["gru", "gru"], "two different models"),
        (["gru", "alone"], "No table holds gru and alone together"),
        (["gru", "gru:k=3"], "is a variant"),
        (["gru", "mcldnn"], "Choose mcldnn@bfloat16 or mcldnn@float32"),
        (["gru", "mcldnn@float32", "--recipe", "paper"], "No table fits"),
    ],
)
def test_invalid_comparison_is_rejected(tmp_path, arguments, message):
    records = [make_record("mcldnn", precision=precision) for precision in ("float32", "bfloat16")]
    records += [make_record("gru"), make_record("gru:k=3", changed={"k": 3})]
    result = invoke_compare(
        save_results(tmp_path, [*records, make_record("alone", epochs=1)]), *arguments
    )
    assert result.exit_code == 2
    assert message in result.stderr


def test_file_model_matches_any_path_that_run_accepts(tmp_path):
    save_results(tmp_path, [make_record("net.py:MyNet"), make_record("mcnet")])
    for name in ("net.py:MyNet", "./net.py:MyNet", "~/my models/net.py:MyNet"):
        assert compare(name, "mcnet", tmp_path).a.model == "net.py:MyNet"
    assert "Did you mean 'net.py:MyNet'" in invoke_compare(tmp_path, "MyNet", "mcnet").stderr


def test_cli_prints_seeds_table_and_verdict(tmp_path):
    save_results(
        tmp_path, [*make_seed_records("a", [0.7, 0.72]), *make_seed_records("b", [0.5, 0.52])]
    )
    stdout = invoke_compare(tmp_path, "a", "b").stdout
    assert "71.00 ± 1.41% over seeds (70.00, 72.00)" in stdout
    assert re.search(r"all +300 +71.00 +51.00 +\+20.00", stdout)
    assert stdout.endswith(compare("a", "b", tmp_path).verdict + "\n")


def test_empty_results_error_suggests_a_command(tmp_path):
    with pytest.raises(InputError, match="amcbench run"):
        compare("a", "b", tmp_path)
