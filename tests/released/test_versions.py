"""Pins the outputs of each versioned component. If one changes, increment its version.

`python tests/released/test_versions.py` adds the versions that are not pinned yet.
"""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

from amcbench import api
from amcbench.models.resolve import resolve_model
from amcbench.plugin.registry import get_registry
from amcbench.records.spec import PROTOCOL
from amcbench.records.store import Store

PINS_PATH = Path(__file__).with_name("versions.json")
FRAMES = torch.tensor(0.006 * np.random.RandomState(0).randn(4, 2, 128), dtype=torch.float32)


def summarize_tensor(values):
    """Reduce a tensor to two scale-invariant projections."""
    flat = values.detach().flatten().double().numpy()
    norm = np.linalg.norm(flat) or 1
    return [flat @ np.cos(np.arange(len(flat)) * step) / norm for step in (1, 2)]


def summarize_model(model):
    """Summarize the model's initial weights, logits, extra loss and dropout probabilities."""
    torch.manual_seed(0)
    pipeline = resolve_model(model.name).build(128, 11)
    network, inputs = pipeline.network, pipeline.preprocessors(FRAMES)
    inputs = inputs / inputs.std()
    logits = network(inputs)
    loss = model.extra_loss(network, inputs)[1].item() if model.extra_loss else 0
    probabilities = [
        getattr(layer, "p", getattr(layer, "dropout", 0)) for layer in network.modules()
    ]
    dropout = sum(probability for probability in probabilities if isinstance(probability, float))
    weights = nn.utils.parameters_to_vector(network.parameters())
    return [
        *summarize_tensor(weights),
        *summarize_tensor(logits),
        loss,
        model.cross_entropy_weight,
        dropout,
    ]


def summarize_preprocessor(preprocessor):
    output = preprocessor.build(**preprocessor.options).eval()(FRAMES.clone())
    return [*summarize_tensor(output), output.norm().item()]


def summarize_training(**run_options):
    """Return the losses of a short run, which cover the split, batching, loop and recipe."""

    def build_network(num_classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, num_classes))

    # These runs are too short to converge, and the pins are those of the first attempt.
    with tempfile.TemporaryDirectory() as out, patch("amcbench.runs.execute.MAX_RESTARTS", 0):
        data = Path(__file__).parent / "1692648/tones.npz"
        fixed_options = {"device": "cpu", "precision": "float32", "timing": False, "figures": False}
        api.run(build_network, data, out=out, **run_options, **fixed_options)
        [record] = Store(Path(out)).read_results().records
    return [
        loss
        for epoch in record.history[::3]
        for loss in (epoch.training_loss, epoch.validation_loss)
        if loss is not None  # Pre-training has no validation loss.
    ]


def summarize_recipe(recipe):
    return summarize_training(recipe=recipe.name, epochs=8)


def summarize_method(method):
    return summarize_training(recipe="short", epochs=1, method=method.name)


def list_shipped_components(component_registry):
    return [
        component
        for component, plugin_name in component_registry.entries
        if plugin_name.startswith("amcbench:")
    ]


CASES = {
    **{
        f"model {model.name} {model.version}": (summarize_model, model)
        for model in list_shipped_components(get_registry().models)
    },
    **{
        f"preprocessor {preprocessor.name} {preprocessor.version}": (
            summarize_preprocessor,
            preprocessor,
        )
        for preprocessor in list_shipped_components(get_registry().preprocessors)
    },
    **{
        f"protocol {PROTOCOL} recipe {recipe.name} {recipe.version or 1}": (
            summarize_recipe,
            recipe,
        )
        for recipe in list_shipped_components(get_registry().recipes)
    },
    **{
        f"method {method.name} {method.version}": (summarize_method, method)
        for method in list_shipped_components(get_registry().methods)
    },
}


@pytest.mark.parametrize("name", CASES)
def test_versioned_component_matches_its_pinned_outputs(name):
    compute, component = CASES[name]
    assert not name.endswith("None")
    assert compute(component) == pytest.approx(json.loads(PINS_PATH.read_text())[name], abs=2e-4)


if __name__ == "__main__":
    pins = json.loads(PINS_PATH.read_text())
    for name, (compute, component) in CASES.items():
        pins[name] = pins.get(name) or [round(float(value), 6) for value in compute(component)]
    lines = (f" {json.dumps(name)}: {json.dumps(pins[name])}" for name in CASES)
    PINS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
