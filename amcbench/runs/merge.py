"""Merges `--out` directories. A file that conflicts with another is kept under `conflicts/`."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace
from safetensors import SafetensorError, deserialize

from amcbench.leaderboard.merged_rows import RowPreserver
from amcbench.records.frame_sets import get_fingerprint, resolve_spec
from amcbench.records.origin import get_workspace_id, get_workspace_path
from amcbench.records.record import Record
from amcbench.records.staging import StagingArea, stage_files
from amcbench.records.store import (
    CorruptFileError,
    NewerFormatError,
    Store,
    StoredResults,
    encode_fields,
    read_file,
)
from amcbench.records.verification import hash_claim
from amcbench.utils.errors import InputError
from amcbench.utils.files import hash_json

_KEY_PATTERN = re.compile(r"(?<=-)[0-9a-f]{16}(?=[-./])")
_WEIGHTS_SUFFIXES = (".safetensors", ".pending")
_PROVENANCE_FIELDS = ("finished", "hardware", "versions")
_LAYOUT = Store(Path())
"""Yields paths relative to any `--out`."""


@dataclass(frozen=True)
class MergedFile:
    """One row of `amcbench merge --format json`: a run's record, or another file's problem."""

    source: str
    status: Literal["added", "duplicate", "conflict", "unreadable"]
    detail: str = ""


def merge_directories(directories: Sequence[Path], output_directory: Path) -> list[MergedFile]:
    """Copy the stored files of `directories` into `output_directory`, all or none."""
    destination, sources = Store(output_directory), list(map(Store, directories))
    if not sources:
        raise InputError("Name at least one directory to merge into --out.")
    for source in sources:
        if not source.results_directory.is_dir():
            raise InputError(f"{source.root} has no results/. Name the --out of a run.")
    sources = [store for store in sources if store.root.resolve() != output_directory.resolve()]
    sources += [nested for source in sources for nested in source.list_conflict_stores()]
    with stage_files(destination) as staging:
        merger = _Merger(staging)
        for source in sources:
            merger.add_source(source)
        support_files = {
            _LAYOUT.checkpoints_directory / ".gitignore": "*\n",
            get_workspace_path(_LAYOUT.root): get_workspace_id(output_directory),
        }
        if any(entry.status == "conflict" for entry in merger.report):
            support_files[_LAYOUT.conflicts_directory / ".gitignore"] = "checkpoints/\n"
        for path, text in support_files.items():
            if not staging.find_file(path):
                staging.add_file(path, text.encode())
        staging.commit_files()
    return merger.report


class _Merger:
    def __init__(self, staging: StagingArea) -> None:
        self.staging, self.report = staging, list[MergedFile]()
        stored = staging.destination.read_results()
        self.rows = RowPreserver(stored, get_workspace_id(staging.destination.root))
        self.request_hashes = set(map(hash_json, stored.requests))

    def add_source(self, source: Store) -> None:
        stored = source.read_results()
        for path, message in stored.read_errors.items():
            self.report.append(MergedFile(str(path), "unreadable", message))
        keys = {record.key for record in stored.records}
        files_by_key = defaultdict[str, list[Path]](list)
        for path in _list_stored_files(source):
            if path not in stored.read_errors and path.parent.name != "requests":
                name = path.relative_to(source.root)
                key = next(
                    (key for key in _KEY_PATTERN.findall(name.as_posix()) if key in keys), ""
                )
                files_by_key[key].append(name)
        pairs = [(record, self._resolve_key(record)) for record in stored.records]
        renamed = {record.key: new for record, new in pairs}
        requests = [
            replace(request, key=renamed[request.key].key) if request.key in keys else request
            for request in stored.requests
        ]
        incoming = StoredResults([new for _, new in pairs], requests=requests)
        incoming, hidden_runs = self.rows.add_results(incoming)
        for original, record in zip(stored.records, incoming.records, strict=True):
            self._add_run(source, original, record, files_by_key[original.key])
        for path in files_by_key[""]:
            self._add_file(source, path, source.root / path)
        self._add_requests(incoming)
        for run in hidden_runs:
            detail = f"{_describe_run(run)} is kept, but a later version of its code ranks instead."
            self.report.append(MergedFile(str(source.root), "conflict", detail))

    def _resolve_key(self, record: Record) -> Record:
        """Return `record`, with another key if the destination has its key for other frames."""
        spec = replace(record.spec, frames=None)
        for store in self.staging.destination, self.staging.store:
            spec = resolve_spec(store, spec, get_fingerprint(record))
        return record if spec == record.spec else replace(record, key=spec.key, spec=spec)

    def _add_run(self, source: Store, original: Record, record: Record, files: list[Path]) -> None:
        """Stage a run's files. `record` is `original` as the destination must store it."""
        record_path, prefix = _LAYOUT.get_record_path(record.spec), Path()
        contents = {
            Path(str(path).replace(original.key, record.key)): _rewrite_file(
                source.root / path, original, record
            )
            for path in files
            if path.parent != record_path.parent or path.suffix != ".json"
        }
        weights = {path: contents[path] for path in contents if path.suffix in _WEIGHTS_SUFFIXES}
        other_weights = [
            path
            for path, content in weights.items()
            if (existing := self.staging.find_file(path)) and not _is_same_file(existing, content)
        ]
        source_name = str(source.get_record_path(original.spec))
        if not (existing := self.staging.find_file(record_path)):
            self.report.append(MergedFile(source_name, "added"))
            if record.spec.frames and record.key != original.key:
                detail = f"{_describe_run(record)} ran on other frames here. Each has its table."
                self.report.append(MergedFile(source_name, "conflict", detail))
            for path in other_weights:
                new_path = _get_conflict_path(path, self.staging.destination.root / path)
                self.staging.rename_file(path, new_path)
                detail = f"{path} had no record here, and is moved to {new_path}."
                self.report.append(MergedFile(source_name, "conflict", detail))
        elif (local := _read_record(existing)) and not (
            other_weights or hash_claim([local]) != hash_claim([record])
        ):
            self.report.append(MergedFile(source_name, "duplicate"))
        else:
            suffix = hash_json([hash_claim([record]), record.finished])[:8]
            prefix = _LAYOUT.conflicts_directory / f"{record.key}-{suffix}"
            self.report.append(
                MergedFile(source_name, "conflict", _describe_conflict(record, local, prefix))
            )
        for path, content in contents.items():
            # A timing describes the architecture, so it holds for either result.
            self._add_file(
                source, path if path.parent.name == "timings" else prefix / path, content
            )
        # The record comes last, so that a killed process leaves none without its weights.
        if not self.staging.find_file(prefix / record_path):
            self.staging.add_file(prefix / record_path, _encode_record(source, original, record))

    def _add_file(self, source: Store, path: Path, content: Path | bytes) -> None:
        if not (existing := self.staging.find_file(path)):
            self.staging.add_file(path, content)
        elif not _is_same_file(existing, content):
            conflict_path = _get_conflict_path(path, content)
            if not self.staging.find_file(conflict_path):
                self.staging.add_file(conflict_path, content)
            detail = f"{path} differs here. The merged file is kept as {conflict_path}."
            self.report.append(MergedFile(str(source.root / path), "conflict", detail))

    def _add_requests(self, incoming: StoredResults) -> None:
        specs = {record.key: record.spec for record in incoming.records}
        for request in incoming.requests:
            spec, request_hash = specs.get(request.key, request.spec), hash_json(request)
            if spec and request_hash not in self.request_hashes:
                self.request_hashes.add(request_hash)
                # Tables read every request, so a later one needs only a file name of its own.
                path = _LAYOUT.get_request_path(spec, request)
                path = path.with_stem(path.stem[:-8] + request_hash[:8])
                self.staging.add_file(path, encode_fields(msgspec.structs.asdict(request)))


