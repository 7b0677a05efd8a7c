"""Writes the pages and figures under `--out`, without overwriting the user's files."""

import math
import os
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from amcbench.leaderboard.load import Leaderboard, load_leaderboard
from amcbench.records.store import Store
from amcbench.report import layout
from amcbench.report.figures import ChartBuilder, list_charts, list_front_figures
from amcbench.report.pages.site import filter_page_figures, render_pages
from amcbench.utils.errors import InputError
from amcbench.utils.files import hash_json, locked, remove_temporary_files, write_atomically
from amcbench.utils.logging import log

_FIGURE_STAMP = re.compile(rb"amcbench figure [0-9a-f]{8} [0-9a-f]{16}")
FIGURE_FORMATS = ("png", "pdf")
_MIN_FIGURES_TO_LOG = 20


def publish_leaderboard(
    output_directory: Path,
    figures: bool = True,
    snr: float | None = None,
    front_figures_only: bool = False,
) -> Leaderboard:
    """Update the pages and figures in `output_directory` from its records.

    Confusion matrices use the SNR nearest to `snr`, which defaults to the papers' SNR.
    """
    if snr is not None and not math.isfinite(snr):
        raise InputError(f"--snr must be a number of decibels, not {snr}.")
    store = Store(output_directory)
    if (
        not store.results_directory.is_dir()
        and not (leaderboard := load_leaderboard(output_directory)).papers
    ):
        return leaderboard
    store.checkpoints_directory.mkdir(exist_ok=True)
    # The records are read under the lock, so the last command to write has seen them all.
    with locked(store.checkpoints_directory / "leaderboard.lock"):
        for pattern in (
            layout.FRONT_PAGE,
            f"{layout.PAGES_DIRECTORY}/**/*",
            f"{layout.FIGURES_DIRECTORY}/**/*",
        ):
            remove_temporary_files(output_directory, pattern)
        store.remove_partial_files()
        leaderboard = load_leaderboard(output_directory)
        pages, charts = render_pages(leaderboard), list_charts(leaderboard, snr)
        if front_figures_only:
            charts = {stem: charts[stem] for stem in list_front_figures(leaderboard)}
        if front_figures_only or not figures:
            pages = filter_page_figures(
                charts.keys()
                if figures
                else charts.keys() & _list_existing_figures(output_directory),
                pages,
            )
        expected = {*pages, *_list_figure_files(charts)}
        changed = _find_changed_pages(output_directory, pages)
        _check_overwritable(output_directory, [*changed, *_list_figure_files(charts)])
        # Writes are I/O-bound, so run them concurrently.
        with ThreadPoolExecutor(16) as pool:
            list(
                pool.map(
                    write_atomically, map(output_directory.joinpath, changed), changed.values()
                )
            )
        if figures:
            _draw_changed_figures(output_directory, charts)
        for name in _find_stale_files(output_directory, expected):
            _remove_file(output_directory, name)
    return leaderboard


def check_destination(path: Path, output_directory: Path, force: bool) -> None:
    """Raise InputError if `--to` must not write `path`. Call this before computing the content."""
    store, target = Store(output_directory), path.resolve()
    reserved = [
        output_directory / name
        for name in (layout.FRONT_PAGE, layout.PAGES_DIRECTORY, layout.FIGURES_DIRECTORY, "papers")
    ]
    if any(
        target.is_relative_to(reserved_path.resolve())
        for reserved_path in (*reserved, store.results_directory)
    ):
        raise InputError(f"{path} is among the leaderboard's own files. Choose another --to.")
    if os.path.lexists(path) and not force:
        raise InputError(f"{path} exists. Add --force to replace it, or give another name.")


def find_outdated_pages(output_directory: Path, leaderboard: Leaderboard) -> list[Path]:
    """Return the pages that are missing, stale, or different from what the records produce."""
    pages = render_pages(leaderboard)
    differing = {name: pages[name] for name in _find_changed_pages(output_directory, pages)}
    changed = _find_changed_pages(
        output_directory, filter_page_figures(_list_existing_figures(output_directory), differing)
    )
    stale = (name for name in _find_stale_files(output_directory, pages) if name.endswith(".md"))
    return [output_directory / name for name in sorted([*changed, *stale])]


