"""The classes, SNRs and captures that the paths of a dataset's files encode."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from amcbench import InputError
from amcbench_arrays.roles import CAPTURE_WORD

_NUMBER = r"[-+]?\d+(?:\.\d+)?"
_TAGGED_SNR = re.compile(
    rf"(?i)[_ ]?(?:snr[_= ]?(?P<snr>{_NUMBER})(?:[_ ]?db)?|(?<![^/_ ])(?P<db>{_NUMBER})[_ ]?db)"
)
_UNTAGGED_SNR = re.compile(rf"_?(?<![^/_])(?P<snr>(?P<db>{_NUMBER}))(?![^/_])")
PATH_COLUMN = r"level\d+|stem|prefix|file"
"""The values of `:labels` and `:groups` that select a column of `parse_path_columns`."""
PathColumns = dict[str, Sequence[str]]


def extract_snrs(files: list[str]) -> tuple[list[str], list[float] | None]:
    """Return paths such as BPSK_4dB, snr_4/BPSK or BPSK/-4 without their SNRs, and the SNRs."""
    for pattern in _TAGGED_SNR, _UNTAGGED_SNR:
        matches = [match for name in files if (match := pattern.search(name))]
        snrs = [float(match["snr"] or match["db"]) for match in matches]
        # Untagged numbers may be file indices, so they count as SNRs only if one is negative.
        if len(matches) == len(files) and (pattern is _TAGGED_SNR or min(snrs) < 0):
            remainders = (pattern.sub("", name, count=1).split("/") for name in files)
            return ["/".join(filter(None, segments)) for segments in remainders], snrs
    return files, None


def parse_path_columns(paths: list[str]) -> PathColumns:
    """Return each directory level that varies, the stems, and the stems without a final number."""
    levels = zip_longest(*(path.split("/")[:-1] for path in paths), fillvalue="")
    varying_levels = [level for level in levels if len(set(level)) > 1]
    stems = [path.rpartition("/")[2] for path in paths]
    return {
        **{f"level{number}": level for number, level in enumerate(varying_levels, 1)},
        "stem": stems,
        "prefix": [re.sub(r"[\W_]*\d+$", "", stem) for stem in stems],
    }


def get_path_classes(columns: PathColumns) -> Sequence[str]:
    """Return each file's class if only one part of the paths could name it, or else raise."""
    stems, prefixes = columns["stem"], columns["prefix"]
    candidates = [name for name in columns if name.startswith("level")]
    if not candidates and (matlab_classes := _parse_matlab_example_stems(stems)):
        return matlab_classes
    # Prefixes could be classes if there are several, and each has several stems or directories.
    locations = zip(prefixes, *(columns[name] for name in candidates or ["stem"]), strict=True)
    counts = Counter(prefix for prefix, *_ in set(locations))
    if len(counts) > 1 and min(counts.values()) > 1:
        candidates += ["stem"] if stems == prefixes else ["prefix", "stem"]
    name, *other_names = candidates or ["stem"]
    if not other_names and not all(map(CAPTURE_WORD.search, columns[name])):
        if "" in columns[name]:
            raise InputError(
                f"the file {stems[columns[name].index('')]!r} is in no class directory. Move it "
                "into one, or out of the dataset"
            )
        return columns[name]
    choices = ", ".join(
        f":labels={name} ({format_examples(columns[name])})"
        for name in dict.fromkeys([*candidates, "stem"])
    )
    raise InputError(
        f"the files have no labels, and their paths do not say which part is the class. Add "
        f"{choices} or :labels=FILE to the path"
    )


def format_examples(values: Sequence[str]) -> str:
    first, *others = sorted(set(values))
    return ", ".join([repr(first), *map(repr, others[:1]), *["..."] * (len(others) > 1)])


def _parse_matlab_example_stems(stems: Sequence[str]) -> list[str]:
    # MATLAB's example writes framePAM4001.mat to framePAM41000.mat: use the shortest prefix.
    names = [match[1] for stem in stems if (match := re.fullmatch("frame(.+)001", stem))]
    pattern = re.compile(rf"frame({'|'.join(map(re.escape, sorted(names, key=len)))})\d+")
    classes = [match[1] for stem in stems if (match := pattern.fullmatch(stem))]
    return classes if names and len(classes) == len(stems) else []
