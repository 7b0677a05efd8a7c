import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from PIL import Image

from amcbench import InputError, Paper, Sweep
from amcbench.cli import main
from amcbench.leaderboard.load import load_leaderboard
from amcbench.records.record import Cost
from amcbench.records.store import Store
from amcbench.report import drawing
from amcbench.report.figures import list_charts
from amcbench.report.publish import find_outdated_pages, publish_leaderboard
from report.factory import (
    make_leaderboard,
    make_record,
    make_seed_records,
    make_timing,
    save_results,
)


def read_files(output_directory):
    paths = (
        path
        for path in output_directory.rglob("*")
        if path.is_file() and "checkpoints" not in path.parts
    )
    return {path.relative_to(output_directory).as_posix(): path.read_bytes() for path in paths}


def invoke_leaderboard(output_directory, *options):
    return CliRunner().invoke(main, ["leaderboard", "--out", str(output_directory), *options])


def build_chart_by_suffix(leaderboard, suffix, snr=None):
    return next(
        build_chart()
        for name, build_chart in list_charts(leaderboard, snr).items()
        if name.endswith(suffix)
    )


@pytest.fixture
def output_directory(tmp_path):
    return save_results(tmp_path / "out", [make_record("a", 0.7), make_record("b")])


@pytest.fixture
def drawn_titles(monkeypatch):
    """The titles of the drawn figures, captured by a stub that writes only the stamps."""
    titles = []

    def render_stamps(chart, stamps):
        titles.append(chart.title)
        return {suffix: stamp.encode() for suffix, stamp in stamps.items()}

    monkeypatch.setattr(drawing, "render_for_page", render_stamps)
    return titles


def test_figures_are_small_and_deterministic(tmp_path):
    record = make_record(r"_$\frac{é$")
    variant = make_record("net:k=3", name="net", changed={"k": 3})
    paper = Paper("p", "P", (), sweeps=(Sweep("$^$", "rml10a", "net", {"k": (3, 5)}),))
    for name in "12":
        publish_leaderboard(
            save_results(tmp_path / name, [record, variant], [make_timing(record)], [paper])
        )
    written = read_files(tmp_path / "1")
    assert written == read_files(tmp_path / "2")
    figures = [name for name in written if name.startswith("figures/")]
    assert len(figures) == 12
    for name in figures:
        assert len(written[name]) < 60_000
        if name.endswith(".png"):
            assert len(Image.open(tmp_path / "1" / name).getcolors()) > 10
        else:
            assert written[name].startswith(b"%PDF")
    publish_leaderboard(tmp_path / "1")  # raises unless every file is recognized as generated


def test_figures_handle_unconverged_run_without_snrs_or_costs(tmp_path):
    publish_leaderboard(
        save_results(tmp_path, [make_record(snrs=(), converged=False, cost=Cost(0, None, ()))])
    )
    assert sorted(path.name for path in tmp_path.rglob("*.png")) == [
        "net-confusion.png",
        "net-training.png",
    ]


def test_figures_are_redrawn_only_if_inputs_changed(output_directory, drawn_titles):
    publish_leaderboard(output_directory)
    drawn_titles.clear()
    publish_leaderboard(output_directory)
    assert drawn_titles == []
    publish_leaderboard(save_results(output_directory, [make_record("b", 0.5, seed=1)]))
    assert len(drawn_titles) == 4
    assert not any(" of a" in title for title in drawn_titles)


def test_confusion_is_drawn_at_the_nearest_snr():
    leaderboard = make_leaderboard([make_record()], papers=[Paper("p", "P", (), confusion_snr=6)])
    assert list(build_chart_by_suffix(leaderboard, "confusion").panels) == [
        "All test frames",
        "At 4 dB",
    ]
    counts = leaderboard.tables[0].rows[0].runs[0].confusion[0]
    panel = build_chart_by_suffix(leaderboard, "confusion", snr=-30).panels["At -12 dB"]
    assert panel == [[4 * count for count in line] for line in counts]


def test_pareto_front_has_only_non_dominated_models():
    models = {"cheap": (0.5, 1), "poor": (0.4, 1), "costly": (0.7, 9), "waste": (0.7, 10)}
    records = [
        make_record(name, accuracy, cost=Cost(1, macs, ()))
        for name, (accuracy, macs) in models.items()
    ]
    unconverged = make_record("dead", 0.3, converged=False)
    points = build_chart_by_suffix(make_leaderboard([*records, unconverged]), "flops").points
    assert {point.label for point in points} == set(models)
    assert [point.label for point in points if point.on_front] == ["cheap", "costly"]


def test_stale_files_are_removed_and_user_files_kept(output_directory, drawn_titles):
    publish_leaderboard(output_directory)
    page, figure = (
        next(output_directory.rglob("b.md")),
        next(output_directory.rglob("b-training.png")),
    )
    user_files = [
        shutil.copy(page, page.with_name("mine.md")),
        shutil.copy(figure, output_directory / "figures"),
    ]
    Store(output_directory).get_record_path(make_record("b").spec).unlink()
    publish_leaderboard(output_directory)
    assert not page.exists()
    assert not figure.exists()
    assert all((output_directory / path).exists() for path in user_files)


