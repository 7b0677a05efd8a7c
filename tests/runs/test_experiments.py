from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from amcbench import InputError, api, commands
from amcbench.cli import main
from amcbench.training.trainer import TrainerOptions
from toys import NETS_SOURCE, QUICK_ARGUMENTS, strip_timestamps

FAST_OPTIONS = {"recipe": "short", "timing": False, "figures": False}
CONFIG_TOML = """
dataset = "tones.npz"
recipe = "short"
epochs = 2
timing = false
figures = false

[[run]]
models = ["nets.py:Small", "cumulants"]
seeds = [0, 7]

[[run]]
init = "nets.py:Small"
train-fraction = 0.5
"""
STATEFUL_MODELS = """
import random
import numpy as np
STEPS = [0]

class Ramp(Small):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.steps, self.mixing, self.order = 0, torch.randn(2, 2), random.sample(range(32), 32)
        self.aux = nn.LazyLinear(num_classes)

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        assert set(state) == {"steps"}

    def forward(self, frames):
        self.steps += self.training
        mixed = self.mixing.to(frames.device) @ frames[..., self.order]
        logits = super().forward(mixed) * (1 + self.steps / 10)
        return logits + self.aux(frames[:, 0]) * np.random.rand() if self.training else logits

class Global(Small):
    def forward(self, frames):
        STEPS[0] += self.training
        return super().forward(frames) * (1 + STEPS[0] * self.training)
"""


@pytest.fixture
def expire_after(monkeypatch):
    """Return a function that makes the time limit expire after `num_checks` checks."""

    def set_time_limit(num_checks):
        clock = iter(range(10**6))
        monkeypatch.setattr(
            TrainerOptions, "is_past_deadline", property(lambda _: next(clock) >= num_checks)
        )

    return set_time_limit


def test_config_file_runs_from_any_directory(amcbench, workspace, records, monkeypatch):
    Path("paper.toml").write_text(CONFIG_TOML, encoding="utf-8-sig")
    (workspace / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    stdout = amcbench("run --config ../paper.toml --dry-run").stdout
    assert "0 finished, 0 half done, 5 missing. About" in stdout
    assert not (workspace / "leaderboard").exists()
    amcbench("run --config ../paper.toml")
    assert sorted(run["spec"]["seed"] for run in records()) == [0, 0, 0, 7, 7]
    assert set(api.run(config="../paper.toml", dry_run=True).state) == {"finished"}
    amcbench("run --config ../paper.toml --seeds 1 --epochs 1 --out here")
    assert [len(run["history"]) for run in records("elsewhere/here")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seds = 3", r"\[\[run\]\] 2 .*Did you mean 'seeds'"),
        ("out = 'x'", "top of"),
        ("per_cell = 'many'", "per_cell cannot be 'many'. Expected `int"),
        ("models = 'cumulant'", "Did you mean 'cumulants'"),
        ("models = ", "not TOML"),
        ("[[run]]\ninit = 'nets.py:Smal'", "no row"),
    ],
)
def test_config_file_error_is_raised_before_training(workspace, records, line, message):
    Path("paper.toml").write_text(CONFIG_TOML + line)
    with pytest.raises(InputError, match=message):
        api.run(config="paper.toml")
    assert not records()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": np.int64(0)}, "jobs cannot be 0.*>= 1"),
        ({"time_limit": float("nan")}, "time_limit cannot be nan"),
        ({"out": 3}, "out cannot be 3"),
        ({"dataset": [1]}, "dataset must be a name.*not list"),
        ({"seeds": 1.5}, "--seeds takes"),
        ({"slurm": api.Cluster(), "time_limit": 1}, "Leave out --time-limit"),
    ],
)
def test_run_config_rejects_invalid_values(workspace, options, message):
    with pytest.raises(InputError, match=message):
        api.run("cumulants", **options)


