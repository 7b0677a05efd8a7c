import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def cells():
    """A small dataset in the layout of the RadioML pickles, keys in sorted order."""
    rng = np.random.default_rng(0)
    return {
        (name, snr): rng.standard_normal((10, 2, 16), np.float32)
        for name in ("AM-DSB", "BPSK", "QAM16")
        for snr in (-2, 0)
    }


@pytest.fixture(scope="session")
def benchmark_writers():
    """The functions of benchmarks/loading.py that write files in the published layouts."""
    return runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "loading.py"))
