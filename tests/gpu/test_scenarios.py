import pytest
import torch

from amcbench import api

RECURRENT_SOURCE = """
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.recurrent = nn.{layer}(2, 8, 2, batch_first=True, dropout=0.3)
        self.head = nn.Linear(8, num_classes)

    def forward(self, frames):
        return self.head(self.recurrent(frames.mT)[0].mean(1))
"""


@pytest.mark.parametrize("layer", ["GRU", "LSTM"])
def test_recurrent_model_has_the_same_input_gradients_on_a_gpu(workspace, layer):
    (workspace / "rnn.py").write_text(RECURRENT_SOURCE.format(layer=layer))
    options = {"timing": False, "figures": False, "precision": "float32", "device": "cpu"}
    api.run("rnn.py:Recurrent", "tones.npz", recipe="short", epochs=2, **options)

    def measure_gradient(model, frames, labels):
        loss = torch.nn.functional.cross_entropy(model(frames.requires_grad_()), labels)
        return {"norm": torch.autograd.grad(loss, frames)[0].norm()}

    expected, actual = (
        api.evaluate(
            "rnn.py:Recurrent",
            "tones.npz",
            scenario=[measure_gradient, "pgd:psr=-20", "fading:delay=1"],
            device=device,
            force=True,
        )
        for device in ("cpu", "cuda")
    )
    assert expected["norm"][0] > 0
    assert actual["norm"][0] == pytest.approx(expected["norm"][0], rel=1e-3)
    assert actual.accuracy[1:].tolist() == pytest.approx(expected.accuracy[1:].tolist(), abs=0.04)
    assert torch.backends.cudnn.enabled
