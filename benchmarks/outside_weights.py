"""Scores networks that others trained on the real RadioML2016.10a, on the test split of synth10a.

python -m benchmarks.outside_weights DIRECTORY

The directory holds NAME.safetensors for each network, with the tensor names of our models.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from amcbench.data.arrays import read_rows
from amcbench.data.sources import DataSource
from amcbench.data.split import split_dataset
from amcbench.models.resolve import resolve_model
from amcbench.runs.config import DEFAULT_SPLIT

REPORTED_ACCURACIES = {
    "lstm2": 60.4,
    "gru2": 59.3,
    "pet_cgdnn": 60.4,
    "cgdnet": 56.2,
    "cldnn_west": 56.2,
    "cnn1d_pf": 55.6,
    "mcnet": 56.3,
    "dae_td": 53.2,
    "tldnn": 62.7,
    "awn": None,
    "ulcnn": None,
}
"""Accuracy in percent on real test frames, as those who trained each network report it."""


@torch.no_grad()
def compute_accuracies(
    weights_directory: Path, frames: Tensor, labels: Tensor
) -> Iterator[tuple[str, float]]:
    """Yield each model's accuracy in percent. `labels` index the sorted class names."""
    for name in REPORTED_ACCURACIES:
        pipeline = resolve_model(name).build(128, 11)
        pipeline.network.load_state_dict(load_file(weights_directory / f"{name}.safetensors"))
        predictions = torch.cat([pipeline(batch).argmax(dim=1) for batch in frames.split(110)])
        yield name, 100 * (predictions == labels).double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    weights_directory, data = parser.parse_args().directory, DataSource("synth10a", None).open()
    test_indices = split_dataset(data.index, DEFAULT_SPLIT, None).test
    frames = torch.from_numpy(read_rows(data.iq, data.index.rows[test_indices]))
    print(f"{len(test_indices):,} frames\n\n| model | real, % | synth10a, % |\n|---|--:|--:|")
    for name, accuracy in compute_accuracies(
        weights_directory, frames, torch.from_numpy(data.index.labels[test_indices])
    ):
        print(f"| `{name}` | {REPORTED_ACCURACIES[name] or '–'} | {accuracy:.1f} |", flush=True)


if __name__ == "__main__":
    main()
