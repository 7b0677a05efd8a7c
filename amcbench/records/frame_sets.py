"""Separates the runs whose datasets have one name and version, but different frames."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from amcbench.data.dataset import DataFingerprint
from amcbench.data.fingerprint import are_frames_different
from amcbench.records.record import Record
from amcbench.records.spec import Spec
from amcbench.records.store import CorruptFileError, Store, read_file
from amcbench.utils.files import hash_json

# By identity, the fingerprints of the datasets that were released before records held one.
_RELEASED_FINGERPRINTS: dict[str, DataFingerprint] = {
    "df7eedab80603a49065d3cc2e587403b14bd4be18150f3ff5a18fdff672f4ab0": (
        0.00655832, 0.00633637, -0.0019268, -0.00482001,
        0.00754469, -0.00489389, -0.00337096, 0.00576202,
    ),
    "a99e1d2921e64256cc2bffdab635c1ffd21209245d7659ccf4ad085f8c973a2a": (
        -0.0045984, -0.00373047, -0.00261069, -0.000274863,
        0.00847994, 0.00198852, 0.00595521, 0.000611904,
    ),
    "c8d7316768679d40c17c09d8bb25285b288f3e95844f613260f6897e19959126": (
        0.631209, -0.369052, -0.556483, -0.213651, 0.0155233, 0.740997, 0.204682, -0.161594,
    ),
}  # fmt: skip


def get_fingerprint(record: Record) -> DataFingerprint:
    return record.data.fingerprint or _RELEASED_FINGERPRINTS.get(record.spec.data, ())


def has_other_frames(record: Record, fingerprint: DataFingerprint) -> bool:
    return are_frames_different(get_fingerprint(record), fingerprint)


def add_frames_hash(spec: Spec, fingerprint: DataFingerprint) -> Spec:
    """Return `spec` with a key that is specific to the frames of `fingerprint`."""
    # Three significant digits, so that another machine's rounding rarely changes the hash.
    return replace(spec, frames=hash_json([f"{value:.2e}" for value in fingerprint])[:16])


def resolve_spec(store: Store, spec: Spec, fingerprint: DataFingerprint) -> Spec:
    """Return `spec`, with `frames` set if its key in `store` belongs to a run on other frames."""
    if not fingerprint:
        return spec
    specific_spec = add_frames_hash(spec, fingerprint)
    with suppress(CorruptFileError):
        if has_other_frames(read_file(store.get_record_path(spec), Record), fingerprint):
            return specific_spec
    return specific_spec if store.get_record_path(specific_spec).exists() else spec


def identify_frame_sets(records: Iterable[Record]) -> dict[str, str]:
    """Return an ID of each run's frames, by its key.

    The ID is empty for a dataset's earliest frames, which includes runs without a fingerprint.
    For other frames it is the key of their earliest run.
    """
    known_sets = defaultdict[str, dict[str, DataFingerprint]](dict)
    known_sets |= {identity: {"": values} for identity, values in _RELEASED_FINGERPRINTS.items()}
    set_ids = {}
    for record in sorted(records, key=lambda record: (record.finished, record.key)):
        sets = known_sets[record.spec.data]
        matches = (set_id for set_id in sets if not has_other_frames(record, sets[set_id]))
        set_ids[record.key] = next(matches, record.key if sets else "")
        if record.data.fingerprint:
            sets.setdefault(set_ids[record.key], record.data.fingerprint)
    return set_ids
