"""Prints each scenario's CPU time on one thread, for a briefly trained model.

Usage: python -m benchmarks.scenarios [MODEL] [SCENARIOS]

The default model is one small convolution, so that the times are mostly the scenarios' own.
The sizes are 440 frames, a sweep's default of 4,400, and RadioML2016.10b's 120,000 test frames, all
from synth10a. The attacks' times for 120,000 frames are extrapolated from 4,400, and marked with ~.
"""

import sys
import time
from tempfile import TemporaryDirectory

from torch import nn

from amcbench import api
from amcbench.models.user.arguments import ModelLike

SCENARIOS = "awgn,fgsm,pgd,open_set,open_set:score=mahalanobis,fading,onnx,int8,interferer"
KNOWN_CLASSES = "8PSK,AM-DSB,AM-SSB,BPSK,CPFSK,PAM4,QAM16,QAM64,QPSK"
FRAME_COUNTS = 440, 4400, 120_000


def build_small_model(num_classes: int) -> nn.Module:
    layers = nn.BatchNorm1d(2), nn.Conv1d(2, 16, 8, stride=8), nn.ReLU(), nn.AdaptiveAvgPool1d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, num_classes))


def measure_cpu_seconds(
    model: ModelLike, scenario: str, num_frames: int, output_directory: str
) -> float:
    start_time = time.process_time()
    rows = api.evaluate(
        model, scenario=scenario, frames=num_frames, out=output_directory, device="cpu", threads=1
    )
    assert rows["frames"][0] == num_frames
    return time.process_time() - start_time


def main(model: ModelLike = build_small_model, scenarios: str = SCENARIOS) -> None:
    with TemporaryDirectory() as output_directory:
        api.run(
            model,
            "synth10a",
            recipe="strong",
            epochs=2,
            split="2:1:7",  # leaves 126,000 test frames of the known classes
            train_fraction=0.5,
            classes=KNOWN_CLASSES,
            timing=False,
            figures=False,
            threads=1,
            out=output_directory,
        )
        for scenario in scenarios.split(","):
            is_attack = scenario.startswith(("fgsm", "pgd"))
            measured_counts = FRAME_COUNTS[:2] if is_attack else FRAME_COUNTS
            times = [
                measure_cpu_seconds(model, scenario, count, output_directory)
                for count in measured_counts
            ]
            cells = [f"{seconds:.1f} s" for seconds in times]
            if is_attack:
                cells.append(f"~{times[1] * FRAME_COUNTS[2] / FRAME_COUNTS[1]:.0f} s")
            print(f"{scenario}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
