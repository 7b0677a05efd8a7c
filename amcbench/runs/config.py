"""The options of `amcbench run`, from the command line, Python or a `--config` file.

This module does not import torch, because `amcbench --help` reads its defaults.
"""

import math
import os
import re
import shutil
import time
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from amcbench.plugin.components import Frames
from amcbench.plugin.recipe import Recipe
from amcbench.runs.paths import rebase_paths
from amcbench.utils.errors import InputError, suggest_name
from amcbench.utils.options import unwrap_numpy_scalar

DEFAULT_OUT, DEFAULT_DEVICE, DEFAULT_SPLIT = "leaderboard", "auto", "8:1:1"
DEFAULT_DATASET, DEFAULT_MODELS = "synth10a", "tcn_gru,mcldnn"
_PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
_COMMAND_WIDE_FIELDS = {
    *("out", "force", "device", "jobs", "threads", "timing", "figures"),
    *("fast_step", "tensorboard", "time_limit", "dry_run"),
}


@dataclass(frozen=True)
class Cluster:
    """The SLURM resources that each job requests."""

    partition: str | None = None
    gpus: int = 1
    minutes: int = 240
    memory_gb: int = 8

    def __post_init__(self) -> None:
        # These values are written into the #SBATCH lines of a shell script.
        if self.partition is not None and not re.fullmatch(r"[\w.,+:@/-]+", str(self.partition)):
            raise InputError(f"--partition must be a partition's name, not {self.partition!r}.")
        for name in "gpus", "minutes", "memory_gb":
            if not re.fullmatch(r"[\d.]+", str(value := getattr(self, name))):
                raise InputError(f"{name} must be a non-negative number, not {value!r}.")

    def require_slurm(self) -> None:
        try:
            import submitit  # noqa: F401
        except ImportError as error:
            raise InputError(
                '--slurm needs submitit. Install it with: pip install "submitit>=1.5"'
            ) from error
        if not shutil.which("sbatch"):
            raise InputError("--slurm needs sbatch. Run the command on the cluster's login node.")


class RunConfig(msgspec.Struct, frozen=True, kw_only=True):
    """One experiment. Each field is the option of `amcbench run` with the same name.

    Fields typed `Any` accept Python objects as well as text. `plan_jobs` validates those.
    """

    # What to train.
    models: Any = None
    dataset: Any = None
    paper: str | None = None
    data: Path | None = None
    preprocess: Any = ()
    method: Any = ()
    recipe: str | Recipe = "paper"
    epochs: Annotated[int, msgspec.Meta(ge=0)] | None = None
    tune: Any = ()
    init: str | None = None
    freeze: bool = False
    seeds: Any = 1
    split: str = DEFAULT_SPLIT
    per_cell: _PositiveInt | None = None
    train_fraction: Any = None
    train_snr: Any = None
    classes: Any = None
    length: Any = None
    precision: str = "auto"

    # Where and how to run. These are the same for all experiments of one command.
    out: Path = Path(DEFAULT_OUT)
    force: bool = False
    dry_run: bool = False
    time_limit: Annotated[float, msgspec.Meta(gt=0)] | None = None
    """In minutes from `start_time`."""
    device: str = DEFAULT_DEVICE
    fast_step: bool = True
    jobs: _PositiveInt | None = None
    """The number of concurrent runs. None lets the scheduler choose."""
    threads: _PositiveInt | None = None
    slurm: Cluster | None = None
    timing: bool = True
    figures: bool = True
    tensorboard: bool = False
    start_time: float = msgspec.field(default_factory=time.time)
    """Not an option: the Unix time at which the command started."""

    def __post_init__(self) -> None:
        if not isinstance(self.dataset, str | os.PathLike | Frames | tuple | None):
            raise InputError(
                "dataset must be a name, a path, Frames or (iq, labels, snr), "
                f"not {type(self.dataset).__name__}."
            )
        if self.paper is not None and self.models is not None:
            raise InputError("--paper selects its own models. Leave out --models or --paper.")
        if self.freeze and not self.init:
            raise InputError("--freeze keeps the weights that --init names. Give both.")
        if self.slurm and self.device != "auto":
            raise InputError(f"With --slurm, replace --device {self.device} by --gpus 1 or 0.")
        if self.slurm and self.deadline < math.inf:
            raise InputError("SLURM jobs resume automatically. Leave out --time-limit.")

    @property
    def deadline(self) -> float:
        return self.start_time + 60 * (self.time_limit or math.inf)

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> "RunConfig":
        """Validate `options`, and raise `InputError` for the first invalid value."""
        values = {name: unwrap_numpy_scalar(value) for name, value in options.items()}
        if isinstance(values.get("init"), os.PathLike):
            values["init"] = os.fspath(values["init"])
        try:
            return msgspec.convert(values, cls, dec_hook=lambda _, path: Path(path))
        except msgspec.ValidationError as error:
            if isinstance(error.__cause__, InputError):
                raise error.__cause__ from None
            reason, _, location = str(error).partition(" - at `$.")
            name = location.rstrip("`").partition(".")[0]
            raise InputError(f"{name} cannot be {values.get(name)!r}. {reason}.") from error


_FILE_KEYS = [name for name in RunConfig.__struct_fields__ if name not in ("slurm", "start_time")]


@contextmanager
def load_run_configs(
    config: str | os.PathLike[str] | None = None, **options: Any
) -> Iterator[list[RunConfig]]:
    """Yield a `RunConfig` for each experiment in the TOML file `config`, or one without a file.

    The `options` that are not None override the file. Inside the block, the working directory
    is the file's, because its paths are relative to it.
    """
    overrides = {name: value for name, value in options.items() if value is not None}
    if config is None:
        yield [RunConfig.from_dict(overrides)]
        return
    overrides = rebase_paths(overrides, Path(config).parent)
    configs = [RunConfig.from_dict(table | overrides) for table in _read_experiments(Path(config))]
    with chdir(Path(config).parent):
        yield configs


def _read_experiments(path: Path) -> list[dict[str, Any]]:
    """Merge the top-level keys into each `[[run]]` table. A file without one is one experiment."""
    try:
        defaults = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError as error:
        raise InputError(f"There is no file {path}. Check the path given to --config.") from error
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from error
    tables = defaults.pop("run", [{}])
    tables = [tables] if isinstance(tables, dict) else tables
    if not (isinstance(tables, list) and {*map(type, tables)} == {dict}):
        raise InputError(f"In {path}, begin each experiment with a line [[run]].")
    defaults, experiments = _normalize_keys(defaults, [*_FILE_KEYS, "run"], str(path)), []
    for number, table in enumerate(tables, 1):
        options = _normalize_keys(table, _FILE_KEYS, f"[[run]] {number} of {path}")
        for name in options.keys() & _COMMAND_WIDE_FIELDS:
            raise InputError(f"{name} applies to all experiments. Move it to the top of {path}.")
        experiments.append(defaults | options)
    if not any(experiments):
        raise InputError(f'{path} holds no options. Add some, such as models = "mcldnn".')
    return experiments


def _normalize_keys(table: dict[str, Any], valid_keys: list[str], location: str) -> dict[str, Any]:
    """Replace the dashes in keys by underscores, and reject unknown and duplicate keys."""
    options = {key.replace("-", "_"): value for key, value in table.items()}
    for key in table:
        if key.replace("-", "_") not in valid_keys:
            hint = suggest_name(key, valid_keys)
            raise InputError(f"{location} has the unknown key '{key}'. {hint}")
    if len(options) < len(table):
        raise InputError(f"{location} has a key twice, with a dash and an underscore. Keep one.")
    return options
