"""The stored outcome of one check of `amcbench verify`."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from amcbench.records.record import FORMAT_VERSION, Hardware, Record, Timestamp
from amcbench.records.spec import HexDigest
from amcbench.utils.files import hash_json

CheckName = Literal["cost", "predictions", "retraining"]


class Verification(Struct, frozen=True, kw_only=True):
    format: int = FORMAT_VERSION
    key: HexDigest
    """The run that was checked. For `retraining`, the row's first run."""
    check: CheckName
    claim: HexDigest
    """`hash_claim` of the checked runs. Editing or replacing one invalidates this verification."""
    passed: bool
    detail: str
    finished: Timestamp
    hardware: Hardware
    versions: dict[str, str]


def list_checked_runs(check: CheckName, runs: Sequence[Record]) -> list[Sequence[Record]]:
    """Return the subjects of `check` in a row: all its `runs` together, or each one alone."""
    return [runs] if check == "retraining" else [[run] for run in runs]


def hash_claim(runs: Sequence[Record], check: CheckName = "cost") -> str:
    """Hash the values that `check` depends on. Stored verifications depend on this."""
    return hash_json([_list_claimed_values(run, check) for run in runs])[:16]


def _list_claimed_values(run: Record, check: CheckName) -> list[object]:
    cost, data = run.cost, run.data
    values = [run.key, cost.parameters, cost.macs, run.validation, run.packed_predictions]
    if check == "cost":
        return values if cost.trainable_parameters is None else [*values, cost.num_trainable]
    return [
        *values,
        *(run.validation_loss, run.converged, run.best_epoch, run.unanswered, run.outside_weights),
        *(data.name, data.standing, data.imitates, data.classes, data.snrs),
        *(data.sizes, data.duplicates),
    ]
