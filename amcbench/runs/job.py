"""A job: everything that one run needs, and its serialized form for another process."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import cloudpickle
from msgspec.structs import replace

from amcbench.data.dataset import LoadedDataset
from amcbench.data.sources import DataSource
from amcbench.data.split import Split, split_dataset
from amcbench.data.subset import apply_subset
from amcbench.inference.warm_start import InitialWeights
from amcbench.models.configured import ConfiguredModel, ConfiguredPreprocessor
from amcbench.models.pipeline import Pipeline
from amcbench.models.resolve import resolve_model
from amcbench.models.user.arguments import ModelLike
from amcbench.plugin.components import Preprocessor
from amcbench.plugin.recipe import abbreviate_recipe_field
from amcbench.records.origin import ComponentSource
from amcbench.records.record import ModelInfo, Record
from amcbench.records.spec import ComponentSpec, Spec
from amcbench.records.store import CorruptFileError, Store, read_file
from amcbench.training.methods import ConfiguredMethod, MethodLike, resolve_method
from amcbench.training.trainer import TrainerOptions
from amcbench.utils.errors import InputError
from amcbench.utils.user_files import hash_files

_Component = ConfiguredModel | ConfiguredPreprocessor | ConfiguredMethod


@dataclass(frozen=True, kw_only=True)
class Job:
    spec: Spec
    source: DataSource
    data: LoadedDataset
    split: Split
    model: ConfiguredModel
    methods: tuple[ConfiguredMethod, ...]
    initial_weights: InitialWeights | None
    file_hashes: dict[Path, str]
    """Of the files that the model and the methods read when `spec` was created."""
    store: Store
    recipe_changes: tuple[str, ...]
    trainer_options: TrainerOptions = TrainerOptions()  # noqa: RUF009 (it is frozen)
    replaced_finish_time: datetime | None = None
    """With --force, the finish time of the record that this job replaces."""

    @property
    def components(self) -> list[_Component]:
        return [self.model, *self.model.preprocessors, *self.methods]

    @property
    def _label_suffixes(self) -> list[str]:
        return [component.label for component in (*self.methods, self.initial_weights) if component]

    @property
    def label(self) -> str:
        return "+".join([self.model.label, *self._label_suffixes])

    @property
    def name(self) -> str:
        return self.format_name(
            *(f"{abbreviate_recipe_field(k)}={v}" for k, v in self.spec.trial_values.items())
        )

    def format_name(self, *trial_values: str) -> str:
        spec = self.spec
        values = {field: spec.recipe.format_value(field) for field in self.recipe_changes}
        values |= spec.setting.option_values if spec.setting else {}
        details = (
            *(f"{abbreviate_recipe_field(name)}={value}" for name, value in values.items()),
            *trial_values,
        )
        return ", ".join([f"{self.label} on {self.data.label}", *details, f"seed {spec.seed}"])

    def get_model_info(self, call: str = "") -> ModelInfo:
        base = self.model.to_model_info(self.store.root, call)
        added = filter(None, [*self.methods, self.initial_weights])
        origins = [component.get_origin(self.store.root) for component in added]
        return replace(
            base,
            label="+".join([base.label, *self._label_suffixes]),
            added_preprocessors=(*base.added_preprocessors, *self._label_suffixes),
            added_origins=(*(base.added_origins or ()), *origins),
        )

    def read_record(self) -> Record | None:
        """Read this job's record. Return None if it is missing, corrupt or to be replaced."""
        with suppress(CorruptFileError):
            record = read_file(self.store.get_record_path(self.spec), Record)
            return None if record.finished == self.replaced_finish_time else record
        return None

    def build_pipeline(self, num_extra_classes: int = 0) -> Pipeline:
        num_classes = len(self.data.index.classes) + num_extra_classes
        pipeline = self.model.build(self.data.frame_length, num_classes)
        actual, expected = hash_files(self.file_hashes), self.file_hashes
        if changed := [path.name for path in expected if actual.get(path) != expected[path]]:
            raise InputError(f"{', '.join(changed)} changed during the command. Run it again.")
        return pipeline

    def get_scratch_path(self, suffix: str) -> Path:
        """Return the path of a temporary file of this run, beside its weights."""
        return self.store.get_weights_path(self.spec).with_suffix(suffix)

    def serialize(self) -> bytes:
        """Pickle a `SerializedJob`. Components passed as Python objects are pickled by value."""
        model, components = self.model, self.components
        rebuilt_fields = ("data", "split", "model", "methods")
        serialized = SerializedJob(
            {name: value for name, value in vars(self).items() if name not in rebuilt_fields},
            model.request,
            [preprocessor.request for preprocessor in model.added_preprocessors],
            [(method.request, method.tuned_values) for method in self.methods],
            model.label_prefix,
            [component.source for component in components],
            _get_code_specs(components),
        )
        with ExitStack() as stack:
            for name in {*_iter_object_modules(components)} & sys.modules.keys():
                if not name.startswith(("__main__", "amcbench")):
                    cloudpickle.register_pickle_by_value(sys.modules[name])
                    stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            return cloudpickle.dumps(serialized)


@dataclass(frozen=True)
class SerializedJob:
    """A job for another process, which must have the same working directory and `sys.path`."""

    fields: dict[str, Any]
    model: ModelLike
    preprocess: list[str | Preprocessor]
    methods: list[tuple[MethodLike, dict[str, str]]]
    """Each with its tuned values."""
    label_prefix: str
    sources: list[ComponentSource | None]
    """Of the model, its preprocessors and the methods. A pickled object has lost its own."""
    code_specs: list[ComponentSpec]

    def to_job(self) -> Job:
        """Reload the data and the components, and check that they have not changed."""
        data, spec = self.fields["source"].open(), self.fields["spec"]
        sources = iter(self.sources)

        def restore_source[Component: _Component](component: Component) -> Component:
            return dataclasses.replace(component, source=next(sources))

        model = restore_source(resolve_model(self.model, self.preprocess))
        model = dataclasses.replace(
            model,
            label_prefix=self.label_prefix,
            added_preprocessors=tuple(map(restore_source, model.added_preprocessors)),
            builtin_preprocessors=tuple(map(restore_source, model.builtin_preprocessors)),
        )
        methods = tuple(restore_source(resolve_method(*method)) for method in self.methods)
        same_code = _get_code_specs([model, *model.preprocessors, *methods]) == self.code_specs
        if not same_code or data.identity != spec.data:
            subject = f"The dataset {data.label}" if same_code else f"The code of {model.label}"
            raise InputError(f"{subject} changed after the job was queued. Run the command again.")
        data, subset = apply_subset(
            data, split_dataset(data.index, spec.split, spec.per_cell), spec.setting
        )
        return Job(data=data, split=subset, model=model, methods=methods, **self.fields)


def _get_code_specs(components: Sequence[_Component]) -> list[ComponentSpec]:
    """Return the specs of the components that another process imports by name."""
    specs = (component.spec for component in components if isinstance(component.request, str))
    return [ComponentSpec(spec.name, spec.options, spec.code) for spec in specs]


def _iter_object_modules(components: Sequence[_Component]) -> Iterator[str]:
    """Yield the modules that define the components passed as Python objects."""
    for component in components:
        if component.code and not isinstance(component.request, str):
            yield from component.code.module_names
