"""Makes the only run under OUT the bundled model, and fits its detector of unknown modulations.

Usage: python -m benchmarks.bundle OUT
"""

import shutil
import sys
from pathlib import Path

import torch

from amcbench import api
from amcbench.data.arrays import read_rows
from amcbench.inference.rebuild import open_training_data, restore_data_and_split
from amcbench.models.weights import read_sections, write_sections
from amcbench.utils.array_types import IntArray
from amcbench_field import PRETRAINED
from amcbench_recordings.open_set import NoveltyDetector, save_detector

_TRAINING_STRIDE = 4
_BATCH_SIZE = 128


@torch.no_grad()
def fit_detector() -> None:
    model = api.load("scout", out=PRETRAINED)
    data, split = restore_data_and_split(
        open_training_data(model.record, None, None), model.record.spec
    )

    def embed_frames(indices: IntArray) -> torch.Tensor:
        frames = torch.from_numpy(read_rows(data.iq, data.index.rows[indices]))
        return torch.cat([model.embed(batch) for batch in frames.split(_BATCH_SIZE)])

    training_indices = split.training[::_TRAINING_STRIDE]
    detector = NoveltyDetector.from_embeddings(
        embed_frames(training_indices),
        torch.tensor(data.index.labels[training_indices]),
        embed_frames(split.validation),
    )
    save_detector(detector, model)


def main(out: Path) -> None:
    (record,), (weights,) = out.glob("results/*.json"), out.glob("checkpoints/*.safetensors")
    sections, metadata = read_sections(weights)
    # The fingerprints of the training frames are larger than the model. Without them, rows that
    # start from these weights are marked as having seen unknown data.
    for name in sections["data"].keys() & {"seen", "prefixes"}:
        sections["data"][name] = sections["data"][name][:0]
    sections.pop("standardized", None)
    shutil.rmtree(PRETRAINED, ignore_errors=True)
    (PRETRAINED / "results").mkdir(parents=True)
    shutil.copyfile(record, PRETRAINED / "results" / record.name)
    write_sections(
        PRETRAINED / "checkpoints" / weights.name, sections, metadata | {"outside": "True"}
    )
    fit_detector()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
