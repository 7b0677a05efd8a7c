"""Resolve `--init` to initial weights, and reject weights that have seen the test frames."""

import pickle
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from msgspec import structs
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from amcbench.data.dataset import LoadedDataset
from amcbench.data.lineage import UNKNOWN_LINEAGE, Lineage
from amcbench.data.split import Split
from amcbench.inference.class_order import (
    ClassOrder,
    compute_output_confusion,
    get_output_indices,
    parse_class_order,
    permute_outputs,
    select_class_order,
)
from amcbench.inference.last_layer import get_tensor_shapes
from amcbench.inference.load import (
    get_best_run_with_weights,
    iter_search_directories,
    load_query,
)
from amcbench.leaderboard.labels import RowReference, group_by
from amcbench.leaderboard.query import Query
from amcbench.leaderboard.tables import Table
from amcbench.models.pipeline import Pipeline
from amcbench.models.state import OTHER_STATE_KEY, ModuleState, Tensors
from amcbench.models.weights import (
    WeightsMetadata,
    compute_checksum,
    read_weights,
    reproduces_logits,
)
from amcbench.plugin.reference import ComponentReference
from amcbench.records.origin import ComponentSource, Origin
from amcbench.records.record import Record
from amcbench.records.spec import INIT_NAME, InitSpec, Spec
from amcbench.records.store import Store
from amcbench.utils.errors import InputError
from amcbench.utils.files import hash_json
from amcbench.utils.logging import format_count, log, sanitize_text
from amcbench.utils.options import join_options

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pkl", ".bin", ".tar")
_TABLE_SEPARATOR = re.compile(r"@(?!(?:float32|bfloat16)\b)")


class RowNotFoundError(InputError):
    """Raised when `--init` matches no single row. An earlier experiment may still train it."""


@dataclass(frozen=True)
class RunOrder:
    """The keys of a config file's runs, relative to the experiment that has `init`."""

    earlier_keys: Container[str] = ()
    later_keys: Container[str] = ()


