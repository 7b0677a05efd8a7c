"""The specification of a run: every input that determines its result, hashed into its key."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from amcbench.data.subset import Setting
from amcbench.plugin.recipe import Recipe, is_recipe_field
from amcbench.plugin.reference import ComponentReference
from amcbench.utils.files import hash_json
from amcbench.utils.options import Option, format_option, join_options

PROTOCOL = 1
INIT_NAME = "init"
HexDigest = Annotated[str, Meta(pattern="^[0-9a-f]{8,64}$")]


class ComponentSpec(Struct, frozen=True, omit_defaults=True):
    """A model or preprocessor as configured."""

    name: str
    options: dict[str, Option]
    """Every option, with defaults filled in."""
    code: HexDigest
    """A hash of its version or, if it declares none, of its code."""
    inputs: dict[str, str] | None = None
    """For code without a version: the hash of each file that it read, by its name's hash."""
    built: str | None = None
    """For code without a version: a hash of the network that it built for this data."""


class InitSpec(ComponentSpec, frozen=True, omit_defaults=True):
    """A run's initial weights. The option `from` names them, and `inputs` holds their hash.

    The option `freeze` is present only with --freeze.
    """

    outside: bool = False
    """Whether it cannot be verified that these weights and their ancestors saw no test frame."""
    seen: int = 0
    """The number of frames that they are known to have trained or validated on."""


class Spec(Struct, frozen=True, kw_only=True):
    protocol: int = PROTOCOL
    data: HexDigest
    """The dataset's identity."""
    split: str
    per_cell: int | None
    preprocessors: tuple[ComponentSpec, ...]
    """The whole chain: the user's, then the model's own."""
    model: ComponentSpec
    recipe: Recipe
    seed: int
    grouping: str | None = None
    """Names the rule that keeps related frames in one split; None if frames are not grouped."""
    setting: Setting | None = None
    methods: tuple[ComponentSpec, ...] | None = None
    init: InitSpec | None = None
    search: dict[str, tuple[str, ...]] | None = None
    """Under --tune: the values tried for each recipe field or method option."""
    frames: HexDigest | None = None
    """A hash of the data's fingerprint. Set only if a run on other frames has the plain key."""
    pretraining: bool | None = None
    """True if a method trains without labels. The last layer's predictions are then meaningless."""

    @property
    def preprocessor_label(self) -> str:
        """The preprocessors with all their options and without their files, or `none`."""
        labels = (
            join_options(ComponentReference.parse(preprocessor.name).name, preprocessor.options)
            for preprocessor in self.preprocessors
        )
        return ",".join(labels) or "none"

    @property
    def methods_and_init(self) -> tuple[ComponentSpec, ...]:
        """The methods and initial weights, which follow the preprocessors in a row's label."""
        return *(self.methods or ()), *filter(None, [self.init])

    @property
    def is_frozen(self) -> bool:
        return bool(self.init and self.init.options.get("freeze"))

    @property
    def trial_values(self) -> dict[str, str]:
        """This run's value for each name in `search`, except options that its methods lack."""
        values = {}
        for name in self.search or ():
            if is_recipe_field(name):
                values[name] = self.recipe.format_value(name)
            for method in self.methods or ():
                if (option := get_tuned_option(name, method.name)) in method.options:
                    values[name] = format_option(method.options[option])
        return values

    def get_tuned_options(self, method: ComponentSpec) -> dict[str, Option]:
        names = {get_tuned_option(name, method.name) for name in self.search or ()}
        return {name: value for name, value in method.options.items() if name in names}

    @property
    def untuned_methods(self) -> tuple[ComponentSpec, ...]:
        """The methods without the fields that can differ between the trials of `search`."""
        methods = []
        for method in self.methods or ():
            tuned = self.get_tuned_options(method)
            options = {name: value for name, value in method.options.items() if name not in tuned}
            methods.append(
                replace(method, options=options, inputs=None, built=None) if tuned else method
            )
        return tuple(methods)

    @property
    def key(self) -> str:
        # A field added later defaults to None, and so leaves the keys of released records alone.
        return hash_json(_drop_none_fields(msgspec.to_builtins(self)))[:16]


def get_tuned_option(name: str, method_name: str) -> str:
    """Return the option that `--tune NAME` sets, where `name` is `OPTION` or `METHOD.OPTION`."""
    return "" if is_recipe_field(name) else name.removeprefix(f"{method_name}.")


def _drop_none_fields(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {name: _drop_none_fields(field) for name, field in value.items() if field is not None}
