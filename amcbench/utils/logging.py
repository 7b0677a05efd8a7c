"""The `amcbench` logger, and formatting of text for the terminal."""

import logging
import sys

log = logging.getLogger("amcbench")


class _StderrHandler(logging.Handler):
    # `sys.stderr` is looked up for each record, because live progress bars replace it.
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Log INFO and above to stderr, unless the `amcbench` logger already has a handler."""
    if not log.handlers:
        log.addHandler(_StderrHandler())
        log.setLevel(logging.INFO)
        log.propagate = False


def sanitize_text(text: str) -> str:
    """Replace line breaks and terminal control characters in `text`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in text)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
