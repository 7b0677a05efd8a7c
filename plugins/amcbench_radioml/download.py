"""Atomic, verified download of a release into the cache."""

import hashlib
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from amcbench import InputError, cache_dir, locked
from amcbench_radioml.reader import accepts
from amcbench_radioml.releases import DownloadSource, Release
from amcbench_radioml.verification import compute_checksum

_LICENSE_NOTICE = (
    "RadioML is DeepSig's work, licensed under CC BY-NC-SA 4.0: credit DeepSig, use it for "
    "non-commercial purposes only, and share what you derive from it on the same terms."
)


def get_download_directory() -> Path:
    return cache_dir() / "downloads"


def download_release(release: Release) -> Path:
    if not release.sources:
        raise _build_missing_error(release, "amcbench does not download it")
    if os.environ.get("AMCBENCH_OFFLINE", "") not in ("", "0"):
        raise _build_missing_error(release, "AMCBENCH_OFFLINE forbids downloading it")
    directory = get_download_directory()
    failures = []
    wait_message = f"Waiting for another amcbench command that is downloading {release.name}."
    with locked(directory / f".{release.name}.lock", wait_message):
        for source in release.sources:  # another process may have downloaded it
            if (directory / source.file).is_file():
                return directory / source.file
        print(_LICENSE_NOTICE, file=sys.stderr)
        for source in release.sources:
            try:
                path = _download_file(source, directory / source.file)
            except (OSError, ValueError) as error:
                failures.append(f"{urlsplit(source.url).hostname}: {_describe_failure(error)}")
            else:
                _remove_partial_files(release, directory)
                return path
    raise _build_missing_error(release, f"the download failed ({'; '.join(failures)})")


def _remove_partial_files(release: Release, directory: Path) -> None:
    for source in release.sources:
        for path in directory.glob(f".{source.file}.*"):
            path.unlink()


def _build_missing_error(release: Release, reason: str) -> InputError:
    return InputError(
        f"No copy of {release.name} was found, and {reason}.\n"
        f"Get {release.files[0]}, or its archive, from {release.origin}.\n"
        f"Put it in the current directory or in {get_download_directory()}, or give its path with "
        "--data.\n"
        "--dataset synth10a is generated on this machine and needs no file."
    )


def _describe_failure(error: Exception) -> str:
    import requests

    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code}"
    if isinstance(error, requests.RequestException):
        return "the connection failed or broke off; the same command resumes it"
    return str(error)


def _download_file(source: DownloadSource, target: Path) -> Path:
    from amcbench_radioml.transfer import fetch_url  # lazy import, for the start-up time

    print(f"Downloading {source.size} from {source.url} to {target}", file=sys.stderr)
    # The name depends only on the source, so that a later command resumes the transfer.
    url_hash = hashlib.sha256(source.url.encode()).hexdigest()[:8]
    partial_path = target.with_name(f".{target.name}.{url_hash}.part")
    fetch_url(source.url, partial_path)
    try:
        if (
            source.checksum
            and compute_checksum(partial_path, source.checksum.split(":")[0]) != source.checksum
        ):
            raise ValueError("the file has the wrong checksum")
        if not accepts(partial_path):
            raise ValueError("the response is not a pickle or an archive")
    except ValueError:
        partial_path.unlink()
        raise
    return partial_path.replace(target)
