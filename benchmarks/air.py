"""Scores `amcbench predict` on real captures, beside Universal Radio Hacker if it is installed.

Usage: python -m benchmarks.air DIRECTORY [MODEL [OUT]]

Each index.csv under DIRECTORY has the columns file, datatype, sample_rate (which may be empty) and
family (`noise` for a capture without a signal), and optionally symbol_rate.
"""

import csv
import logging
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from pandas import DataFrame

from amcbench import api, log
from amcbench_recordings.formats import open_recording

OUTCOMES = ("right", "wrong", "no answer")
_URH_FAMILIES = {"OOK": "ook", "ASK": "ook", "FSK": "fsk", "PSK": "psk"}


def get_dominant_family(segments: DataFrame) -> str:
    """Return the family, or `unsure`, that covers the most samples of detected signal."""
    signal_segments = segments[segments.label != "no signal"]
    samples_by_family = signal_segments.sample_count.groupby(
        signal_segments.family.fillna("unsure")
    ).sum()
    return str(samples_by_family.idxmax()) if len(signal_segments) else "noise"


def predict_urh_family(path: Path, datatype: str) -> str:
    from urh.ainterpretation import AutoInterpretation  # type: ignore[import-not-found]
    from urh.signalprocessing.IQArray import IQArray  # type: ignore[import-not-found]

    samples = open_recording(path, datatype).samples
    estimate = AutoInterpretation.estimate(IQArray(samples.read(0, samples.num_samples)))
    return _URH_FAMILIES[estimate["modulation_type"]] if estimate else "noise"


def get_outcome(expected: str, prediction: str) -> str:
    if prediction == expected:
        return "right"
    return "no answer" if prediction in ("unsure", "noise") and expected != "noise" else "wrong"


def compute_symbol_rate_error(segments: DataFrame, expected: str | None) -> float | None:
    """Return the relative error for the longest segment, or NaN if it has no symbol rate."""
    signal_segments = segments[segments.label != "no signal"].sort_values("sample_count")
    if not expected or not len(signal_segments):
        return None
    return abs(float(signal_segments.symbol_rate.astype(float).iloc[-1]) / float(expected) - 1)


def read_indexes(directory: Path) -> list[dict[str, str]]:
    """Return the rows of every index.csv under `directory`, with a full path in `file`."""
    rows = []
    for path in sorted(directory.rglob("index.csv")):
        with path.open(encoding="utf-8-sig", newline="") as index:
            rows += [
                row | {"file": str(path.parent / row["file"])} for row in csv.DictReader(index)
            ]
    return rows or sys.exit(f"There is no index.csv with captures under {directory}.")


def main(directory: str, model: str = "scout", out: str = "no-trained-models") -> None:
    log.addHandler(logging.NullHandler())
    log.propagate = False  # URH prints whatever reaches the root logger
    tools = ["amcbench", *["URH"] * bool(find_spec("urh"))]
    counts: Counter[tuple[str, str, str]] = Counter()
    rows, errors = read_indexes(Path(directory)), []
    for row in rows:
        path, expected, sample_rate = Path(row["file"]), row["family"], row["sample_rate"]
        segments = api.predict(
            path,
            model,
            datatype=row["datatype"],
            sample_rate=float(sample_rate) if sample_rate else None,
            out=out,
        )
        predictions = [
            get_dominant_family(segments),
            *(predict_urh_family(path, row["datatype"]) for _ in tools[1:]),
        ]
        for tool, prediction in zip(tools, predictions, strict=True):
            for family in {expected, "noise" if expected == "noise" else "all signals"}:
                counts[family, tool, get_outcome(expected, prediction)] += 1
        if predictions[0] != expected:
            print(f"{path.name}: {predictions[0]}, not {expected}", file=sys.stderr)
        errors.append(compute_symbol_rate_error(segments, row.get("symbol_rate")))

    print(
        "| Family | Captures |", *(f"{tool} {outcome} |" for tool in tools for outcome in OUTCOMES)
    )
    print("|---|" + "---:|" * (1 + len(tools) * len(OUTCOMES)))
    for family in [*sorted({row["family"] for row in rows} - {"noise"}), "all signals", "noise"]:
        cells = [counts[family, tool, outcome] for tool in tools for outcome in OUTCOMES]
        print(f"| {family} | {sum(cells[: len(OUTCOMES)])} |", *(f"{cell} |" for cell in cells))
    rate_errors = np.array([error for error in errors if error is not None])
    print(
        f"\nOf {len(rate_errors)} symbol rates, {np.sum(rate_errors <= 0.05)} are within 5% of "
        f"the index's, {np.sum(rate_errors > 0.05)} differ, and "
        f"{np.isnan(rate_errors).sum()} were not found."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
