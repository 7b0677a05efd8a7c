"""Reports which registered models export to ONNX, using untrained weights.

Usage: python -m benchmarks.export [MODELS]
"""

import sys

import torch

from amcbench.data.statistics import Scaling
from amcbench.inference.export import ExportWrapper
from amcbench.inference.onnx import ConversionError, to_onnx
from amcbench.models.pipeline import make_probe_frames
from amcbench.models.resolve import resolve_models
from amcbench.models.weights import ModelMetadata

METADATA = ModelMetadata(tuple("ABCDEFGHIJK"), 128, Scaling("mean_magnitude", *[1 / 128] * 3), 1.0)


def main(models: str = "all") -> None:
    for candidate in resolve_models(models):
        torch.manual_seed(0)
        deployed = ExportWrapper(
            candidate.build(METADATA.frame_length, len(METADATA.classes)), METADATA
        )
        try:
            onnx_bytes, difference = to_onnx(
                deployed, make_probe_frames(16, METADATA.frame_length), {}
            )
            status = f"{len(onnx_bytes) / 1000:,.0f} kB, agrees to {difference:.1g}"
        except ConversionError as error:
            status = f"refused: it {error}"
        print(f"{candidate.label}: {status}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
