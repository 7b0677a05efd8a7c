"""A run with global state resumes after the time limit, or fails with the cause."""

from pathlib import Path

import pytest

from amcbench import api
from amcbench.training.trainer import Trainer, TrainerOptions

METHODS_SOURCE = """
import itertools, random, numpy as np, torch
NEW, OLD, PYTHON = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
TORCH, COUNTER = torch.Generator().manual_seed(0), itertools.count(1)
def draw(): return NEW.random() + OLD.normal() + PYTHON.random()
def gain(frames): return (1e3 * frames * (draw() + torch.rand(1, generator=TORCH))).sin()
def count(frames): return (1e3 * frames * next(COUNTER)).sin()
"""


def run_method(name, is_interrupted=False, **options):
    """Train for two steps, or with `is_interrupted` reach the time limit after the next one."""
    fit = Trainer.fit

    def fit_past_deadline(trainer):
        trainer.options = TrainerOptions(deadline=0)
        return fit(trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "fit", fit_past_deadline if is_interrupted else fit)
        options |= {"recipe": "short:batch=48", "epochs": 1, "timing": False, "figures": False}
        api.run("nets.py:Small", "tones.npz", method=f"methods.py:{name}", device="cpu", **options)


def test_global_generators_resume_to_the_uninterrupted_result(workspace, records, caplog):
    Path("methods.py").write_text(METHODS_SOURCE)
    run_method("gain", out="expected")
    run_method("gain", is_interrupted=True)
    assert not records()
    run_method("gain", is_interrupted=True)
    run_method("gain")
    assert not any("starts again" in message for message in caplog.messages)
    (actual,), (expected,) = records(), records("expected")
    assert actual["history"][0]["training_loss"] == expected["history"][0]["training_loss"]


def test_state_that_cannot_be_saved_fails_at_the_time_limit(workspace):
    Path("methods.py").write_text(METHODS_SOURCE)
    run_method("count", is_interrupted=True)
    with pytest.raises(api.RunError, match="cannot resume after --time-limit"):
        run_method("count", is_interrupted=True)
