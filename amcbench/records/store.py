"""The layout of the `--out` directory, and reading and writing its JSON files."""

import re
import zlib
from collections.abc import Mapping, Set
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from amcbench.plugin.components import Paper
from amcbench.records.record import (
    FORMAT_VERSION,
    CodeAlias,
    Evaluation,
    EvaluationSpec,
    Hardware,
    Record,
    RunRequest,
    Timing,
)
from amcbench.records.spec import Spec
from amcbench.records.verification import Verification
from amcbench.utils.errors import InputError
from amcbench.utils.files import (
    hash_json,
    locked,
    remove_temporary_files,
    slugify,
    write_atomically,
)

_CLOCK_RESOLUTION = timedelta(microseconds=1)
_STEM, _HASH = r"[\w-]+-(?P<key>[0-9a-f]{16})", "[0-9a-f]{8}"
_RUN_FILE_PATTERNS = (
    rf"results/{_STEM}\.(json|damaged)",
    rf"results/timings/{_STEM}-{_HASH}\.json",
    rf"results/(evaluations|verifications)/{_STEM}-[\w-]+-{_HASH}\.json",
    rf"results/requests/{_STEM}-(plugin|python|{_HASH})\.json",
    rf"checkpoints/{_STEM}\.(safetensors|pending|resume|log)",
    rf"checkpoints/tensorboard/{_STEM}/events\.out\.tfevents\.[^/]+",
)


class CorruptFileError(Exception):
    """Raised when a stored file cannot be read, parsed or validated."""


