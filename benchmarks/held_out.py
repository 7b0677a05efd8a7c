"""Scores `amcbench predict` on generated modulations that `field` does not contain.

Usage: python -m benchmarks.held_out [RECORDINGS_PER_KIND [SEED]]

Each recording holds one burst at an SNR from 10 to 30 dB. A kind that is a variant of a family,
as cross QAM is of QAM, may get that family; any other answer but `unsure` is wrong.
"""

import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.random import RandomState

from amcbench import api, log
from amcbench_field.band import ComplexArray, make_phasor
from amcbench_field.sampling import draw_complex_normal
from benchmarks.air import get_dominant_family
from benchmarks.held_out_kinds import KINDS

_PAUSE = 6000


def generate_recording(rng: RandomState, kind: str) -> ComplexArray:
    burst = KINDS[kind][0](rng)
    samples = np.pad(burst / np.sqrt(np.mean(np.abs(burst) ** 2)), _PAUSE)
    samples = samples * make_phasor(rng.uniform(-0.3, 0.3) * np.arange(len(samples)))
    noise = draw_complex_normal(rng, len(samples)) * 10 ** (-rng.uniform(10, 30) / 20)
    return (samples + noise).astype("<c8")


def main(recordings_per_kind: int = 10, seed: int = 0) -> None:
    log.setLevel(logging.ERROR)
    rng, totals = RandomState(seed), Counter[str]()
    outcomes = "Unsure", "Related family", "Wrong"
    print(f"| Kind | {' | '.join(outcomes)} |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "burst.cf32")
        for kind, (_, related_families) in KINDS.items():
            counts = Counter[str]()
            for _ in range(recordings_per_kind):
                generate_recording(rng, kind).tofile(path)
                family = get_dominant_family(api.predict(path, out=directory, threads=1))
                is_unanswered = family in ("unsure", "noise")
                counts[
                    outcomes[0 if is_unanswered else 1 if family in related_families else 2]
                ] += 1
            print(f"| {kind} |", *(f"{counts[outcome]} |" for outcome in outcomes))
            totals += counts
    print("| All |", *(f"{totals[outcome]} |" for outcome in outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