def _list_stored_files(store: Store) -> list[Path]:
    """List the results, papers, weights and checkpoints, without locks and temporary files."""
    paths = [
        *store.results_directory.rglob("[!.]*"),
        *(store.root / "papers").glob("[!.]*"),
        *store.checkpoints_directory.glob("tensorboard/*/*"),
        *(p for p in store.checkpoints_directory.glob("[!.]*") if _KEY_PATTERN.search(p.name)),
    ]
    return sorted(path for path in paths if path.is_file())


def _read_record(path: Path) -> Record | None:
    with suppress(CorruptFileError, NewerFormatError):
        return read_file(path, Record)
    return None


def _encode_record(source: Store, original: Record, record: Record) -> Path | bytes:
    path = source.get_record_path(original.spec)
    is_unchanged = record == original and path.is_file()
    return path if is_unchanged else encode_fields(msgspec.structs.asdict(record))


def _rewrite_file(path: Path, original: Record, record: Record) -> Path | bytes:
    """Return the file of `original` at `path`, or its content with the key of `record`."""
    if record.key != original.key and path.suffix == ".json":
        return path.read_bytes().replace(original.key.encode(), record.key.encode())
    if record.key != original.key and path.suffix in _WEIGHTS_SUFFIXES:
        # The header holds the key. Both keys have the same length, so no offset changes.
        return path.read_bytes().replace(original.key.encode(), record.key.encode(), 1)
    return path


def _is_same_file(existing: Path, content: Path | bytes) -> bool:
    """Compare two files, apart from when and where they were written."""
    actual, expected = existing.read_bytes(), _read_content(content)
    with suppress(msgspec.DecodeError, SafetensorError):
        if actual != expected and existing.suffix == ".json":
            first, second = (msgspec.json.decode(text, type=dict) for text in (actual, expected))
            provenance = dict.fromkeys(_PROVENANCE_FIELDS)
            return first | provenance == second | provenance
        if actual != expected and existing.suffix in _WEIGHTS_SUFFIXES:
            # The order of the header's entries is random.
            return dict(deserialize(actual)) == dict(deserialize(expected))
    return actual == expected


def _read_content(content: Path | bytes) -> bytes:
    return content if isinstance(content, bytes) else content.read_bytes()


def _get_conflict_path(path: Path, content: Path | bytes) -> Path:
    digest = hashlib.sha256(_read_content(content)).hexdigest()[:8]
    return _LAYOUT.conflicts_directory / digest / path


def _describe_run(run: Record) -> str:
    return f"{run.model.label} on {run.data_label}, seed {run.spec.seed},"


def _describe_conflict(record: Record, local: Record | None, directory: Path) -> str:
    """Describe two results of one run by validation accuracy, which a variant may also show."""
    local_result = f"{local.validation.accuracy:.2%}" if local else "an unreadable record"
    return (
        f"{_describe_run(record)} has two results: validation accuracy "
        f"{record.validation.accuracy:.2%} there, and {local_result} here, which stays in its "
        f"table. The other is kept in {directory}."
    )
