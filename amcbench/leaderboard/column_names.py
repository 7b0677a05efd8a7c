"""Resolves the names that --columns, --budget and the cost plot take."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from amcbench.leaderboard.column import Column
from amcbench.leaderboard.row import SCORE_NAMES, Row, ScoreName, TimingName
from amcbench.leaderboard.scenario_columns import (
    build_impaired_column,
    find_scenario_score,
    list_scenario_scores,
)
from amcbench.leaderboard.statistics import MeanStd
from amcbench.leaderboard.tables import Table
from amcbench.records.record import Hardware
from amcbench.utils.errors import InputError, suggest_name
from amcbench.utils.options import format_range, parse_range


def resolve_column(table: Table, name: str) -> Column:
    """Return the column `name` of `table`. Raise InputError if no row can have it."""
    base_name, separator, range_text = name.partition("@")
    if base_name in SCORE_NAMES:
        column = build_score_column(table, base_name, range_text if separator else None)
        return replace(column, name=name)
    columns = {column.name: column for column in _list_fixed_columns(table)}
    if name in columns:
        return columns[name]
    if base_name in columns:
        raise InputError(f"The column {base_name} takes no @ range. Write {base_name!r}.")
    if scenario_score := find_scenario_score(table, base_name):
        return scenario_score.build_column(name, range_text if separator else None)
    if name.partition("-")[0] in ("time", "latency") and not table.devices:
        raise InputError("These models were not timed. Run `amcbench retime` first.")
    if name == "peak":
        raise InputError(f"{table.data_label} has no SNR labels, so it has no peak accuracy.")
    if name == "impaired":
        raise InputError("No row has all impairments. Run `amcbench evaluate --impair all` first.")
    scenarios = [score.first.scenario for score in list_scenario_scores(table)]
    hint = suggest_name(base_name, {*SCORE_NAMES, *columns, *scenarios})
    raise InputError(
        f"There is no column {name!r}. {hint} "
        "A scenario has columns after `amcbench evaluate --scenario NAME`."
    )


def parse_snr_indices(table: Table, snr_range: str | None) -> Sequence[int]:
    """Return the SNR indices in `snr_range`: one SNR, or an inclusive LOW:HIGH. None means all."""
    if snr_range is None:
        return table.all_snr_indices
    low, high = parse_range(snr_range)
    sizes = table.rows[0].confusion_counts_by_seed[0].sum(axis=(1, 2))
    snrs = {index: snr for index, snr in enumerate(table.data.snrs) if sizes[index]}
    if indices := [index for index, snr in snrs.items() if low <= snr <= high]:
        return indices
    labels = ", ".join(f"{snr:g}" for snr in snrs.values()) or "none"
    raise InputError(f"No test frame has an SNR of {snr_range} dB. The data's SNRs: {labels}.")


def build_score_column(table: Table, score: ScoreName, snr_range: str | None = None) -> Column:
    indices, heading = parse_snr_indices(table, snr_range), f"{score.title()} %"
    if snr_range is not None:
        low, high = table.data.snrs[indices[0]], table.data.snrs[indices[-1]]
        heading += f" ({format_range(low, high, 'dB')})"
    return Column(
        name=score,
        heading=heading,
        axis_label=f"Test {'F1' if score == 'f1' else score} (%)",
        get_value=lambda row: row.get_test_score(score, () if snr_range is None else indices),
        scale=100,
        decimals=2,
        snr_indices=indices if score == "accuracy" else (),
    )


def build_time_column(table: Table, device: Hardware, timing: TimingName = "prediction") -> Column:
    device_name, is_latency = table.device_names[device], timing == "latency"
    suffix = device_name.lower().replace(" #", "")
    frames = "one frame" if is_latency else f"{table.data.sizes[2]:,} frames"
    return Column(
        name=f"latency-{suffix}" if is_latency else f"time-{suffix}",
        heading=f"{device_name} latency ms" if is_latency else f"{device_name} ms",
        axis_label=f"Milliseconds for {frames} on {device.label}",
        note=f"{device_name} latency is for one frame in PyTorch, on {device.label}." * is_latency,
        get_value=partial(_get_exact_value, lambda row: row.get_time_ms(device, timing)),
        is_cost=True,
        device=device,
    )


def _list_fixed_columns(table: Table) -> list[Column]:
    """List the columns whose names take no range."""
    counts = {
        "parameters": ("Parameters", "parameters"),
        "trainable": ("Trainable", "num_trainable"),
    }
    columns = [
        Column(
            name=name,
            heading=heading,
            get_value=partial(_get_exact_value, attrgetter(f"cost.{field}")),
            is_cost=True,
            decimals=0,
        )
        for name, (heading, field) in counts.items()
    ]
    columns += [
        Column(
            name=name,
            heading=heading,
            axis_label=f"{heading} per frame",
            get_value=partial(_get_exact_value, attrgetter(f"cost.{name}")),
            is_cost=True,
            scale=1e-6,
            counts_operators=True,
        )
        for name, heading in {"flops": "MFLOPs", "macs": "MMACs"}.items()
    ]
    if table.data.snrs:
        columns.append(
            Column(
                name="peak",
                heading="Peak accuracy %",
                axis_label="Peak test accuracy (%)",
                note="Peak is the accuracy at the SNR where the mean over seeds is highest.",
                get_value=Row.get_peak_accuracy,
                scale=100,
                decimals=2,
            )
        )
    if impaired := build_impaired_column(table):
        columns.append(impaired)
    for timing in ("prediction", "latency"):
        by_device = [build_time_column(table, device, timing) for device in table.devices]
        columns += by_device
        columns += [replace(first, name=first.name.partition("-")[0]) for first in by_device[:1]]
    return columns


def _get_exact_value(get_number: Callable[[Row], float | None], row: Row) -> MeanStd | None:
    return None if (number := get_number(row)) is None else MeanStd(number, None)
