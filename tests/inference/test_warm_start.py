from pathlib import Path

import numpy as np
import pytest
import torch

from amcbench import InputError, api
from amcbench.api import RunError
from toys import make_tones

SMALL = "nets.py:Small"
RUN_OPTIONS = {"recipe": "short", "timing": False, "figures": False}


@pytest.fixture
def trained(workspace):
    api.run(SMALL, "tones.npz", **RUN_OPTIONS)
    return api.load(SMALL)


def test_load_outputs_and_split_agree_with_the_record(trained):
    arrays, split, outputs = make_tones(), api.split("tones.npz"), api.outputs(SMALL, "tones.npz")
    assert sorted(np.concatenate(split)) == list(range(600))
    assert sorted(outputs.index) == list(split.test)
    test_arrays = arrays.select_frames(outputs.index)
    with torch.no_grad():
        assert np.allclose(trained(torch.tensor(test_arrays.iq)), outputs.logits, atol=1e-5)
        head_logits = 100 * trained.network.head(torch.tensor(outputs.embeddings))
    assert np.allclose(head_logits, outputs.logits, atol=1e-4)
    assert np.array_equal(np.array(outputs.classes)[outputs.labels], test_arrays.labels)
    assert np.array_equal(outputs.snr, test_arrays.snr)
    assert np.mean(outputs.logits.argmax(1) == outputs.labels) == trained.record.test.accuracy


def test_init_with_zero_epochs_keeps_accuracy_and_marks_external_weights(trained, records):
    torch.save(trained.state_dict(), "whole.pt")
    for init in SMALL, "whole.pt":
        row = api.run(SMALL, "tones.npz", init=init, epochs=0, **RUN_OPTIONS).iloc[0]
        assert row.accuracy == trained.record.test.accuracy
    outside_by_source = {
        init_spec["options"]["from"][:5]: init_spec.get("outside")
        for record in records()
        if (init_spec := record["spec"]["init"])
    }
    assert outside_by_source == {"tones": None, "whole": True}
    assert f"{SMALL}+init:from=whole.pt" in set(api.leaderboard(figures=False).model)


def test_init_loads_a_nested_data_parallel_checkpoint(workspace):
    model = api.build(SMALL, classes=3, length=32).eval()
    state = {f"module.{name}": value for name, value in model.network.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state, "optimizer": {}}, "last.ckpt")
    api.run(SMALL, "tones.npz", init="last.ckpt", epochs=0, **RUN_OPTIONS)
    frames = torch.tensor(make_tones().iq[:9])
    assert torch.allclose(api.load(f"{SMALL}+init")(frames), model(frames))
    torch.save(model.network.layers, "module.pt")
    with pytest.raises(InputError, match="state_dict"):
        api.run(SMALL, "tones.npz", init="module.pt", **RUN_OPTIONS)
    with pytest.raises(RunError, match=r"layers.0.bias is \[8\]"):
        api.run(f"{SMALL}:width=4", "tones.npz", init="last.ckpt", **RUN_OPTIONS)


def test_init_resets_the_last_layer_for_other_classes(trained):
    other = make_tones(seed=1)
    other.labels = np.char.upper(other.labels)
    frozen_options = RUN_OPTIONS | {"recipe": "short:lr=1e-9"}
    with pytest.raises(RunError, match="other classes"):
        api.run(None, other.save("other.npz"), init=SMALL, epochs=0, **RUN_OPTIONS)
    api.run(None, "other.npz", init=SMALL, epochs=1, **frozen_options)
    tuned = api.load(f"{SMALL}+init").network
    assert torch.allclose(tuned.layers[0].weight, trained.network.layers[0].weight, atol=1e-6)
    assert not torch.allclose(tuned.head.weight, trained.network.head.weight, atol=1e-3)


def test_init_rejects_weights_trained_on_test_frames_transitively(trained):
    (weights,) = Path("leaderboard/checkpoints").glob("*.safetensors")
    for init, extra_options in (SMALL, {}), (weights, {"length": 16}):
        with pytest.raises(InputError, match="of the test frames"):
            api.run(SMALL, "tones.npz", init=init, split="6:2:2", **RUN_OPTIONS | extra_options)
    api.run(SMALL, make_tones(seed=1).save("other.npz"), init=SMALL, epochs=1, **RUN_OPTIONS)
    with pytest.raises(InputError, match="of the test frames"):
        api.run(None, "tones.npz", init=f"{SMALL}+init", split="6:2:2", **RUN_OPTIONS)


def test_init_with_zero_epochs_restores_and_requires_the_same_preprocessors(workspace):
    Path("front.py").write_text("from torch import nn\nMix = lambda: nn.Conv1d(2, 2, 1)")
    accuracy = api.run(SMALL, "tones.npz", preprocess="front.py:Mix", **RUN_OPTIONS).accuracy[0]
    row = api.run(None, "tones.npz", init=f"{SMALL}+Mix", epochs=0, seeds=3, **RUN_OPTIONS).iloc[0]
    assert (row.model, row.accuracy, row.seeds) == (f"{SMALL}+Mix+init", accuracy, 1)
    assert "had seen 540 frames" in Path("leaderboard/README.md").read_text()
    with pytest.raises(RunError, match=r"also holds preprocessors.*preprocessors Mix, not none"):
        api.run(SMALL, "tones.npz", init=f"{SMALL}+front.py:Mix", epochs=0, **RUN_OPTIONS)


def test_init_from_longer_frames_is_refused_for_prefixes_and_otherwise_marked(trained):
    arrays, options = make_tones(), RUN_OPTIONS | {"init": SMALL, "epochs": 1}
    with pytest.raises(InputError, match="of the test frames"):
        api.run(None, (arrays.iq[..., :20], arrays.labels), **options)
    assert api.run(None, (arrays.iq[..., 16:], arrays.labels), **options).outside_weights[0]


def test_init_with_zero_epochs_rejects_other_code_with_the_same_layers(trained):
    Path("other.py").write_text(
        "from nets import Small\n\n"
        "class Negated(Small):\n"
        "    def forward(self, x):\n"
        "        return -super().forward(x)\n"
    )
    with pytest.raises(RunError, match="does not reproduce its logits"):
        api.run("other.py:Negated", "tones.npz", init=SMALL, epochs=0, **RUN_OPTIONS)
