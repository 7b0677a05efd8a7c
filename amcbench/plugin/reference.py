"""The `[FILE.py:]NAME[#TAG][:option=value...]` notation that refers to a component."""

import os
import re
from dataclasses import dataclass
from typing import Self

from amcbench.utils.options import join_options, split_options

TAG_LENGTH = 6
_TAGGED_NAME_PATTERN = re.compile(rf"(.+)#([0-9a-f]{{{TAG_LENGTH}}})", re.DOTALL)
_PLUS_SEPARATOR = re.compile(r"\+(?=[A-Za-z_.~/<])")  # does not match the sign in 1e+3


@dataclass(frozen=True)
class ComponentReference:
    """A model, preprocessor, method or initial weights: its source, its name and its options."""

    file: str
    """The Python file that defines it, as typed. Empty for a plugin's component or an object."""
    name: str
    """Empty if the text is only `FILE.py`."""
    options: dict[str, str]
    """Each option's value, as typed."""
    tag: str = ""
    """A hash of its origin, which distinguishes components whose files and names are equal."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Split `text` into its fields, without accessing the file system."""
        target, options = split_options(text)
        match = _TAGGED_NAME_PATTERN.fullmatch(target)
        target, tag = match.groups() if match else (target, "")
        stem, separator, name = target.rpartition(".py:")
        if separator:
            return cls(f"{stem}.py", name, options, tag)
        return cls(target, "", options) if target.endswith(".py") else cls("", target, options, tag)

    def __str__(self) -> str:
        return join_options(self.qualified_name + f"#{self.tag}" * bool(self.tag), self.options)

    @property
    def qualified_name(self) -> str:
        """`FILE.py:NAME` or `NAME`, without the options."""
        return ":".join(filter(None, (self.file, self.name)))

    @property
    def label(self) -> str:
        """`NAME:option=value`, without the file."""
        return join_options(self.name, self.options)


def split_label(text: str) -> list[str]:
    """Split `text` at each plus sign that is not in the path of an existing file."""
    segments: list[str] = []
    for segment in _PLUS_SEPARATOR.split(text):
        file = ComponentReference.parse(segment).file
        for start in range(len(segments) if file else 0):
            if os.path.isfile(os.path.expanduser("+".join([*segments[start:], file]))):  # noqa: PTH111, PTH113
                segment, segments = "+".join([*segments[start:], segment]), segments[:start]
                break
        segments.append(segment)
    return segments
