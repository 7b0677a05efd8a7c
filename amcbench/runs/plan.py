"""Expands a `RunConfig` into its jobs, and finds the jobs that a search is blocking."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, cast, get_args

import torch
from msgspec.structs import replace

from amcbench.data.dataset import LoadedDataset
from amcbench.data.sources import DataSource
from amcbench.data.split import parse_ratio, split_dataset
from amcbench.data.subset import apply_subset, expand_settings, validate_subset
from amcbench.devices import get_default_precision
from amcbench.inference.warm_start import RunOrder, resolve_initial_weights
from amcbench.leaderboard.labels import group_by
from amcbench.leaderboard.tables import rank_trials
from amcbench.models.resolve import ConfiguredModel, Models, expand_sweep, resolve_models
from amcbench.plugin.recipe import Precision, Recipe, is_recipe_field
from amcbench.plugin.registry import get_registry
from amcbench.records.frame_sets import resolve_spec
from amcbench.records.record import Record
from amcbench.records.spec import Spec
from amcbench.records.store import CorruptFileError, Store, read_file
from amcbench.runs.config import DEFAULT_DATASET, DEFAULT_MODELS, RunConfig
from amcbench.runs.inheritance import replace_unmarked_record
from amcbench.runs.job import Job
from amcbench.runs.migrate_keys import apply_legacy_keys
from amcbench.runs.runtime_inputs import apply_runtime_inputs
from amcbench.training.methods import (
    ConfiguredMethod,
    filter_augmentations,
    resolve_augmentations,
    resolve_methods,
)
from amcbench.training.recipes import resolve_search_space
from amcbench.training.trainer import TrainerOptions
from amcbench.utils.errors import InputError
from amcbench.utils.logging import log
from amcbench.utils.options import split_comma_list

MAX_SEEDS = 1000


def parse_seeds(value: Any) -> list[int]:
    """Parse a number of seeds, or the seeds themselves: an iterable, or text with a comma."""
    if isinstance(value, str) and "," not in value:
        value = int(value) if value.isdecimal() else 0
    if isinstance(value, int) and value > MAX_SEEDS:
        raise InputError(
            f"--seeds N trains N seeds, up to {MAX_SEEDS:,}. For one seed, write {value},"
        )
    items = split_comma_list(value) if isinstance(value, str) else value
    seeds = [
        *(items if isinstance(items, Iterable) else range(items) if type(items) is int else ())
    ]
    if not seeds or not all(str(seed).isdecimal() for seed in seeds):
        raise InputError("--seeds takes how many to train, such as 3, or a list such as 1,5,42.")
    return sorted({int(seed) for seed in seeds})


def select_precisions(
    config: RunConfig, recipe: Recipe, devices: Sequence[torch.device]
) -> list[Precision]:
    """Return the precision of new rows, followed by those in which an existing row may continue."""
    if config.precision in get_args(Precision):
        return [cast(Precision, config.precision)]
    if config.precision != "auto":
        raise InputError(
            f"The precision must be auto, float32, tf32 or bfloat16, not '{config.precision}'."
        )
    # The GPU that SLURM will allocate is unknown.
    is_native = not config.slurm and all(
        get_default_precision(device, recipe.precision) == recipe.precision for device in devices
    )
    return list(dict.fromkeys([recipe.precision if is_native else "float32", *get_args(Precision)]))


def _list_datasets(config: RunConfig) -> list[tuple[DataSource, Models | None]]:
    """Pair each dataset with its models. None stands for the model of `init`, or the default."""
    if config.paper is None:
        dataset = DEFAULT_DATASET if config.dataset is None else config.dataset
        return [(DataSource.from_argument(dataset, config.data), config.models)]
    paper = get_registry().papers.get(config.paper)
    models_by_dataset = {table.dataset: list(paper.models) for table in paper.tables} or {
        DEFAULT_DATASET: list(paper.models)
    }
    for sweep in paper.sweeps:
        models_by_dataset.setdefault(sweep.dataset, []).extend(expand_sweep(sweep))
    if config.dataset is not None:
        all_models = [model for models in models_by_dataset.values() for model in models]
        return [(DataSource.from_argument(config.dataset, config.data), all_models)]
    if len(models_by_dataset) > 1 and config.data and config.data.is_file():
        raise InputError(
            f"The paper uses {' and '.join(models_by_dataset)}. Give --data their directory, or "
            "choose one with --dataset."
        )
    return [
        (DataSource.from_argument(name, config.data), models)
        for name, models in models_by_dataset.items()
    ]


def plan_jobs(
    config: RunConfig,
    store: Store,
    devices: Sequence[torch.device],
    trainer_options: TrainerOptions,
    run_order: RunOrder = RunOrder(),  # noqa: B008 (it is frozen)
) -> list[Job]:
    """Return the jobs of `config`: with `--tune`, every seed of every trial.

    All names are validated before any data is downloaded.
    """
    search_space = resolve_search_space(config.recipe, config.epochs, config.tune)
    datasets, first_recipe = _list_datasets(config), search_space.recipes[0]
    precisions = select_precisions(config, first_recipe, devices)
    subsets = expand_settings(
        config.train_fraction, config.train_snr, config.classes, config.length
    )
    # Without training, further seeds would only repeat one score.
    seeds = parse_seeds(config.seeds)[: None if first_recipe.epochs else 1]
    method_rows = [
        row
        for values in search_space.method_values
        for row in resolve_methods(config.method, values)
    ]
    _validate_pretraining(config, method_rows)
    resolve_augmentations(name for recipe in search_space.recipes for name in recipe.augmentations)
    parse_ratio(config.split)
    if not config.init and not first_recipe.epochs:
        raise InputError("--epochs 0 only scores the weights that --init names. Give both.")
    if search_space.search and seeds[0]:
        raise InputError("--tune runs its trials with seed 0. Add 0 to --seeds.")
    resolved_models = [
        resolve_models(DEFAULT_MODELS if models is None else models, config.preprocess)
        for _, models in datasets
    ]
    jobs: list[Job] = []
    for (source, requested_models), models in zip(datasets, resolved_models, strict=True):
        full_data = source.open()
        full_split = split_dataset(full_data.index, config.split, config.per_cell)
        init = (
            resolve_initial_weights(config.init, store.root, full_data, run_order)
            if config.init
            else None
        )
        if init and config.freeze:
            init = init.to_frozen()
        if init and requested_models is None:
            if not init.row:
                raise InputError(
                    f"Name the model whose weights {config.init} holds, with --models."
                )
            models = resolve_models(init.row.request, config.preprocess or init.preprocessors)
        for subset in dict.fromkeys(validate_subset(requested, full_data) for requested in subsets):
            data, subset_split = apply_subset(full_data, full_split, subset)
            if init:
                init.require_unseen_test_frames(full_data, subset_split)
            create_spec = partial(
                Spec,
                data=data.identity,
                split=full_split.ratio,
                per_cell=full_split.per_cell,
                grouping=full_split.grouping,
                setting=subset,
                init=init.spec if init else None,
                search=search_space.search,
            )
            jobs += [
                Job(
                    spec=resolve_spec(store, apply_runtime_inputs(store, spec), data.fingerprint),
                    source=source,
                    data=data,
                    split=subset_split,
                    model=model,
                    methods=methods,
                    initial_weights=init,
                    file_hashes=file_hashes,
                    store=store,
                    recipe_changes=search_space.changes,
                    trainer_options=trainer_options,
                )
                for model, methods, recipe, file_hashes in _iter_rows(
                    models, method_rows, search_space.recipes, data
                )
                for spec in _select_specs(
                    model,
                    partial(_create_specs, create_spec, recipe, methods, seeds),
                    precisions,
                    recipe.precision,
                    store,
                )
            ]
    # Order by seed, so that an unfinished grid already covers every model.
    return sorted(map(replace_unmarked_record, jobs), key=lambda job: job.spec.seed)


def _validate_pretraining(
    config: RunConfig, method_rows: Sequence[tuple[ConfiguredMethod, ...]]
) -> None:
    for method in (method for row in method_rows for method in row if not method.method.labels):
        if config.freeze:
            raise InputError(
                f"{method.name} uses no labels, so it cannot train the last layer alone. "
                "Give --freeze to the run that starts from it."
            )
        if config.tune:
            raise InputError(
                f"--tune selects by validation accuracy, and {method.name} uses no labels. "
                f"Train a row for each value instead: --method {method.name}:OPTION=A,"
                f"{method.name}:OPTION=B."
            )


def _iter_rows(
    models: Sequence[ConfiguredModel],
    method_rows: Sequence[tuple[ConfiguredMethod, ...]],
    recipes: Sequence[Recipe],
    data: LoadedDataset,
) -> Iterator[tuple[ConfiguredModel, tuple[ConfiguredMethod, ...], Recipe, dict[Path, str]]]:
    """Yield each model, methods and recipe for `data`, with the hashes of the files they read."""
    num_classes = len(data.index.classes)
    recipes = [filter_augmentations(recipe, data.index.classes) for recipe in recipes]
    hashed_rows = [[method.resolve_identity(num_classes) for method in row] for row in method_rows]
    for model, model_files in (m.resolve_identity(data.frame_length, num_classes) for m in models):
        if any("dropout" in option for option in model.changed_options) and any(
            recipe.dropout is False for recipe in recipes
        ):
            log.warning(
                f"This recipe switches dropout off, also in {model.label}. "
                f"To keep it, write --recipe {recipes[0].name}:dropout=true."
            )
        for row, recipe in product(hashed_rows, recipes):
            method_files = dict(item for _, files in row for item in files.items())
            yield model, tuple(method for method, _ in row), recipe, model_files | method_files


def _create_specs(
    create_spec: Callable[..., Spec],
    recipe: Recipe,
    methods: Sequence[ConfiguredMethod],
    seeds: Sequence[int],
    model: ConfiguredModel,
    precision: Precision,
) -> list[Spec]:
    """Create a spec for each seed. `create_spec` supplies the fields that describe the data."""
    spec = create_spec(
        preprocessors=tuple(preprocessor.spec for preprocessor in model.preprocessors),
        model=model.spec,
        methods=tuple(method.spec for method in methods) or None,
        pretraining=any(not method.method.labels for method in methods) or None,
        recipe=replace(recipe, precision=precision),
        seed=0,
    )
    return [replace(spec, seed=seed) for seed in seeds]


def _select_specs(
    model: ConfiguredModel,
    create_specs: Callable[[ConfiguredModel, Precision], list[Spec]],
    precisions: Sequence[Precision],
    recipe_precision: Precision,
    store: Store,
) -> list[Spec]:
    """Return the specs that match the row's runs in `store`, or else those in `precisions[0]`."""

    def can_resume(spec: Spec) -> bool:
        return store.get_weights_path(spec).with_suffix(".resume").exists()

    def is_started(spec: Spec) -> bool:
        if spec.recipe.precision in (precisions[0], recipe_precision, "float32"):
            return store.get_record_path(spec).exists() or can_resume(spec)
        # Release 0.1.0 defaulted to bfloat16 under every recipe.
        with suppress(CorruptFileError):
            return not read_file(store.get_record_path(spec), Record).model.name
        return False

    stored_model = apply_legacy_keys(
        model,
        store,
        lambda legacy: any(can_resume(s) for p in precisions for s in create_specs(legacy, p)),
    )
    candidates = [create_specs(stored_model, precision) for precision in precisions]
    return next((specs for specs in candidates if any(map(is_started, specs))), candidates[0])


