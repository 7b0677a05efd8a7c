import numpy as np
import pytest
import torch
from torch import nn

from amcbench import InputError, Recipe, api
from amcbench.leaderboard.tables import build_tables
from amcbench.plugin.registry import get_registry
from amcbench.records.store import Store
from amcbench.training.optimizers import Optimizers
from amcbench.training.recipes import get_learning_rates, resolve_recipe
from toys import QUICK_ARGUMENTS

RUN = f"run --models nets.py:Small {QUICK_ARGUMENTS} --no-timing --epochs 2"
schedulers = torch.optim.lr_scheduler


def read_tables(workspace):
    return build_tables(Store(workspace / "leaderboard").read_results())


def test_recipe_change_creates_a_table_only_if_the_value_differs(amcbench, workspace):
    amcbench(RUN)
    assert (
        "Skipping 1" in amcbench(f"{RUN} --recipe short:lr=0.003:optimizer=AdamW:warmup=.3").stderr
    )
    amcbench(f"{RUN} --recipe short:lr=1e-2:batch=64")
    default_table, changed_table = sorted(read_tables(workspace), key=lambda t: len(t.title))
    assert "short:batch=64:lr=0.01 recipe" in changed_table.title
    for recipe, table in ("short", default_table), ("short:lr=1e-2", changed_table):
        assert api.load("nets.py:Small", recipe=recipe).record.key == table.rows[0].runs[0].key


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("short:lrr=1", "Did you mean 'lr'"),
        ("short:lr=fast", "lr cannot be 'fast'"),
        ("short:lr=nan", "lr cannot be"),
        ("short:lr=inf", "finite"),
        ("short:warmup=5", "warmup cannot be 5.*< 1"),
        ("short:schedule=cos", "One of plateau"),
        ("short:schedule=step", "halve_after=N"),
        ("short:momentum=0.5", "no effect with adamw"),
        ("short:optimiser=sdg", "Did you mean 'sgd'"),
        ("short:optimiser=os.system", "no optimiser"),
        ("short,lr=1", "short:lr=1e-3"),
    ],
)
def test_recipe_error_names_the_invalid_value(text, message):
    with pytest.raises(InputError, match=message):
        resolve_recipe(text)


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize(
    ("values", "reference"),
    [
        ("cosine", lambda o: schedulers.CosineAnnealingLR(o, 6000)),
        ("step:halve_after=2:decay=0.1", lambda o: schedulers.StepLR(o, 2000, 0.1)),
        ("constant:warmup=0.1", lambda o: schedulers.LinearLR(o, 1e-9, 1, 600)),
        ("one_cycle:warmup=0.1", lambda o: schedulers.OneCycleLR(o, 1, 6000, pct_start=0.1)),
    ],
)
def test_schedules_match_torch(values, reference):
    recipe, expected = resolve_recipe(f"short:lr=1:schedule={values}", 6), []
    scheduler = reference(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1))
    for _ in range(6000):
        expected += scheduler.get_last_lr()
        scheduler.step()
    actual = [get_learning_rates(recipe, [None] * num_epochs, 1000) for num_epochs in range(6)]
    assert np.allclose(np.ravel(actual), expected, atol=3e-3)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01)),
        ("adam", lambda p: torch.optim.Adam(p, 0.1, weight_decay=0.01)),
        ("torch.optim.NAdam", lambda p: torch.optim.NAdam(p, 0.1, weight_decay=0.01)),
    ],
)
def test_optimizers_match_torch_across_a_checkpoint(name, reference):
    recipe = resolve_recipe(f"short:optimiser={name}:clip_norm=none")
    parameter, reference_parameter = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(5))
    optimizer, reference_optimizer = (
        Optimizers([parameter], recipe),
        reference([reference_parameter]),
    )
    for step in range(3):
        parameter.grad, reference_parameter.grad = (
            torch.arange(5.0) - step,
            torch.arange(5.0) - step,
        )
        optimizer.step(0.1)
        reference_optimizer.step()
        saved, optimizer = optimizer.state_dict(), Optimizers([parameter], recipe)
        optimizer.load_state_dict(saved)
    assert torch.allclose(parameter, reference_parameter)


def test_label_smoothing_of_a_plugin_recipe_applies_only_to_training(
    workspace, records, monkeypatch
):
    class ConstantLogits(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.unused = nn.Parameter(torch.zeros(()))

        def forward(self, frames):
            return frames.new_tensor([[3.0, 0, 0]]).expand(len(frames), 3) + 0 * self.unused

    recipe = Recipe(name="mine", epochs=1, batch_size=480, learning_rate=1, label_smoothing=0.3)
    monkeypatch.setattr(get_registry().recipes, "entries", [(recipe, "test")])
    api.run(
        ConstantLogits,
        "tones.npz",
        recipe="mine",
        classes="low,mid,top",
        timing=False,
        figures=False,
    )
    [epoch] = records()[0]["history"]
    assert epoch["validation_loss"] == pytest.approx(np.log(np.exp(3) + 2) - 1)
    assert records()[0]["spec"]["recipe"]["label_smoothing"] == 0.3


def test_tune_ranks_only_the_best_trial_on_validation(amcbench, workspace, records):
    line = f"{RUN} --models nets.py:Small,cumulants --seeds 2 --tune"
    estimates = api.run(
        "cumulants", "tones.npz", epochs=1, seeds=2, tune={"lr": [1, 2]}, dry_run=True
    )
    assert ["best trial" in name for name in estimates.run] == [False, False, True]
    amcbench(f"{line} lr=1e-6,3e-2")
    assert len(records()) == 6
    stderr = amcbench(f"{line} lr=1e-6,3e-2,1e-5").stderr
    assert "Skipping 4 of 6" in stderr
    for table in read_tables(workspace):
        assert "lr tuned" in table.title
        for row in table.rows:
            assert len(row.trials) == len(table.search["learning_rate"])
            best_accuracy = max(run.validation.accuracy for run in row.trials)
            assert row.runs[0].validation.accuracy == best_accuracy
            assert [(r.spec.seed, r.spec.recipe.learning_rate) for r in row.runs] == [
                (0, 0.03),
                (1, 0.03),
            ]
    assert api.load("cumulants", table=table.name, seed=0).record.spec.search == table.search

    next(workspace.glob(f"leaderboard/results/*{row.trials[-1].key}.json")).unlink()
    (incomplete,) = (t for t in read_tables(workspace) if t.name == table.name)
    assert (incomplete.incomplete_searches, len(incomplete.rows)) == ((row.label,), 1)
