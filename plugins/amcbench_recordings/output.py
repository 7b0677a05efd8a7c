"""Segments as a table, as JSON and as SigMF annotations."""

import heapq
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

import click
import msgspec

from amcbench import sanitize_text
from amcbench_recordings.classification import UNLIKE_TRAINING, UNSURE
from amcbench_recordings.recording import Recording
from amcbench_recordings.segments import NO_SIGNAL, Segment
from amcbench_recordings.sigmf_files import get_sample_offset

_ROW_FORMAT = "{:>11}  {:>11}  {:<9}  {:<7}  {:>10}  {:>10}  {:>9}  {:>9}  {}"


def to_row(name: str, segment: Segment, has_names: bool) -> dict[str, Any]:
    return ({"file": name} if has_names else {}) | msgspec.structs.asdict(segment)


def print_json(segments: Iterable[tuple[str, Segment]], has_names: bool, file: TextIO) -> None:
    click.echo("[", file, nl=False)
    for index, (name, segment) in enumerate(segments):
        line = msgspec.json.encode(to_row(name, segment, has_names)).decode()
        click.echo(f"{',' * (index > 0)}\n  {line}", file, nl=False)
    click.echo("\n]", file)


def print_jsonl(segments: Iterable[tuple[str, Segment]], has_names: bool, file: TextIO) -> None:
    for name, segment in segments:
        print(msgspec.json.encode(to_row(name, segment, has_names)).decode(), file=file, flush=True)


def print_table(segments: Iterable[tuple[str, Segment]], has_names: bool, file: TextIO) -> None:
    has_unlike_training = False
    for index, (name, segment) in enumerate(segments):
        has_times = segment.start_s is not None
        if not segment.sample_start:
            if has_names:
                click.echo("\n" * (index > 0) + sanitize_text(name), file)
            range_headings = ("Start, s", "End, s") if has_times else ("From sample", "To sample")
            band_headings = (
                ("Centre, Hz", "Width, Hz", "Symbols/s")
                if has_times
                else ("Centre/fs", "Width/fs", "Rate/fs")
            )
            header = _ROW_FORMAT.format(
                *range_headings, "Label", "Family", "Confidence", *band_headings, ""
            )
            click.secho(header.rstrip(), file, bold=True)
        row = _ROW_FORMAT.format(*_format_cells(segment, has_times))
        click.echo(sanitize_text(row).rstrip(), file)
        has_unlike_training |= segment.reason == UNLIKE_TRAINING
    if has_unlike_training:
        click.echo(
            "Unlike training: the model's training data has no such signal. Try --models scout, "
            "which is trained for over-the-air signals.",
            err=True,
        )


def _format_cells(segment: Segment, has_times: bool) -> list[str]:
    samples = (segment.sample_start, segment.sample_start + segment.sample_count)
    ends = (segment.start_s, segment.end_s) if has_times else samples
    guess = f"{segment.guess}?" if segment.label == UNSURE and segment.guess else None
    return [
        *(_format_number(end, ".6f" if has_times else ",") for end in ends),
        segment.label,
        segment.family or "",
        _format_number(segment.confidence, ".2f"),
        *(
            _format_number(frequency, "z,.0f" if has_times else "z.4f")
            for frequency in (segment.centre, segment.bandwidth, segment.symbol_rate)
        ),
        " ".join(filter(None, [guess, segment.reason])),
    ]


def _format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def write_annotations(
    temporary_path: Path,
    path: Path,
    recording: Recording,
    segments: Iterable[Segment],
    model_label: str,
) -> None:
    """Write the metadata for `path` to `temporary_path`.

    Annotations are streamed, because the sigmf library would hold all of them in memory.
    """
    metadata, offset = recording.metadata, get_sample_offset(recording.metadata)
    new_annotations = (
        _build_annotation(segment, offset, model_label)
        for segment in segments
        if segment.label != NO_SIGNAL
    )
    header = {"global": _build_global_fields(recording, path), "captures": metadata["captures"]}
    with temporary_path.open("w", encoding="utf-8") as file:
        file.write(json.dumps(header, indent=2).removesuffix("\n}") + ',\n  "annotations": [')
        merged = heapq.merge(metadata["annotations"], new_annotations, key=_get_sample_start)
        for index, annotation in enumerate(merged):
            file.write(f"{',' * (index > 0)}\n    {json.dumps(annotation)}")
        file.write("\n  ]\n}\n")


def _get_sample_start(annotation: dict[str, Any]) -> int:
    return int(annotation.get("core:sample_start", 0))


def _build_global_fields(recording: Recording, path: Path) -> dict[str, Any]:
    fields, data = {"core:version": "1.2.0"} | recording.metadata["global"], recording.samples.file
    fields.pop("core:dataset", None)
    if recording.sample_rate:
        fields["core:sample_rate"] = recording.sample_rate
    # SigMF metadata can refer only to a data file in the same directory.
    if data.suffix == ".sigmf" or not data.parent.samefile(path.parent):
        fields["core:metadata_only"] = True
    elif data.name != path.with_suffix(".sigmf-data").name:
        fields["core:dataset"] = data.name
    return fields


def _build_annotation(segment: Segment, offset: int, model_label: str) -> dict[str, Any]:
    guess = segment.guess and f"{segment.guess}, confidence {segment.confidence:.2f}"
    centre, half_width = segment.frequency or segment.centre or 0, (segment.bandwidth or 0) / 2
    edges = {
        "core:freq_lower_edge": centre - half_width,
        "core:freq_upper_edge": centre + half_width,
    }
    return {
        "core:sample_start": offset + segment.sample_start,
        "core:sample_count": segment.sample_count,
        "core:label": segment.label,
        "core:comment": "; ".join(filter(None, [segment.reason, guess])),
        **(edges if segment.start_s is not None else {}),
        "core:generator": f"amcbench {model_label}",
    }
