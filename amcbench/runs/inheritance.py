"""Builds a job's pipeline, and collects the lineage of all weights that enter its run."""

import operator
from contextlib import suppress
from dataclasses import replace
from functools import reduce

from amcbench.data.lineage import Lineage
from amcbench.inference.weight_sources import find_file_sources, find_object_sources, track_sources
from amcbench.models.pipeline import Pipeline
from amcbench.models.user.importing import use_fixed_seed
from amcbench.runs.job import Job


def build_pipeline_with_lineage(job: Job) -> tuple[Pipeline, Lineage]:
    """Return a new pipeline and the lineage that it inherits, including that of `--init`.

    Raise `InputError` if a component brings in weights that have seen test frames.
    """
    with track_sources() as sources:
        pipeline = job.build_pipeline()
        objects: list[object] = [pipeline]
        for method in job.methods:
            with use_fixed_seed(), suppress(Exception):  # `create_trainer` reports a failure
                objects.append(method.build(len(job.data.index.classes), lambda: 8))
    for component in job.components:
        objects += component.code.referenced_objects if component.code else []
    sources |= find_file_sources(job.file_hashes) | find_object_sources(objects)
    if sources:
        is_cropped = job.spec.setting and job.spec.setting.length
        data = job.source.open() if is_cropped else job.data
        for name, lineage in sources.items():
            subject = f"The weights of {name}, which {job.label} loads,"
            lineage.require_unseen_test_frames(data, job.split, subject)
            sources[name] = replace(
                lineage, has_unknown_history=not lineage.is_verifiable(data.frame_length)
            )
    inherited = reduce(operator.or_, sources.values(), Lineage())
    if init := job.initial_weights:
        inherited |= replace(init.lineage, has_unknown_history=init.spec.outside)
    return pipeline, inherited


def replace_unmarked_record(job: Job) -> Job:
    """Schedule a run again if its record, from before 0.3.0, omits its outside weights."""
    sources = find_file_sources(job.file_hashes).values()
    record = job.read_record() if any(lineage.has_unknown_history for lineage in sources) else None
    if not record or record.outside_weights or (job.spec.init and job.spec.init.outside):
        return job
    return replace(job, replaced_finish_time=record.finished)
