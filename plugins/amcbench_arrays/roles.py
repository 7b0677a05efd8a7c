"""Identification of the arrays that hold the frames, labels, class names, SNRs and captures."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amcbench import InputError
from amcbench_arrays.stored import (
    StoredArray,
    UnreadableArray,
    get_squeezed_shape,
    is_real,
    is_text,
    read_squeezed,
)

# These patterns are matched against `normalize_name(name)`.
_FRAMES = r"x|(rx)?(iq)?(data(set)?|frames?|signals?|samples|waveforms?)?"
_IN_PHASE = r"(x|iq|data)?(i|re|real|inphase)(data|samples)?"
_QUADRATURE = r"(x|iq|data)?(q|im|imag|quadrature)(data|samples)?"
_LABELS = (
    r"y|cls|lbls?|targets?|(y|rx|frame)?onehot"
    r"|(frame|class|mod(ulation)?)?labels?\d?|(mod(ulation)?|class(es)?|label)(type|id|name)?s?"
    r"|modes?|signaltypes?"
)
_CLASSES = r"(class|label|mod(ulation)?|target)?(es|s|names|types|list)|categories|modulation"
_SNR = r"z|.*snr.*|signaltonoise(ratio)?(db)?"
_GROUPS = r"(capture|recording|group)(id|name|number|index)?s?"
SPLIT_PATTERN = r"(part|split|partition|subset|set)s?"
ROLE_PATTERNS = {"labels": _LABELS, "snr": _SNR, "groups": _GROUPS, "classes": _CLASSES}
"""The options that may name a sidecar file, and the pattern of their arrays' names."""
FRAME_KEY = r"idx|(frame|row)(idx|index|id|num(ber)?|n[or])?"
"""The headings of a column that says which frame each row of a table is about."""
FILE_KEY = r"file(name|path|id|number)?s?|paths?|fnames?"
CAPTURE_WORD = re.compile(r"(?i)capture|record|session|file|group|(?<![a-z])(rec|day)(?![a-z])")
"""Searched for in names that could identify captures. A match is a cause to ask the user."""
_MAX_SNR_DB = 100
_MAX_LISTED_ARRAYS = 12
# Matches a separate word, or the prefix or suffix of a camel-case name.
_SPLIT_TOKEN = re.compile(
    r"((?<![A-Za-z])|(?=[TV][a-z])|(?<=^[xyXY]))(?i:train(ing)?|val(id(ation)?)?|test(ing)?)(?![a-z])"
)
_SPLIT_NAMES = {"tr": "training", "va": "validation", "te": "test"}


def normalize_name(name: str) -> str:
    return re.sub(r".*[/@]|\.(npy|csv|pt|txt)$|[^a-z0-9]", "", name.lower())


def parse_split_name(name: str) -> tuple[str, str]:
    """Return the official split in a name like `X_train` or `Test/labels`, and the remainder."""
    match = _SPLIT_TOKEN.search(name)
    if not match:
        return "", name
    rest = re.sub(r"[\W_]*\0[\W_\0]*", "/", _SPLIT_TOKEN.sub("\0", name)).strip("/")
    return _SPLIT_NAMES[match[0][:2].lower()], rest


def has_frame_shape(array: StoredArray) -> bool:
    axes = get_squeezed_shape(array)
    if is_real(array):
        return len(axes) == 3 and 2 in axes
    return array.dtype.kind == "c" and len(axes) == 2


def is_one_frame(array: StoredArray) -> bool:
    axes = get_squeezed_shape(array)
    return len(axes) == 1 or (is_real(array) and len(axes) == 2 and 2 in axes)


