"""HTTP transfer into a partial file, with retries and resumption."""

import sys
import time
from collections.abc import Iterator
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from urllib3 import Retry

MAX_RETRIES = 5
BACKOFF_SECONDS = 1.0
_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 18


def fetch_url(url: str, partial_path: Path) -> None:
    """Append the rest of `url` to `partial_path`, which a failure leaves for the next call."""
    # urllib3 retries a request until the response headers arrive, and the loop below thereafter.
    retry = Retry(
        MAX_RETRIES,
        connect=1,
        backoff_factor=BACKOFF_SECONDS,
        status_forcelist=(429, 500, 502, 503, 504),
        raise_on_status=False,
        retry_after_max=300,
    )
    validator_path = partial_path.with_suffix(".validator")
    with requests.Session() as session:
        session.headers["User-Agent"] = f"amcbench/{version('amcbench')}"
        session.headers["Accept-Encoding"] = "identity"  # so that Range counts the stored bytes
        for scheme in "http://", "https://":
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        partial_path.touch()
        max_size, num_failures = partial_path.stat().st_size, 0
        while True:
            with _request_remainder(session, url, partial_path, validator_path) as response:
                try:
                    _write_body(response, partial_path, validator_path)
                    break
                except requests.RequestException:
                    size = partial_path.stat().st_size
                    num_failures = 0 if size > max_size else num_failures + 1
                    max_size = max(max_size, size)
                    if num_failures >= MAX_RETRIES:
                        raise
            time.sleep(BACKOFF_SECONDS * 2**num_failures)
    validator_path.unlink()


def _request_remainder(
    session: requests.Session, url: str, partial_path: Path, validator_path: Path
) -> requests.Response:
    """Request the bytes after `partial_path`. The server sends all of a file that has changed."""
    offset, headers = partial_path.stat().st_size, {}
    if offset and validator_path.is_file():
        headers["Range"] = f"bytes={offset}-"
        if validator := validator_path.read_text():
            headers["If-Range"] = validator
    response = session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
    if headers and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        response.close()
        response = session.get(url, stream=True, timeout=_TIMEOUT_SECONDS)
    response.raise_for_status()
    return response


def _write_body(response: requests.Response, partial_path: Path, validator_path: Path) -> None:
    is_resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
    with partial_path.open("ab" if is_resumed else "wb") as file:
        if not is_resumed:
            headers = response.headers
            validator_path.write_text(headers.get("ETag") or headers.get("Last-Modified", ""))
        file.writelines(_iter_chunks_with_progress(response, file.tell()))


def _iter_chunks_with_progress(response: requests.Response, offset: int) -> Iterator[bytes]:
    """Yield the body, and show a progress bar or, without a terminal, a line every 10%."""
    length = int(response.headers.get("Content-Length", 0))
    total = offset + length if length else None
    columns = BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=total, completed=offset)
        for chunk in response.iter_content(_CHUNK_BYTES):
            yield chunk
            previous_offset, offset = offset, offset + len(chunk)
            bar.update(task, completed=offset)
            if bar.disable and total and 10 * offset // total > 10 * previous_offset // total:
                print(f"{10 * (10 * offset // total)}% of {total / 1e6:,.0f} MB", file=sys.stderr)
