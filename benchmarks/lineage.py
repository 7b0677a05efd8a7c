"""Measures the CPU time of a run's data-only weights metadata, and of the check for seen frames.

Usage: python -m benchmarks.lineage [DATASET]
"""

import sys
import time
from collections.abc import Callable
from typing import Any

from amcbench.data.sources import DataSource
from amcbench.data.split import split_dataset
from amcbench.runs.config import DEFAULT_DATASET, DEFAULT_SPLIT
from amcbench.runs.results import summarize_split


def report_cpu_time(label: str, function: Callable[[], Any]) -> Any:
    start = time.process_time()
    result = function()
    print(f"{label}: {time.process_time() - start:.3f} s")
    return result


def main(dataset: str = DEFAULT_DATASET) -> None:
    import scipy.signal  # noqa: F401 (keeps its import out of the first time)

    data = DataSource(dataset).open()
    split = split_dataset(data.index, DEFAULT_SPLIT)
    for label in "first run", "later run":
        *_, lineage = report_cpu_time(label, lambda: summarize_split(data, split))
    report_cpu_time("test split check", lambda: lineage.get_seen_mask(data, split.test))


if __name__ == "__main__":
    main(*sys.argv[1:])
