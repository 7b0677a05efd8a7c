"""The RadioML datasets, and a reader for any pickle with their layout."""

from functools import partial

from amcbench import Dataset, Reader, hookimpl
from amcbench_radioml.locate import locate_release
from amcbench_radioml.reader import accepts, load_release, read
from amcbench_radioml.releases import RELEASES
from amcbench_radioml.verification import get_standing


@hookimpl
def amcbench_datasets() -> list[Dataset]:
    return [
        Dataset(
            release.name,
            partial(load_release, release),
            release.description,
            locate=partial(locate_release, release),
            standing=partial(get_standing, release),
            faults=release.faults,
        )
        for release in RELEASES
    ]


@hookimpl
def amcbench_readers() -> list[Reader]:
    description = "A pickled {(class, SNR): frames}, or an archive of a RadioML file"
    return [Reader("radioml", accepts, read, description, {"member": ""})]
