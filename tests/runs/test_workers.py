import os
from pathlib import Path

import numpy as np

from amcbench import api
from amcbench.records.store import Store

MODEL_SOURCE = """
import os
from torch import nn

class RecordsPid(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(32, num_classes)

    def forward(self, frames):
        if self.training:
            os.makedirs(f"trained_in/{os.getpid()}", exist_ok=True)
        return super().forward(frames.flatten(1))
"""


def test_worker_is_reused_and_matches_in_process_training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(MODEL_SOURCE)
    labels = np.arange(200) % 2
    frames = np.random.default_rng(0).normal(labels[:, None, None], size=(200, 2, 16))
    np.savez("data.npz", iq=frames.astype(np.float32), labels=labels)
    options = {"recipe": "short", "epochs": 1, "seeds": 2, "timing": False, "figures": False}

    def train_losses(out, **overrides):
        api.run("nets.py:RecordsPid", "data.npz", out=out, threads=1, **options, **overrides)
        return {
            run.spec.seed: run.validation_loss for run in Store(Path(out)).read_results().records
        }

    worker_losses = train_losses("worker", jobs=1)
    assert len({path.name for path in Path("trained_in").iterdir()} - {str(os.getpid())}) == 1
    assert len(worker_losses) == 2
    assert train_losses("in_process") == worker_losses
