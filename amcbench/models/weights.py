"""The weights file of a finished run: everything that inference needs, without the dataset."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from amcbench.data.lineage import Lineage
from amcbench.data.statistics import Fingerprints, Scaling
from amcbench.models.state import ModuleState, Tensors, copy_to_cpu
from amcbench.records.record import FORMAT_VERSION, Record, hash_predictions
from amcbench.records.store import NewerFormatError
from amcbench.utils.array_types import FloatArray
from amcbench.utils.errors import InputError
from amcbench.utils.files import write_atomically


class ModelMetadata(msgspec.Struct, frozen=True):
    """The inputs and outputs of a trained model. Field names are stored JSON keys."""

    classes: tuple[str, ...]
    frame_length: int
    scaling: Scaling
    """The amplitude scale of the training frames."""
    temperature: float
    """Divides the logits before the softmax; fitted on the validation split."""


@dataclass(frozen=True)
class WeightsMetadata:
    """The contents of a weights file besides the pipeline's state."""

    model_metadata: ModelMetadata
    lineage: Lineage
    class_spectra: FloatArray
    """The mean spectrum of each class's training frames."""
    probe_frames: Tensor
    """A few generated frames. They are saved with their logits, to check a later load."""
    preprocessor_label: str | None = None
    """The label of the spec's preprocessors. Release 0.1.0 did not save it."""


@torch.no_grad()
def save_weights(
    path: Path, state: ModuleState, weights_metadata: WeightsMetadata, record: Record
) -> None:
    """Save `state`, which covers the whole pipeline, with its metadata and probe logits."""
    frames, lineage = weights_metadata.probe_frames, weights_metadata.lineage
    other_fingerprints = dict(lineage.fingerprints)
    arrays = {
        "seen": other_fingerprints.pop(weights_metadata.model_metadata.frame_length),
        "prefixes": lineage.prefixes,
        "captures": lineage.captures,
        "spectra": weights_metadata.class_spectra,
    }
    sections = {
        "probe": {"frames": frames, "logits": state.module.eval()(frames.clone())},
        "pipeline": state.capture(),
        "data": {name: torch.tensor(values) for name, values in arrays.items()},
        "inherited": _encode_fingerprints(other_fingerprints),
        "standardized": _encode_fingerprints(lineage.standardized),
    }
    header = {
        "card": msgspec.json.encode(weights_metadata.model_metadata).decode(),
        "outside": str(lineage.has_unknown_history),
        "front": record.spec.preprocessor_label,
        "run": _get_run_id(record),
    }
    write_sections(path, sections, header)


