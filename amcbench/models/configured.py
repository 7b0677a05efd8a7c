"""Models and preprocessors with resolved options: their construction and their identity."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from amcbench.models.pipeline import Pipeline, make_probe_frames
from amcbench.models.user.adapter import AdapterOptions
from amcbench.models.user.arguments import ConstructorCall, ModelLike, ModuleFactory
from amcbench.models.user.errors import get_source_location, prefix_location, wrap_user_errors
from amcbench.models.user.importing import UserFile, use_fixed_seed
from amcbench.models.user.keras_network import KerasNetwork, wrap_keras
from amcbench.models.user.layout import build_adapted_network
from amcbench.models.user.reshape import require_unmixed_input
from amcbench.plugin.components import Model, Preprocessor
from amcbench.plugin.reference import ComponentReference
from amcbench.records.origin import ComponentSource, Origin, get_workspace_id
from amcbench.records.record import ModelInfo
from amcbench.records.spec import ComponentSpec
from amcbench.utils.code_hash import CodeHasher
from amcbench.utils.errors import ContractError
from amcbench.utils.files import hash_json
from amcbench.utils.options import Option, join_options, to_keyword_arguments
from amcbench.utils.user_files import hash_files, track_file_reads


@dataclass(frozen=True, kw_only=True)
class ConfiguredComponent:
    """The fields that configured models, preprocessors and methods have in common."""

    spec: ComponentSpec
    code: CodeHasher | None
    """None if the component declares a version."""
    factory: ModuleFactory | None = None
    """Set for a user's class or function, whose arguments are inferred from their names."""
    user_file: UserFile | None = None
    source: ComponentSource | None = None
    """None for an installed component."""
    changed_options: dict[str, Option] = dataclasses.field(default_factory=dict)

    def get_origin(self, output_directory: Path) -> Origin:
        return self.source.to_origin(output_directory) if self.source else Origin()

    def activate_imports(self) -> AbstractContextManager[None]:
        return self.user_file.activate_imports() if self.user_file else nullcontext()

    def compute_identity(
        self, calls: Iterator[ConstructorCall]
    ) -> tuple[ComponentSpec, dict[Path, str]]:
        """Return the spec with `built` and `inputs` set, and the hashes of the input files."""
        if not self.code:
            return self.spec, {}
        build_hash, read_paths = self._hash_construction(self.code, calls)
        file_hashes = hash_files(
            read_paths | self.code.find_referenced_files(self.spec.options.values())
        )
        hashes_by_name = {
            name: sorted(file_hashes[path] for path in file_hashes if path.name == name)
            for name in sorted({path.name for path in file_hashes})
        }
        inputs = {
            hash_json(name)[:8]: hash_json(hashes)[:16] for name, hashes in hashes_by_name.items()
        }
        return replace(self.spec, inputs=inputs or None, built=build_hash), file_hashes

    def _hash_construction(
        self, code: CodeHasher, calls: Iterator[ConstructorCall]
    ) -> tuple[str | None, set[Path]]:
        """Run the first call that succeeds, and return its hash and the files that it read.

        The hash covers the parameter sizes, and user code that is reached only at run time.
        """
        read_paths = set[Path]()
        with suppress(Exception, SystemExit), self.activate_imports():
            candidates, initial_modules = list(calls), set(sys.modules)
            for construct, _ in candidates:
                with track_file_reads() as read_paths, suppress(Exception):
                    network = wrap_keras(construct())
                    parameters = filter(
                        lambda parameter: not nn.parameter.is_lazy(parameter), network.parameters()
                    )
                    new_modules = (
                        sorted(set(sys.modules) - initial_modules) if self.user_file else []
                    )
                    dependencies = [
                        *map(type, network.modules()),
                        *map(sys.modules.get, new_modules),
                    ]
                    user_code = [
                        value
                        for value in dependencies
                        if code.is_user_module(_get_module_name(value))
                    ]
                    keras_markers = [
                        "keras" for module in network.modules() if type(module) is KerasNetwork
                    ]
                    sizes = [*(parameter.numel() for parameter in parameters), *keras_markers]
                    return hash_json([sizes, code.hash_objects(user_code)])[:16], read_paths
        return None, read_paths


def _get_module_name(value: Any) -> str:
    return value.__name__ if inspect.ismodule(value) else value.__module__


@dataclass(frozen=True, kw_only=True)
class ConfiguredPreprocessor(ConfiguredComponent):
    """A preprocessor with resolved options."""

    request: str | Preprocessor
    preprocessor: Preprocessor

    @property
    def label(self) -> str:
        return join_options(ComponentReference.parse(self.spec.name).name, self.changed_options)

    @torch.no_grad()
    def build_and_probe(self, inputs: Tensor) -> tuple[nn.Module, Tensor]:
        """Return a new module in eval mode, and its output for `inputs`."""
        *candidates, last_call = self.generate_calls(tuple(inputs.shape[1:]))
        for construct, _ in candidates:
            with suppress(Exception):
                return self._build_and_run(construct, inputs)
        return self._build_and_run(last_call[0], inputs)

    def _build_and_run(
        self, construct: Callable[[], Any], inputs: Tensor
    ) -> tuple[nn.Module, Tensor]:
        context = f"in the preprocessor {self.label}, on input of shape {list(inputs.shape)}"
        with self.activate_imports(), wrap_user_errors(context):
            module = wrap_keras(construct())
            output = module.eval()(inputs.clone()) if isinstance(module, nn.Module) else None
        if not isinstance(output, Tensor) or output.dim() < 2 or len(output) != len(inputs):
            raise ContractError(
                f"The preprocessor {self.label} must build a torch nn.Module that returns one "
                "tensor, with the batch first."
            )
        return module, output

    def generate_calls(self, shape: tuple[int, ...]) -> Iterator[ConstructorCall]:
        if self.factory:
            yield from self.factory.generate_calls(shape, 0, self.spec.options)
        else:
            arguments = to_keyword_arguments(self.spec.options, self.preprocessor.options)
            yield partial(self.preprocessor.build, **arguments), ""


