from pathlib import Path

import pytest

from amcbench import InputError, api
from amcbench.plugin.reference import ComponentReference, split_label
from amcbench.runs.config import load_run_configs
from amcbench.utils.options import split_options
from toys import make_tones


def test_command_line_paths_are_relative_to_the_working_directory(workspace):
    Path("exp").mkdir()
    Path("exp/p.toml").write_text("epochs = 1")
    for name in "exp/nets.py", "exp/tones.npz", "exp/w.pt", "w.pt":
        Path(name).touch()
    options = {
        "models": "cnn2:view=ap,nets.py:Small:depths=[1,2]:weights=w.pt",
        "preprocess": [Path("nets.py:front")],
        "method": "none,flip+nets.py:loss",
        "dataset": "tones.npz:snr=none",
        "init": "w.pt",
    }
    with load_run_configs("exp/p.toml", **options) as (config,):
        texts = config.models[1], config.preprocess[0], split_label(config.method[1])[1]
        references = list(map(ComponentReference.parse, texts))
        dataset, dataset_options = split_options(config.dataset)
        paths = [reference.file for reference in references]
        paths += [references[0].options["weights"], dataset, config.init]
        assert [Path(path).resolve() for path in paths] == [
            workspace / name for name in (*["nets.py"] * 3, "w.pt", "tones.npz", "w.pt")
        ]
    assert (config.models[0], config.method[0]) == ("cnn2:view=ap", "none")
    assert (references[0].options["depths"], dataset_options) == ("[1,2]", {"snr": "none"})


@pytest.mark.parametrize("text", ["", "# models = 'cnn2'", "[[run]]"])
def test_empty_config_is_rejected(workspace, text):
    Path("p.toml").write_text(text)
    with pytest.raises(InputError, match="holds no options"):
        api.run(config="p.toml", dry_run=True)


@pytest.mark.parametrize(
    "resources", [{"partition": "gpu\necho x"}, {"partition": "a b"}, {"memory_gb": "8\necho x"}]
)
def test_cluster_rejects_text_that_would_leave_its_sbatch_line(resources):
    with pytest.raises(InputError, match="must be"):
        api.Cluster(**resources)


@pytest.mark.parametrize("first", ["other.npz", "tones.npz"])
def test_repeated_config_starts_from_the_same_weights(workspace, first):
    """The last experiment adds a row that `init` would prefer, or could not tell apart."""
    make_tones(seed=1).save("other.npz")
    make_tones(seed=2).save("third.npz")
    Path("p.toml").write_text(
        'models = "nets.py:Small"\nrecipe = "short"\nepochs = 1\ntiming = false\nfigures = false\n'
        f'[[run]]\ndataset = "{first}"\n'
        '[[run]]\ndataset = "tones.npz"\ninit = "nets.py:Small"\n'
        '[[run]]\ndataset = "third.npz"\n'
    )
    api.run(config="p.toml", device="cpu", fast_step=False)
    assert api.run(config="p.toml", device="cpu", dry_run=True).state.tolist() == ["finished"] * 3