@pytest.mark.parametrize("pattern", ["README.md", "a.md", "snr.png", "snr.pdf"])
def test_user_file_is_never_overwritten(output_directory, drawn_titles, pattern):
    publish_leaderboard(output_directory)
    next(output_directory.rglob(pattern)).write_bytes(b"mine \xff")
    before = read_files(save_results(output_directory, [make_record("c")]))
    with pytest.raises(InputError, match=f"Not overwriting .*{pattern}"):
        publish_leaderboard(output_directory)
    assert read_files(output_directory) == before


def test_edited_page_is_not_overwritten(output_directory):
    publish_leaderboard(output_directory, figures=False)
    with (output_directory / "README.md").open("a") as page:
        page.write("My notes\n")
    result = invoke_leaderboard(output_directory, "--no-figures")
    assert result.exit_code == 2
    assert len(result.stderr.splitlines()) == 1
    assert (output_directory / "README.md").read_text().endswith("My notes\n")


def test_page_with_crlf_line_endings_counts_as_generated(output_directory):
    publish_leaderboard(output_directory, figures=False)
    for page in output_directory.rglob("*.md"):
        page.write_bytes(page.read_bytes().replace(b"\n", b"\r\n"))
    assert invoke_leaderboard(output_directory, "--check").exit_code == 0
    publish_leaderboard(save_results(output_directory, [make_record("newcomer")]), figures=False)
    assert "newcomer" in (output_directory / "README.md").read_text()


def test_check_fails_until_pages_match_records(output_directory):
    assert invoke_leaderboard(output_directory, "--check").exit_code == 1
    assert {path.name for path in output_directory.iterdir()} == {"checkpoints", "results"}
    assert invoke_leaderboard(output_directory, "--no-figures").exit_code == 0
    assert invoke_leaderboard(output_directory, "--check").exit_code == 0
    Store(output_directory).get_record_path(make_record("b").spec).unlink()
    before, result = read_files(output_directory), invoke_leaderboard(output_directory, "--check")
    assert result.exit_code == 1
    assert "README.md" in result.stderr
    assert "b.md" in result.stderr
    assert read_files(output_directory) == before


def test_corrupt_record_is_reported_and_skipped(output_directory):
    (output_directory / "results" / "cut.json").write_text('{"format": 1, "key')
    result = invoke_leaderboard(output_directory, "--no-figures")
    assert result.exit_code == 0
    assert "cut.json" in result.stderr
    assert "70.00" in result.stdout
    assert invoke_leaderboard(output_directory, "--check").exit_code == 1


def test_empty_directory_error_suggests_a_command(tmp_path):
    result = invoke_leaderboard(tmp_path / "nothing")
    assert result.exit_code == 2
    assert "amcbench run" in result.stderr
    assert not (tmp_path / "nothing").exists()


def test_results_merge_by_copying(tmp_path):
    records = make_seed_records("a", [0.5, 0.7])
    for name, record in zip("12", records, strict=True):
        save_results(tmp_path / name, [record], [make_timing(record)])
    shutil.copytree(tmp_path / "2/results", tmp_path / "1/results", dirs_exist_ok=True)
    assert "60.00 ± 14.14" in invoke_leaderboard(tmp_path / "1", "--no-figures").stdout


def test_concurrent_publishing_includes_all_records(output_directory):
    def save_and_publish(name):
        publish_leaderboard(save_results(output_directory, [make_record(name)]), figures=False)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_and_publish, "cdefgh"))
    leaderboard = load_leaderboard(output_directory)
    assert len(leaderboard.tables[0].rows) == 8
    assert find_outdated_pages(output_directory, leaderboard) == []


def test_cli_imports_no_heavy_module(output_directory):
    heavy = {"torch", "pandas", "matplotlib", "scipy.stats", "amcbench_tcn_gru"}
    script = (
        "import sys; from amcbench.cli import main; main(sys.argv[1:], standalone_mode=False); "
        f"assert not {heavy} & set(sys.modules)"
    )
    arguments = ["leaderboard", "--out", str(output_directory), "--no-figures"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)


def test_front_figures_only_is_reversible(output_directory, drawn_titles):
    publish_leaderboard(output_directory)
    all_files = read_files(output_directory)
    assert invoke_leaderboard(output_directory, "--front-figures-only").exit_code == 0
    figures = [
        name.rpartition("/")[2]
        for name in read_files(output_directory)
        if name.startswith("figures/")
    ]
    assert sorted(figures) == ["flops.pdf", "flops.png", "snr.pdf", "snr.png"]
    assert invoke_leaderboard(output_directory, "--check").exit_code == 0
    publish_leaderboard(output_directory)
    assert read_files(output_directory) == all_files


@pytest.mark.parametrize("drawn_before", [False, True])
def test_no_figures_links_only_existing_figures(output_directory, drawn_titles, drawn_before):
    publish_leaderboard(output_directory, figures=drawn_before)
    publish_leaderboard(save_results(output_directory, [make_record("newcomer")]), figures=False)
    linked_figures = {
        (page.parent / target).resolve()
        for page in output_directory.rglob("*.md")
        for target in re.findall(r"\]\(([^)]*\.png)\)", page.read_text())
    }
    assert linked_figures == set(output_directory.resolve().rglob("*.png"))
    assert len(linked_figures) == 6 * drawn_before
    assert invoke_leaderboard(output_directory, "--check").exit_code == 0
