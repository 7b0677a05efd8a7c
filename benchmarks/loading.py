"""Measures the time and peak memory of loading large files, on generated noise (Linux).

python -m benchmarks.loading pickle
python -m benchmarks.loading hdf5 --gigabytes 5
python -m benchmarks.loading hisarmod --share 0.1
python -m benchmarks.loading panoradio
"""

import argparse
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from amcbench_published.hisarmod import CODES
from benchmarks.commands import measure_command, measure_data, measure_epoch

CLASSES_2016 = "8PSK AM-DSB AM-SSB BPSK CPFSK GFSK PAM4 QAM16 QAM64 QPSK WBFM"
CLASSES_2018, SNRS_2018, LENGTH_2018 = 24, range(-20, 32, 2), 1024
IN_MEMORY_PER_CELL = 100  # 511 MB, below the limit for lazy loading


def write_python2_pickle(path: Path, cells: Iterable[tuple[str, int, NDArray[Any]]]) -> None:
    """Write protocol 0 as Python 2 did: samples as escaped strings, stored in the pickle memo."""
    with path.open("w", encoding="ascii", newline="\n") as file:
        file.write("(dp0\n")
        for memo, (name, snr, frames) in enumerate(cells, 1):
            shape = "".join(f"I{size}\n" for size in frames.shape)
            samples = repr(frames.astype("<f4").tobytes())[1:]
            file.write(
                f"(S'{name}'\nI{snr}\nt"
                "cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
                f"(I1\n({shape}tcnumpy\ndtype\n(S'f4'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntb"
                f"I00\nS{samples}\np{memo}\ntbs"
            )
        file.write(".")


def write_2018_layout(path: Path, per_cell: int) -> None:
    """Write the datasets X, Y and Z in the layout of RadioML 2018.01A."""
    rng = np.random.default_rng(0)
    num_frames = CLASSES_2018 * len(SNRS_2018) * per_cell
    with h5py.File(path, "w") as file:
        x = file.create_dataset("X", (num_frames, LENGTH_2018, 2), np.float32)
        y = file.create_dataset("Y", (num_frames, CLASSES_2018), np.int64)
        z = file.create_dataset("Z", (num_frames, 1), np.int64)
        for cell, start in enumerate(range(0, num_frames, per_cell)):
            rows = slice(start, start + per_cell)
            label, snr = divmod(cell, len(SNRS_2018))
            x[rows] = rng.standard_normal((per_cell, LENGTH_2018, 2), np.float32)
            y[rows] = np.eye(CLASSES_2018, dtype=np.int64)[[label] * per_cell]
            z[rows] = np.full((per_cell, 1), SNRS_2018[snr])


def write_hisarmod(directory: Path, fraction: float) -> None:
    """Write HisarMod's CSV layout. Values come from a preformatted pool, for speed."""
    rng = np.random.default_rng(0)
    pool = np.array([f"{a:.5g}{b:+.5g}i" for a, b in 10 * rng.normal(size=(1 << 18, 2))], object)
    for split_name, per_cell in ("train", round(1000 * fraction)), ("test", round(500 * fraction)):
        (directory / split_name.title()).mkdir(parents=True)
        stem = directory / split_name.title() / split_name
        labels = np.tile(np.repeat(list(CODES), per_cell), 20)
        np.savetxt(f"{stem}_labels.csv", labels, "%d")
        np.savetxt(f"{stem}_snr.csv", np.repeat(range(-20, 20, 2), len(labels) // 20), "%d")
        with Path(f"{stem}_data.csv").open("w", encoding="ascii") as file:
            file.writelines(",".join(rng.choice(pool, 1024)) + "\n" for _ in labels)


def benchmark_hisarmod(directory: Path, fraction: float) -> None:
    path = directory / "HisarMod2019.1"
    write_hisarmod(path, fraction)
    print(f"{sum(file.stat().st_size for file in path.rglob('*.csv')) / 1e6:,.0f} MB of CSV")
    for attempt in "first", "second":
        measure_command(
            f"amcbench data, {attempt} time", directory, "data", "hisarmod", "--data", path
        )


def benchmark_panoradio(directory: Path) -> None:
    """Benchmark a file of Panoradio's layout and full size."""
    num_frames, length, block_size = 172_800, 2048, 1728
    header = {"descr": "<c16", "fortran_order": False, "shape": (num_frames, length)}
    rng, path = np.random.default_rng(0), directory / "dataset_panoradio_hf.npy"
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(num_frames // block_size):
            rng.random((block_size, length, 2)).tofile(file)
    tags = "".join(
        f"{index}, mode{index % 18}, {index // 18 % 8 * 5 - 10}\n" for index in range(num_frames)
    )
    path.with_name(f"{path.stem}_tags.csv").write_text(f"idx, mode, snr\n{tags}")
    measure_data(directory, path)


def benchmark_pickle(directory: Path, per_cell: int) -> None:
    rng = np.random.default_rng(0)
    cells = (
        (name, snr, 0.006 * rng.standard_normal((per_cell, 2, 128), np.float32))
        for name in CLASSES_2016.split()
        for snr in range(-20, 20, 2)
    )
    write_python2_pickle(directory / "noise.pkl", cells)
    measure_data(directory, directory / "noise.pkl")


def benchmark_hdf5(directory: Path, gigabytes: float, model: str) -> None:
    bytes_per_cell_row = CLASSES_2018 * len(SNRS_2018) * LENGTH_2018 * 8
    path = directory / "noise.hdf5"
    per_cell = max(10, math.ceil(gigabytes * 1e9 / bytes_per_cell_row))
    write_2018_layout(path, per_cell)
    measure_data(directory, path)
    measure_epoch("on disk", directory, path, model)
    write_2018_layout(directory / "small.hdf5", min(per_cell, IN_MEMORY_PER_CELL))
    measure_epoch("in memory", directory, directory / "small.hdf5", model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", type=Path, help="parent of the temporary files; not a tmpfs")
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("pickle").add_argument("--per-cell", type=int, default=1000)
    modes.add_parser("hisarmod").add_argument("--share", type=float, default=0.1)
    modes.add_parser("panoradio")
    hdf5 = modes.add_parser("hdf5")
    hdf5.add_argument("--gigabytes", type=float, default=5)
    hdf5.add_argument("--model", default="cumulants")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as temporary_directory:
        if options.mode == "pickle":
            benchmark_pickle(Path(temporary_directory), options.per_cell)
        elif options.mode == "hisarmod":
            benchmark_hisarmod(Path(temporary_directory), options.share)
        elif options.mode == "panoradio":
            benchmark_panoradio(Path(temporary_directory))
        else:
            benchmark_hdf5(Path(temporary_directory), options.gigabytes, options.model)


if __name__ == "__main__":
    main()
