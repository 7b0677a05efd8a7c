"""Metadata of each published dataset: file names, shape, download sources and known defects."""

import re
from dataclasses import dataclass

from amcbench_arrays import RML2018_CLASSES


@dataclass(frozen=True)
class DownloadSource:
    url: str
    file: str
    size: str
    checksum: str | None = None
    """Formatted as "algorithm:hex"."""


@dataclass(frozen=True)
class Fingerprint:
    """Sample statistics that are independent of the file format and the frame order."""

    cell: tuple[str, int]
    first_samples: tuple[tuple[float, ...], tuple[float, ...]]
    """The first I and Q samples of one frame of `cell`."""
    minimum: float
    maximum: float
    mean_power: float


@dataclass(frozen=True)
class Release:
    name: str
    description: str
    files: tuple[str, ...]
    """The published file names, the most common first."""
    pattern: str
    """Matches the names of renamed copies."""
    classes: tuple[frozenset[str], ...]
    """The classes of each edition."""
    snrs: range
    per_cell: int | dict[str, int]
    """Frames per class and SNR: one number for all classes, or a dict by class."""
    length: int
    origin: str
    """Where to obtain the file manually, for error messages."""
    faults: tuple[str, ...]
    checksums: tuple[str, ...] = ()
    file_bytes: int | None = None
    """If set, a file of another size is not hashed."""
    fingerprint: Fingerprint | None = None
    sources: tuple[DownloadSource, ...] = ()
    """Downloads to try, in order."""

    def matches_name(self, name: str) -> bool:
        return re.search(self.pattern, name, re.IGNORECASE) is not None


_TEN_CLASSES = frozenset(
    {"8PSK", "AM-DSB", "BPSK", "CPFSK", "GFSK", "PAM4", "QAM16", "QAM64", "QPSK", "WBFM"}
)
_ELEVEN_CLASSES = _TEN_CLASSES | {"AM-SSB"}
_DEEPSIG_URL = "https://www.deepsig.ai/datasets/"
_HUGGING_FACE_URL = "https://huggingface.co/datasets/FlowVortex/RML/resolve/main/"
_10A_PICKLE = "sha256:b29ccc25b00d0718cd3b70ffa9158662ec83f6d9b63ffd845c7bcbe3b3096e8c"
_10A_ARCHIVE = "sha256:7a1603dd61e557f45b6e113dc0c59be02a14509b77856c31bbb324a993f7974c"
_10A_ZENODO_PICKLE = "sha256:889ac64827e44224d2229acc870ca44e3b487e594d588de75372184c05a80b4a"
_10A_ZENODO_ARCHIVE = "md5:ffedb2c24e33b826d3d0df4aa8f32c1b"

RML10A = Release(
    "rml10a",
    "RadioML2016.10a: 11 classes, 20 SNR labels, 220,000 frames of 128 samples",
    files=(
        "RML2016.10a_dict.pkl",
        "RML2016.10a_dict.dat",
        "RML2016.10a_dict_optimized.pkl",
        "RML2016.10a.tar.bz2",
    ),
    pattern=r"(2016|rml)[\W_]?10a",
    classes=(_ELEVEN_CLASSES,),
    snrs=range(-20, 20, 2),
    per_cell=1000,
    length=128,
    origin=f"{_DEEPSIG_URL} or Kaggle (nolasthitnotomorrow/radioml2016-deepsigcom)",
    faults=(
        "The label is not the SNR: the true SNR is about twice the label, plus 5 to 22 dB by "
        "class. A model that is given the label can read the class from it.",
        "AM-SSB frames hold only noise, at every label.",
        "The audio is mostly silence, so most WBFM and AM-DSB frames are one bare carrier.",
        "Every transmission passes through the same fading, so training and test frames share "
        "a channel and absolute phase can be learnt.",
        "About 1% of the PSK, PAM and QAM frames fall in the filter's start-up and hold almost "
        "no signal.",
        "All analog frames are cut from one short clip of speech.",
    ),
    checksums=(_10A_PICKLE, _10A_ARCHIVE, _10A_ZENODO_PICKLE, _10A_ZENODO_ARCHIVE),
    fingerprint=Fingerprint(
        ("QPSK", 2),
        ((-0.00590147, -0.00234582), (-0.00779554, -0.00781637)),
        minimum=-0.15494554,
        maximum=0.16422912,
        mean_power=7.31717e-5,
    ),
    sources=(
        DownloadSource(
            "https://zenodo.org/records/18397070/files/RML2016.10a.tar.bz2?download=1",
            "RML2016.10a.tar.bz2",
            "213 MB",
            _10A_ZENODO_ARCHIVE,
        ),
        DownloadSource(
            _HUGGING_FACE_URL + "RML2016.10a_dict.pkl",
            "RML2016.10a_dict.pkl",
            "641 MB",
            _10A_PICKLE,
        ),
    ),
)

