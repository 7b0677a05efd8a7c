"""Times `merge` and `verify` on 1,000 records without weights (Unix).

python -m benchmarks.review
"""

import itertools
import tempfile
from pathlib import Path

from msgspec.structs import replace

from amcbench.records.store import Store
from benchmarks.leaderboard import measure_cpu_seconds

NUM_RECORDS = 1000


def save_repeated_runs(output_directory: Path) -> None:
    """Repeat the committed records under further seeds, so that every model can be built."""
    records, store = Store(Path("leaderboard")).read_results().records, Store(output_directory)
    for seed, record in zip(range(NUM_RECORDS), itertools.cycle(records)):
        spec = replace(record.spec, seed=seed)
        store.save_record(replace(record, key=spec.key, spec=spec))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        source, merged = Path(directory, "source"), Path(directory, "merged")
        save_repeated_runs(source)
        merged.mkdir()
        for title, command in [
            ("merge into an empty directory", f"merge {source}"),
            ("merge again", f"merge {source}"),
            ("verify", "verify"),
        ]:
            print(f"{measure_cpu_seconds(merged, command):6.1f} s  {title}", flush=True)


if __name__ == "__main__":
    main()
