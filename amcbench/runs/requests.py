"""Stores which code a command requested, so that tables show that version."""

from collections.abc import Sequence
from dataclasses import replace

from amcbench.leaderboard.tables import build_tables
from amcbench.records.record import RunRequest
from amcbench.records.store import Store, StoredResults
from amcbench.runs.job import Job


def save_requests(jobs: Sequence[Job], store: Store) -> StoredResults:
    """Add a request for each job to the stored results, and save them if that changes a row."""
    stored = store.read_results()
    finished_keys, timestamp = {run.key for run in stored.records}, stored.get_next_timestamp()
    # A record replaces the request that was saved while its run was unfinished.
    completed_keys = finished_keys & {job.spec.key for job in jobs}
    for request in [*stored.requests]:
        if request.spec and request.key in completed_keys:
            store.get_request_path(request.spec, request).unlink(missing_ok=True)
            stored.requests.remove(request)
    requests = [
        RunRequest(
            key=job.spec.key,
            asked=timestamp,
            model=job.get_model_info(),
            spec=None if job.spec.key in finished_keys else job.spec,
        )
        for job in jobs
    ]
    updated = replace(stored, requests=[*stored.requests, *requests])
    if _describe_rows(updated) == _describe_rows(stored):
        return stored
    for job, request in zip(jobs, requests, strict=True):
        store.save_request(job.spec, request)
    return updated


def _describe_rows(results: StoredResults) -> dict[str, object]:
    return {
        run.key: (
            row.model.label,
            row.model.description,
            {alias.id for component in row.components for alias in component.aliases},
        )
        for table in build_tables(results)
        for row in table.rows + table.variants
        for run in row.runs
    }