class NewerFormatError(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is in a newer format. Upgrade amcbench to read it.")


class _FormatHeader(msgspec.Struct):
    format: int


class _StoredPaper(msgspec.Struct):
    format: int
    paper: Paper


@dataclass
class StoredResults:
    records: list[Record] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    papers: list[Paper] = field(default_factory=list)
    read_errors: dict[Path, str] = field(default_factory=dict)
    """An error message for each file that could not be read."""
    evaluations: list[Evaluation] = field(default_factory=list)
    requests: list[RunRequest] = field(default_factory=list)
    verifications: list[Verification] = field(default_factory=list)
    conflicts: list[tuple[str, Record]] = field(default_factory=list)
    """Other results of the same runs, each with its directory relative to `--out`."""

    def get_next_timestamp(self) -> datetime:
        """Return a time after every record and request, even those of a clock that is ahead."""
        times = [*(run.finished for run in self.records), *(other.asked for other in self.requests)]
        return max([datetime.now(UTC), *times]) + _CLOCK_RESOLUTION


@dataclass(frozen=True)
class Store:
    root: Path

    @property
    def results_directory(self) -> Path:
        return self.root / "results"

    @property
    def checkpoints_directory(self) -> Path:
        return self.root / "checkpoints"

    @property
    def conflicts_directory(self) -> Path:
        """The parent of the `--out` directories that hold the conflicting files of merges."""
        return self.root / "conflicts"

    def list_conflict_stores(self) -> list["Store"]:
        return [Store(path) for path in sorted(self.conflicts_directory.glob("[!.]*/"))]

    def lock_results(self) -> AbstractContextManager[None]:
        """Exclude other writers of `results/` and `papers/`."""
        return locked(self.checkpoints_directory / "results.lock")

    def list_run_files(self, keys: Set[str]) -> list[Path]:
        """List the files that amcbench wrote for the runs with these `keys`, except locks."""

        def is_run_file(path: Path) -> bool:
            name = path.relative_to(self.root).as_posix()
            matches = (re.fullmatch(pattern, name) for pattern in _RUN_FILE_PATTERNS)
            return any(match and match["key"] in keys for match in matches) and path.is_file()

        paths = (*self.results_directory.rglob("*"), *self.checkpoints_directory.rglob("*"))
        return sorted(filter(is_run_file, paths))

    def get_record_path(self, spec: Spec) -> Path:
        return self.results_directory / f"{_get_file_stem(spec)}.json"

    def get_timing_path(self, spec: Spec, hardware: Hardware) -> Path:
        return (
            self.results_directory
            / "timings"
            / f"{_get_file_stem(spec)}-{hash_json(hardware.label)[:8]}.json"
        )

    def get_evaluation_path(self, spec: Spec, trial: EvaluationSpec) -> Path:
        name = slugify(trial.scenario.name) if trial.scenario else "scores"
        return (
            self.results_directory
            / "evaluations"
            / f"{_get_file_stem(spec)}-{name}-{hash_json(trial)[:8]}.json"
        )

    def get_request_path(self, spec: Spec, request: RunRequest) -> Path:
        model = request.model
        origins = hash_json([model.workspace, model.origin, model.added_origins])[:8]
        return self.results_directory / "requests" / f"{_get_file_stem(spec)}-{origins}.json"

    def get_weights_path(self, spec: Spec) -> Path:
        return self.checkpoints_directory / f"{_get_file_stem(spec)}.safetensors"

    def save_record(self, record: Record) -> None:
        self._write_struct(self.get_record_path(record.spec), record)

    def save_timing(self, spec: Spec, timing: Timing) -> None:
        self._write_struct(self.get_timing_path(spec, timing.hardware), timing)

    def save_evaluation(self, spec: Spec, evaluation: Evaluation) -> None:
        self._write_struct(self.get_evaluation_path(spec, evaluation.trial), evaluation)

    def save_paper(self, paper: Paper) -> None:
        self._write_struct(
            self.root / "papers" / f"{slugify(paper.name)}.json",
            _StoredPaper(FORMAT_VERSION, paper),
        )

    def save_request(self, spec: Spec, request: RunRequest) -> None:
        self._write_struct(self.get_request_path(spec, request), request)

    def save_alias(self, alias: CodeAlias) -> None:
        self._write_struct(
            self.results_directory / "aliases" / f"{slugify(alias.name)}-{alias.code}.json", alias
        )

    def save_verification(self, spec: Spec, verification: Verification) -> bool:
        """Replace the run's verifications of this check. Return False if they already agree."""
        directory = self.results_directory / "verifications"
        prefix = f"{_get_file_stem(spec)}-{verification.check}"
        old_paths = list(directory.glob(f"{prefix}-*.json"))
        with suppress(CorruptFileError):
            stored = (read_file(path, Verification) for path in old_paths)
            outcomes = {(old.claim, old.passed) for old in stored}
            if outcomes == {(verification.claim, verification.passed)}:
                return False
        # The name is unique to the content, so that merged directories never collide.
        self._write_struct(directory / f"{prefix}-{hash_json(verification)[:8]}.json", verification)
        for path in old_paths:
            path.unlink(missing_ok=True)
        return True

    def read_model_records(self, model_name: str) -> list[Record]:
        return _read_directory(self.results_directory, Record, {}, f"{slugify(model_name)}-*.json")

    def read_aliases(self) -> list[CodeAlias]:
        return _read_directory(self.results_directory / "aliases", CodeAlias, {})

    def remove_partial_files(self) -> None:
        """Remove the temporary files that killed commands left in `results/` and `papers/`."""
        with self.lock_results():
            for directory in self.results_directory, self.root / "papers":
                remove_temporary_files(directory, "**/*")

    def _write_struct(self, path: Path, stored: msgspec.Struct) -> None:
        with suppress(CorruptFileError):
            read_file(path, _FormatHeader)  # raises NewerFormatError, so that a newer file is kept
        with self.lock_results():
            write_atomically(path, encode_fields(msgspec.structs.asdict(stored)))

    def read_results(self) -> StoredResults:
        """Read all stored results. Of two records with the same key, keep the earlier."""
        errors: dict[Path, str] = {}
        records: dict[str, Record] = {}
        for record in sorted(
            _read_directory(self.results_directory, Record, errors), key=lambda run: run.finished
        ):
            records.setdefault(record.key, record)
        timings = _read_directory(self.results_directory / "timings", Timing, errors)
        papers = [
            stored.paper for stored in _read_directory(self.root / "papers", _StoredPaper, errors)
        ]
        evaluations = [
            evaluation
            for evaluation in _read_directory(
                self.results_directory / "evaluations", Evaluation, errors
            )
            if evaluation.key in records and evaluation.matches_record(records[evaluation.key])
        ]
        requests = _read_directory(self.results_directory / "requests", RunRequest, errors)
        verifications = _read_directory(
            self.results_directory / "verifications", Verification, errors
        )
        conflicts = [
            (store.root.relative_to(self.root).as_posix(), record)
            for store in self.list_conflict_stores()
            for record in _read_directory(store.results_directory, Record, {})
        ]
        return StoredResults(
            list(records.values()), timings, papers, errors, evaluations, requests, verifications,
            conflicts,
        )  # fmt: skip


def encode_fields(fields: Mapping[str, object]) -> bytes:
    """Encode a JSON object with one line per field, so that counts do not span 3,000 lines."""
    encode = msgspec.json.encode
    lines = (b" %s: %s" % (encode(name), encode(value)) for name, value in fields.items())
    return b"{\n%s\n}\n" % b",\n".join(lines)


def _read_directory[Stored](
    directory: Path, struct_type: type[Stored], errors: dict[Path, str], pattern: str = "[!.]*.json"
) -> list[Stored]:
    """Decode the files that match `pattern`. Add a message to `errors` for each that fails."""
    structs = []
    for path in sorted(directory.glob(pattern)):
        try:
            structs.append(read_file(path, struct_type))
        except CorruptFileError as error:
            errors[path] = f"Skipped the damaged file {path}: {error}"
        except NewerFormatError as error:
            errors[path] = str(error)
    return structs


def read_file[Stored](path: Path, struct_type: type[Stored]) -> Stored:
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=_FormatHeader).format
        if version > FORMAT_VERSION:
            raise NewerFormatError(path)
        stored = msgspec.json.decode(content, type=struct_type)
        if isinstance(stored, Record):
            stored.validate_consistency()
    except (OSError, ValueError, OverflowError, zlib.error, msgspec.DecodeError) as error:
        raise CorruptFileError(str(error)) from error
    return stored


def _get_file_stem(spec: Spec) -> str:
    return f"{slugify(spec.model.name)}-{spec.key}"
