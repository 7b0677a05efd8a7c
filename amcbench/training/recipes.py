"""Resolves `--recipe` and `--tune`, and computes a recipe's schedule and stopping point."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from amcbench.plugin.recipe import (
    DEFAULT_DECAY,
    Recipe,
    abbreviate_recipe_field,
    is_recipe_field,
    override_recipe,
    resolve_recipe_field,
)
from amcbench.plugin.registry import get_registry
from amcbench.records.record import Epoch
from amcbench.training.optimizers import get_optimizer_class
from amcbench.utils.array_types import IntArray
from amcbench.utils.errors import InputError
from amcbench.utils.options import format_option, parse_literal, split_comma_list, split_options

Tune = str | Sequence[str] | Mapping[str, Any]
_MIN_IMPROVEMENT = 1e-4
_MIN_LEARNING_RATE = 1e-7
MAX_TRIALS = 200


@dataclass(frozen=True)
class SearchSpace:
    """The trials of every model: one, unless there is a search."""

    recipes: list[Recipe]
    method_values: list[dict[str, str]]
    """Each combination of the tuned values that are not recipe fields."""
    search: dict[str, tuple[str, ...]] | None
    changes: tuple[str, ...]
    """As `Record.recipe_changes`."""


def resolve_recipe(request: str | Recipe, epochs: int | None = None) -> Recipe:
    """Return the recipe with its preferred precision, which the device may not support."""
    return resolve_search_space(request, epochs, ()).recipes[0]


def resolve_search_space(request: str | Recipe, epochs: int | None, tune: Tune) -> SearchSpace:
    if isinstance(request, Recipe):
        base_recipe, overrides = request, dict[str, str]()
    else:
        name, overrides = split_options(request)
        if "=" in name:
            raise InputError(
                f"'{name}' names no recipe. Write its values as short:lr=1e-3:batch=64."
            )
        base_recipe = get_registry().recipes.get(name)
    overrides |= {} if epochs is None else {"epochs": str(epochs)}
    axes = _parse_search_axes(tune)
    for field in axes.keys() & set(map(resolve_recipe_field, overrides)):
        raise InputError(
            f"{abbreviate_recipe_field(field)} is both set and tuned. Leave one of them out."
        )
    method_axes = {
        name: sorted({format_option(parse_literal(text)) for text in axes.pop(name)})
        for name in list(axes)
        if not is_recipe_field(name)
    }
    recipes = list(
        dict.fromkeys(
            override_recipe(base_recipe, overrides | point) for point in _list_grid_points(axes)
        )
    )
    for recipe in recipes:
        get_optimizer_class(recipe)
    search = {
        field: tuple(sorted({recipe.format_value(field) for recipe in recipes})) for field in axes
    } | {name: tuple(values) for name, values in method_axes.items()}
    default_recipe = override_recipe(base_recipe, {})
    changes = tuple(
        field
        for field in sorted(set(map(resolve_recipe_field, overrides)) - {"epochs"})
        if recipes[0].format_value(field) != default_recipe.format_value(field)
    )
    method_values = _list_grid_points(method_axes)
    return SearchSpace(recipes, method_values, dict(sorted(search.items())) or None, changes)


def _list_grid_points(axes: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _parse_search_axes(tune: Tune) -> dict[str, list[str]]:
    if isinstance(tune, Mapping):
        pairs = list(tune.items())
    else:
        texts = [tune] if isinstance(tune, str) else tune
        pairs = [axis.partition("=")[::2] for text in texts for axis in text.split(":")]
    axes: dict[str, list[str]] = {}
    for name, values in pairs:
        value_texts = (
            [] if isinstance(values, int | float) else list(map(str, split_comma_list(values)))
        )
        field = resolve_recipe_field(name) if is_recipe_field(name) else name
        if field == "epochs":
            raise InputError("The epochs cannot be tuned, as every model gets the same budget.")
        if len(value_texts) < 2 or field in axes:
            raise InputError(f"Name {name} once, with its values: --tune lr=1e-3,3e-3,1e-2.")
        axes[field] = value_texts
    if (num_trials := math.prod(map(len, axes.values()))) > MAX_TRIALS:
        raise InputError(
            f"--tune makes {num_trials:,} trials per model. The limit is {MAX_TRIALS}."
        )
    return axes


def get_best_epoch(history: Sequence[Epoch]) -> int:
    """Return the epoch, counted from 1, of the lowest finite validation loss, or else 0."""
    losses = [
        (epoch.selection_loss, number)
        for number, epoch in enumerate(history, 1)
        if epoch.selection_loss is not None
    ]
    return min(losses)[1] if losses else 0


def is_above_chance(confusion: IntArray) -> bool:
    """Check that the mean recall is two standard errors above that of guessing."""
    is_present = confusion.any(axis=1)  # A rare class may have no validation frames.
    class_sizes, num_correct = confusion.sum(axis=1)[is_present], confusion.diagonal()[is_present]
    chance = 1 / len(class_sizes)
    standard_error = chance * math.sqrt(chance * (1 - chance) * np.sum(1 / class_sizes))
    # With very few frames, two standard errors would be unattainable.
    margin = min(2 * standard_error, (1 - chance) / 2)
    return float(np.mean(num_correct / class_sizes)) > chance + margin


def has_collapsed(history: Sequence[Epoch], class_sizes: IntArray) -> bool:
    """Check whether a model learned, but ended no better than always predicting one class.

    `class_sizes` counts the validation frames of each class.
    """
    chance = class_sizes.max() / class_sizes.sum()
    margin = 2 * math.sqrt(chance * (1 - chance) / class_sizes.sum())
    accuracies = [epoch.validation_accuracy or 0 for epoch in history]
    is_at_chance = max(accuracies[-1], history[-1].training_accuracy or 0) <= chance + margin
    return bool(is_at_chance and max(accuracies) > max(accuracies[-1], chance) + 2 * margin)


def has_diverged(history: Sequence[Epoch]) -> bool:
    return any(None in (epoch.training_loss, epoch.selection_loss) for epoch in history)


def get_last_epoch(recipe: Recipe, history: Sequence[Epoch]) -> int:
    """Return the epoch at which training ends if the validation loss improves no further."""
    if has_diverged(history):
        return len(history)
    if recipe.stop_after is None:
        return recipe.epochs
    return min(recipe.epochs, max(get_best_epoch(history), 1) + recipe.stop_after)


def get_learning_rates(recipe: Recipe, history: Sequence[Epoch], num_steps: int) -> list[float]:
    """Return the learning rate for each step of the epoch that follows `history`."""
    first_step, total_steps = len(history) * num_steps, recipe.epochs * num_steps
    peak, warmup = recipe.learning_rate, float(recipe.format_value("warmup"))
    if recipe.schedule == "one_cycle":
        return [
            _get_one_cycle_rate(peak, warmup, (first_step + step) / total_steps)
            for step in range(num_steps)
        ]
    if recipe.schedule == "plateau":
        peak = _get_plateau_rate(recipe, history)
    elif recipe.schedule == "step":
        peak *= (recipe.decay or DEFAULT_DECAY) ** (len(history) // (recipe.halve_after or 1))

    def get_factor(progress: float) -> float:
        if progress < warmup:
            return progress / warmup
        remaining = (1 - progress) / (1 - warmup)
        return {"linear": remaining, "cosine": math.sin(math.pi / 2 * remaining) ** 2}.get(
            recipe.schedule, 1
        )

    return [peak * get_factor((first_step + step + 0.5) / total_steps) for step in range(num_steps)]


def count_leading_steps(
    fraction: float, recipe: Recipe, history: Sequence[Epoch], num_steps: int
) -> int:
    """Count the next epoch's steps that lie in the first `fraction` of the budget."""
    return min(
        max(round(fraction * recipe.epochs * num_steps) - len(history) * num_steps, 0), num_steps
    )


def _get_one_cycle_rate(peak: float, warmup: float, progress: float) -> float:
    if progress < warmup:
        low, distance = peak / 25, 1 - progress / warmup
    else:
        low, distance = peak / 25e4, (progress - warmup) / (1 - warmup)
    return low + (peak - low) * (1 + math.cos(math.pi * distance)) / 2


def _get_plateau_rate(recipe: Recipe, history: Sequence[Epoch]) -> float:
    learning_rate, best_loss, num_bad_epochs = recipe.learning_rate, math.inf, 0
    for epoch in history:
        num_bad_epochs += 1
        if epoch.selection_loss is not None and epoch.selection_loss < best_loss - _MIN_IMPROVEMENT:
            best_loss, num_bad_epochs = epoch.selection_loss, 0
        elif num_bad_epochs == recipe.halve_after:
            learning_rate, num_bad_epochs = (
                max(learning_rate * (recipe.decay or DEFAULT_DECAY), _MIN_LEARNING_RATE),
                0,
            )
    return learning_rate