@dataclass(frozen=True)
class ArrayCollection:
    arrays: Mapping[str, StoredArray]

    def describe_array(self, name: str) -> str:
        array = self.arrays[name]
        if isinstance(array, UnreadableArray):
            return f"{name!r} (unreadable)"
        return f"{name!r} {'text' if is_text(array) else array.dtype.name} {list(array.shape)}"

    def build_error(self, problem: str, hint: str) -> InputError:
        descriptions = [
            self.describe_array(name) for name in list(self.arrays)[:_MAX_LISTED_ARRAYS]
        ]
        if len(self.arrays) > _MAX_LISTED_ARRAYS:
            descriptions.append(f"{len(self.arrays) - _MAX_LISTED_ARRAYS} more")
        return InputError(f"{problem}. Found {', '.join(descriptions) or 'no arrays'}. {hint}")

    def match_names(self, pattern: str) -> list[str]:
        return [
            name
            for name in self.arrays
            if normalize_name(name) and re.fullmatch(pattern, normalize_name(name))
        ]

    def filter_names(
        self, predicate: Callable[[StoredArray], bool], names: list[str] | None = None
    ) -> list[str]:
        names = list(self.arrays) if names is None else names
        return [name for name in names if predicate(self.arrays[name])]

    def resolve_name(self, name: str) -> str:
        suffix_matches = [key for key in self.arrays if key.endswith(f"/{name}")]
        if name not in self.arrays and len(suffix_matches) != 1:
            raise self.build_error(f"no array or file is named {name!r}", "Choose one of these")
        name = name if name in self.arrays else suffix_matches[0]
        self._require_readable([name])
        return name

    def _require_readable(self, names: list[str]) -> None:
        for name in self.filter_names(lambda array: isinstance(array, UnreadableArray), names):
            read_squeezed(self.arrays[name])

    def select_one(self, names: list[str], description: str, option: str) -> str:
        if option in names:
            return option
        if len(names) == 1:
            return names[0]
        problem = (
            f"{' or '.join(map(repr, names[:_MAX_LISTED_ARRAYS]))} could be"
            if names
            else "nothing is"
        )
        hint = f"Name the array by adding :{option}=NAME to the path"
        if not names and option == "labels":
            hint += ", or the file that holds them with :labels=FILE"
        multidimensional_names = set(
            self.filter_names(lambda array: len(get_squeezed_shape(array)) > 1)
        ) - set(self.match_names(_LABELS))
        if not names and option == "iq" and not multidimensional_names:
            self._require_readable(list(self.arrays))
            hint = (
                "Give the file that holds real [n, 2, L] or complex [n, L] frames, or its directory"
            )
        raise self.build_error(f"{problem} {description}", hint)

    def match_frame_names(self) -> list[str]:
        return self.match_names(f"{_FRAMES}|{_IN_PHASE}|{_QUADRATURE}")

    def find_frames(self, requested: str) -> list[str]:
        """Return the name of the frame array, or the names of the I and Q arrays."""
        if requested:
            return [self.resolve_name(name) for name in requested.split("+", maxsplit=1)]
        name_matches = self.match_names(_FRAMES)
        candidates = self.filter_names(has_frame_shape, name_matches)
        in_phase, quadrature = (
            self.filter_names(
                lambda array: is_real(array) and len(get_squeezed_shape(array)) == 2,
                self.match_names(pattern),
            )
            for pattern in (_IN_PHASE, _QUADRATURE)
        )
        if not candidates and len(in_phase) == len(quadrature) == 1:
            return in_phase + quadrature
        if not candidates:
            self._require_readable(name_matches)
        wrong_shape_names = self.filter_names(
            lambda array: len(get_squeezed_shape(array)) > 1, name_matches
        )
        return [
            self.select_one(
                candidates or wrong_shape_names or self.filter_names(has_frame_shape),
                "the frames",
                "iq",
            )
        ]

    def find_labels(self, requested: str, frame_names: list[str]) -> str:
        if requested:
            return self.resolve_name(requested)
        lengths = set(get_squeezed_shape(self.arrays[frame_names[0]])) - {2}

        def is_per_frame(array: StoredArray) -> bool:
            return bool(lengths & set(get_squeezed_shape(array)))

        name_matches = [name for name in self.match_names(_LABELS) if name not in frame_names]
        candidates = self.filter_names(is_per_frame, name_matches)
        if not candidates:
            self._require_readable(name_matches)
        return self.select_one(candidates or name_matches, "the labels", "labels")

    def find_classes(self, requested: str, labels_name: str, num_frames: int) -> str | None:
        """Return the name of the array of class names for integer or one-hot labels, or None."""
        if requested:
            return None if requested == "none" else self.resolve_name(requested)
        name_matches = [name for name in self.match_names(_CLASSES) if name != labels_name]
        candidates = self.filter_names(
            lambda array: is_text(array) and get_squeezed_shape(array) not in ((), (num_frames,)),
            name_matches,
        )
        if not candidates:
            self._require_readable(name_matches)
        return self.select_one(candidates, "the class names", "classes") if candidates else None

    def find_groups(self, requested: str, used_names: list[str], num_frames: int) -> str | None:
        """Return the name of the array of per-frame capture IDs, or None."""
        if requested == "none":
            return None
        name_matches = (
            [self.resolve_name(requested)] if requested else self.match_capture_names(used_names)
        )
        candidates = self.filter_names(
            lambda array: get_squeezed_shape(array) == (num_frames,), name_matches
        )
        if requested and not candidates:
            raise InputError(
                f"{self.describe_array(requested)} does not have one value for each frame"
            )
        if not candidates:
            self._require_readable(name_matches)
        return self.select_one(candidates, "the captures", "groups") if candidates else None

    def match_capture_names(self, used_names: list[str]) -> list[str]:
        return [name for name in self.match_names(_GROUPS) if name not in used_names]

    def read_splits(self, used_names: list[str], num_frames: int) -> NDArray[Any] | None:
        """Return each frame's official split if a text array lists them, else None."""
        for name in self.filter_names(
            lambda array: is_text(array) and get_squeezed_shape(array) == (num_frames,),
            self.match_names(SPLIT_PATTERN),
        ):
            unique_values, codes = np.unique(read_squeezed(self.arrays[name]), return_inverse=True)
            split_names = [parse_split_name(value)[0] for value in unique_values]
            if name not in used_names and all(split_names):
                return np.array(split_names)[codes]
        return None

    def find_snr(self, requested: str, used_names: list[str], num_frames: int) -> str | None:
        if requested:
            return None if requested == "none" else self.resolve_name(requested)
        name_matches = [name for name in self.match_names(_SNR) if name not in used_names]
        per_frame_names = [
            name
            for name in self.filter_names(lambda array: get_squeezed_shape(array) == (num_frames,))
            if name not in used_names
        ]
        if candidates := [name for name in name_matches if name in per_frame_names]:
            return self.select_one(candidates, "the SNR", "snr")
        hint = "Add :snr=NAME to the path to use an array, or :snr=none to do without"
        for name in per_frame_names:
            values = read_squeezed(self.arrays[name])
            if is_real(values) and np.mean(np.abs(values) <= _MAX_SNR_DB) > 0.5:
                raise self.build_error(f"{name!r} could be the SNR", hint)
        if not name_matches:
            return None
        self._require_readable(name_matches)
        # A scalar applies to the whole file only if it is named snr or snr_db, not "num_snrs".
        if len(name_matches) == 1 and normalize_name(name_matches[0]) in ("snr", "snrdb"):
            return name_matches[0]
        raise self.build_error(
            f"{name_matches[0]!r} is named like the SNR but has no value for each frame", hint
        )
