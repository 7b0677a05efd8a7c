"""User-facing error types, message formatting and logging."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """Invalid usage or input. The message names the cause and the fix; commands exit with 2."""


class NoResultsError(InputError):
    """Raised when `--out` contains no finished run."""


class ContractError(Exception):
    """A model or preprocessor violates its interface. The message names the cause and the fix."""


def format_error(error: BaseException) -> str:
    """Format `error` on one line, prefixed by its type unless it is a user-facing error."""
    text = " ".join(str(error).split())
    if isinstance(error, InputError | ContractError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the candidate closest to `name`, or lists all candidates."""
    names = sorted(candidates)
    by_lowercase = {candidate.lower(): candidate for candidate in names}
    file_matches = [candidate for candidate in names if candidate.endswith(f".py:{name}")]
    if matches := file_matches or get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.5):
        return f"Did you mean '{by_lowercase.get(matches[0], matches[0])}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