@dataclass(frozen=True)
class InitialWeights:
    spec: InitSpec
    state: Tensors
    metadata: WeightsMetadata | None
    """None for a file that amcbench did not write."""
    data_order: ClassOrder
    """The dataset's classes, in the order in which its file numbers them."""
    row: RowReference | None = None
    preprocessors: tuple[str, ...] = ()
    """The preprocessors added to `row`, as the user named them."""
    requested_order: ClassOrder | None = None
    """The class of each output, from the option `classes` of a file without `metadata`."""
    file: Path | None = None
    probe_logits: Tensor | None = None
    """The saved logits of the probe frames in `metadata`."""

    def get_origin(self, output_directory: Path) -> Origin:
        return ComponentSource(self.file).to_origin(output_directory) if self.file else Origin()

    @property
    def source(self) -> str:
        return str(self.spec.options["from"])

    @property
    def label(self) -> str:
        return join_options(INIT_NAME, self.spec.options)

    def to_frozen(self) -> "InitialWeights":
        options = self.spec.options | {"freeze": True}
        return replace(self, spec=structs.replace(self.spec, options=options))

    @property
    def lineage(self) -> Lineage:
        return self.metadata.lineage if self.metadata else UNKNOWN_LINEAGE

    def require_unseen_test_frames(self, data: LoadedDataset, split: Split) -> None:
        self.lineage.require_unseen_test_frames(data, split, f"The weights of {self.source}")

    def load_into(
        self,
        pipeline: Pipeline,
        class_axes: dict[str, int],
        data: LoadedDataset,
        split: Split,
        spec: Spec,
    ) -> None:
        """Load the weights into `pipeline`. `class_axes` holds the keys of its last layer."""
        classes = data.index.classes
        shapes, head_keys = get_tensor_shapes(pipeline), set(class_axes)
        weights = _align_keys(self.state, shapes)
        mismatched_keys = [
            key
            for key in shapes
            if key in weights and shapes[key] not in (None, weights[key].shape)
        ]
        reset_head = bool(mismatched_keys) or bool(
            self.metadata and self.metadata.model_metadata.classes != classes
        )
        for name in sorted(set(mismatched_keys) - head_keys):
            raise InputError(
                f"{name} is {list(weights[name].shape)} in {self.source} and "
                f"{list(shapes[name] or ())} in the model. Give the model the options and frame "
                "length of those weights."
            )
        loaded_weights = {
            key: weights[key]
            for key in shapes
            if key in weights and not (reset_head and key in head_keys)
        }
        missing_keys = [
            name for name, _ in pipeline.named_parameters() if name not in loaded_weights
        ]
        if not any(name in loaded_weights for name, _ in pipeline.named_parameters()):
            raise InputError(
                f"{self.source} has no weights for this model: it holds "
                f"{_format_keys(list(self.state))}, and the model has {_format_keys(missing_keys)}."
            )
        unexpected_keys = [
            key
            for key in weights
            if key not in shapes and not key.endswith((OTHER_STATE_KEY, "_extra_state"))
        ]
        saved_front = (
            self.metadata and self.metadata.preprocessor_label
        ) or spec.preprocessor_label
        missing_backbone_keys = [
            key for key in missing_keys if not (reset_head and key in head_keys)
        ]
        differences = {
            "is for other classes, so the last layer is new": reset_head,
            f"lacks {_format_keys(missing_backbone_keys)}": missing_backbone_keys,
            f"also holds {_format_keys(unexpected_keys)}, which the model lacks": unexpected_keys,
            f"was trained after the preprocessors {saved_front}, not {spec.preprocessor_label}": (
                saved_front != spec.preprocessor_label
            ),
        }
        summary = " It ".join(f"{text}." for text, applies in differences.items() if applies)
        if summary and not spec.recipe.epochs:
            raise InputError(
                f"{self.source} {summary} To score it, name the model and preprocessors that it "
                "was saved from. To fine-tune it, give --epochs 1 or more."
            )
        if self.metadata and not summary:
            state = ModuleState(pipeline)
            state.restore(state.capture() | weights)
            if not spec.recipe.epochs:
                self._require_saved_logits(pipeline, data.frame_length)
        else:
            pipeline.load_state_dict(loaded_weights, strict=False)
        if summary:
            summary = f" It {summary}"
        if not self.metadata and head_keys and head_keys <= loaded_weights.keys():
            confusion = compute_output_confusion(pipeline, data, split.validation)
            # A user's script numbers the classes as the data's file does, and `api` by name.
            orders = [self.requested_order] if self.requested_order else [self.data_order, classes]
            is_strict = not self.requested_order and not spec.recipe.epochs
            order = select_class_order(orders, confusion, classes, is_strict)
            permute_outputs(
                pipeline, class_axes, get_output_indices(order, classes), data.frame_length
            )
            summary += f" Its outputs are {', '.join(order)}."
        log.info(sanitize_text(f"Starting from {self.source}.{summary}"))

    def _require_saved_logits(self, pipeline: Pipeline, frame_length: int) -> None:
        """Raise if `pipeline` has the layers of the saved model but computes another function."""
        assert self.metadata and self.probe_logits is not None
        frames = self.metadata.probe_frames
        if frames.shape[-1] == frame_length and not reproduces_logits(
            pipeline, frames, self.probe_logits
        ):
            raise InputError(
                f"{self.source} was saved from other code or options: this model does not "
                "reproduce its logits. To score it, name its model's file with --models. To "
                "fine-tune it, give --epochs 1 or more."
            )


def _align_keys(state: Tensors, model_shapes: Mapping[str, object]) -> Tensors:
    """Strip a wrapper's key prefix, such as DataParallel's, and add `network.` if missing."""
    prefixes = {
        "".join(f"{component}." for component in name.split(".")[:depth])
        for name in state
        for depth in range(4)
    }
    candidates = (
        {added_prefix + name.removeprefix(removed_prefix): value for name, value in state.items()}
        for removed_prefix in sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
        for added_prefix in ("", "network.")
    )
    return max(candidates, key=lambda candidate: len(candidate.keys() & model_shapes.keys()))


def _format_keys(names: list[str]) -> str:
    return ", ".join(names[:4]) + (
        f" and {format_count(len(names) - 4, 'other')}" * (len(names) > 4)
    )