def get_best_trial_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Drop the jobs of losing trials and of unfinished searches."""
    best_trials = {}
    for key, search_jobs in group_by(
        (job for job in jobs if job.spec.search), _hash_search
    ).items():
        records = [
            record for job in search_jobs if not job.spec.seed and (record := job.read_record())
        ]
        best_trials[key] = trials[0].spec.trial_values if (trials := rank_trials(records)) else None
    return [
        job
        for job in jobs
        if not job.spec.search or job.spec.trial_values == best_trials[_hash_search(job)]
    ]


def get_ready_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Return seed 0 of every trial, and the later seeds of the best trials."""
    best_keys = {job.spec.key for job in get_best_trial_jobs(jobs)}
    return [job for job in jobs if not job.spec.seed or job.spec.key in best_keys]


def get_blocked_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Return one placeholder job for each later seed whose search is unfinished."""
    ready_keys = {
        (_hash_search(job), job.spec.seed) for job in get_ready_jobs(jobs) if job.spec.search
    }
    jobs_by_seed = group_by(
        (job for job in jobs if job.spec.search), lambda job: (_hash_search(job), job.spec.seed)
    )
    return [first for key, (first, *_) in jobs_by_seed.items() if key not in ready_keys]


def _hash_search(job: Job) -> str:
    """Return a key that all trials and seeds of one search have in common."""
    spec = job.spec
    tuned_fields = dict.fromkeys(filter(is_recipe_field, spec.search or ()))
    recipe = replace(spec.recipe, precision="float32", **tuned_fields)
    return replace(spec, recipe=recipe, methods=spec.untuned_methods, seed=0, frames=None).key
