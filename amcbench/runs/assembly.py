"""Builds what a job's `Trainer` takes: initial weights, batch loaders and the objective."""

from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path

import torch
from torch import nn

from amcbench.data.dataset import sample_frames
from amcbench.data.loader import BatchLoader
from amcbench.inference.last_layer import find_class_axes
from amcbench.models.device_check import require_single_device
from amcbench.models.pipeline import Pipeline, make_probe_frames
from amcbench.models.user.keras_network import KerasNetwork
from amcbench.runs.job import Job
from amcbench.runs.runtime_inputs import has_changed_inputs
from amcbench.training.classifier import record_embedding
from amcbench.training.methods import ConfiguredMethod, resolve_augmentations
from amcbench.training.objective import EVALUATION_BATCH_SIZE, Objective
from amcbench.training.preprocess_cache import create_cached_loader, get_cached_stages
from amcbench.training.trainer import Progress, Trainer
from amcbench.utils.array_types import IntArray
from amcbench.utils.errors import InputError
from amcbench.utils.files import hash_json

Report = Callable[[Progress], None]
LoaderCache = MutableMapping[tuple[int, str], BatchLoader]
"""The loaders that runs on one device share, by the split's `id` and the cached preprocessors."""


def get_checkpoint_path(job: Job) -> Path:
    return job.get_scratch_path(".resume")


def create_trainer(
    job: Job,
    pipeline: Pipeline,
    device: torch.device,
    report: Report,
    loaders: LoaderCache,
    num_restarts: int,
) -> tuple[Objective, BatchLoader, Trainer | None]:
    """Move `pipeline` to `device`. Return its objective, validation loader and trainer.

    There is no trainer if the recipe has no epochs. None of the three sees the test split.
    """
    recipe = job.spec.recipe
    should_standardize = (
        _load_initial_weights(job, pipeline) if job.initial_weights else recipe.standardise
    )
    # Augmentations and methods change the raw frames, so no preprocessor's output can be cached.
    # Nor does the cache's key cover the files that a preprocessor reads while it runs.
    is_cacheable = not (recipe.augmentations or job.methods or has_changed_inputs(job.spec))
    cached_stages = (
        get_cached_stages(job.model.preprocessors[: pipeline.num_fixed_preprocessors])
        if is_cacheable
        else ()
    )
    num_cached = len(cached_stages)
    objective, augmentations = build_objective(job, pipeline, num_cached, device)

    def get_loader(indices: IntArray) -> BatchLoader:
        key = id(indices), hash_json([id(job.data), [stage.spec for stage in cached_stages]])
        if (loader := loaders.get(key)) is None:
            modules = pipeline.preprocessors[:num_cached]
            loader = create_cached_loader(job.data, indices, cached_stages, modules, device)
        return loaders.setdefault(key, loader)

    validation = get_loader(job.split.validation)
    if not recipe.epochs:
        return objective, validation, None
    training = get_loader(job.split.training)
    if should_standardize:
        with torch.no_grad():
            batches = training.iter_batches(EVALUATION_BATCH_SIZE)
            pipeline.standardise.fit(map(pipeline.preprocessors[num_cached:], batches))
    trainer = Trainer(
        objective,
        recipe,
        job.spec.seed,
        training,
        validation,
        get_checkpoint_path(job),
        report,
        augmentations,
        job.trainer_options,
        job.data.index.get_high_snr_mask(job.split.training) if recipe.curriculum else None,
        num_restarts,
    )
    return objective, validation, trainer


def build_objective(
    job: Job, pipeline: Pipeline, num_cached: int, device: torch.device
) -> tuple[Objective, list[nn.Module]]:
    """Return the objective and the recipe's augmentations, on `device`.

    The objective takes the output of the first `num_cached` preprocessors.
    """

    @torch.no_grad()
    def get_embedding_size() -> int:
        with record_embedding(pipeline.network) as recorder:
            logits = pipeline(make_probe_frames(2, job.data.frame_length))
        return recorder.get_embedding(logits).shape[1]

    def build_methods(methods: Sequence[ConfiguredMethod]) -> list[nn.Module]:
        return [method.build(len(job.data.index.classes), get_embedding_size) for method in methods]

    recipe, stages = job.spec.recipe, list(pipeline.preprocessors)
    front: nn.Module = nn.Sequential(pipeline.preprocessors[num_cached:], pipeline.standardise)
    inner = []
    if job.methods or pipeline.num_fixed_preprocessors < len(stages):
        num_front = 0 if job.methods else pipeline.num_fixed_preprocessors
        front = nn.Sequential(*stages[num_cached:num_front])
        inner = [*stages[num_front:], pipeline.standardise]
    method_augmentations = build_methods(
        [method for method in job.methods if method.is_augmentation]
    )
    loss = next(
        iter(build_methods([method for method in job.methods if not method.is_augmentation])), None
    )
    if loss and recipe.label_smoothing:
        raise InputError(
            f"{job.methods[-1].label} computes its own loss, which label_smoothing cannot reach. "
            "Leave one of them out."
        )
    smoothing, dropout = recipe.label_smoothing or 0.0, recipe.dropout is not False
    for module in () if dropout else pipeline.modules():
        if isinstance(module, KerasNetwork):
            module.zero_dropout_rates()
    network, model = pipeline.network, job.model.model
    objective = Objective(
        front,
        network,
        model,
        inner,
        method_augmentations,
        loss,
        smoothing,
        dropout,
        bool(job.spec.pretraining),
    )
    if job.spec.is_frozen:
        objective.freeze_except(_find_last_layer(job, pipeline))
    augmentations = build_methods(resolve_augmentations(recipe.augmentations))
    require_single_device(pipeline.to(device), job.data.frame_length, device)
    return objective.to(device), [augmentation.to(device) for augmentation in augmentations]


def _find_last_layer(job: Job, pipeline: Pipeline) -> list[nn.Parameter]:
    head_keys = find_class_axes(job.build_pipeline, job.data.frame_length)
    parameters = [
        parameter
        for name, parameter in pipeline.named_parameters()
        if name in head_keys and parameter.requires_grad
    ]
    if not parameters:
        raise InputError(
            f"--freeze trains the parameters whose shape depends on the number of classes, and "
            f"{job.model.label} has none. End it with nn.Linear(features, num_classes)."
        )
    return parameters


def _load_initial_weights(job: Job, pipeline: Pipeline) -> bool:
    """Load `--init`. Return whether to fit the standardization again instead of keeping theirs."""
    assert job.initial_weights
    class_axes = find_class_axes(job.build_pipeline, job.data.frame_length)
    job.initial_weights.load_into(pipeline, class_axes, job.data, job.split, job.spec)
    frames, metadata = sample_frames(job.data, job.split.training), job.initial_weights.metadata
    if not metadata or metadata.model_metadata.scaling.compute_gain(torch.from_numpy(frames)) == 1:
        return False
    if not job.spec.recipe.epochs:
        raise InputError(
            f"{job.initial_weights.source} was trained on frames at another level than "
            f"{job.data.label}'s. "
            "Score it with `amcbench evaluate --dataset`, which rescales them."
        )
    return bool((pipeline.standardise.deviation != 1).any())