RML10B = Release(
    "rml10b",
    "RadioML2016.10b: 10 classes, 20 SNR labels, 1,200,000 frames of 128 samples",
    files=("RML2016.10b.dat", "RML2016.10b.tar.bz2"),
    pattern=r"(2016|rml)[\W_]?10b",
    classes=(_TEN_CLASSES,),
    snrs=range(-20, 20, 2),
    per_cell=6000,
    length=128,
    origin=f"{_DEEPSIG_URL} or Kaggle (marwanabudeeb/rml201610b)",
    faults=(
        "No checksum is published, so a copy can be plausible but never verified.",
        "It is a larger sibling of 2016.10a without AM-SSB. Expect that set's other faults: "
        "labels that are not the SNR, near-silent audio and one shared fading channel.",
    ),
    sources=(DownloadSource(_HUGGING_FACE_URL + "RML2016.10b.dat", "RML2016.10b.dat", "3.5 GB"),),
)

RML04C = Release(
    "rml04c",
    "RadioML2016.04C: 11 classes, 20 SNR labels, 162,060 overlapping frames of 128 samples",
    files=("2016.04C.multisnr.pkl", "2016.04C.multisnr.tar.bz2"),
    pattern=r"(2016|rml)[\W_]?04c",
    classes=(_ELEVEN_CLASSES,),
    snrs=range(-20, 20, 2),
    per_cell={
        **dict.fromkeys(("BPSK", "CPFSK", "GFSK"), 1247),
        **dict.fromkeys(("AM-DSB", "AM-SSB"), 705),
        **dict.fromkeys(("PAM4", "QPSK"), 622),
        "8PSK": 413,
        "QAM16": 310,
        "QAM64": 206,
        "WBFM": 779,
    },
    length=128,
    origin=_DEEPSIG_URL,
    faults=(
        "Neighbouring frames share half their samples. amcbench splits each stream in time, so "
        "its scores do not compare with those of papers that split the frames at random.",
        "The frames are not scaled, so their power gives away the SNR label and often the class.",
        "The classes differ in size by a factor of six.",
        "No checksum is known, so a copy can be plausible but never verified.",
    ),
)

RML22 = Release(
    "rml22",
    "RML22: 10 or 11 classes, 21 SNR labels, 2,000 frames of 128 samples for each pair",
    files=("RML22.01A", "RML22.01A.pkl", "RML22.pickle.01A"),
    pattern=r"rml[\W_]?(20)?22",
    classes=(_TEN_CLASSES, _ELEVEN_CLASSES),
    snrs=range(-20, 22, 2),
    per_cell=2000,
    length=128,
    origin="https://github.com/venkateshsathya/RML22",
    faults=(
        "Copies with 10 and with 11 classes circulate, and their scores are not comparable.",
        "No checksum is known, so a copy can be plausible but never verified.",
    ),
)

# No `sources`: 21 GB is too large for an automatic download.
RML2018 = Release(
    "rml2018",
    "RadioML 2018.01A: 24 classes, 26 SNR labels, 2,555,904 frames of 1,024 samples",
    files=("GOLD_XYZ_OSC.0001_1024.hdf5",),
    pattern=r"gold_xyz_osc|2018[\W_]?01[\W_]?(a|osc)|(rml|radioml)[\W_]?2018",
    classes=(frozenset(RML2018_CLASSES),),
    snrs=range(-20, 32, 2),
    per_cell=4096,
    length=1024,
    origin=(
        f"{_DEEPSIG_URL}, Kaggle (pinxau1000/radioml2018) or "
        f"{_HUGGING_FACE_URL}GOLD_XYZ_OSC.0001_1024.hdf5 (21 GB)"
    ),
    faults=(
        "The classes.txt that comes with it is in the wrong order. amcbench uses the corrected "
        "order, so per-class results differ from those of work that trusted that file.",
    ),
    # As two public projects report them.
    checksums=("sha256:e3dd0bef66a3426959ee66a1709a8c0a95d4f8395d18aaf6f1214bdbc763bd38",),
    file_bytes=21_449_148_312,
)

RELEASES = (RML10A, RML10B, RML04C, RML22, RML2018)
