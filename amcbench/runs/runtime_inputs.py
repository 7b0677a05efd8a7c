"""Keys a run by the files that its components read while they run, which only training reveals.

The first training stores their hashes in a manifest. If one differs later, the key changes.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from amcbench.records.spec import Spec
from amcbench.records.store import Store
from amcbench.runs.job import Job
from amcbench.utils.files import hash_json, locked, write_atomically
from amcbench.utils.user_files import hash_files, track_module_files

_INPUT_PREFIX = "runtime-"


def apply_runtime_inputs(store: Store, spec: Spec) -> Spec:
    """Return `spec`, with an input added to its model if a file in its manifest has changed."""
    path = _get_manifest_path(store, spec)
    manifest, root = _read_manifest(path), store.root.resolve()
    hashes = hash_files(root / name for name, digest in manifest.items() if digest)
    changed = {
        name: actual
        for name, expected in manifest.items()
        if (actual := hashes.get(root / name, expected)) != expected
    }
    if not changed:
        return spec
    inputs = (spec.model.inputs or {}) | {_INPUT_PREFIX + path.stem: hash_json(changed)[:16]}
    return replace(spec, model=replace(spec.model, inputs=inputs))


def has_changed_inputs(spec: Spec) -> bool:
    return any(name.startswith(_INPUT_PREFIX) for name in spec.model.inputs or ())


@contextmanager
def record_runtime_inputs(job: Job) -> Iterator[None]:
    """Add the files that the components of `job` read in the block to its manifest."""
    hashers = filter(None, (component.code for component in job.components))
    module_names = {name for hasher in hashers for name in hasher.module_names}
    with track_module_files(module_names) as hashes:
        try:
            yield
        finally:
            root = job.store.root.resolve()
            names = {
                os.path.relpath(file, root) if file.drive == root.drive else str(file): digest
                for file, digest in hashes.items()
                if file not in job.file_hashes
            }
            if names:
                with locked((path := _get_manifest_path(job.store, job.spec)).with_suffix(".lock")):
                    outputs = {name: digest for name, digest in names.items() if not digest}
                    manifest = names | _read_manifest(path) | outputs
                    write_atomically(path, msgspec.json.encode(manifest, order="sorted"))


def _get_manifest_path(store: Store, spec: Spec) -> Path:
    inputs = (spec.model.inputs or {}).items()
    build_inputs = {name: digest for name, digest in inputs if not name.startswith(_INPUT_PREFIX)}
    components = replace(spec.model, inputs=build_inputs), spec.preprocessors, spec.methods
    return store.checkpoints_directory / "inputs" / f"{hash_json(components)[:16]}.json"


def _read_manifest(path: Path) -> dict[str, str]:
    """Return each file's hash by its path from `--out`. It is empty for a file that is written."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=dict[str, str])
    return {}
