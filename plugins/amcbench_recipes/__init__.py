"""The shipped recipes and training methods."""

from amcbench import Method, Recipe, hookimpl
from amcbench_recipes.augmentations import add_noise, are_stationary, roll_frames, rotate_phase
from amcbench_recipes.losses import compute_mixup_loss, compute_supcon_loss
from amcbench_recipes.simclr import SimCLR

RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            name="paper",
            description="The papers' Adam, until validation stops improving",
            epochs=10_000,
            batch_size=400,
            learning_rate=1e-3,
            schedule="plateau",
            adam_epsilon=1e-7,
            halve_after=10,
            stop_after=50,
            precision="tf32",
        ),
        Recipe(
            name="short",
            description="A first ranking in minutes",
            epochs=5,
            batch_size=128,
            learning_rate=3e-3,
            schedule="one_cycle",
            weight_decay=0.01,
            clip_norm=1.0,
            standardise=True,
            precision="bfloat16",
        ),
        Recipe(
            name="strong",
            description="Published accuracy in a few epochs, with Muon",
            epochs=4,
            batch_size=128,
            learning_rate=1e-2,
            schedule="linear",
            weight_decay=0.01,
            clip_norm=1.0,
            standardise=True,
            precision="bfloat16",
            optimiser="muon_fan_in",
            curriculum=0.4,
            dropout=False,
        ),
    )
}


@hookimpl
def amcbench_recipes() -> list[Recipe]:
    return list(RECIPES.values())


@hookimpl
def amcbench_methods() -> list[Method]:
    return [
        Method("rotate", rotate_phase, "Rotates half of the frames by a random phase", version="1"),
        Method(
            "roll", roll_frames, "Shifts each frame circularly", suits=are_stationary, version="1"
        ),
        Method("noise", add_noise, "Adds white noise to half of the frames", version="1"),
        Method(
            "mixup",
            compute_mixup_loss,
            "Trains on blends of two frames and their labels",
            version="1",
        ),
        Method("supcon", compute_supcon_loss, "Adds a supervised contrastive loss", version="1"),
        Method("simclr", SimCLR, "Pre-trains without labels", version="1", labels=False),
    ]