def read_weights(
    path: Path, record: Record | None = None
) -> tuple[Tensors, WeightsMetadata, Tensor]:
    """Return the pipeline's state, the weights' metadata, and the logits of the probe frames."""
    try:
        # A command that was stopped between saving a record and its weights left them pending.
        is_pending = record and _belongs_to_record(get_pending_path(path), record)
        sections, metadata = read_sections(get_pending_path(path) if is_pending else path)
        if record and metadata.get("run", _get_run_id(record)) != _get_run_id(record):
            raise InputError(
                f"{path} was not saved with the record {record.key}. Repeat its run with --force."
            )
        model_metadata = msgspec.json.decode(metadata["card"], type=ModelMetadata)
        weights_metadata = WeightsMetadata(
            model_metadata,
            _read_lineage(sections, model_metadata.frame_length, metadata.get("outside") == "True"),
            sections["data"]["spectra"].numpy(),
            sections["probe"]["frames"],
            record.spec.preprocessor_label if record else metadata.get("front"),
        )
        return sections["pipeline"], weights_metadata, sections["probe"]["logits"]
    except (SafetensorError, KeyError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is damaged. Train it again with `run --force`.") from error


def _encode_fingerprints(by_length: dict[int, Fingerprints]) -> Tensors:
    return {str(length): torch.tensor(values) for length, values in by_length.items()}


def _decode_fingerprints(section: Tensors) -> dict[int, Fingerprints]:
    return {int(length): values.numpy() for length, values in section.items()}


def _read_lineage(
    sections: dict[str, Tensors], frame_length: int, has_unknown_history: bool
) -> Lineage:
    """Read the lineage. Files before 0.3.0 have no `prefixes`, `captures` or `standardized`."""
    arrays = {name: values.numpy() for name, values in sections["data"].items()}
    return Lineage({frame_length: arrays["seen"]}) | Lineage(
        _decode_fingerprints(sections.get("inherited", {})),
        standardized=_decode_fingerprints(sections.get("standardized", {})),
        has_unknown_history=has_unknown_history,
        **{name: arrays[name] for name in arrays.keys() & {"prefixes", "captures"}},
    )


@torch.no_grad()
def load_weights(path: Path, pipeline: torch.nn.Module, record: Record) -> WeightsMetadata:
    """Load the weights into `pipeline` on the CPU, and verify them against the saved logits."""
    state, weights_metadata, logits = read_weights(path, record)
    mismatch_error = InputError(
        f"{path.name} no longer gives the logits that it was saved with. The model's code has "
        "changed: restore it, or train again."
    )
    try:
        ModuleState(pipeline).restore(state)
    except RuntimeError as error:
        raise mismatch_error from error
    if not reproduces_logits(pipeline, weights_metadata.probe_frames, logits):
        raise mismatch_error
    return weights_metadata


@torch.no_grad()
def reproduces_logits(pipeline: torch.nn.Module, frames: Tensor, logits: Tensor) -> bool:
    """Return whether `pipeline` reproduces `logits` for at least 80% of `frames`."""
    is_close = torch.isclose(pipeline.eval()(frames.clone()), logits, 1e-2, 1e-2, equal_nan=True)
    # Devices round differently, which can move a frame across a preprocessor's threshold.
    return bool(is_close.all(dim=1).float().mean() >= 0.8)


def copy_weights(source: Path, path: Path, record: Record) -> None:
    """Copy the weights from `source` to `path` for `record`, an equivalent run."""
    sections, metadata = read_sections(source)
    write_sections(path, sections, metadata | {"run": _get_run_id(record)})


def compute_checksum(tensors: Tensors) -> str:
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hasher.update(name.encode())
        hasher.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]


def write_sections(path: Path, sections: dict[str, Tensors], metadata: dict[str, str]) -> None:
    tensors = copy_to_cpu(
        {
            f"{section}/{name}": value
            for section, section_tensors in sections.items()
            for name, value in section_tensors.items()
        }
    )
    header = metadata | {
        "amcbench_format": str(FORMAT_VERSION),
        "checksum": compute_checksum(tensors),
    }
    write_atomically(path, save(tensors, header))


def read_sections(path: Path) -> tuple[dict[str, Tensors], dict[str, str]]:
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
        if int(metadata["amcbench_format"]) > FORMAT_VERSION:
            raise NewerFormatError(path)
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    if metadata.get("checksum") not in (None, compute_checksum(tensors)):
        raise ValueError(f"the tensors do not match the stored checksum {metadata['checksum']}")
    sections: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        section, _, name = key.partition("/")
        sections.setdefault(section, {})[name] = tensor
    return sections, metadata


def get_pending_path(path: Path) -> Path:
    """Return the path that holds new weights until their record has been saved."""
    return path.with_suffix(".pending")


def commit_pending_weights(path: Path, record: Record) -> None:
    """Move the pending weights to `path` if they belong to `record`, and otherwise delete them."""
    if _belongs_to_record(get_pending_path(path), record):
        get_pending_path(path).replace(path)
    get_pending_path(path).unlink(missing_ok=True)


def has_weights(path: Path, record: Record) -> bool:
    return path.exists() or _belongs_to_record(get_pending_path(path), record)


def _belongs_to_record(path: Path, record: Record) -> bool:
    with suppress(OSError, SafetensorError), safe_open(path, framework="pt") as file:
        return (file.metadata() or {}).get("run") == _get_run_id(record)
    return False


def _get_run_id(record: Record) -> str:
    return f"{record.key} {hash_predictions(record)}"
