"""sprint, amcbench's own model."""

from amcbench import Model, hookimpl
from amcbench_sprint.network import Sprint


@hookimpl
def amcbench_models() -> list[Model]:
    description = "Complex filters, phase-invariant products and a small residual network"
    synthetic_datasets = ("synth10a", "clean10a")
    return [
        Model(
            "sprint",
            Sprint,
            description,
            ("unit_rms",),
            developed_on=synthetic_datasets,
            version="1",
        )
    ]
