import json
import subprocess
import sys
from pathlib import Path

import pytest

from toys import NETS_SOURCE, make_tones, strip_timestamps

MORE_NETS = """

class Recurrent(Small):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.3)

    def forward(self, frames):
        return self.head(self.lstm(self.layers(frames).mT)[0].mean(1)) * 100


class Uncapturable(Small):
    def forward(self, frames):
        return super().forward(frames + 0 * frames.sum().item())


class BreaksContext(Small):
    def forward(self, frames):
        if self.training:
            frames[torch.tensor([10**6], device=frames.device)].sum().item()
        return super().forward(frames)


class ExhaustsMemoryOnce(Small):
    def forward(self, frames):
        if self.training and frames.is_cuda and not os.path.exists("exhausted"):
            open("exhausted", "w").close()
            torch.empty(1 << 42, device=frames.device)
        return super().forward(frames)
"""


def run_models(names, out, *options):
    models = ",".join(f"nets.py:{name}" for name in names)
    arguments = f"run --models {models} --dataset tones.npz --recipe short:batch=16 --out {out}"
    command = [sys.executable, "-m", "amcbench", *arguments.split(), "--no-timing", "--no-figures"]
    process = subprocess.run([*command, *options], capture_output=True, text=True)
    records = (json.loads(path.read_text()) for path in Path(out, "results").glob("*.json"))
    return process.stderr, {record["key"]: strip_timestamps(record) for record in records}


@pytest.mark.parametrize(
    ("healthy", "failing", "is_retried"),
    [
        (["Small", "Uncapturable", "Recurrent"], ["Raises"], False),
        (["Small", "ExhaustsMemoryOnce"], [], True),
        (["Small", "Recurrent"], ["BreaksContext"], True),
    ],
)
def test_runs_on_streams_equal_runs_alone(tmp_path, monkeypatch, healthy, failing, is_retried):
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(NETS_SOURCE + MORE_NETS)
    make_tones(400).save("tones.npz")
    log, actual = run_models([healthy[0], *failing, *healthy[1:]], "streams", "--seeds=2")
    assert len(actual) == 2 * len(healthy), log
    assert log.count(" failed: ") == 2 * len(failing), log
    assert ("resume alone" in log) == is_retried, log
    assert actual == run_models(healthy, "alone", "--seeds=2", "--jobs=1")[1]