def build_preprocessors(
    stages: Sequence[ConfiguredPreprocessor], frame_length: int
) -> tuple[list[nn.Module], list[Tensor]]:
    """Return new preprocessor modules, and a probe batch before each and after the last."""
    modules, inputs = [], [make_probe_frames(3, frame_length)]
    for stage in stages:
        module, output = stage.build_and_probe(inputs[-1])
        modules.append(module)
        inputs.append(output)
    return modules, inputs


@dataclass(frozen=True, kw_only=True)
class ConfiguredModel(ConfiguredComponent):
    """A model with resolved options and preprocessors."""

    request: ModelLike
    """The user's argument, from which another process can resolve the same model."""
    model: Model
    name: str
    """The display name without options, prefixed with the file name for a model from a file."""
    added_preprocessors: tuple[ConfiguredPreprocessor, ...] = ()
    builtin_preprocessors: tuple[ConfiguredPreprocessor, ...] = ()
    label_prefix: str = ""
    """A label prefix that distinguishes models with the same name in one command."""

    @property
    def preprocessors(self) -> tuple[ConfiguredPreprocessor, ...]:
        return self.added_preprocessors + self.builtin_preprocessors

    @property
    def label(self) -> str:
        name = join_options(self.label_prefix + self.name, self.changed_options)
        return "+".join([name, *(stage.label for stage in self.added_preprocessors)])

    def to_model_info(self, output_directory: Path, call: str = "") -> ModelInfo:
        origin = self.get_origin(output_directory)
        return ModelInfo(
            label=self.label.removeprefix(self.label_prefix),
            changed_options=self.changed_options,
            added_preprocessors=tuple(stage.label for stage in self.added_preprocessors),
            description=self.model.description,
            citation=self.model.citation,
            developed_on=self.model.developed_on,
            name=self.name,
            origin=origin.digest,
            place=origin.path_suffix,
            added_origins=tuple(
                stage.get_origin(output_directory) for stage in self.added_preprocessors
            ),
            workspace=get_workspace_id(output_directory),
            call=call,
        )

    def build(self, frame_length: int, num_classes: int) -> Pipeline:
        """Return a new pipeline in eval mode, verified to map frames to logits."""
        preprocessors, (*preprocessor_inputs, inputs) = build_preprocessors(
            self.preprocessors, frame_length
        )
        shape = tuple(inputs.shape[1:])
        adapter_options = (
            self.factory.get_adapter_options(self.spec.options)
            if self.factory
            else AdapterOptions()
        )
        try:
            with self.activate_imports():
                network, call = build_adapted_network(
                    partial(self._generate_calls, shape, num_classes),
                    inputs,
                    num_classes,
                    adapter_options,
                    not self.code,
                )
        except ContractError as error:  # an nn.Sequential's traceback has no user frame
            raise ContractError(
                prefix_location(get_source_location(self.model.build), str(error))
            ) from error
        if self.factory:
            self.factory.require_options_used(self.spec.options)
        shapes = [tuple(batch.shape[1:]) for batch in preprocessor_inputs]
        return Pipeline(preprocessors, shape, network, call, shapes).eval()

    def require_unambiguous_layout(self, pipeline: Pipeline, frame_length: int) -> None:
        """Ask for `:layout=` where it matters. `build` does not, so that saved runs still load."""
        if self.factory and "layout" not in self.spec.options:
            with torch.no_grad():
                inputs = pipeline.preprocess_frames(make_probe_frames(3, frame_length))
            require_unmixed_input(pipeline.network, inputs)

    def resolve_identity(
        self, frame_length: int, num_classes: int
    ) -> tuple["ConfiguredModel", dict[Path, str]]:
        """Return a copy with complete specs, and the hashes of the files that it reads.

        The network is constructed but never run, so that a crash affects only its own run.
        """

        def generate_calls_at(index: int) -> Iterator[ConstructorCall]:
            shape = tuple(
                build_preprocessors(self.preprocessors[:index], frame_length)[1][-1].shape[1:]
            )
            is_stage = index < len(self.preprocessors)
            yield from (
                self.preprocessors[index].generate_calls(shape)
                if is_stage
                else self._generate_calls(shape, num_classes, shape)
            )

        file_hashes, stages = dict[Path, str](), []
        with use_fixed_seed(), redirect_stdout(sys.stderr):
            for index, stage in enumerate(self.preprocessors):
                spec, stage_files = stage.compute_identity(generate_calls_at(index))
                # A declared preprocessor receives no input shape, so its code hash identifies it.
                spec = spec if stage.factory else replace(spec, built=None)
                stages.append(dataclasses.replace(stage, spec=spec))
                file_hashes |= stage_files
            spec, stage_files = self.compute_identity(generate_calls_at(len(stages)))
        added, builtin = (
            tuple(stages[: len(self.added_preprocessors)]),
            tuple(stages[len(self.added_preprocessors) :]),
        )
        return dataclasses.replace(
            self, spec=spec, added_preprocessors=added, builtin_preprocessors=builtin
        ), file_hashes | stage_files

    def _generate_calls(
        self, shape: tuple[int, ...], num_classes: int, layout_shape: tuple[int, ...]
    ) -> Iterator[ConstructorCall]:
        if self.factory:
            yield from self.factory.generate_calls(
                shape, num_classes, self.spec.options, layout_shape
            )
        else:
            arguments = to_keyword_arguments(self.spec.options, self.model.options)
            yield partial(self.model.build, shape, num_classes, **arguments), ""