def test_validate_arguments_accepts_evaluated_and_missing_annotations():
    @commands.validate_arguments
    def repeat(text, count: int | None = None, **extras: int):
        return text * count

    assert repeat("a", np.int64(2), extra=1) == "aa"
    with pytest.raises(InputError, match="count must be int or None, not str"):
        repeat("a", "2")
    with pytest.raises(InputError, match="count must be 1 or more, not 0"):
        repeat("a", 0)


def test_time_limit_within_an_epoch_resumes_to_the_uninterrupted_result(
    amcbench, records, expire_after
):
    Path("nets.py").write_text(NETS_SOURCE + STATEFUL_MODELS)
    line = (
        f"run --models nets.py:Ramp,cumulants {QUICK_ARGUMENTS} "
        "--epochs 3 --method mixup --no-timing"
    )
    amcbench(f"{line} --out uninterrupted")
    for num_checks in 2, 5:
        expire_after(num_checks)
        assert "resumes from here" in amcbench(f"{line} --time-limit 1").stderr
    assert "0 finished, 1 half done, 1 missing" in amcbench(f"{line} --dry-run").stdout
    expire_after(10**6)
    assert "starts again" not in amcbench(line).stderr
    ignored = {"model": None}
    assert [strip_timestamps(record) | ignored for record in records()] == [
        strip_timestamps(record) | ignored for record in records("uninterrupted")
    ]
    row = api.evaluate("nets.py:Ramp+mixup", "tones.npz").iloc[0]
    assert row.accuracy == records()[0]["test"]["accuracy"]


def test_unsaveable_state_restarts_the_run_with_a_warning(amcbench, expire_after):
    Path("nets.py").write_text(NETS_SOURCE + STATEFUL_MODELS)
    line = f"run --models nets.py:Global {QUICK_ARGUMENTS} --epochs 3 --no-timing"
    expire_after(7)
    amcbench(line)
    expire_after(10**6)
    stderr = amcbench(line).stderr
    assert ("global counter" in stderr, "epoch 1/" in stderr) == (True, True)


def test_corrupt_weights_are_reported_as_corrupt(workspace):
    api.run("nets.py:Small", "tones.npz", **FAST_OPTIONS)
    (path,) = Path("leaderboard/checkpoints").glob("*.safetensors")
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 0x40
    path.write_bytes(content)
    with pytest.raises(InputError, match="is damaged"):
        api.load("nets.py:Small")


def test_tensorboard_receives_validation_loss(workspace, records):
    api.run("cumulants", "tones.npz", tensorboard=True, fast_step=False, **FAST_OPTIONS)
    (log_directory,) = Path("leaderboard/checkpoints/tensorboard").iterdir()
    points = EventAccumulator(str(log_directory)).Reload().Scalars("loss/validation")
    expected = [epoch["validation_loss"] for epoch in records()[0]["history"]]
    assert [point.value for point in points] == pytest.approx(expected)


def test_remove_confirms_and_deletes_one_row_with_its_older_runs(amcbench, workspace, records):
    api.run("cumulants", "tones.npz", epochs=1, **FAST_OPTIONS)
    other_files = {
        *workspace.glob("leaderboard/results/**/*.json"),
        *workspace.glob("**/*.safetensors"),
    }
    for dropout in "0.2", "0.1":
        Path("nets.py").write_text(NETS_SOURCE.replace("Dropout(0.2)", f"Dropout({dropout})"))
        api.run("nets.py:Small", "tones.npz", epochs=1, **FAST_OPTIONS)
    declined = CliRunner().invoke(main, ["remove", "nets.py:Small"], input="n\n")
    assert (declined.stdout.count("/Small-"), len(records())) == (4, 3)
    api.run("nets.py:Small", "tones.npz", epochs=1, length=16, **FAST_OPTIONS)
    assert "Several tables" in amcbench("remove nets.py:Small --yes", 2).stderr
    amcbench("remove nets.py:Small --length 16 --yes")
    amcbench("remove nets.py:Small --yes")
    assert {
        *workspace.glob("leaderboard/results/**/*.json"),
        *workspace.glob("**/*.safetensors"),
    } == other_files
    assert "Small" not in Path("leaderboard/README.md").read_text()
