"""The training hyperparameters, and the parsing of their `name=value` overrides."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from amcbench.utils.errors import InputError, suggest_name
from amcbench.utils.logging import format_count
from amcbench.utils.options import parse_literal

Precision = Literal["float32", "tf32", "bfloat16"]
Schedule = Literal["plateau", "one_cycle", "linear", "cosine", "step", "constant"]
_PositiveInt = Annotated[int, Meta(ge=1)]
_PositiveFloat = Annotated[float, Meta(gt=0)]
_Fraction = Annotated[float, Meta(ge=0, lt=1)]
_DEFAULT_WARMUP_FRACTIONS = {"one_cycle": 0.3, "linear": 0.05}
DEFAULT_DECAY, _DEFAULT_MOMENTUM = 0.5, 0.9
_SHORT_NAMES = {"lr": "learning_rate", "batch": "batch_size"}
_US_SPELLINGS = {"optimizer": "optimiser", "standardize": "standardise"}
_NON_OVERRIDABLE_FIELDS = ("name", "description", "version", "precision")


class Recipe(Struct, frozen=True, kw_only=True):
    """How every model of a table is trained. docs/experiments.md explains each value."""

    name: str
    epochs: Annotated[int, Meta(ge=0)]
    """The maximum; early stopping may end a run sooner."""
    batch_size: Annotated[int, Meta(ge=2)]
    learning_rate: _PositiveFloat
    schedule: Schedule = "constant"
    adam_epsilon: _PositiveFloat = 1e-8
    weight_decay: Annotated[float, Meta(ge=0)] = 0.0
    clip_norm: _PositiveFloat | None = None
    halve_after: _PositiveInt | None = None
    stop_after: _PositiveInt | None = None
    standardise: bool = False
    augmentations: tuple[str, ...] = ()
    plain_share: _Fraction | None = None
    optimiser: str | None = None
    """AdamW if None."""
    momentum: _Fraction | None = None
    warmup: _Fraction | None = None
    decay: Annotated[float, Meta(gt=0, lt=1)] | None = None
    label_smoothing: _Fraction | None = None
    curriculum: _Fraction | None = None
    """The initial fraction of the steps, which samples only the high-SNR half of the frames."""
    dropout: bool | None = None
    """False disables the models' dropout."""
    version: str | None = None
    """The version of the optimizer and augmentation code that the recipe uses; None for 1."""
    precision: Precision = "float32"
    description: str | None = None

    @property
    def settings(self) -> dict[str, Hashable]:
        """The fields that distinguish tables: all that are not None, except `precision`."""
        values = msgspec.structs.asdict(self).items()
        return {name: value for name, value in values if name != "precision" and value is not None}

    @property
    def epochs_label(self) -> str:
        return "up to " * bool(self.stop_after) + format_count(self.epochs, "epoch")

    def format_value(self, field: str) -> str:
        """Format the value of `field` as on the command line, with None replaced by its default."""
        value = getattr(self, field)
        if value is None:
            value = _get_implicit_defaults(self.schedule).get(field)
        if isinstance(value, tuple):
            return "+".join(value) or "none"
        return str(value).lower() if isinstance(value, bool | None) else str(value)


_FIELDS = [field for field in Recipe.__struct_fields__ if field not in _NON_OVERRIDABLE_FIELDS]
_FIELD_BY_NAME = {field: field for field in _FIELDS} | _SHORT_NAMES | _US_SPELLINGS


def is_recipe_field(name: str) -> bool:
    return name in _FIELD_BY_NAME


def resolve_recipe_field(name: str) -> str:
    """Return the `Recipe` field for `name`, which may be an alias such as `lr`."""
    if not is_recipe_field(name):
        raise InputError(f"A recipe has no value '{name}'. {suggest_recipe_field(name)}")
    return _FIELD_BY_NAME[name]


def suggest_recipe_field(name: str, other_names: Iterable[str] = ()) -> str:
    return suggest_name(name, [*_FIELDS, *_SHORT_NAMES, *other_names])


def abbreviate_recipe_field(field: str) -> str:
    return next((short for short, full in _SHORT_NAMES.items() if full == field), field)


def override_recipe(recipe: Recipe, overrides: Mapping[str, str]) -> Recipe:
    """Apply and validate `overrides`. Canonicalize the result, so equivalent recipes are equal."""
    values: dict[str, Any] = msgspec.structs.asdict(recipe) | {"description": None}
    for name, text in overrides.items():
        field, is_none = resolve_recipe_field(name), text.lower() == "none"
        if field == "augmentations":
            values[field] = () if is_none else text.split("+")
        else:
            values[field] = None if is_none else parse_literal(text)
    try:
        values = msgspec.structs.asdict(msgspec.convert(values, Recipe, strict=False))
    except msgspec.ValidationError as error:
        message, _, field = str(error).replace("`", "").partition(" - at $.")
        expected = message.partition(", got")[0].removesuffix(" | null")
        expected = f"One of {', '.join(get_args(Schedule))}" if field == "schedule" else expected
        raise InputError(
            f"The recipe's {abbreviate_recipe_field(field)} cannot be {values.get(field)!r}. "
            f"{expected}."
        ) from error
    if math.inf in values.values():
        raise InputError(f"The values of the recipe {recipe.name} must be finite, but one is inf.")
    if "." not in (optimizer := values["optimiser"] or "adamw"):
        values["optimiser"] = optimizer.lower()
    schedule, has_step_decay = values["schedule"], values["schedule"] in ("plateau", "step")
    if has_step_decay and not values["halve_after"]:
        raise InputError(f"The {schedule} schedule needs a number of epochs. Add :halve_after=N.")
    unused_reasons = (
        {}
        if has_step_decay
        else dict.fromkeys(["halve_after", "decay"], f"the {schedule} schedule")
    )
    unused_reasons |= {} if values["optimiser"] == "sgd" else {"momentum": values["optimiser"]}
    unused_reasons |= {} if values["augmentations"] else {"plain_share": "no augmentations"}
    defaults = _get_implicit_defaults(schedule)
    for field in unused_reasons.keys() & set(map(resolve_recipe_field, overrides)):
        if values[field] not in (None, defaults.get(field)):
            raise InputError(
                f"{field} has no effect with {unused_reasons[field]}. Remove :{field}."
            )
    redundant_fields = [
        name for name in values if name in unused_reasons or values[name] == defaults.get(name)
    ]
    values.update(dict.fromkeys(redundant_fields))
    return Recipe(**values)


def _get_implicit_defaults(schedule: str) -> dict[str, Any]:
    """Return the effective value of each optional field that is None."""
    fractions = dict.fromkeys(["plain_share", "label_smoothing", "curriculum"], 0.0)
    fractions["warmup"] = _DEFAULT_WARMUP_FRACTIONS.get(schedule, 0.0)
    others = {
        "optimiser": "adamw",
        "momentum": _DEFAULT_MOMENTUM,
        "decay": DEFAULT_DECAY,
        "dropout": True,
    }
    return fractions | others | {"version": "1"}