def resolve_initial_weights(
    text: str, output_directory: Path, data: LoadedDataset, run_order: RunOrder = RunOrder()
) -> InitialWeights:
    file, _, order_text = text.partition(":classes=")
    path = Path(file).expanduser()
    if path.is_file():
        order = parse_class_order(order_text, data.index.classes) if order_text else None
        weights = _make_initial_weights(path.name, *_read_weights_file(path), data, order)
        return replace(weights, file=path.parent.resolve() / path.name)
    if path.suffix in _WEIGHTS_SUFFIXES:
        raise InputError(f"There is no file {file}. Check the path given to --init.")
    row, table_selector, *_ = *_TABLE_SEPARATOR.split(text, maxsplit=1), ""
    name = RowReference.parse(row)
    queries = [
        load_query(directory) for directory in iter_search_directories(output_directory, [name])
    ]
    matches = [
        (query, table, query.select_table([name], {"table": table.name}, "")[1][0].scored_runs)
        for query in queries
        for table in query.tables
        if query.find_rows(name, table)
        and table_selector in ("", table.data.name, table.data_label, table.name)
    ]
    if not matches:
        raise RowNotFoundError(
            f"--init names no file, and no row under {output_directory}: '{text}'."
        )

    # A repeated command must select what it first did, when later experiments had no runs.
    matches = [
        (query, table, earlier_runs)
        for query, table, runs in matches
        if (earlier_runs := tuple(run for run in runs if run.key not in run_order.later_keys))
    ] or matches

    def get_priority(query: Query, table: Table, runs: Sequence[Record]) -> object:
        # Prefer other datasets, so that training a baseline on `data` keeps the selection.
        return (
            runs[0].spec.data == data.identity,
            query.output_directory != output_directory,
            bool(table.setting.option_values),
            not any(run.key in run_order.earlier_keys for run in runs),
        )

    (query, _, runs), *ties = min(group_by(matches, lambda match: get_priority(*match)).items())[1]
    if ties:
        matching_tables = (table for match_query, table, _ in matches if match_query is query)
        choices = "".join(
            f"\n  --init {row}@{table.name}  ({sanitize_text(table.title)})"
            for table in matching_tables
        )
        raise RowNotFoundError(f"Several tables hold {row}. Choose with:{choices}")
    run = get_best_run_with_weights(Store(query.output_directory), runs)
    saved = read_weights(Store(query.output_directory).get_weights_path(run.spec), run)
    stages = run.spec.preprocessors[: len(name.preprocessors) - len(run.spec.methods_and_init)]
    # A row's label may omit a preprocessor's file, which the spec's name includes.
    added_preprocessors = (
        request
        if (reference := ComponentReference.parse(request)).file
        else join_options(stage.name, reference.options)
        for request, stage in zip(name.preprocessors, stages, strict=False)
    )
    weights = _make_initial_weights(f"{run.data.name}#{run.key[:6]}", *saved, data)
    return replace(weights, row=name, preprocessors=tuple(added_preprocessors))


def _make_initial_weights(
    source: str,
    state: Tensors,
    metadata: WeightsMetadata | None,
    probe_logits: Tensor | None,
    data: LoadedDataset,
    requested_order: ClassOrder | None = None,
) -> InitialWeights:
    source = re.sub(r"[:+,]", "-", source)
    lineage = metadata.lineage if metadata else UNKNOWN_LINEAGE
    if metadata and requested_order:
        raise InputError(f"{source} names its own classes. Remove :classes= from --init.")
    classes, indices = data.index.classes, data.index.class_order
    data_order = classes if indices is None else tuple(classes[index] for index in indices)
    checksum = compute_checksum(state)
    if requested_order or (not metadata and data_order != classes):
        checksum = hash_json([checksum, requested_order, data_order])[:16]
    inputs = {hash_json(source)[:8]: checksum}
    spec = InitSpec(
        INIT_NAME,
        {"from": source},
        hash_json(INIT_NAME)[:16],
        inputs,
        outside=not lineage.is_verifiable(data.frame_length),
        seen=lineage.num_frames,
    )
    return InitialWeights(
        spec,
        state,
        metadata,
        data_order,
        requested_order=requested_order,
        probe_logits=probe_logits,
    )


def _read_weights_file(path: Path) -> tuple[Tensors, WeightsMetadata | None, Tensor | None]:
    try:
        if path.suffix != ".safetensors":
            content = torch.load(path, "cpu", weights_only=True)
        else:
            with safe_open(path, framework="pt") as file:
                if "amcbench_format" in (file.metadata() or {}):
                    return read_weights(path)
            content = load_file(path)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
    ):
        content = None
    candidates = [content, *content.values()] if isinstance(content, Mapping) else []
    states = [
        {str(name): value for name, value in mapping.items() if isinstance(value, Tensor)}
        for mapping in candidates
        if isinstance(mapping, Mapping)
    ]
    # On a tie, take the first: a checkpoint lists the model before its moving average.
    if not (state := max(states, key=len, default=None)):
        raise InputError(
            f"{path} holds no weights that can be read without running its code. Save them with "
            "torch.save(model.state_dict(), FILE)."
        )
    return state, None, None