def _find_changed_pages(output_directory: Path, pages: dict[str, str]) -> dict[str, bytes]:
    texts = {name: add_checksum_header(name, body) for name, body in pages.items()}
    return {
        name: text.encode()
        for name, text in texts.items()
        if read_page(output_directory / name) != text
    }


def _list_figure_files(stems: Iterable[str]) -> list[str]:
    return [f"{stem}.{suffix}" for stem in stems for suffix in FIGURE_FORMATS]


def _check_overwritable(output_directory: Path, names: Iterable[str]) -> None:
    for name in sorted(names):
        if os.path.lexists(output_directory / name) and not is_generated_file(
            output_directory, name
        ):
            raise InputError(
                f"Not overwriting {output_directory / name}: amcbench did not write it, "
                "or it has been edited. Move it away, or choose another --out."
            )


def _list_existing_figures(output_directory: Path) -> set[str]:
    paths = (output_directory / layout.FIGURES_DIRECTORY).rglob("*.png")
    return {path.relative_to(output_directory).with_suffix("").as_posix() for path in paths}


def _draw_changed_figures(output_directory: Path, charts: dict[str, ChartBuilder]) -> None:
    changed = []
    for stem, build_chart in charts.items():
        chart = build_chart()
        stamps = {suffix: make_figure_stamp(f"{stem}.{suffix}", chart) for suffix in FIGURE_FORMATS}
        if any(
            read_stamp(output_directory / f"{stem}.{suffix}") != stamps[suffix]
            for suffix in FIGURE_FORMATS
        ):
            changed.append((stem, chart, stamps))
    if len(changed) >= _MIN_FIGURES_TO_LOG:
        log.info("Drawing %d figures. --no-figures skips them.", len(changed))
    for stem, chart, stamps in changed:
        from amcbench.report.drawing import render_for_page

        for suffix, content in render_for_page(chart, stamps).items():
            write_atomically(output_directory / f"{stem}.{suffix}", content)


def _find_stale_files(output_directory: Path, expected: Collection[str]) -> list[str]:
    paths = [
        path
        for directory in (layout.PAGES_DIRECTORY, layout.FIGURES_DIRECTORY)
        for path in (output_directory / directory).rglob("*.*")
    ]
    names = [layout.FRONT_PAGE, *(path.relative_to(output_directory).as_posix() for path in paths)]
    return [
        name for name in names if name not in expected and is_generated_file(output_directory, name)
    ]


def _remove_file(output_directory: Path, name: str) -> None:
    (output_directory / name).unlink()
    with suppress(OSError):  # stops at the first non-empty directory
        for directory in Path(name).parents[:-1]:
            (output_directory / directory).rmdir()


def add_checksum_header(name: str, body: str) -> str:
    """Prefix `body` with a checksum of `name` and `body`, so that edits are detected."""
    checksum = hash_json([name, body])[:12]
    return f"<!-- Written by `amcbench leaderboard`; do not edit. {checksum} -->\n{body}"


def make_figure_stamp(name: str, inputs: object) -> str:
    """Return the metadata string that holds the hashes of a figure's path and `inputs`."""
    return f"amcbench figure {hash_json(name)[:8]} {hash_json(inputs)[:16]}"


def read_page(path: Path) -> str | None:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else None


def read_stamp(path: Path) -> str | None:
    match = _FIGURE_STAMP.search(path.read_bytes()) if path.is_file() else None
    return match[0].decode() if match else None


def is_generated_file(output_directory: Path, name: str) -> bool:
    path = output_directory / name
    if path.is_symlink():
        return False
    if path.suffix == ".md":
        text = read_page(path) or ""
        return text == add_checksum_header(name, text.partition("\n")[2])
    stamp = read_stamp(path) if path.suffix in (".png", ".pdf") else None
    return stamp is not None and stamp.split()[2] == hash_json(name)[:8]
