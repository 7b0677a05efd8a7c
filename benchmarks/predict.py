"""Speed, delay and memory of `amcbench predict` on one CPU thread, on generated signals.

Usage: python -m benchmarks.predict speed [MILLIONS_OF_SAMPLES [MODEL [OUT]]]
       python -m benchmarks.predict delay [SAMPLE_RATE [SECONDS]]
       python -m benchmarks.predict memory [SAMPLE_RATE [SECONDS]]    (Linux only)
"""

import json
import logging
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from amcbench import api

CHUNK_SAMPLES = 1_000_000
# The samples per symbol, the samples in a burst, and the samples from one burst to the next.
CASES = (
    (2, CHUNK_SAMPLES, CHUNK_SAMPLES),
    (8, CHUNK_SAMPLES, CHUNK_SAMPLES),
    (250, CHUNK_SAMPLES, CHUNK_SAMPLES),
    (8, 90_000, 100_000),
    (8, 10_000, 100_000),
    (2, 18_000, 20_000),
    (8, 2_000, 10_000),
    (8, 2_000, 4_000),
    (2, 500, 2_000),
    (2, 400, 1_250),
)
WRITE_SECONDS, WARM_UP_SECONDS = 0.01, 2


def generate_chunk(samples_per_symbol: int, burst_length: int, period: int) -> bytes:
    """Generate cu8 bytes with CPFSK bursts, offset in frequency and 20 dB above the noise."""
    rng, sample_indices = np.random.RandomState(0), np.arange(CHUNK_SAMPLES)
    bits = rng.choice([-1, 1], CHUNK_SAMPLES // samples_per_symbol).repeat(samples_per_symbol)
    phase = np.pi / 2 * bits.cumsum() / samples_per_symbol + 0.4 * np.pi * sample_indices
    waveform = np.exp(1j * phase) * (sample_indices % period < burst_length)
    noise = 0.07 * rng.standard_normal(2 * CHUNK_SAMPLES)
    return (127.5 + 80 * (waveform.view(float) + noise)).round().astype("u1").tobytes()


def measure_speed(
    millions: str = "16", model: str = "scout", out: str = "no-trained-models"
) -> None:
    logging.getLogger("amcbench").addHandler(logging.NullHandler())
    print(
        "| Samples per symbol | Burst | Bursts per second | Classified one by one | Right family | "
        "Million samples per second |\n|" + "---:|" * 6
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "recording.cu8")
        for index, (samples_per_symbol, burst_length, period) in enumerate(CASES):
            content = generate_chunk(samples_per_symbol, burst_length, period)
            # The first case has an extra pass, which absorbs the imports and the warm-up.
            for num_chunks in [1, int(millions)][index > 0 :]:
                path.write_bytes(content * num_chunks)
                start_time = time.process_time()
                rows = api.predict(path, model, out=out, sample_rate=2.4e6, device="cpu", threads=1)
                seconds = time.process_time() - start_time
            rows = rows[rows.label != "no signal"]
            is_classified = ~rows.reason.isin(["inferred", "too many bursts"])
            bursts = f"{burst_length:,} | {2.4e6 / period:,.0f}"
            print(
                f"| {samples_per_symbol} | {bursts if burst_length < period else 'continuous |'} "
                f"| {is_classified.mean():.0%} | {(rows.family == 'fsk').mean():.0%} "
                f"| {int(millions) / seconds:.1f} |",
                flush=True,
            )


def start_predict(sample_rate: str) -> subprocess.Popen[bytes]:
    options = f"--sample-rate {sample_rate} --format jsonl --models scout --device cpu --threads 1"
    command = [sys.executable, "-m", "amcbench", "predict", "-", *options.split()]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def measure_delay(sample_rate: str = "2.4e6", seconds: str = "10") -> None:
    """Write bursts in real time, and print the time from each one's last sample to its line."""
    rate, content = float(sample_rate), generate_chunk(8, 10_000, 100_000)
    content *= int(float(seconds) * rate / CHUNK_SAMPLES) + 1
    write_size, write_times = 2 * int(WRITE_SECONDS * rate), []
    with start_predict(sample_rate) as process:
        stdin, stdout = process.stdin, process.stdout
        assert stdin and stdout

        def write_samples() -> None:
            start_time = time.monotonic()
            for index, start in enumerate(range(0, len(content), write_size)):
                # Like a receiver, do not catch up after blocking while the model loads.
                start_time = max(start_time, time.monotonic() - (index + 5) * WRITE_SECONDS)
                time.sleep(max(start_time + index * WRITE_SECONDS - time.monotonic(), 0))
                write_times.append(time.monotonic())
                stdin.write(content[start : start + write_size])
                stdin.flush()
            stdin.close()

        threading.Thread(target=write_samples).start()
        delays = [
            time.monotonic()
            - write_times[2 * (row["sample_start"] + row["sample_count"] - 1) // write_size]
            for row in map(json.loads, stdout)
            if row["label"] != "no signal" and row["start_s"] > WARM_UP_SECONDS
        ]
    print(f"{len(delays)} bursts: median {np.median(delays):.2f} s, maximum {max(delays):.2f} s")


def measure_memory(sample_rate: str = "250e3", seconds: str = "3600") -> None:
    """Write bursts at full speed, and print the process's memory after each tenth of them."""
    content = generate_chunk(8, 10_000, 100_000)
    num_chunks = max(int(float(seconds) * float(sample_rate) / CHUNK_SAMPLES / 10), 1)
    with start_predict(sample_rate) as process:
        stdin, stdout = process.stdin, process.stdout
        assert stdin and stdout
        reader = threading.Thread(target=lambda: sum(1 for _ in stdout))
        reader.start()
        for step in range(1, 11):
            stdin.writelines([content] * num_chunks)
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak, current = (
                int(kib) >> 10 for kib in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)
            )
            print(f"{step * num_chunks} million samples: {current} MiB, peak {peak}", flush=True)
        stdin.close()
        reader.join()


if __name__ == "__main__":
    measurements: dict[str, Callable[..., None]] = {
        "speed": measure_speed,
        "delay": measure_delay,
        "memory": measure_memory,
    }
    measurements[sys.argv[1] if sys.argv[1:] else "speed"](*sys.argv[2:])
