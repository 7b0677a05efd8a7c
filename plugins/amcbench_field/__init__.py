"""`field`, a generated dataset of over-the-air signals, and `scout`, a model trained on it."""

from pathlib import Path

from amcbench import Dataset, Model, hookimpl
from amcbench_field.generate import SEED, generate_field
from amcbench_field.network import Scout

__all__ = ["PRETRAINED", "generate_field"]

PRETRAINED = Path(__file__).with_name("pretrained")


@hookimpl
def amcbench_datasets() -> list[Dataset]:
    description = (
        "Generated signals as a cheap receiver and `predict` deliver them. Not recordings."
    )
    # Caches and records are keyed by `version`: increment it whenever the frames change.
    return [Dataset("field", generate_field, description, version=f"generator 3, seed {SEED}")]


@hookimpl
def amcbench_models() -> list[Model]:
    description = "Small convolutional networks on the envelope, phase differences and spectra"
    developed_on = ("field",)
    return [
        Model(
            "scout",
            Scout,
            description,
            developed_on=developed_on,
            version="1",
            pretrained=PRETRAINED,
        )
    ]
